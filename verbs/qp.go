package verbs

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// QPType is the service that a QP gives.
type QPType uint8

// The types of QP.
const (
	RC QPType = iota // a reliable connection, with every operation
	UC               // an unreliable connection, with SEND and WRITE
	UD               // unreliable datagrams of up to one MTU, to and from anyone
)

// String returns "RC", "UC" or "UD".
func (t QPType) String() string { return driver.QPType(t).String() }

// State is the state of a QP.
type State uint8

// The states.
const (
	StateReset   State = iota // new, with empty queues
	StateInit                 // receives can be posted
	StateRTR                  // ready to receive
	StateRTS                  // ready to send
	StateSQError              // a UC or UD send failed; it still receives, and can go back to RTS
	StateError                // all work is flushed
)

// String names the state, as "RTS" does.
func (s State) String() string { return driver.State(s).String() }

// DefaultDepth is the depth of a queue whose config leaves it zero.
const DefaultDepth = 128

const defaultSGE, defaultInline = 4, 256

// QPConfig is what a QP is made with. Only SendCQ must be set. A default that is over the device's limit is lowered
// to that. Queues take memory only as they fill.
type QPConfig struct {
	Type                 QPType // RC by default
	SendCQ               *CQ
	RecvCQ               *CQ  // SendCQ if nil
	SRQ                  *SRQ // if set, receives are posted there
	SendDepth, RecvDepth int  // DefaultDepth by default
	MaxSGE               int  // in one request; 4 by default
	MaxInline            int  // bytes in one request; 256 by default
}

// QP is a queue pair: a send queue and a receive queue, which requests are posted to.
type QP struct {
	impl   driver.QP
	pd     *PD
	config QPConfig
	sends  sendStage
	recvs  recvStage
}

// NewQP makes a QP in the state RESET. Package cm connects one; so does Connect, by hand.
func (pd *PD) NewQP(config QPConfig) (*QP, error) {
	c, caps := &config, pd.device.Caps()
	if c.SendCQ == nil {
		return nil, driver.ErrInvalid.Errorf("a QP needs a SendCQ")
	}
	c.RecvCQ = cmp.Or(c.RecvCQ, c.SendCQ)
	c.SendDepth = cmp.Or(c.SendDepth, min(DefaultDepth, caps.MaxQueueDepth))
	c.RecvDepth = cmp.Or(c.RecvDepth, min(DefaultDepth, caps.MaxQueueDepth))
	c.MaxSGE, c.MaxInline = cmp.Or(c.MaxSGE, min(defaultSGE, caps.MaxSGE)), cmp.Or(c.MaxInline, min(defaultInline, caps.MaxInline))
	qp := &QP{pd: pd, config: config}
	inner := driver.QPConfig{
		Type: driver.QPType(c.Type), SendCQ: c.SendCQ.impl, RecvCQ: c.RecvCQ.impl, SendDepth: c.SendDepth, RecvDepth: c.RecvDepth,
		SendSGE: c.MaxSGE, RecvSGE: c.MaxSGE, MaxInline: c.MaxInline, Owner: qp,
	}
	if c.SRQ != nil {
		inner.SRQ = c.SRQ.impl
	}
	var err error
	if qp.impl, err = pd.impl.NewQP(inner); err != nil {
		return nil, err
	}
	return qp, nil
}

// Number returns the QP's number.
func (qp *QP) Number() uint32 { return qp.impl.Number() }

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// Config returns what the QP was made with, its defaults filled in.
func (qp *QP) Config() QPConfig { return qp.config }

// QPStatus is how a QP is doing.
type QPStatus struct {
	State State
	Err   error // why it left service

	SendQueued int // slots of the send queue that are taken
	RecvQueued int // receives that wait for a message

	Retransmits uint64        // packets sent again
	Timeouts    uint64        // times that the peer was slow to answer
	RNRStalls   uint64        // times that the peer had no receive posted
	RNRWait     time.Duration // spent waiting because of those
}

// Status returns the QP's state, its counters, and why it failed if it has.
func (qp *QP) Status() QPStatus {
	status := qp.impl.Status()
	return *twin[QPStatus](&status)
}

// Close frees the QP and ends its connection. Outstanding work gets no completions; to get them, disconnect or move
// the QP to StateError first.
func (qp *QP) Close() error { return qp.impl.Close() }

// RetryForever is the RNR retry count that never runs out.
const RetryForever = 7

// QPAttr is the settings of a QP that is connected by hand. Every value is taken as it is; start from DefaultAttr.
type QPAttr struct {
	// Set on entering INIT.
	Access Access // the operations that the peer may ask for
	QKey   uint32 // UD: only datagrams with this key are taken

	// Set on entering RTR.
	Peer               netip.Addr
	GIDIndex           int
	MTU                int // the same at both ends
	PeerQP             uint32
	RecvPSN            uint32 // the peer's SendPSN
	ResponderResources int    // the READs and atomics that the peer may have in flight
	RNRTimer           uint8  // the code for how long the peer waits when no receive is posted; 0 is 655 ms

	// Set on entering RTS.
	SendPSN        uint32
	InitiatorDepth int // this end's READs and atomics in flight, at most the peer's ResponderResources
	// A silent peer is given up on after Retry+1 times 4.096 µs × 2^Timeout, or the device's give-up time if that is
	// longer. With a Timeout of 0 it never is.
	Timeout, Retry uint8
	RNRRetry       uint8
	KeepAlive      time.Duration // if not 0, how long an idle RC connection waits before it checks on the peer
}

// DefaultAttr returns settings that connect the QP to a peer that uses them too.
func (qp *QP) DefaultAttr(peer netip.Addr, peerQP uint32) QPAttr {
	const reads, shortRNRWait, timeout67ms = 16, 12, 14
	device := qp.pd.device
	depth := min(reads, device.Caps().MaxReads)
	return QPAttr{
		Access: RemoteWrite | RemoteRead | RemoteAtomic, Peer: peer, PeerQP: peerQP, MTU: device.Info().MTU,
		ResponderResources: depth, InitiatorDepth: depth,
		RNRTimer: shortRNRWait, Timeout: timeout67ms, Retry: 7, RNRRetry: RetryForever,
	}
}

// Modify moves the QP to a state, with those of the settings that belong to the step. The order is RESET, INIT, RTR,
// RTS, and any state can go to RESET or ERROR. If it fails, nothing has changed.
func (qp *QP) Modify(to State, attr QPAttr) error {
	kind, state := driver.QPType(qp.config.Type), driver.State(to)
	mask := driver.Allows(kind)
	if state == qp.impl.Status().State+1 {
		mask |= driver.Needs(kind, state)
	}
	return qp.impl.Modify(state, driver.QPAttr{
		Access: driver.Access(attr.Access), QKey: attr.QKey, Path: pathTo(attr.Peer, attr.GIDIndex), MTU: attr.MTU,
		DestQP: attr.PeerQP, RecvPSN: attr.RecvPSN, SendPSN: attr.SendPSN,
		InitiatorDepth: attr.InitiatorDepth, ResponderResources: attr.ResponderResources, RNRTimer: attr.RNRTimer,
		Timeout: attr.Timeout, Retry: attr.Retry, RNRRetry: attr.RNRRetry, KeepAlive: attr.KeepAlive,
	}, mask)
}

func pathTo(peer netip.Addr, gidIndex int) driver.Path {
	return driver.Path{Addr: peer.Unmap().WithZone(""), GIDIndex: gidIndex}
}

// Connect takes the QP from RESET, INIT or RTR to RTS. For a UD QP only QKey matters.
func (qp *QP) Connect(attr QPAttr) error {
	from := qp.Status().State
	if from >= StateRTS {
		return driver.ErrInvalid.Errorf("the QP is in state %v; move it to RESET before connecting it again", from)
	}
	for to := from + 1; to <= StateRTS; to++ {
		if err := qp.Modify(to, attr); err != nil {
			return err
		}
	}
	return nil
}

// Attr returns the QP's settings, whoever made them.
func (qp *QP) Attr() QPAttr {
	a := qp.impl.Attr()
	return QPAttr{
		Access: Access(a.Access), QKey: a.QKey, Peer: a.Path.Addr, GIDIndex: a.Path.GIDIndex, MTU: a.MTU,
		PeerQP: a.DestQP, RecvPSN: a.RecvPSN, SendPSN: a.SendPSN,
		InitiatorDepth: a.InitiatorDepth, ResponderResources: a.ResponderResources, RNRTimer: a.RNRTimer,
		Timeout: a.Timeout, Retry: a.Retry, RNRRetry: a.RNRRetry, KeepAlive: a.KeepAlive,
	}
}
