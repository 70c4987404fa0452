package shm

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/racesync"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/timer"
)

// passBytes is how much a connection moves each way before the others have a turn.
const passBytes = 256 << 10

// conn moves the work of one QP through a segment. The device's lock guards it. What hasNews reads is written only
// with Device.polling held as well.
type conn struct {
	d          *Device
	id         *ID
	qp         *soft.QP
	segment    *segment
	mine, peer *board
	closed     bool

	// The peer's board, as last read.
	seenRequests, seenResponses, seenStalls uint64

	hot      bool // it is polled, or is about to be
	armed    bool // the peer has been asked to ring
	more     bool // it has work that no news will announce
	activeAt timer.Time

	requester
	responder
	watch
}

// The ends of a connection, as they index a segment.
const dialer, acceptor = 0, 1

func newConn(id *ID, s *segment, end int) *conn {
	c := &conn{d: id.d, id: id, qp: id.qp, segment: s, mine: &s.boards[end], peer: &s.boards[1-end], armed: true}
	asks, answers, asked, answered := &s.requests[end], &s.responses[end], &s.requests[1-end], &s.responses[1-end]
	c.requestsOut = newWriter(asks.slots[:], &asks.bulk, bytesOf(asks))
	c.responsesOut = newWriter(answers.slots[:], &answers.bulk, bytesOf(answers))
	c.requestsIn.lane = lane{slots: asked.slots[:], bulk: &asked.bulk}
	c.responsesIn.lane = lane{slots: answered.slots[:], bulk: &answered.bulk}
	c.current = c.qp.Sends.Head()
	c.timer.Fire, c.stallTimer.Fire = c.look, c.stallOver
	c.rest(c.d.time())
	c.qp.SetExpress(c)
	return c
}

// hasNews reports whether serve may have something to do.
func (c *conn) hasNews() bool {
	return c.requestsIn.approach() || c.more || c.peer.requests.Load() != c.seenRequests || c.responsesIn.ready() ||
		c.peer.responses.Load() != c.seenResponses || c.peer.stalls.Load() != c.seenStalls
}

// serve does a bounded amount of work, and reports whether there was any. If the caller is patient, a few requests
// are not acknowledged yet, since the program's answer to them will do that.
func (c *conn) serve(patient bool) bool {
	const tellPromptly = 4
	before, arrived := c.progress, c.requestsIn.next
	c.more = false
	c.readBoard()
	if c.responsesIn.ready() {
		c.takeResponses(passBytes)
	}
	c.takeRequests()
	if c.current != c.qp.Sends.Tail() {
		c.transmit()
	}
	switch untold := c.requestsIn.next - c.requestsIn.told; {
	case c.closed:
	case patient && c.requestsIn.next != arrived && untold < tellPromptly:
		c.more = true
	case untold > 0:
		c.tellRequests()
	}
	if c.progress == before {
		return false
	}
	if !c.ticking && !c.closed {
		c.startTicking()
	}
	return true
}

func (c *conn) readBoard() {
	if c.closed {
		return
	}
	// The stalls come first, since the peer may count one and then take the request.
	if stalls := c.peer.stalls.Load(); stalls != c.seenStalls {
		c.noteStalls(stalls)
	}
	if taken := c.peer.responses.Load(); taken != c.seenResponses {
		c.seenResponses = taken
		c.progress++
		if !c.responsesOut.free(taken) {
			c.garbled("it takes %d responses of %d", taken, c.responsesOut.next)
		}
	}
	if taken := c.peer.requests.Load(); taken != c.seenRequests {
		c.seenRequests = taken
		racesync.Order()
		c.acknowledged(taken)
	}
}

func (c *conn) tellRequests() { c.tell(&c.mine.requests, &c.requestsIn) }

func (c *conn) tell(word *atomic.Uint64, of *reader) {
	of.told = of.next
	racesync.Order()
	word.Store(of.next)
	c.alertPeer()
}

// alertPeer follows whatever the peer must see. The peer sets alert and then looks, so one of the two sees the other.
func (c *conn) alertPeer() {
	if c.peer.alert.Load() == 0 && c.peer.alert.Swap(1) == 0 {
		c.id.signal(bell)
	}
}

// arm asks the peer to ring for its next news, or not to.
func (c *conn) arm(on bool) {
	if on {
		c.mine.alert.Store(0)
	} else if c.armed {
		c.mine.alert.Store(1)
	}
	c.armed = on
}

// drain takes the last answers of a peer that has left.
func (c *conn) drain() {
	c.readBoard()
	c.takeResponses(2 * bulkSize)
	// A request carries an acknowledgement too. The request itself is dropped: its sender has flushed it.
	if p := new(piece); !c.closed && c.requestsIn.ready() && c.requestsIn.read(p) {
		c.acknowledgedUpTo(p.taken)
	}
}

// stop ends the connection's use of its QP. The segment stays mapped until no poller can be looking at it.
func (c *conn) stop() {
	if c.closed {
		return
	}
	c.closed = true
	c.qp.SetExpress(nil)
	racesync.Order()
	c.mine.requests.Store(c.requestsIn.next)
	c.d.timers.Remove(&c.timer)
	c.d.timers.Remove(&c.stallTimer)
	c.d.heat(c)
	c.d.attention.Store(true)
}

var errGarbled = errors.New("the memory shared with the peer was overwritten; look for a stray write in either program")

// garbled ends a connection whose segment holds what no peer would write.
func (c *conn) garbled(format string, args ...any) {
	if c.closed {
		return
	}
	c.d.Tally.Malformed++
	c.id.farewell = garbage
	c.abandon(driver.BadResponse, fmt.Errorf("%w: %s", errGarbled, fmt.Sprintf(format, args...)))
}

// abandon fails the oldest request, or if there is none, the QP.
func (c *conn) abandon(status driver.Status, err error) {
	switch {
	case c.closed:
	case c.qp.Sends.Len() > 0:
		c.qp.FailSend(c.qp.Sends.Head(), status, err)
	default:
		c.qp.Fail(driver.EventQPFatal, driver.Because(status, err))
	}
}
