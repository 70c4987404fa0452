package rsocket

import (
	"io"
	"os"
	"sync"

	"github.com/verbena-rdma/verbena/internal/wire/rs"
	"github.com/verbena-rdma/verbena/verbs"
)

// credits is how many data messages the peer may send ahead. The other receives are for its offers, its credits and its
// last words.
const credits = recvDepth - 2*tableSize

// receiver is the half of a connection that takes data. Its ring holds, in order, bytes that have arrived and are
// unread, and then the buffers on offer.
type receiver struct {
	window, piece int       // the sizes of the ring, and of an offer
	table         rs.Buffer // the peer's
	most          uint64    // offers at a time

	read, arrived, offered uint64 // bytes since the start
	readAt, offerAt        int    // places in the ring
	offers, filled         uint64
	ends                   [tableSize]uint64 // offered, after each offer that is not filled

	messages, limit uint16 // of data: how many have come, and how many may
	receives        uint64 // ever posted
	unposted        int

	ended    bool // the peer will send no more
	shut     bool // by CloseRead
	deadline deadline
}

// Read reads what has arrived, and waits only if nothing has.
func (c *Conn) Read(p []byte) (n int, err error) {
	c.begin(&c.reading)
	if len(p) >= divertFrom && c.memory.held != nil {
		n, err = c.readInPlace(p)
	} else if err = c.awaitData(len(p) > 0); err == nil {
		n = c.take(p)
	}
	c.end(&c.reading)
	return n, err
}

const relaySize = 128 << 10

var relayBuffers = sync.Pool{New: func() any { return new([relaySize]byte) }}

// WriteTo copies the stream to w until it ends, for io.Copy. It holds a buffer only while there is data.
func (c *Conn) WriteTo(w io.Writer) (total int64, err error) {
	for {
		c.begin(&c.reading)
		if err := c.awaitData(true); err != nil {
			if c.end(&c.reading); err == io.EOF { //nolint:errorlint // a reset may have one among its causes
				err = nil
			}
			return total, err
		}
		buffer := relayBuffers.Get().(*[relaySize]byte)
		taken := c.take(buffer[:])
		c.end(&c.reading)
		n, err := w.Write(buffer[:taken])
		relayBuffers.Put(buffer)
		if total += int64(n); err != nil {
			return total, err
		} else if n < taken {
			return total, io.ErrShortWrite
		}
	}
}

// awaitData returns nil once there is something to read, or else the error of a Read.
func (c *Conn) awaitData(wanted bool) error {
	for in, polled := &c.in, false; ; {
		switch {
		case c.closed:
			return c.opError("read", errClosed)
		case in.deadline.passed:
			return c.opError("read", os.ErrDeadlineExceeded)
		case in.arrived > in.read || !wanted:
			return nil
		case in.ended:
			return io.EOF
		case c.failure != nil:
			return c.opError("read", c.failure)
		case !in.shut:
			c.await()
		case polled:
			return io.EOF
		default:
			c.poll()
			polled = true
		}
	}
}

// take copies out of the ring. Each piece is offered again as soon as it is empty.
func (c *Conn) take(p []byte) (n int) {
	in, ring := &c.in, c.memory.in.Bytes()
	for p = p[:min(uint64(len(p)), in.arrived-in.read)]; n < len(p); {
		n += c.consume(copy(p[n:], ring[in.readAt:min(in.readAt+in.piece, len(ring))]))
	}
	return n
}

// consume notes that the program has some more bytes, and returns how many.
func (c *Conn) consume(n int) int {
	in := &c.in
	if in.read, in.readAt = in.read+uint64(n), in.readAt+n; in.readAt >= in.window {
		in.readAt -= in.window
	}
	c.replenish()
	c.busy()
	return n
}

// received takes one of the peer's messages.
func (c *Conn) received(d *verbs.Completion) {
	in, m := &c.in, rs.Message(d.Imm)
	in.unposted++
	switch {
	case c.messagesAreSends && d.Op == verbs.OpRecv && d.Length == rs.MessageSize:
		m = rs.Message(c.peerOrder.Uint32(c.memory.recvNote(d.ID)))
	case c.messagesAreSends || d.Op != verbs.OpRecvWriteImm:
		c.violation("the peer sent %d bytes that are no message of rsockets", d.Length)
		return
	case m.Op() == rs.OpData && m.Value() != d.Length:
		c.violation("the peer wrote %d bytes, and announced %d", d.Length, m.Value())
		return
	}
	switch {
	case m.Op() == rs.OpData:
		c.arrive(m.Value())
		return // its receive is posted again with the next credits
	case m.Op() == rs.OpCredit:
		c.credited(uint16(m.Value()))
	case m == rs.Shutdown || m == rs.Disconnect:
		in.ended, c.peerClosed = true, c.peerClosed || m == rs.Disconnect
	case m != rs.KeepAlive:
		c.violation("the peer sent a message that has no place here: %v", m)
	}
	c.repost()
}

func (c *Conn) arrive(size uint32) {
	switch in := &c.in; {
	case in.ended:
		c.violation("the peer sent %d bytes after the end of its stream", size)
	case in.messages == in.limit:
		c.violation("the peer sent more messages than it had credits for")
	case uint64(size) > in.offered-in.arrived:
		c.violation("the peer announced %d bytes, and its buffers here had room for %d", size, in.offered-in.arrived)
	default:
		in.messages++
		for in.arrived += uint64(size); in.filled < in.offers && in.ends[in.filled%tableSize] <= in.arrived; {
			in.filled++
		}
	}
}

// replenish offers the peer what room there is, and gives it credits once it has used half.
func (c *Conn) replenish() {
	for in := &c.in; ; {
		size := min(in.piece, in.window-in.offerAt)
		if in.offers-in.filled == in.most || in.offered+uint64(size) > in.read+uint64(in.window) {
			size = 0
		}
		if size == 0 && in.limit-in.messages > credits/2 || in.ended || c.closed || !c.canPost(0) {
			return
		}
		c.credit(size)
	}
}

// credit gives the peer all its credits back, with an offer of so many bytes if that is not 0.
func (c *Conn) credit(size int) {
	in := &c.in
	var request verbs.SendWR
	var sgl [1]verbs.SGE
	if size > 0 {
		request.Remote = verbs.Remote{Addr: in.table.Addr + in.offers%uint64(in.table.Length)*rs.BufferSize, Key: in.table.Key}
		sgl[0] = c.memory.notes.SGE(c.offer(size).Append(c.memory.sendNote(c.out.posted), c.peerOrder))
		request.SGL = sgl[:]
	}
	c.repost()
	in.limit = in.messages + credits
	c.post(&request, rs.NewMessage(rs.OpCredit, uint32(in.limit)), false)
}

// offer sets aside the next bytes of the ring.
func (c *Conn) offer(size int) rs.Buffer {
	in, ring := &c.in, c.memory.in
	remote := ring.Remote(ring.Bytes()[in.offerAt:][:size])
	in.offered, in.offerAt = in.offered+uint64(size), (in.offerAt+size)%len(ring.Bytes())
	in.ends[in.offers%tableSize] = in.offered
	in.offers++
	return rs.Buffer{Addr: remote.Addr, Key: remote.Key, Length: remote.Length}
}

func (c *Conn) repost() { c.check(c.postReceives()) }

var emptyReceives [recvDepth]verbs.RecvWR

func (c *Conn) postReceives() (err error) {
	in, n := &c.in, c.in.unposted
	if in.unposted = 0; !c.messagesAreSends && n > 0 {
		return c.qp.PostRecv(emptyReceives[:n]...)
	}
	for ; n > 0 && err == nil; n-- {
		err = c.qp.PostRecv(verbs.RecvWR{ID: in.receives, SGL: []verbs.SGE{c.memory.notes.SGE(c.memory.recvNote(in.receives))}})
		in.receives++
	}
	return err
}
