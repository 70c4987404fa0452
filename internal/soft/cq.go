package soft

import (
	"cmp"
	"log/slog"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/cpu"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/ring"
	"github.com/verbena-rdma/verbena/internal/timer"
)

// ledger counts the slots of a work queue that are taken. As on a card, polling a completion is what frees them.
type ledger struct {
	posted uint32 // the device's lock guards it
	freed  atomic.Uint32
	shared bool // by the CQs of an SRQ; otherwise only its one CQ frees slots, under that CQ's lock
}

func (l *ledger) taken() int { return int(l.posted - l.freed.Load()) }

// free is for a caller that holds the CQ's lock.
func (l *ledger) free(n int32) {
	if l.shared {
		l.freed.Add(uint32(n))
	} else {
		cpu.Release(&l.freed, l.freed.Load()+uint32(n))
	}
}

// cancel is free for a caller that holds the device's lock.
func (l *ledger) cancel(n int32) { l.posted -= uint32(n) }

// take takes a slot of a queue of some depth, if there is one.
func (l *ledger) take(depth int) bool {
	if l.taken() >= depth {
		return false
	}
	l.posted++
	return true
}

type cqEntry struct {
	driver.Completion
	ledger *ledger
	frees  int32
}

// set copies field by field, since a wider load would have to wait for the stores that have just made c.
func (e *cqEntry) set(c *driver.Completion) {
	e.ID, e.Err, e.Status, e.Op, e.Length, e.QP, e.SrcQP = c.ID, c.Err, c.Status, c.Op, c.Length, c.QP, c.SrcQP
	e.HasImm, e.HasInvalidated, e.Solicited, e.Imm, e.Invalidated = c.HasImm, c.HasInvalidated, c.Solicited, c.Imm, c.Invalidated
}

// The values of CQ.armed.
const (
	disarmed = iota
	armedForSolicited
	armedForAll
)

// CQ is a completion queue. It is filled under the device's lock and emptied under its own, and neither side waits
// for the other.
type CQ struct {
	member
	dev    *Device
	owner  any
	notify func()
	users  int // queues that complete here; the device's lock guards it

	kept ring.Ring[keptMessage] // the device's lock guards it

	// These may be read without a lock.
	tail, armed atomic.Uint32 // written under the device's lock
	head        atomic.Uint32 // written under mu
	failed      atomic.Bool   // err is set
	idleLingers atomic.Uint32 // how many calls of Linger in a row have found nothing
	glances     glances
	owing       atomic.Uint32 // the length of kept

	mu cpu.Latch // taken after the device's lock

	// These are written under both locks.
	entries []cqEntry // a power of two of them, which grows to what it has had to hold
	depth   int
	err     error // an overrun, or being closed
	closed  bool
}

func (cq *CQ) at(position uint32) *cqEntry { return &cq.entries[position&uint32(len(cq.entries)-1)] }
func (cq *CQ) held() int                   { return int(cq.tail.Load() - cq.head.Load()) }
func (cq *CQ) pollable() bool              { return cq.held() != 0 || cq.failed.Load() }

// NewCQ implements driver.Device.
func (d *Device) NewCQ(depth int, owner any, notify func()) (driver.CQ, error) {
	d.Lock()
	defer d.Unlock()
	if err := cmp.Or(d.Usable(), d.caps.CheckCQ(depth), driver.Admit(d.cqs.len(), d.caps.MaxCQs, "CQs", "MaxCQs")); err != nil {
		return nil, err
	}
	cq := &CQ{dev: d, depth: depth, owner: owner, notify: notify}
	d.cqs.add(cq)
	return cq, nil
}

// push adds a completion of qp that frees some slots of one of its queues.
func (cq *CQ) push(qp *QP, c *driver.Completion, queue *ledger, frees int32) {
	switch held := cq.held(); {
	case cq.err != nil:
		cq.lose(qp, queue, frees)
		return
	case held == cq.depth:
		err := driver.ErrOverrun.Errorf(
			"a CQ of depth %d overran and lost completions; poll it sooner, or make it as deep as its work queues", cq.depth)
		cq.dev.Raise(driver.Event{Kind: driver.EventCQError, Owner: cq.owner, Err: err})
		cq.dev.Log(slog.LevelError, "CQ failed", "err", err)
		cq.lose(qp, queue, frees)
		cq.fail(err)
		return
	case held == len(cq.entries):
		cq.grow()
	}
	tail := cq.tail.Load()
	e := cq.at(tail)
	e.set(c)
	e.ledger, e.frees = queue, frees
	cpu.Release(&cq.tail, tail+1)
	if cq.wants(c.Solicited || c.Status != driver.Success) {
		cq.wake()
	}
}

// wants reports whether the CQ is armed for a completion.
func (cq *CQ) wants(solicited bool) bool {
	armed := cq.armed.Load()
	return armed == armedForAll || armed == armedForSolicited && solicited
}

func (cq *CQ) grow() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	old := cq.entries
	cq.entries = make([]cqEntry, max(2, 2*len(old)))
	for i := cq.head.Load(); i != cq.tail.Load(); i++ {
		*cq.at(i) = old[i&uint32(len(old)-1)]
	}
}

func (cq *CQ) fail(err error) {
	cq.mu.Lock()
	cq.err = err
	cq.failed.Store(true)
	cq.mu.Unlock()
	cq.wake()
}

// lose drops a completion, and has its QP failed. The slots are freed, since an SRQ outlives both the CQ and the QP.
func (cq *CQ) lose(qp *QP, queue *ledger, frees int32) {
	queue.cancel(frees)
	cq.dev.overrun = append(cq.dev.overrun, qp)
}

func (cq *CQ) wake() {
	cq.armed.Store(disarmed)
	cq.dev.Wakeups.Add(1)
	cq.notify()
}

// Poll implements driver.CQ. An empty CQ makes its caller do the device's work.
func (cq *CQ) Poll(into []driver.Completion) (int, error) {
	if !cq.pollable() {
		if cq.glances.skipHelp() {
			return 0, nil
		}
		// Polling an armed CQ is the last look before sleeping, and no promise to come back.
		cq.dev.helper.Help(cq.armed.Load() == disarmed)
		if !cq.pollable() {
			return 0, nil
		}
	}
	cq.mu.Lock()
	n, err := cq.take(into)
	cq.mu.Unlock()
	cpu.Release(&cq.glances.empty, 0)
	if cq.owing.Load() != 0 {
		cq.placeKept()
	}
	return n, err
}

func (cq *CQ) take(into []driver.Completion) (int, error) {
	head, held := cq.head.Load(), cq.held()
	if held == 0 {
		return 0, cq.err
	}
	n, frees := min(len(into), held), int32(0)
	for i := range into[:n] {
		e := cq.at(head)
		into[i] = e.Completion
		head++
		frees += e.frees
		// A run of one queue's entries is freed at once. Their room here goes first, for those slots' next completions.
		if queue := e.ledger; i == n-1 || cq.at(head).ledger != queue {
			cpu.Release(&cq.head, head)
			queue.free(frees)
			frees = 0
		}
	}
	return n, nil
}

// Arm implements driver.CQ.
func (cq *CQ) Arm(solicitedOnly bool) error {
	cq.dev.Lock()
	err := cq.err
	if !solicitedOnly {
		cq.armed.Store(armedForAll)
	} else if cq.armed.Load() == disarmed {
		cq.armed.Store(armedForSolicited)
	}
	cq.dev.Unlock()
	cq.glances.armedAt.Store(int64(timer.Now()))
	cq.dev.helper.Rest()
	return err
}

// Depth implements driver.CQ.
func (cq *CQ) Depth() int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.depth
}

// Resize implements driver.CQ.
func (cq *CQ) Resize(depth int) error {
	cq.dev.Lock()
	defer cq.dev.Unlock()
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if err := cmp.Or(cq.err, cq.dev.caps.CheckCQ(depth)); err != nil {
		return err
	}
	if held := cq.held(); depth < held {
		return driver.ErrInvalid.Errorf("the CQ holds %d completions, so it cannot shrink to %d; poll it first", held, depth)
	}
	cq.depth = depth
	return nil
}

// Close implements driver.CQ.
func (cq *CQ) Close() error {
	cq.dev.Lock()
	defer cq.dev.Unlock()
	if cq.users > 0 {
		return driver.ErrBusy.Errorf("%d work queues still complete to the CQ; close their QPs first", cq.users)
	}
	cq.release()
	return nil
}

// release leaves the completions that are queued to be polled. They may never be, so it frees their slots of an SRQ.
func (cq *CQ) release() {
	if cq.closed {
		return
	}
	cq.mu.Lock()
	cq.closed = true
	for i := cq.head.Load(); i != cq.tail.Load(); i++ {
		e := cq.at(i)
		e.ledger.free(e.frees)
		e.frees = 0
	}
	cq.mu.Unlock()
	cq.dev.cqs.remove(cq)
	cq.fail(driver.Closed("CQ"))
	cq.dev.forget(cq.owner)
}
