package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/allow"
	"github.com/verbena-rdma/verbena/internal/nfs/remote"
	"github.com/verbena-rdma/verbena/internal/wire/nfs3"
	"github.com/verbena-rdma/verbena/nfs"
)

// nfsServer is one run of verbena nfs serve.
type nfsServer struct {
	nfsSizes
	device        *deviceFlags
	listen, allow []string
	mountPort     uint16
	json          bool
	config        nfs.ServerConfig

	server    *nfs.Server
	listeners []nfsListener
}

type nfsListener struct {
	io.Closer
	scheme string // or "mount"
	at     netip.AddrPort
	serve  func(context.Context) error
}

func newNFSServeCommand() *cobra.Command {
	s := new(nfsServer)
	command := &cobra.Command{
		Use:   "serve DIR",
		Short: "Export a directory",
		Long: "Exports DIR as /, and prints the command with which Linux mounts it. It needs no root. Without --listen it\n" +
			"listens on loopback, for roce and for tcp. There is no locking, no ACL, no Kerberos and no NFSv4.",
		Example: "  verbena nfs serve /srv/data\n  verbena nfs serve /srv/data --listen roce://192.0.2.1 --listen tcp://192.0.2.1 --allow 192.0.2.0/24",
		Args:    cobra.ExactArgs(1),
		RunE:    s.run,
	}
	flags := command.Flags()
	flags.StringArrayVarP(&s.listen, "listen", "l", nil, "an `address` to listen on, on roce, iwarp, shm, nic or tcp; repeatable")
	flags.Uint16Var(&s.mountPort, "mount-port", nfs3.MountPort, "the TCP `port` where Linux asks MOUNT, or 0 for a free one")
	flags.StringArrayVar(&s.allow, "allow", nil, "admit only this `network` or address; repeatable")
	flags.BoolVar(&s.config.ReadOnly, "read-only", false, "refuse every change")
	flags.BoolVar(&s.config.NoRootSquash, "no-root-squash", false, "let a client's root be root, and not nobody")
	flags.BoolVar(&s.json, "json", false, "print one JSON object in place of the text")
	s.add(command)
	s.device = addDeviceFlags(command)
	return command
}

func (s *nfsServer) run(command *cobra.Command, args []string) (err error) {
	if len(s.listen) == 0 {
		s.listen = []string{"roce://127.0.0.1", "tcp://127.0.0.1"}
	}
	places, schemes := make([]address.Address, len(s.listen)), make([]string, len(s.listen))
	for i := range places {
		if places[i], err = addressArg(s.listen[i:i+1], 0); err != nil {
			return err
		} else if !address.HasPort(s.listen[i]) {
			places[i].Port = remote.DefaultPort(places[i].Scheme)
		}
		schemes[i] = places[i].Scheme
	}
	if s.config.Allow, err = allow.Parse(s.allow...); err != nil {
		return usagef("--allow: %w", err)
	} else if err := s.check(); err != nil {
		return err
	}
	return s.device.withHost(command, true, schemes, func(host *verbena.Host) error {
		c := &s.config
		c.Credits, c.Inline, c.IOSize, c.GiveUp, c.Logger = s.credits, int(s.inline), int(s.ioSize), host.GiveUp, host.Logger
		if s.server, err = nfs.NewServer(args[0], c); err != nil {
			return err
		}
		defer func() {
			for _, l := range s.listeners {
				_ = l.Close()
			}
			_ = s.server.Close() // it only read the directory that it closes
		}()
		for _, at := range places {
			if err := s.open(command.Context(), host, at); err != nil {
				return err
			}
		}
		if err := s.openMount(command, host); err != nil {
			return err
		} else if err := s.announce(command.OutOrStdout(), host); err != nil {
			return err
		}
		var listeners []func(context.Context) error
		for _, l := range s.listeners {
			listeners = append(listeners, l.serve)
		}
		return serveAll(command.Context(), listeners)
	})
}

func (s *nfsServer) open(ctx context.Context, host *verbena.Host, at address.Address) error {
	if at.Scheme == "tcp" || at.Scheme == "iwarp" {
		ip, err := at.Resolve(ctx)
		if err != nil {
			return err
		}
		where := netip.AddrPortFrom(ip, at.Port)
		if other := s.onTCP(where); other != nil && other.scheme != at.Scheme {
			return usagef("iwarp and tcp cannot share the port %d, since iWARP runs on TCP; give one of them another", at.Port)
		} else if at.Scheme == "tcp" {
			return s.openTCP("tcp", where, s.server.ServeTCP)
		}
	}
	l, err := host.Listen(ctx, at.String())
	if err == nil {
		s.listeners = append(s.listeners, nfsListener{l, at.Scheme, l.Addr(), func(ctx context.Context) error { return s.server.Serve(ctx, l) }})
	}
	return err
}

// onTCP returns the listener that has a TCP port, if any has.
func (s *nfsServer) onTCP(at netip.AddrPort) *nfsListener {
	for i, l := range s.listeners {
		ip := l.at.Addr()
		if (l.scheme == "tcp" || l.scheme == "iwarp" || l.scheme == "mount") && l.at.Port() == at.Port() && ip.Is4() == at.Addr().Is4() &&
			(ip == at.Addr() || ip.IsUnspecified() || at.Addr().IsUnspecified()) {
			return &s.listeners[i]
		}
	}
	return nil
}

func (s *nfsServer) openTCP(scheme string, at netip.AddrPort, serve func(context.Context, net.Listener) error) error {
	l, at, err := listenTCP(at)
	if err != nil {
		return err
	}
	s.listeners = append(s.listeners, nfsListener{l, scheme, at, func(ctx context.Context) error { return serve(ctx, l) }})
	return nil
}

// openMount listens for MOUNT on each address. Unless its port was chosen, a second server on a host takes a free one.
func (s *nfsServer) openMount(command *cobra.Command, host *verbena.Host) error {
	widestFirst := slices.SortedStableFunc(slices.Values(s.listeners), func(a, b nfsListener) int { return a.at.Addr().Compare(b.at.Addr()) })
	for _, l := range widestFirst {
		if l.scheme == "shm" || s.mountOf(l.at.Addr()) != 0 {
			continue
		}
		at := netip.AddrPortFrom(l.at.Addr(), s.mountPort)
		err := s.openTCP("mount", at, s.server.ServeMount)
		if errors.Is(err, syscall.EADDRINUSE) && !command.Flags().Changed("mount-port") {
			host.Logger.Warn("the usual port of MOUNT is in use, so it has another", "addr", at)
			err = s.openTCP("mount", netip.AddrPortFrom(at.Addr(), 0), s.server.ServeMount)
		}
		if err != nil {
			return fmt.Errorf("--mount-port: %w", err)
		}
	}
	return nil
}

// mountOf returns the port that answers MOUNT for Linux on an address, or 0.
func (s *nfsServer) mountOf(ip netip.Addr) uint16 {
	for _, l := range s.listeners {
		covers := l.at.Addr() == ip || l.at.Addr().IsUnspecified() && l.at.Addr().Is4() == ip.Is4()
		if covers && (l.scheme == "mount" || l.scheme == "tcp" && l.at.Port() == s.mountPort) {
			return l.at.Port()
		}
	}
	return 0
}

func (s *nfsServer) linuxCommand(l *nfsListener) string {
	proto, family, host := "rdma", "", l.at.Addr().String()
	if l.scheme == "tcp" {
		proto = "tcp"
	}
	if l.at.Addr().Is6() {
		family, host = "6", "["+host+"]"
	}
	if l.at.Addr().IsUnspecified() {
		host = "THIS-HOST"
	}
	return fmt.Sprintf("mount -t nfs -o vers=3,proto=%s%s,port=%d,mountport=%d,mountproto=tcp%[2]s,nolock %[5]s:/ /mnt",
		proto, family, l.at.Port(), s.mountOf(l.at.Addr()), host)
}

func (s *nfsServer) announce(out io.Writer, host *verbena.Host) error {
	addresses, commands, text, exposed := []string{}, []string{}, "", false
	for _, l := range s.listeners {
		if l.scheme == "mount" {
			continue
		}
		addresses = append(addresses, address.Typed(l.scheme, l.at))
		if text += fmt.Sprintln("listening on", addresses[len(addresses)-1]); l.scheme != "shm" {
			if exposed = exposed || !l.at.Addr().IsLoopback(); !slices.Contains(commands, s.linuxCommand(&l)) {
				commands = append(commands, s.linuxCommand(&l))
			}
		}
	}
	if exposed && len(s.config.Allow) == 0 {
		host.Logger.Warn("listening beyond loopback without --allow: whoever can reach this address may use the files, and nothing is encrypted")
	}
	if s.json {
		return printSafeJSON(out, servingJSON{listeningJSON{addresses}, commands})
	} else if len(commands) > 0 {
		text += "Linux mounts it, as root, with:\n"
	}
	for _, command := range commands {
		text += fmt.Sprintln(" ", command)
	}
	_, err := io.WriteString(out, text)
	return err
}
