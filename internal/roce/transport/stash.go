package transport

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/wire/ib"
)

const (
	// maxSpan is how far apart the oldest and the newest packet in flight may be, and so what a stash must index.
	maxSpan = 4096
	// maxHeld bounds the packets in all the stashes of a device, to 32 MiB.
	maxHeld = 8192
)

type heldPacket struct {
	bytes [ib.MaxMTU]byte // first, so that it starts on a cache line
	ib.Packet
}

var (
	heldPackets = sync.Pool{New: func() any { return new(heldPacket) }}
	stashSlots  = sync.Pool{New: func() any { return new([maxSpan]*heldPacket) }}
)

// stash keeps the packets that arrive after a lost one, so that only the lost one need be sent again. They take
// effect later and in order, so the ordering rules of the verbs hold. An empty stash holds no memory.
//
// Its owner passes sequence numbers that lie within maxSpan of the one that it waits for, and takes or drops each
// number that it moves past.
type stash struct {
	slots *[maxSpan]*heldPacket
	count int
	top   uint64 // one past the highest packet held
}

func (s *stash) has(seq uint64) bool {
	return s.count > 0 && seq < s.top && s.slots[seq%maxSpan] != nil
}

// put keeps a copy of a packet, unless the device holds too many. It is then as good as lost.
func (s *stash) put(env *Env, seq uint64, p *ib.Packet) {
	if s.has(seq) || env.held == maxHeld {
		return
	}
	if s.count == 0 {
		s.slots, s.top = stashSlots.Get().(*[maxSpan]*heldPacket), 0
	}
	held := heldPackets.Get().(*heldPacket)
	held.Packet = *p
	held.Payload = held.bytes[:copy(held.bytes[:], p.Payload)]
	s.slots[seq%maxSpan], s.top = held, max(s.top, seq+1)
	s.count++
	env.held++
}

// take removes a packet, which the caller then releases, or returns nil.
func (s *stash) take(env *Env, seq uint64) *heldPacket {
	if !s.has(seq) {
		return nil
	}
	held := s.slots[seq%maxSpan]
	s.slots[seq%maxSpan] = nil
	env.held--
	if s.count--; s.count == 0 {
		stashSlots.Put(s.slots)
		s.slots = nil
	}
	return held
}

func (h *heldPacket) release() { heldPackets.Put(h) }

// drop discards the packets in a span.
func (s *stash) drop(env *Env, within span) {
	for seq := within.start; s.count > 0 && seq < min(within.end, s.top); seq++ {
		if held := s.take(env, seq); held != nil {
			held.release()
		}
	}
}

func (s *stash) clear(env *Env) { s.drop(env, span{s.top - min(s.top, maxSpan), s.top}) }

// describe reports what is missing from seq on.
func (s *stash) describe(from uint64, gaps *ib.Gaps) {
	gaps.Missing, gaps.Top, gaps.Held = gaps.Missing[:0], uint16(s.top-from), uint16(s.count)
	for seq := from; seq < s.top; seq++ {
		if s.slots[seq%maxSpan] != nil {
			continue
		}
		offset, n := uint16(seq-from), len(gaps.Missing)
		switch {
		case n > 0 && gaps.Missing[n-1].End == offset:
			gaps.Missing[n-1].End++
		case n == ib.MaxGaps:
			gaps.Top = offset
			return
		default:
			gaps.Missing = append(gaps.Missing, ib.Gap{Start: offset, End: offset + 1})
		}
	}
}
