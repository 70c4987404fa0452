package iser

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/allow"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/iscsiaddr"
	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/internal/wire/scsi"
	"github.com/verbena-rdma/verbena/iser/internal/disk"
	"github.com/verbena-rdma/verbena/iser/internal/login"
	"github.com/verbena-rdma/verbena/iser/internal/mover"
)

// Disk is a logical unit.
type Disk struct {
	Storage Storage
	// Size is in bytes. What is left after the last whole block is not served.
	Size int64
	// BlockSize is a power of two from 512, the default, to 65,536.
	BlockSize int
	ReadOnly  bool
	// ID and the target's name give the disk its serial number. An initiator takes two disks with one serial number
	// for two paths to the same data. The default is the LUN, in decimal.
	ID string
}

const defaultBlockSize = 512

func checkBlockSize(size int) error {
	if size < 512 || size > 64<<10 || size&(size-1) != 0 {
		return driver.ErrInvalid.Errorf("the block size %d is not a power of two from 512 to 65536", size)
	}
	return nil
}

// Target is some disks under a name.
type Target struct {
	Name  string // such as iqn.2026-01.com.example:disk
	Disks []Disk // numbered from LUN 0

	// Allow and AllowInitiators say who may discover the target and log in: one whose address is in the first, and whose
	// name is in the second. An empty list restricts nothing. A peer on shm counts as loopback.
	Allow           []netip.Prefix
	AllowInitiators []string
}

// ServerConfig is a server's options. The zero value, or nil, asks for no CHAP.
type ServerConfig struct {
	// CHAP, if set, is needed to log in to a target. Discovery does not need it.
	CHAP *CHAP
	// Timeout is how long a login may take, and how long a session is silent before it is pinged. One that is silent
	// for four times as long is dropped. The default is 15 s.
	Timeout time.Duration
	// MaxSessions is 1024 by default.
	MaxSessions int
	// Logger is told of every login, refusal, failure of storage and end of a session. The default is to log nothing.
	Logger *slog.Logger
}

// Server serves targets, on any number of listeners.
type Server struct {
	targets     []*target
	chap        login.CHAP
	timeout     time.Duration
	maxSessions int
	log         *slog.Logger
	listeners   serving.Group

	mu        sync.Mutex // guards the rest
	sessions  map[sessionKey]*targetSession
	strangers []*stranger // the oldest first
	lastTSIH  uint16
}

type target struct {
	disk.Target
	networks   allow.List
	initiators []string
}

// NewServer makes a server of some targets. It serves nobody until it is given a listener. The storage stays the
// caller's, to close after the server.
func NewServer(targets []Target, config *ServerConfig) (*Server, error) {
	config = cmp.Or(config, new(ServerConfig))
	if err := config.CHAP.check(); err != nil {
		return nil, err
	} else if config.Timeout < 0 || config.MaxSessions < 0 || len(targets) == 0 {
		return nil, driver.ErrInvalid.Errorf("a server needs a target, and its Timeout and MaxSessions cannot be negative")
	}
	s := &Server{
		chap: config.CHAP.accounts(), timeout: cmp.Or(config.Timeout, 15*time.Second), maxSessions: cmp.Or(config.MaxSessions, 1024),
		log: serving.Logger(config.Logger), sessions: map[sessionKey]*targetSession{},
	}
	for _, given := range targets {
		t, err := newTarget(&given)
		if err != nil {
			return nil, err
		} else if s.find(t.Name) != nil {
			return nil, driver.ErrInvalid.Errorf("two targets have the name %s", t.Name)
		}
		s.targets = append(s.targets, t)
	}
	return s, nil
}

func newTarget(given *Target) (t *target, err error) {
	t = &target{networks: slices.Clone(given.Allow), initiators: slices.Clone(given.AllowInitiators)}
	if t.Name, err = iscsiaddr.ParseName(given.Name); err != nil {
		return nil, err
	}
	for i, name := range t.initiators {
		if t.initiators[i], err = iscsiaddr.ParseName(name); err != nil {
			return nil, err
		}
	}
	ids := map[string]bool{}
	for number, d := range given.Disks {
		d.BlockSize, d.ID = cmp.Or(d.BlockSize, defaultBlockSize), cmp.Or(d.ID, strconv.Itoa(number))
		switch err = checkBlockSize(d.BlockSize); {
		case number > scsi.MaxLUN:
			err = fmt.Errorf("a target has at most %d disks", scsi.MaxLUN+1)
		case d.Storage == nil || d.Size < int64(d.BlockSize):
			err = errors.New("a disk needs storage, and a size of at least one block")
		case ids[d.ID]:
			err = fmt.Errorf("%q is there twice", d.ID)
		}
		if err != nil {
			return nil, driver.ErrInvalid.Errorf("LUN %d of %s: %w", number, t.Name, err)
		}
		var prompt disk.Prompt
		if file, ok := d.Storage.(*fileStorage); ok {
			prompt = file
		}
		t.Add(d.Storage, prompt, d.Size, d.BlockSize, d.ReadOnly, d.ID)
		ids[d.ID] = true
	}
	return t, nil
}

func (s *Server) find(name string) *target {
	if i := slices.IndexFunc(s.targets, func(t *target) bool { return t.Name == name }); i >= 0 {
		return s.targets[i]
	}
	return nil
}

// Serve serves iSER until the context ends or the server is closed, which is no error, or the listener fails. It closes
// the listener, ends the listener's sessions, and returns when their commands have left the storage.
func (s *Server) Serve(ctx context.Context, listener *cm.Listener) error {
	return serve(ctx, s, listener, address.Typed(listener.Device().Info().Name, listener.Addr()), listener.Next,
		func(ctx context.Context, request *cm.Request) (mover.Conn, error) {
			conn, err := mover.Accept(ctx, request)
			if err != nil {
				return nil, fmt.Errorf("cannot accept %v: %w", request.Peer, err)
			}
			return conn, nil
		})
}

// ServeTCP is Serve for plain iSCSI. The listener's connections must be of type *net.TCPConn.
func (s *Server) ServeTCP(ctx context.Context, listener net.Listener) error {
	return serve(ctx, s, listener, "tcp://"+listener.Addr().String(), serving.TCP(listener, s.log),
		func(_ context.Context, conn net.Conn) (mover.Conn, error) {
			if socket, ok := conn.(*net.TCPConn); ok {
				return mover.NewTCP(socket, mover.Target), nil
			}
			_ = conn.Close()
			return nil, driver.ErrUnsupported.Errorf("iSCSI needs a *net.TCPConn, and the listener gave a %T", conn)
		})
}

// Close stops all serving, and waits for that.
func (s *Server) Close() error {
	s.listeners.Close()
	return nil
}

// opener finishes making a connection that a listener has heard of.
type opener func(context.Context) (mover.Conn, error)

func serve[Peer any](ctx context.Context, s *Server, listener io.Closer, portal string,
	next func(context.Context) (Peer, error), open func(context.Context, Peer) (mover.Conn, error),
) error {
	return s.listeners.Run(ctx, listener, func(ctx context.Context) error {
		defer s.publish(portal)()
		err := serving.Loop(ctx, next, func(ctx context.Context, peer Peer) {
			s.connection(ctx, portal, func(ctx context.Context) (mover.Conn, error) { return open(ctx, peer) })
		})
		if err != nil {
			return fmt.Errorf("cannot listen on %s any longer: %w", portal, err)
		}
		return nil
	})
}

// sleep reports whether the context has lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
