// Package roce is a software RoCE v2 device on an ordinary UDP socket. It needs no card, kernel module or root, and
// Linux and RDMA cards take it for one of their own.
//
// A device has one IP address. Up to 256 devices of one user can share an address, in any number of processes.
// RoCE's checksum covers the addresses, so it cannot cross NAT. Nothing is encrypted.
//
// Most programs call verbena.Dial or verbena.Listen, which open a device for them.
package roce

import (
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/fault"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/inject"
	"github.com/verbena-rdma/verbena/internal/pump"
	"github.com/verbena-rdma/verbena/internal/roce/engine"
	"github.com/verbena-rdma/verbena/internal/roce/ibcm"
	"github.com/verbena-rdma/verbena/internal/roce/udp"
	"github.com/verbena-rdma/verbena/internal/status"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/verbs"
)

// Options adjusts a device. The zero value, or nil, suits most programs.
type Options struct {
	// GiveUp is the least time that a silent peer is waited for. The default is 5 s.
	GiveUp time.Duration
	// Logger is told of connections that end and QPs that fail. The default is to log nothing.
	Logger *slog.Logger
	// Capture is called with every packet that is sent or received, as an Ethernet frame that it must not keep.
	// It must not call the device. The Record method of a capture.Writer fits.
	Capture func(frame []byte)
	// Faults makes the device fail on demand. A capture shows packets after it has acted.
	Faults *fault.Plan
	// SocketBuffer is the size of socket buffer to ask for, 4 MiB by default. The host may grant less, and no more
	// is then kept in flight than fits.
	SocketBuffer int
	// NoOffload turns off segmentation and receive offload, as on a kernel that lacks them.
	NoOffload bool
}

func init() {
	fabric.Register("roce", fabric.Fabric{Open: func(addr netip.Addr, o fabric.Options) (*verbs.Device, error) {
		return Open(addr, (*Options)(&o))
	}})
}

// Open opens a device on an address of this host. Any address in 127.0.0.0/8 is one.
func Open(addr netip.Addr, options *Options) (*verbs.Device, error) {
	if options == nil {
		options = new(Options)
	}
	if options.GiveUp < 0 || options.SocketBuffer < 0 || options.SocketBuffer > 1<<30 {
		return nil, driver.ErrInvalid.Errorf("the give-up time cannot be negative, and the socket buffer is from 0 to 1 GiB")
	}
	return fabric.Opener{Name: "roce", HasPackets: true, Open: func(log *slog.Logger, lower func(*driver.Caps)) (fabric.Device, error) {
		return open(addr, options, log, lower)
	}}.OpenWith(options.Faults, options.Logger)
}

func open(addr netip.Addr, options *Options, log *slog.Logger, lower func(*driver.Caps)) (*device, error) {
	p, err := pump.New()
	if err != nil {
		return nil, err
	}
	link, err := udp.Open(udp.Options{
		Addr: addr, Buffer: options.SocketBuffer, NoOffload: options.NoOffload, Record: options.Capture, Watch: p.Watch,
	})
	if err != nil {
		p.Close()
		return nil, err
	}
	d := &device{link: link, pump: p}
	d.Engine = engine.New(engine.Config{
		Addr: link.Addr, MTU: link.MTU, Buffer: link.Buffer, GiveUp: options.GiveUp, Slot: link.Slot(),
		Link: link, Helper: p, Clock: timer.Now, Wake: p.Wake, Claim: link.Claim, Logger: log,
		Limits: lower, Faults: inject.Of(options.Faults),
	})
	p.Start(d)
	return d, nil
}

// device runs an engine on a socket.
type device struct {
	*engine.Engine
	link    *udp.Link
	pump    *pump.Pump
	closing sync.Once

	reading sync.Mutex // lets one goroutine read the socket, and guards the rest; taken before the device's lock
	closed  bool
	batches int // read since the timers last ran
}

// Step implements pump.Work.
func (d *device) Step(patient bool) bool {
	// Timers run when the socket is empty, so that an answer is never missed, and now and then if it never is.
	const mostBatches = 64
	worked := d.Flush()
	if !d.reading.TryLock() {
		if patient {
			return worked
		}
		// The holder may have read the socket before the packet that this caller was woken for.
		d.reading.Lock()
	}
	defer d.reading.Unlock()
	if d.closed {
		return false
	}
	packets, found := d.link.Receive(patient && !worked)
	if len(packets) > 0 {
		d.Deliver(packets, patient)
	}
	if d.batches++; found && d.batches < mostBatches {
		return true
	}
	d.batches = 0
	if due := d.Due(); due != timer.Never && due <= timer.Now() {
		d.Run()
		return true
	}
	return worked || found
}

// Wakeups implements pump.Work.
func (d *device) Wakeups() uint32 { return d.Device.Wakeups.Load() }

// Counters implements driver.Device.
func (d *device) Counters() driver.Counters {
	counters, drops := d.Engine.Counters(), d.link.Drops()
	counters.Truncated += drops.Truncated
	counters.Oversized += drops.Oversized
	counters.BadICRC += drops.BadICRC
	return counters
}

// Report implements fabric.Device.
func (d *device) Report() status.Device {
	report := d.Engine.Report()
	report.Counters = status.CountersOf(d.Counters())
	return report
}

// Depart implements driver.Device.
func (d *device) Depart() { d.await(d.CloseIDs()) }

func (d *device) await(left <-chan struct{}) {
	d.pump.Rest()
	select {
	case <-left:
	case <-time.After(ibcm.DisconnectTime):
	}
}

// Close implements driver.Device. It waits a moment for peers to confirm that they are disconnected.
func (d *device) Close() error {
	d.closing.Do(func() {
		d.await(d.Stop())
		d.pump.Close()
		d.reading.Lock()
		defer d.reading.Unlock()
		d.closed = true
		d.Unplug()
		d.link.Close()
	})
	return nil
}
