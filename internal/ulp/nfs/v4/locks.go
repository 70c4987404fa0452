package v4

import (
	"log/slog"
	"slices"

	"github.com/verbena-rdma/verbena/internal/ulp/nfs/export"
	"github.com/verbena-rdma/verbena/internal/wire/nfs4"
)

// errTooManyLocks answers a client that has its share of locks. Version 4.1 has no status for that, and with
// NFS4ERR_DELAY a program would wait for ever.
const errTooManyLocks = nfs4.ErrServerFault

type lockKey struct {
	file  export.FileID
	owner string
}

// lock is one owner's byte-range locks on one file (RFC 5661 §9.1). The kernel holds them, and finds every conflict.
type lock struct {
	state
	locker *export.Locker
	ranges ranges
	// opens is those through which the owner has locked. The locks end with the last.
	opens []*open
}

// lockDenied is NFS4ERR_DENIED, with the lock that is in the way.
type lockDenied struct{ nfs4.Conflict }

func (*lockDenied) Error() string { return "another owner has a lock on those bytes" }
func (*lockDenied) Unwrap() error { return nfs4.ErrDenied }

// denied describes a conflict. Its owner is named only to the owner's own client. The caller holds mu.
func (c *compound) denied(b *export.ByteRange, asker []byte) error {
	d := &lockDenied{nfs4.Conflict{Offset: uint64(b.First), Length: nfs4.ToEnd, Type: nfs4.ReadLock}}
	if b.Last != export.EndOfFile {
		d.Length = uint64(b.Last-b.First) + 1
	}
	if b.Exclusive {
		d.Type = nfs4.WriteLock
	}
	for _, o := range c.client.opens[c.current.handle.File()] {
		for _, l := range o.locks {
			if l.owner != string(asker) && slices.Contains(l.ranges, *b) {
				d.Owner = nfs4.Owner{Client: c.client.id, Name: []byte(l.owner)}
			}
		}
	}
	return d
}

// lock is LOCK (RFC 5661 §18.10). It never waits: a client that wants to asks again.
func (c *compound) lock(a *nfs4.LockArgs) error {
	b, err := rangeOf(a.Offset, a.Length, a.Type)
	if err != nil {
		return err
	}
	if err := c.admit(holdsLocks, a.Reclaim); err != nil {
		return err
	}
	locker, err := c.newLocker(a)
	if err != nil {
		return err
	}
	s := c.s
	defer s.lastAlive.renew() // what the file has seen so far came before this lock
	s.mu.Lock()
	defer s.unlock()
	s.lastAlive.locked.Store(true)
	l, o, err := c.findLockOwner(a) // again, since the state may have changed
	if err == nil {
		err = c.checkGrace(holdsLocks, a.Reclaim)
	}
	if err == nil && l == nil {
		l = &lock{state: c.newState(a.Owner.Name)}
	}
	if err == nil {
		err = c.takeRange(l, b, locker, a.Reclaim)
	}
	if locker != nil && (l == nil || l.locker != locker) {
		s.afterUnlock = append(s.afterUnlock, locker)
	}
	if err != nil {
		return err
	}
	if !slices.Contains(l.opens, o) {
		l.opens = append(l.opens, o)
		o.locks = append(o.locks, l)
	}
	c.client.locks[lockKey{l.file, l.owner}] = l
	c.client.lockStates[l.id.Other] = l
	c.out = c.advance(&l.state).Append(c.out)
	return nil
}

// findLockOwner returns the owner's locks on the file, or nil if it has none, and an open that allows the new one.
func (c *compound) findLockOwner(a *nfs4.LockArgs) (l *lock, o *open, err error) {
	var opens []*open
	if a.NewOwner {
		o, err = c.findOpen(a.State)
		opens = []*open{o}
		l = c.client.locks[lockKey{c.current.handle.File(), string(a.Owner.Name)}]
	} else {
		l, err = c.findLock(a.State)
	}
	if err != nil {
		return nil, nil, err
	}
	if !a.NewOwner {
		opens = l.opens
	}
	needed := uint32(nfs4.ShareRead)
	if a.Type.Exclusive() {
		needed = nfs4.ShareWrite
	}
	i := slices.IndexFunc(opens, func(o *open) bool { return o.access&needed != 0 })
	if i < 0 {
		return nil, nil, nfs4.ErrOpenMode
	}
	return l, opens[i], nil
}

func (l *lock) canHold(exclusive bool) bool {
	return l != nil && l.locker != nil && (l.locker.Writable || !exclusive)
}

// newLocker opens a Locker, unless the owner has one that will do. It does not hold mu for that.
func (c *compound) newLocker(a *nfs4.LockArgs) (*export.Locker, error) {
	c.s.mu.Lock()
	l, o, err := c.findLockOwner(a)
	if err != nil || l.canHold(a.Type.Exclusive()) {
		c.s.unlock()
		return nil, err
	}
	writable := o.access&nfs4.ShareWrite != 0
	n := c.Use(o.descriptorFor(nfs4.ShareBoth), c.current.handle)
	c.s.unlock()
	if err := c.Stat(n); err != nil {
		return nil, err
	}
	return c.NewLocker(n, writable)
}

// takeRange locks some bytes for an owner. If the owner has no Locker that can hold them, it gets the spare one.
func (c *compound) takeRange(l *lock, b export.ByteRange, spare *export.Locker, reclaim bool) error {
	s := c.s
	source := c.client.source
	locker := l.locker
	wanted := ranges{b}
	if !l.canHold(b.Exclusive) {
		if spare == nil || b.Exclusive && !spare.Writable { // another call has come between
			return nfs4.ErrDelay
		}
		// The file was open only for reading. Its shared locks move to the spare, before the old Locker lets them go.
		locker = spare
		wanted = append(slices.Clone(l.ranges), b)
	}
	after := l.ranges.with(b)
	descriptors := 0
	if l.locker == nil {
		descriptors = 1
	}
	if !c.take(&s.descriptorQuota, source, descriptors) {
		return errTooManyLocks
	}
	var err error = errTooManyLocks
	if c.take(&s.rangeQuota, source, len(after)-len(l.ranges)) {
		err = c.lockAll(l, locker, wanted, reclaim)
		if err != nil {
			s.rangeQuota.give(source, len(after)-len(l.ranges))
		}
	}
	if err != nil {
		s.descriptorQuota.give(source, descriptors)
		return err
	}
	l.ranges = after
	return nil
}

// lockAll takes some ranges in the kernel, with a Locker that becomes the owner's. All but the last are the owner's already.
func (c *compound) lockAll(l *lock, locker *export.Locker, wanted ranges, reclaim bool) error {
	for i, b := range wanted {
		if i == len(wanted)-1 && l.locker != nil && l.locker != locker {
			l.locker.Close() // now, or its shared locks would be in the way. It has no data to flush
			l.locker = locker
		}
		conflict, err := locker.Lock(b)
		switch {
		case err != nil:
			return err
		case conflict != nil && reclaim:
			return nfs4.ErrReclaimConflict
		case conflict != nil:
			return c.denied(conflict, []byte(l.owner))
		}
	}
	if reclaim {
		if err := c.checkUnchanged(locker); err != nil {
			l.undo(locker, wanted[len(wanted)-1])
			return err
		}
	}
	l.locker = locker
	return nil
}

// checkUnchanged refuses a reclaim if a local program has written to the file since its locks ended. The lock has been
// taken, so no program that obeys it can write after this. The caller holds mu.
func (c *compound) checkUnchanged(locker *export.Locker) error {
	changed, err := c.ChangedLocally(locker, c.s.awaited[c.client.recordID].LocksEnded)
	if changed {
		c.s.logClient(slog.LevelWarn, "a client cannot reclaim a lock, since its file was written on this host during the restart", c.client)
		return nfs4.ErrReclaimConflict
	}
	return err
}

// undo frees a range that the owner is not to have after all, and keeps those that it had.
func (l *lock) undo(locker *export.Locker, b export.ByteRange) {
	extras := ranges{b}
	for _, kept := range l.ranges {
		extras = extras.without(kept)
	}
	for _, extra := range extras {
		_ = locker.Unlock(extra) // at worst it lasts as long as the owner's others
	}
}

// unlock is LOCKU (RFC 5661 §18.12).
func (c *compound) unlock(a *nfs4.UnlockArgs) error {
	b, err := rangeOf(a.Offset, a.Length, a.Type)
	if err != nil {
		return err
	}
	s := c.s
	s.mu.Lock()
	defer s.unlock()
	l, err := c.findLock(a.State)
	if err != nil {
		return err
	}
	after := l.ranges.without(b)
	if !c.take(&s.rangeQuota, c.client.source, len(after)-len(l.ranges)) { // it can split a range
		return errTooManyLocks
	}
	if err := l.locker.Unlock(b); err != nil {
		s.rangeQuota.give(c.client.source, len(after)-len(l.ranges))
		return err
	}
	l.ranges = after
	c.out = c.advance(&l.state).Append(c.out)
	return nil
}

// lockTest is LOCKT (RFC 5661 §18.11).
func (c *compound) lockTest(a *nfs4.LockTestArgs) error {
	b, err := rangeOf(a.Offset, a.Length, a.Type)
	if err != nil {
		return err
	}
	n, err := c.fileWithoutStateID(nfs4.ShareBoth)
	if err != nil {
		return err
	}
	if err := c.CheckLockTest(n); err != nil {
		return err
	}
	s := c.s
	s.mu.Lock()
	defer s.unlock()
	if s.reserved&holdsLocks != 0 {
		return nfs4.ErrGrace
	}
	test := n.TestLock
	if l := c.client.locks[lockKey{n.Handle.File(), string(a.Owner.Name)}]; l != nil { // whose own locks do not count
		test = l.locker.Test
	}
	conflict, err := test(b)
	if conflict != nil {
		return c.denied(conflict, a.Owner.Name)
	}
	return err
}

// endLock frees an owner's locks on a file, and their stateid.
func (s *Service) endLock(l *lock) {
	cl := l.client
	for _, o := range l.opens {
		o.locks = without(o.locks, l)
	}
	delete(cl.locks, lockKey{l.file, l.owner})
	delete(cl.lockStates, l.id.Other)
	s.rangeQuota.give(cl.source, len(l.ranges))
	s.descriptorQuota.give(cl.source, 1)
	s.afterUnlock = append(s.afterUnlock, l.locker)
}
