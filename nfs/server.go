package nfs

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/internal/allow"
	"github.com/verbena-rdma/verbena/internal/nfs/export"
	"github.com/verbena-rdma/verbena/internal/nfs/remote"
	"github.com/verbena-rdma/verbena/internal/nfs/rpctcp"
	"github.com/verbena-rdma/verbena/internal/nfs/service"
	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// ServerConfig is a server's options. The zero value, or nil, lets everybody who can reach it read and write.
type ServerConfig struct {
	ReadOnly bool
	// NoRootSquash lets a client's root be root. By default it is the user 65534, nobody.
	NoRootSquash bool
	// Allow is the networks that may connect, if it is not empty. A client on shm counts as 127.0.0.1 and as ::1.
	Allow []netip.Prefix
	// Credits and Inline are as in rpcrdma.ClientConfig. Credits also limit a TCP connection's calls.
	Credits, Inline int
	// IOSize is the largest READ or WRITE, from 4 KiB to 8 MiB. The default is 1 MiB.
	IOSize int
	// GiveUp is how long an idle TCP connection waits before it checks that the client's host is alive.
	// The default is 5 s. A device has its own.
	GiveUp time.Duration
	// Logger is told of mounts, of refusals, and of each connection's end. The default is to log nothing.
	Logger *slog.Logger
}

// Server exports a directory.
type Server struct {
	config  ServerConfig
	export  *export.Export
	service *service.Service

	listeners serving.Group
}

// NewServer exports a directory. It serves nobody until it is given a listener.
func NewServer(dir string, config *ServerConfig) (*Server, error) {
	s := &Server{config: *cmp.Or(config, new(ServerConfig))}
	c := &s.config
	err := remote.CheckSizes(c.Credits, c.Inline, c.IOSize)
	if err == nil {
		s.export, err = export.Open(dir, c.ReadOnly)
	}
	if err != nil {
		return nil, err
	}
	c.Allow = slices.Clone(c.Allow)
	s.service = service.New(s.export, cmp.Or(c.IOSize, remote.DefaultIOSize), !c.NoRootSquash, c.Logger)
	return s, nil
}

// Serve answers NFS and MOUNT over RDMA until the context ends or the server is closed, which is no error, or the
// listener fails. It closes the listener, and returns once the clients are disconnected.
func (s *Server) Serve(ctx context.Context, listener *cm.Listener) error {
	return s.listeners.Run(ctx, listener, func(ctx context.Context) error {
		server, err := rpcrdma.NewServer(s.rpc(listener.Device().Info().Name, false))
		if err != nil {
			return err
		}
		return server.Serve(ctx, listener)
	})
}

// ServeTCP is Serve for TCP.
func (s *Server) ServeTCP(ctx context.Context, listener net.Listener) error {
	return s.serveTCP(ctx, listener, false)
}

// ServeMount is ServeTCP for MOUNT alone. Linux asks that over TCP even when it mounts over RDMA.
func (s *Server) ServeMount(ctx context.Context, listener net.Listener) error {
	return s.serveTCP(ctx, listener, true)
}

func (s *Server) serveTCP(ctx context.Context, listener net.Listener, mountOnly bool) error {
	return s.listeners.Run(ctx, listener, func(ctx context.Context) error {
		handle, config := s.rpc("tcp", mountOnly)
		return rpctcp.Serve(ctx, listener, handle, config, cmp.Or(s.config.GiveUp, 5*time.Second))
	})
}

func (s *Server) rpc(device string, mountOnly bool) (func(context.Context, *rpcrdma.Exchange), *rpcrdma.ServerConfig) {
	handle, try := s.service.Handlers(mountOnly)
	return handle, &rpcrdma.ServerConfig{
		Credits: s.config.Credits, Inline: s.config.Inline, MaxCall: s.service.MaxCall(), TryHandle: try, Logger: s.config.Logger,
		Admit: func(peer netip.AddrPort) error {
			if !allow.List(s.config.Allow).AdmitsOn(device, peer.Addr()) {
				return fmt.Errorf("%v is not among the addresses that the server allows (--allow)", peer.Addr())
			}
			return nil
		},
	}
}

// Close stops all serving, and waits for that.
func (s *Server) Close() error {
	if !s.listeners.Close() {
		return nil
	}
	return s.export.Close()
}
