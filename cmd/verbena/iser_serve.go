package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/allow"
	"github.com/verbena-rdma/verbena/internal/iscsiaddr"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/iser"
)

// iserServer is one run of verbena iser serve.
type iserServer struct {
	device          *deviceFlags
	listen, allow   []string
	iqn, chapFile   string
	size, blockSize sizeValue
	timeout         durationValue
	readOnly, json  bool

	target  iser.Target
	chap    *iser.CHAP
	portals []*portal
}

// portal is an address that is listened on.
type portal struct {
	address.Address
	at    netip.AddrPort
	serve func(context.Context, *iser.Server) error
	close func() error
}

func newISERServeCommand() *cobra.Command {
	s := &iserServer{blockSize: 512, timeout: durationValue(15 * time.Second)}
	command := &cobra.Command{
		Use:   "serve FILE...",
		Short: "Serve files or block devices as the LUNs of one target",
		Long: "Each FILE is a LUN, from 0. The target listens on roce://127.0.0.1:3260 unless told otherwise, and prints the\n" +
			"iscsiadm commands that attach it to Linux.",
		Example: "  verbena iser serve disk.img --size 10G\n" +
			"  verbena iser serve disk.img --listen roce://192.0.2.1 --listen tcp://192.0.2.1 --allow 192.0.2.0/24",
		Args: cobra.MinimumNArgs(1),
		RunE: s.run,
	}
	flags := command.Flags()
	flags.StringArrayVarP(&s.listen, "listen", "l", nil, "an `address` to listen on, on roce, iwarp, shm, nic or tcp; repeatable")
	flags.StringVar(&s.iqn, "iqn", iscsiaddr.HostBased(""), "the target's `name`, which is part of each LUN's identity")
	flags.Var(&s.size, "size", "create a missing FILE with this size, or extend a smaller one; none is ever shrunk")
	flags.Var(&s.blockSize, "block-size", "the bytes in a block: a power of two from 512 to 64k")
	flags.StringArrayVar(&s.allow, "allow", nil, "admit only this `CIDR or IQN`; repeatable; with both kinds, a peer must match one of each")
	flags.StringVar(&s.chapFile, "chap-file", "", chapUsage)
	flags.BoolVar(&s.readOnly, "read-only", false, "refuse every write")
	flags.Var(&s.timeout, "timeout", "how long a login may take; a session that is silent for four times as long is dropped")
	flags.BoolVar(&s.json, "json", false, "print one JSON object in place of the text")
	s.device = addDeviceFlags(command)
	return command
}

func (s *iserServer) run(command *cobra.Command, files []string) (err error) {
	if err := s.check(command); err != nil {
		return err
	} else if s.chap, err = readCHAP(command, s.chapFile); err != nil {
		return err
	}
	var schemes []string
	for _, p := range s.portals {
		schemes = append(schemes, p.Scheme)
	}
	return s.device.withHost(command, true, schemes, func(host *verbena.Host) (err error) {
		for _, path := range files {
			file, openErr := s.open(host.Logger, path)
			if openErr != nil {
				return openErr
			}
			defer func() { err = errors.Join(err, file.Close()) }()
		}
		server, err := iser.NewServer([]iser.Target{s.target}, &iser.ServerConfig{CHAP: s.chap, Timeout: time.Duration(s.timeout), Logger: host.Logger})
		if err != nil {
			return err
		}
		var listeners []func(context.Context) error
		for _, p := range s.portals {
			listeners = append(listeners, func(ctx context.Context) error { return p.serve(ctx, server) })
			if err := p.listen(command.Context(), host); err != nil {
				return err
			}
			defer func() { _ = p.close() }()
		}
		s.warn(host.Logger)
		if err := s.announce(command.OutOrStdout()); err != nil {
			return err
		}
		return serveAll(command.Context(), listeners)
	})
}

func (s *iserServer) check(command *cobra.Command) (err error) {
	switch block := s.blockSize; {
	case block < 512 || block > 64<<10 || block&(block-1) != 0:
		return usagef("--block-size must be a power of two from 512 to 64k")
	case s.size%block != 0 || s.size == 0 && command.Flags().Changed("size"):
		return usagef("--size must be a whole number of blocks of %d bytes, such as %d", block, (s.size/block+1)*block)
	case s.timeout < durationValue(time.Millisecond):
		return usagef("--timeout must be at least 1ms")
	}
	if s.target.Name, err = iscsiaddr.ParseName(s.iqn); err != nil {
		return usagef("--iqn: %w", err)
	}
	for word := range strings.SplitSeq(strings.Join(s.allow, ","), ",") {
		if err := s.admit(word); err != nil && len(s.allow) > 0 {
			return usagef("--allow: %w", err)
		}
	}
	if len(s.listen) == 0 {
		s.listen = []string{""}
	}
	for _, text := range s.listen {
		a, err := addressArg([]string{text}, iscsi.Port)
		if err != nil {
			return err
		}
		onTCP := func(a address.Address) bool { return a.Scheme == "tcp" || a.Scheme == "iwarp" }
		for _, p := range s.portals {
			if onTCP(a) && onTCP(p.Address) && a.Scheme != p.Scheme && a.Host == p.Host && a.Port == p.Port && a.Port != 0 {
				return usagef("%v and %v cannot share a port, since iWARP runs on TCP; give one of them another", p.Address, a)
			}
		}
		s.portals = append(s.portals, &portal{Address: a})
	}
	return nil
}

func (s *iserServer) admit(word string) error {
	if kind, _, _ := strings.Cut(strings.ToLower(strings.TrimSpace(word)), "."); kind == "iqn" || kind == "eui" || kind == "naa" {
		name, err := iscsiaddr.ParseName(word)
		s.target.AllowInitiators = append(s.target.AllowInitiators, name)
		return err
	}
	networks, err := allow.Parse(word)
	s.target.Allow = append(s.target.Allow, networks...)
	return err
}

func (s *iserServer) open(log *slog.Logger, path string) (*iser.File, error) {
	file, err := iser.OpenFile(path, &iser.FileConfig{Size: int64(s.size), BlockSize: int(s.blockSize), ReadOnly: s.readOnly})
	switch {
	case errors.Is(err, fs.ErrNotExist) && s.size == 0 && !s.readOnly:
		return nil, fmt.Errorf("%w; to create it, give --size", err)
	case (errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS)) && !s.readOnly:
		return nil, fmt.Errorf("%w; check its permissions, or give --read-only", err)
	case err != nil:
		return nil, err
	}
	disk := file.Disk()
	if rest := disk.Size % int64(disk.BlockSize); rest != 0 {
		log.Warn("the file ends in part of a block, which is not served", "file", path, "bytes", rest)
	}
	s.target.Disks = append(s.target.Disks, disk)
	return file, nil
}

func (p *portal) listen(ctx context.Context, host *verbena.Host) error {
	if p.Scheme != "tcp" {
		listener, err := host.Listen(ctx, p.String())
		if err == nil {
			p.at, p.close = listener.Addr(), listener.Close
			p.serve = func(ctx context.Context, server *iser.Server) error { return server.Serve(ctx, listener) }
		}
		return err
	}
	ip, err := p.Resolve(ctx)
	if err != nil {
		return err
	}
	listener, at, err := listenTCP(netip.AddrPortFrom(ip, p.Port))
	if err != nil {
		return err
	}
	p.at, p.close = at, listener.Close
	p.serve = func(ctx context.Context, server *iser.Server) error { return server.ServeTCP(ctx, listener) }
	return nil
}

func (s *iserServer) warn(log *slog.Logger) {
	if s.chap != nil && othersCanRead(s.chapFile) {
		log.Warn("every user can read the CHAP file; chmod 600 it", "file", s.chapFile)
	}
	for _, p := range s.portals {
		if p.Scheme != "shm" && !p.at.Addr().IsLoopback() && len(s.allow) == 0 && s.chap == nil {
			log.Warn("listening beyond loopback: whoever can reach this address may use the disks; see --allow and --chap-file", "address", p.Address)
		}
	}
}
