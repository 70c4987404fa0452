package rpcrdma

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/internal/rpckit"
	"github.com/verbena-rdma/verbena/internal/wire/rdmamsg"
	"github.com/verbena-rdma/verbena/verbs"
)

const (
	forSlots   = "room in the send queue"
	forBuffers = "earlier messages to be acknowledged"
)

// end is what both ends of a connection have: the queues, and the buffers of inline messages.
type end struct {
	plan
	conn *cm.Conn
	// memory holds the receive buffers, the send buffers, and then some zeros for padding.
	memory    *verbs.MR
	threshold int // the longest message that may be sent
	peer      rdmamsg.Private
	slots     rpckit.Gate // of the send queue
	buffers   rpckit.Gate // for sending

	life context.Context // its cause is why the connection ended
	fail context.CancelCauseFunc
}

// ticket is the ID of a work request.
type ticket struct {
	kind  uint8
	slots uint16 // that its completion frees
	index uint32 // of its buffer
}

// The kinds of ticket.
const (
	received uint8 = iota
	partDone       // more of the same list follows
	pulled         // a call's last READ
	sent
)

func (t ticket) id() uint64 { return uint64(t.kind)<<48 | uint64(t.slots)<<32 | uint64(t.index) }

func ticketOf(id uint64) ticket { return ticket{uint8(id >> 48), uint16(id >> 32), uint32(id)} }

// config has the receives posted before the peer can send.
func (e *end) config() *cm.Config {
	private := rdmamsg.Private{RemoteInvalidate: e.remoteInvalidate, SendSize: e.inline, ReceiveSize: e.inline}
	return &cm.Config{
		QP:          verbs.QPConfig{SendDepth: e.sendDepth, RecvDepth: e.receives, MaxSGE: e.sges},
		PrivateData: private.Append(nil), InitiatorDepth: e.reads, ResponderResources: e.reads,
		Prepare: func(conn *cm.Conn) (err error) {
			e.conn = conn
			e.memory, err = conn.PD().Allocate((e.receives+e.sendBuffers)*e.inline+4, verbs.LocalWrite)
			for i := 0; i < e.receives && err == nil; i++ {
				err = e.postReceive(uint32(i))
			}
			return err
		},
	}
}

func (e *end) connected() {
	e.peer, _ = rdmamsg.ParsePrivate(e.conn.PrivateData())
	e.threshold = min(e.inline, e.peer.ReceiveSize)
	e.slots.SetLimit(e.sendDepth)
	e.buffers.SetLimit(e.sendBuffers)
	e.life, e.fail = context.WithCancelCause(context.Background())
}

func (e *end) receiveBuffer(index uint32) []byte {
	return e.memory.Bytes()[int(index)*e.inline:][:e.inline:e.inline]
}

func (e *end) sendBuffer(index uint32) []byte {
	return e.receiveBuffer(uint32(e.receives) + index)[:e.threshold:e.threshold]
}

func (e *end) padding(n int) []byte {
	all := e.memory.Bytes()
	return all[len(all)-4:][:-n&3]
}

func (e *end) postReceive(index uint32) error {
	return e.conn.QP().PostRecv(verbs.RecvWR{ID: ticket{index: index}.id(), SGL: []verbs.SGE{e.memory.SGE(e.receiveBuffer(index))}})
}

// check ends the connection if there is an error. The QP's own failure is preferred to what followed from it.
func (e *end) check(err error) {
	if err != nil {
		if errors.Is(err, verbs.Flushed) || errors.Is(err, verbs.ErrInvalid) {
			err = cmp.Or(e.conn.QP().Status().Err, e.conn.Err(), err)
		}
		e.fail(err)
	}
}

// poll hands over batches of completions until the connection ends, and then closes it. After that the peer can
// reach no memory.
func (e *end) poll(handle func([]verbs.Completion)) {
	up, down := context.WithCancel(e.life)
	go func() { // with every receive in use, nothing would be flushed
		defer down()
		select {
		case <-e.conn.Done():
		case <-up.Done():
		}
	}()
	done := make([]verbs.Completion, 64)
	for up.Err() == nil {
		n, err := e.conn.CQ().Wait(up, done)
		if handle(done[:n]); up.Err() == nil {
			e.check(err)
		}
	}
	for n := 1; n > 0 && e.life.Err() == nil; { // what came before the end still counts, and may say more of its cause
		n, _ = e.conn.CQ().Poll(done)
		handle(done[:n])
	}
	e.fail(cmp.Or(e.conn.QP().Status().Err, e.conn.Err()))
	_ = e.conn.Close() // it owns all that it uses, so nothing can hold it open
	e.slots.Close(context.Cause(e.life))
	e.buffers.Close(context.Cause(e.life))
}

// within reports whether part lies in whole.
func within(part, whole []byte) bool {
	at := uintptr(unsafe.Pointer(unsafe.SliceData(part))) - uintptr(unsafe.Pointer(unsafe.SliceData(whole)))
	return at <= uintptr(len(whole)) && len(part) <= len(whole)-int(at)
}
