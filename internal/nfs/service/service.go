// Package service answers the calls of NFS version 3 and of MOUNT (RFC 1813) from an export, on any transport.
package service

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"sync"

	"github.com/verbena-rdma/verbena/internal/nfs/export"
	"github.com/verbena-rdma/verbena/internal/rpckit"
	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/internal/wire/nfs3"
	"github.com/verbena-rdma/verbena/internal/wire/oncrpc"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// maxWorkers bounds the calls that are in the file system at once, since each may hold a thread.
const maxWorkers = 512

// errGarbage is arguments that cannot be read, and errGone a connection that has ended.
var errGarbage, errGone = errors.New("malformed arguments"), errors.New("the connection has ended")

// Service is the state that all of a server's connections share.
type Service struct {
	export  *export.Export
	ioSize  int
	squash  bool
	log     *slog.Logger
	workers rpckit.Gate
	// WRITEs are so many that they have a cache of their own, where they push out nothing else.
	changes, writes replyCache
	mounts          mounts
	idle            sync.Pool
}

// New makes a service whose READs and WRITEs carry up to ioSize bytes.
func New(e *export.Export, ioSize int, squashRoot bool, log *slog.Logger) *Service {
	s := &Service{export: e, ioSize: ioSize, squash: squashRoot, log: serving.Logger(log)}
	s.workers.SetLimit(maxWorkers)
	s.changes.limit, s.writes.limit = 1<<16, 1<<13
	return s
}

// MaxCall returns the longest call that a client has reason to send.
func (s *Service) MaxCall() int { return max(s.ioSize, maxPath) + 4096 }

// Handlers returns the two functions of an rpcrdma.Server, for both programs or for MOUNT alone.
func (s *Service) Handlers(mountOnly bool) (func(context.Context, *rpcrdma.Exchange), func(*rpcrdma.Exchange) bool) {
	return func(ctx context.Context, x *rpcrdma.Exchange) { s.handle(ctx, x, mountOnly, false) },
		func(x *rpcrdma.Exchange) bool { return s.handle(context.Background(), x, mountOnly, true) }
}

// call is one call while it is handled.
type call struct {
	export.Request
	s       *Service
	x       *rpcrdma.Exchange
	header  oncrpc.Call
	sys     oncrpc.Sys
	args    xdr.Reader
	out     []byte // the reply so far
	working bool
}

func (s *Service) handle(ctx context.Context, x *rpcrdma.Exchange, mountOnly, hurried bool) (handled bool) {
	c, _ := s.idle.Get().(*call)
	if c == nil {
		c = &call{s: s, Request: export.Request{Export: s.export}}
	}
	c.x, c.Context, c.Hurried, c.out = x, ctx, hurried, x.Reply
	err := c.dispatch(mountOnly)
	if c.End(); c.working {
		s.workers.Release(1)
	}
	if err == nil {
		x.Reply = c.out
	}
	c.x, c.Context, c.out, c.working, c.args = nil, nil, nil, false, xdr.Reader{}
	s.idle.Put(c)
	return !errors.Is(err, export.ErrSlow)
}

// dispatch leaves a reply in out, unless it fails.
func (c *call) dispatch(mountOnly bool) error {
	h := &c.header
	args, err := h.Parse(c.x.Call)
	reply := oncrpc.Reply{XID: h.XID}
	switch isNFS := h.Program == nfs3.Program && !mountOnly; {
	case errors.Is(err, oncrpc.ErrNotCall):
		return err
	case errors.Is(err, oncrpc.ErrVersion):
		reply.Status, reply.Low, reply.High = oncrpc.RPCMismatch, oncrpc.Version, oncrpc.Version
	case errors.Is(err, xdr.ErrShort):
		reply.Status = oncrpc.GarbageArguments
	case err != nil || !c.authenticate():
		reply.Status, reply.Auth = oncrpc.AuthError, oncrpc.AuthBadCredential
	case !isNFS && h.Program != nfs3.MountProgram: // which is how Linux learns that there are no ACLs
		reply.Status = oncrpc.ProgramUnavailable
	case h.Version != nfs3.Version: // and to try an older version
		reply.Status, reply.Low, reply.High = oncrpc.ProgramMismatch, nfs3.Version, nfs3.Version
	case isNFS && h.Procedure > uint32(nfs3.Commit), !isNFS && h.Procedure > nfs3.MountExport:
		reply.Status = oncrpc.ProcedureUnavailable
	default:
		c.args, c.out = xdr.NewReader(args), reply.Append(c.out)
		if isNFS {
			err = c.nfs(nfs3.Proc(h.Procedure))
		} else {
			err = c.mount()
		}
		if !errors.Is(err, errGarbage) {
			return err
		}
		reply.Status = oncrpc.GarbageArguments
	}
	c.out = reply.Append(c.x.Reply)
	return nil
}

func (c *call) authenticate() bool {
	if c.header.Flavor == oncrpc.AuthNone {
		c.User = export.User{UID: export.Nobody, GID: export.Nobody}
		return true
	} else if c.header.Flavor != oncrpc.AuthSys || c.sys.Parse(c.header.Credential) != nil {
		return false
	}
	squashed := func(id uint32) uint32 {
		if id == 0 && c.s.squash || id == math.MaxUint32 { // to the kernel the last means "as it was"
			return export.Nobody
		}
		return id
	}
	for i, group := range c.sys.Groups {
		c.sys.Groups[i] = squashed(group)
	}
	c.User = export.User{UID: squashed(c.sys.UID), GID: squashed(c.sys.GID), Groups: c.sys.Groups}
	return true
}

// start is called when the arguments have been read, and any buffer is at hand. So a slow client holds no worker.
func (c *call) start() error {
	if c.args.Err() != nil {
		return errGarbage
	} else if c.Hurried || c.working {
		return nil
	} else if c.s.workers.Acquire(c.Context, 1, nil, "") != nil {
		return errGone
	}
	c.working = true
	return nil
}

func (c *call) buffer(size int) ([]byte, error) {
	if c.args.Err() != nil {
		return nil, errGarbage
	} else if b := c.x.Buffer(size); b != nil {
		return b, nil
	} else if c.Hurried {
		return nil, export.ErrSlow
	}
	return nil, errGone
}

func (c *call) handle() []byte { return c.args.Opaque(nfs3.MaxHandle) }

// name takes any length, since one that is too long has an error of its own.
func (c *call) name() string {
	name := c.args.Opaque(math.MaxInt32)
	return string(name[:min(len(name), maxPath+1)])
}

func (c *call) node(handle []byte) (*export.Node, error) {
	if err := c.start(); err != nil {
		return nil, err
	}
	return c.Get(handle)
}

func (c *call) file(handle []byte, write bool) (*export.Node, error) {
	if err := c.start(); err != nil {
		return nil, err
	}
	return c.File(handle, write)
}
