package export

import (
	"errors"
	"math"

	"golang.org/x/sys/unix"
)

// EndOfFile is the last byte that can be locked. A lock that reaches it covers the file however it grows.
const EndOfFile = math.MaxInt64

// ByteRange is a lock on the bytes from First to Last, both included.
type ByteRange struct {
	First, Last int64
	Exclusive   bool
}

func (b ByteRange) flock() unix.Flock_t {
	lock := unix.Flock_t{Type: unix.F_RDLCK, Start: b.First}
	if b.Exclusive {
		lock.Type = unix.F_WRLCK
	}
	if b.Last != EndOfFile {
		lock.Len = b.Last - b.First + 1
	}
	return lock
}

// Locker holds one owner's locks on one file. They are the kernel's OFD locks (fcntl(2)), so they exclude those of other
// owners and of local programs, and end with the server's process.
type Locker struct {
	fd   int
	file fileID
	// Writable is whether it can hold exclusive locks.
	Writable bool
}

// NewLocker returns a Locker of a file that the user has open.
func (r *Request) NewLocker(n *Node, writable bool) (*Locker, error) {
	flags := unix.O_RDWR
	if !writable {
		flags = unix.O_RDONLY
	}
	fd, err := r.reopen(n, flags)
	if writable && errors.Is(err, unix.EACCES) { // the server may only write, so no client has it open for reading
		fd, err = r.reopen(n, unix.O_WRONLY)
	}
	if err != nil {
		return nil, err
	}
	return &Locker{fd, n.Handle.fileID, writable}, nil
}

// CheckLockTest checks that the user may ask for the locks of a File, which takes the right to read or to write it.
func (r *Request) CheckLockTest(n *Node) error {
	if n.opened != 0 || r.checkRead(n) == nil {
		return nil
	}
	return r.checkDataAccess(n, Write)
}

// TestLock is Locker.Test for an owner that has no locks on a File.
func (n *Node) TestLock(b ByteRange) (conflict *ByteRange, err error) {
	return (&Locker{fd: n.fd}).Test(b)
}

// Lock takes a lock without waiting, or returns one that is in its way.
func (l *Locker) Lock(b ByteRange) (conflict *ByteRange, err error) {
	const attempts = 4 // a local program can unlock between the two calls
	for range attempts {
		lock := b.flock()
		err = unix.FcntlFlock(uintptr(l.fd), unix.F_OFD_SETLK, &lock)
		if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EACCES) {
			return nil, err
		}
		conflict, err = l.Test(b)
		if conflict != nil || err != nil {
			return conflict, err
		}
	}
	return &b, nil
}

// Test returns a lock that would be in the way of one, or nil.
func (l *Locker) Test(b ByteRange) (conflict *ByteRange, err error) {
	lock := b.flock()
	err = unix.FcntlFlock(uintptr(l.fd), unix.F_OFD_GETLK, &lock)
	if err != nil || lock.Type == unix.F_UNLCK {
		return nil, err
	}
	conflict = &ByteRange{First: lock.Start, Last: EndOfFile, Exclusive: lock.Type == unix.F_WRLCK}
	if lock.Len > 0 {
		conflict.Last = lock.Start + lock.Len - 1
	}
	return conflict, nil
}

// Unlock frees some bytes.
func (l *Locker) Unlock(b ByteRange) error {
	lock := b.flock()
	lock.Type = unix.F_UNLCK
	return unix.FcntlFlock(uintptr(l.fd), unix.F_OFD_SETLK, &lock)
}

// Close ends all the locks. They are freed first, since a child that the process is starting may share the descriptor.
func (l *Locker) Close() {
	_ = l.Unlock(ByteRange{Last: EndOfFile}) // closing does that too
	_ = unix.Close(l.fd)
}
