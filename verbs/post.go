package verbs

import (
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft"
)

// Op is what a work request does.
type Op uint8

// The operations.
const (
	OpSend            Op = iota // fills one of the peer's receives
	OpSendImm                   // also carries Imm
	OpSendInvalidate            // also kills one of the peer's keys
	OpWrite                     // writes the peer's memory, and the peer is not told
	OpWriteImm                  // also completes one of the peer's receives, with Imm
	OpRead                      // reads the peer's memory
	OpCompareSwap               // on 8 aligned bytes of the peer's, whose old value it returns
	OpFetchAdd                  // likewise
	OpLocalInvalidate           // kills a key of this end's
	OpBind                      // from MW.Bind
	OpFastRegister              // from FastMR.Register

	// These appear only in completions.
	OpRecv
	OpRecvWriteImm
)

// String names the operation, as "WRITE with immediate" does.
func (o Op) String() string { return driver.Op(o).String() }

// SendWR is a request for the send queue. The zero value sends an empty message, and completes.
type SendWR struct {
	ID uint64 // returned in the completion
	Op Op

	// Unsignaled asks for no completion unless it fails. Its slot stays taken until a later completion is polled.
	Unsignaled bool
	// Fence holds the request until earlier READs and atomics are complete.
	Fence bool
	// Solicited wakes a peer whose CQ is armed for solicited messages only.
	Solicited bool

	// SGL is the memory to send or write, or to fill with the result of a READ or of an atomic, which is 8 bytes.
	SGL []SGE
	// Inline is sent or written in place of an SGL. It is copied during the post, and need not be registered.
	Inline []byte
	// Remote is where a WRITE, a READ or an atomic starts. Its Length is not used.
	Remote Remote

	Imm        uint32 // for OpSendImm and OpWriteImm
	Invalidate uint32 // the key, for OpSendInvalidate and OpLocalInvalidate

	// Operand is added by OpFetchAdd. OpCompareSwap stores it if the word equals Compare.
	Operand, Compare uint64

	To Destination // for UD

	bind *driver.Bind
}

// RecvWR is a request for a receive queue.
type RecvWR struct {
	ID  uint64 // returned in the completion
	SGL []SGE  // the memory that the message fills
}

// Requests go to the device a chunk at a time. The compiler can see that nothing of the caller's is kept, so lists and
// inline data that it builds on its stack stay there. For that, a software QP is called directly, and for any other
// the requests are first copied to a stage.
const chunk = 256

type stage struct {
	mu   sync.Mutex
	sges []driver.SGE
}

func (s *stage) copyList(list []SGE) []driver.SGE {
	at := len(s.sges)
	s.sges = append(s.sges, asList(list)...)
	return s.sges[at:]
}

type sendStage struct {
	stage
	requests []driver.SendWR
	inline   []byte
}

// PostSend queues requests, in order. If it cannot take one it returns a *PostError, and takes none after it.
// Posting several at once lets them share system calls.
func (qp *QP) PostSend(requests ...SendWR) error {
	if direct, ok := qp.impl.(*soft.QP); ok {
		return postSends(direct, requests)
	}
	s := &qp.sends
	s.mu.Lock()
	defer s.mu.Unlock()
	for from := 0; from < len(requests); from += len(s.requests) {
		s.requests, s.sges, s.inline = s.requests[:0], s.sges[:0], s.inline[:0]
		// Too much inline data is refused here, so that it is never copied.
		for i := from; i < min(from+chunk, len(requests)) && len(requests[i].Inline) <= qp.config.MaxInline; i++ {
			s.add(&requests[i], qp.config.Type)
		}
		if len(s.requests) == 0 {
			return &PostError{Index: from, ID: requests[from].ID, Err: driver.ErrInvalid.Errorf(
				"the request has %d inline bytes, and the QP was made for %d (MaxInline)", len(requests[from].Inline), qp.config.MaxInline)}
		}
		if n, err := qp.impl.PostSend(s.requests); err != nil {
			return &PostError{Index: from + n, ID: requests[from+n].ID, Err: err}
		}
	}
	return nil
}

func postSends(qp *soft.QP, requests []SendWR) error {
	qp.BeginSends()
	for i := range requests {
		if i%chunk == chunk-1 {
			qp.EndSends()
			qp.BeginSends()
		}
		var out driver.SendWR
		wr := &requests[i]
		wr.convert(&out, QPType(qp.Type()))
		if err := qp.AddSend(&out, asList(wr.SGL), wr.Inline); err != nil {
			qp.EndSends()
			return &PostError{Index: i, ID: wr.ID, Err: err}
		}
	}
	qp.EndSends()
	return nil
}

func asList(list []SGE) []driver.SGE {
	return unsafe.Slice((*driver.SGE)(unsafe.SliceData(list)), len(list))
}

func (s *sendStage) add(wr *SendWR, kind QPType) {
	at := len(s.inline)
	s.inline = append(s.inline, wr.Inline...)
	s.requests = append(s.requests, driver.SendWR{SGL: s.copyList(wr.SGL), Inline: s.inline[at:]})
	wr.convert(&s.requests[len(s.requests)-1], kind)
}

// convert fills in all but the list and the inline data.
func (wr *SendWR) convert(out *driver.SendWR, kind QPType) {
	out.ID, out.Op, out.Imm = wr.ID, driver.Op(wr.Op), wr.Imm
	out.Signaled, out.Fence, out.Solicited = !wr.Unsignaled, wr.Fence, wr.Solicited
	out.RemoteAddr, out.RemoteKey, out.Operand, out.Compare = wr.Remote.Addr, wr.Remote.Key, wr.Operand, wr.Compare
	if wr.Op == OpSendInvalidate || wr.Op == OpLocalInvalidate {
		out.Imm = wr.Invalidate
	}
	if kind == UD && wr.To.AH != nil {
		out.AH, out.DestQP, out.RemoteKey = wr.To.AH.impl, wr.To.QP, wr.To.QKey
	}
	if wr.bind != nil {
		bind := *wr.bind
		out.Bind = &bind
	}
}

type recvStage struct {
	stage
	requests []driver.RecvWR
}

type recvQueue interface {
	PostRecv(requests []driver.RecvWR) (int, error)
}

// PostRecv queues receives, as PostSend does requests. Each SEND, and each WRITE with immediate, takes one.
func (qp *QP) PostRecv(requests ...RecvWR) error {
	direct, ok := qp.impl.(*soft.QP)
	if !ok || len(requests) > chunk {
		return qp.recvs.post(qp.impl, requests)
	}
	direct.Device().Lock()
	defer direct.Device().Unlock()
	for i := range requests {
		if err := direct.AddRecv(requests[i].ID, asList(requests[i].SGL)); err != nil {
			return &PostError{Index: i, ID: requests[i].ID, Err: err}
		}
	}
	return nil
}

func (s *recvStage) post(queue recvQueue, requests []RecvWR) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for from := 0; from < len(requests); from += chunk {
		s.requests, s.sges = s.requests[:0], s.sges[:0]
		for i := from; i < min(from+chunk, len(requests)); i++ {
			s.requests = append(s.requests, driver.RecvWR{ID: requests[i].ID, SGL: s.copyList(requests[i].SGL)})
		}
		if n, err := queue.PostRecv(s.requests); err != nil {
			return &PostError{Index: from + n, ID: requests[from+n].ID, Err: err}
		}
	}
	return nil
}
