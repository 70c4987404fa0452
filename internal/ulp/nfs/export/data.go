package export

import (
	"errors"
	"math"

	"golang.org/x/sys/unix"
)

// Read fills a buffer from a File, as far as its size goes.
func (r *Request) Read(n *Node, offset uint64, into []byte) (count int, end bool, err error) {
	if err := r.checkRead(n); err != nil {
		return 0, false, err
	}
	if offset >= n.Attr.Size {
		return 0, true, nil
	}
	into = into[:min(uint64(len(into)), n.Attr.Size-offset)]
	if r.NonBlocking && !r.inMemory {
		count, err = unix.Preadv2(n.fd, [][]byte{into}, int64(offset), unix.RWF_NOWAIT)
		if err != nil || count < len(into) {
			return 0, false, ErrWouldBlock
		}
	}
	for count < len(into) {
		got, err := unix.Pread(n.fd, into[count:], int64(offset)+int64(count))
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || got == 0 {
			return count, true, err
		}
		count += got
	}
	return count, offset+uint64(count) == n.Attr.Size, nil
}

// Write writes to a File, and syncs the data as far as the stability asks (RFC 1813 §3.3.7).
func (r *Request) Write(n *Node, offset uint64, data []byte, how Stability) (count int, err error) {
	w := n.file.writeback
	if how == Unstable && r.writebacks.overLimit() {
		how = FileSync
	}
	if offset > math.MaxInt64-uint64(len(data)) {
		return 0, unix.EFBIG
	}
	if r.NonBlocking && how != Unstable {
		return 0, ErrWouldBlock
	}
	size := n.Attr.Size
	err = r.modify(n, how, func() (err error) {
		count, err = writeAt(n.fd, data, int64(offset))
		return err
	})
	if end := offset + uint64(count); err == nil && w != nil && how == Unstable && end > size {
		w.startWriteback(min(end-size, 1<<30))
	}
	return count, err
}

// modify changes a File's data as the user, and flushes it as far as the stability asks.
func (r *Request) modify(n *Node, how Stability, do func() error) error {
	w := n.file.writeback
	var failures uint64
	if w != nil {
		failures = w.begin()
	}
	r.writers.add(n, 1)
	err := r.asUser(func() error {
		if err := r.checkDataAccess(n, Write); err != nil {
			return err
		}
		if err := r.clearSetID(n); err != nil {
			return err
		}
		return do()
	})
	if err == nil {
		r.countChange(n)
	}
	r.writers.add(n, -1)
	if err != nil || w == nil {
		return err
	}
	return w.end(failures, how)
}

// writeAt fails only if it wrote nothing. After a short write, the client asks again and learns why.
func writeAt(fd int, data []byte, offset int64) (count int, err error) {
	for count < len(data) && (err == nil || errors.Is(err, unix.EINTR)) {
		var put int
		put, err = unix.Pwrite(fd, data[count:], offset+int64(count))
		count += max(put, 0)
	}
	if count > 0 {
		return count, nil
	}
	return 0, err
}

// Commit puts all of a File on the disk (RFC 1813 §3.3.21).
func (r *Request) Commit(n *Node) error {
	err := r.checkDataAccess(n, Write)
	if w := n.file.writeback; err == nil && w != nil {
		err = w.commit()
	}
	_ = r.stat(n) // the attributes are optional
	return err
}

// ReadLink returns the target of a symbolic link, which only the client follows.
func (r *Request) ReadLink(n *Node, into []byte) ([]byte, error) {
	if n.Attr.Type() != unix.S_IFLNK {
		return nil, unix.EINVAL
	}
	size, err := unix.Readlinkat(n.fd, "", into)
	return into[:max(size, 0)], err
}

// Space returns the file system's statfs.
func (r *Request) Space(n *Node) (s unix.Statfs_t, err error) {
	fd := n.fd
	if n.IsMountPoint() {
		fd = r.root
	}
	err = unix.Fstatfs(fd, &s)
	return s, err
}
