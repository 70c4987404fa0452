package iser

import (
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/internal/wire/scsi"
)

// pilot is a session's goroutine for the life of one connection.
type pilot struct {
	*Session
	link *link

	writing  int // bytes of data out in flight
	finished int // commands, since their callers last had a turn
	silent   int // ticks since the target was heard
	ticked   atomic.Bool

	// One ABORT TASK is in flight at a time.
	abortTag, abortedTag uint32
	grace                *time.Timer
}

const (
	maxWriting = 32 << 20
	// abortGrace is how long a target has to abort a command before its connection is dropped.
	abortGrace = time.Second
	// The Timeout is so many ticks.
	ticks = 3
)

// drive returns why the connection has to end.
func (d *pilot) drive() error {
	conn := d.link.conn
	ticker := time.AfterFunc(d.dialer.Timeout/ticks, func() {
		d.ticked.Store(true)
		conn.Wake()
	})
	defer ticker.Stop()
	defer d.endAbort()
	for {
		if err := d.receive(); err != nil {
			return err
		}
		if d.finished > 0 { // callers that run now, on this thread, have their next commands in one batch
			d.finished = 0
			runtime.Gosched()
		}
		if d.alive.Err() != nil {
			if len(d.flying) == 0 {
				d.link.logout()
			}
			return errClosed
		}
		if d.ticked.Swap(false) {
			d.tick()
			ticker.Reset(d.dialer.Timeout / ticks)
		}
		for c := d.next(); c != nil; c = d.next() {
			if err := d.issue(c); err != nil {
				return err
			}
		}
		if err := conn.Wait(); err != nil {
			return err
		}
	}
}

// next takes a command from the queue, if one may be sent now.
func (d *pilot) next() *command {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.cancelled && d.grace == nil {
		d.abortOne()
	}
	l := d.link
	for len(d.flying) < d.window && !l.maxCmdSN.Before(l.cmdSN) && d.writing < maxWriting && (l.rdma == nil || l.rdma.HasRoom()) {
		i := slices.IndexFunc(d.queue, func(c *command) bool { return c.unit == nil || !d.verifying })
		if i < 0 {
			break
		}
		c := d.queue[i]
		if d.queue = slices.Delete(d.queue, i, i+1); c.unit != nil && c.unit.stale != nil {
			c.finish(c.unit.stale)
			continue
		}
		c.flight = flight{tag: l.newTag(), cmdSN: l.cmdSN}
		d.flying[c.tag] = c
		return c
	}
	return nil
}

// settle ends a command that has its answer, once nothing else can touch its memory.
func (d *pilot) settle(c *command) {
	if !c.answered || c.lent > 0 {
		return
	}
	if err := c.grant.Revoke(); err != nil { // closing the connection ends the loan
		d.link.conn.Abort(fmt.Errorf("cannot revoke a key: %w", err))
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.flying, c.tag)
	switch d.totals.Commands++; {
	case c.result != nil && !passing(c.result) && !unsupported(c.result):
		d.totals.Failures++
		d.totals.LastError = fmt.Sprintf("%v on LUN %d: %v", c.cdb, c.lun, c.result)
	case c.result != nil:
	case c.out:
		d.totals.BytesWritten += uint64(c.moved)
	default:
		d.totals.BytesRead += uint64(c.moved)
	}
	if d.finished++; c.out {
		d.writing -= len(c.data)
	}
	if c.result != nil && c.cancel != nil {
		c.result = c.cancel
	}
	c.finish(c.result)
}

// abortOne asks the target to abort a command that was cancelled. It is called with mu held.
func (d *pilot) abortOne() {
	for _, c := range d.flying {
		if c.cancel == nil {
			continue
		}
		conn := d.link.conn
		d.abortTag, d.abortedTag = d.link.newTag(), c.tag
		d.grace = time.AfterFunc(abortGrace, func() { conn.Abort(fmt.Errorf("the target took over %v to abort a command", abortGrace)) })
		d.link.send(&iscsi.Header{
			Op: iscsi.TaskRequest, Immediate: true, Flags: iscsi.Final | iscsi.Flags(iscsi.AbortTask),
			LUN: scsi.LUN(c.lun), Tag: d.abortTag, Transfer: c.tag, RefCmdSN: c.cmdSN,
		}, nil)
		return
	}
	d.cancelled = false
}

func (d *pilot) endAbort() {
	if d.grace != nil {
		d.grace.Stop()
		d.grace = nil
	}
}

// tick counts silence, and so does not hold a stall of this process against the target.
func (d *pilot) tick() {
	d.mu.Lock()
	defer d.mu.Unlock()
	limit := d.dialer.ReplyTimeout
	overdue := func(c *command) bool { return timer.Now()-c.began > limit }
	late := func() error { return driver.ErrTimeout.Errorf("the target has not answered it in %v", limit) }
	for _, c := range d.flying {
		if c.cancel == nil && overdue(c) {
			c.cancel, d.cancelled = late(), true
		}
	}
	d.queue = slices.DeleteFunc(d.queue, func(c *command) bool {
		drop := overdue(c)
		if drop {
			c.finish(late())
		}
		return drop
	})
	switch d.silent++; {
	case len(d.flying)+len(d.queue) == 0:
		d.silent = 0
	case d.silent == 2:
		d.link.send(&iscsi.Header{Op: iscsi.NopOut, Immediate: true, Flags: iscsi.Final, Tag: d.link.newTag(), Transfer: iscsi.NoTag}, nil)
	case d.silent > ticks:
		d.link.conn.Abort(driver.ErrTimeout.Errorf("the target was silent for %v", d.dialer.Timeout))
	}
}
