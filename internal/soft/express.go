package soft

import (
	"github.com/verbena-rdma/verbena/internal/cpu"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// Over shared memory, a small message costs more in the queues and their checks than in moving it. This file has short
// cuts for the plain cases. Each either does the whole job, or reports false and leaves the queues as they were. The
// general path then deals with the request, so only that one reports errors.

// Express is a transport's short cut for sending. Such a transport never needs a request's data a second time.
type Express interface {
	// Room returns the place for a whole message, if it is small and can go at once.
	Room(size uint32) (room []byte, ok bool)
	// Filled sends what is now in the room, as the newest request of the send queue.
	Filled(w *SendRequest)
}

// SetExpress offers the short cut for SENDs and WRITEs while the QP is in RTS. With nil it is withdrawn.
func (qp *QP) SetExpress(express Express) {
	qp.express, qp.expressOps = express, 0
	for op := driver.OpSend; express != nil && op <= driver.OpWriteImm; op++ {
		if qp.checkRequest(&driver.SendWR{Op: op}, 0, 0, 0) == nil {
			qp.expressOps |= 1 << op
		}
	}
}

func (qp *QP) sendExpress(wr *driver.SendWR, sgl []driver.SGE, data []byte) bool {
	if wr.Fence || len(data) > qp.config.MaxInline || qp.sendSlots.taken() >= qp.config.SendDepth {
		return false
	}
	size := uint32(len(data))
	if len(sgl) > 0 {
		if size > 0 || len(sgl) > min(1, qp.config.SendSGE) {
			return false
		}
		size = sgl[0].Length
	}
	room, ok := qp.express.Room(size)
	switch {
	case !ok || int64(size) > qp.dev.caps.MaxMessage:
		return false
	case len(sgl) == 0:
		copy(room, data)
	case !qp.gatherOne(room, &sgl[0]):
		return false
	}
	qp.sendSlots.posted++
	w := qp.Sends.Extend()
	w.id, w.Op, w.Signaled, w.Solicited = wr.ID, wr.Op, wr.Signaled, wr.Solicited
	w.Length, w.Imm, w.RemoteAddr, w.RemoteKey = size, wr.Imm, wr.RemoteAddr, wr.RemoteKey
	qp.express.Filled(w)
	return true
}

func (qp *QP) gatherOne(room []byte, from *driver.SGE) bool {
	memory, ok := qp.pd.reach(qp, from.Key, from.Addr, uint64(from.Length), 0)
	return ok && Place(room, memory, false) == nil
}

// Whole is a SEND or a WRITE that has arrived in one piece. It invalidates no key.
type Whole struct {
	Op        driver.Op
	Solicited bool
	Key, Imm  uint32
	Addr      uint64
}

// TakeExpress places a message, and completes the receive that it takes.
func (qp *QP) TakeExpress(m *Whole, data []byte) bool {
	if m.Op == driver.OpWrite {
		return qp.writeExpress(m, data)
	}
	queue, cq := &qp.recvs.requests, qp.recvCQ
	tail := cq.tail.Load()
	if qp.hasRecv || qp.srq != nil || queue.Len() == 0 || cq.err != nil || int(tail-cq.head.Load()) >= min(cq.depth, len(cq.entries)) {
		return false
	}
	r, op := queue.Front(), driver.OpRecv
	if m.Op == driver.OpWriteImm {
		if op = driver.OpRecvWriteImm; !qp.writeExpress(m, data) {
			return false
		}
	} else {
		to := &r.sgl.one[0]
		if r.sgl.n != 1 || len(data) > int(to.Length) || qp.config.PlaceAtPoll && len(data) <= mostKept {
			return false
		}
		if memory, ok := qp.pd.reach(qp, to.Key, to.Addr, uint64(len(data)), driver.LocalWrite); !ok || Place(memory, data, true) != nil {
			return false
		}
	}
	e := cq.at(tail)
	e.ID, e.Err, e.Status, e.Op, e.Length, e.QP, e.SrcQP = r.id, nil, driver.Success, op, uint32(len(data)), qp.number, qp.Settings.DestQP
	e.HasImm, e.HasInvalidated, e.Solicited, e.Imm, e.Invalidated = false, false, m.Solicited, 0, 0
	if m.Op != driver.OpSend {
		e.HasImm, e.Imm = true, m.Imm
	}
	e.ledger, e.frees = &qp.recvs.slots, 1
	queue.Skip()
	cpu.Release(&cq.tail, tail+1)
	if cq.wants(m.Solicited) {
		cq.wake()
	}
	return true
}

func (qp *QP) writeExpress(m *Whole, data []byte) bool {
	if len(data) == 0 { // it touches no memory, and its key means nothing
		return true
	}
	if qp.Settings.Access&driver.RemoteWrite == 0 {
		return false
	}
	memory, ok := qp.pd.reach(qp, m.Key, m.Addr, uint64(len(data)), driver.RemoteWrite)
	return ok && Place(memory, data, true) == nil
}
