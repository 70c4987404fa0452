package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/rpckit"
	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/nfs3"
	"github.com/verbena-rdma/verbena/internal/wire/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// The kinds of error, besides a status of NFS.
var (
	ErrTimeout = driver.ErrTimeout.Errorf("the server did not answer in time")
	ErrClosed  = driver.Closed("client")
	// errRecurring is a call that has lost too many connections.
	errRecurring = errors.New("the same call keeps losing its connection")
)

// transport is one connection, over RDMA or TCP.
type transport interface {
	Do(context.Context, *rpcrdma.Call) error
	Credits() (granted, inUse int)
	Done() <-chan struct{}
	Err() error
	Close() error
}

// connection is a transport, from before it is made.
type connection struct {
	transport
	ready chan struct{} // closed once transport is set
}

// link carries calls to a server, on one connection after another.
type link struct {
	address               string
	dial                  func(context.Context) (transport, error)
	timeout, replyTimeout time.Duration
	log                   *slog.Logger
	ledger                *rpckit.Ledger
	account               *rpckit.Account

	life           context.Context
	stop           context.CancelCauseFunc
	finished       chan struct{}
	wanted, kicked chan struct{}
	current        atomic.Pointer[connection]
	answered       atomic.Int64 // when a call last got a final answer, or 0

	mu      sync.Mutex
	trouble error // the last
}

// newLink fails at once if the first connection does, since the address is then more likely wrong than the server down.
func newLink(ctx context.Context, address string, config *Config, dial func(context.Context) (transport, error)) (*link, error) {
	l := &link{
		address: address, dial: dial, timeout: config.Timeout, replyTimeout: cmp.Or(config.ReplyTimeout, time.Minute),
		log:      serving.Logger(config.Logger).With("server", address),
		finished: make(chan struct{}), wanted: make(chan struct{}, 1), kicked: make(chan struct{}, 1),
	}
	first, err := l.connect(ctx)
	if err != nil {
		return nil, err
	}
	l.ledger = rpckit.OpenLedger("client", address)
	c := &connection{first, make(chan struct{})}
	close(c.ready)
	l.current.Store(c)
	l.account = l.ledger.Open(address, func() (granted, inUse int) {
		if c := l.current.Load(); c.isReady() {
			return c.Credits()
		}
		return 0, 0
	})
	l.life, l.stop = context.WithCancelCause(context.Background())
	go l.run(c)
	return l, nil
}

// silence is how long the server may answer nothing before a connection is given up.
func (l *link) silence() time.Duration { return min(l.replyTimeout, cmp.Or(l.timeout, l.replyTimeout)) }

// connect counts a connection as made once a NULL call has had any reply. A proxy, or a TCP server that does not admit
// this host, accepts and then closes. The reply also brings the credits.
func (l *link) connect(ctx context.Context) (transport, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, l.silence(), fmt.Errorf("%w (%v)", ErrTimeout, l.silence()))
	defer cancel()
	t, err := l.dial(ctx)
	if err != nil {
		return nil, err
	}
	null := oncrpc.Call{XID: lastXID.Add(1), Program: nfs3.Program, Version: nfs3.Version}
	if err = t.Do(ctx, &rpcrdma.Call{Message: null.Append(nil)}); err == nil || isFault(err) { // the calls count those
		return t, nil
	}
	_ = t.Close()
	return nil, fmt.Errorf("%s answers no call: %w; check that it is an NFS server, and that its --allow admits this host", l.address, err)
}

func (c *connection) isReady() bool {
	select {
	case <-c.ready:
		return true
	default:
		return false
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (l *link) close() {
	l.stop(ErrClosed)
	<-l.finished
	l.ledger.Close()
}

func (l *link) note(trouble error) {
	l.ledger.Failed(trouble)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.trouble = trouble
}

func (l *link) lastTrouble() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.trouble
}

var errKicked = errors.New("a new connection was asked for")

func (l *link) run(c *connection) {
	const firstPause, longestPause, complainEvery = time.Millisecond, time.Second, 5 * time.Second
	defer close(l.finished)
	for pause := time.Duration(0); ; {
		answered := l.answered.Load()
		cause, old := l.watch(c), c
		c = &connection{ready: make(chan struct{})}
		l.note(cause)
		l.current.Store(c)
		if _ = old.Close(); l.life.Err() != nil {
			return
		}
		l.ledger.Disconnected()
		if l.answered.Load() != answered {
			pause = 0
		}
		l.log.Warn("connection lost; reconnecting and resending", "cause", cause)
		var complained time.Time
		for eager := errors.Is(cause, errKicked); c.transport == nil; eager = false {
			if !l.rest(pause, eager) {
				return
			}
			t, err := l.connect(l.life)
			if pause = min(pause*3/2+firstPause, longestPause); err == nil {
				c.transport = t
			} else if l.note(err); time.Since(complained) > complainEvery && l.life.Err() == nil {
				complained = time.Now()
				l.log.Warn("cannot reconnect; retrying", "cause", err)
			}
		}
		l.log.Warn("reconnected")
		close(c.ready)
	}
}

// rest waits out a pause, and then until a call needs a connection. It reports whether the link is still open.
func (l *link) rest(pause time.Duration, eager bool) bool {
	if eager {
		return true
	}
	select {
	case <-time.After(pause):
	case <-l.kicked:
		return true
	case <-l.life.Done():
		return false
	}
	if _, waited, _ := l.account.Longest(forConnection); waited > 0 {
		return true
	}
	select {
	case <-l.wanted:
	case <-l.kicked:
	case <-l.life.Done():
	}
	return l.life.Err() == nil
}

// watch returns why a connection has ended, or should. It is never ended for being idle.
func (l *link) watch(c *connection) error {
	silence := l.silence()
	ticks := time.NewTicker(max(silence/8, time.Millisecond))
	defer ticks.Stop()
	began := timer.Now()
	// It takes two looks, so that replies which came while this process was stopped are read in between.
	for suspect := false; ; {
		select {
		case <-c.Done():
			return c.Err()
		case <-l.kicked:
			return errKicked
		case <-l.life.Done():
			return ErrClosed
		case <-ticks.C:
		}
		var problem error
		if name, waited, longest := l.account.Longest(rpckit.ForReply); waited > l.replyTimeout {
			problem = fmt.Errorf("%s has had no reply for %v", name, l.replyTimeout)
		} else if min(longest, l.quiet(), timer.Now()-began) > silence {
			problem = fmt.Errorf("the server has answered nothing for %v", silence)
		}
		if suspect && problem != nil {
			return problem
		}
		suspect = problem != nil
	}
}

// quiet returns the time since the last answer.
func (l *link) quiet() time.Duration { return timer.Now() - time.Duration(l.answered.Load()) }
