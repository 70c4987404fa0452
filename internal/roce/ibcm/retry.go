package ibcm

import (
	"cmp"
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/ib"
	"github.com/verbena-rdma/verbena/internal/wire/mad"
)

const (
	firstRepeat = 200 * time.Millisecond
	// Time alone does not show that a peer is dead, for this process may be the one that was stopped.
	minTries = 4
	// One refusal by the peer's host may fall in the moment when its UDP port changes hands.
	maxTroubles = 2
	// maxServiceTime bounds what an MRA can ask for.
	maxServiceTime = 2 * time.Minute
)

// retry repeats a message until it is answered.
type retry struct {
	asked           *mad.Message
	began, sentAt   timer.Time
	patience        time.Duration
	tries, troubles int

	heardAt   timer.Time    // when the wait began, or the last MRA came
	unheeded  int           // tries since then
	extension time.Duration // that the first MRA asked for
}

func (id *ID) ask(msg *mad.Message, patience time.Duration) {
	now := id.m.Now()
	id.retry = retry{asked: msg, began: now, heardAt: now, patience: patience}
	id.repeat(now)
}

func (id *ID) repeat(now timer.Time) {
	wait := min(firstRepeat<<min(id.tries, 2), id.patience/(2*minTries))
	id.sentAt = now
	id.tries++
	id.unheeded++
	id.m.Timers.Reset(&id.timer, now+max(wait, time.Millisecond))
	id.send(id.asked)
}

func (id *ID) answered() {
	id.asked = nil
	id.m.Timers.Remove(&id.timer)
}

// onMRA gives the peer the time that it asks for, as long as it lives. It shows that by answering each repeat with
// another MRA.
func (id *ID) onMRA(mra *mad.Message) {
	if isCheck(mra) {
		id.onCheck(mra)
	} else if id.state == requestSent || id.state == replySent {
		id.heardAt, id.unheeded, id.troubles = id.m.Now(), 0, 0
		id.extension = cmp.Or(id.extension, min(ib.Timeout(uint8(mra.ServiceTimeout)), maxServiceTime))
	}
}

func (id *ID) expire(now timer.Time) {
	switch id.state {
	case timeWait:
		if id.wasConnected {
			id.report(driver.CMEvent{Kind: driver.CMTimeWaitExit})
		}
		id.finish()
	case requestReceived:
		cause := driver.ErrUnreachable.Errorf("the request was not accepted or rejected within %v", acceptTime)
		id.refuse(mad.ReasonTimeout, nil, cause)
		id.report(driver.CMEvent{Kind: driver.CMUnreachable, Err: cause})
	case replyReceived:
		id.leave(driver.ErrUnreachable.Errorf("the program did not take the peer's reply within %v", acceptTime))
	case established:
		if id.asked == nil {
			id.check()
		} else {
			id.timedOut(now)
		}
	default:
		id.timedOut(now)
	}
}

func (id *ID) timedOut(now timer.Time) {
	why := id.m.Link.Trouble(id.remote.Addr(), mad.QP, id.sentAt)
	if why != nil {
		id.troubles++
	}
	switch {
	case why != nil && id.troubles >= maxTroubles:
	case id.extension > 0 && now-id.began >= id.patience+id.extension:
		why = errors.New("it asked for more time, and that has run out too")
	case now-id.heardAt < id.patience || id.unheeded < minTries:
		id.repeat(now)
		return
	case id.extension > 0:
		why = errors.New("it asked for more time, and then fell silent")
	case id.state == established:
		why = errors.New("its process is gone or stopped; to wait longer, raise the give-up time")
	default:
		why = errors.New("check that the peer is up and has RoCE v2, and that the path passes UDP port 4791 without NAT")
	}
	cause := driver.ErrUnreachable.Errorf("%v did not answer the %v in %v and %d tries: %w",
		id.remote.Addr(), id.asked.Kind, (now - id.began).Round(time.Millisecond), id.tries, why)
	if id.state == disconnectSent {
		id.cause = driver.ErrDisconnected.Errorf("%w; %v", id.cause, cause.Error())
		id.disconnected(id.cause)
	} else {
		id.leave(cause)
	}
}
