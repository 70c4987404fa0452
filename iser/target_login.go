package iser

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/internal/wire/scsi"
	"github.com/verbena-rdma/verbena/iser/internal/login"
	"github.com/verbena-rdma/verbena/iser/internal/mover"
)

// stranger is a connection that has not logged in to a target. When there are too many the oldest gives way, so that
// stalled logins keep nobody out.
type stranger struct{ evict context.CancelCauseFunc }

const maxStrangers = 256

func (s *Server) meet(evict context.CancelCauseFunc) (forget func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.strangers) == maxStrangers {
		s.strangers[0].evict(fmt.Errorf("it was the oldest of %d connections that had not logged in", maxStrangers))
		s.strangers = slices.Delete(s.strangers, 0, 1)
	}
	newcomer := &stranger{evict}
	s.strangers = append(s.strangers, newcomer)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.strangers = slices.DeleteFunc(s.strangers, func(other *stranger) bool { return other == newcomer })
	}
}

// lastWord is how long a peer has to read a refusal and hang up.
const lastWord = 2 * time.Second

// connection serves one from its start to its end.
func (s *Server) connection(listening context.Context, portal string, open opener) {
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(listening))
	defer cancel(nil)
	defer context.AfterFunc(listening, func() { cancel(serving.ErrStopping) })()
	stalled := time.AfterFunc(s.timeout, func() { cancel(fmt.Errorf("the login did not end in %v", s.timeout)) })
	defer stalled.Stop()
	forget := s.meet(cancel)
	defer forget()
	conn, err := open(ctx)
	if err != nil {
		s.log.Warn("connection failed", "cause", err)
		return
	}
	defer context.AfterFunc(ctx, func() { conn.Abort(context.Cause(ctx)) })()
	session := newTargetSession(s, conn, portal)
	defer session.close()
	if err := session.login(ctx); errors.Is(err, mover.ErrHungUp) && session.initiator == "" {
		session.log.Debug("connection ended before a login", "cause", err)
		return
	} else if err != nil {
		session.log.Warn("login failed", "cause", err)
		conn.Linger(lastWord)
		return
	}
	if stalled.Stop(); session.target != nil {
		forget()
	}
	session.run()
}

func (s *targetSession) login(ctx context.Context) error {
	l := &login.Target{Limits: limitsOf(s.conn), CHAP: s.server.chap}
	l.Admit = func() error { return s.admit(l) }
	for {
		pdu, err := s.conn.Next()
		if pdu == nil {
			if err == nil {
				err = s.conn.Wait()
			}
			if err != nil {
				return err
			}
			continue
		}
		var response iscsi.Header
		var text []byte
		if s.expCmdSN = pdu.CmdSN; err == nil {
			response, text, err = l.Step(&pdu.Header, pdu.Data)
		}
		if err == nil && l.Done {
			err = s.enter(ctx, l)
			response.TSIH = s.tsih
		}
		if err != nil {
			response, text = login.Refused(&pdu.Header, err), nil
		}
		if s.send(&response, text); err != nil {
			return err
		} else if l.Done && (s.rdma == nil || s.target != nil) { // discovery has receives enough
			return s.conn.Open(settingsOf(&s.params))
		} else if l.Done {
			return nil
		}
	}
}

func (s *targetSession) admit(l *login.Target) error {
	s.initiator, s.target = l.InitiatorName, s.server.find(l.TargetName)
	s.log = s.log.With("initiator", s.initiator)
	switch {
	case l.TargetName == "" && !slices.ContainsFunc(s.server.targets, s.mayUse):
		return login.Refuse(iscsi.NotAuthorized, "its address or its name is not allowed")
	case l.TargetName == "":
		return nil
	case s.target == nil:
		return login.Refuse(iscsi.NoSuchTarget, "it asks for the target %q", l.TargetName)
	case !s.mayUse(s.target):
		return login.Refuse(iscsi.NotAuthorized, "its address or its name is not allowed on %s", s.target.Name)
	}
	s.log = s.log.With("target", s.target.Name)
	return nil
}

func (s *targetSession) mayUse(t *target) bool {
	_, peer := s.conn.Addrs()
	return t.networks.AdmitsOn(s.conn.Kind(), peer.Addr()) && (len(t.initiators) == 0 || slices.Contains(t.initiators, s.initiator))
}

// sessionKey is what an initiator knows a session by.
type sessionKey struct {
	initiator string
	isid      [6]byte
	target    *target
}

// enter starts the session. One that it replaces must first have left the storage, or a write that the initiator has
// given up on could land on top of a later one.
func (s *targetSession) enter(ctx context.Context, l *login.Target) error {
	s.params, s.key, s.cid, s.tsih = l.Params, sessionKey{s.initiator, l.First.ISID, s.target}, l.First.CID, 1
	if s.target == nil {
		return nil
	}
	if s.window = mover.Window; s.rdma != nil {
		s.window = s.rdma.Window()
	}
	s.news = slices.Repeat([]scsi.Code{scsi.PowerOnOrReset}, len(s.target.Units))
	for {
		old, err := s.server.register(s, l.First.TSIH)
		if old == nil {
			return err
		}
		old.conn.Abort(errors.New("the initiator has logged in again"))
		select {
		case <-old.ended:
		case <-ctx.Done():
			return login.Refuse(iscsi.ServiceUnavailable, "the storage still has commands of its last session")
		}
	}
}

// register adds a session, or returns the one that is in its way.
func (s *Server) register(session *targetSession, joins uint16) (*targetSession, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch old := s.sessions[session.key]; {
	case joins != 0 && (old == nil || old.tsih != joins):
		return nil, login.Refuse(iscsi.NoSuchSession, "it asks to join a session that has ended")
	case joins != 0:
		return nil, login.Refuse(iscsi.TooManyConnections, "a session has one connection")
	case old != nil:
		return old, nil
	case len(s.sessions) >= s.maxSessions:
		return nil, login.Refuse(iscsi.NoResources, "there are %d sessions already", len(s.sessions))
	}
	s.lastTSIH = max(s.lastTSIH+1, 1)
	session.tsih, s.sessions[session.key] = s.lastTSIH, session
	return nil, nil
}

func (s *Server) unregister(session *targetSession) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sessions[session.key] == session {
		delete(s.sessions, session.key)
	}
}

// sessionsWhere returns those that are logged in to a target and pass a test.
func (s *Server) sessionsWhere(test func(*targetSession) bool) (list []*targetSession) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, session := range s.sessions {
		if test(session) {
			list = append(list, session)
		}
	}
	return list
}
