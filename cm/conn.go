package cm

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mailbox"
	"github.com/verbena-rdma/verbena/verbs"
)

// Conn is one end of a connection. It takes no goroutine.
type Conn struct {
	id      driver.ID
	pd      *verbs.PD
	qp      *verbs.QP
	ownPD   bool
	ownCQ   *verbs.CQ
	private []byte
	events  *mailbox.Box[driver.CMEvent]

	ending sync.Once
	done   chan struct{}
	err    error // set before done is closed
}

func newConn() *Conn {
	const moreThanItEverHas = 8
	return &Conn{events: mailbox.New[driver.CMEvent](moreThanItEverHas), done: make(chan struct{})}
}

func (c *Conn) hear(event driver.CMEvent) {
	c.events.Put(event)
	if event.Err != nil {
		c.end(event.Err)
	}
	if event.Kind == driver.CMTimeWaitExit || event.Kind == driver.CMDeviceClosed {
		c.events.Close(driver.ErrClosed.Errorf("the connection has had its last event"))
	}
}

func (c *Conn) end(cause error) {
	c.ending.Do(func() {
		c.err = cause
		close(c.done)
	})
}

// Dial connects to a listener. It gives up when the context ends, or after the device's give-up time if the peer
// does not answer.
func Dial(ctx context.Context, device *verbs.Device, to netip.AddrPort, config *Config) (*Conn, error) {
	c, config := newConn(), cmp.Or(config, new(Config))
	var err error
	if c.id, err = newID(device, driver.Connected, c.hear); err == nil {
		if err = cmp.Or(checkPrivate(config.PrivateData, device.Caps().MaxConnectData, "MaxConnectData"), c.id.Resolve(to)); err == nil {
			err = c.establish(ctx, device, config, c.id.Connect)
		}
		if err == nil {
			return c, nil
		}
		_ = c.Close()
	}
	return nil, fmt.Errorf("cannot connect to %s: %w", address.TypedPlace(device.Info().Name, to), err)
}

// establish makes the QP, offers it with start, and waits for the outcome.
func (c *Conn) establish(ctx context.Context, device *verbs.Device, config *Config, start func(driver.ConnParams) error) error {
	params, err := config.params(device)
	if err = cmp.Or(err, context.Cause(ctx)); err != nil {
		return err
	}
	if err := c.makeQP(device, config); err != nil {
		return err
	}
	if config.Prepare != nil {
		if err := config.Prepare(c); err != nil {
			return err
		}
	}
	params.QP = driver.Unwrap(c.qp).(driver.QP)
	if err := start(params); err != nil {
		return err
	}
	event, err := c.events.Next(ctx)
	if event.PrivateData != nil {
		c.private = event.PrivateData
	}
	return cmp.Or(err, event.Err)
}

func (c *Conn) makeQP(device *verbs.Device, config *Config) (err error) {
	if c.pd = config.PD; c.pd == nil {
		if c.pd, err = device.NewPD(); err != nil {
			return err
		}
		c.ownPD = true
	}
	qp := config.QP
	if qp.SendCQ == nil {
		receives := cmp.Or(qp.RecvDepth, verbs.DefaultDepth)
		if qp.SRQ != nil {
			receives = qp.SRQ.Depth()
		}
		depth := min(max(cmp.Or(qp.SendDepth, verbs.DefaultDepth)+receives, 1), device.Caps().MaxCQDepth)
		if c.ownCQ, err = device.NewCQ(depth); err != nil {
			return err
		}
		qp.SendCQ = c.ownCQ
	}
	if c.qp, err = c.pd.NewQP(qp); err != nil {
		return err
	}
	return c.qp.Modify(verbs.StateInit, verbs.QPAttr{})
}

// QP returns the connection's QP.
func (c *Conn) QP() *verbs.QP { return c.qp }

// PD returns the QP's protection domain.
func (c *Conn) PD() *verbs.PD { return c.pd }

// CQ returns the QP's send CQ. Receives complete there too, unless the Config named a RecvCQ.
func (c *Conn) CQ() *verbs.CQ { return c.qp.Config().SendCQ }

// PrivateData returns what the peer showed when it connected or accepted. A fabric may pad it with zeros.
func (c *Conn) PrivateData() []byte { return c.private }

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.id.LocalAddr() }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.id.RemoteAddr() }

// Done is closed when the connection has ended. All its work has been flushed by then.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns why the connection ended, or nil if Done is not closed yet.
func (c *Conn) Err() error {
	select {
	case <-c.done:
		return c.err
	default:
		return nil
	}
}

// EventKind is a step in the end of a connection.
type EventKind uint8

// The events. EventDisconnected and then EventTimeWaitExit always come, in bounded time, whatever the peer does.
// Pass over a kind that is not known, since there may come to be more.
const (
	EventDisconnected EventKind = iota + 1 // the connection has ended
	EventTimeWaitExit                      // stray packets have died, and the QP may be connected again
	EventDeviceClosed                      // in place of those that had not come
)

var eventKinds = [...]driver.CMEventKind{
	EventDisconnected: driver.CMDisconnected, EventTimeWaitExit: driver.CMTimeWaitExit, EventDeviceClosed: driver.CMDeviceClosed,
}

// String names the event as librdmacm does, such as "DISCONNECTED".
func (k EventKind) String() string {
	if int(k) >= len(eventKinds) {
		return fmt.Sprintf("EventKind(%d)", uint8(k))
	}
	return eventKinds[k].String()
}

// Event is something that happened to a connection.
type Event struct {
	Kind EventKind
	Err  error // why the connection ended, if this is what ended it
}

// NextEvent waits for the connection's next event. After the last, it returns verbs.ErrClosed. Most programs need
// only Done and Err.
func (c *Conn) NextEvent(ctx context.Context) (Event, error) {
	event, err := c.events.Next(ctx)
	return Event{Kind: EventKind(max(slices.Index(eventKinds[:], event.Kind), 0)), Err: event.Err}, err
}

// Disconnect flushes the QP's outstanding work and tells the peer. It does not wait. Requests that are not complete
// may or may not have reached the peer, so wait for those that matter first.
func (c *Conn) Disconnect() error { return c.id.Disconnect() }

// Close disconnects, and closes the QP and whatever else the connection made. It does not wait for the peer.
// Flushed completions can still be polled.
func (c *Conn) Close() error {
	err := c.id.Close()
	c.end(driver.ErrDisconnected.Errorf("this end closed the connection"))
	c.events.Close(driver.ErrClosed.Errorf("the connection is closed"))
	if c.qp != nil {
		err = cmp.Or(err, c.qp.Close())
	}
	if c.ownPD {
		driver.Unwrap(c.pd).(driver.PD).Release()
	}
	if c.ownCQ != nil {
		err = cmp.Or(err, c.ownCQ.Close())
	}
	return err
}
