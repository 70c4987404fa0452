package export

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// writers tells the changes that clients make to files from those of the host's own programs.
type writers struct {
	// running counts the changes that are being made, by a hash of the inode.
	running [1024]atomic.Int32
	watch   func(delta int32)
}

// WatchWrites has a function called with 1 before each change that a client makes to a regular file, and with -1 after it.
// It must be set before the first request.
func (e *Export) WatchWrites(watch func(delta int32)) { e.writers.watch = watch }

func (w *writers) runningOn(id fileID) *atomic.Int32 {
	return &w.running[id.inode%uint64(len(w.running))]
}

// add brackets a change to a node, together with its countChange.
func (w *writers) add(n *Node, delta int32) {
	w.runningOn(n.Handle.fileID).Add(delta)
	if w.watch != nil {
		w.watch(delta)
	}
}

// ChangedLocally reports whether a Locker's file has been written after some time, and not by a client of this server.
// A client's later change hides that.
func (e *Export) ChangedLocally(l *Locker, since time.Time) (bool, error) {
	var s unix.Stat_t
	if err := unix.Fstat(l.fd, &s); err != nil {
		return false, err
	}
	written := min(s.Mtim.Nano(), s.Ctim.Nano()) // chmod moves only the second, and utimes can put the first anywhere
	if written <= since.UnixNano() || e.writers.runningOn(l.file).Load() > 0 {
		return false, nil
	}
	byClient, _ := e.changeCounters.last.get(l.file)
	return int64(byClient) <= written, nil
}
