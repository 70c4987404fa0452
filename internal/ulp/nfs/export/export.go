package export

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// The failures that have no errno.
var (
	// ErrWouldBlock is given to a NonBlocking request in place of waiting. Nothing has been done.
	ErrWouldBlock = errors.New("the request would have to wait")
	ErrBadHandle  = errors.New("the file handle has no known format")
	ErrBadCookie  = errors.New("the cookie is no position in the directory")
	ErrGuard      = errors.New("the file has changed since the client read its attributes")
)

// Export is an exported directory.
type Export struct {
	root     int // a descriptor
	readOnly bool
	self     uint32 // the server's user
	opened   time.Time
	// credentials is nil if the server cannot act as other users.
	credentials *credentials
	verifier    atomic.Uint64
	volume

	index          index
	searcher       searcher
	files          openFiles
	writebacks     writebacks
	listings       listings
	changeCounters changeCounters
	writers        writers
	creators       boundedCache[fileID, uint32]
	grantedHandles boundedCache[handleGrant, struct{}]
	// modeBounds holds what a default ACL allows of a file that was created exclusively, and has yet to get its mode.
	modeBounds boundedCache[fileID, uint32]

	// renaming is held while a name changes and the index follows.
	renaming sync.RWMutex
	// changing makes a change and the attributes around it one step, as clients see it. Only the holder of renaming
	// takes two.
	changing [64]sync.Mutex
	// wideningMode is held while a file's mode is widened for a moment.
	wideningMode sync.Mutex
}

// Open exports a directory.
func Open(dir string, readOnly bool) (*Export, error) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot export %s: %w; name a directory that this user can read", dir, err)
	}
	e := &Export{root: fd, readOnly: readOnly, self: uint32(os.Geteuid()), opened: time.Now()}
	if err := e.probeHost(); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("cannot export %s: %w", dir, err)
	}
	e.index.root = e.key(e.rootID)
	e.verifier.Store(rand.Uint64())
	e.writebacks.init(&e.verifier)
	e.searcher.life, e.searcher.stop = context.WithCancel(context.Background())
	return e, nil
}

// probeHost learns what the kernel, the file system and the process can do.
func (e *Export) probeHost() error {
	fd, err := openBeneath(e.root, ".", unix.O_PATH, false)
	if err != nil {
		return fmt.Errorf("openat2: %w; it needs Linux 5.8, and keeps clients inside the directory", err)
	}
	defer unix.Close(fd)
	if err := kernelAccess(fd, 0); err != nil {
		return fmt.Errorf("faccessat2: %w; it needs Linux 5.8, and says what a client may do", err)
	}
	if _, err := os.Stat(procPath(fd)); err != nil {
		return fmt.Errorf("%w; mount /proc", err)
	}
	if err := e.probeFileSystem(e.root); err != nil {
		return err
	}
	e.credentials = newCredentials()
	return nil
}

// Close ends the export, once nobody uses it.
func (e *Export) Close() error {
	e.searcher.stop()
	e.searcher.running.Wait()
	e.files.closeAll()
	e.writebacks.closeAll()
	e.listings.dropAll()
	if e.Privileged() {
		e.credentials.close()
	}
	return unix.Close(e.root)
}

// Privileged reports whether the server can act as its clients' users.
func (e *Export) Privileged() bool { return e.credentials != nil }

// Root returns the handle of the exported directory.
func (e *Export) Root() Handle { return Handle{e.current, e.rootID} }

// Volume returns a number that tells the directory from others, after a reboot too.
func (e *Export) Volume() uint64 { return e.current.volume }

// Path returns where a file was last seen, from the export's root, or nothing if that is not known.
func (e *Export) Path(id FileID) string {
	path, _ := e.index.path(e.key(id))
	return path
}

// Verifier returns the write verifier. It changes whenever data that was written but not committed may have been lost.
func (e *Export) Verifier() uint64 { return e.verifier.Load() }

// Request is one call's use of the export. Its nodes are closed by End.
type Request struct {
	*Export
	Context     context.Context
	User        User
	NonBlocking bool // give ErrWouldBlock in place of waiting
	// Confined is set if the client cannot claim to be another user.
	Confined bool

	nodes [4]Node
	used  int
	// asClient is set while the thread has the user's credentials.
	asClient bool
}

// End closes the request's nodes.
func (r *Request) End() {
	for ; r.used > 0; r.used-- {
		r.nodes[r.used-1].close(r.Export)
	}
}

// EndAllBut closes the request's nodes except one, and returns the new address of that. With nil it is End.
func (r *Request) EndAllBut(keep *Node) *Node {
	if keep == nil {
		r.End()
		return nil
	}
	*keep, r.nodes[0] = r.nodes[0], *keep
	for ; r.used > 1; r.used-- {
		r.nodes[r.used-1].close(r.Export)
	}
	return &r.nodes[0]
}

// track returns a node that stays open until End.
func (r *Request) track(n Node, err error) (*Node, error) {
	if err != nil {
		return nil, err
	}
	r.nodes[r.used] = n
	r.used++
	return &r.nodes[r.used-1], nil
}

// procPath returns the link in /proc that leads to an open file itself, even to a symbolic link, whatever has become of
// its name.
func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// openBeneath is the only way in which a name from a client, or from the index, is opened.
func openBeneath(dir int, path string, flags int, nonBlocking bool) (int, error) {
	const cached = 0x20 // RESOLVE_CACHED
	how := unix.OpenHow{
		Flags:   uint64(flags | unix.O_NOFOLLOW | unix.O_CLOEXEC),
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	}
	if nonBlocking {
		how.Resolve |= cached
	}
	for {
		fd, err := unix.Openat2(dir, path, &how)
		switch {
		case nonBlocking && (errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINVAL)):
			return -1, ErrWouldBlock
		case errors.Is(err, unix.EXDEV):
			return -1, errMountPoint
		case !errors.Is(err, unix.EINTR):
			return fd, err
		}
	}
}
