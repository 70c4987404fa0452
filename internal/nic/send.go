package nic

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/nic/abi"
	"github.com/verbena-rdma/verbena/internal/nic/lib"
)

// siwLendsFrom is the smallest size of a page.
const siwLendsFrom = 4096

// record is a request that has not completed. The card knows it by its position in its queue.
type record struct {
	id       uint64
	op       driver.Op
	signaled bool
	owed     bool // the card is to complete it even if it succeeds
	posted   bool // if not, the QP was out of service
	hidden   bool // it binds a grant
	length   uint32
	key      uint32 // the remote one, or that which it binds or invalidates
	addr     uint64
	list     []abi.SGE // as the card is given it; its memory stays with the slot
	doubt    error     // why a bind or an invalidation is likely to fail
	before   binding   // what a bind replaces

	done   bool // the rest is how it ended
	status driver.Status
	err    error
}

// setList copies a list, less its empty entries, which to some cards mean 2 GiB.
func (r *record) setList(entries []driver.SGE) {
	for _, sge := range entries {
		if sge.Length > 0 {
			r.list = append(r.list, abi.SGE{Addr: sge.Addr, Length: sge.Length, Lkey: sge.Key})
		}
	}
}

var opcodes = [...]int32{
	driver.OpSend: abi.IBV_WR_SEND, driver.OpSendImm: abi.IBV_WR_SEND_WITH_IMM, driver.OpSendInvalidate: abi.IBV_WR_SEND_WITH_INV,
	driver.OpWrite: abi.IBV_WR_RDMA_WRITE, driver.OpWriteImm: abi.IBV_WR_RDMA_WRITE_WITH_IMM, driver.OpRead: abi.IBV_WR_RDMA_READ,
	driver.OpCompareSwap: abi.IBV_WR_ATOMIC_CMP_AND_SWP, driver.OpFetchAdd: abi.IBV_WR_ATOMIC_FETCH_AND_ADD,
	driver.OpLocalInvalidate: abi.IBV_WR_LOCAL_INV,
}

// PostSend implements driver.QP.
func (qp *QP) PostSend(requests []driver.SendWR) (taken int, err error) {
	qp.mu.Lock()
	late := qp.state > driver.StateRTS
	if err = qp.usable(); err == nil && qp.state < driver.StateRTS {
		err = driver.ErrInvalid.Errorf("the QP is in state %v, and sends only in RTS; connect it first", qp.state)
	}
	for err == nil && taken < len(requests) {
		if wr := &requests[taken]; wr.Op != driver.OpBind {
			var n int
			n, err = qp.postList(requests[taken:])
			taken += n
		} else if err = qp.checkRequest(wr, 0); err == nil {
			if err = qp.postBind(wr, false); err == nil {
				taken++
			}
		}
	}
	qp.mu.Unlock()
	if late {
		qp.flushLate()
	}
	return taken, err
}

// postList posts, in one call, the requests up to the first bind or the first that is refused.
func (qp *QP) postList(requests []driver.SendWR) (n int, err error) {
	if qp.config.Type == driver.UD { // so that no address handle is freed meanwhile
		qp.dev.keysMu.RLock()
		defer qp.dev.keysMu.RUnlock()
	}
	list := slices.Grow(qp.sendList[:0], len(requests))
	for ; n < len(requests) && requests[n].Op != driver.OpBind; n++ {
		wr := &requests[n]
		length := driver.TotalLength(wr.SGL) + uint64(len(wr.Inline))
		if err = qp.checkRequest(wr, length); err != nil {
			break
		}
		list = append(list, abi.SendWR{})
		if qp.translate(&list[n], wr, qp.record(wr, length)); n > 0 {
			list[n-1].Next = &list[n]
		}
	}
	if qp.sendList = list; n == 0 || qp.state != driver.StateRTS {
		return n, err
	}
	qp.bad = 0
	refusal := qp.frame.Do(qp.dev.context.PostSend, lib.At(qp.c), lib.At(&list[0]), lib.At(&qp.bad))
	runtime.KeepAlive(requests) // their inline data
	if refusal == nil {
		return n, err
	}
	// If the card names no request, it has them all and could not be roused, as when the connection has just ended.
	// They will then be flushed.
	if taken := takenOf(list, qp.bad); taken < n && qp.cardState() == abi.IBV_QPS_RTS {
		qp.unrecord(n - taken)
		return taken, qp.dev.refused(fmt.Sprint("post a ", requests[taken].Op), refusal)
	}
	qp.stranded()
	return n, err
}

// takenOf returns how many requests of a list come before the one at an address.
func takenOf[T any](list []T, bad uintptr) int {
	return int(min((bad-lib.At(&list[0]))/unsafe.Sizeof(list[0]), uintptr(len(list))))
}

// stranded sees to it that work is flushed which was posted as the card took the QP out of service.
func (qp *QP) stranded() { go qp.failed(qp.service) }

func (qp *QP) checkRequest(wr *driver.SendWR, length uint64) error {
	noReads := qp.attr.InitiatorDepth == 0 && qp.state == driver.StateRTS
	if err := qp.dev.caps.CheckSend(&qp.config, wr, len(wr.SGL), len(wr.Inline), length, noReads); err != nil {
		return err
	}
	switch ah, _ := wr.AH.(*AH); {
	case wr.Op == driver.OpFastRegister, wr.Op == driver.OpLocalInvalidate && qp.dev.caps.GrantSlots == 0:
		return driver.ErrUnsupported.Errorf("%s cannot post a %v", qp.dev.name, wr.Op)
	case wr.Op == driver.OpRead && wr.Fence && qp.dev.vendor == vendorSiw:
		return driver.ErrUnsupported.Errorf("%s cannot fence a READ", qp.dev.name)
	case qp.config.Type == driver.UD && (ah == nil || ah.pd != qp.pd || ah.c == nil):
		return driver.ErrInvalid.Errorf("a UD request needs an open address handle from the QP's PD")
	case int(qp.sendSlots.Load()) >= qp.config.SendDepth:
		return driver.ErrQueueFull.Errorf("the send queue's %d slots are all taken; "+
			"a slot is freed by polling its request's completion, or a later one", qp.config.SendDepth)
	}
	return nil
}

func (qp *QP) record(wr *driver.SendWR, length uint64) *record {
	r := qp.sends.Extend()
	*r = record{
		id: wr.ID, op: wr.Op, signaled: wr.Signaled, posted: qp.state == driver.StateRTS, length: uint32(length), list: r.list[:0],
	}
	// For siw's READs, see completeSend. It also lends TCP the pages of a long request that is not signalled, and TCP
	// may read them after a later request has completed.
	r.owed = wr.Signaled || qp.dev.vendor == vendorSiw && (wr.Op == driver.OpRead || length >= siwLendsFrom)
	if wr.Op == driver.OpSendInvalidate || wr.Op == driver.OpLocalInvalidate {
		if r.key = wr.Imm; wr.Op == driver.OpLocalInvalidate {
			r.doubt = qp.pd.checkInvalidate(r.key)
		}
	} else if !wr.Op.IsSend() {
		r.key, r.addr = wr.RemoteKey, wr.RemoteAddr
	}
	qp.sendSlots.Add(1)
	return r
}

// unrecord takes back the newest records.
func (qp *QP) unrecord(n int) {
	qp.sends.Truncate(qp.sends.Tail() - uint64(n))
	qp.sendSlots.Add(int32(-n))
}

func flagsOf(wr *driver.SendWR, r *record) (flags uint32) {
	if r.owed {
		flags |= abi.IBV_SEND_SIGNALED
	}
	if wr.Fence {
		flags |= abi.IBV_SEND_FENCE
	}
	if wr.Solicited {
		flags |= abi.IBV_SEND_SOLICITED
	}
	return flags
}

func (qp *QP) translate(c *abi.SendWR, wr *driver.SendWR, r *record) {
	c.WRID, c.Opcode, c.SendFlags = qp.sends.Tail()-1, opcodes[wr.Op], flagsOf(wr, r)
	switch r.setList(wr.SGL); {
	case len(wr.Inline) > 0:
		c.SendFlags |= abi.IBV_SEND_INLINE
		r.list = append(r.list, abi.SGE{Addr: uint64(lib.At(&wr.Inline[0])), Length: r.length})
	case wr.Op == driver.OpRead && r.length == 0 && qp.pd.empty != nil:
		r.list = append(r.list, qp.pd.noBytes())
	}
	if c.SGList, c.NumSGE = unsafe.SliceData(r.list), int32(len(r.list)); len(wr.Inline) > 0 {
		r.list = r.list[:0] // no key can be at fault
	}
	switch wr.Op {
	case driver.OpSendImm, driver.OpWriteImm:
		c.ImmData = swapOrder(wr.Imm)
	case driver.OpSendInvalidate, driver.OpLocalInvalidate:
		c.ImmData = wr.Imm
	}
	switch {
	case qp.config.Type == driver.UD:
		*c.UD() = abi.UD{AH: lib.At(wr.AH.(*AH).c), RemoteQPN: wr.DestQP, RemoteQkey: wr.RemoteKey}
	case wr.Op == driver.OpFetchAdd:
		*c.Atomic() = abi.Atomic{RemoteAddr: r.addr, Rkey: r.key, CompareAdd: wr.Operand}
	case wr.Op == driver.OpCompareSwap:
		*c.Atomic() = abi.Atomic{RemoteAddr: r.addr, Rkey: r.key, CompareAdd: wr.Compare, Swap: wr.Operand}
	default:
		*c.RDMA() = abi.RDMA{RemoteAddr: r.addr, Rkey: r.key}
	}
}

// swapOrder converts between the host's byte order and the network's.
func swapOrder(v uint32) uint32 {
	var b [4]byte
	binary.NativeEndian.PutUint32(b[:], v)
	return binary.BigEndian.Uint32(b[:])
}
