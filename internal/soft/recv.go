package soft

import (
	"cmp"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/ring"
)

type recvRequest struct {
	id   uint64
	room uint64
	sgl  sgList
}

// recvQueue is the receives of one QP, or of an SRQ.
type recvQueue struct {
	name          string
	depth, maxSGE int
	slots         ledger
	requests      ring.Ring[recvRequest]
}

func (q *recvQueue) add(id uint64, sgl []driver.SGE) error {
	switch {
	case len(sgl) > q.maxSGE:
		return driver.ErrInvalid.Errorf("the receive has %d SGEs, and the %s was made for %d", len(sgl), q.name, q.maxSGE)
	case !q.slots.take(q.depth):
		return driver.ErrQueueFull.Errorf("the %s's %d slots are all taken; "+
			"a slot is freed by polling its receive's completion", q.name, q.depth)
	}
	r := q.requests.Extend()
	r.id, r.room = id, driver.TotalLength(sgl)
	r.sgl.set(sgl)
	return nil
}

func postEach(requests []driver.RecvWR, add func(uint64, []driver.SGE) error) (int, error) {
	for i, wr := range requests {
		if err := add(wr.ID, wr.SGL); err != nil {
			return i, err
		}
	}
	return len(requests), nil
}

// PostRecv implements driver.QP.
func (qp *QP) PostRecv(requests []driver.RecvWR) (int, error) {
	qp.dev.Lock()
	defer qp.dev.Unlock()
	return postEach(requests, qp.AddRecv)
}

// AddRecv posts a receive, for a caller that holds the lock.
func (qp *QP) AddRecv(id uint64, sgl []driver.SGE) error {
	switch {
	case qp.closed:
		return driver.Closed("QP")
	case qp.srq != nil:
		return driver.ErrInvalid.Errorf("the QP takes its receives from an SRQ; post there")
	case qp.state == driver.StateReset:
		return driver.ErrInvalid.Errorf("the QP is in state RESET; move it to INIT before posting receives")
	}
	err := qp.recvs.add(id, sgl)
	if qp.state == driver.StateError {
		qp.flushRecvs()
	}
	return err
}

// TakeRecv claims the next receive for the message that is arriving, unless one is claimed already, and reports
// whether there is one.
func (qp *QP) TakeRecv() bool {
	if qp.hasRecv {
		return true
	}
	queue := &qp.recvs.requests
	if queue.Len() == 0 {
		return false
	}
	r := queue.Front()
	qp.receiving.id, qp.receiving.room, qp.hasRecv = r.id, r.room, true
	qp.receiving.sgl.set(r.sgl.entries())
	queue.Skip()
	if s := qp.srq; s != nil && queue.Len() < s.limit {
		s.limit = 0
		qp.dev.Raise(driver.Event{Kind: driver.EventSRQLimit, Owner: s.owner})
	}
	return true
}

// RecvRoom returns the size of the claimed receive.
func (qp *QP) RecvRoom() uint64 { return qp.receiving.room }

// CompleteRecv ends the claimed receive. It fills in the completion's ID and QP.
func (qp *QP) CompleteRecv(c *driver.Completion) {
	c.ID, c.QP, qp.hasRecv = qp.receiving.id, qp.number, false
	if qp.kept.pd != nil {
		qp.recvCQ.owe(qp, c)
	}
	qp.recvCQ.push(qp, c, &qp.recvs.slots, 1)
}

// FailRecv ends the claimed receive with an error, which it returns.
func (qp *QP) FailRecv(status driver.Status, cause error) error {
	err := driver.Because(status, cause)
	qp.CompleteRecv(&driver.Completion{Op: driver.OpRecv, Status: status, Err: err})
	return err
}

func (qp *QP) flushRecvs() {
	for qp.hasRecv || qp.srq == nil && qp.TakeRecv() {
		qp.CompleteRecv(&driver.Completion{Op: driver.OpRecv, Status: driver.Flushed, Err: qp.flush})
	}
}

// SRQ is a shared receive queue.
type SRQ struct {
	member
	pd     *PD
	owner  any
	recvs  recvQueue
	limit  int
	users  int
	closed bool
}

// NewSRQ implements driver.PD.
func (pd *PD) NewSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	d := pd.dev
	d.Lock()
	defer d.Unlock()
	if err := cmp.Or(pd.usable(), d.caps.CheckSRQ(config), driver.Admit(d.srqs, d.caps.MaxSRQs, "SRQs", "MaxSRQs")); err != nil {
		return nil, err
	}
	s := &SRQ{pd: pd, owner: config.Owner, recvs: recvQueue{name: "SRQ", depth: config.Depth, maxSGE: config.MaxSGE}}
	s.recvs.slots.shared = true
	pd.srqs.add(s)
	d.srqs++
	return s, nil
}

func (s *SRQ) String() string { return fmt.Sprintf("an SRQ of depth %d", s.recvs.depth) }

// PostRecv implements driver.SRQ.
func (s *SRQ) PostRecv(requests []driver.RecvWR) (int, error) {
	s.pd.dev.Lock()
	defer s.pd.dev.Unlock()
	if s.closed {
		return 0, driver.Closed("SRQ")
	}
	return postEach(requests, s.recvs.add)
}

// SetLimit implements driver.SRQ.
func (s *SRQ) SetLimit(limit int) error {
	s.pd.dev.Lock()
	defer s.pd.dev.Unlock()
	switch {
	case s.closed:
		return driver.Closed("SRQ")
	case limit < 0 || limit > s.recvs.depth:
		return driver.ErrInvalid.Errorf("the SRQ's limit is %d, and must be from 0 to its depth of %d", limit, s.recvs.depth)
	}
	s.limit = limit
	return nil
}

// Close implements driver.SRQ.
func (s *SRQ) Close() error {
	s.pd.dev.Lock()
	defer s.pd.dev.Unlock()
	if s.users > 0 && !s.closed {
		return driver.ErrBusy.Errorf("%d QPs still use the SRQ; close them first", s.users)
	}
	s.release()
	return nil
}

// release leaves a QP of another PD that still uses the SRQ with no receives.
func (s *SRQ) release() {
	if !s.closed {
		s.closed = true
		s.recvs.requests.Clear()
		s.pd.srqs.remove(s)
		s.pd.dev.srqs--
		s.pd.dev.forget(s.owner)
	}
}
