package verbs

import (
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/core/driver"
	"github.com/verbena-rdma/verbena/internal/core/soft"
)

// Op is what a work request does (enum ibv_wr_opcode), and what a completion reports (enum ibv_wc_opcode). It is a
// uint8, with a String method.
type Op = driver.Op

// The operations.
const (
	// OpSend (IBV_WR_SEND): fills one of the peer's receives.
	OpSend Op = driver.OpSend
	// OpSendImm (IBV_WR_SEND_WITH_IMM): also carries Imm.
	OpSendImm Op = driver.OpSendImm
	// OpSendInvalidate (IBV_WR_SEND_WITH_INV): also invalidates one of the peer's rkeys.
	OpSendInvalidate Op = driver.OpSendInvalidate
	// OpWrite (IBV_WR_RDMA_WRITE): writes the peer's memory, and the peer is not told.
	OpWrite Op = driver.OpWrite
	// OpWriteImm (IBV_WR_RDMA_WRITE_WITH_IMM): also completes one of the peer's receives, with Imm.
	OpWriteImm Op = driver.OpWriteImm
	// OpRead (IBV_WR_RDMA_READ): reads the peer's memory.
	OpRead Op = driver.OpRead
	// OpCompareSwap (IBV_WR_ATOMIC_CMP_AND_SWP): replaces 8 aligned bytes of the peer's if they match, and returns
	// their old value.
	OpCompareSwap Op = driver.OpCompareSwap
	// OpFetchAdd (IBV_WR_ATOMIC_FETCH_AND_ADD): adds to 8 aligned bytes of the peer's, and returns their old value.
	OpFetchAdd Op = driver.OpFetchAdd
	// OpAtomicWrite (IBV_WR_ATOMIC_WRITE): stores Operand in 8 aligned bytes of the peer's, in one access and after the
	// requests before it. It takes no SGL, and needs remote write access.
	OpAtomicWrite Op = driver.OpAtomicWrite
	// OpLocalInvalidate (IBV_WR_LOCAL_INV): invalidates one of this end's keys.
	OpLocalInvalidate Op = driver.OpLocalInvalidate
	// OpBind (IBV_WR_BIND_MW): from MW.Bind.
	OpBind Op = driver.OpBind
	// OpFastRegister (the kernel's IB_WR_REG_MR): from FastMR.Register.
	OpFastRegister Op = driver.OpFastRegister

	// OpRecv (IBV_WC_RECV): only in completions, for a receive that a SEND has filled.
	OpRecv Op = driver.OpRecv
	// OpRecvWriteImm (IBV_WC_RECV_RDMA_WITH_IMM): only in completions, for a receive that a WRITE with immediate has
	// taken.
	OpRecvWriteImm Op = driver.OpRecvWriteImm
)

// SendWR is a work request for the send queue (struct ibv_send_wr). The zero value sends an empty message, and gets a
// completion.
type SendWR struct {
	ID uint64 // wr_id: returned in the completion
	Op Op

	// Unsignaled asks for no completion unless the request fails: it is the absence of IBV_SEND_SIGNALED. Its slot
	// stays taken until a later completion is polled.
	Unsignaled bool
	// Fence (IBV_SEND_FENCE) holds the request until earlier READs and atomics are complete.
	Fence bool
	// Solicited (IBV_SEND_SOLICITED) wakes a peer whose CQ is armed for solicited messages only.
	Solicited bool

	// SGL (sg_list) is the memory to send or write, or to fill with the result of a READ or of an atomic, which is 8
	// bytes.
	SGL []SGE
	// Inline (IBV_SEND_INLINE) is sent or written in place of an SGL. It is copied during the post, and need not be
	// registered.
	Inline []byte
	// Remote (remote_addr and rkey) is where a WRITE, a READ or an atomic starts. Only QP.Do looks at its Length.
	Remote Remote

	Imm        uint32 // imm_data: for OpSendImm and OpWriteImm
	Invalidate uint32 // invalidate_rkey: for OpSendInvalidate and OpLocalInvalidate

	// Operand is added by OpFetchAdd, and stored by OpAtomicWrite. OpCompareSwap stores it if the word equals Compare.
	// In C, the operand of an add and the value to compare are both compare_add, and the value to store is swap.
	Operand, Compare uint64

	To Destination // wr.ud: for UD

	bind *driver.Bind
}

// RecvWR is a work request for a receive queue (struct ibv_recv_wr).
type RecvWR struct {
	ID  uint64 // wr_id: returned in the completion
	SGL []SGE  // sg_list: the memory that the message fills
}

// There are two ways to post, and on a software device both end in soft.QP.AddSend.
//
//   - C programs, cards and devices under fault rules use driver.QP.PostSend.
//     An argument of an interface method escapes to the heap, so the requests are first copied to a stage.
//   - A plain software QP is called directly, so an SGL on the caller's stack stays there with no copy.
//
// The second earns its place on shm: staging costs a 64-byte SEND 25 to 40% more CPU time, and an eighth of its rate.

// maxBatch is how many requests are posted under one hold of the device's lock.
const maxBatch = 256

// stage holds copies of requests on their way to driver.QP, and is reused from post to post.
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

// PostSend queues requests, in order (ibv_post_send). If it cannot take one it returns a *PostError, and takes none
// after it. Posting several at once lets them share system calls.
func (qp *QP) PostSend(requests ...SendWR) error {
	if qp.isDirect() {
		return postSends(qp.direct, requests)
	}
	s := &qp.sends
	s.mu.Lock()
	defer s.mu.Unlock()
	for from := 0; from < len(requests); from += len(s.requests) {
		s.requests = s.requests[:0]
		s.sges = s.sges[:0]
		s.inline = s.inline[:0]
		// Too much inline data is refused here, so that it is never copied.
		end := min(from+maxBatch, len(requests))
		for i := from; i < end && len(requests[i].Inline) <= qp.config.MaxInline; i++ {
			s.add(&requests[i], qp.config.Type)
		}
		if len(s.requests) == 0 {
			return &PostError{Index: from, ID: requests[from].ID, Err: driver.ErrInvalid.Errorf(
				"the request has %d inline bytes, and the QP was made for %d (MaxInline)", len(requests[from].Inline), qp.config.MaxInline)}
		}
		if n, err := qp.impl().PostSend(s.requests); err != nil {
			return &PostError{Index: from + n, ID: requests[from+n].ID, Err: err}
		}
	}
	return nil
}

// postSends is PostSend for a plain software QP.
func postSends(qp *soft.QP, requests []SendWR) error {
	qp.BeginSends()
	for i := range requests {
		if i%maxBatch == maxBatch-1 {
			qp.EndSends()
			qp.BeginSends()
		}
		var out driver.SendWR
		wr := &requests[i]
		wr.convert(&out, qp.Type())
		if err := qp.AddSend(&out, asList(wr.SGL), wr.Inline); err != nil {
			qp.EndSends()
			return &PostError{Index: i, ID: wr.ID, Err: err}
		}
	}
	qp.EndSends()
	return nil
}

// asList views a list as the driver's. The compiler checks that the two structs agree.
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
	out.ID = wr.ID
	out.Op = wr.Op
	out.Imm = wr.Imm
	out.Signaled = !wr.Unsignaled
	out.Fence = wr.Fence
	out.Solicited = wr.Solicited
	out.RemoteAddr = wr.Remote.Addr
	out.RKey = wr.Remote.Key
	out.Operand = wr.Operand
	out.Compare = wr.Compare
	if wr.Op == OpSendInvalidate || wr.Op == OpLocalInvalidate {
		out.Imm = wr.Invalidate
	}
	if kind == UD && wr.To.AH != nil {
		out.AH = wr.To.AH.impl
		out.DestQP = wr.To.QP
		out.RKey = wr.To.QKey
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

// PostRecv queues receives (ibv_post_recv), as PostSend does requests. Each SEND, and each WRITE with immediate, takes
// one.
func (qp *QP) PostRecv(requests ...RecvWR) error {
	direct := qp.direct
	if !qp.isDirect() || len(requests) > maxBatch {
		return qp.recvs.post(qp.impl(), requests)
	}
	direct.Device().Lock()
	defer direct.Device().TransmitAndUnlock()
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
	for from := 0; from < len(requests); from += maxBatch {
		s.requests = s.requests[:0]
		s.sges = s.sges[:0]
		for i := from; i < min(from+maxBatch, len(requests)); i++ {
			s.requests = append(s.requests, driver.RecvWR{ID: requests[i].ID, SGL: s.copyList(requests[i].SGL)})
		}
		if n, err := queue.PostRecv(s.requests); err != nil {
			return &PostError{Index: from + n, ID: requests[from+n].ID, Err: err}
		}
	}
	return nil
}
