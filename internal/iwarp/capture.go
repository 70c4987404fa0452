package iwarp

import (
	"bytes"
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/wire/inet"
)

type direction int

const outward, inward direction = 0, 1

// tap is the state of a connection's made-up TCP segments.
type tap struct {
	next    [2]uint32 // sequence numbers, by direction
	dialing bool      // TCP is not known to have connected, so only the SYN is recorded
	request []byte    // what waits for that
}

// recordOpen records TCP's handshake, which the first direction began. Of a dial, that is only the SYN so far.
func (c *conn) recordOpen(first direction) {
	if c.d.config.Capture == nil {
		return
	}
	c.tap = tap{next: [2]uint32{c.d.Rand.Uint32(), c.d.Rand.Uint32()}, dialing: first == outward}
	if c.recordSegment(first, inet.SYN, nil); first == inward {
		c.recordAccepted(first)
	}
}

func (c *conn) recordAccepted(first direction) {
	c.recordSegment(1-first, inet.SYN|inet.ACK, nil)
	c.recordSegment(first, inet.ACK, nil)
}

// recordDialed records the rest of a dial's handshake, and its request, once the socket has taken that.
func (c *conn) recordDialed() {
	if c.tap.dialing && c.written > 0 {
		c.recordAccepted(outward)
		c.tap.dialing = false
		c.record(outward, inet.PSH, c.tap.request)
		c.tap.request = nil
	}
}

// recordFailedDial records what TCP's error says of the answer to a SYN.
func (c *conn) recordFailedDial(err error) {
	switch {
	case !c.tap.dialing:
	case errors.Is(err, unix.ECONNREFUSED):
		c.tap.next[inward] = 0
		c.recordSegment(inward, inet.RST|inet.ACK, nil)
	case isHangUp(err):
		c.recordAccepted(outward)
		c.tap.dialing = false
	}
}

// record records a frame, or with no data the end of a direction. A socket does not show TCP's own segments.
func (c *conn) record(way direction, flags uint8, data []byte) {
	if c.d.config.Capture == nil || flags == inet.PSH && len(data) == 0 {
		return
	}
	if c.tap.dialing {
		if way == outward && flags == inet.PSH {
			c.tap.request = bytes.Clone(data)
		}
		return
	}
	for ; len(data) > inet.MaxTCPPayload; data = data[inet.MaxTCPPayload:] {
		c.recordSegment(way, inet.ACK, data[:inet.MaxTCPPayload])
	}
	c.recordSegment(way, flags|inet.ACK, data)
}

func (c *conn) recordSegment(way direction, flags uint8, data []byte) {
	ends := [...]netip.AddrPort{outward: c.local, inward: c.remote}
	segment := inet.TCPSegment{Src: ends[way], Dst: ends[1-way], Seq: c.tap.next[way], Flags: flags}
	if flags&inet.ACK != 0 {
		segment.Ack = c.tap.next[1-way]
	}
	if c.tap.next[way] += uint32(len(data)); flags&(inet.SYN|inet.FIN) != 0 {
		c.tap.next[way]++
	}
	c.d.frame = segment.AppendFrame(c.d.frame[:0], data)
	c.d.config.Capture(c.d.frame)
}
