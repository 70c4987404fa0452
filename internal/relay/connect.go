package relay

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/rsocket"
)

// haste is the longest that a connect which must not block waits for the peer's answer.
const haste = 10 * time.Millisecond

// outcome is a connection to a peer, or why there is none.
type outcome struct {
	far  farEnd
	from netip.AddrPort
	err  error
}

// connect returns where the program is to connect in place of the peer, or nothing if it is to use TCP itself.
func (r *Relay) connect(q *request, line io.Reader) (netip.AddrPort, error) {
	to, from := q.addr, r.names.asBound(q.socket).local.Addr()
	if to.Addr().IsUnspecified() {
		to = netip.AddrPortFrom(loopbackLike(to.Addr()), to.Port())
	}
	if from.IsUnspecified() || standIns.Contains(from) {
		from = netip.Addr{}
	}
	var first outcome
	done := make(chan struct{})
	r.tasks.Go(func() {
		defer close(done)
		first = r.overRDMA(from, to, q.onlyRDMA())
	})
	hurry := make(chan struct{})
	if q.flags&flagHasty != 0 {
		defer time.AfterFunc(haste, func() { close(hurry) }).Stop()
	} else {
		r.tasks.Go(func() {
			_, _ = line.Read(make([]byte, 1)) // it ends if a signal interrupts the program
			close(hurry)
		})
	}
	shut := true
	select {
	case <-hurry:
	case <-done:
		if shut = first.err != nil; shut && q.onlyRDMA() {
			return netip.AddrPort{}, first.err
		} else if shut && !standIns.Contains(q.socket.local.Addr()) { // from where it could reach no other host
			return netip.AddrPort{}, nil
		}
	}
	g, err := newGate(&q.socket, shut)
	entry := &naming{real: pair{g.program, g.addr}, told: pair{g.program, to}}
	if !shut {
		entry.told.local = first.from
	}
	r.names.add(entry)
	r.tasks.Go(func() {
		defer r.names.retire(entry)
		<-done
		result := first
		if result.err != nil && !q.onlyRDMA() && err == nil {
			result = r.overTCP(from, to)
		}
		r.complete(g, entry, result)
	})
	return g.addr, err
}

// complete lets the program's connect end as the relay's did.
func (r *Relay) complete(g *gate, entry *naming, result outcome) {
	if result.err != nil {
		g.close()
		return
	}
	told := pair{result.from, entry.told.peer}
	r.names.rename(entry, told)
	near, err := g.admit(r.serving)
	if g.close(); err != nil {
		r.Log.Info("the program gave up on a connection", "peer", told.peer, "err", err)
		_ = result.far.Reset()
		return
	}
	r.join(near, result.far, told)
}

func (r *Relay) overRDMA(from netip.Addr, to netip.AddrPort, only bool) outcome {
	if !only && r.tcpOnly.has(to.Addr()) {
		r.sayTCP(to, errSilentLately)
		return outcome{err: errSilentLately}
	}
	began := time.Now()
	result := r.dial(from, to)
	switch {
	case result.err == nil || r.serving.Err() != nil:
	case only && errors.Is(result.err, unix.ECONNREFUSED):
		r.Log.Info("rconnect fails", "err", result.err)
	case only:
		r.Log.Warn("rconnect fails", "err", result.err)
	default:
		if r.sayTCP(to, result.err); errors.Is(result.err, cm.ErrUnreachable) {
			r.tcpOnly.add(to.Addr(), time.Since(began))
		}
	}
	return result
}

func (r *Relay) dial(from netip.Addr, to netip.AddrPort) outcome {
	if !from.IsValid() {
		probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to)) // it sends nothing, and finds the route
		if err != nil {
			return outcome{err: err}
		}
		from = addrPort(probe.LocalAddr()).Addr()
		_ = probe.Close()
	}
	device, err := r.device(from)
	if err != nil {
		return outcome{err: err}
	}
	conn, err := rsocket.Connect(r.serving, device, netip.AddrPortFrom(r.place(to.Addr()), to.Port()), &r.streams)
	if err != nil {
		return outcome{err: err}
	}
	return outcome{far: conn, from: addrPort(conn.LocalAddr())}
}

// overTCP is for a program that could not wait to hear that it should connect by itself.
func (r *Relay) overTCP(from netip.Addr, to netip.AddrPort) outcome {
	var dialer net.Dialer
	if from.IsValid() {
		dialer.LocalAddr = &net.TCPAddr{IP: from.AsSlice()}
	}
	conn, err := dialer.DialContext(r.serving, "tcp", to.String())
	if err != nil {
		r.Log.Info("TCP does not reach the peer either", "err", err)
		return outcome{err: err}
	}
	return outcome{far: newTCPEnd(conn.(*net.TCPConn)), from: addrPort(conn.LocalAddr())}
}

func addrPort(a net.Addr) netip.AddrPort {
	at := a.(interface{ AddrPort() netip.AddrPort }).AddrPort()
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}

var errSilentLately = errors.New("its host did not answer a moment ago")

func (r *Relay) sayTCP(to netip.AddrPort, cause error) {
	if r.tcpOnly.firstMention(to) {
		r.Log.Warn("the peer does not answer rsockets, so TCP is used", "peer", to, "cause", cause)
	}
}

// tcpOnly remembers the peers that RDMA did not reach. The zero value is empty.
type tcpOnly struct {
	mu        sync.Mutex
	silent    map[netip.Addr]time.Time // hosts, and until when they are not tried
	mentioned map[netip.AddrPort]bool
}

const mostPeers = 4096

// add notes a host that took some time to give no answer, so that at most a twentieth of the time goes on asking it.
func (t *tcpOnly) add(host netip.Addr, took time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.silent == nil || len(t.silent) == mostPeers {
		t.silent = map[netip.Addr]time.Time{}
	}
	t.silent[host] = time.Now().Add(20 * took)
}

func (t *tcpOnly) has(host netip.Addr) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Now().Before(t.silent[host])
}

func (t *tcpOnly) firstMention(peer netip.AddrPort) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.mentioned == nil || len(t.mentioned) == mostPeers {
		t.mentioned = map[netip.AddrPort]bool{}
	}
	first := !t.mentioned[peer]
	t.mentioned[peer] = true
	return first
}
