package cpu

import (
	"runtime"
	"sync/atomic"
	"time"
)

// Latch is a lock for a few instructions that are seldom contended. Since it wakes nobody, letting go is free.
type Latch struct{ held atomic.Uint32 }

// Lock takes the latch.
func (l *Latch) Lock() {
	if !l.held.CompareAndSwap(0, 1) {
		l.wait()
	}
}

func (l *Latch) wait() {
	const spins, yields = 128, 128
	for tries := 0; l.held.Load() != 0 || !l.held.CompareAndSwap(0, 1); tries++ {
		if tries > spins+yields { // the holder has lost its processor
			time.Sleep(time.Microsecond)
		} else if tries > spins {
			runtime.Gosched()
		}
	}
}

// Unlock lets go of it.
func (l *Latch) Unlock() { Release(&l.held, 0) }
