package export

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

func (e *Export) lockOf(n *Node) *sync.Mutex {
	return &e.changing[n.Handle.inode%uint64(len(e.changing))]
}

// change runs a change to a node, and returns its attributes from just before. Those from just after are in the node.
func (e *Export) change(n *Node, do func() error) (before Attr, err error) {
	lock := e.lockOf(n)
	lock.Lock()
	defer lock.Unlock()
	if err := e.stat(n); err != nil {
		return before, err
	}
	before = n.Attr
	if n.isRegular() {
		e.writers.add(n, 1)
		defer e.writers.add(n, -1)
	}
	err = do()
	e.afterChange(n, err)
	if errors.Is(err, errUnchanged) {
		return before, nil
	}
	return before, err
}

// errUnchanged is a change that has succeeded by doing nothing.
var errUnchanged = errors.New("nothing had to change")

// afterChange brings a node's attributes up to date, or makes them unknown.
func (e *Export) afterChange(n *Node, result error) {
	if result == nil {
		e.countChange(n)
	} else {
		_ = e.stat(n)
	}
}

// durably runs a change to a file or directory, and then puts it on the disk, since NFS answers only after that (RFC
// 1813 §4.7). The descriptor is opened first, so that it reports a writeback error even if another has reported it.
func (e *Export) durably(n *Node, do func() error) error {
	if e.readOnly {
		return unix.EROFS
	}
	if n.IsMountPoint() {
		return unix.EACCES
	}
	if e.inMemory {
		return do()
	}
	fd, flush, err := e.openForSync(n)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := do(); err != nil {
		return err
	}
	return e.checkSync(flush(fd))
}

// openForSync returns a descriptor, and the system call that puts a node's changes on the disk through it. That is fsync
// where the node can be opened. A symbolic link or a special file cannot, nor a file that the server may change but not
// read. Only syncfs is sure to reach those: fsync of their directory skips a transaction that has not changed it.
func (e *Export) openForSync(n *Node) (fd int, flush func(fd int) error, err error) {
	if n.isRegular() || n.isDir() {
		fd, err = unix.Open(procPath(n.fd), unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if !errors.Is(err, unix.EACCES) {
			return fd, unix.Fsync, err
		}
	}
	fd, err = unix.Open(procPath(e.root), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return fd, unix.Syncfs, err
}

// checkSync takes the result of fsync or syncfs. A failure may have lost any client's data, so the write verifier
// changes.
func (e *Export) checkSync(err error) error {
	if err == nil || errors.Is(err, unix.EINVAL) { // the file system has no way to flush a directory
		return nil
	}
	e.verifier.Add(1)
	return err
}

// changeDurably is change within durably. Other changes need not wait for the disk.
func (e *Export) changeDurably(n *Node, do func() error) (before Attr, err error) {
	err = e.durably(n, func() (err error) {
		before, err = e.change(n, do)
		return err
	})
	return before, err
}
