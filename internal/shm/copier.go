package shm

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/cpu"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/timer"
)

// copier fills the bulk in whichever of two ways is faster now. Through the cache is, if the two ends share one. If they
// do not, as on two dies or sockets, taking each line back from the reader costs several times what writing to memory
// does. The host may move either end at any time, so both ways are timed again and again.
type copier struct {
	pieces    uint32
	streaming bool
	took      [2]time.Duration // the least in this round, through the cache and past it
}

// A round has so many large pieces. The first few are timed, in each way by turns.
const roundPieces, timedPieces = 256, 8

// copy copies registered memory to the bulk.
func (c *copier) copy(dst, src []byte) error {
	if !cpu.CanStream || len(dst) < maxPiece {
		return soft.Place(dst, src[:len(dst)], false)
	}
	turn := c.pieces % roundPieces
	if c.pieces++; turn >= timedPieces {
		return fill(dst, src, c.streaming)
	} else if turn == 0 {
		c.took = [2]time.Duration{timer.Never, timer.Never}
	}
	way, began := turn%2, timer.Now()
	err := fill(dst, src, way == 1)
	c.took[way] = min(c.took[way], timer.Now()-began)
	if turn == timedPieces-1 {
		c.streaming = c.took[0] > c.took[1]*3/2 // the reader is slower then too
	}
	return err
}

func fill(dst, src []byte, streaming bool) error {
	if streaming {
		return soft.Touch(func() { cpu.Stream(dst, src[:len(dst)]) })
	}
	return soft.Place(dst, src[:len(dst)], false)
}
