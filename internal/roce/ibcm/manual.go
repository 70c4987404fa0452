package ibcm

import (
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire/mad"
)

// Bind implements driver.Manual.
func (id *ID) Bind(port uint16) error {
	id.m.Device.Lock()
	defer id.m.Device.Unlock()
	if err := id.expect(idle, "bind"); err != nil {
		return err
	}
	return id.bind(port)
}

// QPAttr implements driver.Manual.
func (id *ID) QPAttr() (driver.QPAttr, error) {
	id.m.Device.Lock()
	defer id.m.Device.Unlock()
	if !id.attr.Path.Addr.IsValid() {
		return id.attr, driver.ErrInvalid.Errorf("the peer's QP is not known yet: the CM ID is %v", id.state)
	}
	return id.attr, nil
}

// Establish implements driver.Manual.
func (id *ID) Establish() error {
	id.m.Device.Lock()
	defer id.m.Device.Unlock()
	if err := id.expect(replyReceived, "establish"); err != nil {
		return err
	}
	id.send(answer(mad.RTU, id.request))
	id.request = nil
	id.connected(driver.CMEvent{})
	return nil
}

// awaitProgram shows a REP to the program, which is to make its QP ready.
func (id *ID) awaitProgram(rep *mad.Message) {
	event := offer(driver.CMReply, rep, rep.Private)
	kept := *rep
	kept.Private, id.request = nil, &kept
	id.answered()
	id.enter(replyReceived)
	id.m.Timers.Reset(&id.timer, id.m.Now()+acceptTime)
	id.report(event)
}

// watch follows a QP that the program moves itself, if there is one with that number. Some programs name a QP that
// has nothing to do with the connection.
func (id *ID) watch() {
	if qp := id.m.FindQP(id.own.Number); qp != nil && qp.Type() == id.own.Type && qp.OnFailure == nil {
		id.qp, qp.OnFailure = qp, id.onManualFailure
	}
}

// onManualFailure stands in for the peer's kernel, which would disconnect for a process that has died.
func (id *ID) onManualFailure(cause error) {
	if errors.Is(cause, driver.ErrUnreachable) {
		id.leave(cause)
	} else if id.qp != nil {
		id.qp.OnTraffic, id.qp = nil, nil
		id.checkLater()
	}
}

// awaitsListener reports whether a request that found no listener is to be repeated, since a server that is still
// connected on that port may be about to listen there again. perftest does so, and counts on its client being slower.
func (id *ID) awaitsListener() bool {
	const longest = 5 * time.Second
	if !id.manual || id.m.Now()-id.began >= min(id.patience/2, longest) {
		return false
	}
	for _, other := range id.m.ids {
		if other.state == established && other.remote == id.remote {
			return true
		}
	}
	return false
}
