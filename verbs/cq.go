package verbs

import (
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Completion is the end of a work request. If it failed, only ID, Err, Status and QP have a meaning.
type Completion struct {
	ID     uint64 // the request's
	Err    error  // nil on success; otherwise the Status and its cause
	Status Status
	Op     Op

	HasImm, HasInvalidated bool // whether Imm and Invalidated came with the message
	Solicited              bool // the sender asked for it

	Length      uint32 // of the message; for a UD receive, GRHSize more
	QP          uint32 // the number of this end's
	SrcQP       uint32 // the number of the sender's, for a receive
	Imm         uint32
	Invalidated uint32 // the key that the message killed, which is dead by now
}

// CQ is a completion queue. Any number of QPs may complete to one.
type CQ struct {
	impl    driver.CQ
	turn    chan struct{} // holds a token while a Wait is asleep
	woken   chan struct{}
	armed   atomic.Bool // by Arm
	notices chan struct{}
}

// NewCQ makes a completion queue. It takes memory only as it fills.
func (d *Device) NewCQ(depth int) (*CQ, error) {
	cq := &CQ{turn: make(chan struct{}, 1), woken: make(chan struct{}, 1), notices: make(chan struct{}, 1)}
	var err error
	if cq.impl, err = d.impl.NewCQ(depth, cq, cq.notify); err != nil {
		return nil, err
	}
	return cq, nil
}

func (cq *CQ) notify() {
	signal(cq.woken)
	if cq.armed.Swap(false) {
		signal(cq.notices)
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Poll fills a slice with the oldest completions, and returns how many. It does not block. A CQ that has overrun or
// is closed first gives up what it holds, and then an error. The slice escapes to the heap, so make one and reuse it.
func (cq *CQ) Poll(into []Completion) (int, error) {
	return cq.impl.Poll(unsafe.Slice((*driver.Completion)(unsafe.Pointer(unsafe.SliceData(into))), len(into)))
}

// Wait is like Poll, but waits until there is at least one completion. It spins briefly, and then sleeps.
func (cq *CQ) Wait(ctx context.Context, into []Completion) (int, error) {
	if len(into) == 0 {
		return 0, driver.ErrInvalid.Errorf("Wait needs room for at least one completion")
	}
	if n, err := cq.Poll(into); n > 0 || err != nil {
		return n, err
	}
	if len(cq.turn) == 0 && cq.impl.Linger() { // behind a sleeper, nothing would tell the device that the spinning is over
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
	}
	if !cq.takeTurn(ctx) {
		return 0, context.Cause(ctx)
	}
	defer func() { <-cq.turn }()
	for armed := true; ; armed = !cq.impl.Linger() {
		if armed {
			_ = cq.impl.Arm(false) // Poll gives the same error
		}
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
		if armed {
			select {
			case <-cq.woken:
			case <-ctx.Done():
				return 0, context.Cause(ctx)
			}
		}
	}
}

// takeTurn lets one waiter at a time sleep on the CQ, since one notification wakes only one.
func (cq *CQ) takeTurn(ctx context.Context) bool {
	select {
	case cq.turn <- struct{}{}:
		return true
	default:
	}
	select {
	case cq.turn <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// Arm asks for one notice on the channel from Notices, when the next completion arrives. With solicitedOnly, that is
// the next that failed or that receives a solicited message. Completions that are already queued give no notice, so
// arm, poll until the CQ is empty, and only then wait. Most programs call Wait instead. Wait arms the CQ for every
// completion, so do not mix it with solicitedOnly.
func (cq *CQ) Arm(solicitedOnly bool) error {
	cq.armed.Store(true)
	return cq.impl.Arm(solicitedOnly)
}

// Notices returns the channel that Arm asks for a notice on. An armed CQ also gives one if it fails or is closed.
func (cq *CQ) Notices() <-chan struct{} { return cq.notices }

// Depth returns how many completions the CQ can hold.
func (cq *CQ) Depth() int { return cq.impl.Depth() }

// Resize changes the depth, and keeps the completions that are queued.
func (cq *CQ) Resize(depth int) error { return cq.impl.Resize(depth) }

// Close fails with ErrBusy while a QP uses the CQ.
func (cq *CQ) Close() error { return cq.impl.Close() }
