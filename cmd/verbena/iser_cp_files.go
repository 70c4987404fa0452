package main

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/iser"
)

// fileSource refuses a pipe, whose size cannot be checked before writing starts.
func fileSource(name string) (*diskSource, error) {
	if name == "-" {
		name = "/dev/stdin"
	}
	if info, err := os.Stat(name); err == nil && !info.Mode().IsRegular() && info.Mode().Type() != fs.ModeDevice {
		return nil, fmt.Errorf("%s is neither a file nor a block device, so its size is not known; save it to a file first", name)
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &diskSource{file, file, size}, nil
}

func fileSink(name string, size int64) (*diskSink, error) {
	switch info, err := os.Stat(name); {
	case errors.Is(err, fs.ErrNotExist):
		return imageSink(name, size, nil)
	case err != nil:
		return nil, err
	case info.IsDir():
		return nil, fmt.Errorf("%s is a directory; give the name of the file to make", name)
	case info.Mode().IsRegular():
		return replacingSink(name, size, info)
	case info.Mode().Type() == fs.ModeDevice:
		return deviceSink(name, size)
	}
	file, err := os.OpenFile(name, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	return streamSink(file, func() { _ = file.Close() }), nil
}

type writerAtFunc func(p []byte, offset int64) (int, error)

func (f writerAtFunc) WriteAt(p []byte, offset int64) (int, error) { return f(p, offset) }

func streamSink(out io.Writer, done func()) *diskSink {
	write := func(p []byte, _ int64) (int, error) { return out.Write(p) }
	return &diskSink{WriterAt: writerAtFunc(write), inOrder: true, commit: func() error { return nil }, close: done}
}

func deviceSink(name string, size int64) (*diskSink, error) {
	device, err := iser.OpenFile(name, &iser.FileConfig{})
	if err != nil {
		return nil, err
	}
	disk := device.Disk()
	if err := roomFor(size, disk.Size, name); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return &diskSink{WriterAt: disk.Storage, commit: disk.Storage.Sync, close: func() { _ = device.Close() }}, nil
}

// replacingSink holds the lock that a server takes, since replacing a file that is being served would lose its writes.
func replacingSink(name string, size int64, info fs.FileInfo) (*diskSink, error) {
	name, err := filepath.EvalSymlinks(name)
	if err != nil {
		return nil, err
	}
	old, err := os.OpenFile(name, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	var sink *diskSink
	if errors.Is(unix.Flock(int(old.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		err = fmt.Errorf("%s is locked, as a server has it open for writing; stop that, or copy to another file", name)
	} else {
		sink, err = imageSink(name, size, info)
	}
	if err != nil {
		return nil, errors.Join(err, old.Close())
	}
	closeImage := sink.close
	sink.close = func() {
		closeImage()
		_ = old.Close()
	}
	return sink, nil
}

// imageSink makes a sparse file, which gets its name only when it is whole.
func imageSink(name string, size int64, old fs.FileInfo) (*diskSink, error) {
	dir, _ := filepath.Split(name)
	mode := fs.FileMode(0o666)
	if old != nil {
		mode = old.Mode().Perm()
	}
	file, err := os.OpenFile(dir+".verbena-"+rand.Text()[:8]+".part", os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return nil, fmt.Errorf("cannot make %s: %w", name, errors.Unwrap(err))
	}
	const hole = 64 << 10
	zeros := make([]byte, hole)
	write := func(p []byte, offset int64) (n int, err error) {
		for part := range slices.Chunk(p, hole) {
			if !bytes.Equal(part, zeros[:len(part)]) {
				if _, err := file.WriteAt(part, offset+int64(n)); err != nil {
					return n, fmt.Errorf("cannot write %s: %w", name, errors.Unwrap(err))
				}
			}
			n += len(part)
		}
		return n, nil
	}
	commit := func() error {
		if old != nil {
			_ = file.Chmod(mode) // the umask can only have made it stricter
		}
		if err := cmp.Or(file.Truncate(size), file.Sync()); err != nil {
			return err
		} else if err := os.Rename(file.Name(), name); err != nil {
			return err
		}
		if parent, err := os.Open(dir + "."); err == nil { // not every directory can be read, or synced
			_ = parent.Sync()
			_ = parent.Close()
		}
		return nil
	}
	discard := func() {
		_ = file.Close()
		_ = os.Remove(file.Name()) // it is gone if the copy was committed
	}
	return &diskSink{WriterAt: writerAtFunc(write), commit: commit, close: discard}, nil
}
