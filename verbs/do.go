package verbs

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/core/driver"
)

// cancelGrace is how long a posted request may still take once its context has ended. A request on a healthy
// connection needs far less, so one caller's cancellation does not end a connection that others share.
const cancelGrace = time.Second

// Do posts one request and waits for it to complete. It returns the error of the post or of the completion. When it
// returns, for whatever reason, the request's memory is the caller's again. The request's ID and Unsignaled are not
// used. libibverbs has no such call.
//
// A request that would go past the end of its Remote fails with ErrInvalid, and is not posted. A Length of 0 sets no end.
//
// Any number of goroutines may call Do at once, on one QP or on several that share a CQ. If the send queue is full, Do
// waits for a slot. Poll and Wait never return the completion of such a request, and return all others as before and
// in their order. Those others count against the CQ's depth until then, but Do may free their slots sooner.
//
// If the context ends before the post, nothing is posted. A posted request cannot be withdrawn, so Do gives it one more
// second, and returns its outcome if it completes. Otherwise Do moves the QP to StateError, which flushes all of the
// QP's work, and returns an error that matches the context's cause. The request may or may not have reached the peer.
func (qp *QP) Do(ctx context.Context, request SendWR) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err := request.checkRemote(); err != nil {
		return err
	}
	turns := qp.doTurns()
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	w := newWaiter(qp)
	defer w.recycle()
	r := qp.config.SendCQ.startRouting()
	if err := qp.postWhenFree(ctx, r, w, &request); err != nil {
		return err
	}
	ended, err := r.await(w, ctx.Done())
	switch {
	case ended:
		return w.err
	case err != nil:
		return qp.abandon(r, w, err)
	}
	return qp.awaitCancelled(r, w, context.Cause(ctx))
}

// checkRemote keeps a request within a [Remote.Part]. The peer cannot, since it knows only the whole range of its key.
func (wr *SendWR) checkRemote() error {
	size := uint64(8)
	switch wr.Op {
	case OpWrite, OpWriteImm, OpRead:
		size = uint64(len(wr.Inline))
		for _, entry := range wr.SGL {
			size += uint64(entry.Length)
		}
	case OpCompareSwap, OpFetchAdd, OpAtomicWrite:
	default:
		return nil
	}
	if wr.Remote.Length != 0 && size > uint64(wr.Remote.Length) {
		return driver.ErrInvalid.Errorf("the request has %d bytes, and its Remote only %d", size, wr.Remote.Length)
	}
	return nil
}

// doTurns returns the semaphore that admits as many calls of Do as the send queue has slots.
func (qp *QP) doTurns() chan struct{} {
	qp.doing.Lock()
	defer qp.doing.Unlock()
	if qp.turns == nil {
		qp.turns = make(chan struct{}, qp.config.SendDepth)
	}
	return qp.turns
}

// postWhenFree posts a request for a waiter. The queue can be full only of slots that PostSend has taken, and then any
// completion may free one.
func (qp *QP) postWhenFree(ctx context.Context, r *router, w *waiter, request *SendWR) error {
	request.Unsignaled = false
	for ctx.Err() == nil {
		epoch, err := qp.postFor(r, w, request)
		if !errors.Is(err, ErrQueueFull) {
			return err
		}
		r.expectSlot(w, epoch)
		ended, err := r.await(w, ctx.Done())
		if !ended {
			r.forget(w)
		}
		if err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// postFor tries the post once. It also returns the router's epoch before that.
func (qp *QP) postFor(r *router, w *waiter, request *SendWR) (epoch uint64, err error) {
	qp.doing.Lock()
	defer qp.doing.Unlock()
	epoch = r.expect(w)
	request.ID = w.id
	if err = qp.PostSend(*request); err != nil {
		r.forget(w)
		return epoch, errors.Unwrap(err) // the PostError's index and ID mean nothing to the caller
	}
	return epoch, nil
}

// awaitCancelled waits for a posted request whose context has ended, and flushes it if it takes too long.
func (qp *QP) awaitCancelled(r *router, w *waiter, cause error) error {
	for flushed := false; ; flushed = true {
		grace, cancel := context.WithTimeout(context.Background(), cancelGrace)
		ended, err := r.await(w, grace.Done())
		cancel()
		if !ended && err == nil { // whoever was to poll may have had no processor
			err = r.drain()
			ended = w.hasEnded()
		}
		switch {
		case !ended && err != nil:
			return fmt.Errorf("%w, and then the CQ failed: %w", cause, qp.abandon(r, w, err))
		case ended && w.err != nil && flushed:
			return fmt.Errorf("%w, and the request had not completed %v later, so its QP was flushed: %w", cause, cancelGrace, w.err)
		case ended:
			return w.err
		}
		qp.flush()
	}
}

// abandon takes back the memory of a request whose CQ could not be polled, and returns that error.
func (qp *QP) abandon(r *router, w *waiter, err error) error {
	qp.flush()
	_ = r.drain() // if it was only that poll that failed, this one takes the flushed completion
	r.orphan(w)
	return err
}

// flush makes the device let go of all the QP's requests. A QP that cannot be moved to the error state is closed.
func (qp *QP) flush() {
	if qp.Modify(StateError, QPAttr{}) != nil {
		_ = qp.Close()
	}
}

// discard runs a call that empties the send queue with no completions. If it succeeds, each Do that waits fails.
func (qp *QP) discard(call func() error, kind *driver.Kind, what string) error {
	qp.doing.Lock()
	defer qp.doing.Unlock()
	err := call()
	if err == nil && qp.turns != nil {
		qp.config.SendCQ.startRouting().failAll(qp, kind.Errorf("the QP was %s before the request completed", what))
	}
	return err
}
