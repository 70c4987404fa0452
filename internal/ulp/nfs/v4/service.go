package v4

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/status"
	"github.com/verbena-rdma/verbena/internal/ulp/common/rpckit"
	"github.com/verbena-rdma/verbena/internal/ulp/common/serving"
	"github.com/verbena-rdma/verbena/internal/ulp/nfs/auth"
	"github.com/verbena-rdma/verbena/internal/ulp/nfs/export"
	"github.com/verbena-rdma/verbena/internal/wire/nfs4"
	"github.com/verbena-rdma/verbena/internal/wire/oncrpc"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// DefaultLease is how long a client keeps its state without a call. Linux may believe for a minute that a name is
// missing (acdirmax in nfs(5)). With a shorter lease, it could get a dead client's lock and not see that client's journal.
const DefaultLease = time.Minute

// errGarbage is a COMPOUND whose head cannot be read, and errDisconnected a connection that has ended.
var (
	errGarbage      = errors.New("malformed arguments")
	errDisconnected = errors.New("the connection has ended")
)

// Config is a service's options.
type Config struct {
	Dir        string // the export's
	IOSize     int    // the largest READ or WRITE
	Slots      int    // the most that a session gets
	SquashRoot bool
	Lease      time.Duration
	// StateDir is where the clients are recorded. The default is the first of stateDirs that will do.
	StateDir string
	Logger   *slog.Logger
}

// CheckLease refuses a lease that the protocol cannot state, or that would make clients wait for hours.
func CheckLease(lease time.Duration) error {
	if lease < time.Second || lease > time.Hour || lease%time.Second != 0 {
		return fmt.Errorf("a lease of %v is not a whole number of seconds, from 1s to 1h", lease)
	}
	return nil
}

// Service is the state that all of a server's connections share.
type Service struct {
	Config
	export    *export.Export
	hasXattrs bool
	// identity tells this server from others, and is the same after a restart.
	identity []byte
	workers  rpckit.Semaphore
	idle     sync.Pool

	start      sync.Once
	stop       chan struct{}
	ticking    sync.WaitGroup
	unregister func()
	records    *recordFile // nil if there is nowhere to keep it
	saving     sync.Mutex  // held while the records are written
	lastAlive  lastAlive

	mu sync.Mutex // guards the rest, and all that it leads to. unlock releases it
	// afterUnlock is the descriptors to close once mu is free, since closing can wait for a disk.
	afterUnlock []interface{ Close() }

	clients                map[nfs4.ClientID]*client
	confirmed, unconfirmed map[clientKey]*client
	sessions               map[nfs4.SessionID]*session
	shares                 map[export.FileID]*shares
	lastStateID            uint64
	ticks                  int
	limits
	grace
}

// New makes a service. It reads the records of the clients that an earlier server had.
func New(e *export.Export, config Config) (*Service, error) {
	s := &Service{
		Config: config, export: e, hasXattrs: e.HasXattrs(), stop: make(chan struct{}), limits: newLimits(),
		clients: map[nfs4.ClientID]*client{}, confirmed: map[clientKey]*client{}, unconfirmed: map[clientKey]*client{},
		sessions: map[nfs4.SessionID]*session{}, shares: map[export.FileID]*shares{}, lastStateID: rand.Uint64() >> 1,
	}
	s.Dir, _ = filepath.Abs(s.Dir) // it has just been opened
	s.Lease = cmp.Or(s.Lease, DefaultLease)
	s.Slots = cmp.Or(s.Slots, rpckit.DefaultCredits)
	s.Logger = serving.Logger(s.Logger)
	s.workers.SetLimit(maxWorkers)
	if err := s.openRecords(); err != nil {
		return nil, err
	}
	e.WatchWrites(s.lastAlive.watch)
	s.unregister, _ = status.Register(func(p *status.Process) { p.NFSServers = append(p.NFSServers, s.Report()) }) // it serves without
	return s, nil
}

// Start starts the clock of the leases and of the grace period, when clients can first reach the service.
func (s *Service) Start() { s.start.Do(func() { s.ticking.Go(s.keepTime) }) }

// Close ends all opens and locks, once no call is running. The records stay, so that clients can reclaim them.
func (s *Service) Close() {
	s.unregister()
	close(s.stop)
	s.ticking.Wait()
	s.lastAlive.renew()
	s.mu.Lock()
	for _, cl := range s.clients {
		s.releaseState(cl)
	}
	s.unlock()
	s.records.close()
}

// unlock releases mu, and then closes the descriptors that were given up under it.
func (s *Service) unlock() {
	closing := s.afterUnlock
	s.afterUnlock = nil
	s.mu.Unlock()
	for _, descriptor := range closing {
		descriptor.Close()
	}
}

// MaxCall returns the longest call that a client has reason to send.
func (s *Service) MaxCall() int { return max(s.IOSize, export.MaxXattr) + overhead }

func (s *Service) maxReply() int { return max(s.IOSize, maxListing) + overhead }

// Takes reports whether a call is for version 4 of NFS.
func Takes(call []byte) bool {
	be := binary.BigEndian
	return len(call) >= 20 && be.Uint32(call[8:]) == oncrpc.Version && be.Uint32(call[12:]) == nfs4.Program && be.Uint32(call[16:]) == nfs4.Version
}

// Handle answers a call that the service Takes. The exchange's Client is an auth.Conn.
func (s *Service) Handle(ctx context.Context, x *rpcrdma.Exchange) { s.handle(ctx, x, false) }

// TryHandle is Handle for a call that need not block. It reports false for any other, having done nothing.
func (s *Service) TryHandle(x *rpcrdma.Exchange) bool { return s.handle(context.Background(), x, true) }

func (s *Service) handle(ctx context.Context, x *rpcrdma.Exchange, nonBlocking bool) (handled bool) {
	c, _ := s.idle.Get().(*compound)
	if c == nil {
		c = &compound{s: s, Request: export.Request{Export: s.export}}
	}
	c.Context = ctx
	c.NonBlocking = nonBlocking
	c.call = call{x: x, conn: x.Client.(*auth.Conn)}
	err := c.dispatch()
	c.Context = nil
	c.call = call{}
	s.idle.Put(c)
	return !errors.Is(err, export.ErrWouldBlock)
}

// dispatch leaves a reply in the exchange, unless it fails.
func (c *compound) dispatch() error {
	h := &c.header
	args, err := h.Parse(c.x.Call)
	reply := oncrpc.Reply{XID: h.XID}
	switch {
	case errors.Is(err, oncrpc.ErrNotCall):
		return err
	case errors.Is(err, xdr.ErrShort):
		reply.Status = oncrpc.GarbageArguments
	case err != nil || !c.conn.Authenticate(&c.Request, h, &c.sys, c.s.SquashRoot):
		reply.Status = oncrpc.AuthError
		reply.Auth = oncrpc.AuthBadCredential
	case h.Procedure > nfs4.ProcCompound:
		reply.Status = oncrpc.ProcedureUnavailable
	case h.Procedure == nfs4.ProcCompound:
		if err := c.answer(args); !errors.Is(err, errGarbage) {
			return err
		}
		reply.Status = oncrpc.GarbageArguments
	}
	c.x.Reply = reply.Append(c.x.Reply)
	return nil
}
