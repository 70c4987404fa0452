package rsocket

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/timer"
)

const (
	// A connection is idle once it has moved no data for a whole tick.
	tick = 500 * time.Millisecond
	// A ring that has been through fewer bytes keeps its pages.
	dirtKept = 16 << 10
)

// idler is the part of a connection that acts when nothing happens: it gives back memory, and checks on the peer.
type idler struct {
	keepAlive time.Duration
	byDevice  bool // it makes all checks but the first. A card cannot
	timer     *time.Timer
	ticking   bool
	active    bool // in this tick

	dirtOut   int    // bytes copied to the sender's ring since it was given back
	cleanedAt uint64 // bytes that had arrived when the receiver's was
}

func (c *Conn) startIdling() {
	c.idle.timer = time.AfterFunc(timer.Never, c.look)
	c.rest()
}

// busy notes that data has moved.
func (c *Conn) busy() {
	if c.idle.active = true; !c.idle.ticking && !c.released {
		c.idle.ticking = true
		c.idle.wakeAbout(tick)
	}
}

// wakeAbout sets the timer a little early, so that those of many connections fire together. Waking the process costs
// more than what it then does for one.
func (i *idler) wakeAbout(wait time.Duration) {
	wait = min(wait, timer.Never/2)
	i.timer.Reset(wait - (timer.Now()+wait)%max(wait/4, 1))
}

func (c *Conn) rest() {
	if c.idle.ticking = false; c.idle.keepAlive > 0 && !c.idle.byDevice && c.failure == nil && !c.peerClosed {
		c.idle.wakeAbout(max(c.idle.keepAlive, time.Millisecond))
	}
}

func (c *Conn) look() {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return
	case c.idle.active:
		c.idle.active = false
		c.idle.wakeAbout(tick)
		return
	case c.idle.dirtOut > dirtKept || c.out.posted-c.out.completed >= 2*signalEvery:
		c.poll()
	}
	if c.memory.lent != nil {
		c.trimOut()
		c.trimIn()
	}
	if c.idle.keepAlive > 0 && c.canPost(spareSlots) {
		c.probe(false) // if it fails, it completes
	}
	c.rest()
}

// trimOut gives back the sender's ring, but for the bytes that are not known to have arrived.
func (c *Conn) trimOut() {
	out := &c.out
	if c.idle.dirtOut <= dirtKept || out.accepted-out.freed == outSize {
		return
	}
	c.idle.dirtOut = 0
	if from, to := int(out.accepted%outSize), int(out.freed%outSize); from < to {
		c.memory.discard(from, to)
	} else {
		c.memory.discard(from, outSize)
		c.memory.discard(0, to)
	}
}

// trimIn gives back the receiver's ring, if the peer has written nothing that is unread. It may do so at any moment,
// so the device is held still.
func (c *Conn) trimIn() {
	if c.in.read-c.idle.cleanedAt <= dirtKept {
		return
	}
	c.memory.held.Lock()
	defer c.memory.held.Unlock()
	if c.placer.placed == c.in.read {
		c.memory.discard(outSize, len(c.memory.mapping))
		c.idle.cleanedAt = c.in.read
	}
}
