package client

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/base/timer"
	"github.com/verbena-rdma/verbena/internal/ulp/common/rpckit"
	"github.com/verbena-rdma/verbena/internal/wire/nfs3"
	"github.com/verbena-rdma/verbena/internal/wire/nfs4"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
)

// errStateChanged is a call whose stateid is no longer good. It has not run.
var errStateChanged = errors.New("the server keeps refusing the file's stateid")

// stateID is the server's name for an open, or for an owner's locks. Its Seq is always 0, which stands for the latest.
type stateID struct {
	id    nfs4.StateID
	epoch int // of the client ID that it was given to
	valid bool
}

func (s *stateID) is(id nfs4.StateID) bool { return s.valid && s.id == id }

// open is a file that is open at the server, for all the descriptors of one user. Each has an open-owner of its own, so
// that one which is being closed never meets its successor.
//
// An open denies nothing to others, so nothing but its locks is lost if the server forgets it. Its descriptors then go on
// with the anonymous stateid, until a lock or another descriptor needs it opened again.
type open struct {
	c        *Client // of the user
	handle   Handle
	changing rpckit.Semaphore // is held during OPEN, CLOSE, LOCK and LOCKU
	users    int              // descriptors; state.mu guards it

	mu sync.Mutex // guards the rest
	stateID
	owner    uint64
	access   uint32
	closed   bool
	locks    []*ownerLocks
	unlocked chan struct{} // if not nil, it is closed when a lock is next released
}

type openKey struct {
	handle Handle
	uid    uint32
}

func (c *Client) newOpen(h Handle) *open {
	o := &open{c: c, handle: h, users: 1, owner: c.v4.lastOwner.Add(1)}
	o.changing.SetLimit(1)
	return o
}

// share returns the user's open of a file, with one more descriptor. It may not be open at the server yet.
func (c *Client) share(h Handle) *open {
	s := c.v4
	s.mu.Lock()
	defer s.mu.Unlock()
	if o := s.shared[openKey{h, c.uid}]; o != nil {
		o.users++
		return o
	}
	o := c.newOpen(h)
	s.opens[o] = true
	s.shared[openKey{h, c.uid}] = o
	return o
}

// shareNew makes the open of a file that has just been created known. Somebody may have opened that already.
func (s *state) shareNew(o *open) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.opens[o] = true
	if key := (openKey{o.handle, o.c.uid}); s.shared[key] == nil {
		s.shared[key] = o
	}
}

// arguments returns those of an OPEN of the current file. The caller holds mu.
func (o *open) arguments(access uint32) nfs4.OpenArgs {
	return nfs4.OpenArgs{Access: access | nfs4.WantNoDelegation, Owner: nfs4.Owner{Name: xdr.Uint64(nil, o.owner)}, Claim: nfs4.ClaimHandle}
}

// opened records the results of an OPEN, if it has succeeded. It returns the call's error.
func (o *open) opened(r *request, err error, access uint32) error {
	var result nfs4.OpenResult
	result.Parse(r.next(nfs4.OpOpen))
	if err != nil || r.results.Err() != nil {
		return err
	}
	id := nfs4.StateID{Other: result.State.Other}
	epoch := o.c.v4.currentEpoch()
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.valid && o.epoch == epoch && o.id != id { // the server has dropped the old one unnoticed
		o.loseAll(nfs4.ErrBadStateID)
	}
	o.stateID = stateID{id, epoch, true}
	o.access |= access & nfs4.ShareBoth
	return nil
}

// widen opens the file at the server, or adds to its access. The caller holds changing. With rights, the same call checks
// those, and fetches the attributes.
func (o *open) widen(ctx context.Context, c *Client, access, rights uint32) (attr nfs3.Attr, err error) {
	err = o.withCurrentState(func() error {
		r := c.on(o.handle)
		o.mu.Lock()
		args := o.arguments(access)
		if o.valid {
			r.open = o
			r.id = o.id
		}
		o.mu.Unlock()
		if rights != 0 {
			r.Message = xdr.Uint32(r.op(nfs4.OpAccess), rights)
		}
		r.Message = args.Append(r.change(nfs4.OpOpen))
		r.askAttr()
		err := c.v4.do(ctx, r)
		var result nfs4.AccessResult
		if rights != 0 {
			result.Parse(r.next(nfs4.OpAccess))
		}
		err = o.opened(r, err, access)
		attr = r.takeAttr()
		if err = r.finish(err); err == nil && result.Granted&rights != rights { // OPEN lets whoever may run a file read it
			return nfs4.ErrAccess
		}
		return err
	})
	return attr, err
}

// withCurrentState runs a call again for as long as its stateid turns out to be out of date.
func (o *open) withCurrentState(call func() error) (err error) {
	const tries = 16
	for range tries {
		if err = call(); !errors.Is(err, errStateChanged) {
			break
		}
	}
	return err
}

func shareAccess(rights uint32) (access uint32) {
	if rights&(nfs3.AccessRead|nfs3.AccessExecute) != 0 {
		access |= nfs4.ShareRead
	}
	if rights&nfs3.AccessModify != 0 {
		access |= nfs4.ShareWrite
	}
	return access
}

func (c *Client) openHandle4(ctx context.Context, h Handle, rights uint32) (Opening, error) {
	o := c.share(h)
	attr := new(nfs3.Attr)
	err := o.persist(ctx, func(ctx context.Context) (err error) {
		*attr, err = o.widen(ctx, c, shareAccess(rights), rights)
		return err
	}, nil)
	var object Object
	if err == nil {
		object, err = c.complete(ctx, Object{h, *attr}, nil)
	}
	if err != nil {
		go o.release(nil)
		return Opening{}, err
	}
	return Opening{object, c, o}, nil
}

// createOpen4 makes a regular file, and keeps it open.
func (c *Client) createOpen4(ctx context.Context, dir Handle, name string, mode, rights uint32) (Opening, error) {
	o := c.newOpen("")
	wanted := newFile(mode)
	var made Object
	var resent bool
	err := o.persist(ctx, func(ctx context.Context) error {
		r := c.beginCreate(dir, name, o.arguments(shareAccess(rights)), wanted)
		err := o.opened(r, c.v4.do(ctx, r), shareAccess(rights))
		made = r.takeObject()
		if err == nil && r.results.Err() == nil {
			o.handle = made.Handle
			c.v4.shareNew(o)
		}
		resent = r.resent
		return r.finish(err)
	}, func(context.Context) { go o.release(nil) })
	if _, refused := Refusal(err); refused {
		found, err := c.recognise(ctx, err, resent, dir, name, wanted)
		if err != nil {
			return Opening{}, err
		}
		opening, err := c.openHandle4(ctx, found.Handle, rights)
		if errors.Is(err, nfs3.ErrAccess) { // its mode denies what its creator may do
			return Opening{found, c, c.share(found.Handle)}, nil
		}
		return opening, err
	} else if err != nil {
		return Opening{}, err
	}
	object, err := c.complete(ctx, made, nil)
	if err != nil {
		go o.release(nil)
		return Opening{}, err
	}
	return Opening{object, c, o}, nil
}

// release ends one descriptor's share, with the locks that were last taken through it. The last one closes the file.
// It takes as long as the server does.
func (o *open) release(f *File) {
	s := o.c.v4
	ctx := s.patient
	if o.changing.Acquire(ctx, 1, nil, "") != nil {
		return
	}
	defer o.changing.Release(1)
	for _, l := range o.locksWhere(func(l *ownerLocks) bool { return l.through == f }) {
		_ = o.dropLocks(ctx, l) // a loss has been logged, and nobody is left to hear of it
	}
	s.mu.Lock()
	o.users--
	last := o.users == 0
	if key := (openKey{o.handle, o.c.uid}); last && s.shared[key] == o {
		delete(s.shared, key)
	}
	s.mu.Unlock()
	if !last {
		return
	}
	_ = o.withCurrentState(func() error { // whatever the answer, the open is of no more use
		o.mu.Lock()
		o.closed = true
		was := o.stateID
		o.mu.Unlock()
		if !was.valid {
			return nil
		}
		r := o.c.on(o.handle)
		r.open = o
		r.id = was.id
		r.Message = (&nfs4.CloseArgs{State: was.id}).Append(r.change(nfs4.OpClose))
		err := s.do(ctx, r)
		if !errors.Is(err, errStateChanged) {
			o.mu.Lock()
			o.valid = false
			o.mu.Unlock()
		}
		return r.finish(err)
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.opens, o)
}

// EndOpen ends the descriptor's open at the server, and the locks that were taken through it. That goes on if the context
// ends. What was written must have been committed or dropped.
func (f *File) EndOpen(ctx context.Context) error {
	if f.state == nil || f.ended.Swap(true) {
		return nil
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		f.state.release(f)
	}()
	return f.c.v4.await(ctx, timer.Now(), done)
}

// has reports whether a stateid is still that of the open, or of one of its locks.
func (o *open) has(id nfs4.StateID) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.is(id) || slices.ContainsFunc(o.locks, func(l *ownerLocks) bool { return l.is(id) })
}

func (o *open) stateIDs() (ids []nfs4.StateID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, l := range o.locks {
		if l.valid {
			ids = append(ids, l.id)
		}
	}
	if o.valid {
		ids = append(ids, o.id)
	}
	return ids
}

// revoked is forfeit for a stateid that the server may still remember as revoked.
func (o *open) revoked(id nfs4.StateID, why error) {
	s := o.c.v4
	gone := o.forfeit(id, why)
	if len(gone) > 0 {
		s.mu.Lock()
		s.toFree = append(s.toFree, gone...)
		s.mu.Unlock()
		signal(s.revocations)
	}
}

// forfeit records that the server no longer honours a stateid. An open's takes its locks with it. It returns all that
// have gone.
func (o *open) forfeit(id nfs4.StateID, why error) (gone []nfs4.StateID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, l := range o.locks {
		if l.is(id) || l.valid && o.is(id) {
			gone = append(gone, l.id)
			l.stranded = false
			o.lose(l, why)
		}
	}
	if o.is(id) {
		gone = append(gone, id)
		o.valid = false
		o.access = 0
		o.owner = o.c.v4.lastOwner.Add(1)
	}
	return gone
}

// forIO returns the stateid for a READ or a WRITE: a lock's if there is one, so that the server refuses the call once
// that has gone. If guarded, it fails while a lock is lost.
func (o *open) forIO(access uint32, guarded bool) (nfs4.StateID, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	id := nfs4.Anonymous
	if o.valid {
		id = o.id
	}
	for _, l := range o.locks {
		if l.lost && guarded {
			return id, ErrLockLost
		} else if l.valid && len(l.held) > 0 {
			id = l.id
		}
	}
	if o.closed {
		return id, errFileClosed
	} else if o.access&access != access { // it was lost, and opened again for less
		return nfs4.Anonymous, nil
	}
	return id, nil
}

// withStateID makes a call about the file's data, with the stateid for some access. The function appends the operations,
// sends them and finishes the request.
func (f *File) withStateID(access uint32, call func(r *request, id nfs4.StateID) error) error {
	if f.state == nil {
		return call(f.c.on(f.handle), nfs4.Anonymous)
	}
	return f.state.withStateID(f.c, access, access == nfs4.ShareWrite || f.hasLocked.Load(), call)
}

func (o *open) withStateID(c *Client, access uint32, guarded bool, call func(r *request, id nfs4.StateID) error) error {
	return o.withCurrentState(func() error {
		id, err := o.forIO(access, guarded)
		if err != nil {
			return err
		}
		r := c.on(o.handle)
		if id != nfs4.Anonymous {
			r.open = o
			r.id = id
		}
		return call(r, id)
	})
}
