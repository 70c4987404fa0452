package rsocket

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/verbena-rdma/verbena/verbs"
)

const (
	// On a software device, a Write of this size goes out from the caller's slice, all but its tail. That is copied, and
	// keeps the peer busy while the rest completes and the next Write begins.
	lendFrom, tailSize = 256 << 10, 128 << 10
	// lentAddr is the address that a lent slice is given.
	lentAddr = 1 << 32
	// While small writes wait for credits, the CQ is polled once for so many bytes.
	pollEvery = 4 << 10
)

// Write returns when all of p is on its way, and waits while the peer's buffer is full. As with TCP, that is no promise
// that it arrives: the first Write after the peer has closed succeeds, and the next fails with syscall.EPIPE.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.begin(&c.writing)
	n, err = c.write(p)
	c.end(&c.writing)
	return n, c.opError("write", err)
}

func (c *Conn) write(p []byte) (n int, err error) {
	out := &c.out
	c.catchUp()
	err = c.writeError()
	if c.peerClosed && errors.Is(err, syscall.EPIPE) && !out.shut && !out.bounced && len(p) <= outSize {
		out.bounced = len(p) > 0
		return len(p), nil
	}
	if err == nil && len(p) >= lendFrom && c.memory.lent != nil && out.completed >= out.lastLent {
		c.memory.lent.Move(p, lentAddr)
		n, err = c.lend(p[:len(p)-tailSize])
		defer c.reclaim(p[:n])
	}
	for err == nil && n < len(p) {
		accepted := c.accept(p[n:])
		if n += accepted; accepted == 0 {
			c.await()
		}
		if n < len(p) || c.failure != nil {
			err = c.writeError()
		}
	}
	c.flushSoon()
	c.busy()
	return n, err
}

// catchUp takes the peer's last messages, if the connection has ended. A program that only writes seldom polls.
func (c *Conn) catchUp() {
	select {
	case <-c.conn.Done():
		for c.failure == nil {
			c.await()
		}
	default:
	}
}

func (c *Conn) writeError() error {
	switch {
	case c.closed:
		return errClosed
	case c.out.deadline.passed:
		return os.ErrDeadlineExceeded
	case c.peerClosed:
		return syscall.EPIPE
	case c.failure != nil && c.in.ended: // as in TCP, a reset after the end of the stream is a broken pipe
		return fmt.Errorf("%w: %w", syscall.EPIPE, errors.Unwrap(c.failure))
	case c.failure != nil:
		return c.failure
	case c.out.shut:
		return syscall.EPIPE
	}
	return nil
}

// accept posts or copies some of p, and returns how much.
func (c *Conn) accept(p []byte) int {
	out := &c.out
	if len(p) <= out.inline && out.waiting() == 0 && len(p) <= c.sendable() {
		c.postData(&verbs.SendWR{Inline: p}, len(p), false)
		return len(p)
	}
	if out.freed == out.accepted { // starting again from the front keeps to few pages
		out.accepted = (out.accepted + outSize - 1) / outSize * outSize
		out.freed, out.sent = out.accepted, out.accepted
	}
	waited := out.waiting()
	size := min(uint64(len(p)), out.room-waited, outSize-(out.accepted-out.freed), outSize/2)
	n := copy(c.memory.out.Bytes()[out.accepted%outSize:], p[:size])
	out.accepted += uint64(n)
	c.idle.dirtOut += n
	if c.transmit(); n > 0 && out.waiting() > 0 && (waited == 0 || waited/pollEvery != out.waiting()/pollEvery) {
		c.poll()
	}
	return n
}

// lend posts the start of the slice that is lent.
func (c *Conn) lend(p []byte) (n int, err error) {
	for out := &c.out; err == nil && n < len(p); err = c.writeError() {
		size := min(c.sendable(), len(p)-n)
		if size == 0 || out.waiting() > 0 {
			c.await()
			continue
		}
		c.postData(&verbs.SendWR{SGL: []verbs.SGE{{Addr: lentAddr + uint64(n), Length: uint32(size), Key: c.memory.lentKey}}}, size, true)
		n, out.lastLent = n+size, out.posted
	}
	return n, err
}

// reclaim takes back what was posted from the caller's slice. If the Write cannot wait for that to complete, the device
// goes on with a copy.
func (c *Conn) reclaim(posted []byte) {
	out := &c.out
	for out.completed < out.lastLent && c.writeError() == nil {
		c.await()
	}
	if c.released {
		return
	}
	from := len(posted)
	if out.completed < out.lastLent && c.failure == nil {
		from = max(0, from-int(out.lastLent-out.completed)*maxMessage)
	}
	c.memory.lent.Move(append([]byte(nil), posted[from:]...), lentAddr+uint64(from))
}
