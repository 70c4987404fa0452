package conformance

import (
	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/verbs"
)

var sharedQueueCases = []testCase{
	{"SRQ", sharedReceives},
	{"SRQLimit", sharedLimit},
	{"SRQLastWQE", lastWQE},
	{"SRQOutlivesItsCQs", sharedQueueOutlivesItsCQs},
}

// sharing returns the config for connections that share a new SRQ, which is full of receives with IDs from 0.
func (r *rig) sharing(depth, size int) (*cm.Config, []byte) {
	pd := must(r.server.NewPD())
	srq, mr := must(pd.NewSRQ(verbs.SRQConfig{Depth: depth, MaxSGE: 1})), must(pd.Allocate(depth*size, verbs.LocalWrite))
	for i := range depth {
		check(srq.PostRecv(verbs.RecvWR{ID: uint64(i), SGL: buffer{mr, mr.Bytes()}.part(i*size, size).sgl()}))
	}
	r.refused(srq.PostRecv(verbs.RecvWR{}), verbs.ErrQueueFull)
	return &cm.Config{PD: pd, QP: verbs.QPConfig{SRQ: srq}}, mr.Bytes()
}

// The messages are long and sent at once, so that their packets can interleave.
func sharedReceives(r *rig) {
	const clients, each, size = 3, 4, 300_000
	config, memory := r.sharing(clients*each, size)
	var senders, receivers [clients]*end
	var messages [clients]buffer
	for i := range clients {
		senders[i], receivers[i] = r.connect(nil, config)
		messages[i] = senders[i].buffer(size + each)
	}
	for n := range each {
		for i, a := range senders {
			a.post(verbs.SendWR{SGL: messages[i].part(n, size).sgl()})
		}
	}
	used := map[uint64]bool{}
	for i, b := range receivers {
		for n := range each {
			c := r.next(b.recvs)
			check(c.Err)
			equal(r, "the completion's QP", c.QP, b.qp.Number())
			equal(r, "the receive was used before", used[c.ID], false)
			used[c.ID] = true
			r.same("a message", memory[c.ID*size:][:size], messages[i].part(n, size).bytes)
		}
	}
	r.refused(receivers[0].qp.PostRecv(verbs.RecvWR{}), verbs.ErrInvalid, "SRQ")
	r.refused(config.QP.SRQ.Close(), verbs.ErrBusy)
	for _, b := range receivers {
		check(b.conn.Close())
	}
	check(config.QP.SRQ.Close())
}

// The failure of the QP marks a place among the events, which shows that none came too soon or twice.
func sharedLimit(r *rig) {
	config, _ := r.sharing(8, 1)
	srq := config.QP.SRQ
	r.refused(srq.SetLimit(9), verbs.ErrInvalid)
	check(srq.SetLimit(5))
	var id uint64
	for _, step := range []struct {
		messages int
		events   []verbs.EventKind
	}{
		{3, []verbs.EventKind{verbs.EventLastWQE}},
		{1, []verbs.EventKind{verbs.EventSRQLimit, verbs.EventLastWQE}},
		{2, []verbs.EventKind{verbs.EventLastWQE}},
	} {
		a, b := r.connect(nil, config)
		for range step.messages {
			a.do(verbs.SendWR{})
			b.received(id)
			id++
		}
		check(b.conn.Disconnect())
		for _, kind := range step.events {
			event := must(r.server.NextEvent(r.ctx))
			equal(r, "the event", event.Kind, kind)
			equal(r, "the event names the SRQ", event.SRQ == srq, kind == verbs.EventSRQLimit)
		}
	}
}

func lastWQE(r *rig) {
	config, _ := r.sharing(2, 1)
	leaving, left := r.connect(nil, config)
	a, b := r.connect(nil, config)
	check(leaving.conn.Disconnect())
	equal(r, "the event's QP", r.event(r.server, verbs.EventLastWQE).QP, left.qp)
	r.empty(left.recvs) // the receives stay for the other QP
	a.do(verbs.SendWR{})
	b.received(0)
}

// A server that closes a connection's CQ without polling it must get the SRQ's slots back.
func sharedQueueOutlivesItsCQs(r *rig) {
	config, _ := r.sharing(1, 1)
	for range 3 {
		a, b := r.connect(nil, config)
		a.do(verbs.SendWR{})
		a.settle(b)
		check(b.conn.Close())
		check(b.recvs.Close())
		check(config.QP.SRQ.PostRecv(verbs.RecvWR{}))
	}
}
