package verbs

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Device is an open RDMA device with one port. It comes from verbena.Open, or from the Open of a device's package.
type Device struct{ impl driver.Device }

// Info describes a device.
type Info struct {
	Name   string       // its kind, such as "roce"
	Addr   netip.Addr   // the one that it was opened on
	GUID   uint64       // the node's
	GIDs   []netip.Addr // every one is usable
	MTU    int          // the port's, from 256 to 4096
	PortUp bool
}

// Caps is a device's limits, and what it can do. Going past a limit fails with an error that names it.
type Caps struct {
	MaxPDs, MaxCQs, MaxQPs, MaxSRQs, MaxAHs int
	MaxRegions                              int // MRs, windows and grants together
	MaxConnections                          int
	MaxHalfOpen                             int // connections that a peer has asked for, and that are not yet made
	MaxQueueDepth, MaxCQDepth               int
	MaxSGE, MaxInline                       int   // entries, and inline bytes, in one request
	MaxReadSGE                              int   // entries in one READ, at most MaxSGE
	MaxReads                                int   // READs and atomics in flight on a QP, each way
	MaxMessage                              int64 // in bytes

	// The room for private data, in bytes.
	MaxConnectData, MaxAcceptData, MaxRejectData int

	GrantSlots int // slots of the send queue that exposing and revoking one grant takes

	UC, UD           bool // it has QPs of these types, as well as RC
	Immediate        bool // it has OpSendImm and OpWriteImm
	Atomics          bool // it has OpCompareSwap and OpFetchAdd
	Windows          bool // it has PD.NewMW
	FastRegister     bool // it has PD.NewFastMR
	RemoteInvalidate bool // a peer can revoke a grant with OpSendInvalidate
	SharedGrants     bool // a grant's key serves every QP of the PD
	NeedsCM          bool // only package cm can connect a QP

	// EarlyCompletion is how iWARP works: a SEND or a WRITE completes when it has left, before the peer has placed it.
	// If the peer refuses it, or has no receive for it, the QP fails afterwards.
	EarlyCompletion bool
	// External says that the device is outside this process: a card, or one of the kernel's. It pins the memory that
	// is registered or exposed. It tells that it refused a peer's request, but not the key or the check that failed.
	External bool
}

// Counters is what a device has seen since it was opened.
type Counters struct {
	PacketsSent, PacketsReceived uint64

	// Packets that were dropped on arrival.
	Truncated, Oversized, Malformed, BadICRC uint64
	Misaddressed                             uint64 // for no QP, or not from the QP's peer

	Undeliverable uint64 // UC and UD messages that found no receive, failed a check, or lost a packet

	// The sums, over all QPs, of the counters that have these names in QPStatus.
	Retransmits, Timeouts, RNRStalls uint64
}

// Info describes the device.
func (d *Device) Info() Info { return Info(d.impl.Info()) }

// Caps returns the device's limits and abilities.
func (d *Device) Caps() Caps {
	caps := Caps(d.impl.Caps())
	caps.MaxReadSGE = min(cmp.Or(caps.MaxReadSGE, caps.MaxSGE), caps.MaxSGE)
	return caps
}

// Counters returns the device's counters.
func (d *Device) Counters() Counters { return Counters(d.impl.Counters()) }

// Close ends the device's connections and closes everything that was made from it.
func (d *Device) Close() error { return d.impl.Close() }

// EventKind says what an asynchronous event is about.
type EventKind uint8

// The asynchronous events. Pass over a kind that is not known, since there may come to be more.
const (
	EventQPFatal          EventKind = iota + 1 // a QP failed with no request to report it
	EventQPInvalidRequest                      // the peer sent a request that breaks the protocol
	EventQPAccessError                         // the peer's request failed a key check
	EventCQError                               // a CQ overran
	EventSRQLimit                              // an SRQ fell below its limit
	EventLastWQE                               // a failed QP will take no more from its SRQ
	EventPortDown                              // nothing is sent or received until EventPortUp
	EventPortUp
)

// String names the event, as "port down" does.
func (k EventKind) String() string { return driver.EventKind(k).String() }

// Event is something that happened which no completion reports.
type Event struct {
	Kind EventKind
	// The one that it happened to. All are nil for the port.
	QP  *QP
	CQ  *CQ
	SRQ *SRQ
	Err error // the cause of a failure
}

// NextEvent waits for an asynchronous event. A device keeps the newest 4096 that have not been read. Closing a
// QP, CQ or SRQ drops those about it.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	e, err := d.impl.NextEvent(ctx)
	event := Event{Kind: EventKind(e.Kind), Err: e.Err}
	event.QP, _ = e.Owner.(*QP)
	event.CQ, _ = e.Owner.(*CQ)
	event.SRQ, _ = e.Owner.(*SRQ)
	return event, err
}
