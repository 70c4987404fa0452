package rsocket

import (
	"cmp"
	"context"
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/cm"
)

// backlog is how many connections are made ahead of Accept. Further requests wait for their turn.
const backlog = 4096

type listener struct {
	config   Config
	requests *cm.Listener
	addr     addr
	places   chan struct{} // holds a token for each connection that Accept has yet to return
	ready    chan *Conn
	open     context.Context
	shut     context.CancelCauseFunc
	workers  sync.WaitGroup
	closing  sync.Once
}

// Listen listens on a local address, or without a port on a free one. As with TCP, a peer's Dial returns before Accept
// is called, and it can write at once. Accept returns a [*Conn]. The context bounds only the looking up of the name.
func Listen(ctx context.Context, address string, config *Config) (net.Listener, error) {
	config = cmp.Or(config, new(Config))
	if err := config.check(); err != nil {
		return nil, err
	}
	requests, err := config.Host.Listen(ctx, address)
	if err != nil {
		return nil, err
	}
	l := &listener{
		config: *config, requests: requests, addr: addr{requests.Device().Info().Name, requests.Addr()},
		places: make(chan struct{}, backlog), ready: make(chan *Conn, backlog),
	}
	l.open, l.shut = context.WithCancelCause(context.Background())
	l.workers.Go(l.run)
	return l, nil
}

// run answers each request on a goroutine of its own, so that a slow peer holds up no other.
func (l *listener) run() {
	for {
		select {
		case l.places <- struct{}{}:
		case <-l.open.Done():
			return
		}
		request, err := l.requests.Next(l.open)
		if err != nil {
			l.shut(err)
			return
		}
		l.workers.Go(func() {
			c, err := Accept(l.open, request, &l.config)
			if err == nil {
				l.ready <- c
				return
			}
			if <-l.places; l.open.Err() == nil && l.config.Host != nil && l.config.Host.Logger != nil {
				l.config.Host.Logger.Warn("stream refused", "local", l.addr.at, "err", err)
			}
		})
	}
}

func (l *listener) Accept() (net.Conn, error) {
	if l.open.Err() == nil {
		select {
		case c := <-l.ready:
			<-l.places
			return c, nil
		case <-l.open.Done():
		}
	}
	return nil, &net.OpError{Op: "accept", Net: l.addr.scheme, Addr: l.addr, Err: context.Cause(l.open)}
}

// Close resets the connections that Accept has not returned.
func (l *listener) Close() error {
	var err error = &net.OpError{Op: "close", Net: l.addr.scheme, Addr: l.addr, Err: errClosed}
	l.closing.Do(func() {
		l.shut(errClosed)
		err = l.requests.Close()
		l.workers.Wait()
		for {
			select {
			case c := <-l.ready:
				c.mu.Lock()
				c.release()
				c.mu.Unlock()
			default:
				return
			}
		}
	})
	return err
}

func (l *listener) Addr() net.Addr { return l.addr }
