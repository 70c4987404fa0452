package iwarp

import (
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/wire/inet"
	"github.com/verbena-rdma/verbena/internal/wire/mpa"
	"github.com/verbena-rdma/verbena/internal/wire/rdmap"
)

const (
	// batchSize is how much goes in one system call. The kernel then copies what the CRC has just brought into the cache.
	batchSize = 6 * maxPayload
	// mostPieces leaves room below the kernel's limit of 1024 for the SGEs of one more FPDU.
	mostPieces = 900
	// copyBelow is the size under which data is copied, since a piece of its own would cost more.
	copyBelow = 2048
)

// batch is the FPDUs of one system call. It is empty whenever the device's lock is free, and no request completes
// while it is not, since it may point into the program's memory.
type batch struct {
	own    []byte // headers, CRCs, and the data that is copied
	cut    int    // how much of own is in pieces
	pieces [][]byte
	lent   int // bytes in the pieces that are not of own
	vector []unix.Iovec
	body   [64]byte // room to build one in
}

func (b *batch) full() bool { return len(b.own)+b.lent >= batchSize || len(b.pieces) >= mostPieces }

// output is the part of a connection that writes to its socket.
type output struct {
	unsent      []byte // what the socket had no room for
	unsentFrom  int
	written     uint64
	broken      unix.Errno // why nothing more can be written
	blocked     bool       // it waits for room
	spoke       bool       // it has sent its start frame
	muted       bool       // it may not send yet
	shutDown    bool
	peerEnded   bool
	termination *rdmap.Termination // to send as its last word

	isReady, isHeld bool
	mulpdu          int // toward a peer that is not Verbena
	mulpduAt        uint64
}

// open starts an FPDU whose payload has n bytes, and returns where it is in the batch.
func (c *conn) open(h *rdmap.Header, n int) (at int) {
	b := &c.d.batch
	at = len(b.own)
	b.own = h.Append(mpa.AppendLength(b.own, h.Opcode.HeaderSize()+n))
	c.d.Tally.PacketsSent++
	return at
}

// seal ends an FPDU that is all in the batch's own memory.
func (c *conn) seal(at int) {
	b := &c.d.batch
	b.own = mpa.AppendEnd(b.own, at, len(b.own)-at-mpa.LengthSize, 0)
	c.record(outward, inet.PSH, b.own[at:])
}

// add adds an FPDU with a copy of its payload, so its CRC holds whatever the program does to the original.
func (c *conn) add(h *rdmap.Header, payload []byte) {
	at := c.open(h, len(payload))
	c.d.batch.own = append(c.d.batch.own, payload...)
	c.seal(at)
}

// lend adds an FPDU whose payload of n bytes is sent from where it lies.
func (c *conn) lend(h *rdmap.Header, payload [][]byte, n int) {
	b := &c.d.batch
	at := c.open(h, n)
	if n < copyBelow || c.d.config.Capture != nil {
		for _, piece := range payload {
			b.own = append(b.own, piece...)
		}
		c.seal(at)
		return
	}
	sum := mpa.Sum(0).Add(b.own[at:])
	for _, piece := range payload {
		sum = sum.Add(piece)
	}
	b.pieces = append(append(b.pieces, b.own[b.cut:]), payload...)
	b.cut, b.lent = len(b.own), b.lent+n
	b.own = mpa.AppendEnd(b.own, b.cut, h.Opcode.HeaderSize()+n, sum)
}

// touching calls what adds an FPDU from registered memory. If that is unmapped, the batch is left as it was.
func (c *conn) touching(add func()) error {
	b := &c.d.batch
	at := len(b.own)
	err := soft.Touch(add)
	if err != nil {
		b.own = b.own[:at]
	}
	return err
}

func (c *conn) sendStart(start *mpa.Start) {
	b := &c.d.batch
	b.own, c.spoke = start.Append(b.own), true
	c.record(outward, inet.PSH, b.own)
	c.flush()
	c.recordDialed()
}

// flush writes the batch. What the socket has no room for is copied, so the program's memory is free either way.
func (c *conn) flush() {
	b, n := &c.d.batch, 0
	if len(b.own) == 0 {
		return
	}
	b.pieces = append(b.pieces, b.own[b.cut:])
	switch {
	case len(c.unsent) > 0 || c.broken != 0:
	case len(b.pieces) == 1:
		n = c.wrote(send(c.fd, b.own))
	default:
		for _, piece := range b.pieces {
			v := unix.Iovec{Base: &piece[0]}
			v.SetLen(len(piece))
			b.vector = append(b.vector, v)
		}
		n = c.wrote(sendVector(c.fd, b.vector))
	}
	for _, piece := range b.pieces {
		if n < len(piece) && c.broken == 0 && soft.Touch(func() { c.unsent = append(c.unsent, piece[max(n, 0):]...) }) != nil {
			c.wrote(0, unix.EFAULT)
		}
		n -= len(piece)
	}
	clear(b.pieces)
	clear(b.vector)
	b.own, b.pieces, b.vector, b.cut, b.lent = b.own[:0], b.pieces[:0], b.vector[:0], 0, 0
	c.block(len(c.unsent) > 0)
}

// wrote returns how much a system call sent. An error is left for the reader, who may first find a Terminate.
func (c *conn) wrote(n int, errno unix.Errno) int {
	switch errno {
	case 0:
		c.written += uint64(n)
		return n
	case unix.EAGAIN, unix.EINTR:
	default:
		c.broken = errno
		_ = unix.Shutdown(c.fd, unix.SHUT_RD) // so that the reader comes
	}
	return 0
}

// drain writes what the socket had no room for, and reports whether it can take more.
func (c *conn) drain() bool {
	if len(c.unsent) > 0 {
		if c.unsentFrom += c.wrote(send(c.fd, c.unsent[c.unsentFrom:])); c.unsentFrom == len(c.unsent) || c.broken != 0 {
			c.unsent, c.unsentFrom = c.unsent[:0], 0
			c.block(false)
		}
		c.recordDialed()
	}
	return len(c.unsent) == 0 && c.broken == 0
}

func (c *conn) block(blocked bool) {
	switch {
	case blocked == c.blocked:
	case blocked:
		c.await(unix.EPOLLIN | unix.EPOLLOUT)
	default:
		c.await(unix.EPOLLIN)
	}
	c.blocked = blocked
}

func (c *conn) finishWriting() {
	if !c.shutDown {
		c.shutDown = true
		c.record(outward, inet.FIN, nil)
		_ = unix.Shutdown(c.fd, unix.SHUT_WR) // the peer may be gone
	}
}
