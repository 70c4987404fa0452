// Package shm is a device that moves the work of RC QPs through memory that two processes share.
//
// A listener is an abstract Unix socket. Each connection has a socket of its own, over which the two ends agree,
// pass a segment of memory, wake each other and say farewell, and whose end tells of a peer that has died. In the
// segment each end writes requests to one lane and responses to another. Registered memory is never shared: its
// owner checks the key and does the copy, so a peer that is stopped or hostile can hold up nothing but itself.
package shm

import (
	"cmp"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/pump"
	"github.com/verbena-rdma/verbena/internal/ring"
	"github.com/verbena-rdma/verbena/internal/secret"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/status"
	"github.com/verbena-rdma/verbena/internal/timer"
)

const (
	defaultGiveUp = 5 * time.Second
	// mtu is only what the device reports. Nothing is cut to it.
	mtu = 4096
	// Programs hard-code GID index 0, 1 or 3.
	gids = 4
)

// Config is what a device is opened with. All but Addr may be left zero.
type Config struct {
	Addr   netip.Addr
	GiveUp time.Duration
	Logger *slog.Logger
	// Limits can lower the device's capabilities.
	Limits func(*driver.Caps)
}

// Device implements driver.Device.
type Device struct {
	*soft.Device
	addr    netip.Addr
	guid    uint64
	giveUp  time.Duration
	pump    *pump.Pump
	epoll   epoll
	closing sync.Once

	asleep    atomic.Bool
	dozed     atomic.Bool  // the next step must look at the sockets
	attention atomic.Bool  // a connection is joining the hot ones, or has closed
	due       atomic.Int64 // written under the lock

	polling   sync.Mutex // lets one goroutine step, and guards these; taken before the device's lock
	closed    bool
	steps     uint32
	nextLook  timer.Time
	socketsAt timer.Time // when one was last readable
	events    [64]unix.EpollEvent

	// These are written under both locks.
	hot      ring.Ring[*conn]
	lookedAt timer.Time
	restless bool // a hot connection has work left

	// The device's lock guards the rest.
	now         timer.Time // or 0 if the clock has not been read since the lock was taken
	timers      timer.Set
	joining     ring.Ring[*conn]
	moved       int // bytes, in this step
	numbers     *secret.Sequence
	endpoints   map[uint32]*endpoint
	ids         map[*ID]struct{} // that are not over
	sockets     map[int]*ID
	connections int
	halfOpen    int
	connecting  bool // the CM is moving a QP
	history     status.History
	buffer      [maxMessage + 1]byte // so that a longer message shows
}

// Open opens a device.
func Open(config Config) (*Device, error) {
	if err := checkAddr(config.Addr); err != nil {
		return nil, err
	}
	caps := soft.Limits
	caps.MaxReads, caps.MaxConnections, caps.MaxHalfOpen = 128, caps.MaxQPs, 1<<14
	caps.MaxConnectData, caps.MaxAcceptData, caps.MaxRejectData = maxPrivate, maxPrivate, maxPrivate
	caps.Immediate, caps.Atomics, caps.RemoteInvalidate, caps.NeedsCM = true, true, true, true
	if config.Limits != nil {
		config.Limits(&caps)
	}
	p, err := pump.New()
	if err != nil {
		return nil, err
	}
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		p.Close()
		return nil, exhausted(os.NewSyscallError("epoll_create1", err))
	}
	d := &Device{
		addr: config.Addr.Unmap(), giveUp: cmp.Or(config.GiveUp, defaultGiveUp), pump: p, epoll: epoll(fd),
		endpoints: map[uint32]*endpoint{}, ids: map[*ID]struct{}{}, sockets: map[int]*ID{},
	}
	d.Device = soft.NewDevice(caps, (*provider)(d), p, config.Logger, nil)
	d.guid, d.numbers = d.Rand.Uint64(), secret.NewSequence(24, d.Rand)
	d.due.Store(int64(timer.Never))
	if err := p.Watch(fd); err != nil {
		_ = d.Close()
		return nil, err
	}
	p.Start(d)
	return d, nil
}

func (d *Device) time() timer.Time {
	if d.now == 0 {
		d.now = timer.Now()
	}
	return d.now
}

// Info implements driver.Device.
func (d *Device) Info() driver.Info {
	info := driver.Info{Name: "shm", Addr: d.addr, GUID: d.guid, MTU: mtu, PortUp: true}
	for range gids {
		info.GIDs = append(info.GIDs, d.addr)
	}
	return info
}

// Counters implements driver.Device. A packet is a piece.
func (d *Device) Counters() driver.Counters {
	d.Lock()
	defer d.Unlock()
	return d.Tally
}

// Close implements driver.Device. It waits for no peer.
func (d *Device) Close() error {
	d.closing.Do(func() {
		d.pump.Close()
		d.polling.Lock()
		defer d.polling.Unlock()
		d.Lock()
		defer d.Unlock()
		why := driver.ErrClosed.Errorf("the device is closed")
		for id := range d.ids {
			sink := id.sink
			if id.close(why); sink != nil {
				sink(driver.CMEvent{Kind: driver.CMDeviceClosed, ID: id, Err: why})
			}
		}
		d.Shutdown()
		d.pass(false, false, true) // which unmaps the segments
		d.closed = true
		_ = unix.Close(int(d.epoll))
	})
	return nil
}

// provider is the device as package soft sees it.
type provider Device

func (p *provider) NewTransport(qp *soft.QP) (uint32, soft.Transport, error) {
	ep := &endpoint{d: (*Device)(p), qp: qp}
	for ep.number <= 1 || p.endpoints[ep.number] != nil {
		ep.number = p.numbers.Next()
	}
	p.endpoints[ep.number] = ep
	return ep.number, ep, nil
}

func (p *provider) CheckPath(driver.Path) (int, error) {
	if !p.connecting {
		return 0, driver.ErrUnsupported.Errorf("a QP of the shm device cannot be connected by hand; use package cm, or roce")
	}
	return mtu, nil
}

// endpoint joins a QP to its connection, while it has one.
type endpoint struct {
	d      *Device
	qp     *soft.QP
	number uint32
	conn   *conn
}

// Changed implements soft.Transport.
func (ep *endpoint) Changed(driver.State) {
	switch c := ep.conn; {
	case c == nil:
	case ep.qp.State() != driver.StateRTS:
		ep.conn = nil
		c.stop()
	case !c.ticking: // the keep-alive time may be new
		c.rest(ep.d.time())
	}
}

// Posted implements soft.Transport.
func (ep *endpoint) Posted() {
	c := ep.conn
	if c.current != ep.qp.Sends.Tail() {
		c.transmit()
	}
	if c.closed {
		return
	}
	if !c.ticking {
		c.startTicking()
	}
	if !c.hot && !ep.d.asleep.Load() {
		ep.d.heat(c)
	}
}

// Close implements soft.Transport.
func (ep *endpoint) Close() { delete(ep.d.endpoints, ep.number) }
