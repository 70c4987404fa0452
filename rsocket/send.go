package rsocket

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire/rs"
	"github.com/verbena-rdma/verbena/verbs"
)

const (
	outSize = 256 << 10
	// maxMessage lets the peer begin on a large Write while the rest is on its way. On RoCE a smaller one costs
	// system calls, since a message's first and last packets cannot share one with the others.
	maxMessage = 256 << 10
	// These credits are kept for the end of the stream. They cover all that the ring can hold back, so closing never
	// waits for the peer's program to read. Until then they keep receives free for messages that take no credit.
	spareCredits = 16
	// Data leaves these slots of the send queue to offers and credits.
	spareSlots = 2*tableSize + 8
	// A request asks for a completion after so many that did not, or so many of the ring's bytes.
	signalEvery, signalBytes = 32, 16 << 10
)

// sender is the half of a connection that gives data. Its ring holds, in order, bytes that are posted and not complete,
// and then those that wait for a credit or a slot. It never holds more than the peer has offered room for.
type sender struct {
	inline int

	// The peer's offers that are not used up, and the bytes that are left in them.
	offers      [tableSize]rs.Buffer
	taken, used uint64
	room        uint64

	messages, limit           uint16 // of data: how many have gone, and how many may
	mostCredits, spareCredits uint16

	freed, sent, accepted uint64 // bytes of the ring

	posted, completed uint64            // requests
	signaled          uint64            // posted, at the last that asked for a completion
	marks             [sendDepth]uint64 // sent, after each request
	lastData          uint64            // posted, after the last with data
	lastLent          uint64            // posted, after the last from a caller's slice

	flusher  *time.Timer
	flushing bool

	shut     bool         // no more is accepted
	farewell []rs.Message // to follow the data
	fence    bool         // a completion is wanted after that
	bounced  bool         // a Write came after the peer had closed
	deadline deadline
}

func (out *sender) waiting() uint64 { return out.accepted - out.sent }

func (out *sender) add(offer rs.Buffer) {
	out.offers[out.taken%tableSize] = offer
	out.taken++
	out.room += uint64(offer.Length)
}

func (out *sender) complete(posted uint64) {
	out.completed, out.freed = posted, max(out.freed, out.marks[(posted-1)%sendDepth])
}

func checkOffer(offer rs.Buffer) error {
	if offer.Addr+uint64(offer.Length) < offer.Addr {
		return fmt.Errorf("the peer offered %d bytes at %#x, which run past the last address", offer.Length, offer.Addr)
	}
	return nil
}

// credited takes a message of credit, which may have come with an offer.
func (c *Conn) credited(limit uint16) {
	out := &c.out
	if has, had := limit-out.messages, out.limit-out.messages; has > out.mostCredits || has < had {
		c.violation("the peer's credits went from %d to %d, and it has receives for %d", had, int16(has), out.mostCredits)
		return
	}
	out.limit = limit
	for offer := c.takeOffer(); offer.Length > 0 && c.failure == nil; offer = c.takeOffer() {
		if err := checkOffer(offer); err != nil {
			c.violation("%w", err)
		} else if out.taken-out.used == tableSize {
			c.violation("the peer offered more than the %d buffers that its table here holds", tableSize)
		} else {
			out.add(offer)
		}
	}
}

// takeOffer empties the next entry of the table. Its length is 0 if the peer has not filled it.
func (c *Conn) takeOffer() rs.Buffer {
	if device := c.memory.held; device != nil { // it may be arriving just now; a card places it all at once
		device.Lock()
		defer device.Unlock()
	}
	entry := c.memory.table.Bytes()[c.out.taken%tableSize*rs.BufferSize:][:rs.BufferSize]
	offer := rs.ParseBuffer(entry, binary.NativeEndian)
	if offer.Length > 0 {
		clear(entry)
	}
	return offer
}

// canPost reports whether a message can be posted, and leave some slots free.
func (c *Conn) canPost(spare uint64) bool {
	const slotsEach = 2
	return c.failure == nil && !c.peerClosed && c.out.posted-c.out.completed+slotsEach+spare <= sendDepth
}

// sendable returns the most that a data message could carry now.
func (c *Conn) sendable() int {
	out := &c.out
	spare := out.spareCredits
	if out.shut {
		spare = 0
	}
	if out.room == 0 || out.limit-out.messages <= spare || !c.canPost(spareSlots) {
		return 0
	}
	return int(min(out.offers[out.used%tableSize].Length, maxMessage))
}

// postData writes to the buffer on offer. The request has the data, which is no more than is sendable.
func (c *Conn) postData(request *verbs.SendWR, size int, signal bool) {
	out := &c.out
	offer := &out.offers[out.used%tableSize]
	request.Remote = verbs.Remote{Addr: offer.Addr, Key: offer.Key}
	if offer.Addr, offer.Length = offer.Addr+uint64(size), offer.Length-uint32(size); offer.Length == 0 {
		out.used++
	}
	out.room -= uint64(size)
	out.messages++
	c.post(request, rs.NewMessage(rs.OpData, uint32(size)), signal)
	out.lastData = out.posted
}

// post sends a message, with the WRITE that a request describes if it has any data.
func (c *Conn) post(request *verbs.SendWR, m rs.Message, signal bool) {
	if c.messagesAreSends {
		c.postWithSend(request, m, signal)
		return
	}
	request.Op, request.Imm = verbs.OpWriteImm, uint32(m)
	c.number(request, signal)
	c.check(c.qp.PostSend(*request))
}

func (c *Conn) postWithSend(request *verbs.SendWR, m rs.Message, signal bool) {
	requests, first := [2]verbs.SendWR{*request}, 1
	if len(request.SGL)+len(request.Inline) > 0 {
		requests[0].Op, first = verbs.OpWrite, 0
		c.number(&requests[0], false)
	}
	requests[1].SGL = []verbs.SGE{c.memory.notes.SGE(binary.NativeEndian.AppendUint32(c.memory.sendNote(c.out.posted), uint32(m)))}
	c.number(&requests[1], signal)
	c.check(c.qp.PostSend(requests[first:]...))
}

// probe posts an empty WRITE, which the peer's device acknowledges and its program never sees.
func (c *Conn) probe(signal bool) {
	request := verbs.SendWR{Op: verbs.OpWrite, Remote: verbs.Remote{Addr: c.in.table.Addr, Key: c.in.table.Key}}
	c.number(&request, signal)
	c.check(c.qp.PostSend(request))
}

// number takes a slot for a request.
func (c *Conn) number(request *verbs.SendWR, signal bool) {
	out := &c.out
	out.marks[out.posted%sendDepth] = out.sent
	out.posted++
	if signal = signal || out.posted-out.signaled >= signalEvery; signal {
		out.signaled = out.posted
	}
	request.ID, request.Unsignaled = out.posted, !signal
}

// transmit posts what waits in the ring, and then what is to follow it.
func (c *Conn) transmit() {
	out := &c.out
	for out.waiting() > 0 {
		at := int(out.sent % outSize)
		size := min(c.sendable(), int(out.waiting()), outSize-at)
		if size == 0 {
			return
		}
		signal := out.sent/signalBytes != (out.sent+uint64(size))/signalBytes
		out.sent += uint64(size)
		c.postData(&verbs.SendWR{SGL: []verbs.SGE{c.memory.out.SGE(c.memory.out.Bytes()[at:][:size])}}, size, signal)
	}
	for ; len(out.farewell) > 0 && c.canPost(0); out.farewell = out.farewell[1:] {
		c.post(new(verbs.SendWR), out.farewell[0], true)
	}
	if out.fence && c.canPost(0) {
		if out.fence = false; out.signaled != out.posted {
			c.probe(true)
		}
	}
}

// unsent reports whether something has yet to be posted, and can be.
func (c *Conn) unsent() bool {
	return (c.out.waiting() > 0 || len(c.out.farewell) > 0 || c.out.fence) && c.failure == nil && !c.peerClosed
}

// flushSoon sees to it that what waits is sent even if the program calls nothing. Its next call usually comes first.
func (c *Conn) flushSoon() {
	const soon = 200 * time.Microsecond
	out := &c.out
	if out.flushing || !c.unsent() {
		return
	}
	if out.flushing = true; out.flusher != nil {
		out.flusher.Reset(soon)
		return
	}
	out.flusher = time.AfterFunc(soon, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for c.unsent() {
			c.await()
		}
		out.flushing = false
	})
}
