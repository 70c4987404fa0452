// Package account decides which users may share a device's address, or shared memory. A user shares with itself. Root
// also shares with each user that a process under one of its `verbena run` commands has become, so that a daemon which
// drops root keeps its peers.
//
// Such a process proves its origin by creating a file, named for its user, in the run's roll: a directory with a secret
// name. Only root can list the directory above the roll, so only root and the run's processes know that name.
//
// A run's directory can outlast it. So outside the run an entry counts only while a process that made it lives, and each
// such process shows that by a lock on the file.
package account

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// RunPrefix starts the name of a run's directory.
const RunPrefix = "verbena-run-"

const root = 0

// roll is the secret directory of this process's run, if root started that.
var roll atomic.Pointer[string]

// NewRoll makes the secret directory in a run's, and returns its name. Only root's runs have one.
func NewRoll(run string) (name string, err error) {
	if os.Geteuid() != root {
		return "", nil
	}
	name = rand.Text()
	users := filepath.Join(run, "users")
	dir := filepath.Join(users, name)
	return name, errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, fs.ModeSticky|0o733), os.Chmod(users, 0o711))
}

// Join makes this process a part of a run. It does nothing unless the run is root's, and has a roll of that name.
func Join(run, name string) {
	dir := filepath.Join(run, "users", name)
	if name != "" && isRootsAlone(run) && isOwnedBy(dir, root) {
		roll.Store(&dir)
	}
}

// Home returns the user on whose behalf this process acts: root in one of root's runs, and otherwise its own. If the
// two differ it also records its own user in the roll, so call it before making a socket whose credentials a peer will
// check.
func Home() int {
	user := os.Geteuid()
	dir := roll.Load()
	if dir == nil || user == root {
		return user
	}
	enter(entryOf(*dir, user))
	return root
}

func entryOf(dir string, user int) string { return filepath.Join(dir, strconv.Itoa(user)) }

// entryFlags open an entry, in a directory where another user may have put a link or a FIFO.
const entryFlags = os.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK

// entered has the entries that this process keeps open, by their paths.
var entered sync.Map

// enter makes an entry, and holds it until the process ends. If that fails, peers will say that this is another user.
func enter(path string) {
	if _, ok := entered.Load(path); ok {
		return
	}
	entry, err := os.OpenFile(path, entryFlags|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	_ = unix.FcntlFlock(entry.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK})
	if _, isSecond := entered.LoadOrStore(path, entry); isSecond {
		_ = entry.Close()
	}
}

// isHeld reports whether a process that made an entry still lives.
func isHeld(path string) bool {
	entry, err := os.OpenFile(path, entryFlags, 0)
	if err != nil {
		return false
	}
	defer entry.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	return unix.FcntlFlock(entry.Fd(), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
}

// Shares reports whether this process, running as user, may share with a process that runs as peer.
func Shares(user, peer int) bool {
	if user == peer {
		return true
	}
	own := roll.Load()
	if own != nil && (peer == root || isOwnedBy(entryOf(*own, peer), peer)) {
		return true
	}
	return user == root && isInAnyRoll(peer)
}

// isInAnyRoll looks in the places where root's other runs are likely to be.
func isInAnyRoll(user int) bool {
	for _, temporary := range []string{os.TempDir(), "/tmp"} {
		runs, _ := fs.Glob(os.DirFS(temporary), RunPrefix+"*") // the pattern is sound
		for _, run := range runs {
			run = filepath.Join(temporary, run)
			users := filepath.Join(run, "users")
			if !isRootsAlone(run) || !isRootsAlone(users) {
				continue
			}
			rolls, _ := os.ReadDir(users) // the run may have just ended
			for _, dir := range rolls {
				if entry := entryOf(filepath.Join(users, dir.Name()), user); isOwnedBy(entry, user) && isHeld(entry) {
					return true
				}
			}
		}
	}
	return false
}

func isOwnedBy(path string, user int) bool {
	var file syscall.Stat_t
	return syscall.Lstat(path, &file) == nil && int(file.Uid) == user
}

// isRootsAlone reports whether a path is a directory that only root can change.
func isRootsAlone(path string) bool {
	var file syscall.Stat_t
	return syscall.Lstat(path, &file) == nil && file.Uid == root && file.Mode&(syscall.S_IFMT|0o022) == syscall.S_IFDIR
}
