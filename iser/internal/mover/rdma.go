package mover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"time"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/internal/ring"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/internal/wire/iser"
	"github.com/verbena-rdma/verbena/verbs"
)

const (
	// Window is the most commands in flight on a connection.
	Window = 128
	// RDMASegment is the most data in a PDU on RDMA. Linux has room for no more, whatever it declares.
	RDMASegment = iscsi.DefaultSegment
	// RDMABurst is the most data that a write sends unasked on RDMA.
	RDMABurst = 2 * RDMASegment

	receiveSize = iser.HeaderSize + iscsi.HeaderSize + RDMASegment + 256 // the rest is for additional headers
	// A receive is posted for each PDU that the window allows, and these for pings and task management.
	receivesEach, spareReceives = RDMABurst / RDMASegment, 16
	loginReceives               = 2 // all that a stranger gets
	fullDepth                   = receivesEach*Window + spareReceives
	leastDepth                  = 8
)

// RDMA is a connection on iSER.
type RDMA struct {
	signals
	pool
	sender
	waiter
	conn *cm.Conn
	qp   *verbs.QP
	caps verbs.Caps
	role Role
	// offered says that this end has agreed to SEND with invalidate, and agreed that both have.
	offered, agreed bool

	receives []receive
	arrived  ring.Ring[verbs.Completion]
	reposts  []verbs.RecvWR
	pdu      PDU
	held     uint64 // the ID of the receive that pdu is in, or 0
}

type receive struct {
	bytes []byte
	list  [1]verbs.SGE
}

func newRDMA(device *verbs.Device, role Role) *RDMA {
	caps := device.Caps()
	return &RDMA{role: role, caps: caps, sender: sender{depth: min(fullDepth, caps.MaxQueueDepth)}, offered: caps.RemoteInvalidate}
}

// Accept makes a target's connection.
func Accept(ctx context.Context, request *cm.Request) (*RDMA, error) {
	c := newRDMA(request.Device(), Target)
	_, err := request.Accept(ctx, c.config())
	return c.connected(err)
}

// Dial makes an initiator's connection.
func Dial(ctx context.Context, device *verbs.Device, to netip.AddrPort) (*RDMA, error) {
	c := newRDMA(device, Initiator)
	_, err := cm.Dial(ctx, device, to, c.config())
	return c.connected(err)
}

func (c *RDMA) config() *cm.Config {
	return &cm.Config{
		QP:          verbs.QPConfig{SendDepth: c.depth, RecvDepth: c.depth, MaxSGE: 1},
		PrivateData: iser.Private{NoZeroBased: true, NoInvalidate: !c.offered}.Append(nil),
		Prepare:     c.prepare,
	}
}

func (c *RDMA) connected(err error) (*RDMA, error) {
	if err != nil {
		return nil, err
	}
	c.agreed = c.offered && !iser.ParsePrivate(c.conn.PrivateData()).NoInvalidate
	return c, nil
}

func (c *RDMA) prepare(conn *cm.Conn) error {
	if c.depth = min(c.depth, conn.CQ().Depth()/2); c.depth < leastDepth {
		return fmt.Errorf("iSER needs queues of %d requests, and the device allows %d", leastDepth, c.depth)
	}
	c.conn, c.qp, c.cq, c.receives = conn, conn.QP(), conn.CQ(), make([]receive, 0, c.depth)
	c.completions, c.alarm = make([]verbs.Completion, 64), make(chan struct{}, 1)
	c.rouse = c.ring
	access := verbs.LocalWrite
	if c.caps.EarlyCompletion && c.caps.External { // an iWARP card fills a READ's sink as a peer would
		access |= verbs.RemoteWrite
	}
	c.register = func(b []byte) (*verbs.MR, error) { return conn.PD().Register(b, access) }
	if c.role == Initiator { // a target may ping as soon as it has answered the login
		return c.addReceives(c.depth)
	}
	return c.addReceives(loginReceives)
}

func (c *RDMA) addReceives(total int) error {
	if total == len(c.receives) {
		return nil
	}
	slab, err := c.conn.PD().Register(make([]byte, (total-len(c.receives))*receiveSize), verbs.LocalWrite)
	if err != nil {
		return err
	}
	c.release()
	for rest := slab.Bytes(); len(rest) > 0; rest = rest[receiveSize:] {
		c.receives = append(c.receives, receive{rest[:receiveSize], [1]verbs.SGE{slab.SGE(rest[:receiveSize])}})
		c.held = receiveID | uint64(len(c.receives)-1)
		c.release()
	}
	return c.repost()
}

// receiveID marks the ID of a receive. That of a request is its position.
const receiveID = 1 << 63

func (c *RDMA) release() {
	if c.held != 0 {
		c.reposts, c.held = append(c.reposts, verbs.RecvWR{ID: c.held, SGL: c.receives[c.held&^receiveID].list[:]}), 0
	}
}

func (c *RDMA) repost() (err error) {
	if len(c.reposts) > 0 {
		err, c.reposts = c.qp.PostRecv(c.reposts...), c.reposts[:0]
	}
	return err
}

// Kind implements Conn.
func (c *RDMA) Kind() string { return c.conn.PD().Device().Info().Name }

// Addrs implements Conn.
func (c *RDMA) Addrs() (local, peer netip.AddrPort) { return c.conn.LocalAddr(), c.conn.RemoteAddr() }

// Window returns how many commands the receives suffice for.
func (c *RDMA) Window() int { return max(c.depth-spareReceives, c.depth/2) / receivesEach }

// Open implements Conn.
func (c *RDMA) Open(Settings) error { return c.addReceives(c.depth) }

// Next implements Conn.
func (c *RDMA) Next() (*PDU, error) {
	for c.arrived.Len() > 0 && c.weight <= int(c.role) {
		done := c.arrived.Pop()
		c.release()
		c.held = done.ID
		message, p := c.receives[done.ID&^receiveID].bytes[:done.Length], &c.pdu
		var h iser.Header
		err := h.Parse(message)
		switch {
		case err != nil:
			return nil, err
		case done.HasInvalidated && !c.agreed:
			return nil, errors.New("the peer used SEND with invalidate, which was not agreed")
		case h.Kind == iser.Hello && c.role == Target:
			c.greet(&h)
			continue
		case h.Kind != iser.Control || len(message) < iser.HeaderSize+iscsi.HeaderSize:
			return nil, fmt.Errorf("an iSER message of kind %d and %d bytes holds no PDU", h.Kind, len(message))
		}
		p.Read, p.Write, p.Invalidated, p.HasInvalidated = h.Read, h.Write, done.Invalidated, done.HasInvalidated
		p.Raw = message[iser.HeaderSize:][:iscsi.HeaderSize]
		if p.Data, err = p.Split(message[iser.HeaderSize:]); err != nil {
			return p, &Malformed{iscsi.ProtocolError, err}
		}
		return p, nil
	}
	return nil, nil
}

// greet answers a Hello, which Linux never sends.
func (c *RDMA) greet(hello *iser.Header) {
	depth := c.qp.Attr().InitiatorDepth
	c.send(&iser.Header{
		Kind: iser.HelloReply, MaxVersion: iser.Version, MinVersion: iser.Version, Depth: uint16(depth),
		Rejected: hello.MinVersion > iser.Version || hello.MaxVersion < iser.Version || int(hello.Depth) < depth,
	}, nil, nil, request{op: verbs.OpSend})
}

// Wait implements Conn.
func (c *RDMA) Wait() error {
	defer c.woken.Store(false)
	if c.failure != nil {
		return c.failure
	}
	c.release()
	c.post()
	if err := c.err(); err != nil {
		return c.explain(err)
	}
	n, err := c.await(&c.signals)
	for i := range c.completions[:n] {
		switch done := &c.completions[i]; {
		case done.Err != nil:
			err = cmp.Or(err, done.Err)
		case done.ID&receiveID != 0:
			c.arrived.Push(*done)
		case err == nil:
			c.retire(done.ID)
		}
	}
	if err != nil {
		if c.failure = c.explain(err); c.arrived.Len() == 0 { // else what came first is heard first
			return c.failure
		}
	}
	return c.err()
}

// Acknowledge has the device acknowledge what has come, which it would otherwise do after the next request. A poll
// that finds an armed CQ empty leaves nothing for later.
func (c *RDMA) Acknowledge() {
	const polls = 3 // the first may find completions, or another goroutine at the device's work
	for range polls {
		_ = c.cq.Arm(false) // the next Wait gives any error again
		c.Wake()
		_ = c.Wait()
		runtime.Gosched()
	}
}

// explain prefers the reason that the connection ended to that of a request which it took along.
func (c *RDMA) explain(err error) error {
	if errors.Is(err, cm.ErrDisconnected) {
		return ErrHungUp
	} else if errors.Is(err, verbs.Flushed) {
		return cmp.Or(c.conn.Err(), err)
	}
	return err
}

// Linger implements Conn.
func (c *RDMA) Linger(limit time.Duration) { linger(c, limit, c.arrived.Clear) }

// Close implements Conn. The connection's own PD takes the buffers and the grants with it.
func (c *RDMA) Close() { _ = c.conn.Close() }
