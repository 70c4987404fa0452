// Package soft is what the software devices share: the key table, work and completion queues, and QP states.
// A device supplies a Provider, which gives each QP a Transport that moves its work.
//
// One lock, Device.Lock, guards every object of a device and all access to registered memory. That is why memory is
// never touched once Deregister has returned. Only polling a CQ does without it. Methods of the driver interfaces
// take the lock; all other methods are for transports, which hold it.
package soft

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mailbox"
	"github.com/verbena-rdma/verbena/internal/secret"
)

// Provider is the part of a device that knows the fabric.
type Provider interface {
	// NewTransport gives a new QP its number and its transport.
	NewTransport(qp *QP) (number uint32, t Transport, err error)
	// CheckPath returns the largest MTU on a path, or says why the path cannot be used.
	CheckPath(path driver.Path) (mtu int, err error)
	// Settle sends what has become ready. It is called just before the lock is released.
	Settle()
}

// Helper lets a caller do the device's work on its own goroutine. It is called without the lock.
type Helper interface {
	// Help does a bounded amount of work, and reports whether there was any. A caller that is staying means to
	// call again soon, so the device may leave work for that call.
	Help(staying bool) bool
	// Rest says that the caller is about to sleep, so the device must carry on without it.
	Rest()
}

// Transport moves the work of one QP.
type Transport interface {
	// Changed says that the QP has entered a state, or has new attributes in the one that it was in. Closing a QP
	// resets it first. Work that is to be flushed is still queued.
	Changed(from driver.State)
	// Posted says that the send queue has grown.
	Posted()
	// Close frees the QP's number.
	Close()
}

// Limits are the capabilities that come from this package. A device adds those of its fabric.
var Limits = driver.Caps{
	MaxPDs: 1 << 16, MaxCQs: 1 << 17, MaxQPs: 1 << 15, MaxSRQs: 1 << 15, MaxAHs: 1 << 20, MaxRegions: 1 << 22,
	MaxQueueDepth: 1 << 16, MaxCQDepth: 1 << 22, MaxSGE: 32, MaxInline: 1024, MaxMessage: 1 << 31,
	Windows: true, FastRegister: true,
}

// maxEvents is how many unread asynchronous events a device keeps.
const maxEvents = 4096

// Device is the shared part of a software device.
type Device struct {
	// Rand is the device's source of secrets. The lock guards it.
	Rand *rand.Rand
	// Tally is the device's counters. The lock guards it.
	Tally driver.Counters
	// Wakeups counts the notifications and connection events that the program has been given.
	Wakeups atomic.Uint32

	caps     driver.Caps
	provider Provider
	helper   Helper
	log      *slog.Logger
	events   *mailbox.Box[driver.Event]
	spinning atomic.Uint32 // 1 while a goroutine is in CQ.Linger

	mu       sync.Mutex
	closed   bool
	keys     keyTable
	pds      set[*PD]
	cqs      set[*CQ]
	qps      int
	srqs     int
	ahs      int
	overrun  []*QP    // QPs that lost a completion, to be failed once their transport has returned
	unlogged []record // a log handler may block, so it is called after Unlock
}

type record struct {
	level slog.Level
	text  string
	attrs []any
}

// NewDevice returns a device. The logger may be nil, and so may the source of secrets, which only a simulation sets.
func NewDevice(caps driver.Caps, provider Provider, helper Helper, log *slog.Logger, source *rand.Rand) *Device {
	if source == nil {
		source = secret.NewRand()
	}
	return &Device{
		Rand: source, caps: caps, provider: provider, helper: helper, log: log,
		events: mailbox.New[driver.Event](maxEvents),
		keys:   keyTable{regions: map[uint32]*Region{}, indexes: secret.NewSequence(indexBits, source)},
	}
}

// Lock takes the device's lock.
func (d *Device) Lock() { d.mu.Lock() }

// Unlock finishes what was started under the lock, and releases it.
func (d *Device) Unlock() {
	d.provider.Settle()
	for len(d.overrun) > 0 {
		qp := d.overrun[0]
		d.overrun = d.overrun[1:]
		qp.Fail(driver.EventQPFatal, driver.ErrOverrun.Errorf("a CQ of QP %#x overran and lost a completion", qp.number))
		d.provider.Settle()
	}
	records := d.unlogged
	if records != nil {
		d.unlogged = nil
	}
	d.mu.Unlock()
	for _, r := range records {
		d.log.Log(context.Background(), r.level, r.text, r.attrs...)
	}
}

// Log writes a line to the device's logger once the lock is released.
func (d *Device) Log(level slog.Level, text string, attrs ...any) {
	if d.log != nil {
		d.unlogged = append(d.unlogged, record{level, text, attrs})
	}
}

// Raise queues an asynchronous event.
func (d *Device) Raise(event driver.Event) { d.events.Put(event) }

// forget drops the unread events of an object that is closed, as Linux does. They would keep all of its memory.
func (d *Device) forget(owner any) { d.events.Drop(driver.About(owner)) }

// NextEvent implements driver.Device.
func (d *Device) NextEvent(ctx context.Context) (driver.Event, error) { return d.events.Next(ctx) }

// Rest implements driver.Device.
func (d *Device) Rest() { d.helper.Rest() }

// Depart implements driver.Device, for one whose peers see its sockets close.
func (d *Device) Depart() { d.Rest() }

// Caps implements driver.Device.
func (d *Device) Caps() driver.Caps { return d.caps }

// Usable returns an error if the device is closed.
func (d *Device) Usable() error {
	if d.closed {
		return driver.Closed("device")
	}
	return nil
}

// Shutdown closes every object of the device.
func (d *Device) Shutdown() {
	d.closed = true
	d.pds.drain((*PD).release)
	d.cqs.drain((*CQ).release)
	d.events.Close(driver.Closed("device"))
}
