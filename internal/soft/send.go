package soft

import (
	"fmt"
	"log/slog"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// sgList is a copy of a scatter or gather list. The usual list of one entry needs no memory of its own.
type sgList struct {
	one  [1]driver.SGE
	n    int
	many []driver.SGE
}

func (l *sgList) set(entries []driver.SGE) {
	if l.n = len(entries); l.n == 1 {
		l.one[0] = entries[0]
	} else {
		l.many = append(l.many[:0], entries...)
	}
}

func (l *sgList) entries() []driver.SGE {
	if l.n == 1 {
		return l.one[:]
	}
	return l.many
}

// SendRequest is a slot of the send queue.
type SendRequest struct {
	Op                         driver.Op
	Signaled, Fence, Solicited bool
	Length                     uint32
	Imm                        uint32
	RemoteKey, DestQP          uint32
	RemoteAddr                 uint64
	Operand, Compare           uint64
	AH                         *AH

	// Start and End are the transport's own: the sequence numbers that the request spans.
	Start, End uint64

	id     uint64
	sgl    sgList
	inline []byte
	bind   *driver.Bind
}

// Refused returns the error for a request to which the peer gave a bad answer.
func (w *SendRequest) Refused(answer string) error {
	err := &driver.RemoteError{
		Op: w.Op, Key: w.RemoteKey, Asked: driver.Range{Addr: w.RemoteAddr, Length: uint64(w.Length)}, Answer: answer,
	}
	if w.Op == driver.OpSendInvalidate {
		err.Key = w.Imm
	}
	return err
}

// PostSend implements driver.QP.
func (qp *QP) PostSend(requests []driver.SendWR) (taken int, err error) {
	qp.BeginSends()
	defer qp.EndSends()
	for i := range requests {
		if err := qp.AddSend(&requests[i], requests[i].SGL, requests[i].Inline); err != nil {
			return i, err
		}
	}
	return len(requests), nil
}

// BeginSends takes the lock for calls of AddSend. With EndSends they are PostSend for package verbs, which thus need
// not copy requests in order to keep a program's lists on its stack.
func (qp *QP) BeginSends() { qp.dev.Lock() }

// AddSend queues a request. It ignores the SGL and Inline of wr.
func (qp *QP) AddSend(wr *driver.SendWR, sgl []driver.SGE, inline []byte) error {
	if qp.expressOps>>wr.Op&1 != 0 && qp.sendExpress(wr, sgl, inline) {
		return nil
	}
	length := driver.TotalLength(sgl) + uint64(len(inline))
	if err := qp.checkRequest(wr, len(sgl), len(inline), length); err != nil {
		return err
	}
	if !qp.sendSlots.take(qp.config.SendDepth) {
		return driver.ErrQueueFull.Errorf("the send queue's %d slots are all taken; "+
			"a slot is freed by polling its request's completion, or a later one", qp.config.SendDepth)
	}
	w := qp.enqueue(wr, uint32(length))
	w.sgl.set(sgl)
	w.inline = append(w.inline[:0], inline...)
	return nil
}

// EndSends starts the requests, and releases the lock.
func (qp *QP) EndSends() {
	if qp.state == driver.StateRTS {
		qp.transport.Posted()
	} else {
		qp.flushSends()
	}
	qp.dev.Unlock()
}

func (qp *QP) enqueue(wr *driver.SendWR, length uint32) *SendRequest {
	w := qp.Sends.Extend()
	w.id, w.Op, w.Signaled, w.Fence, w.Solicited = wr.ID, wr.Op, wr.Signaled, wr.Fence, wr.Solicited
	w.Length, w.Imm, w.RemoteAddr, w.RemoteKey, w.DestQP = length, wr.Imm, wr.RemoteAddr, wr.RemoteKey, wr.DestQP
	w.Operand, w.Compare = wr.Operand, wr.Compare
	w.AH, _ = wr.AH.(*AH)
	if wr.Bind != nil {
		bind := *wr.Bind
		w.bind = &bind
	}
	return w
}

func (qp *QP) checkRequest(wr *driver.SendWR, sges, inline int, length uint64) error {
	switch {
	case qp.closed:
		return driver.Closed("QP")
	case qp.state < driver.StateRTS:
		return driver.ErrInvalid.Errorf("the QP is in state %v, and sends only in RTS; connect it first", qp.state)
	case qp.Refuse != nil:
		if err := qp.Refuse(wr.Op); err != nil {
			return err
		}
	}
	noReads := qp.Settings.InitiatorDepth == 0 && qp.state == driver.StateRTS
	if err := qp.dev.caps.CheckSend(&qp.config, wr, sges, inline, length, noReads); err != nil || qp.Type() != driver.UD {
		return err
	}
	if ah, ok := wr.AH.(*AH); !ok || ah.pd != qp.pd || ah.closed {
		return driver.ErrInvalid.Errorf("a UD request needs an open address handle from the QP's PD")
	}
	return nil
}

// CompleteSend ends the oldest request with success.
func (qp *QP) CompleteSend() {
	if qp.Sends.Front().Signaled {
		qp.reportSend(driver.Success, nil)
		return
	}
	qp.unreported++
	qp.dequeue()
}

// dequeue keeps the slot's buffers for the next request, and lets go of the program's memory.
func (qp *QP) dequeue() {
	if w := qp.Sends.Front(); w.bind != nil {
		w.bind = nil
	}
	qp.Sends.Skip()
}

// FailSend ends the request at a position with an error, and flushes all the others. An RC QP enters the error
// state. The other types stop sending and keep receiving.
func (qp *QP) FailSend(position uint64, status driver.Status, cause error) {
	err := driver.Because(status, cause)
	for qp.Sends.Head() < position {
		qp.reportSend(driver.Flushed, driver.Because(driver.Flushed, err))
	}
	qp.reportSend(status, err)
	if qp.Type() == driver.RC {
		qp.Fail(0, err)
	} else {
		qp.dev.Log(slog.LevelWarn, "QP stopped sending", "qp", fmt.Sprintf("%#x", qp.number), "err", err)
		qp.enterError(driver.StateSQError, err)
	}
}

func (qp *QP) flushSends() {
	for qp.Sends.Len() > 0 {
		qp.reportSend(driver.Flushed, qp.flush)
	}
}

func (qp *QP) reportSend(status driver.Status, err error) {
	w := qp.Sends.Front()
	c := driver.Completion{ID: w.id, Status: status, Err: err, Op: w.Op, QP: qp.number, Length: w.Length}
	qp.dequeue()
	qp.sendCQ.push(qp, &c, qp.sendSlots, qp.unreported+1)
	qp.unreported = 0
}
