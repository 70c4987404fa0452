// Package udp carries RoCE v2 packets over an unprivileged UDP socket, with segmentation and receive offload where
// the kernel has them.
//
// The ICRC covers the IPv4 identification, which a socket can neither set nor see. But Linux gives the i-th segment
// of a send the identification i, provided that the socket is unconnected and never fragments. So that is the socket
// used here. The receiver solves for the identification: see package icrc.
package udp

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/private"
	"github.com/verbena-rdma/verbena/internal/roce/share"
	"github.com/verbena-rdma/verbena/internal/wire/ib"
)

// defaultBuffer is the socket buffer that is asked for. Many hosts grant less.
const defaultBuffer = 4 << 20

// Options is what a link is opened with.
type Options struct {
	Addr      netip.Addr
	Buffer    int
	NoOffload bool
	// Record, if set, is given each packet that is sent or received, as an Ethernet frame.
	Record func(frame []byte)
	// Watch is given each socket that is to be read. A second one can come later, on another goroutine.
	Watch func(fd int) error
}

// Link is a device's sockets. One goroutine at a time may call Receive, and one at a time the methods of link.Link.
type Link struct {
	// Addr has no zone.
	Addr netip.Addr
	// MTU is the largest RDMA MTU that the address's interface carries.
	MTU int
	// Buffer is how many bytes of packets the socket can be trusted to hold.
	Buffer int

	options Options
	scope   uint32 // the interface, for link-local peers
	seat    *share.Seat
	own     socket                 // the slot's, from which everything is sent
	adopted atomic.Pointer[socket] // port 4791, once taken over from an owner that exited
	// recording is held from a send until it is in the capture, so that its answer cannot get there first.
	recording sync.Mutex

	sender
	receiver
	paths
}

// Open opens a link on an address of this host.
func Open(options Options) (*Link, error) {
	addr := options.Addr.Unmap()
	if !addr.IsValid() || addr.IsUnspecified() || addr.IsMulticast() {
		return nil, driver.ErrInvalid.Errorf("a RoCE device needs one specific address of this host, not %v; `ip address` lists them", addr)
	}
	nic, err := FindInterface(addr)
	if err != nil {
		return nil, err
	}
	l := &Link{Addr: addr.WithZone(""), MTU: ib.FitMTU(nic.MTU), options: options, scope: uint32(nic.Index)}
	if l.MTU == 0 {
		return nil, driver.ErrInvalid.Errorf("the MTU of %s is %d, too small for RoCE; raise it to 352 or more", nic.Name, nic.MTU)
	}
	l.sender.init()
	l.receiver.init()
	if l.seat, err = share.Take(l.Addr, l.bind); err != nil {
		return nil, err
	}
	return l, nil
}

func (l *Link) bind(port uint16) error {
	s, err := l.openSocket(port)
	if err != nil {
		return err
	}
	if err := l.options.Watch(s.fd); err != nil {
		_ = unix.Close(s.fd)
		return err
	}
	if l.own.port != 0 {
		l.adopted.Store(&s)
		return nil
	}
	l.own, l.segmenting = s, s.segments
	// The kernel reports twice what it granted, and charges a packet up to about twice its size. It also gives back
	// the memory of packets that have been read only a quarter of the buffer at a time.
	size, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	l.Buffer = max(size*5/8, 4*ib.MaxMTU)
	return nil
}

// Slot returns the device's place among those that share its address.
func (l *Link) Slot() uint8 { return l.seat.Slot }

// Claim reserves a CM service ID among the devices that share the address.
func (l *Link) Claim(service uint64) (io.Closer, error) {
	claim, err := l.seat.Claim(service)
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, driver.ErrAddrInUse
	}
	return claim, err
}

// Close closes the sockets. Nothing else may be using the link.
func (l *Link) Close() {
	l.seat.Close()
	_ = unix.Close(l.own.fd)
	if s := l.adopted.Load(); s != nil {
		_ = unix.Close(s.fd)
	}
}

type socket struct {
	fd       int
	port     uint16
	segments bool // the kernel knows UDP_SEGMENT
}

func (l *Link) openSocket(port uint16) (socket, error) {
	fd, err := l.boundSocket(port)
	if err != nil {
		return socket{}, err
	}
	private.Mark(fd)
	buffer := cmp.Or(l.options.Buffer, defaultBuffer)
	type option struct{ level, name, value int }
	options := []option{{unix.SOL_SOCKET, unix.SO_RCVBUF, buffer}, {unix.SOL_SOCKET, unix.SO_SNDBUF, buffer}}
	if l.Addr.Is4() {
		options = append(options, option{unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO}, option{unix.SOL_IP, unix.IP_RECVERR, 1})
	} else {
		options = append(options, option{unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO},
			option{unix.SOL_IPV6, unix.IPV6_RECVERR, 1},
			option{unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1}) // RoCE v2 peers send a zero checksum over IPv6 too
	}
	for _, o := range options {
		if err := unix.SetsockoptInt(fd, o.level, o.name, o.value); err != nil {
			_ = unix.Close(fd)
			return socket{}, fmt.Errorf("cannot set option %d at level %d of the RoCE socket: %w", o.name, o.level, err)
		}
	}
	s := socket{fd: fd, port: port}
	if !l.options.NoOffload {
		_ = unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1) // without it, datagrams just arrive one by one
		// An old kernel ignores a segment size that comes with a send, but refuses it as an option.
		s.segments = unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT, 0) == nil
	}
	return s, nil
}

func (l *Link) boundSocket(port uint16) (int, error) {
	family := unix.AF_INET6
	if l.Addr.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("cannot open a UDP socket: %w", err)
	}
	if err := unix.Bind(fd, l.sockaddr(l.Addr, port)); err != nil {
		_ = unix.Close(fd)
		return 0, fmt.Errorf("cannot bind UDP port %d of %v: %w", port, l.Addr, err)
	}
	return fd, nil
}

func (l *Link) sockaddr(addr netip.Addr, port uint16) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4(), Port: int(port)}
	}
	return &unix.SockaddrInet6{Addr: addr.As16(), Port: int(port), ZoneId: l.scope}
}
