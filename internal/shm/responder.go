package shm

import (
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/ib"
)

// responder is the part of a connection that carries out the peer's requests. A request that cannot be finished yet,
// for want of a receive or of room for its response, stays in its slot and holds up those behind it.
type responder struct {
	requestsIn   reader
	responsesOut writer

	open request // the one that is under way
	done uint32  // bytes of it

	stalls     uint64 // on this connection
	tries      int    // that the next request has made to find a receive
	waiting    bool   // for stallTimer
	stallTimer timer.Timer
}

func (c *conn) takeRequests() {
	in, until := &c.requestsIn, c.d.moved+passBytes
	for range requestSlots / 2 { // the peer refills one half while this end empties the other
		if c.closed || !in.ready() {
			return
		}
		if c.takeExpress() {
			continue
		}
		var p piece
		if !in.read(&p) {
			c.garbled("a request lies outside its ring")
			return
		}
		if c.acknowledgedUpTo(p.taken); c.closed || !c.execute(&p) {
			return
		}
		in.next++
		c.took(len(p.data))
		if len(p.data) > inlineSize && in.ready() || len(p.data) >= maxPiece/2 {
			c.tellRequests()
		}
		if c.d.moved >= until {
			break
		}
	}
	c.more = true
}

// execute reports whether it has finished with a piece.
func (c *conn) execute(p *piece) bool {
	size := uint32(len(p.data))
	switch {
	case p.op > driver.OpFetchAdd || int64(p.length) > soft.Limits.MaxMessage || c.done > 0 && p.request != c.open:
		c.garbled("a request has operation %d and %d bytes, after %d bytes of a %v", p.op, p.length, c.done, c.open.op)
		return false
	case p.op.Fetches() && size != operandsSize, !p.op.Fetches() && !fits(size, p.length-c.done):
		c.garbled("a %v of %d bytes has a piece of %d after %d", p.op, p.length, size, c.done)
		return false
	case p.op == driver.OpRead:
		return c.read(p)
	case p.op.IsAtomic():
		return c.atomic(p)
	}
	last := c.done+size == p.length
	if p.op.IsSend() && !c.placeSend(p, last) || !p.op.IsSend() && !c.placeWrite(p, last) {
		return false
	}
	if last {
		c.done = 0
	} else {
		c.open, c.done = p.request, c.done+size
	}
	return true
}

func (c *conn) placeSend(p *piece, last bool) bool {
	qp := c.qp
	if !c.takeRecv() {
		return false
	}
	if uint64(p.length) > qp.RecvRoom() {
		err := fmt.Errorf("a SEND of %d bytes arrived for a receive of %d", p.length, qp.RecvRoom())
		return c.refuse(ib.NAKInvalidRequest, 0, qp.FailRecv(driver.LocalLengthError, err))
	}
	var doomed *soft.Region
	if last && p.op == driver.OpSendInvalidate {
		var err error
		if doomed, err = qp.Invalidatable(p.imm); err != nil {
			return c.deny(p, err)
		}
	}
	if err := qp.Received(c.done, p.data, last); err != nil {
		return c.refuse(ib.NAKOperational, 0, qp.FailRecv(driver.LocalProtectionError, err))
	}
	if doomed != nil {
		doomed.Invalidate()
	}
	if last {
		c.completeRecv(driver.OpRecv, p)
	}
	return true
}

func (c *conn) placeWrite(p *piece, last bool) bool {
	announced := last && p.op == driver.OpWriteImm
	memory, ok := c.remaining(p, driver.RemoteWrite)
	if !ok || announced && !c.takeRecv() {
		return false
	}
	if err := soft.Place(memory, p.data, last); err != nil {
		return c.deny(p, err)
	}
	if announced {
		c.completeRecv(driver.OpRecvWriteImm, p)
	}
	return true
}

func (c *conn) completeRecv(op driver.Op, p *piece) {
	done := driver.Completion{Op: op, Length: p.length, Solicited: p.solicited != 0, SrcQP: c.qp.Settings.DestQP}
	switch p.op {
	case driver.OpSendImm, driver.OpWriteImm:
		done.HasImm, done.Imm = true, p.imm
	case driver.OpSendInvalidate:
		done.HasInvalidated, done.Invalidated = true, p.imm
	}
	c.qp.CompleteRecv(&done)
}

// remaining returns all the memory that a request has yet to use, so that one which runs past the end changes
// nothing. An empty request touches no memory, and its key means nothing.
func (c *conn) remaining(p *piece, needs driver.Access) ([]byte, bool) {
	if p.length == 0 {
		return nil, true
	}
	if c.qp.Settings.Access&needs == 0 {
		return nil, c.invalid(p, fmt.Errorf("the QP's access flags do not allow %v", needs))
	}
	memory, err := c.qp.Memory(p.key, p.addr+uint64(c.done), p.length-c.done, needs)
	return memory, err == nil || c.deny(p, err)
}

func (c *conn) read(p *piece) bool {
	memory, ok := c.remaining(p, driver.RemoteRead)
	for ok {
		var data []byte
		if data, ok = c.responsesOut.reserve(uint32(len(memory))); ok {
			if err := c.responsesOut.copy(data, memory); err != nil {
				return c.deny(p, err)
			}
			memory = memory[len(data):]
			c.commit(&c.responsesOut, len(data))
			c.progress++
			if len(memory) == 0 {
				c.done = 0
				return true
			}
			c.open, c.done = p.request, c.done+uint32(len(data))
		}
	}
	return false
}

func (c *conn) atomic(p *piece) bool {
	p.length = 8
	memory, ok := c.remaining(p, driver.RemoteAtomic)
	if !ok {
		return false
	}
	word, err := soft.WordAt(memory, p.addr)
	if err != nil {
		return c.invalid(p, err)
	}
	result, ok := c.responsesOut.reserve(p.length)
	if !ok {
		return false
	}
	order := binary.NativeEndian
	original, err := word.Apply(p.op == driver.OpFetchAdd, order.Uint64(p.data[8:]), order.Uint64(p.data))
	if err != nil {
		return c.deny(p, err)
	}
	order.PutUint64(result, original)
	c.commit(&c.responsesOut, len(result))
	return true
}

// takeRecv claims a receive. Without one, each passing of the RNR time counts as a try, as if the peer had sent again.
func (c *conn) takeRecv() bool {
	if c.qp.TakeRecv() {
		if c.tries > 0 {
			c.tries, c.waiting = 0, false
			c.d.timers.Remove(&c.stallTimer)
		}
		return true
	}
	if c.waiting {
		return false
	}
	code := c.qp.Settings.RNRTimer
	c.stalls++
	c.tries++
	c.mine.stalls.Store(c.stalls<<8 | uint64(code))
	c.alertPeer()
	if limit := c.id.peerRNRRetry; limit != driver.RetryForever && c.tries > int(limit) {
		return c.refuse(ib.RNR(code), 0, driver.ErrDisconnected.Errorf(
			"the peer gave up on a message for which no receive was posted in %d tries", c.tries))
	}
	c.waiting = true
	c.d.timers.Reset(&c.stallTimer, c.d.time()+ib.RNR(code).Delay())
	return false
}

func (c *conn) stallOver(timer.Time) {
	c.waiting = false
	c.d.heat(c)
}

func (c *conn) deny(p *piece, err error) bool {
	return c.refuse(ib.NAKRemoteAccess, driver.EventQPAccessError, fmt.Errorf("refused the peer's %v: %w", p.op, err))
}

func (c *conn) invalid(p *piece, err error) bool {
	return c.refuse(ib.NAKInvalidRequest, driver.EventQPInvalidRequest, fmt.Errorf("refused the peer's %v: %w", p.op, err))
}

// refuse fails the QP, which ends the connection with a farewell that tells the peer why. It returns false.
func (c *conn) refuse(nak ib.Syndrome, event driver.EventKind, err error) bool {
	c.id.farewell = nak
	c.qp.Fail(event, err)
	return false
}
