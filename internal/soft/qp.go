package soft

import (
	"cmp"
	"fmt"
	"log/slog"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/ring"
)

// QP is a queue pair, less its transport.
type QP struct {
	member
	// Settings is the QP's attributes, which a transport reads.
	Settings driver.QPAttr
	// Stats holds the counters of Status, which a transport raises.
	Stats driver.QPStatus
	// Sends is the send queue: the requests that are posted and not yet complete.
	Sends ring.Ring[SendRequest]
	// OnFailure, if set, is told when the QP leaves service, so that its connection can end too.
	OnFailure func(cause error)
	// OnTraffic, if set, is for a transport to call when it hears from the peer.
	OnTraffic func()
	// Refuse, if set, says why the peer cannot take an operation that the device has, or returns nil.
	Refuse func(driver.Op) error

	dev            *Device
	pd             *PD
	config         driver.QPConfig
	number         uint32
	transport      Transport
	sendCQ, recvCQ *CQ
	srq            *SRQ
	closed         bool

	state driver.State
	cause error // why it is in an error state
	flush error // what its flushed requests report

	express    Express
	expressOps uint16 // a bit for each operation that may take it

	sendSlots  *ledger
	unreported int32 // requests that succeeded unsignalled, whose slots the next completion frees
	recvs      *recvQueue
	receiving  recvRequest // the receive that a message is arriving in
	hasRecv    bool
	kept       keptMessage // for that receive, if its pd is set

	grants  set[*Region]
	windows int // of type 2, bound through this QP
}

// NewQP implements driver.PD.
func (pd *PD) NewQP(config driver.QPConfig) (driver.QP, error) {
	d := pd.dev
	d.Lock()
	defer d.Unlock()
	qp := &QP{dev: d, pd: pd, config: config}
	if err := cmp.Or(pd.usable(), qp.configure(), driver.Admit(d.qps, d.caps.MaxQPs, "QPs", "MaxQPs")); err != nil {
		return nil, err
	}
	var err error
	if qp.number, qp.transport, err = d.provider.NewTransport(qp); err != nil {
		return nil, err
	}
	qp.emptyQueues()
	qp.attach(1)
	pd.qps.add(qp)
	return qp, nil
}

func (qp *QP) configure() error {
	c := &qp.config
	qp.sendCQ, _ = c.SendCQ.(*CQ)
	qp.recvCQ, _ = c.RecvCQ.(*CQ)
	for _, cq := range [...]*CQ{qp.sendCQ, qp.recvCQ} {
		if cq == nil || cq.dev != qp.dev || cq.closed {
			return driver.ErrInvalid.Errorf("a QP needs an open send CQ and receive CQ on its own device")
		}
	}
	if c.SRQ != nil {
		if qp.srq, _ = c.SRQ.(*SRQ); qp.srq == nil || qp.srq.pd.dev != qp.dev || qp.srq.closed {
			return driver.ErrInvalid.Errorf("the SRQ is closed, or on another device")
		}
		c.RecvDepth, c.RecvSGE = 0, 0
	}
	return qp.dev.caps.CheckQP(c)
}

// attach counts the QP, with n = 1, or stops counting it, with -1, in what it uses.
func (qp *QP) attach(n int) {
	qp.dev.qps += n
	qp.sendCQ.users += n
	qp.recvCQ.users += n
	if qp.srq != nil {
		qp.srq.users += n
	}
}

// emptyQueues drops all work without completions. Completions that are already queued free slots in the old ledgers.
func (qp *QP) emptyQueues() {
	qp.Sends, qp.sendSlots, qp.unreported = ring.Ring[SendRequest]{}, new(ledger), 0
	if qp.srq == nil {
		qp.recvs = &recvQueue{name: "receive queue", depth: qp.config.RecvDepth, maxSGE: qp.config.RecvSGE}
	} else if qp.recvs = &qp.srq.recvs; qp.hasRecv {
		qp.recvs.slots.cancel(1)
	}
	qp.hasRecv = false
}

// Number implements driver.QP.
func (qp *QP) Number() uint32 { return qp.number }

// Type returns the QP's type.
func (qp *QP) Type() driver.QPType { return qp.config.Type }

// State returns the QP's state.
func (qp *QP) State() driver.State { return qp.state }

// Device returns the QP's device.
func (qp *QP) Device() *Device { return qp.dev }

// UsesSRQ reports whether the QP's receives come from an SRQ.
func (qp *QP) UsesSRQ() bool { return qp.srq != nil }

func (qp *QP) String() string { return fmt.Sprintf("%v QP %#x", qp.config.Type, qp.number) }

// Attr implements driver.QP.
func (qp *QP) Attr() driver.QPAttr {
	qp.dev.Lock()
	defer qp.dev.Unlock()
	return qp.Settings
}

// Status implements driver.QP.
func (qp *QP) Status() driver.QPStatus {
	qp.dev.Lock()
	defer qp.dev.Unlock()
	return qp.Snapshot()
}

// Snapshot is Status for a caller that holds the lock.
func (qp *QP) Snapshot() driver.QPStatus {
	s := qp.Stats
	s.State, s.Err = qp.state, qp.cause
	s.SendQueued, s.RecvQueued = qp.sendSlots.taken(), qp.recvs.requests.Len()
	return s
}

// Config returns what the QP was made with.
func (qp *QP) Config() driver.QPConfig { return qp.config }

// Fail puts the QP in the error state for a fault. Unless event is 0, it also raises that asynchronous event, which
// is for faults that no completion reports.
func (qp *QP) Fail(event driver.EventKind, cause error) {
	if qp.state == driver.StateError || qp.closed {
		return
	}
	qp.dev.Log(slog.LevelWarn, "QP failed", "qp", fmt.Sprintf("%#x", qp.number), "err", cause)
	if event != 0 {
		qp.dev.Raise(driver.Event{Kind: event, Owner: qp.config.Owner, Err: cause})
	}
	qp.Halt(cause)
}

// Halt puts the QP in the error state and flushes its work.
func (qp *QP) Halt(cause error) {
	if qp.state == driver.StateError || qp.closed {
		return
	}
	qp.enterError(driver.StateError, cause)
	qp.flushRecvs()
	if qp.srq != nil {
		qp.dev.Raise(driver.Event{Kind: driver.EventLastWQE, Owner: qp.config.Owner})
	}
	qp.tellConnection(cause)
}

func (qp *QP) enterError(state driver.State, cause error) {
	from := qp.state
	qp.state, qp.cause, qp.flush = state, cause, driver.Because(driver.Flushed, cause)
	qp.transport.Changed(from)
	qp.flushSends()
}

func (qp *QP) tellConnection(cause error) {
	if tell := qp.OnFailure; tell != nil {
		qp.OnFailure = nil
		tell(cause)
	}
}

func (qp *QP) reset(why error) {
	from := qp.state
	qp.state, qp.cause, qp.flush = driver.StateReset, nil, nil
	qp.transport.Changed(from)
	qp.Settings = driver.QPAttr{}
	qp.emptyQueues()
	qp.tellConnection(why)
}

// Close implements driver.QP. Work that is outstanding gets no completion.
func (qp *QP) Close() error {
	qp.dev.Lock()
	defer qp.dev.Unlock()
	qp.release()
	return nil
}

var errQPClosed = driver.ErrDisconnected.Errorf("the program closed the QP")

func (qp *QP) release() {
	if qp.closed {
		return
	}
	cause := cmp.Or(qp.cause, errQPClosed)
	qp.closed = true
	qp.reset(cause)
	qp.cause = cause
	qp.transport.Close()
	qp.releaseKeys()
	qp.attach(-1)
	qp.pd.qps.remove(qp)
	qp.dev.forget(qp.config.Owner)
}
