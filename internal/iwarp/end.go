package iwarp

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/inet"
	"github.com/verbena-rdma/verbena/internal/wire/rdmap"
)

// closeTime is the longest wait for the peer to close its side. A socket that was closed with something unread would
// be reset, and the peer could lose the last that was sent.
const closeTime = time.Second

var (
	errLocalDisconnect = driver.ErrDisconnected.Errorf("this end disconnected")
	errPeerDisconnect  = driver.ErrDisconnected.Errorf("the peer disconnected")
)

// Disconnect does nothing to a connection that has already ended.
func (c *conn) Disconnect() error {
	c.d.Lock()
	defer c.d.Unlock()
	if c.state != replySent && !c.wasConnected {
		return c.expect(established, "disconnect")
	}
	if c.state == replySent {
		c.establish()
	}
	c.end(errLocalDisconnect)
	return nil
}

func (c *conn) Close() error {
	c.d.Lock()
	defer c.d.Unlock()
	c.close(errLocalDisconnect)
	return nil
}

func (c *conn) close(cause error) {
	c.sink = nil
	switch c.state {
	case listening:
		c.closeSocket()
		fallthrough
	case idle, resolved, finished:
		c.finish()
	default:
		c.end(cause)
	}
}

// abandon ends a connection that was never made, for a fault of the peer's.
func (c *conn) abandon(format string, args ...any) {
	err := driver.ErrUnreachable.Errorf(format, args...)
	if c.state == stranger {
		c.d.Log(slog.LevelWarn, "connection refused", "peer", c.remote, "cause", err)
	}
	c.end(err)
}

// end ends whatever is under way, and tells the program.
func (c *conn) end(cause error) {
	if c.state >= closing {
		return
	}
	event := driver.CMEvent{Kind: driver.CMUnreachable, Err: cause}
	if _, rejected := errors.AsType[*driver.RejectError](cause); rejected {
		event.Kind = driver.CMRejected
	}
	switch c.state {
	case requestReceived:
		c.refuseRequest(nil)
	case established:
		event.Kind = driver.CMDisconnected
		c.d.Log(slog.LevelInfo, "disconnected", "local", c.local, "peer", c.remote, "cause", cause)
	}
	c.shut(cause)
	c.report(event)
}

// shut says the last word, flushes the QP and lets go of it.
func (c *conn) shut(cause error) {
	c.cause = cause
	if c.state != stranger {
		c.d.history.Add(timer.Now(), c.describe())
	}
	meant := errors.Is(cause, driver.ErrDisconnected) || errors.Is(cause, driver.ErrClosed)
	if c.state == established && !meant && c.termination == nil {
		c.termination = &rdmap.Termination{Cause: rdmap.LocalFailure}
	}
	if !c.peerEnded {
		c.sayLastWord()
	}
	if qp := c.qp; qp != nil {
		attached := qp.OnFailure != nil // if not, it is the QP that is ending the connection
		if e := c.d.endpoints[qp.Number()]; e != nil {
			e.conn = nil
		}
		if c.qp, qp.OnFailure, qp.Refuse = nil, nil, nil; attached {
			qp.Halt(cause)
		}
	}
	c.d.timers.Remove(&c.patience)
	if c.after(closeTime); c.peerSilent || !c.spoke || c.state == requestSent && c.termination == nil {
		c.d.timers.Reset(&c.timer, atOnce)
	}
	c.enter(closing)
	c.transmit()
}

func (c *conn) sayLastWord() {
	if c.verbena {
		c.acknowledge()
	}
	if t := c.termination; t != nil {
		c.add(&rdmap.Header{Opcode: rdmap.Terminate, Last: true, MSN: 1}, t.Append(nil))
	} else if c.verbena {
		c.signal(signalBye, 0)
	}
	c.flush()
}

func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}

// lost takes the end of the stream, or its error, with what had come of a frame.
func (c *conn) lost(err error, partial []byte) {
	if c.broken != 0 && c.broken != unix.EPIPE { // the send took the socket's error
		err = c.broken
	}
	c.recordFailedDial(err)
	c.record(inward, inet.PSH, partial)
	if errors.Is(err, io.EOF) {
		c.record(inward, inet.FIN, nil)
	} else {
		c.record(inward, inet.RST, nil)
	}
	switch c.peerEnded = true; {
	case c.state == closing:
	case c.state == requestSent:
		c.end(unanswered(err))
	case c.state != established:
		c.end(driver.ErrDisconnected.Errorf("the peer hung up before the connection was made (%v)", err))
	case len(partial) > 0:
		c.d.Tally.Truncated++
		c.dead(fmt.Errorf("the peer's stream ended %d bytes into an FPDU; it may have been killed", len(partial)))
	case !isHangUp(err):
		c.dead(fmt.Errorf("TCP lost the peer: %w", err))
	case c.verbena:
		c.dead(errors.New("the peer's socket closed without a disconnect; it has exited or was killed"))
	default:
		c.end(errPeerDisconnect)
	}
	c.release()
}

// dead fails the connection of a peer that is gone.
func (c *conn) dead(why error) {
	err := driver.ErrUnreachable.Errorf("%w", why)
	if sends := &c.qp.Sends; sends.Len() > 0 {
		c.qp.FailSend(sends.Head(), driver.RetryExceeded, err)
	} else {
		c.qp.Fail(driver.EventQPFatal, err)
	}
}

// violation ends the connection for a fault in what the peer sent.
func (c *conn) violation(t *rdmap.Termination, event driver.EventKind, err error) {
	if c.termination = cmp.Or(c.termination, t); c.state == established {
		c.qp.Fail(event, err)
	} else {
		c.abandon("%w", err)
	}
}

// release closes the socket of a connection that has ended. Only the reader may call it.
func (c *conn) release() {
	if c.state != closing {
		return
	}
	c.finishWriting()
	c.closeSocket()
	c.d.reader.forget(c)
	c.output, c.requester, c.responder, c.stash = output{}, requester{}, responder{}, nil
	if c.finish(); c.wasConnected {
		c.report(driver.CMEvent{Kind: driver.CMTimeWaitExit})
	}
}

func (c *conn) finish() {
	c.enter(finished)
	if c.d.timers.Remove(&c.timer); c.sink == nil {
		delete(c.d.conns, c)
	}
}
