package iser

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// FileConfig says how a file becomes a disk.
type FileConfig struct {
	// Size, if not 0, creates a file that is missing, and extends one that is smaller. It never shrinks one.
	Size      int64
	BlockSize int // as in Disk
	ReadOnly  bool
}

// File is a file or a block device that is open as a disk.
type File struct {
	disk    Disk
	storage fileStorage
}

// OpenFile opens a file or a block device. Unless it is read-only, it is locked with flock(2) until it is closed, and
// a device that is mounted is refused.
func OpenFile(path string, config *FileConfig) (*File, error) {
	options := cmp.Or(config, new(FileConfig))
	f := &File{disk: Disk{BlockSize: cmp.Or(options.BlockSize, defaultBlockSize), ReadOnly: options.ReadOnly}}
	f.disk.Storage = &f.storage
	if err := f.open(path, options.Size); err != nil {
		var pathErr *fs.PathError
		if errors.As(err, &pathErr) {
			err = pathErr.Err
		}
		return nil, fmt.Errorf("cannot open %s as a disk: %w", path, err)
	}
	return f, nil
}

// Disk returns the disk. Its ID is the file's absolute path, with the links among its directories resolved.
func (f *File) Disk() Disk { return f.disk }

// Close makes what was written durable, and closes the file.
func (f *File) Close() (err error) {
	if !f.disk.ReadOnly {
		err = f.storage.Sync()
	}
	return errors.Join(err, f.storage.Close())
}

func (f *File) open(path string, size int64) (err error) {
	if err := checkBlockSize(f.disk.BlockSize); err != nil {
		return err
	} else if size < 0 || size%int64(f.disk.BlockSize) != 0 {
		return driver.ErrInvalid.Errorf("the size %d is not a whole number of blocks of %d bytes", size, f.disk.BlockSize)
	}
	flags := os.O_RDWR
	info, err := os.Stat(path)
	missing := errors.Is(err, fs.ErrNotExist) && size > 0 && !f.disk.ReadOnly
	switch {
	case missing:
		flags |= os.O_CREATE | os.O_EXCL
	case err != nil:
		return err
	case !info.Mode().IsRegular() && info.Mode().Type() != fs.ModeDevice:
		return errors.New("it is neither a file nor a block device")
	case f.disk.ReadOnly:
		flags = os.O_RDONLY
	case !info.Mode().IsRegular():
		flags |= os.O_EXCL
	}
	s := &f.storage
	if s.File, err = os.OpenFile(path, flags, 0o600); errors.Is(err, unix.EBUSY) {
		return fmt.Errorf("it is mounted, or another program has it for writing (%w)", unix.EBUSY)
	} else if err != nil {
		return err
	}
	if err = f.adopt(path, size, missing || info.Mode().IsRegular()); err != nil {
		if _ = s.Close(); missing && !errors.Is(err, unix.EWOULDBLOCK) {
			_ = os.Remove(path)
		}
	}
	return err
}

func (f *File) adopt(path string, size int64, regular bool) (err error) {
	s, d := &f.storage, &f.disk
	if s.raw, err = s.SyscallConn(); err == nil && !d.ReadOnly {
		err = s.control(func(fd int) error { return unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) })
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		return lockedError{}
	} else if err != nil {
		return err
	}
	dir, name := filepath.Split(path)
	if dir, err = realDirectory(dir); err != nil {
		return err
	}
	if d.Size, err = s.Seek(0, io.SeekEnd); err != nil {
		return err
	}
	if size > d.Size {
		if !regular || d.ReadOnly {
			return fmt.Errorf("it has %d bytes, and a device or a read-only file cannot be extended to %d", d.Size, size)
		} else if err := s.extend(dir, size); err != nil {
			return err
		}
		d.Size = size
	}
	if d.ID = filepath.Join(dir, name); d.Size < int64(d.BlockSize) {
		return fmt.Errorf("it has %d bytes, less than one block; give it a size", d.Size)
	}
	var system unix.Statfs_t
	s.inMemory = regular && s.control(func(fd int) error { return unix.Fstatfs(fd, &system) }) == nil && system.Type == unix.TMPFS_MAGIC
	return nil
}

type lockedError struct{}

func (lockedError) Error() string {
	return "it is locked, as another server has it open for writing; stop that one, or serve it read-only"
}

func (lockedError) Unwrap() error { return unix.EWOULDBLOCK }

// realDirectory does not clean the path first, since ".." after a link is not the directory that it seems.
func realDirectory(dir string) (string, error) {
	if !filepath.IsAbs(dir) {
		working, err := os.Getwd()
		if err != nil {
			return "", err
		}
		dir = working + "/" + dir
	}
	return filepath.EvalSymlinks(dir)
}

// fileStorage implements Storage, Discarder and disk.Prompt.
type fileStorage struct {
	*os.File
	raw      syscall.RawConn
	inMemory bool // nothing ever waits for a medium
	// These are set when the file system turns out not to support RWF_NOWAIT.
	readsWait, writesWait atomic.Bool
}

func (s *fileStorage) control(call func(fd int) error) (err error) {
	return cmp.Or(s.raw.Control(func(fd uintptr) { err = call(int(fd)) }), err)
}

// extend also makes the file's name durable, without which no flush would be.
func (s *fileStorage) extend(dir string, size int64) error {
	if err := cmp.Or(s.Truncate(size), s.File.Sync()); err != nil {
		return err
	}
	if parent, err := os.Open(dir); err == nil { // one that cannot be read or synced is no reason to refuse
		_ = parent.Sync()
		_ = parent.Close()
	}
	return nil
}

func (s *fileStorage) Sync() error { return s.control(unix.Fdatasync) }

func (s *fileStorage) Discard(offset, length int64) error {
	err := s.control(func(fd int) error {
		return unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
	})
	if errors.Is(err, unix.EINVAL) { // a device's own blocks are larger
		return errors.ErrUnsupported
	}
	return err
}

func (s *fileStorage) TryReadAt(p []byte, offset int64) bool {
	return s.try(unix.SYS_PREADV2, p, offset, &s.readsWait)
}

func (s *fileStorage) TryWriteAt(p []byte, offset int64) bool {
	return s.try(unix.SYS_PWRITEV2, p, offset, &s.writesWait)
}

// try asks the kernel to use only the page cache.
func (s *fileStorage) try(call uintptr, p []byte, offset int64, unsupported *atomic.Bool) bool {
	if unsupported.Load() || len(p) == 0 {
		return false
	}
	flags, vector := uintptr(unix.RWF_NOWAIT), unix.Iovec{Base: &p[0]}
	if vector.SetLen(len(p)); s.inMemory {
		flags = 0
	}
	n, _, errno := unix.Syscall6(call, s.Fd(), uintptr(unsafe.Pointer(&vector)), 1, uintptr(offset), uintptr(offset>>32), flags)
	if errno == unix.EOPNOTSUPP || errno == unix.ENOSYS || errno == unix.EINVAL {
		unsupported.Store(true)
	}
	return errno == 0 && int(n) == len(p)
}
