package shm

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/racesync"
	"github.com/verbena-rdma/verbena/internal/soft"
)

// This file has the short cuts for a SEND or a WRITE that fits its slot. See soft.Express.

// Room implements soft.Express.
func (c *conn) Room(size uint32) ([]byte, bool) {
	out := &c.requestsOut
	if size > inlineSize || c.current != c.qp.Sends.Tail() || out.full() {
		return nil, false
	}
	return out.slot().inline[inlineSize-size:], true
}

// Filled implements soft.Express.
func (c *conn) Filled(w *soft.SendRequest) {
	c.commitRequest(w, int(w.Length))
	w.End = c.requestsOut.next
	c.current++
}

// takeExpress carries out the request that is ready if it is a plain one, and reports whether it has.
func (c *conn) takeExpress() bool {
	racesync.Order()
	s := c.requestsIn.slot()
	size, m := s.size, soft.Whole{Op: s.op, Solicited: s.solicited != 0, Key: s.key, Imm: s.imm, Addr: s.addr}
	if size > inlineSize || size != s.length || m.Op > driver.OpWriteImm || m.Op == driver.OpSendInvalidate || c.done > 0 || c.tries > 0 {
		return false
	}
	if c.acknowledgedUpTo(s.taken); c.closed || !c.qp.TakeExpress(&m, s.inline[inlineSize-size:]) {
		return false
	}
	c.requestsIn.next++
	c.took(int(size))
	return true
}

// hurry is a pass for a patient caller that takes one plain request and nothing else, and reports whether it has.
// It leaves the device restless, so the next pass is a whole one.
func (d *Device) hurry(c *conn) bool {
	if c.closed || !c.ticking || !c.requestsIn.ready() || !c.takeExpress() {
		return false
	}
	c.more, c.activeAt, d.restless = true, d.lookedAt, true
	return true
}
