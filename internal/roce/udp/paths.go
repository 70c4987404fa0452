package udp

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/ib"
)

// mostRemembered bounds each table of paths. A full one is emptied.
const mostRemembered = 1 << 15

// paths is what the kernel and the network have said about peers.
type paths struct {
	mtus map[netip.Addr]measurement

	troubleMu sync.Mutex // both the sender and the receiver come upon errors
	troubles  map[target]trouble
}

type measurement struct {
	mtu   int
	until timer.Time
}

type target struct {
	addr netip.Addr
	qp   uint32
}

type trouble struct {
	errno unix.Errno
	at    timer.Time
}

// FindInterface returns the interface that has an address. All of 127.0.0.0/8 is the loopback interface's.
func FindInterface(addr netip.Addr) (*net.Interface, error) {
	nics, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("cannot list the network interfaces: %w", err)
	}
	for i := range nics {
		nic := &nics[i]
		if zone := addr.Zone(); zone != "" && zone != nic.Name && zone != strconv.Itoa(nic.Index) {
			continue
		}
		assigned, _ := nic.Addrs() // an interface that has just gone has none
		for _, a := range assigned {
			prefix, err := netip.ParsePrefix(a.String())
			if err == nil && (prefix.Addr() == addr.WithZone("") || nic.Flags&net.FlagLoopback != 0 && prefix.Contains(addr)) {
				return nic, nil
			}
		}
	}
	if addr.IsLoopback() {
		return nil, driver.ErrInvalid.Errorf("%v is not an address of this host (%w); bring loopback up with `ip link set lo up`", addr, unix.EADDRNOTAVAIL)
	}
	return nil, driver.ErrInvalid.Errorf("%v is not an address of this host (%w); `ip address` lists them", addr, unix.EADDRNOTAVAIL)
}

// PathMTU implements link.Link.
func (l *Link) PathMTU(to netip.Addr) (int, error) {
	const keep = 100 * time.Millisecond
	now := timer.Now()
	if known := l.mtus[to]; now < known.until {
		return known.mtu, nil
	}
	mtu, err := l.measure(to)
	if err == nil {
		if l.mtus == nil || len(l.mtus) == mostRemembered {
			l.mtus = map[netip.Addr]measurement{}
		}
		l.mtus[to] = measurement{mtu, now + keep}
	}
	return mtu, err
}

// measure asks the kernel for its route to an address, by connecting a spare socket. That sends nothing.
func (l *Link) measure(to netip.Addr) (int, error) {
	switch {
	case !to.IsValid() || to.IsUnspecified() || to.IsMulticast() || to.Is4In6() || to.Zone() != "":
		return 0, driver.ErrInvalid.Errorf("%v is not the plain address of one peer", to)
	case to.Is4() != l.Addr.Is4():
		return 0, driver.ErrInvalid.Errorf("a device on %v cannot reach %v, which has another IP version", l.Addr, to)
	}
	fd, err := l.boundSocket(0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	if err := unix.Connect(fd, l.sockaddr(to, ib.UDPPort)); err != nil {
		return 0, driver.ErrUnreachable.Errorf("there is no route from %v to %v (%w); check both addresses, and `ip route`", l.Addr, to, err)
	}
	level, option := unix.SOL_IP, unix.IP_MTU
	if !to.Is4() {
		level, option = unix.SOL_IPV6, unix.IPV6_MTU
	}
	ipMTU, err := unix.GetsockoptInt(fd, level, option)
	if err != nil {
		return 0, fmt.Errorf("cannot read the MTU of the route to %v: %w", to, err)
	}
	if ib.FitMTU(ipMTU) == 0 {
		return 0, driver.ErrUnreachable.Errorf("the route to %v has an MTU of %d, too small for RoCE", to, ipMTU)
	}
	return min(ib.FitMTU(ipMTU), l.MTU), nil
}

// readErrors empties a socket's queue of ICMP errors. Each quotes the start of the packet that it is about.
func (l *Link) readErrors(fd int) {
	const most = 256
	var quote [ib.BTHSize]byte
	var controls [128]byte
	for range most {
		n, controlled, _, to, err := unix.Recvmsg(fd, quote[:], controls[:], unix.MSG_ERRQUEUE)
		if err != nil {
			return
		}
		if n < 8 || controlled < unix.CmsgLen(4) || be.Uint16(quote[:]) == forwardMark {
			continue
		}
		errno := unix.Errno(binary.NativeEndian.Uint32(controls[unix.CmsgLen(0):]))
		switch to := to.(type) {
		case *unix.SockaddrInet4:
			l.note(timer.Now(), netip.AddrFrom4(to.Addr), ib.DestQP(quote[:]), errno)
		case *unix.SockaddrInet6:
			l.note(timer.Now(), netip.AddrFrom16(to.Addr), ib.DestQP(quote[:]), errno)
		}
	}
}

func (l *Link) note(now timer.Time, to netip.Addr, qp uint32, errno unix.Errno) {
	l.troubleMu.Lock()
	defer l.troubleMu.Unlock()
	if l.troubles == nil || len(l.troubles) == mostRemembered {
		l.troubles = map[target]trouble{}
	}
	l.troubles[target{to, qp}] = trouble{errno, now}
}

// Trouble implements link.Link.
func (l *Link) Trouble(to netip.Addr, qp uint32, since timer.Time) error {
	l.troubleMu.Lock()
	t := l.troubles[target{to, qp}]
	l.troubleMu.Unlock()
	if t.errno == 0 || t.at < since {
		return nil
	}
	switch t.errno {
	case unix.ECONNREFUSED:
		return fmt.Errorf("its UDP port is closed (%w): the peer's process has exited, or was never started; start it, or check the address", t.errno)
	case unix.EMSGSIZE:
		return fmt.Errorf("packets are too large for the path (%w): lower the interface's MTU", t.errno)
	case unix.EPERM, unix.EACCES:
		return fmt.Errorf("a firewall refuses the packets (%w): allow UDP port %d", t.errno, ib.UDPPort)
	}
	return fmt.Errorf("the network cannot reach it (%w): check the address, and that the host is up", t.errno)
}
