package relay

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/internal/wire/rs"
	"github.com/verbena-rdma/verbena/rsocket"
)

// bind binds an rsocket. It takes no TCP port that others would want, so it can have the number of an iWARP listener's.
func (r *Relay) bind(q *request) error {
	if ip := q.addr.Addr(); !ip.IsUnspecified() {
		if _, err := r.device(ip); err != nil {
			r.Log.Warn("rbind fails", "err", err)
			return unix.EADDRNOTAVAIL
		}
	}
	if err := q.socket.bindAside(q.addr.Port()); err != nil {
		return err
	}
	told := netip.AddrPortFrom(q.addr.Addr(), q.socket.local.Port())
	entry := &naming{real: pair{local: q.socket.local}, told: pair{local: told}, v6Only: q.socket.v6Only}
	r.names.add(entry)
	r.names.retire(entry)
	return nil
}

// listen has a socket listen, and opens its CM ports. A TCP socket takes TCP clients too, even if that fails.
func (r *Relay) listen(q *request) error {
	s := &q.socket
	if q.onlyRDMA() && s.local.Port() == 0 {
		if q.addr = s.local; r.bind(q) != nil {
			return unix.EADDRINUSE
		}
	}
	// A client that comes between the two kinds of listening gets TCP, so the slow part comes before both.
	addrs := r.meanings(r.names.asBound(*s))
	for _, addr := range addrs {
		_, _ = r.device(addr)
	}
	if err := unix.Listen(s.fd, unix.SOMAXCONN); err != nil { // the program sets its own backlog next
		return err
	}
	s.local = localName(s.fd)
	for i, addr := range addrs {
		at, target := netip.AddrPortFrom(addr, s.local.Port()), s.local
		if target.Addr().IsUnspecified() {
			target = netip.AddrPortFrom(loopbackLike(addr), target.Port())
		}
		switch err := r.forward(at, target, s.fd); {
		case err == nil || i > 0:
		case q.onlyRDMA():
			r.Log.Warn("rlisten fails", "addr", at, "err", err)
			_ = unix.Shutdown(s.fd, unix.SHUT_RD) // which ends its listening
			return err
		default:
			r.Log.Warn("only TCP reaches the program", "addr", at, "cause", err)
		}
	}
	return nil
}

// meanings returns the addresses on which a socket is to listen, the one that matters first. A wildcard means the run's
// address, and loopback.
func (r *Relay) meanings(s socket) []netip.Addr {
	if !s.local.Addr().IsUnspecified() {
		return []netip.Addr{s.local.Addr()}
	}
	all := []netip.Addr{r.Addr}
	for _, loopback := range []netip.Addr{loopback4, netip.IPv6Loopback()} {
		if loopback != r.Addr {
			all = append(all, loopback)
		}
	}
	return slices.DeleteFunc(all, func(a netip.Addr) bool { return a.Is4() && s.v6Only || a.Is6() && s.local.Addr().Is4() })
}

// port is a CM port whose connections go on to a program's socket.
type port struct {
	listener *cm.Listener
	target   netip.AddrPort
	// sockets is an epoll set of those that listen there. It does not keep them open, and forgets each when it closes.
	sockets int
}

func (p *port) inUse() bool {
	info, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", p.sockets))
	return err != nil || bytes.Contains(info, []byte("tfd:"))
}

func (r *Relay) forward(at, target netip.AddrPort, fd int) error {
	device, err := r.device(at.Addr())
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p := r.ports[at]
	switch {
	case p == nil:
		p = new(port)
		if p.sockets, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
			return err
		}
		if p.listener, err = cm.Listen(device, at.Port()); err != nil {
			_ = unix.Close(p.sockets)
			return err
		}
		r.ports[at] = p
		r.tasks.Go(func() { r.serve(at, p) })
	case p.target != target && p.inUse():
		return fmt.Errorf("another socket of this run listens on %v: %w", at, unix.EADDRINUSE)
	}
	p.target = target
	if err := unix.EpollCtl(p.sockets, unix.EPOLL_CTL_ADD, fd, new(unix.EpollEvent)); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// serve takes a port's requests until no socket listens there. Nothing tells of that, so it looks now and then.
func (r *Relay) serve(at netip.AddrPort, p *port) {
	const lookEvery = 500 * time.Millisecond
	for {
		ctx, cancel := context.WithTimeout(r.serving, lookEvery)
		request, err := p.listener.Next(ctx)
		cancel()
		r.mu.Lock()
		target, over := p.target, !p.inUse() || err != nil && !errors.Is(err, context.DeadlineExceeded)
		if over {
			delete(r.ports, at)
			_, _ = p.listener.Close(), unix.Close(p.sockets)
		}
		r.mu.Unlock()
		switch {
		case over && err == nil:
			_ = request.Reject(nil) // it can only have been withdrawn
		case err == nil:
			r.tasks.Go(func() { r.accept(request, at, target) })
		}
		if over {
			return
		}
	}
}

// accept connects to the program first, so that a peer is refused when TCP would refuse it.
func (r *Relay) accept(request *cm.Request, at, target netip.AddrPort) {
	const patience = time.Minute // for a full backlog; the request expires then too
	if hello := new(rs.Hello); hello.Parse(request.PrivateData) != nil || !hello.Usable() {
		r.Log.Warn("refusing a peer that does not speak rsockets", "addr", at, "peer", request.Peer)
		_ = request.Reject(nil)
		return
	}
	entry := &naming{told: pair{at, request.Peer}}
	defer r.names.retire(entry)
	dialer := net.Dialer{Timeout: patience, Control: onSocket(func(fd int) error {
		from := standInFor(target.Addr())
		err := unix.Bind(fd, sockaddr(netip.AddrPortFrom(from, 0), familyOf(from)))
		entry.real = pair{target, localName(fd)}
		r.names.add(entry)
		return cmp.Or(err, unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
	})}
	near, err := dialer.DialContext(r.serving, "tcp", target.String()) // DialTCP would bind it again
	if err != nil {
		r.Log.Info("the program does not take a connection", "addr", at, "peer", request.Peer, "err", err)
		_ = request.Reject(nil)
		return
	}
	far, err := rsocket.Accept(r.serving, request, &r.streams)
	if err != nil {
		r.Log.Info("a peer left before it was connected", "addr", at, "err", err)
		_ = near.Close()
		return
	}
	r.join(near.(*net.TCPConn), far, entry.told)
}
