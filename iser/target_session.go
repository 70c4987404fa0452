package iser

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/internal/status"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/internal/wire/scsi"
	"github.com/verbena-rdma/verbena/iser/internal/login"
	"github.com/verbena-rdma/verbena/iser/internal/mover"
)

// targetSession is the target's end of a session, which has one connection. One goroutine owns it. Others, which
// include those that wait for the storage, give it work with post.
type targetSession struct {
	server       *Server
	portal, peer string
	conn         mover.Conn
	tcp          *mover.TCP // one of these two is conn
	rdma         *mover.RDMA
	log          *slog.Logger
	closing      chan struct{}
	ended        chan struct{} // closed when nothing of it is in the storage
	workers      sync.WaitGroup

	// These are fixed by the login.
	initiator string
	target    *target // nil for discovery
	key       sessionKey
	tsih, cid uint16
	params    login.Params
	window    int

	statSN, expCmdSN iscsi.SN
	header           iscsi.Header // of what is being sent, which would otherwise escape to the heap
	lastTransfer     uint32
	news             []scsi.Code // for each LUN, the unit attention that waits
	taskSet
	text     textExchange
	managing int   // task management functions that have not been answered
	silent   int   // ticks since the initiator was heard
	leaving  bool  // a logout waits for tasks to end
	farewell error // why it ends, after what is queued has gone
	totals   status.ISERTotals
	troubled time.Time // when a failure of the storage was last logged

	mu    sync.Mutex // guards inbox
	inbox []func()
}

func newTargetSession(server *Server, conn mover.Conn, portal string) *targetSession {
	_, peer := conn.Addrs()
	s := &targetSession{
		server: server, portal: portal, peer: address.Typed(conn.Kind(), peer), conn: conn, window: 1,
		closing: make(chan struct{}), ended: make(chan struct{}),
	}
	s.log, s.tasks = server.log.With("peer", s.peer), map[uint32]*task{}
	s.tcp, _ = conn.(*mover.TCP)
	s.rdma, _ = conn.(*mover.RDMA)
	return s
}

// post has the session's goroutine call a function, unless the session ends first.
func (s *targetSession) post(call func()) {
	s.mu.Lock()
	s.inbox = append(s.inbox, call)
	s.mu.Unlock()
	s.conn.Wake()
}

func (s *targetSession) close() {
	close(s.closing)
	s.conn.Close()
	s.workers.Wait()
	s.server.unregister(s)
	close(s.ended)
}

var errLoggedOut = errors.New("the initiator logged out")

func (s *targetSession) run() {
	level := slog.LevelInfo
	if s.target == nil {
		level = slog.LevelDebug
	}
	s.log.Log(context.Background(), level, "logged in")
	var ticker *time.Timer
	ticker = time.AfterFunc(s.server.timeout, func() {
		s.post(func() {
			s.tick()
			ticker.Reset(s.server.timeout)
		})
	})
	defer ticker.Stop()
	cause := s.serve()
	if !errors.Is(cause, errLoggedOut) && !errors.Is(cause, serving.ErrStopping) && (s.target != nil || s.farewell != nil) { // Linux ends discovery by hanging up
		level = slog.LevelWarn
	}
	s.log.Log(context.Background(), level, "session ended", "cause", cause, "commands", s.totals.Commands, "unanswered", len(s.tasks))
	if s.farewell != nil {
		s.conn.Linger(lastWord)
	}
}

func (s *targetSession) serve() error {
	var calls []func()
	for {
		s.mu.Lock()
		calls, s.inbox = s.inbox, calls[:0]
		s.mu.Unlock()
		for _, call := range calls {
			call()
		}
		clear(calls)
		for s.schedule(); s.farewell == nil; s.schedule() {
			pdu, err := s.conn.Next()
			if pdu == nil && err == nil {
				break
			} else if s.silent = 0; err == nil {
				err = s.handle(pdu)
			}
			if err != nil {
				s.fail(pdu, err)
			}
		}
		if s.farewell != nil {
			return s.farewell
		} else if err := s.conn.Wait(); err != nil {
			return err
		}
	}
}

// violation is a PDU that breaks the protocol. With no error recovery, it ends the session.
type violation struct {
	reason iscsi.Reason
	error
}

func violationf(reason iscsi.Reason, format string, args ...any) error {
	return &violation{reason, fmt.Errorf(format, args...)}
}

func (s *targetSession) fail(pdu *mover.PDU, err error) {
	var malformed *mover.Malformed
	var broken *violation
	if s.farewell = err; errors.As(err, &malformed) {
		s.reject(pdu, malformed.Reason)
	} else if errors.As(err, &broken) {
		s.reject(pdu, broken.reason)
	}
}

func (s *targetSession) handle(pdu *mover.PDU) error {
	switch pdu.Op {
	case iscsi.DataOut:
		return s.dataOut(pdu)
	case iscsi.SCSICommand, iscsi.TaskRequest, iscsi.NopOut, iscsi.TextRequest, iscsi.LogoutRequest:
	case iscsi.SNACK:
		s.reject(pdu, iscsi.SNACKRejected)
		return nil
	default:
		if pdu.Op.Known() || pdu.Op.FromTarget() {
			return violationf(iscsi.ProtocolError, "the initiator sent a %v", pdu.Op)
		}
		s.reject(pdu, iscsi.NotSupported)
		return nil
	}
	if !pdu.Immediate {
		if !s.inWindow(pdu.CmdSN) {
			return nil // the standard has it ignored
		} else if pdu.CmdSN != s.expCmdSN { // on one connection, the gap can never be filled
			return violationf(iscsi.ProtocolError, "the initiator sent command %d before command %d", pdu.CmdSN, s.expCmdSN)
		}
		s.expCmdSN++
	}
	switch {
	case pdu.Op == iscsi.TextRequest:
		return s.textRequest(pdu)
	case pdu.Op == iscsi.LogoutRequest:
		return s.logout(pdu)
	case pdu.Op == iscsi.NopOut && pdu.Tag != iscsi.NoTag:
		echo := pdu.Data[:min(len(pdu.Data), int(s.params.PeerSegment))]
		s.send(&iscsi.Header{Op: iscsi.NopIn, Flags: iscsi.Final, LUN: pdu.LUN, Tag: pdu.Tag, Transfer: iscsi.NoTag}, echo)
	case pdu.Op == iscsi.NopOut: // the answer to a ping
	case s.target == nil:
		return violationf(iscsi.ProtocolError, "the initiator sent a %v in a discovery session", pdu.Op)
	case pdu.Op == iscsi.SCSICommand:
		return s.command(pdu)
	default:
		s.manage(pdu)
	}
	return nil
}

// maxCmdSN never goes back: a command that takes a place in the window also moves expCmdSN on.
func (s *targetSession) maxCmdSN() iscsi.SN { return s.expCmdSN + iscsi.SN(s.window-s.windowed) - 1 }

func (s *targetSession) inWindow(n iscsi.SN) bool {
	return uint32(n-s.expCmdSN) < uint32(s.window-s.windowed)
}

// stamp returns a copy of a header with the sequence numbers, which is valid until the next call.
func (s *targetSession) stamp(given *iscsi.Header) *iscsi.Header {
	h := &s.header
	*h = *given
	h.StatSN, h.ExpCmdSN, h.MaxCmdSN = s.statSN, s.expCmdSN, s.maxCmdSN()
	switch {
	case h.Op == iscsi.DataIn && h.Flags&iscsi.HasStatus == 0:
		h.StatSN = 0
	case h.Op != iscsi.R2T && (h.Op != iscsi.NopIn || h.Tag != iscsi.NoTag):
		s.statSN++
	}
	return h
}

func (s *targetSession) send(h *iscsi.Header, data []byte) { s.conn.Send(s.stamp(h), data) }

func (s *targetSession) reject(pdu *mover.PDU, reason iscsi.Reason) {
	s.log.Debug("rejected a PDU", "opcode", pdu.Op, "reason", reason)
	s.send(&iscsi.Header{Op: iscsi.Reject, Flags: iscsi.Final, Code: uint8(reason), Tag: iscsi.NoTag}, pdu.Raw)
}

func (s *targetSession) newTransfer() uint32 {
	s.lastTransfer = (s.lastTransfer + 1) % iscsi.NoTag
	return s.lastTransfer
}

// tick counts, and reads no clock, so that a stall of this process is not held against the initiator.
func (s *targetSession) tick() {
	const pingAt, dropAt = 2, 5
	if s.totals.Commands == s.commandsAtTick {
		s.conn.Trim()
	}
	s.commandsAtTick = s.totals.Commands
	switch s.silent++; {
	case s.silent == dropAt:
		s.conn.Abort(fmt.Errorf("the initiator was silent for %v", (dropAt-1)*s.server.timeout))
	case s.silent == pingAt && s.target != nil: // in discovery, Linux has no receive posted for it
		s.send(&iscsi.Header{Op: iscsi.NopIn, Flags: iscsi.Final, Tag: iscsi.NoTag, Transfer: s.newTransfer()}, nil)
	}
}
