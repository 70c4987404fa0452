package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mailbox"
	"github.com/verbena-rdma/verbena/verbs"
)

// backlog is how many requests may wait for a listener's answer. Any more are rejected.
const backlog = 4096

var errLookup = driver.ErrInvalid.Errorf("a lookup makes no connection; take it with Next, and answer it with Reply")

// Listener takes the requests that come to a port.
type Listener struct {
	device   *verbs.Device
	space    driver.PortSpace
	id       driver.ID
	requests *mailbox.Box[driver.CMEvent]
	open     context.Context // it ends with Close
	shut     context.CancelCauseFunc
}

// Listen listens for connections on a port of the device's address, or with port 0 on a free one.
func Listen(device *verbs.Device, port uint16) (*Listener, error) {
	return listen(device, driver.Connected, port)
}

func listen(device *verbs.Device, space driver.PortSpace, port uint16) (*Listener, error) {
	// The device enforces the backlog. A request that its peer has withdrawn still waits here, so there is room for
	// more, and one that is pushed out expires by itself.
	l := &Listener{device: device, space: space, requests: mailbox.New[driver.CMEvent](4 * backlog)}
	l.open, l.shut = context.WithCancelCause(context.Background())
	var err error
	if l.id, err = newID(device, space, l.hear); err != nil {
		return nil, err
	}
	if err := l.id.Listen(port, min(backlog, device.Caps().MaxHalfOpen)); err != nil {
		_ = l.id.Close()
		return nil, err
	}
	return l, nil
}

func (l *Listener) hear(event driver.CMEvent) {
	switch event.Kind {
	case driver.CMRequest:
		l.requests.Put(event)
	case driver.CMDeviceClosed:
		l.requests.Close(event.Err)
	}
}

// Addr returns the address and port that the listener has.
func (l *Listener) Addr() netip.AddrPort { return l.id.LocalAddr() }

// Device returns the device that the listener is on.
func (l *Listener) Device() *verbs.Device { return l.device }

// Next waits for a request, which must then be accepted or rejected within a minute.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	event, err := l.requests.Next(ctx)
	if err != nil {
		return nil, err
	}
	return &Request{
		Peer: event.ID.RemoteAddr(), Type: verbs.QPType(event.Type), PrivateData: event.PrivateData,
		InitiatorDepth: event.InitiatorDepth, ResponderResources: event.ResponderResources,
		device: l.device, id: event.ID,
	}, nil
}

// Accept accepts the next request that becomes a connection, and passes over those whose peer goes away first.
// It waits for one peer at a time, so a server that many strangers reach calls Next and accepts on other goroutines.
func (l *Listener) Accept(ctx context.Context, config *Config) (*Conn, error) {
	if l.space == driver.Datagram {
		return nil, errLookup
	}
	// Close must also end the wait for a peer that is slow to confirm.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(l.open, func() { cancel(context.Cause(l.open)) })()
	for ctx.Err() == nil { // a request that was taken now would only be rejected
		request, err := l.Next(ctx)
		if err != nil {
			return nil, err
		}
		if wanted := cmp.Or(config, new(Config)).QP.Type; request.Type != wanted {
			_ = request.Reject(nil) // it can only have been withdrawn
			continue
		}
		conn, err := request.Accept(ctx, config)
		var rejected *RejectError
		if !errors.Is(err, ErrUnreachable) && !errors.Is(err, ErrDisconnected) && !errors.As(err, &rejected) {
			return conn, err
		}
	}
	return nil, context.Cause(ctx)
}

// Close stops listening, and rejects the requests that Next has not returned. Connections are not affected.
func (l *Listener) Close() error {
	err := l.id.Close()
	l.shut(driver.ErrClosed.Errorf("the listener is closed"))
	l.requests.Close(context.Cause(l.open))
	for event, ok, _ := l.requests.Take(); ok; event, ok, _ = l.requests.Take() {
		_ = event.ID.Close()
	}
	return err
}

// Request is a peer's wish to connect.
type Request struct {
	Peer        netip.AddrPort
	Type        verbs.QPType // of the peer's QP; UD for a lookup
	PrivateData []byte       // a fabric may pad it with zeros
	// The most that this end can have of each, given what the peer offers.
	InitiatorDepth, ResponderResources int

	device   *verbs.Device
	id       driver.ID
	answered atomic.Bool
}

func (r *Request) claim() error {
	if r.answered.Swap(true) {
		return driver.ErrInvalid.Errorf("the request has been answered")
	}
	return nil
}

// Device returns the device that the request came to.
func (r *Request) Device() *verbs.Device { return r.device }

// Accept makes a QP of the request's type, and waits until it is connected. If it fails, the request is rejected.
func (r *Request) Accept(ctx context.Context, config *Config) (*Conn, error) {
	if err := r.claim(); err != nil {
		return nil, err
	}
	c, own := newConn(), *cmp.Or(config, new(Config))
	c.id, c.private, own.QP.Type = r.id, r.PrivateData, r.Type
	c.id.SetSink(c.hear)
	err := checkPrivate(own.PrivateData, r.device.Caps().MaxAcceptData, "MaxAcceptData")
	if r.Type == verbs.UD {
		err = errLookup
	}
	if err == nil {
		if err = c.establish(ctx, r.device, &own, c.id.Accept); err == nil {
			return c, nil
		}
	}
	_ = c.Close()
	return nil, fmt.Errorf("cannot accept %v: %w", r.Peer, err)
}

// Reject refuses the request, and shows the peer some private data. If that is too long, it is refused without any.
func (r *Request) Reject(privateData []byte) error {
	if err := r.claim(); err != nil {
		return err
	}
	err := checkPrivate(privateData, r.device.Caps().MaxRejectData, "MaxRejectData")
	if err == nil {
		err = r.id.Reject(privateData)
	}
	return errors.Join(err, r.id.Close())
}
