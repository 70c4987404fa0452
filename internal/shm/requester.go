package shm

import (
	"encoding/binary"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/wire/ib"
)

// requester is the part of a connection that sends this end's requests. A request's End is the position after its
// last slot. A READ or an atomic is called a fetch.
type requester struct {
	requestsOut writer
	responsesIn reader

	current uint64 // the position in the send queue of the first request that is not wholly sent
	sent    uint32 // bytes of it
	fetches int    // sent and not complete
	fetched uint32 // bytes of the oldest that have arrived
}

// operandsSize is the data of an atomic: its operand, and what to compare with.
const operandsSize = 16

// transmit writes requests until the lane is full.
func (c *conn) transmit() {
	for sends := &c.qp.Sends; !c.closed && c.current < sends.Tail(); {
		w := sends.At(c.current)
		if c.sent == 0 && !c.begin(w) || !w.Op.IsLocal() && !c.send(w) {
			return
		}
		w.End, c.sent = c.requestsOut.next, 0
		c.current++
		if w.Op.IsLocal() {
			c.retire()
		}
	}
}

// begin does what comes before a request's first piece, and reports whether the request can go on.
func (c *conn) begin(w *soft.SendRequest) bool {
	switch {
	// An earlier READ may yet need the key that a local invalidate kills.
	case w.Fence && c.fetches > 0, w.Op == driver.OpLocalInvalidate && c.current != c.qp.Sends.Head():
		return false
	case w.Op.IsLocal():
		return c.passes(c.qp.RunLocal(w))
	case w.Length <= inlineSize && !w.Op.Fetches(): // it has one piece, so gathering that checks all
		return true
	}
	return c.passes(driver.LocalProtectionError, c.qp.CheckSend(w))
}

// passes fails the current request on an error, if it is the oldest. If it is not, the earlier ones get to finish
// first, and the same fault is met again afterwards.
func (c *conn) passes(status driver.Status, err error) bool {
	if err != nil && c.current == c.qp.Sends.Head() {
		c.qp.FailSend(c.current, status, err)
	}
	return err == nil
}

// send reports whether it has written the rest of a request.
func (c *conn) send(w *soft.SendRequest) bool {
	size := w.Length
	if w.Op.Fetches() {
		size = operandsSize
	}
	for {
		data, ok := c.requestsOut.reserve(size - c.sent)
		switch {
		case !ok:
			return false
		case w.Op.Fetches():
			binary.NativeEndian.PutUint64(data, w.Operand)
			binary.NativeEndian.PutUint64(data[8:], w.Compare)
			c.fetches++
		case !c.passes(driver.LocalProtectionError, c.gather(data, w)):
			return false
		}
		c.commitRequest(w, len(data))
		if c.sent += uint32(len(data)); c.sent == size {
			return true
		}
	}
}

func (c *conn) gather(data []byte, w *soft.SendRequest) error {
	if len(data) == maxPiece {
		var room [1][]byte
		if pieces, err := c.qp.Pieces(room[:0], w, c.sent, maxPiece); err == nil && len(pieces) == 1 {
			return c.requestsOut.copy(data, pieces[0])
		}
	}
	return c.qp.Gather(data, w, c.sent)
}

func (c *conn) commitRequest(w *soft.SendRequest, size int) {
	// Behind other requests, the acknowledgement that this one carries might wait for a receive.
	if c.requestsOut.empty() {
		c.requestsIn.told = c.requestsIn.next
	}
	c.requestsOut.slot().describe(w)
	c.commit(&c.requestsOut, size)
}

func (r *request) describe(w *soft.SendRequest) {
	r.op, r.addr, r.key, r.length, r.imm, r.solicited = w.Op, w.RemoteAddr, w.RemoteKey, w.Length, w.Imm, 0
	if w.Solicited {
		r.solicited = 1
	}
}

func (c *conn) commit(lane *writer, size int) {
	lane.commit(size, c.requestsIn.next)
	c.alertPeer()
	c.d.Tally.PacketsSent++
	c.d.moved += size
}

// acknowledgedUpTo takes the acknowledgement in a piece, which may be older than the last.
func (c *conn) acknowledgedUpTo(taken uint32) {
	freed := c.requestsOut.freed
	if ahead := int32(taken - uint32(freed)); ahead > 0 {
		c.acknowledged(freed + uint64(ahead))
	}
}

// acknowledged notes that the peer has carried out so many slots of requests.
func (c *conn) acknowledged(taken uint64) {
	switch {
	case c.closed || taken <= c.requestsOut.freed:
	case c.requestsOut.free(taken):
		c.progress++
		c.answers++
		c.retire()
	default:
		c.garbled("it acknowledges %d requests of %d", taken, c.requestsOut.next)
	}
}

// retire completes the requests that the peer has carried out. Only its response ends a fetch.
func (c *conn) retire() {
	for sends := &c.qp.Sends; sends.Head() < c.current; c.qp.CompleteSend() {
		if w := sends.Front(); w.End > c.requestsOut.freed || w.Op.Fetches() {
			return
		}
	}
}

// takeResponses places up to about so many bytes.
func (c *conn) takeResponses(most int) {
	in := &c.responsesIn
	for range responseSlots {
		if c.closed || !in.ready() {
			break
		}
		var p piece
		if !in.read(&p) {
			c.garbled("a response lies outside its ring")
		} else if c.acknowledgedUpTo(p.taken); !c.closed && c.placeResponse(p.data) {
			in.next++
			c.took(len(p.data))
			c.answers++
			if len(p.data) > inlineSize {
				c.tell(&c.mine.responses, in)
			}
		}
		if most -= len(p.data); most <= 0 {
			break
		}
	}
	// The peer need not hear of a few small responses at once, since the lane has room for more.
	if !c.closed && in.next-in.told >= responseSlots/4 {
		c.tell(&c.mine.responses, in)
	}
	c.more = c.more || in.ready()
}

func (c *conn) took(size int) {
	c.progress++
	c.d.Tally.PacketsReceived++
	c.d.moved += size
}

// placeResponse reports whether the QP has survived a piece of the oldest fetch.
func (c *conn) placeResponse(data []byte) bool {
	sends, size := &c.qp.Sends, uint32(len(data))
	if sends.Head() == c.current || !sends.Front().Op.Fetches() || !fits(size, sends.Front().Length-c.fetched) {
		c.garbled("a response of %d bytes answers no request", size)
		return false
	}
	w := sends.Front()
	if err := c.qp.Fetched(w, c.fetched, data); err != nil {
		c.qp.FailSend(sends.Head(), driver.LocalProtectionError, err)
		return false
	}
	if c.fetched += size; c.fetched == w.Length {
		c.fetched = 0
		c.fetches--
		c.requestsOut.free(w.End)
		c.qp.CompleteSend()
		c.retire()
	}
	return true
}

// fits reports whether a piece can be the next of a message that has so many bytes left.
func fits(size, left uint32) bool { return size == left || size > 0 && size < left }

// noteStalls counts the times that a request has found no receive. The peer applies the limit, since only it knows
// whether a receive came in time.
func (c *conn) noteStalls(word uint64) {
	count, delay := word>>8-c.seenStalls>>8, ib.RNR(uint8(word)).Delay()
	if c.seenStalls = word; count > 1<<32 {
		c.garbled("it counts %d more waits for a receive", count)
		return
	}
	c.qp.Stats.RNRStalls += count
	c.qp.Stats.RNRWait += time.Duration(count) * delay
	c.d.Tally.RNRStalls += count
	c.answers++
	c.excusedTo = c.d.time() + delay
}
