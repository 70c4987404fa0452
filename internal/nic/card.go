package nic

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/nic/abi"
	"github.com/verbena-rdma/verbena/internal/nic/lib"
)

// The vendor IDs of Linux's software devices, some of whose slips are made up for.
const (
	vendorRxe = 0xffffff
	vendorSiw = 0x626d74
)

// card is what is known of the hardware.
type card struct {
	context  *abi.Context
	name     string
	addr     netip.Addr
	port     uint8
	guid     uint64
	vendor   uint32
	iWARP    bool
	gidIndex int // of addr, or -1 if paths cannot be made from IP addresses, as they can on RoCE v2
	portAttr abi.PortAttr
	filler   *abi.CQ // on siw; see measure
}

func nameOf(device *abi.Device) string { return unix.ByteSliceToString(device.Name[:]) }

// cards returns the names of this host's cards.
func cards() (names []string) {
	var n int32
	list, err := lib.New[*abi.Device](lib.GetDeviceList, &n)
	if err != nil {
		return nil
	}
	defer lib.FreeDeviceList.Run(list)
	for _, device := range unsafe.Slice(list, n) {
		names = append(names, nameOf(device))
	}
	return names
}

func checkAddr(addr netip.Addr) error {
	if !addr.IsValid() || addr.IsUnspecified() || addr.IsMulticast() {
		return driver.ErrInvalid.Errorf("a card is chosen by one of its IP addresses, as in nic://192.0.2.2, not by %v", addr)
	}
	return nil
}

func openChannel() (*abi.EventChannel, error) {
	names := cards()
	if len(names) == 0 {
		return nil, driver.ErrUnsupported.Errorf("this host has no RDMA card that libibverbs can see; " +
			"check `rdma link`, /dev/infiniband and the card's provider library, or use roce://, which needs none")
	}
	channel, err := lib.New[abi.EventChannel](lib.CreateEventChannel)
	if err != nil {
		return nil, fmt.Errorf("this host has %s, but the RDMA CM cannot be opened: %w; "+
			"load the module rdma_ucm, and check the rights to /dev/infiniband", strings.Join(names, ", "), err)
	}
	return channel, nil
}

// find opens the card that the CM binds an address to. librdmacm's own context is the whole process's, and its
// asynchronous events with it, so this opens another.
func (c *card) find(channel *abi.EventChannel, addr netip.Addr) (err error) {
	var id *abi.ID
	if err := lib.CreateID.Do(channel, &id, nil, abi.RDMA_PS_TCP); err != nil {
		return fmt.Errorf("cannot use the RDMA CM: %w", err)
	}
	defer lib.DestroyID.Run(id)
	if err := lib.BindAddr.Do(id, sockaddr(netip.AddrPortFrom(addr, 0))); err != nil || id.Verbs == nil {
		return driver.ErrInvalid.Errorf("no RDMA card has the address %v (%w); this host has %s, and `rdma link` names "+
			"the interface of each, whose address to give", addr, cmp.Or[error](err, unix.ENODEV), strings.Join(cards(), ", "))
	}
	device := id.Verbs.Device
	c.addr, c.name, c.port, c.iWARP = addr, nameOf(device), id.PortNum, device.TransportType == abi.IBV_TRANSPORT_IWARP
	if c.context, err = lib.New[abi.Context](lib.OpenDevice, device); err != nil {
		return c.refused("be opened", err)
	}
	if err := c.queryPort(); err != nil {
		return c.refused("describe its port", err)
	}
	c.gidIndex = -1
	for i := 0; !c.iWARP && c.gidIndex < 0 && i < int(min(c.portAttr.GIDTblLen, 256)); i++ {
		var entry abi.GIDEntry
		if lib.QueryGID.Do(c.context, c.port, i, &entry, 0, unsafe.Sizeof(entry)) == nil &&
			entry.GIDType == abi.IBV_GID_TYPE_ROCE_V2 && entry.GID == addr.As16() {
			c.gidIndex = i
		}
	}
	return nil
}

func (c *card) queryPort() error {
	var attr abi.PortAttr
	err := lib.QueryPort.Do(c.context, c.port, &attr)
	if err == nil {
		c.portAttr = attr
	}
	return err
}

// measure finds the card's capabilities.
func (c *card) measure() (driver.Caps, error) {
	// A card states the most of each size alone, and at those it refuses the QP or takes gigabytes for it.
	const deepestQueue, deepestCQ, longestBacklog = 1 << 14, 1 << 18, 1024
	var a abi.DeviceAttr
	if err := lib.QueryDevice.Do(c.context, &a); err != nil {
		return driver.Caps{}, c.refused("describe itself", err)
	}
	c.guid, c.vendor = binary.BigEndian.Uint64(a.NodeGUID[:]), a.VendorID
	if c.vendor == vendorSiw {
		// Its library takes the mapping offset 0x90000 for a mark of failure, and the kernel gives that out like any
		// other. A first CQ of 1 MiB, at 32 bytes an entry, covers it.
		c.filler, _ = lib.New[abi.CQ](lib.CreateCQ, c.context, 1<<20/32, nil, nil, 0) // without it, most queues can still be made
	}
	if a.MaxSRQ > 0 {
		a.MaxQPWR, a.MaxSGE = min(a.MaxQPWR, a.MaxSRQWR), min(a.MaxSGE, a.MaxSRQSGE)
	}
	windows := c.context.AllocMW != 0 && a.DeviceCapFlags&abi.IBV_DEVICE_MEM_WINDOW != 0 &&
		a.DeviceCapFlags&(abi.IBV_DEVICE_MEM_WINDOW_TYPE_2A|abi.IBV_DEVICE_MEM_WINDOW_TYPE_2B) != 0
	caps := driver.Caps{
		MaxPDs: int(a.MaxPD), MaxCQs: int(a.MaxCQ), MaxQPs: int(a.MaxQP), MaxSRQs: int(a.MaxSRQ), MaxAHs: int(a.MaxAH),
		MaxRegions: int(a.MaxMR), MaxConnections: int(a.MaxQP), MaxHalfOpen: longestBacklog,
		MaxQueueDepth: int(min(a.MaxQPWR, deepestQueue)), MaxCQDepth: int(min(a.MaxCqe, deepestCQ)), MaxSGE: int(a.MaxSGE),
		MaxReads:   int(min(a.MaxQPRDAtom, a.MaxQPInitRDAtom, 254)), // to librdmacm, 255 means the most there is
		MaxMessage: min(int64(c.portAttr.MaxMsgSz), 1<<31), MaxConnectData: 56, MaxAcceptData: 196, MaxRejectData: 148,
		Immediate: !c.iWARP, Atomics: a.AtomicCap != abi.IBV_ATOMIC_NONE,
		Windows: windows, RemoteInvalidate: windows, SharedGrants: !windows, EarlyCompletion: c.iWARP, External: true,
		NeedsCM: c.gidIndex < 0,
	}
	if a.MaxSGERD < a.MaxSGE {
		caps.MaxReadSGE = int(max(a.MaxSGERD, 1))
	}
	if windows {
		caps.GrantSlots = 1
	}
	if c.iWARP { // the kernel counts private data in a byte, and RFC 6581 takes four bytes of it
		caps.MaxConnectData, caps.MaxAcceptData, caps.MaxRejectData = 251, 251, 251
	}
	return caps, c.probe(&caps)
}

// probe finds what a card does not state, by making QPs.
func (c *card) probe(caps *driver.Caps) error {
	pd, err := lib.New[lib.Opaque](lib.AllocPD, c.context)
	if err != nil {
		return c.refused("make a PD", err)
	}
	defer lib.DeallocPD.Run(pd)
	cq, err := lib.New[abi.CQ](lib.CreateCQ, c.context, 2, nil, nil, 0)
	if err != nil {
		return c.refused("make a CQ", err)
	}
	defer lib.DestroyCQ.Run(cq)
	makes := func(kind int32, inline int) bool {
		qp, err := lib.New[abi.QP](lib.CreateQP, pd, &abi.QPInitAttr{SendCQ: cq, RecvCQ: cq, QPType: kind,
			Cap: abi.QPCap{MaxSendWR: 1, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInlineData: uint32(inline)}})
		if err == nil {
			lib.DestroyQP.Run(qp)
		}
		return err == nil
	}
	for _, inline := range [...]int{512, 256, 220, 128, 96, 80, 64, 48, 32, 16} {
		if makes(abi.IBV_QPT_RC, inline) {
			caps.MaxInline = inline
			break
		}
	}
	caps.UC, caps.UD = c.gidIndex >= 0 && makes(abi.IBV_QPT_UC, 0), c.gidIndex >= 0 && makes(abi.IBV_QPT_UD, 0)
	return nil
}

func (c *card) checkPeer(to netip.Addr) error {
	if checkAddr(to) != nil || to.Is4() != c.addr.Is4() {
		return driver.ErrInvalid.Errorf("a device on %v cannot send to %v; give one peer's address, in the same IP version", c.addr, to)
	}
	return nil
}

// route turns a path into the card's form.
func (c *card) route(path driver.Path) (abi.AHAttr, error) {
	const usualHops = 64
	err := c.checkPeer(path.Addr)
	switch {
	case c.gidIndex < 0:
		err = driver.ErrUnsupported.Errorf("%s is not a RoCE v2 card, so only package cm can find a path for it", c.name)
	case path.GIDIndex != 0:
		err = driver.ErrInvalid.Errorf("there is no GID with index %d; index 0 is %v", path.GIDIndex, c.addr)
	}
	return abi.AHAttr{
		Dgid: path.Addr.As16(), SgidIndex: uint8(c.gidIndex), HopLimit: cmp.Or(path.HopLimit, usualHops),
		TrafficClass: path.TrafficClass, IsGlobal: 1, PortNum: c.port,
	}, err
}

func bytesOfMTU(code int32) int {
	return 256 << (min(max(code, abi.IBV_MTU_256), abi.IBV_MTU_4096) - abi.IBV_MTU_256)
}

func codeOfMTU(bytes int) int32 { return abi.IBV_MTU_256 + int32(bits.Len(uint(bytes/512))) }
