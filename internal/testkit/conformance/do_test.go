package conformance

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/internal/testkit/must"
	"github.com/verbena-rdma/verbena/verbs"
)

// start runs Do on a goroutine, and returns the function that waits for its error.
func (e *end) start(ctx context.Context, wr verbs.SendWR) func() error {
	wait := background(func() (any, error) { return nil, e.qp.Do(ctx, wr) })
	return func() error { return errorOf(wait()) }
}

// stall starts a SEND for which the peer has no receive, and waits until it is posted.
func (e *end) stall(ctx context.Context) func() error {
	before := e.qp.Status().SendQueued
	wait := e.start(ctx, verbs.SendWR{SGL: e.buffer(64).sgl()})
	e.r.eventually("the SEND is posted", func() bool { return e.qp.Status().SendQueued > before })
	return wait
}

// onStallingFabrics runs a test where a SEND waits for its receive. On iWARP it completes as it leaves.
func onStallingFabrics(t *testing.T, run func(*rig)) {
	t.Parallel()
	onEach(t, named("roce", "shm"), run)
}

// named returns some of the fabrics, for tests that take a second on each.
func named(names ...string) []fabric {
	return slices.DeleteFunc(slices.Clone(fabrics), func(f fabric) bool { return !slices.Contains(names, f.name) })
}

const fewSlots = 4

// oneCQ returns the config of an end whose sends and receives complete to one CQ, and whose send queue has fewSlots.
func (r *rig) oneCQ(depth int) *cm.Config {
	cq := must.Get(r.client.NewCQ(depth))
	return &cm.Config{QP: verbs.QPConfig{SendCQ: cq, RecvCQ: cq, SendDepth: fewSlots}}
}

// More goroutines than slots use two QPs of one CQ, while the program posts and waits on that CQ too.
func TestDoSharesItsCQ(t *testing.T) {
	onEveryFabric(t, func(r *rig) {
		const goroutines, rounds, messages, size = 12, 10, 40, 512
		config := r.oneCQ(256)
		a, b := r.connect(config, nil)
		a2, b2 := r.connect(config, nil)
		a.receiveEmpty(messages)

		var waits []func() (any, error)
		for i := range goroutines {
			from, to := a, b
			if i%2 == 1 {
				from, to = a2, b2
			}
			source, sink, remote := from.buffer(size), from.buffer(size), to.buffer(size).remote()
			waits = append(waits, background(func() (any, error) {
				for round := range rounds {
					source.bytes[0] = byte(round)
					request := write(source, remote)
					request.Unsignaled = true
					must.Do(from.qp.Do(r.ctx, request))
					must.Do(from.qp.Do(r.ctx, read(sink, remote)))
					if !bytes.Equal(sink.bytes, source.bytes) {
						return nil, errors.New("Do returned before its READ was complete")
					}
				}
				return nil, nil
			}))
		}
		for range messages {
			must.Do(b.qp.Do(r.ctx, verbs.SendWR{}))
		}
		for id := range uint64(messages) {
			equal(r, "the operation", a.received(id).Op, verbs.OpRecv)
		}
		for _, wait := range waits {
			must.Get(wait())
		}
		r.empty(a.sends)
	})
}

func TestDoAllocatesNothing(t *testing.T) {
	onEach(t, named("roce", "iwarp", "shm"), func(r *rig) {
		a, b := r.pair()
		local, remote := a.buffer(64), b.buffer(64).remote()
		round := func() {
			must.Do(a.qp.Do(r.ctx, verbs.SendWR{Op: verbs.OpWrite, SGL: []verbs.SGE{local.mr.SGE(local.bytes)}, Remote: remote}))
		}
		equal(r, "the allocations in a Do", testing.AllocsPerRun(300, round), 0)
	})
}

func TestDoWaitsForTheSlotsThatPostSendTook(t *testing.T) {
	onEveryFabric(t, func(r *rig) {
		a, b := r.connect(r.oneCQ(64), nil)
		request := write(a.buffer(8), b.buffer(8).remote())
		for request.ID = 0; request.ID < fewSlots; request.ID++ {
			a.post(request)
		}
		must.Do(a.qp.Do(r.ctx, request))
		for id := range uint64(fewSlots) {
			r.expect(a.sends, id, verbs.Success)
		}
		r.empty(a.sends)
	})
}

func TestDoReturnsTheErrorOfThePostOrOfTheCompletion(t *testing.T) {
	onEveryFabric(t, func(r *rig) {
		a, b := r.pair()
		ended, cancel := context.WithCancel(r.ctx)
		cancel()
		r.refused(a.qp.Do(ended, verbs.SendWR{}), context.Canceled)
		r.refused(a.qp.Do(r.ctx, verbs.SendWR{Inline: make([]byte, 1<<20)}), verbs.ErrInvalid)
		part := must.Get(b.buffer(16).remote().Part(0, 7))
		r.refused(a.qp.Do(r.ctx, write(a.buffer(8), part)), verbs.ErrInvalid)
		r.refused(a.qp.Do(r.ctx, read(a.buffer(8), part)), verbs.ErrInvalid)
		equal(r, "the slots taken", a.qp.Status().SendQueued, 0)

		closed := b.bufferWith(8, verbs.LocalWrite)
		if err := a.qp.Do(r.ctx, read(a.buffer(8), closed.remote())); !r.iWARPCard() || err == nil {
			r.refused(err, verbs.RemoteAccessError)
		}
		must.Do(a.conn.Close())
		r.refused(a.qp.Do(r.ctx, verbs.SendWR{}), verbs.ErrClosed)
	})
}

func TestDoKeepsNoMoreThanTheCQHolds(t *testing.T) {
	onEveryFabric(t, func(r *rig) {
		a, b := r.connect(r.oneCQ(8), nil)
		request := write(a.buffer(8), b.buffer(8).remote())
		depth := uint64(a.sends.Depth())
		for request.ID = 0; request.ID < depth; request.ID++ {
			a.post(request)
			must.Do(a.qp.Do(r.ctx, request))
		}
		a.post(request)
		_ = a.qp.Do(r.ctx, request) // it succeeds if the poll that overruns has its completion too
		for id := range depth {
			r.expect(a.sends, id, verbs.Success)
		}
		r.refused(errorOf(a.sends.Poll(make([]verbs.Completion, 1))), verbs.ErrOverrun, depth)
	})
}

func TestAWaitingDoWakesOthersForTheirCompletions(t *testing.T) {
	onStallingFabrics(t, func(r *rig) {
		const messages = 20
		a, b := r.connect(r.oneCQ(64), nil)
		stalled := a.stall(r.ctx)
		a.receiveEmpty(2 * messages)
		for id := range uint64(messages) {
			received := background(func() (verbs.Completion, error) { return r.next(a.recvs), nil })
			b.do(verbs.SendWR{})
			equal(r, "the receive", must.Get(received()).ID, id)
		}
		for id := range uint64(messages) {
			must.Do(a.recvs.Arm(false))
			r.empty(a.recvs)
			b.do(verbs.SendWR{})
			r.await("a notice", a.recvs.Notices())
			a.received(messages + id)
		}
		b.receive(0, b.buffer(64))
		must.Do(stalled())
	})
}

func TestACancelledDoSparesAConnectionThatMoves(t *testing.T) {
	onStallingFabrics(t, func(r *rig) {
		a, b := r.pair()
		ctx, cancel := context.WithCancel(r.ctx)
		stalled := a.stall(ctx)
		began := time.Now()
		cancel()
		b.receive(0, b.buffer(64))
		if err := stalled(); err != nil {
			r.refused(err, context.Canceled)
			equal(r, "the host was too slow for the second of grace", time.Since(began) >= time.Second, true)
			return
		}
		equal(r, "the message's length", b.received(0).Length, 64)
	})
}

func TestACancelledDoTakesBackTheMemoryOfAStuckRequest(t *testing.T) {
	onStallingFabrics(t, func(r *rig) {
		a, _ := r.connect(&cm.Config{QP: verbs.QPConfig{SendDepth: 2}}, nil)
		ctx, cancel := context.WithCancelCause(r.ctx)
		first := a.stall(ctx)
		second := a.stall(r.ctx)

		// One that has no slot yet goes at once, and harms nothing.
		soon, stop := context.WithTimeout(r.ctx, time.Millisecond)
		defer stop()
		r.refused(a.qp.Do(soon, verbs.SendWR{}), context.DeadlineExceeded)
		equal(r, "the state", a.qp.Status().State, verbs.StateRTS)

		cause := errors.New("the caller left")
		cancel(cause)
		err := first()
		r.refused(err, cause)
		r.refused(err, verbs.Flushed)
		r.refused(second(), verbs.Flushed)
		equal(r, "the state", a.qp.Status().State, verbs.StateError)
		equal(r, "the slots taken", a.qp.Status().SendQueued, 0)
		r.await("the connection's end", a.conn.Done())
		r.empty(a.sends)
	})
}

// A READ waits behind the SEND before it, on iWARP too.
func TestAStuckReadNeverLandsAfterDoReturns(t *testing.T) {
	t.Parallel()
	for _, f := range named("roce-wire", "iwarp") {
		t.Run(f.name, func(t *testing.T) {
			t.Parallel()
			withRig(t, f.open, func(r *rig) {
				a, b := r.pair()
				sink := a.buffer(64)
				a.post(verbs.SendWR{Unsignaled: true})
				ctx, cancel := context.WithCancel(r.ctx)
				stalled := a.start(ctx, read(sink, b.buffer(64).remote()))
				r.eventually("the READ is posted", func() bool { return a.qp.Status().SendQueued == 2 })
				cancel()
				r.refused(stalled(), context.Canceled)
				mine := r.fill(sink.bytes)
				b.receive(0)
				r.await("the end of the peer's connection", b.conn.Done())
				r.same("the buffer", sink.bytes, mine)
			})
		})
	}
}

func TestDoEndsWithItsQP(t *testing.T) {
	onStallingFabrics(t, func(r *rig) {
		for _, way := range []struct {
			end  func(*end) error
			want []error // any of them
		}{
			{func(e *end) error { return e.qp.Close() }, []error{verbs.ErrClosed}},
			{func(e *end) error { return e.qp.Modify(verbs.StateReset, verbs.QPAttr{}) }, []error{verbs.ErrInvalid}},
			{func(e *end) error { return e.conn.Close() }, []error{verbs.ErrClosed, verbs.Flushed}},
			{func(*end) error { return r.client.Close() }, []error{verbs.ErrClosed, verbs.Flushed}},
		} {
			a, _ := r.connect(&cm.Config{QP: verbs.QPConfig{SendDepth: 3}}, nil)
			waits := []func() error{a.stall(r.ctx), a.stall(r.ctx)}
			a.post(verbs.SendWR{ID: 7})
			waits = append(waits, a.start(r.ctx, verbs.SendWR{}), a.start(r.ctx, verbs.SendWR{})) // these have no slot
			must.Do(way.end(a))
			for _, wait := range waits {
				err := wait()
				if !slices.ContainsFunc(way.want, func(want error) bool { return errors.Is(err, want) }) {
					r.Errorf("got %v, want one of %v", err, way.want)
				}
			}
			left := make([]verbs.Completion, 8)
			n, _ := a.sends.Poll(left)
			for _, c := range left[:n] {
				equal(r, "a completion that is left", c.ID, 7)
			}
		}
	})
}

func TestDoStopsItsRequestIfThePollFails(t *testing.T) {
	for name, rules := range map[string][]string{
		"flushed": {"fail:call=poll_cq,nth=1"},
		"dead CQ": {"fail:call=poll_cq"},
	} {
		onEach(t, []fabric{{name, roceOn(anyLoopback, with(rules...))}}, func(r *rig) {
			a, _ := r.pair()
			err := a.qp.Do(r.ctx, verbs.SendWR{SGL: a.buffer(64).sgl()})
			equal(r, "Do failed in time", err != nil && r.ctx.Err() == nil, true)
			equal(r, "the state", a.qp.Status().State, verbs.StateError)
			n, _ := a.sends.Poll(make([]verbs.Completion, 1))
			equal(r, "the completions left", n, 0)
		})
	}
}
