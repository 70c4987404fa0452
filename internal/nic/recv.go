package nic

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/nic/abi"
	"github.com/verbena-rdma/verbena/internal/nic/lib"
)

// recvTag marks the IDs of receives, since a failed completion does not say which queue it is from.
const recvTag = 1 << 63

// prepareRecv fills in a receive's record, and adds the receive to a list that has room for it.
func (pd *PD) prepareRecv(list []abi.RecvWR, wr *driver.RecvWR, r *record, position uint64) []abi.RecvWR {
	*r = record{id: wr.ID, op: driver.OpRecv, length: uint32(min(driver.TotalLength(wr.SGL), 1<<32-1)), list: r.list[:0]}
	if r.setList(wr.SGL); len(r.list) == 0 && pd.empty != nil {
		r.list = append(r.list, pd.noBytes())
	}
	list = append(list, abi.RecvWR{WRID: recvTag | position, SGList: unsafe.SliceData(r.list), NumSGE: int32(len(r.list))})
	if n := len(list); n > 1 {
		list[n-2].Next = &list[n-1]
	}
	return list
}

func checkRecv(wr *driver.RecvWR, queue string, maxSGE, depth int, slots *atomic.Int32) error {
	if len(wr.SGL) > maxSGE {
		return driver.ErrInvalid.Errorf("the receive has %d SGEs, and the %s was made for %d", len(wr.SGL), queue, maxSGE)
	}
	if int(slots.Load()) >= depth {
		return driver.ErrQueueFull.Errorf("the %s's %d slots are all taken; a slot is freed by polling its receive's completion", queue, depth)
	}
	return nil
}

// PostRecv implements driver.QP.
func (qp *QP) PostRecv(requests []driver.RecvWR) (int, error) {
	qp.mu.Lock()
	late := qp.state == driver.StateError
	taken, err := qp.postRecvs(requests)
	qp.mu.Unlock()
	if late {
		qp.flushLate()
	}
	return taken, err
}

func (qp *QP) postRecvs(requests []driver.RecvWR) (n int, err error) {
	switch {
	case qp.closed:
		return 0, qp.usable()
	case qp.srq != nil:
		return 0, driver.ErrInvalid.Errorf("the QP takes its receives from an SRQ; post there")
	case qp.state == driver.StateReset:
		return 0, driver.ErrInvalid.Errorf("the QP is in state RESET; move it to INIT before posting receives")
	}
	list := slices.Grow(qp.recvList[:0], len(requests))
	for ; n < len(requests); n++ {
		if err = checkRecv(&requests[n], "receive queue", qp.config.RecvSGE, qp.config.RecvDepth, qp.recvSlots); err != nil {
			break
		}
		r := qp.recvs.Extend()
		list = qp.pd.prepareRecv(list, &requests[n], r, qp.recvs.Tail()-1)
		r.posted = qp.state != driver.StateError
		qp.recvSlots.Add(1)
	}
	if qp.recvList = list; n == 0 || qp.state == driver.StateError {
		return n, err
	}
	qp.bad = lib.At(&list[0])
	if refusal := qp.frame.Do(qp.dev.context.PostRecv, lib.At(qp.c), lib.At(&list[0]), lib.At(&qp.bad)); refusal != nil {
		taken := takenOf(list, qp.bad)
		qp.recvs.Truncate(qp.recvs.Tail() - uint64(n-taken))
		qp.recvSlots.Add(int32(taken - n))
		return taken, qp.dev.refused("post a receive", refusal)
	}
	return n, err
}

// SRQ is a shared receive queue.
type SRQ struct {
	shared // under the device's lock, as is users
	users  int
	pd     *PD
	c      *lib.Opaque
	config driver.SRQConfig
	slots  atomic.Int32

	mu      sync.Mutex // guards the rest
	closed  bool       // changed under the device's lock too
	records []record   // by position; they complete in any order
	spare   []uint64
	list    []abi.RecvWR
	bad     uintptr
	frame   lib.Frame
}

// NewSRQ implements driver.PD.
func (pd *PD) NewSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	d := pd.dev
	d.mu.Lock()
	defer d.unlock()
	if err := cmp.Or(pd.provideEmpty(), pd.usable(), d.caps.CheckSRQ(config), driver.Admit(len(d.srqs), d.caps.MaxSRQs, "SRQs", "MaxSRQs")); err != nil {
		return nil, err
	}
	attr := abi.SRQAttr{MaxWR: uint32(config.Depth), MaxSGE: uint32(max(config.MaxSGE, 1))}
	c, err := lib.New[lib.Opaque](lib.CreateSRQ, pd.c, &abi.SRQInitAttr{Attr: attr})
	if err != nil {
		return nil, d.refused(fmt.Sprint("make an SRQ of depth ", config.Depth), err)
	}
	s := &SRQ{pd: pd, c: c, config: config}
	s.own(&pd.shared, func() { lib.DestroySRQ.Run(c) })
	pd.members[s], d.srqs[lib.At(c)] = true, s
	return s, nil
}

func (s *SRQ) String() string { return fmt.Sprintf("an SRQ of depth %d", s.config.Depth) }

// PostRecv implements driver.SRQ.
func (s *SRQ) PostRecv(requests []driver.RecvWR) (n int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return 0, driver.Closed("SRQ")
	}
	list := slices.Grow(s.list[:0], len(requests))
	for ; n < len(requests); n++ {
		if err = checkRecv(&requests[n], "SRQ", s.config.MaxSGE, s.config.Depth, &s.slots); err != nil {
			break
		}
		if len(s.spare) == 0 {
			s.spare, s.records = append(s.spare, uint64(len(s.records))), append(s.records, record{})
		}
		position := s.spare[len(s.spare)-1]
		s.spare = s.spare[:len(s.spare)-1]
		list = s.pd.prepareRecv(list, &requests[n], &s.records[position], position)
		s.slots.Add(1)
	}
	if s.list = list; n == 0 {
		return n, err
	}
	d := s.pd.dev
	s.bad = lib.At(&list[0])
	if refusal := s.frame.Do(d.context.PostSRQRecv, lib.At(s.c), lib.At(&list[0]), lib.At(&s.bad)); refusal != nil {
		n, err = takenOf(list, s.bad), d.refused("post a receive", refusal)
		for _, wr := range list[n:] {
			s.spare = append(s.spare, wr.WRID&^recvTag)
			s.slots.Add(-1)
		}
	}
	return n, err
}

// SetLimit implements driver.SRQ.
func (s *SRQ) SetLimit(limit int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return driver.Closed("SRQ")
	}
	if err := driver.Within("the SRQ's limit", limit, 0, s.config.Depth, "its depth"); err != nil {
		return err
	}
	if err := lib.ModifySRQ.Do(s.c, &abi.SRQAttr{SRQLimit: uint32(limit)}, abi.IBV_SRQ_LIMIT); err != nil {
		return s.pd.dev.refused("set the limit of an SRQ", err)
	}
	return nil
}

// Close implements driver.SRQ.
func (s *SRQ) Close() error {
	s.pd.dev.mu.Lock()
	defer s.pd.dev.unlock()
	if s.users > 0 && !s.closed {
		return driver.ErrBusy.Errorf("%d QPs still use the SRQ; close them first", s.users)
	}
	s.release()
	return nil
}

func (s *SRQ) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.closed = true
		delete(s.pd.members, s)
		delete(s.pd.dev.srqs, lib.At(s.c))
		s.pd.dev.events.Drop(driver.About(s.config.Owner))
		s.drop()
	}
}
