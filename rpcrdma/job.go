package rpcrdma

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/rpckit"
	"github.com/verbena-rdma/verbena/internal/wire/rdmamsg"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
	"github.com/verbena-rdma/verbena/verbs"
)

// job is a call at the server, with a send buffer. It belongs to one goroutine at a time, and from the posting of its
// reply to the one that polls.
type job struct {
	Exchange
	c       *session
	index   uint32
	pulled  chan struct{}
	entry   rpckit.Entry
	waits   func(string)
	borrow  func(int) []byte
	hurried bool

	receive uint32
	message []byte
	id      callID
	header  rdmamsg.Header // the call's, and then the reply's
	key     uint32         // to invalidate, if hasKey
	hasKey  bool
	moves   []move
	size    int // of the whole call
	failed  bool

	in, out    *rpckit.Buffer
	registered []*verbs.MR // for this reply only
	requests   []verbs.SendWR
	sges       []verbs.SGE
}

func newJob(c *session, index uint32) *job {
	j := &job{c: c, index: index, pulled: make(chan struct{}, 1)}
	j.waits, j.borrow = j.entry.Waits, j.buffer
	j.id.client = c.conn.RemoteAddr().Addr()
	return j
}

// step is what a job needs next.
type step int

const (
	toPull step = iota
	toHandle
	toPost
	toFinish
)

var errXID = errors.New("the RPC message has another XID than its header, or none")

// screen reads the header, and deals with a message that is not a sound call (RFC 8166 §4.5).
func (j *job) screen() step {
	h := &j.header
	payload, err := h.Parse(j.message)
	j.c.account.Begin(&j.entry, payload, rpckit.ForHandler)
	j.Call, j.id.xid, j.hasKey, j.failed = payload, h.XID, false, true
	if len(j.message) < rdmamsg.MinSize || h.Version == rdmamsg.Version && (h.Type == rdmamsg.Error || h.Type == rdmamsg.Done) {
		j.returnCredit()
		return toFinish
	}
	if err == nil && h.Version != rdmamsg.Version {
		err = rdmamsg.ErrVersion
	}
	if err == nil {
		j.moves, j.size, err = layOut(j.moves[:0], h, len(payload), j.c.server.config.MaxCall)
	}
	if err != nil {
		return j.refuse(err)
	}
	if j.key, j.hasKey = firstKey(h); j.hasKey && j.c.server.hopeless(j.id) {
		return j.refuse(errors.New("the client has refused accesses to this call's chunks on several connections"))
	}
	pull := len(h.Reads) > 0
	switch h.Reads = h.Reads[:0]; {
	case h.Size() > j.c.threshold:
		return j.refuse(fmt.Errorf("its chunks are too many to echo in a reply of %d bytes", j.c.threshold))
	case pull:
		return toPull
	}
	return j.checkXID()
}

func (j *job) checkXID() step {
	if r := xdr.NewReader(j.Call); r.Uint32() != j.id.xid || r.Err() != nil {
		return j.refuse(errXID)
	}
	return toHandle
}

// firstKey chooses the key that the reply may invalidate. A later one may not be this call's alone: Linux ends Write
// chunks with a segment for padding that all its calls share.
func firstKey(h *rdmamsg.Header) (uint32, bool) {
	switch {
	case len(h.Reads) > 0:
		return h.Reads[0].Key, true
	case len(h.Writes) > 0 && len(h.Writes[0]) > 0:
		return h.Writes[0][0].Key, true
	case len(h.Reply) > 0:
		return h.Reply[0].Key, true
	}
	return 0, false
}

// run takes the job from a step to its end. If the connection ends first, the job goes with the session.
func (j *job) run(next step) {
	if next == toPull {
		if next = j.pull(); j.c.life.Err() != nil {
			return
		}
	}
	if next == toHandle {
		j.offer(false)
		j.c.server.handle(j.c.life, &j.Exchange)
		next = j.compose()
	}
	if next == toPost {
		j.post(sent, rpckit.ForClient)
	} else {
		j.finish()
	}
}

// pull puts the call together, from its inline part and its Read chunks.
func (j *job) pull() step {
	var err error
	if j.in, err = j.c.calls.Get(j.c.life, j.size, j.waits); err != nil {
		j.c.check(err)
		return toFinish
	}
	inline, whole := j.Call, j.in.Bytes[:j.size:j.size]
	j.requests, j.sges = j.requests[:0], j.sges[:0]
	for _, m := range j.moves {
		to := whole[m.to:][:m.from.Length]
		switch m.source {
		case fromInline:
			copy(to, inline[m.from.Addr:])
		case fromZeros:
			clear(to)
		default:
			j.transfer(verbs.OpRead, j.in.MR.SGE(to), m.from)
		}
	}
	if len(j.requests) > 0 {
		j.post(pulled, "its chunks to be read")
		select {
		case <-j.pulled:
		case <-j.c.life.Done():
			return toFinish
		}
	}
	j.Call = whole
	j.entry.Identify(whole)
	j.entry.Waits(rpckit.ForHandler)
	return j.checkXID()
}

func (j *job) offer(hurried bool) {
	size := j.header.Size()
	j.Exchange = Exchange{Peer: j.c.conn.RemoteAddr(), Call: j.Call, Reply: j.c.sendBuffer(j.index)[size:size], Buffer: j.borrow}
	j.hurried = hurried
}

func (j *job) try() bool {
	if j.c.server.config.TryHandle == nil {
		return false
	}
	if j.offer(true); j.c.server.config.TryHandle(&j.Exchange) {
		return true
	}
	j.c.replies.Put(j.out)
	j.out = nil
	return false
}

func (j *job) buffer(size int) []byte {
	j.c.replies.Put(j.out)
	switch j.out = nil; {
	case size < 0 || size > rpckit.MaxBuffer:
	case j.hurried:
		j.out = j.c.replies.Try(size)
	default:
		var err error
		j.out, err = j.c.replies.Get(j.c.life, size, j.waits)
		j.c.check(err)
		j.entry.Waits(rpckit.ForHandler)
	}
	if j.out == nil {
		return nil
	}
	return j.out.Bytes[:size:size]
}

// post posts the job's requests, in parts if they are more than the send queue holds.
func (j *job) post(last uint8, thenWaitsFor string) {
	c := j.c
	for rest := j.requests; len(rest) > 0; {
		part, kind := rest, last
		if len(rest) > c.sendDepth {
			part, kind = rest[:c.sendDepth], partDone
		}
		if rest = rest[len(part):]; c.slots.Acquire(c.life, len(part), j.waits, forSlots) != nil {
			return
		}
		j.entry.Waits(thenWaitsFor)
		c.check(c.conn.QP().PostSend(j.seal(part, kind)...))
	}
}

// seal has the completion of the last of some requests free the slots of all.
func (j *job) seal(requests []verbs.SendWR, kind uint8) []verbs.SendWR {
	for i := range requests {
		requests[i].ID, requests[i].Unsignaled = ticket{partDone, 0, j.index}.id(), true
	}
	last := &requests[len(requests)-1]
	last.ID, last.Unsignaled = ticket{kind, uint16(len(requests)), j.index}.id(), false
	return requests
}

// returnCredit posts the call's receive again. That comes before the reply, which lets the client use it.
func (j *job) returnCredit() {
	j.c.inUse.Add(-1)
	j.c.check(j.c.postReceive(j.receive))
}

func (j *job) finish() {
	c := j.c
	j.entry.End(j.failed)
	for _, mr := range j.registered {
		c.check(mr.Close())
	}
	clear(j.registered)
	c.calls.Put(j.in)
	c.replies.Put(j.out)
	j.Exchange, j.in, j.out, j.registered = Exchange{}, nil, nil, j.registered[:0]
	c.mu.Lock()
	c.idle = append(c.idle, j)
	c.mu.Unlock()
	c.buffers.Release(1)
}
