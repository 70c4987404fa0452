// Package fusefs shows a directory of an NFS server as a file system, through FUSE.
//
// As with Linux's own client, names and attributes are cached for a moment, opening a file asks the server again, and
// closing it commits what was written. Locks are local to this host.
package fusefs

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"log/slog"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/nfs/remote"
	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/internal/wire/nfs3"
)

const (
	cacheFor = time.Second
	maxIO    = 1 << 20
)

// Mount is a mounted file system.
type Mount struct {
	openNodes
	client *remote.Client
	log    *slog.Logger
	server *fuse.Server
	dir    string
	seed   maphash.Seed
	done   chan struct{}
}

// New mounts a directory of the server on a local one. The source is what /proc/mounts shows.
func New(client *remote.Client, root remote.Object, source, dir string, readOnly bool, log *slog.Logger) (*Mount, error) {
	m := &Mount{client: client, dir: dir, log: serving.Logger(log), seed: maphash.MakeSeed(), done: make(chan struct{})}
	m.nodes, m.hidden = map[remote.Handle]*node{}, map[remote.Handle]int{}
	options := &fs.Options{
		EntryTimeout: new(cacheFor), AttrTimeout: new(cacheFor), NullPermissions: true, RootStableAttr: new(m.identity(root)),
		Logger: slog.NewLogLogger(m.log.Handler(), slog.LevelDebug),
	}
	options.MountOptions = fuse.MountOptions{
		FsName: source, Name: "verbena", DirectMount: true, DisableXAttrs: true, Logger: options.Logger,
		MaxWrite: maxIO, MaxReadAhead: maxIO, MaxBackground: 12, // each request holds buffers of the largest size
	}
	if readOnly {
		options.Options = []string{"ro"}
	}
	var err error
	if m.server, err = fs.Mount(dir, &node{m: m, handle: root.Handle}, options); err != nil {
		return nil, fmt.Errorf("cannot mount on %s: %w; it needs /dev/fuse, and without root the package fuse3 and a directory of this user's", dir, err)
	}
	go func() {
		defer close(m.done)
		m.server.Wait()
	}()
	return m, nil
}

// Done is closed when the file system has been unmounted, by anybody.
func (m *Mount) Done() <-chan struct{} { return m.done }

// Unmount takes the file system away even if it is in use, and waits so long for what is unwritten to be committed.
// The caller then closes the client, and exits.
func (m *Mount) Unmount(patience time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(context.Background(), patience, remote.ErrTimeout)
	defer cancel()
	err := unix.Unmount(m.dir, unix.MNT_DETACH)
	if errors.Is(err, unix.EPERM) {
		var out []byte
		if out, err = exec.CommandContext(ctx, "fusermount3", "-u", "-z", "--", m.dir).CombinedOutput(); errors.Is(err, exec.ErrNotFound) {
			err = m.server.Unmount()
		} else if err != nil {
			err = fmt.Errorf("%w: %s", err, out)
		}
	}
	if err != nil {
		err = fmt.Errorf("cannot unmount %s: %w", m.dir, err)
	}
	for _, n := range m.allOpen() {
		if failure := n.data().Sync(ctx); failure != nil {
			return fmt.Errorf("some data that was written to %s is lost: %w", n.Path(nil), failure)
		}
	}
	return err
}

// identity has the handle in it, since a server gives a file's number to another once the first is gone.
func (m *Mount) identity(o remote.Object) fs.StableAttr {
	return fs.StableAttr{Mode: o.Attr.Type.Bits(), Ino: o.Attr.FileID, Gen: maphash.String(m.seed, string(o.Handle))}
}

// do runs an operation. The kernel interrupts one for any signal, which most programs do not expect of a file.
// So that counts only while the server is silent, when it is the way to stop a program that waits.
func (m *Mount) do(interrupted context.Context, operation func(context.Context) error) syscall.Errno {
	const silence = 2 * time.Second
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	began, signalled := time.Now(), interrupted.Done()
	go func() {
		for look := (<-chan time.Time)(nil); ctx.Err() == nil; signalled, look = nil, time.After(silence/10) {
			select {
			case <-ctx.Done():
				return
			case <-signalled:
			case <-look:
			}
			if min(m.client.Quiet(), time.Since(began)) > silence {
				cancel(syscall.EINTR)
			}
		}
	}()
	return m.errno(operation(ctx))
}

func (m *Mount) errno(err error) syscall.Errno {
	if status, ok := errors.AsType[nfs3.Status](err); ok {
		err = status.Unwrap()
	}
	if errno, ok := err.(syscall.Errno); ok || err == nil { //nolint:errorlint // one that is wrapped is the network's, not the file's
		return errno
	}
	m.log.Error("an operation failed", "cause", err)
	return syscall.EIO
}

func describe(a *nfs3.Attr, out *fuse.Attr) {
	*out = fuse.Attr{
		Ino: a.FileID, Size: a.Size, Blocks: (a.Used + 511) / 512, Blksize: maxIO, Mode: a.Type.Bits() | a.Mode&0o7777, Nlink: a.Links,
		Owner: fuse.Owner{Uid: a.UID, Gid: a.GID}, Rdev: uint32(unix.Mkdev(a.Major, a.Minor)),
		Atime: uint64(a.Atime.Seconds), Atimensec: a.Atime.Nanoseconds, Mtime: uint64(a.Mtime.Seconds), Mtimensec: a.Mtime.Nanoseconds,
		Ctime: uint64(a.Ctime.Seconds), Ctimensec: a.Ctime.Nanoseconds,
	}
}

func newAttr(in *fuse.SetAttrIn) (to nfs3.NewAttr) {
	to.Mode, to.SetMode = in.GetMode()
	to.UID, to.SetUID = in.GetUID()
	to.GID, to.SetGID = in.GetGID()
	to.Size, to.SetSize = in.GetSize()
	change := func(set, now uint32, seconds uint64, nanoseconds uint32) nfs3.NewTime {
		if in.Valid&now != 0 {
			return nfs3.NewTime{How: nfs3.ServerTime}
		} else if in.Valid&set != 0 {
			return nfs3.NewTime{How: nfs3.ClientTime, Time: nfs3.TimeOf(int64(seconds), nanoseconds)}
		}
		return nfs3.NewTime{}
	}
	to.Atime = change(fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec)
	to.Mtime = change(fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec)
	return to
}

// CheckDir says what is wrong with a mount point, more plainly than the kernel would.
func CheckDir(dir string) error {
	info, err := os.Stat(dir)
	switch {
	case errors.Is(err, syscall.ENOTCONN):
		return fmt.Errorf("%s is still mounted by a process that has ended; run fusermount3 -u on it", dir)
	case err != nil:
		return fmt.Errorf("cannot mount on %s: %w; make the directory first", dir, errors.Unwrap(err))
	case !info.IsDir():
		return fmt.Errorf("cannot mount on %s: it is not a directory", dir)
	}
	return nil
}
