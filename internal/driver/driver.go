// Package driver is what a device implements. Packages verbs and cm wrap it for Go programs.
//
// It is internal so that its interfaces can gain methods. A type here that has a namesake in package verbs or cm is
// documented there. The two are converted with a cast, and the compiler or a test of package verbs keeps them alike.
//
// Every method may be called from any goroutine, and none waits for a peer. A function that a device is given to
// call back may be called with the device's lock held: it must not block or call the device.
package driver

import (
	"context"
	"net/netip"
	"sync"
)

// Device is an open RDMA device with one port.
type Device interface {
	Info() Info
	Caps() Caps
	Counters() Counters
	NewPD() (PD, error)
	// NewCQ calls notify once for each Arm that a completion answers, and when the CQ overruns or is closed.
	NewCQ(depth int, owner any, notify func()) (CQ, error)
	// NewID returns a connection identifier that reports to sink.
	NewID(space PortSpace, sink func(CMEvent)) (ID, error)
	NextEvent(ctx context.Context) (Event, error)
	// Rest says that the caller will not poll again soon, so nothing may be left for its next call.
	Rest()
	// Depart does what a kernel would for a process that exits: it tells the peers, and waits a moment for them to
	// confirm. Unlike Close it leaves alone what the program's other threads may be using.
	Depart()
	// Close closes all that was made from the device.
	Close() error
}

// PD is a protection domain.
type PD interface {
	// Allocate returns memory that suits the device.
	Allocate(size int) ([]byte, error)
	// Register gives the first byte of memory the address addr.
	Register(memory []byte, addr uint64, access Access) (Region, error)
	// Reregister changes what Register returned, in any PD of the device, and brings it here. Its key stays.
	Reregister(region Region, memory []byte, addr uint64, access Access) error
	// NewRegion returns a window or a fast-registration region, which allows nothing until a request binds it.
	NewRegion(kind RegionKind) (Region, error)
	NewQP(config QPConfig) (QP, error)
	NewSRQ(config SRQConfig) (SRQ, error)
	NewAH(path Path) (AH, error)
	// Close fails with ErrBusy while anything made from the PD is open.
	Close() error
	// Release closes the PD together with all that is still open in it.
	Release()
}

// Region is what a key names.
type Region interface {
	Key() uint32
	Close() error
}

// Unpinned is registered memory of a software device, which reaches it by its address as the program does.
type Unpinned interface {
	// Move makes the key stand for other memory. Requests that are posted go on with that.
	Move(memory []byte, addr uint64)
	// Steer has a function choose where the peer's WRITEs go. It is called under the lock, with a range of the region
	// that has passed every check: a part of a WRITE, or all that is left of one. It returns nil for the region itself.
	Steer(func(offset, length uint64) []byte)
	// While the lock is held, the device touches no memory. Nothing else of the device may be called then.
	sync.Locker
}

// UnpinnedOf returns a region as Unpinned, or nil if it is a card's.
func UnpinnedOf(r Region) Unpinned {
	if wrapper, ok := r.(interface{ Unwrap() Region }); ok {
		r = wrapper.Unwrap()
	}
	u, _ := r.(Unpinned)
	return u
}

// AH is an address handle.
type AH interface{ Close() error }

// CQ is a completion queue.
type CQ interface {
	Poll(into []Completion) (int, error)
	// Linger keeps the device going on the caller's goroutine for a moment, if that is likely to be quicker than
	// sleeping, and reports whether there is then something to poll.
	Linger() bool
	Arm(solicitedOnly bool) error
	Depth() int
	Resize(depth int) error
	Close() error
}

// QP is a queue pair. The Post methods keep no reference to their argument, and return how many requests they took.
type QP interface {
	Number() uint32
	Modify(to State, attr QPAttr, mask AttrMask) error
	Attr() QPAttr
	Status() QPStatus
	PostSend(requests []SendWR) (int, error)
	PostRecv(requests []RecvWR) (int, error)
	// Expose lends memory, at address addr, to this QP and its peer.
	Expose(memory []byte, addr uint64, access Access) (key uint32, err error)
	// Revoke ends the loan, and does nothing if it has ended.
	Revoke(key uint32) error
	Close() error
}

// SRQ is a shared receive queue.
type SRQ interface {
	PostRecv(requests []RecvWR) (int, error)
	SetLimit(limit int) error
	Close() error
}

// Info is verbs.Info.
type Info struct {
	Name   string
	Addr   netip.Addr
	GUID   uint64
	GIDs   []netip.Addr
	MTU    int
	PortUp bool
}

// Caps is verbs.Caps.
type Caps struct {
	MaxPDs, MaxCQs, MaxQPs, MaxSRQs, MaxAHs, MaxRegions int
	MaxConnections, MaxHalfOpen                         int
	MaxQueueDepth, MaxCQDepth, MaxSGE, MaxInline        int
	MaxReadSGE, MaxReads                                int
	MaxMessage                                          int64
	MaxConnectData, MaxAcceptData, MaxRejectData        int
	GrantSlots                                          int
	UC, UD, Immediate, Atomics, Windows, FastRegister   bool
	RemoteInvalidate                                    bool
	SharedGrants, NeedsCM, EarlyCompletion, External    bool
}

// Counters is verbs.Counters.
type Counters struct {
	PacketsSent, PacketsReceived                           uint64
	Truncated, Oversized, Malformed, BadICRC, Misaddressed uint64
	Undeliverable                                          uint64
	Retransmits, Timeouts, RNRStalls                       uint64
}

// Event is an asynchronous event.
type Event struct {
	Kind  EventKind
	Owner any // as given when the QP, CQ or SRQ was made; nil for the port
	Err   error
}

// About matches the events of one QP, CQ or SRQ.
func About(owner any) func(Event) bool {
	return func(e Event) bool { return owner != nil && e.Owner == owner }
}

// EventKind is verbs.EventKind.
type EventKind uint8

// The asynchronous events.
const (
	EventQPFatal EventKind = iota + 1
	EventQPInvalidRequest
	EventQPAccessError
	EventCQError
	EventSRQLimit
	EventLastWQE
	EventPortDown
	EventPortUp
)

func (k EventKind) String() string {
	return name(k, "no event", "QP fatal error", "QP invalid request", "QP access error", "CQ error",
		"SRQ limit reached", "last WQE reached", "port down", "port up")
}
