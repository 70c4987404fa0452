package shm

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/cpu"
	"github.com/verbena-rdma/verbena/internal/timer"
)

// A hot connection is polled in memory. Any other has asked its peer to ring a bell, which is a message on its socket.
// So has every connection while the device sleeps.
const (
	// So many stay hot however idle they are.
	alwaysHot = 8
	// The others cool after this long.
	coolAfter = 5 * time.Millisecond
	// A poller looks at the sockets this often, or seldom if they have been quiet and no connection is cold.
	lookOften, lookSeldom = 50 * time.Microsecond, time.Millisecond
	stepsPerClock         = 32
	// stepBytes bounds how long a step holds the lock.
	stepBytes = 1 << 20
)

// Doze implements pump.Dozer.
func (d *Device) Doze(asleep bool) {
	d.asleep.Store(asleep)
	d.dozed.Store(true)
}

// Step implements pump.Work. If nothing is new, it makes no system call and leaves the device's lock alone.
func (d *Device) Step(patient bool) bool {
	if !d.polling.TryLock() {
		if patient {
			return false
		}
		d.polling.Lock() // the holder may have looked before the news that this caller was woken for
	}
	asleep := d.asleep.Load()
	d.steps++
	chores := asleep || d.dozed.Load() || d.steps%stepsPerClock == 0 && d.choresAreDue()
	worked := false
	switch {
	case d.closed:
	case chores:
		worked = d.doChores(patient && !asleep, asleep)
	case d.attention.Load():
		d.Lock()
		worked = d.pass(patient, false, false)
		d.Unlock()
	default:
		if c := d.news(patient); c != nil {
			d.Lock()
			worked = patient && !d.restless && d.hurry(c) || d.pass(patient, false, false)
			d.Unlock()
		}
	}
	d.polling.Unlock()
	return worked
}

// news returns a hot connection that has some. For a caller that will only come back, it looks at a few several times, since
// news is then seen without the way there and back.
func (d *Device) news(patient bool) *conn {
	const leastLooks = 16
	hot, rounds := &d.hot, 1
	if patient && hot.Len() > 0 {
		rounds = max(1, leastLooks>>(hot.Len()-1))
	}
	for range rounds {
		for i := hot.Head(); i < hot.Tail(); i++ {
			if c := *hot.At(i); c.hasNews() {
				return c
			}
		}
		cpu.Pause()
	}
	return nil
}

func (d *Device) choresAreDue() bool {
	return timer.Now() >= min(d.nextLook, d.Due())
}

// doChores is a step that also reads the sockets and the clock. Timers run last, so that an answer is never missed.
func (d *Device) doChores(patient, asleep bool) bool {
	const mostTimers = 256
	d.dozed.Store(false)
	ready := d.epoll.wait(d.events[:])
	d.Lock()
	defer d.Unlock()
	d.lookedAt = d.time()
	for _, event := range ready {
		if id := d.sockets[int(event.Fd)]; id != nil {
			id.readable()
		}
	}
	worked := d.pass(patient, asleep, true)
	if d.timers.Next() <= d.lookedAt {
		d.timers.Run(d.lookedAt, mostTimers)
		worked = true
	}
	if len(ready) > 0 {
		d.socketsAt = d.lookedAt
		d.dozed.Store(true) // there may be more
	}
	if d.nextLook = d.lookedAt + lookSeldom; d.connections > d.hot.Len() || d.lookedAt-d.socketsAt < coolAfter {
		d.nextLook = d.lookedAt + lookOften
	}
	return worked || len(ready) > 0
}

// pass gives each hot connection a turn, and reports whether any had work. If it is thorough, it also settles which
// stay hot and which are to be rung for.
func (d *Device) pass(patient, asleep, thorough bool) (worked bool) {
	if d.attention.Load() {
		d.attention.Store(false)
		thorough = true
		for d.joining.Len() > 0 {
			d.hot.Push(d.joining.Pop())
		}
	}
	d.moved, d.restless = 0, false
	for turns := d.hot.Len(); turns > 0; turns-- {
		if d.moved >= stepBytes {
			d.restless = true
			if thorough {
				d.attention.Store(true)
			}
			break
		}
		c := *d.hot.Front()
		cooling := thorough && d.hot.Len() > alwaysHot && (asleep || d.lookedAt-c.activeAt > coolAfter)
		if thorough {
			c.arm(asleep || cooling) // before the last look
		}
		if !c.closed && c.hasNews() && c.serve(patient) {
			worked, cooling, c.activeAt = true, false, d.lookedAt
		}
		d.hot.Pop()
		switch {
		case c.closed:
			c.segment.unmap()
		case cooling && !c.more:
			c.hot = false
		default:
			d.restless = d.restless || c.more
			d.hot.Push(c)
		}
	}
	return worked
}

// heat has a connection polled from the next step on.
func (d *Device) heat(c *conn) {
	if !c.hot {
		c.hot, c.activeAt = true, d.lookedAt
		d.joining.Push(c)
		d.attention.Store(true)
	}
}

// Due implements pump.Work.
func (d *Device) Due() timer.Time { return timer.Time(d.due.Load()) }

// Wakeups implements pump.Work.
func (d *Device) Wakeups() uint32 { return d.Device.Wakeups.Load() }

// Settle implements soft.Provider.
func (p *provider) Settle() {
	const atOnce timer.Time = 1
	due := p.timers.Next()
	if p.asleep.Load() && (p.restless || p.attention.Load()) {
		due = atOnce
	}
	if p.now = 0; int64(due) != p.due.Load() {
		p.due.Store(int64(due))
		p.pump.Wake(due)
	}
}

// epoll is the set of a device's sockets.
type epoll int

func (e epoll) control(op, fd int, events uint32) error {
	return unix.EpollCtl(int(e), op, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

// wait does not block.
func (e epoll) wait(into []unix.EpollEvent) []unix.EpollEvent {
	n, _ := unix.EpollWait(int(e), into, 0)
	return into[:max(n, 0)]
}
