package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/cpu"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/racesync"
)

// A lane carries messages one way, in pieces. Each piece has a slot of a ring, which holds its data too if that is
// small. Larger data is in a second ring, the bulk. The reader polls the next slot itself, so a small message costs
// no cache line but its own.
const (
	slotSize   = 128
	inlineSize = 88
	// maxPiece lets the reader copy one piece out while the writer copies the next in.
	maxPiece = 32 << 10
	// The writer takes a free slot from the reader's cache so many messages before it needs it.
	claimAhead = 3
)

// request is what a message asks for. Each of its pieces repeats it, and those of a response have none.
type request struct {
	addr             uint64
	length, key, imm uint32
	op               driver.Op
	solicited        uint8
}

// slot is two cache lines. The reader polls the second, so that is written last, and its data lies toward that end.
type slot struct {
	inline [inlineSize]byte
	request
	size, at uint32 // of the data, and where it is in the bulk
	taken    uint32 // the low half of the writer's board.requests, which saves an answer from writing that
	stamp    atomic.Uint32
}

// stamp marks a slot as holding a position. It is never 0, which is what unused memory holds.
func stamp(position uint64) uint32 { return uint32(position) | 1<<31 }

type lane struct {
	slots []slot // a power of two of them
	bulk  *[bulkSize]byte
	next  uint64 // the position to write, or to read
}

func (l *lane) index(position uint64) uint64 { return position & uint64(len(l.slots)-1) }
func (l *lane) slot() *slot                  { return &l.slots[l.index(l.next)] }

// writer is the writing end of a lane. It reads nothing back from it.
type writer struct {
	lane
	copier
	freed      uint64   // the reader has taken the slots before this
	head, tail uint32   // bytes of the bulk that were ever written, and freed
	ends       []uint32 // head, after each slot
	memory     []byte   // the whole lane
	dirt       int      // bytes written since the memory was last given back
}

func newWriter(slots []slot, bulk *[bulkSize]byte, memory []byte) writer {
	return writer{lane: lane{slots: slots, bulk: bulk}, ends: make([]uint32, len(slots)), memory: memory}
}

func (w *writer) empty() bool { return w.freed == w.next }

func (w *writer) full() bool { return w.next-w.freed == uint64(len(w.slots)) }

func roundUp(size uint32) uint32 { return (size + lineSize - 1) &^ (lineSize - 1) }

// reserve returns the room for the next piece of a message that has so many bytes left, or false if the lane is full.
func (w *writer) reserve(left uint32) ([]byte, bool) {
	switch {
	case w.full():
		return nil, false
	case left <= inlineSize:
		return w.slot().inline[inlineSize-left:], true
	case w.empty(): // a connection that sends one message at a time then touches few pages
		w.head, w.tail = 0, 0
	}
	at := w.head % bulkSize
	size := min(left, maxPiece, bulkSize-at) // which is over inlineSize, since at is a multiple of lineSize
	return w.bulk[at : at+size], w.head-w.tail+roundUp(size) <= bulkSize
}

// commit shows the reader the piece that was reserved.
func (w *writer) commit(size int, taken uint64) {
	s := w.slot()
	s.taken, s.size, s.at = uint32(taken), uint32(size), w.head%bulkSize
	if size > inlineSize {
		w.head += roundUp(uint32(size))
	}
	w.ends[w.index(w.next)] = w.head
	w.dirt += max(size, slotSize)
	racesync.Order()
	// A locked store would wait for those above, and the reader would take the line back in between.
	cpu.Release(&s.stamp, stamp(w.next))
	cpu.Fence() // before the caller looks whether to ring
	w.next++
	if ahead := w.next + claimAhead; ahead-w.freed < uint64(len(w.slots)) {
		cpu.Claim((*[slotSize]byte)(unsafe.Pointer(&w.slots[w.index(ahead)])))
	}
}

// free notes how many slots the reader says that it has taken, and reports whether that can be true.
func (w *writer) free(taken uint64) bool {
	if taken > w.freed && taken <= w.next {
		w.freed, w.tail = taken, w.ends[w.index(taken-1)]
	}
	return taken <= w.next
}

// trim gives back the memory of a lane that is not in use.
func (w *writer) trim() {
	if w.empty() && w.dirt > pageSize {
		w.dirt = 0
		giveBack(w.memory)
	}
}

// reader is the reading end of a lane.
type reader struct {
	lane
	told uint64 // what the writer has been told of next
}

func (r *reader) ready() bool { return r.slot().stamp.Load() == stamp(r.next) }

// approach is ready for a caller that has a way to go before it reads.
func (r *reader) approach() bool {
	if !r.ready() {
		return false
	}
	cpu.Prefetch(&r.slot().inline[0])
	return true
}

// piece is a copy of a slot. Its data is still shared.
type piece struct {
	request
	taken uint32
	data  []byte
}

// read fills in the piece that is ready, and reports whether its data lies in the lane.
func (r *reader) read(p *piece) bool {
	racesync.Order()
	s := r.slot()
	size, at := uint64(s.size), uint64(s.at)
	p.request, p.taken = s.request, s.taken
	switch {
	case size <= inlineSize:
		p.data = s.inline[inlineSize-size:]
	case size <= maxPiece && at+size <= bulkSize:
		p.data = r.bulk[at : at+size]
	default:
		return false
	}
	return true
}
