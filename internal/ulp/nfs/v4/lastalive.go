package v4

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Locks end with the server's process, and a grace period does not hold up the host's own programs. One of those may so
// take a lock, write, and free it before the client reclaims. A reclaim is therefore refused if the file has been written
// since its locks ended. To date that end, a server whose clients have locks keeps the mtime of its records at a time
// when it was alive, and after which it has changed no file.

// writeAllowance is how long a change may take to reach the file's mtime. If the server is killed during one, what is
// written in that time is taken for its own.
const writeAllowance = time.Second

// lastAlive keeps that mtime.
type lastAlive struct {
	records *recordFile
	locked  atomic.Bool  // whether clients may have locks
	writes  atomic.Int32 // that are running

	mu   sync.Mutex
	said time.Time
}

// watch counts the changes that are running.
func (a *lastAlive) watch(delta int32) {
	a.writes.Add(delta)
	if a.locked.Load() {
		a.mark(false)
	}
}

// renew sets the mtime, which a new file of records has lost.
func (a *lastAlive) renew() {
	if a.locked.Load() {
		a.mark(true)
	}
}

func (a *lastAlive) mark(always bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	until := time.Now()
	if a.writes.Load() > 0 {
		if !always && a.said.Sub(until) > writeAllowance/2 {
			return
		}
		until = until.Add(writeAllowance)
	}
	a.said = until
	_ = a.records.setTime(until) // a time that is too early refuses more reclaims, which is safe
}

// endOfLocks returns when the last server's locks ended, given the mtime of its records. That is not synced, so it may be
// too early after a crash of the host. But no program has run between such a crash and the boot.
func endOfLocks(mtime time.Time) time.Time {
	var up unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) // every kernel has it
	if boot := time.Now().Add(-time.Duration(up.Nano())); boot.After(mtime) {
		return boot
	}
	return mtime
}
