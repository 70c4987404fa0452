package mover

import (
	"github.com/verbena-rdma/verbena/internal/ring"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/internal/wire/iser"
	"github.com/verbena-rdma/verbena/verbs"
)

// sender counts the slots of the send queue. Requests wait here, in order, until there is one, so no post is refused.
type sender struct {
	depth    int
	requests ring.Ring[request]
	unposted uint64 // the position of the first that waits
	granting int    // slots that grants have taken
	weight   int    // of the requests
	fresh    int    // bytes queued since the last post
	batch    []verbs.SendWR
}

type request struct {
	op     verbs.Op
	list   [1]verbs.SGE
	remote verbs.Remote // or the key to invalidate
	grants int          // slots taken ahead of it, which its completion frees
	buffer *Buffer      // to free
	done   func()
}

// Send implements Conn.
func (c *RDMA) Send(h *iscsi.Header, data []byte) {
	c.send(&iser.Header{Kind: iser.Control}, h, data, request{op: verbs.OpSend})
}

// Respond sends the response to a command, and with it kills the key that the command lent, if both ends agree to that.
func (c *RDMA) Respond(h *iscsi.Header, data []byte, lent iser.Buffer) {
	r := request{op: verbs.OpSend}
	if lent.Valid && c.agreed {
		r.op, r.remote.Key = verbs.OpSendInvalidate, lent.Key
	}
	c.send(&iser.Header{Kind: iser.Control}, h, data, r)
}

// HasRoom reports whether Command may be called, which a grant's own slots may forbid.
func (c *RDMA) HasRoom() bool { return c.requests.Len()+c.granting+c.caps.GrantSlots < c.depth }

// Command sends a SCSI command, and lends the target the memory for its data in or, with Writes, for the data out
// that it must fetch. The caller revokes the grant.
func (c *RDMA) Command(h *iscsi.Header, immediate, memory []byte) (grant verbs.Grant, err error) {
	header, r := iser.Header{Kind: iser.Control}, request{op: verbs.OpSend}
	if len(memory) > 0 {
		offer, access := &header.Read, verbs.RemoteWrite
		if h.Flags&iscsi.Writes != 0 {
			offer, access = &header.Write, verbs.RemoteRead
		}
		if grant, err = c.qp.Expose(memory, access); err != nil {
			return grant, err
		}
		*offer, r.grants = iser.Buffer{Valid: true, Key: grant.Key, Addr: grant.Addr}, c.caps.GrantSlots
	}
	c.send(&header, h, immediate, r)
	return grant, nil
}

func (c *RDMA) send(header *iser.Header, h *iscsi.Header, data []byte, r request) {
	var err error
	if r.buffer, err = c.Buffer(iser.HeaderSize + iscsi.HeaderSize + len(data)); err != nil {
		c.Abort(err)
		return
	}
	message := header.Append(r.buffer.Bytes[:0])
	if h != nil {
		h.Length = len(data)
		message = append(h.Append(message), data...)
	}
	r.list[0] = r.buffer.mr.SGE(message)
	c.queue(&r)
}

// Move writes a part of a buffer to the initiator's memory, or with verbs.OpRead fills it from there. Wait calls done.
func (c *RDMA) Move(op verbs.Op, b *Buffer, part []byte, theirs iser.Buffer, done func()) {
	c.queue(&request{op: op, list: [1]verbs.SGE{b.mr.SGE(part)}, remote: verbs.Remote{Addr: theirs.Addr, Key: theirs.Key}, done: done})
}

func (c *RDMA) queue(r *request) {
	c.requests.Push(*r)
	c.granting, c.weight, c.fresh = c.granting+r.grants, c.weight+r.weight(), c.fresh+int(r.list[0].Length)
	if c.fresh >= eager && r.op != verbs.OpWrite { // a WRITE's response is next
		c.post()
	}
}

func (r *request) weight() int { return int(r.list[0].Length) + overhead }

// post posts what there are slots for. Only the last of a batch needs a completion, but somebody waits for each READ.
func (c *RDMA) post() {
	if err := c.repost(); err != nil { // before the answers, which let the peer send more
		c.Abort(err)
	}
	c.fresh, c.batch = 0, c.batch[:0]
	end := min(c.requests.Tail(), c.requests.Head()+uint64(c.depth-c.granting))
	for ; c.unposted < end; c.unposted++ {
		r := c.requests.At(c.unposted)
		c.batch = append(c.batch, verbs.SendWR{
			ID: c.unposted, Op: r.op, SGL: r.list[:], Remote: r.remote, Invalidate: r.remote.Key,
			Unsignaled: c.unposted+1 < end && r.op != verbs.OpRead,
		})
	}
	if len(c.batch) > 0 && c.err() == nil {
		if err := c.qp.PostSend(c.batch...); err != nil {
			c.Abort(err)
		}
	}
}

// retire ends the requests up to a position.
func (c *RDMA) retire(position uint64) {
	for c.requests.Head() <= position {
		r := c.requests.Pop()
		c.granting, c.weight = c.granting-r.grants, c.weight-r.weight()
		if c.Free(r.buffer); r.done != nil {
			r.done()
		}
	}
}
