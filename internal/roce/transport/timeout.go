package transport

import (
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/roce/link"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/ib"
)

const (
	// Time alone does not show that a peer is dead, for this process may be the one that was stopped.
	minProbes = 4
	// A peer whose host reports it gone is given up on sooner than a silent one. The wait covers the moment in which
	// one process of that host takes over the UDP port from another.
	troubleGiveUp = time.Second
	// ethernetMTU is the path MTU that fits a link of 1500 bytes.
	ethernetMTU = 1024
)

// patience is the part of a requester that waits: for answers, for a receiver to become ready, and on an idle
// connection for a sign of life.
type patience struct {
	waitFrom   timer.Time // when the retransmission timer started
	stuckSince timer.Time // when oldest last moved, or became outstanding
	timeouts   int        // since then
	probeDue   bool
	stalled    bool // nothing has been answered since the last timeout

	notReady      uint64     // the packet that the last RNR NAK refused
	notReadyCount int        // RNR NAKs since the peer last carried anything out
	resumeAt      timer.Time // when the wait that it asked for ends, or 0

	heardAt timer.Time
	pinging bool // a keep-alive is unanswered
}

func (r *requester) heard(now timer.Time) {
	if r.heardAt, r.sinceHeard = now, 0; r.pinging {
		r.pinging, r.stalled = false, false
		r.progressed(now)
	}
}

func (r *requester) progressed(now timer.Time) { r.waitFrom, r.stuckSince, r.timeouts = now, now, 0 }

func (r *requester) deadline() timer.Time {
	switch {
	case r.resumeAt != 0:
		return r.resumeAt
	case r.next > r.oldest || r.pinging:
		base := r.rtt.timeout(r.waitFrom)
		return r.waitFrom + min(base<<min(r.timeouts, 16), max(r.env.GiveUp/10, r.rtt.smooth*2, time.Millisecond))
	case r.qp.Settings.KeepAlive > 0 && r.oldest == r.high:
		// A little early, so that those of many connections wake the process once and share system calls.
		due := r.heardAt + r.qp.Settings.KeepAlive
		return due - due%max(r.qp.Settings.KeepAlive/4, 1)
	}
	return timer.Never
}

func (r *requester) expire(now timer.Time) {
	switch {
	case r.resumeAt != 0: // an RNR NAK is an answer, so the peer has not been silent
		r.resumeAt = 0
		r.progressed(now)
	case r.next == r.oldest && r.qp.Settings.KeepAlive == 0: // it has just been turned off
		r.pinging = false
	case r.next == r.oldest && !r.pinging:
		r.pinging, r.probeDue, r.repairs = true, true, nil
		r.progressed(now)
	default:
		r.timedOut(now)
	}
}

func (r *requester) timedOut(now timer.Time) {
	if err := r.exhausted(now); err != nil {
		if r.qp.Sends.Len() > 0 {
			r.qp.FailSend(r.qp.Sends.Head(), driver.RetryExceeded, err)
		} else {
			r.qp.Fail(driver.EventQPFatal, driver.Because(driver.RetryExceeded, err))
		}
		return
	}
	r.timeouts++
	r.waitFrom, r.probeDue = now, true
	if r.next > r.oldest {
		r.qp.Stats.Timeouts++
		r.tally.Timeouts++
		r.stalled, r.wentBackAt, r.rtt.timed = true, 0, 0
		r.round++
		r.blame(&r.watch, r.likelyLost())
	}
}

// likelyLost guesses the first packet that a silent peer has missed. Those before it may only not have asked for an
// acknowledgement.
func (r *requester) likelyLost() uint64 {
	if suspect, ok := r.watch.Suspect(); ok {
		return max(r.oldest, unwrap(suspect, r.oldest))
	}
	return r.oldest
}

// exhausted returns why the peer is to be given up on, if it is.
func (r *requester) exhausted(now timer.Time) error {
	settings, waited := &r.qp.Settings, now-r.stuckSince
	if r.timeouts < minProbes {
		return nil
	}
	limit := max(r.env.GiveUp, time.Duration(settings.Retry+1)*ib.Timeout(settings.Timeout))
	// The report must be about the latest probe, and a live peer would have been heard since the earlier ones.
	why := r.env.Link.Trouble(r.route.To, settings.DestQP, r.waitFrom)
	switch {
	case why != nil && waited >= min(limit, troubleGiveUp) && now-r.heardAt >= min(limit, troubleGiveUp):
	case waited < limit || settings.Timeout == 0: // 0 asks never to give up
		return nil
	case now-r.heardAt < waited/2:
		why = errors.New("it sends packets but takes none of these; check both ends' first PSNs, and the MTU of the path")
	case r.mtu > ethernetMTU && !settings.PeerIsVerbena: // Linux accepts an MTU that its link cannot carry
		why = fmt.Errorf("its process or QP is gone or stopped, or the path drops UDP port 4791, or its link is too "+
			"small for the path MTU of %d; to wait longer, raise the give-up time", r.mtu)
	default:
		why = errors.New("its process or QP is gone or stopped, or the path drops UDP port 4791; " +
			"to wait longer, raise the give-up time")
	}
	return driver.ErrUnreachable.Errorf("QP %#x at %v did not answer in %v and %d tries: %w",
		settings.DestQP, r.route.To, waited.Round(time.Millisecond), r.timeouts+1, why)
}

// probe sends the oldest packet and the newest. If the peer was only slow, that costs two duplicates. If packets were
// lost, its answer says which. It reports false if the batch has no room.
func (r *requester) probe(now timer.Time, out *link.Batch) bool {
	if out.Room(int(r.mtu)) < 2 {
		return false
	}
	r.probeDue, r.waitFrom = false, now
	switch {
	case r.next > r.oldest:
		newest := r.next - 1
		if fetch := r.fetchAt(newest); fetch.end != 0 {
			newest = fetch.start
		}
		alone(r.resend(out, r.oldest))
		if newest > r.oldest && r.qp.State() == driver.StateRTS {
			alone(r.resend(out, newest))
		}
	case r.pinging:
		r.ping(out)
	}
	return true
}

// ping asks for an acknowledgement, with an empty WRITE that has an old PSN. Any responder acknowledges a duplicate
// without carrying it out.
func (r *requester) ping(out *link.Batch) {
	h := r.header(ib.WriteOnly, r.oldest-1)
	h.AckReq = true
	packet, _ := out.Add(&r.route, &h, 0)
	alone(packet)
}

func alone(p *link.Packet) {
	if p != nil {
		p.Alone = true
	}
}
