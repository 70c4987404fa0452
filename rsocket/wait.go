package rsocket

import (
	"context"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/verbs"
)

// waiters is the calls that wait on a connection. One of them polls the CQ for all, and the others sleep until it has
// found something or leaves.
type waiters struct {
	changed   sync.Cond
	polling   bool
	pollUntil context.Context
	stopPoll  context.CancelFunc
	done      [16]verbs.Completion // the poller's

	reading, writing turn
}

// turn keeps one call's bytes together while it waits. A second mutex would add to the latency of every call.
type turn struct {
	issued, served uint64 // tickets, so that calls go in order
	free           sync.Cond
}

// begin takes the lock, and a turn.
func (c *Conn) begin(t *turn) {
	c.mu.Lock()
	ticket := t.issued
	for t.issued++; t.served != ticket; {
		t.free.Wait()
	}
}

func (c *Conn) end(t *turn) {
	t.served++
	t.free.Broadcast()
	c.mu.Unlock()
}

// await lets go of the lock until something may have changed. The connection must not have failed.
func (c *Conn) await() {
	if c.polling {
		c.changed.Wait()
		return
	}
	until := c.pollUntil
	c.polling = true
	c.mu.Unlock()
	n, err := c.cq.Wait(until, c.done[:])
	c.mu.Lock()
	if c.polling = false; err != nil && until.Err() != nil {
		err = nil
	}
	c.absorb(c.done[:n], err)
}

// poll takes the completions that are there, unless another call is doing so.
func (c *Conn) poll() {
	const batches = (sendDepth + recvDepth) / len(c.done) // a peer that never pauses must not hold the caller
	for i, n := 0, len(c.done); i < batches && n == len(c.done) && !c.polling && c.failure == nil; i++ {
		var err error
		n, err = c.cq.Poll(c.done[:])
		c.absorb(c.done[:n], err)
	}
}

// wake has every waiter look again, for a change that no completion brings.
func (c *Conn) wake() {
	if c.changed.Broadcast(); c.polling {
		c.stopPoll()
		c.pollUntil, c.stopPoll = context.WithCancel(context.Background())
	}
}

// absorb acts on completions, and does whatever they have made possible.
func (c *Conn) absorb(done []verbs.Completion, err error) {
	for i := 0; i < len(done) && c.failure == nil; i++ {
		switch d := &done[i]; {
		case d.Err != nil:
			c.fail(d.Err)
		case d.Op == verbs.OpRecv || d.Op == verbs.OpRecvWriteImm:
			c.received(d)
		default:
			c.out.complete(d.ID)
		}
	}
	c.check(err)
	c.replenish()
	if c.unsent() {
		c.transmit()
	}
	c.changed.Broadcast()
}

// deadline is a time after which one kind of call gives up.
type deadline struct {
	at     time.Time
	timer  *time.Timer
	passed bool
}

func (c *Conn) setDeadline(d *deadline, at time.Time) {
	d.at = at
	left := time.Until(at)
	switch d.passed = !at.IsZero() && left <= 0; {
	case at.IsZero() || d.passed:
		if stop(d.timer); d.passed {
			c.wake()
		}
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		d.timer = time.AfterFunc(left, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			if !c.released {
				c.setDeadline(d, d.at) // which may have been put off meanwhile
			}
		})
	}
}

func stop(timer *time.Timer) {
	if timer != nil {
		timer.Stop()
	}
}

func (c *Conn) setDeadlines(at time.Time, deadlines ...*deadline) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", errClosed)
	}
	for _, d := range deadlines {
		c.setDeadline(d, at)
	}
	return nil
}

// SetDeadline sets both deadlines. A call that passes one fails with os.ErrDeadlineExceeded, and the stream is unharmed.
func (c *Conn) SetDeadline(t time.Time) error {
	return c.setDeadlines(t, &c.in.deadline, &c.out.deadline)
}

// SetReadDeadline sets the deadline of Read, also for a call that is waiting. The zero time means none.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.in.deadline) }

// SetWriteDeadline is like SetReadDeadline, for Write.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.out.deadline) }
