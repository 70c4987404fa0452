package rpctcp

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/rpckit"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// head is how much of a reply is read before it is known where the rest goes.
const head = 640

// Client is the calling end of one connection. Its methods are those of rpcrdma.Client.
type Client struct {
	conn net.Conn
	// locate finds the item that goes to a call's Sink in the head of its reply: its offset and length, or zeros.
	locate   func(head []byte) (offset, length int)
	turns    rpckit.Gate
	writing  rpckit.Gate
	life     context.Context
	fail     context.CancelCauseFunc
	finished chan struct{}

	mu      sync.Mutex         // guards pending
	pending map[uint32]*flight // until their reply begins
}

type flight struct {
	call *rpcrdma.Call
	done chan error
}

// NewClient takes over a connection.
func NewClient(conn net.Conn, credits int, giveUp time.Duration, locate func(head []byte) (offset, length int)) *Client {
	c := &Client{conn: conn, locate: locate, finished: make(chan struct{}), pending: map[uint32]*flight{}}
	keepAlive(conn, giveUp)
	c.turns.SetLimit(cmp.Or(credits, rpckit.DefaultCredits))
	c.writing.SetLimit(1)
	c.life, c.fail = context.WithCancelCause(context.Background())
	context.AfterFunc(c.life, func() { _ = conn.Close() })
	go c.run()
	return c
}

func (c *Client) lost() error { return fmt.Errorf("%w: %w", rpcrdma.ErrLost, context.Cause(c.life)) }

// Do sends a call and waits for its reply.
func (c *Client) Do(ctx context.Context, call *rpcrdma.Call) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err := c.turns.Acquire(ctx, 1, call.Waiting, rpckit.ForCredit); err != nil {
		return err
	}
	defer c.turns.Release(1)
	xid, f := binary.BigEndian.Uint32(call.Message), &flight{call, make(chan error, 1)}
	call.Reply, call.Placed = call.Reply[:0], 0
	c.mu.Lock()
	if c.life.Err() != nil {
		c.mu.Unlock()
		return c.lost()
	}
	c.pending[xid] = f
	c.mu.Unlock()
	if c.send(ctx, call); call.Waiting != nil {
		call.Waiting(rpckit.ForReply)
	}
	select {
	case err := <-f.done:
		return err
	case <-ctx.Done():
	}
	if c.claim(xid) == nil { // its reply is being read into its memory
		const grace = 100 * time.Millisecond
		defer time.AfterFunc(grace, func() { c.fail(errors.New("a call was given up on half way through its reply")) }).Stop()
		<-f.done
	}
	return context.Cause(ctx)
}

func (c *Client) claim(xid uint32) *flight {
	c.mu.Lock()
	defer c.mu.Unlock()
	f := c.pending[xid]
	delete(c.pending, xid)
	return f
}

func (c *Client) send(ctx context.Context, call *rpcrdma.Call) {
	size := len(call.Message)
	for _, b := range call.Data {
		size += len(b)
	}
	list := append(append(make(net.Buffers, 0, 4), appendMark(nil, size+xdr.Pad(size)), call.Message), call.Data...)
	list = append(list, xdr.Padding(size))
	if c.writing.Acquire(ctx, 1, call.Waiting, "room in the socket") != nil {
		return
	}
	defer c.writing.Release(1)
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, func() { c.fail(errors.New("a call was given up on half way through sending it")) })()
	}
	if _, err := list.WriteTo(c.conn); err != nil {
		c.fail(err)
	}
}

func (c *Client) run() {
	defer close(c.finished)
	r := &records{in: bufio.NewReaderSize(c.conn, readAhead), limit: rpckit.MaxBuffer}
	buffer := make([]byte, head)
	for c.life.Err() == nil {
		c.receive(r, buffer)
	}
	c.turns.Close(c.lost())
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, f := range c.pending {
		f.done <- c.lost()
	}
	clear(c.pending)
}

func (c *Client) receive(r *records, buffer []byte) {
	n, err := 0, r.next()
	if err == nil {
		n, err = r.read(buffer)
	}
	var f *flight
	if err == nil && n >= 4 {
		f = c.claim(binary.BigEndian.Uint32(buffer))
	}
	if f != nil {
		err = c.place(r, f.call, buffer[:n])
	}
	for err == nil && !r.done() { // padding, or a reply that nobody waits for
		_, err = r.read(buffer)
	}
	if errors.Is(err, io.EOF) {
		err = fmt.Errorf("the server closed the connection (%w)", err)
	}
	if err != nil {
		c.fail(err)
		err = c.lost()
	}
	if f != nil {
		f.done <- err
	}
}

// place reads the rest of a reply into its call.
func (c *Client) place(r *records, call *rpcrdma.Call, start []byte) error {
	if len(call.Sink) == 1 {
		if offset, length := c.locate(start); length > 0 && length <= len(call.Sink[0]) {
			sink := call.Sink[0][:length]
			early := copy(sink, start[offset:])
			late, err := r.read(sink[early:])
			call.Reply, call.Placed = append(call.Reply, start[:offset]...), early+late
			return err
		}
	}
	for call.Reply = append(call.Reply, start...); !r.done(); {
		b := slices.Grow(call.Reply, max(r.left, 1))
		n, err := r.read(b[len(b):cap(b)])
		if call.Reply = b[:len(b)+n]; err != nil {
			return err
		}
	}
	return nil
}

// Credits returns how many calls may be in flight, and how many are.
func (c *Client) Credits() (granted, inUse int) { return c.turns.Use() }

// Done is closed when the connection has ended.
func (c *Client) Done() <-chan struct{} { return c.life.Done() }

// Err returns why the connection ended, or nil if it has not.
func (c *Client) Err() error { return context.Cause(c.life) }

// Close ends the connection, and with it the calls that are in flight.
func (c *Client) Close() error {
	c.fail(net.ErrClosed)
	<-c.finished
	return nil
}
