package ibcm

import (
	"bytes"
	"cmp"
	"log/slog"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire/ib"
	"github.com/verbena-rdma/verbena/internal/wire/mad"
)

// The ports that are given out when the program names none.
const firstFreePort, freePorts = 32768, 28232

func (m *Manager) randomPort() uint16 { return firstFreePort + uint16(m.Device.Rand.IntN(freePorts)) }

// Resolve implements driver.ID. The source port only labels the connection, so unless it is bound it need not be unique.
func (id *ID) Resolve(to netip.AddrPort) error {
	m := id.m
	m.Device.Lock()
	defer m.Device.Unlock()
	if err := id.expect(idle, "resolve an address"); err != nil {
		return err
	}
	to = netip.AddrPortFrom(to.Addr().Unmap().WithZone(""), to.Port())
	mtu, err := m.Link.PathMTU(to.Addr())
	if err != nil {
		return err
	}
	id.local, id.remote, id.attr.MTU = netip.AddrPortFrom(m.Addr, cmp.Or(id.local.Port(), m.randomPort())), to, mtu
	id.enter(resolved)
	return nil
}

// Connect implements driver.ID.
func (id *ID) Connect(params driver.ConnParams) error {
	m := id.m
	m.Device.Lock()
	defer m.Device.Unlock()
	if err := cmp.Or(id.expect(resolved, "connect"), m.admit()); err != nil {
		return err
	}
	header := mad.IPHeader{Src: id.local, Dst: id.remote.Addr()}
	req := id.message(mad.REQ)
	req.ServiceID, req.PKey = mad.ServiceID(uint16(id.space), id.remote.Port()), ib.DefaultPKey
	req.Private = append(header.Append(nil), params.PrivateData...)
	if id.space == driver.Datagram {
		req.Kind = mad.SIDRREQ
	} else if err := id.describe(req, &params); err != nil {
		return err
	}
	if err := checkPrivate(params.PrivateData, req.Kind.PrivateSize()-mad.IPHeaderSize, "a connect request"); err != nil {
		return err
	}
	id.enter(requestSent)
	id.ask(req, m.GiveUp)
	return nil
}

func (m *Manager) admit() error {
	if most := m.Device.Caps().MaxConnections; m.connections >= most {
		return driver.ErrLimit.Errorf("the device has reached its limit of %d connections (MaxConnections); close some", most)
	}
	return nil
}

// describe fills in a REQ.
func (id *ID) describe(req *mad.Message, params *driver.ConnParams) error {
	const permissiveLID, hopLimit, maxRetries = 0xffff, 64, 15
	qp, err := id.checkQP(params)
	if err = cmp.Or(err, checkPrivate(params.PrivateData, MaxConnectData, "a connect request")); err != nil {
		return err
	}
	id.choose()
	id.propose(params, req)
	id.attach(qp)
	id.attr.Retry, id.attr.Path.TrafficClass, req.TrafficClass = params.Retry, id.own.TrafficClass, uint64(id.own.TrafficClass)
	if id.own.Type == driver.UC {
		req.Transport = mad.TransportUC
	}
	req.Retry, req.MTU, req.MaxRetries = uint64(params.Retry), mad.MTUCode(id.attr.MTU), maxRetries
	req.AckTimeout, req.LocalTimeout, req.RemoteTimeout = peerTimeout, peerTimeout, peerTimeout
	req.LocalLID, req.RemoteLID, req.HopLimit = permissiveLID, permissiveLID, hopLimit
	req.LocalGID, req.RemoteGID = id.m.Addr, id.remote.Addr()
	return nil
}

func (id *ID) onReply(rep *mad.Message) {
	rtu := answer(mad.RTU, rep)
	switch {
	case id.state == established && id.listener == nil: // the RTU was lost
		id.send(rtu)
		return
	case id.state == replyReceived:
		mra := answer(mad.MRA, rep)
		mra.About, mra.ServiceTimeout = mad.AboutREP, serviceTimeout
		id.send(mra)
		return
	case id.state >= timeWait && !id.wasConnected:
		id.m.onUnknown(id.remote.Addr(), rep)
		return
	case id.state != requestSent:
		return
	}
	id.peerNumber = uint32(rep.LocalID)
	if !id.m.claimPeer(id, rep) {
		id.send(rejection(rep, mad.ReasonStale))
		id.fail(driver.CMRejected, rejected(mad.ReasonStale, nil))
		return
	}
	if id.learn(rep); id.manual {
		id.awaitProgram(rep)
		return
	}
	if err := id.qp.Start(&id.attr); err != nil {
		id.send(rejection(rep, mad.ReasonNoResources))
		id.fail(driver.CMUnreachable, err)
		return
	}
	id.send(rtu)
	id.connected(offer(driver.CMEstablished, rep, rep.Private))
}

// connected reports the event, unless it is the zero value.
func (id *ID) connected(event driver.CMEvent) {
	id.enter(established)
	id.answered()
	if id.wasConnected = true; id.qp != nil {
		id.qp.OnTraffic = nil
	}
	id.checkLater()
	event.Type, event.InitiatorDepth, event.ResponderResources = id.own.Type, id.attr.InitiatorDepth, id.attr.ResponderResources
	id.m.Device.Log(slog.LevelDebug, "connected", "local", id.local, "peer", id.remote, "mtu", id.attr.MTU)
	if event.Kind != 0 {
		id.report(event)
	}
}

func (id *ID) onLookupReply(rep *mad.Message) {
	if id.state != requestSent {
		return
	}
	if status := mad.SIDRStatus(rep.Reason); status != mad.SIDRSuccess {
		id.fail(driver.CMRejected, rejected(status.Reason(), rep.Private))
		return
	}
	event := offer(driver.CMEstablished, rep, rep.Private)
	event.Type = driver.UD
	id.report(event)
	id.finish()
}

func rejected(reason mad.Reason, private []byte) error {
	return &driver.RejectError{Reason: int(reason), Meaning: reason.String(), PrivateData: bytes.Clone(private)}
}

func (id *ID) onReject(rej *mad.Message) {
	reason := mad.Reason(rej.Reason)
	switch id.state {
	case requestSent:
		if reason == mad.ReasonInvalidMTU && id.retryWithMTU(rej) || reason == mad.ReasonInvalidServiceID && id.awaitsListener() {
			return
		}
		fallthrough
	case replyReceived, requestReceived, replySent:
		id.fail(driver.CMRejected, rejected(reason, rej.Private))
	case established, disconnectSent:
		if rej.About != mad.AboutREQ { // that is a late answer to an earlier copy of the request
			id.disconnected(driver.ErrDisconnected.Errorf("the peer withdrew: %w", rejected(reason, rej.Private)))
		}
	}
}

// retryWithMTU asks again, with the smaller MTU that a REJ names.
func (id *ID) retryWithMTU(rej *mad.Message) bool {
	mtu := mad.MTUBytes(rej.Info >> 60)
	if rej.InfoLength == 0 || mtu == 0 || mtu > id.attr.MTU {
		return false
	}
	if mtu < id.attr.MTU { // otherwise it answers a repeat of the first request
		id.attr.MTU, id.asked.MTU = mtu, mad.MTUCode(mtu)
		id.ask(id.asked, id.m.GiveUp)
	}
	return true
}
