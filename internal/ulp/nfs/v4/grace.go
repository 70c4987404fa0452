package v4

import (
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire/nfs4"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
)

// A restart ends all opens and locks. Clients then have a grace period in which to reclaim theirs (RFC 5661 §8.4).
// For that the server records each client on the disk before it first grants it some kind of state. Only a recorded
// client may reclaim, and only the recorded kinds. The period ends when the last of them is back, or after a lease.
// Meanwhile others are refused only what could conflict with a reclaim (§8.4.2.1).

// holds is the kinds of state that a client may have.
type holds uint8

const (
	holdsOpens holds = 1 << iota
	holdsLocks
	holdsDenials // opens that deny others reading or writing
)

// conflicts returns the kinds that new state of these kinds could be in the way of.
func (h holds) conflicts() (others holds) {
	if h&holdsOpens != 0 {
		others |= holdsDenials
	}
	if h&holdsDenials != 0 {
		others |= holdsOpens
	}
	return others | h&holdsLocks
}

// recovery is a client's part in the records.
type recovery struct {
	recordID string
	// recorded is what its record says, as of recordVersion. asked is what it has asked for lately.
	recorded, asked holds
	recordVersion   uint64
	// reclaimed is set by RECLAIM_COMPLETE.
	reclaimed bool
}

// grace is the service's part.
type grace struct {
	// awaited is the clients of the last server that may still reclaim.
	awaited map[string]record
	// reserved is what the awaited clients of the records on the disk may hold.
	reserved holds
	// earlierLease is the longest lease that an awaited client may believe in.
	earlierLease time.Duration
	// graceEnd is the tick at which the awaited clients are given up on.
	graceEnd int
	// version counts changes to the records, and saved is the one on the disk.
	version uint64
	saved   atomic.Uint64
	// saveError is why the records could not be written the last time, or cannot be kept at all.
	saveError error
}

// digest returns the ID of a client's record.
func (k *clientKey) digest(principal uint32) string {
	b := xdr.Opaque(xdr.Uint32(xdr.Bool(nil, k.local), k.uid), k.addr.AsSlice())
	sum := sha256.Sum256(xdr.Opaque(xdr.Uint32(xdr.Opaque(b, k.transport), k.minor, principal), k.name))
	return hex.EncodeToString(sum[:])
}

// holding returns the kinds of state that a client has now.
func (cl *client) holding() (h holds) {
	for _, o := range cl.openStates {
		h |= holdsOf(o.deny)
	}
	for _, l := range cl.lockStates {
		if len(l.ranges) > 0 {
			return h | holdsLocks
		}
	}
	return h
}

func holdsOf(deny uint32) holds {
	if deny != 0 {
		return holdsOpens | holdsDenials
	}
	return holdsOpens
}

// checkGrace says whether the client may have state of some kinds now. The caller holds mu.
func (c *compound) checkGrace(kinds holds, reclaim bool) error {
	cl := c.client
	earlier, awaited := c.s.awaited[cl.recordID]
	switch {
	case cl.gone:
		return nfs4.ErrExpired
	case reclaim && (cl.reclaimed || !awaited):
		return nfs4.ErrNoGrace
	case reclaim && kinds&^earlier.holds() != 0:
		return nfs4.ErrReclaimBad
	case reclaim:
		c.s.prolongGrace(max(time.Second, 2*c.s.tickLength()), 2)
	case !cl.reclaimed || c.s.reserved&kinds.conflicts() != 0:
		return nfs4.ErrGrace
	}
	return nil
}

// admit is checkGrace, and then waits until the disk has a record that the client may hold those kinds.
func (c *compound) admit(kinds holds, reclaim bool) error {
	s := c.s
	cl := c.client
	s.mu.Lock()
	err := c.checkGrace(kinds, reclaim)
	if err == nil {
		cl.asked |= kinds
		s.setRecorded(cl, cl.recorded|kinds)
	}
	version := cl.recordVersion
	s.unlock()
	if err == nil && !reclaim { // a reclaim has its record from before
		s.saveThrough(version)
	}
	return err
}

func (s *Service) setRecorded(cl *client, kinds holds) {
	if kinds != cl.recorded {
		s.version++
		cl.recorded = kinds
		cl.recordVersion = s.version
	}
}

// trimRecord takes from a client's record what it has not had for a lease, so that a restart does not wait for it.
func (s *Service) trimRecord(cl *client) {
	s.setRecorded(cl, cl.holding()|cl.asked)
	cl.asked = 0
}

// reclaimComplete is RECLAIM_COMPLETE (RFC 5661 §18.51). For one file system it means nothing, since none migrates.
func (c *compound) reclaimComplete(oneFileSystem *nfs4.Flag) error {
	switch {
	case bool(*oneFileSystem) && !c.current.set:
		return nfs4.ErrNoFileHandle
	case bool(*oneFileSystem):
		return nil
	}
	s := c.s
	cl := c.client
	s.mu.Lock()
	if cl.reclaimed {
		s.unlock()
		return nfs4.ErrCompleteAlready
	}
	cl.reclaimed = true
	_, awaited := s.awaited[cl.recordID]
	delete(s.awaited, cl.recordID)
	if awaited && len(s.awaited) == 0 {
		s.Logger.Info("the grace period has ended: every client is back")
	}
	if awaited || cl.recorded != 0 {
		s.version++
		cl.recordVersion = s.version
	}
	version := cl.recordVersion
	s.unlock()
	s.saveThrough(version)
	return nil
}

// ticksOf returns a number of ticks that is sure to take some time.
func (s *Service) ticksOf(d time.Duration) int { return int(d/s.tickLength()) + 1 }

// prolongGrace makes the grace period last for some time from now, but for no more than some leases in all.
func (s *Service) prolongGrace(d time.Duration, leases int) {
	s.graceEnd = max(s.graceEnd, min(s.ticks+s.ticksOf(d), leases*s.ticksOf(s.earlierLease)))
}

// awaitSearch prolongs the grace period for a client that cannot reclaim yet, because the export is still searching a
// large tree for its file.
func (s *Service) awaitSearch() {
	const leases = 20
	s.mu.Lock()
	defer s.unlock()
	s.prolongGrace(s.earlierLease, leases)
}

// tickGrace gives up on the awaited clients when the time has come.
func (s *Service) tickGrace() {
	if len(s.awaited) == 0 || s.ticks < s.graceEnd {
		return
	}
	s.Logger.Info("the grace period has ended: some clients did not come back, and cannot reclaim", "clients", len(s.awaited))
	s.awaited = nil
	s.version++
}

// snapshot returns the records as they should be, and what the awaited clients may hold. A client that had not finished
// reclaiming when the grace period ended is left out until it has, or it could reclaim the rest after another restart.
func (s *Service) snapshot() (all records, reserved holds) {
	all = records{Version: recordsVersion, Export: s.Dir, LeaseSeconds: int(s.Lease / time.Second)}
	if len(s.awaited) > 0 {
		all.LeaseSeconds = int(s.earlierLease / time.Second)
	}
	for _, r := range s.awaited {
		reserved |= r.holds()
	}
	all.Clients = slices.Collect(maps.Values(s.awaited))
	for _, cl := range s.confirmed {
		if cl.reclaimed && cl.recorded != 0 {
			all.Clients = append(all.Clients, record{
				ID: cl.recordID, Name: shortName(cl.name), Locks: cl.recorded&holdsLocks != 0, Denials: cl.recorded&holdsDenials != 0,
			})
		}
	}
	slices.SortFunc(all.Clients, func(a, b record) int { return strings.Compare(a.ID, b.ID) })
	return all, reserved
}

// saveThrough waits until the disk has some version of the records, or a later one. One write serves all who wait
// meanwhile. If it fails, the server goes on without records until a tick can write them. After a restart in that time,
// clients learn that their locks are lost.
func (s *Service) saveThrough(version uint64) {
	if s.saved.Load() >= version {
		return
	}
	s.saving.Lock()
	defer s.saving.Unlock()
	if s.saved.Load() >= version {
		return
	}
	s.mu.Lock()
	version = s.version
	all, reserved := s.snapshot()
	s.unlock()
	err := s.records.write(all)
	s.lastAlive.renew()
	s.mu.Lock()
	defer s.unlock()
	s.reserved = reserved
	s.saved.Store(version)
	if s.records == nil {
		return
	}
	if err != nil && s.saveError == nil {
		s.Logger.Warn("cannot record the NFSv4 clients, so they would lose their locks in a restart", "cause", err)
	}
	s.saveError = err
}

// openRecords reads the records, and starts a grace period if they have any clients.
func (s *Service) openRecords() (err error) {
	s.records, err = openRecordFile(s.StateDir, s.Dir, s.export.Volume())
	s.identity = s.records.identity()
	s.lastAlive.records = s.records
	switch {
	case err != nil && s.StateDir != "":
		return err
	case err != nil:
		s.saveError = err
		s.Logger.Warn("cannot record the NFSv4 clients, so they would lose their locks in a restart; give a --state-dir", "cause", err)
		return nil
	}
	earlier, err := s.records.read()
	if err != nil {
		// They must not outlast this server, which will grant locks without regard to them.
		s.Logger.Warn("the records of earlier NFSv4 clients are discarded, so those cannot reclaim their locks", "cause", err)
		return s.records.write(records{})
	}
	s.awaited = map[string]record{}
	for _, r := range earlier.Clients {
		s.awaited[r.ID] = r
		s.reserved |= r.holds()
	}
	s.earlierLease = max(s.Lease, time.Duration(earlier.LeaseSeconds)*time.Second)
	s.graceEnd = s.ticksOf(s.earlierLease)
	if len(s.awaited) > 0 {
		s.Logger.Info("grace period: waiting for NFSv4 clients to reclaim their opens and locks", "clients", len(s.awaited), "at_most", s.earlierLease)
	}
	if s.reserved&holdsLocks != 0 { // the records must say when the locks ended before their mtime is set again
		s.version++
		s.saveThrough(s.version)
	}
	return nil
}
