package conformance

import (
	"bytes"
	"context"
	"errors"
	"syscall"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/verbs"
)

var connectionCases = []testCase{
	{"ConnectWithDefaults", connectWithDefaults},
	{"PrivateData", privateData},
	{"Reject", reject},
	{"NothingListens", nothingListens},
	{"PortInUse", portInUse},
	{"PrepareFails", prepareFails},
	{"ClientDisconnects", func(r *rig) { disconnect(r.pair()) }},
	{"ServerDisconnects", func(r *rig) { a, b := r.pair(); disconnect(b, a) }},
	{"BothDisconnect", bothDisconnect},
	{"DialerGivesUp", dialerGivesUp},
	{"ManyConnections", manyConnections},
}

// shown checks private data, which a fabric may pad with zeros.
func (r *rig) shown(got, want []byte) {
	r.Helper()
	r.same("the private data", got, append(bytes.Clone(want), make([]byte, max(len(got)-len(want), 0))...))
}

func (r *rig) rejected(err error) {
	r.Helper()
	r.refused(as[*cm.RejectError](r, err), syscall.ECONNREFUSED)
}

func (r *rig) dial(listener *cm.Listener, config *cm.Config) func() (*cm.Conn, error) {
	return background(func() (*cm.Conn, error) { return cm.Dial(r.ctx, r.client, listener.Addr(), config) })
}

// Each end sends as soon as it is connected, into a receive that its peer posted in Prepare.
func connectWithDefaults(r *rig) {
	config := &cm.Config{Prepare: func(c *cm.Conn) error {
		mr := must(c.PD().Allocate(8, verbs.LocalWrite))
		return c.QP().PostRecv(verbs.RecvWR{SGL: []verbs.SGE{mr.SGE(mr.Bytes())}})
	}}
	greet := func(c *cm.Conn, err error) (*cm.Conn, error) {
		check(err)
		return c, c.QP().PostSend(verbs.SendWR{})
	}
	listener := must(cm.Listen(r.server, 0))
	accepted := background(func() (*cm.Conn, error) { return greet(listener.Accept(r.ctx, config)) })
	a, b := must(greet(cm.Dial(r.ctx, r.client, listener.Addr(), config))), must(accepted())
	equal(r, "the client's peer", a.RemoteAddr(), listener.Addr())
	equal(r, "the server's peer", b.RemoteAddr(), a.LocalAddr())
	equal(r, "the server's address", b.LocalAddr(), listener.Addr())
	for _, c := range []*cm.Conn{a, b} {
		r.expect(c.CQ(), 0, verbs.Success)
		r.expect(c.CQ(), 0, verbs.Success)
		check(c.Err())
	}
	for _, c := range []*cm.Conn{a, b, a} {
		check(c.Close())
		r.refused(errorOf(c.PD().Allocate(1, 0)), verbs.ErrClosed)
	}
}

func privateData(r *rig) {
	most := r.caps
	for _, n := range [][2]int{{0, 0}, {1, 1}, {most.MaxConnectData, most.MaxAcceptData}} {
		question, answer := r.fill(make([]byte, n[0])), r.fill(make([]byte, n[1]))
		a, b := r.connect(&cm.Config{PrivateData: question}, &cm.Config{PrivateData: answer})
		r.shown(b.conn.PrivateData(), question)
		r.shown(a.conn.PrivateData(), answer)
	}
	listener := must(cm.Listen(r.server, 0))
	dialed := r.dial(listener, &cm.Config{PrivateData: make([]byte, most.MaxConnectData+1)})
	r.refused(errorOf(dialed()), verbs.ErrInvalid, "MaxConnectData", most.MaxConnectData)

	dialed = r.dial(listener, nil)
	_, err := listener.Accept(r.ctx, &cm.Config{PrivateData: make([]byte, most.MaxAcceptData+1)})
	r.refused(err, verbs.ErrInvalid, "MaxAcceptData", most.MaxAcceptData)
	r.rejected(errorOf(dialed()))

	dialed = r.dial(listener, nil)
	err = must(listener.Next(r.ctx)).Reject(make([]byte, most.MaxRejectData+1))
	r.refused(err, verbs.ErrInvalid, "MaxRejectData", most.MaxRejectData)
	r.rejected(errorOf(dialed()))
}

func reject(r *rig) {
	listener, why := must(cm.Listen(r.server, 0)), r.fill(make([]byte, r.caps.MaxRejectData))
	dialed := r.dial(listener, &cm.Config{PrivateData: []byte("let me in"), InitiatorDepth: 3, ResponderResources: 2})
	request := must(listener.Next(r.ctx))
	r.shown(request.PrivateData, []byte("let me in"))
	equal(r, "the peer", request.Peer.Addr(), r.client.Info().Addr)
	equal(r, "the depths on offer", [2]int{request.InitiatorDepth, request.ResponderResources}, [2]int{2, 3})
	check(request.Reject(why))
	err := errorOf(dialed())
	r.refused(err, syscall.ECONNREFUSED, listener.Addr())
	r.shown(as[*cm.RejectError](r, err).PrivateData, why)
	r.refused(errorOf(request.Accept(r.ctx, nil)), verbs.ErrInvalid, "answered")
}

func nothingListens(r *rig) {
	listener := must(cm.Listen(r.server, 0))
	check(listener.Close())
	r.refused(errorOf(r.dial(listener, nil)()), syscall.ECONNREFUSED, listener.Addr())
}

func portInUse(r *rig) {
	first := must(cm.Listen(r.server, 0))
	port := first.Addr().Port()
	r.refused(errorOf(cm.Listen(r.server, port)), cm.ErrAddrInUse, port)
	check(first.Close())
	equal(r, "the address", must(cm.Listen(r.server, port)).Addr(), first.Addr())
}

func prepareFails(r *rig) {
	unwilling := errors.New("unwilling")
	pd, listener := must(r.server.NewPD()), must(cm.Listen(r.server, 0))
	dialed := r.dial(listener, nil)
	_, err := listener.Accept(r.ctx, &cm.Config{PD: pd, Prepare: func(*cm.Conn) error { return unwilling }})
	r.refused(err, unwilling)
	r.refused(errorOf(dialed()), syscall.ECONNREFUSED)
	check(pd.Close()) // no QP was left in it
}

// ended checks the last events of a connection that was ended on purpose.
func (e *end) ended() {
	r := e.r
	r.Helper()
	equal(r, "the first event", must(e.conn.NextEvent(r.ctx)).Kind, cm.EventDisconnected)
	r.await("the end of the connection", e.conn.Done())
	r.refused(e.conn.Err(), cm.ErrDisconnected)
	equal(r, "the second event", must(e.conn.NextEvent(r.ctx)).Kind, cm.EventTimeWaitExit)
	r.refused(errorOf(e.conn.NextEvent(r.ctx)), verbs.ErrClosed)
}

func disconnect(leaver, peer *end) {
	leaver.tell(peer)
	leaver.receive(1)
	peer.receive(1)
	check(leaver.conn.Disconnect())
	for _, e := range []*end{leaver, peer} {
		e.r.refused(e.r.expect(e.recvs, 1, verbs.Flushed).Err, cm.ErrDisconnected)
		e.ended()
		check(e.conn.Disconnect())
	}
}

func bothDisconnect(r *rig) {
	a, b := r.pair()
	check(a.conn.Disconnect())
	check(b.conn.Disconnect())
	a.ended()
	b.ended()
}

func dialerGivesUp(r *rig) {
	listener := must(cm.Listen(r.server, 0))
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	dialed := background(func() (*cm.Conn, error) { return cm.Dial(ctx, r.client, listener.Addr(), nil) })
	request := must(listener.Next(r.ctx))
	cancel()
	r.refused(errorOf(dialed()), context.Canceled)
	if conn, err := request.Accept(r.ctx, nil); err == nil && r.caps.EarlyCompletion { // nor need a reply be confirmed
		r.await("the end of a connection that nobody wanted", conn.Done())
	} else if err == nil || r.ctx.Err() != nil {
		r.Fatalf("accepting a request that was withdrawn gave %v", err)
	}
	dialed = r.dial(listener, nil)
	equal(r, "the next peer", must(listener.Accept(r.ctx, nil)).RemoteAddr(), must(dialed()).LocalAddr())
}

func manyConnections(r *rig) {
	const n = 100
	atOnce, listener := n, must(cm.Listen(r.server, 0))
	if r.iWARPCard() { // siw gives a listener 10 s to answer, whatever the give-up time, and a slow host needs longer for all
		atOnce = 10
	}
	for range n / atOnce {
		r.connectAtOnce(listener, atOnce)
	}
}

func (r *rig) connectAtOnce(listener *cm.Listener, n int) {
	dialed := make([]func() (*cm.Conn, error), n)
	ctx, fail := context.WithCancelCause(r.ctx)
	defer fail(nil)
	for i := range dialed {
		dialed[i] = background(func() (*cm.Conn, error) {
			conn, err := cm.Dial(r.ctx, r.client, listener.Addr(), &cm.Config{PrivateData: []byte{byte(i)}})
			if err != nil {
				fail(err)
			}
			return conn, err
		})
	}
	for range n {
		request := must(listener.Next(ctx))
		must(request.Accept(r.ctx, &cm.Config{PrivateData: []byte{^request.PrivateData[0]}}))
	}
	for i := range dialed {
		r.shown(must(dialed[i]()).PrivateData(), []byte{^byte(i)})
	}
}
