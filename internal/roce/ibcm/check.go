package ibcm

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/wire/mad"
)

// A connection's keep-alives are its QP's. But a program that moves its own QP can keep the connection after the QP
// has failed or gone, and still counts on DISCONNECTED if the peer is killed. Any other peer has a kernel to send
// that. A Verbena peer is asked here, with an MRA that is about no message, and it answers with an RTU.

// checkEvery is the longest time between two checks.
const checkEvery = 5 * time.Second

// checkLater sets the timer of a connection that has no QP to watch its peer.
func (id *ID) checkLater() {
	if id.state == established && id.qp == nil && id.attr.PeerIsVerbena && id.attr.KeepAlive > 0 {
		id.answered()
		id.m.Timers.Reset(&id.timer, id.m.Now()+min(id.attr.KeepAlive, checkEvery))
	}
}

func (id *ID) check() {
	mra := id.message(mad.MRA)
	mra.About = mad.AboutOther
	id.ask(mra, id.m.GiveUp)
}

func isCheck(msg *mad.Message) bool { return msg.Kind == mad.MRA && msg.About == mad.AboutOther }

func (id *ID) onCheck(mra *mad.Message) {
	if id.establish(); id.state == established {
		id.send(answer(mad.RTU, mra))
	}
}
