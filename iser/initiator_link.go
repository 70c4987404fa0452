package iser

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/iscsiaddr"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/iser/internal/login"
	"github.com/verbena-rdma/verbena/iser/internal/mover"
)

// dialer makes the connections of a session. All have one ISID, so the target ends each before it starts the next.
type dialer struct {
	*ClientConfig
	to   iscsiaddr.Address
	isid [6]byte
}

func newDialer(config *ClientConfig, to iscsiaddr.Address) *dialer {
	d := &dialer{ClientConfig: config, to: to, isid: [6]byte{0x80}} // the random format
	_, _ = rand.Read(d.isid[1:])                                    // it never fails
	return d
}

// link is the initiator's end of a connection.
type link struct {
	conn   mover.Conn
	tcp    *mover.TCP // one of these two is conn
	rdma   *mover.RDMA
	params login.Params

	cmdSN, maxCmdSN, expStatSN iscsi.SN
	lastTag                    uint32
	header                     iscsi.Header // of what is being sent, which would otherwise escape to the heap
}

func (d *dialer) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, d.Timeout, driver.ErrTimeout.Errorf("there was no answer in %v; check that this is an iSCSI target", d.Timeout))
}

// login follows redirects, and starts from the first portal each time.
func (d *dialer) login(ctx context.Context) (*link, error) {
	const mostRedirects = 4
	ctx, cancel := d.bounded(ctx)
	defer cancel()
	portal, err := address.Parse(d.to.Portal)
	for redirects := 0; err == nil; redirects++ {
		var l *link
		if l, err = d.connect(ctx, portal); err != nil {
			return nil, cmp.Or(context.Cause(ctx), err)
		}
		if err = l.within(ctx, func() error { return d.negotiate(l) }); err == nil {
			return l, nil
		}
		l.conn.Close()
		var moved *login.Redirect
		var refusal *login.Refusal
		if errors.As(err, &refusal) {
			err = &LoginError{Status: uint16(refusal.Status), initiator: d.Name, withCHAP: d.CHAP != nil}
		} else if errors.Is(err, mover.ErrHungUp) || errors.Is(err, syscall.ECONNRESET) {
			// That is also how Linux's target refuses an initiator that offers no CHAP.
			err = fmt.Errorf("%w; check that it serves iSCSI on %s:// there, and whether it needs CHAP", err, portal.Scheme)
		} else if errors.As(err, &moved) && redirects < mostRedirects {
			host, _, _ := strings.Cut(moved.Address, ",")
			portal, err = address.Parse(portal.Scheme + "://" + host)
			portal.Port = cmp.Or(portal.Port, iscsi.Port)
		}
	}
	return nil, err
}

func (d *dialer) connect(ctx context.Context, portal address.Address) (*link, error) {
	if portal.Scheme == "tcp" {
		ip, err := portal.Resolve(ctx)
		if err != nil {
			return nil, err
		}
		conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(ip, portal.Port))
		if err != nil {
			return nil, fmt.Errorf("%w; check the address, and that the target listens on TCP", cmp.Or(errors.Unwrap(err), err))
		}
		return tcpLink(conn), nil
	}
	device, to, err := d.Host.Route(ctx, portal.String())
	if err != nil {
		return nil, err
	}
	conn, err := mover.Dial(ctx, device, to)
	return &link{conn: conn, rdma: conn, cmdSN: 1}, err
}

func tcpLink(socket *net.TCPConn) *link {
	conn := mover.NewTCP(socket, mover.Initiator)
	return &link{conn: conn, tcp: conn, cmdSN: 1}
}

// within calls a function that waits on the connection, which is lost if the context ends meanwhile.
func (l *link) within(ctx context.Context, call func() error) error {
	stop := context.AfterFunc(ctx, func() { l.conn.Abort(context.Cause(ctx)) })
	err := call()
	if !stop() {
		return cmp.Or(err, context.Cause(ctx))
	}
	return err
}

func (d *dialer) negotiate(l *link) error {
	steps := &login.Initiator{Limits: limitsOf(l.conn), CHAP: d.CHAP.accounts(), Name: d.Name, TargetName: d.to.Target, ISID: d.isid}
	for request, text := steps.Start(); !steps.Done; {
		l.send(&request, text)
		pdu, err := l.receive()
		var malformed *mover.Malformed
		if errors.As(err, &malformed) {
			return fmt.Errorf("%w; check that this is an iSCSI target", err)
		} else if err != nil {
			return err
		}
		l.expStatSN, l.maxCmdSN = pdu.StatSN+1, pdu.MaxCmdSN
		if request, text, err = steps.Step(&pdu.Header, pdu.Data); err != nil {
			return err
		} else if l.rdma != nil { // tgt moves to its next stage only when its response has completed
			l.rdma.Acknowledge()
		}
	}
	l.params = steps.Params
	return l.conn.Open(settingsOf(&l.params))
}

func (l *link) newTag() uint32 {
	l.lastTag = l.lastTag%(iscsi.NoTag-1) + 1
	return l.lastTag
}

// stamp returns a copy of a header with the sequence numbers, which is valid until the next call.
func (l *link) stamp(given *iscsi.Header) *iscsi.Header {
	h := &l.header
	*h = *given
	if h.ExpStatSN = l.expStatSN; h.Op != iscsi.DataOut {
		if h.CmdSN = l.cmdSN; !h.Immediate {
			l.cmdSN++
		}
	}
	return h
}

func (l *link) send(h *iscsi.Header, data []byte) { l.conn.Send(l.stamp(h), data) }

// receive waits for a PDU.
func (l *link) receive() (*mover.PDU, error) {
	for {
		if pdu, err := l.conn.Next(); pdu != nil || err != nil {
			return pdu, err
		} else if err := l.conn.Wait(); err != nil {
			return nil, err
		}
	}
}

// hear takes the sequence numbers of any PDU, and deals with those that are about the connection. It reports whether
// the PDU is left for the caller.
func (l *link) hear(pdu *mover.PDU) (bool, error) {
	if l.maxCmdSN.Before(pdu.MaxCmdSN) && !pdu.MaxCmdSN.Before(pdu.ExpCmdSN-1) {
		l.maxCmdSN = pdu.MaxCmdSN
	}
	unnumbered := pdu.Op == iscsi.R2T || pdu.Op == iscsi.NopIn && pdu.Tag == iscsi.NoTag || pdu.Op == iscsi.DataIn && pdu.Flags&iscsi.HasStatus == 0
	if !unnumbered && !pdu.StatSN.Before(l.expStatSN) {
		l.expStatSN = pdu.StatSN + 1
	}
	switch {
	case pdu.HasInvalidated && pdu.Op != iscsi.SCSIResponse:
		return false, fmt.Errorf("the target invalidated the key %#x with a %v", pdu.Invalidated, pdu.Op)
	case pdu.Op == iscsi.NopIn && pdu.Transfer != iscsi.NoTag && pdu.Tag == iscsi.NoTag:
		l.send(&iscsi.Header{Op: iscsi.NopOut, Immediate: true, Flags: iscsi.Final, LUN: pdu.LUN, Tag: iscsi.NoTag, Transfer: pdu.Transfer}, nil)
	case pdu.Op == iscsi.Reject:
		return false, fmt.Errorf("the target rejected a PDU: %v", iscsi.Reason(pdu.Code))
	case pdu.Op == iscsi.Async && pdu.Code >= iscsi.PleaseLogOut && pdu.Code <= iscsi.DropSession:
		return false, errors.New("the target asked for the connection to end")
	}
	return pdu.Op != iscsi.NopIn && pdu.Op != iscsi.Async, nil
}

// ask sends a request, while no other is in flight, and waits for its response.
func (l *link) ask(request *iscsi.Header, data []byte, response iscsi.Opcode) (*mover.PDU, error) {
	for l.send(request, data); ; {
		pdu, err := l.receive()
		left := false
		if err == nil {
			left, err = l.hear(pdu)
		}
		if err != nil || left && pdu.Op == response && pdu.Tag == request.Tag {
			return pdu, err
		}
	}
}

// logout is a courtesy, so the target has only a moment to answer.
func (l *link) logout() {
	ctx, cancel := context.WithTimeout(context.Background(), lastWord)
	defer cancel()
	_ = l.within(ctx, func() error {
		request := iscsi.Header{Op: iscsi.LogoutRequest, Immediate: true, Flags: iscsi.Final | iscsi.CloseSession, Tag: l.newTag()}
		_, err := l.ask(&request, nil, iscsi.LogoutResponse)
		return err
	})
}

// Linux 6.12's iSER target frees a text command that it still needs, and can crash, if a part of the list is
// acknowledged, or if the next is asked for before the target has seen the last one's completion.
const textPause = 50 * time.Millisecond

func (d *dialer) sendTargets(ctx context.Context) (iscsi.Text, error) {
	const longest, mostParts = 16 << 20, 2048
	l, err := d.login(ctx)
	if err != nil {
		return nil, err
	}
	defer l.conn.Close()
	var list []byte
	request := iscsi.Header{Op: iscsi.TextRequest, Flags: iscsi.Final, Tag: l.newTag(), Transfer: iscsi.NoTag}
	question, acknowledged := []byte("SendTargets=All\x00"), l.expStatSN
	for parts := 0; len(list) < longest && parts < mostParts; parts++ {
		var pdu *mover.PDU
		step, cancel := d.bounded(ctx)
		err := l.within(step, func() (err error) {
			pdu, err = l.ask(&request, question, iscsi.TextResponse)
			return err
		})
		if cancel(); err != nil {
			return nil, err
		}
		if list, request.Transfer, question = append(list, pdu.Data...), pdu.Transfer, nil; pdu.Flags&iscsi.Final != 0 {
			l.logout()
			return iscsi.ParseText(list)
		} else if l.rdma != nil {
			l.expStatSN = acknowledged
			sleep(ctx, textPause)
		}
	}
	return nil, fmt.Errorf("the list has over %d bytes, or %d parts", longest, mostParts)
}
