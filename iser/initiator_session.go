package iser

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/status"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/iser/internal/login"
	"github.com/verbena-rdma/verbena/iser/internal/mover"
	"github.com/verbena-rdma/verbena/verbs"
)

// Session is an initiator's session with one target. It outlives its connections. Any goroutine may call any method.
type Session struct {
	dialer  *dialer
	log     *slog.Logger
	alive   context.Context // until Close
	end     context.CancelCauseFunc
	wanted  chan struct{} // says that a command has come while there is no connection
	workers sync.WaitGroup

	mu        sync.Mutex // guards the rest, and each command's cancel
	conn      mover.Conn // nil while there is none
	state     string
	window    int
	queue     []*command          // those that are not sent, in order
	flying    map[uint32]*command // by tag; only the session's goroutine changes it
	cancelled bool                // one of those may have been
	totals    status.ISERTotals
	units     map[*unit]struct{} // those that are open
	// After a new login, commands for a unit wait until verified has caught up with totals.Reconnects.
	verified  uint64
	verifying bool
}

var errClosed = driver.Closed("session")

func newSession(d *dialer, l *link) *Session {
	s := &Session{
		dialer: d, log: d.Logger.With("target", d.to.String()), wanted: make(chan struct{}, 1),
		flying: map[uint32]*command{}, units: map[*unit]struct{}{},
	}
	s.alive, s.end = context.WithCancelCause(context.Background())
	s.adopt(l)
	withdraw, err := status.Register(s.report)
	if err != nil {
		s.log.Warn("verbena status will not show this session", "cause", err)
	}
	s.workers.Go(func() {
		defer withdraw()
		for ; l != nil; l = s.reconnect() {
			cause := (&pilot{Session: s, link: l}).drive()
			l.conn.Close()
			s.recall(cause)
		}
		s.failQueue(errClosed)
	})
	return s
}

// Close logs out. Calls that are under way fail with an error that matches verbs.ErrClosed. It does not flush.
func (s *Session) Close() error {
	s.mu.Lock()
	s.end(errClosed)
	s.wake()
	s.mu.Unlock()
	s.workers.Wait()
	return nil
}

// wake is called with mu held.
func (s *Session) wake() {
	if s.conn != nil {
		s.conn.Wake()
		return
	}
	select {
	case s.wanted <- struct{}{}:
	default:
	}
}

// adopt is called with mu held, or before the session is shared.
func (s *Session) adopt(l *link) {
	if s.conn, s.state, s.window = l.conn, "logged in", mover.Window; l.rdma != nil {
		s.window = l.rdma.Window()
	}
}

// submit queues a command, which then always gets its done.
func (s *Session) submit(c *command) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.alive.Err() != nil {
		c.finish(errClosed)
		return
	}
	s.queue = append(s.queue, c)
	s.wake()
}

// cancel has a command end soon, if it has not.
func (s *Session) cancel(c *command, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.Index(s.queue, c); i >= 0 {
		s.queue = slices.Delete(s.queue, i, i+1)
		c.finish(cause)
		return
	}
	c.cancel, s.cancelled = cause, true
	s.wake()
}

// A command that has been in flight at so many drops is taken for their cause.
const maxDrops = 8

// recall takes back the commands of a connection that is closed.
func (s *Session) recall(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var again []*command
	for _, c := range slices.SortedFunc(maps.Values(s.flying), func(a, b *command) int { return int(int32(a.cmdSN - b.cmdSN)) }) {
		switch c.drops++; {
		case c.cancel != nil:
			c.finish(c.cancel)
		case c.drops == maxDrops:
			c.finish(fmt.Errorf("the connection dropped %d times with it in flight, the last because %w", maxDrops, cause))
		default:
			again = append(again, c)
		}
	}
	clear(s.flying)
	s.conn, s.state, s.queue = nil, "disconnected", append(again, s.queue...)
	if s.alive.Err() == nil {
		s.totals.LastError = cause.Error()
		s.log.Warn("the connection dropped", "cause", cause, "waiting", len(s.queue))
	}
}

func (s *Session) failQueue(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.queue {
		c.finish(cause)
	}
	s.queue, s.state = nil, "disconnected"
}

// reconnect logs in again once there is something to send. It returns nil when the session is closed.
func (s *Session) reconnect() *link {
	const shortest, longest = 20 * time.Millisecond, time.Second
	var pause time.Duration
	for began := time.Now(); s.alive.Err() == nil; {
		drops, waiting := s.demand()
		if !waiting {
			select {
			case <-s.wanted:
			case <-s.alive.Done():
			}
			began, pause = time.Now(), 0
			continue
		}
		if !sleep(s.alive, max(pause, shortest*time.Duration(drops*(drops-1)))) {
			break
		}
		l, err := s.dialer.login(s.alive)
		if err == nil {
			s.resume(l)
			return l
		} else if s.alive.Err() != nil {
			break
		}
		s.log.Debug("cannot log in again yet", "cause", err)
		s.mu.Lock()
		s.totals.LastError = err.Error()
		s.mu.Unlock()
		if pause = min(max(2*pause, shortest), longest); final(err) || time.Since(began) >= s.dialer.RetryFor {
			s.failQueue(fmt.Errorf("the connection dropped, and %v later there is no new one: %w", time.Since(began).Round(time.Millisecond), err))
			began, pause = time.Now(), 0
		}
	}
	return nil
}

// demand reports whether any command waits, and how many drops the first has seen.
func (s *Session) demand() (drops int, waiting bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.queue) == 0 {
		s.state = "disconnected"
		return 0, false
	}
	s.state = "logging in"
	return s.queue[0].drops, true
}

// final reports whether another login would fail in the same way. A target that is starting may not know its name or
// its initiators yet.
func final(err error) bool {
	var refused *LoginError
	var distrust *login.Distrust
	if errors.As(err, &refused) {
		status := iscsi.LoginStatus(refused.Status)
		return !status.Passing() && status != iscsi.NoSuchTarget && status != iscsi.NotAuthorized
	}
	return errors.As(err, &distrust) || errors.Is(err, verbs.ErrClosed)
}

func (s *Session) resume(l *link) {
	s.log.Info("logged in again")
	s.mu.Lock()
	defer s.mu.Unlock()
	s.adopt(l)
	if s.totals.Reconnects++; !s.verifying {
		s.verifying = true
		s.workers.Go(s.verify)
	}
}

// verify checks that each open LUN is still the disk that it was, before anything is written to it.
func (s *Session) verify() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for logins := s.verified; logins != s.totals.Reconnects; {
		logins = s.totals.Reconnects
		for _, u := range slices.Collect(maps.Keys(s.units)) {
			s.mu.Unlock()
			now, err := s.identify(s.alive, u.number)
			s.mu.Lock()
			if u.stale = err; err == nil && (now.serial != u.serial || now.blockSize != u.blockSize) {
				u.stale = fmt.Errorf("the LUN is another disk since the target came back: it had the serial number %q and blocks of %d bytes, "+
					"and has %q and %d", u.serial, u.blockSize, now.serial, now.blockSize)
			}
		}
	}
	s.verified, s.verifying = s.totals.Reconnects, false
	s.wake()
}

func (s *Session) report(p *status.Process) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := status.ISERSession{
		Role: "initiator", State: s.state, Peer: s.dialer.to.Portal, Initiator: s.dialer.Name, Target: s.dialer.to.Target,
		Window: s.window, ISERTotals: s.totals, InFlight: []status.ISERCommand{},
	}
	waitsFor := "the window"
	if s.conn == nil || s.verifying {
		waitsFor = "a login"
	}
	for _, c := range s.queue {
		r.InFlight = append(r.InFlight, inFlight(c.lun, c.cdb, waitsFor, c.began))
	}
	for _, c := range s.flying {
		r.InFlight = append(r.InFlight, inFlight(c.lun, c.cdb, "the target", c.began))
	}
	oldestFirst(r.InFlight)
	p.ISERSessions = append(p.ISERSessions, r)
}
