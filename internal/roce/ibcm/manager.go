// Package ibcm is the InfiniBand connection manager, with IP addressing.
//
// Like the transport it has no socket and no clock. A connection goes REQ, REP, RTU, and ends with DREQ, DREP and a
// short time-wait. Whoever waits for an answer repeats its message, and every wait has an end. A datagram service is
// looked up with SIDR REQ and SIDR REP.
package ibcm

import (
	"io"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/roce/link"
	"github.com/verbena-rdma/verbena/internal/secret"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/mad"
)

// The room for a program's private data.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

// GUIDPrefix starts the GUID of every Verbena device: a locally administered identifier that spells "VBN". It is how
// two of them know each other, without anything that another peer would have to ignore.
const GUIDPrefix = 0x02_56_42_4e

// NewGUID returns a GUID for the device in a slot of its address.
func NewGUID(slot uint8, source *rand.Rand) uint64 {
	return GUIDPrefix<<32 | uint64(slot)<<24 | uint64(source.Uint32()>>8)
}

// SlotOf returns the slot that a GUID was made for.
func SlotOf(guid uint64) uint8 { return uint8(guid >> 24) }

func isVerbena(guid uint64) bool { return guid>>32 == GUIDPrefix }

// Host is what a Manager needs from its device. Its functions are called with the device's lock held.
type Host struct {
	Device *soft.Device
	Link   link.Link
	Timers *timer.Set
	Addr   netip.Addr
	GUID   uint64
	Slot   uint8 // the top byte of every communication ID
	GiveUp time.Duration
	Now    func() timer.Time
	Send   func(to netip.Addr, m *mad.Message)
	// FindQP returns the device's QP with a number, or nil.
	FindQP func(number uint32) *soft.QP
	// Claim reserves a service ID among the devices that share Addr. It may be nil.
	Claim func(service uint64) (io.Closer, error)
	// Ended is told, once, why a connection or an attempt at one is over, while the ID still has its QP. It may be nil.
	Ended func(id *ID)
}

type remoteID struct {
	addr netip.Addr
	id   uint32
}

type remoteQP struct {
	addr     netip.Addr
	guid, qp uint64
}

// Manager is the connection manager of one device. The device's lock guards it and its IDs.
type Manager struct {
	Host
	numbers  *secret.Sequence
	ids      map[uint32]*ID   // that are open, or that the peer may still ask about
	bound    map[uint64]*ID   // by service ID
	requests map[remoteID]*ID // the passive ends, to recognise a repeated request
	peers    map[remoteQP]*ID // the live connections, to recognise a stale one

	connections, halfOpen int
	leaving               int           // IDs that wait for a DREP
	left                  chan struct{} // closed when leaving falls to 0, if anybody asked
}

// New returns a manager.
func New(host Host) *Manager {
	return &Manager{
		Host: host, numbers: secret.NewSequence(24, host.Device.Rand),
		ids: map[uint32]*ID{}, bound: map[uint64]*ID{}, requests: map[remoteID]*ID{}, peers: map[remoteQP]*ID{},
	}
}

// NewID implements driver.Device.
func (m *Manager) NewID(space driver.PortSpace, sink func(driver.CMEvent)) (driver.ID, error) {
	m.Device.Lock()
	defer m.Device.Unlock()
	if space != driver.Connected && space != driver.Datagram {
		return nil, driver.ErrUnsupported.Errorf("port space %#04x is not supported", uint16(space))
	}
	if err := m.Device.Usable(); err != nil {
		return nil, err
	}
	id, err := m.newID(space, sink)
	if err != nil {
		return nil, err
	}
	return id, nil
}

func (m *Manager) newID(space driver.PortSpace, sink func(driver.CMEvent)) (*ID, error) {
	const maxIDs = 1 << 20
	if len(m.ids) >= maxIDs {
		return nil, driver.ErrLimit.Errorf("the device has reached its limit of %d CM IDs; close some", maxIDs)
	}
	id := &ID{m: m, space: space, sink: sink, local: netip.AddrPortFrom(m.Addr, 0)}
	for id.number == 0 || m.ids[id.number] != nil {
		id.number = uint32(m.Slot)<<24 | m.numbers.Next()
	}
	id.timer.Fire = id.expire
	m.ids[id.number] = id
	return id, nil
}

// Receive takes a message.
func (m *Manager) Receive(from netip.Addr, msg *mad.Message) {
	if msg.Kind == mad.REQ || msg.Kind == mad.SIDRREQ {
		m.onRequest(from, msg)
		return
	}
	id := m.ids[uint32(msg.RemoteID)]
	switch {
	case msg.Kind == mad.SIDRREP:
		id = m.ids[uint32(msg.LocalID)]
	case msg.Kind == mad.REJ && id == nil: // the peer gave up before it learnt this end's ID
		id = m.requests[remoteID{from, uint32(msg.LocalID)}]
	}
	if id == nil || !id.isFor(from, msg) {
		m.onUnknown(from, msg)
		return
	}
	switch msg.Kind {
	case mad.REP:
		id.onReply(msg)
	case mad.SIDRREP:
		id.onLookupReply(msg)
	case mad.RTU:
		id.establish()
		id.checkLater()
	case mad.MRA:
		id.onMRA(msg)
	case mad.REJ:
		id.onReject(msg)
	case mad.DREQ:
		id.onDisconnectRequest(msg)
	case mad.DREP:
		id.onDisconnectReply()
	}
}

// onUnknown answers for a connection that is gone, so that the peer need not wait.
func (m *Manager) onUnknown(from netip.Addr, msg *mad.Message) {
	switch msg.Kind {
	case mad.DREQ:
		m.Send(from, answer(mad.DREP, msg))
	case mad.REP:
		m.Send(from, rejection(msg, mad.ReasonInvalidCommID))
	}
}

// answer returns an empty reply to a message.
func answer(kind mad.Kind, to *mad.Message) *mad.Message {
	return &mad.Message{Kind: kind, Transaction: to.Transaction, LocalID: to.RemoteID, RemoteID: to.LocalID}
}

// rejection returns the refusal of a REQ, a REP or a SIDR REQ.
func rejection(of *mad.Message, reason mad.Reason) *mad.Message {
	msg := answer(mad.REJ, of)
	msg.Reason = uint64(reason)
	switch of.Kind {
	case mad.REP:
		msg.About = mad.AboutREP
	case mad.SIDRREQ:
		msg.Kind, msg.LocalID, msg.ServiceID, msg.Reason = mad.SIDRREP, of.LocalID, of.ServiceID, uint64(reason.SIDRStatus())
	}
	return msg
}

// each visits the IDs in a repeatable order. The function may remove the one that it is given.
func (m *Manager) each(visit func(*ID)) {
	for _, number := range slices.Sorted(maps.Keys(m.ids)) {
		if id := m.ids[number]; id != nil {
			visit(id)
		}
	}
}

// Shutdown closes every ID. The channel is closed when no peer that may be alive has yet to confirm a disconnect.
func (m *Manager) Shutdown() <-chan struct{} {
	why := driver.ErrClosed.Errorf("the device is closed")
	m.each(func(id *ID) {
		sink := id.sink
		if id.close(why); sink != nil {
			sink(driver.CMEvent{Kind: driver.CMDeviceClosed, ID: id, Err: why})
		}
	})
	left := make(chan struct{})
	if m.leaving == 0 {
		close(left)
	} else {
		m.left = left
	}
	return left
}
