package rpcrdma

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/internal/rpckit"
	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/verbs"
)

// session is the server's end of one connection.
type session struct {
	end
	server  *Server
	ledger  *rpckit.Ledger
	account *rpckit.Account
	log     *slog.Logger
	// Calls and replies have a pool each, so that calls which wait for a second buffer cannot starve each other.
	calls, replies *rpckit.Pool
	tasks          sync.WaitGroup
	inUse          atomic.Int32   // credits
	batch          []verbs.SendWR // replies that the polling goroutine has yet to post
	warned         atomic.Bool

	mu   sync.Mutex // guards the rest
	jobs []*job     // by the index of their send buffer
	idle []*job
}

// run returns why the connection ended.
func (c *session) run(ctx context.Context, request *cm.Request) error {
	if _, err := request.Accept(ctx, c.config()); ctx.Err() != nil && err != nil {
		return serving.ErrStopping
	} else if err != nil {
		return err
	}
	c.connected()
	defer context.AfterFunc(ctx, func() { c.fail(serving.ErrStopping) })()
	c.log.Debug("client connected", "inline", c.threshold, "remote_invalidate", c.invalidates())
	// An iWARP card fills a READ's sink as a peer would. The PD is this connection's alone.
	c.calls, c.replies = rpckit.NewPool(c.conn.PD(), verbs.LocalWrite|verbs.RemoteWrite), rpckit.NewPool(c.conn.PD(), verbs.LocalWrite)
	c.account = c.ledger.Open(request.Peer.String(), func() (int, int) { return c.credits, int(c.inUse.Load()) })
	c.poll(c.complete)
	c.tasks.Wait()
	c.account.Close()
	c.calls.Close()
	c.replies.Close()
	return context.Cause(c.life)
}

func (c *session) invalidates() bool { return c.remoteInvalidate && c.peer.RemoteInvalidate }

func (c *session) complete(batch []verbs.Completion) {
	for i := range batch {
		done := &batch[i]
		t := ticketOf(done.ID)
		if done.Err != nil {
			c.failed(t, done.Err)
			return
		}
		if t.kind == received {
			c.receive(t.index, done.Length)
			continue
		}
		switch c.slots.Release(int(t.slots)); t.kind {
		case pulled:
			c.job(t.index).pulled <- struct{}{}
		case sent:
			c.job(t.index).finish()
		}
	}
	c.flush()
}

func (c *session) failed(t ticket, err error) {
	if t.kind != received && errors.Is(err, verbs.RemoteAccessError) {
		j := c.job(t.index)
		c.server.blame(j.id)
		err = fmt.Errorf("the client refused an access to a chunk of XID %#x: %w", j.id.xid, err)
	}
	c.check(err)
}

func (c *session) job(index uint32) *job {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.jobs[index]
}

// receive takes a message as far as it can go without waiting, and leaves the rest to a goroutine.
func (c *session) receive(index, length uint32) {
	const worthBatching = 16 << 10
	if c.life.Err() != nil {
		return
	}
	if c.inUse.Add(1); !c.buffers.Try(1) {
		c.tasks.Go(func() {
			if c.buffers.Acquire(c.life, 1, nil, "") == nil {
				j := c.begin(index, length)
				j.run(j.screen())
			}
		})
		return
	}
	j := c.begin(index, length)
	next := j.screen()
	if next == toHandle && j.try() {
		next = j.compose()
	}
	if next != toPost || !c.slots.Try(len(j.requests)) {
		c.tasks.Go(func() { j.run(next) })
		return
	}
	j.entry.Waits(rpckit.ForClient)
	if c.batch = append(c.batch, j.seal(j.requests, sent)...); len(j.Result) > worthBatching {
		c.flush()
	}
}

func (c *session) flush() {
	if len(c.batch) > 0 {
		c.check(c.conn.QP().PostSend(c.batch...))
		c.batch = c.batch[:0]
	}
}

func (c *session) begin(receive, length uint32) (j *job) {
	c.mu.Lock()
	if last := len(c.idle) - 1; last >= 0 {
		j, c.idle = c.idle[last], c.idle[:last]
	} else {
		j = newJob(c, uint32(len(c.jobs)))
		c.jobs = append(c.jobs, j)
	}
	c.mu.Unlock()
	j.receive, j.message = receive, c.receiveBuffer(receive)[:length]
	return j
}

// complain logs the first of a connection's bad messages as a warning, so that a peer cannot fill the log.
func (c *session) complain(xid uint32, problem error) {
	level := slog.LevelWarn
	if c.warned.Swap(true) {
		level = slog.LevelDebug
	}
	c.ledger.Failed(fmt.Errorf("XID %#x from %v was refused: %w", xid, c.conn.RemoteAddr(), problem))
	c.log.Log(c.life, level, "call refused", "xid", fmt.Sprintf("%#x", xid), "cause", problem)
}
