package verbs

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Access is a set of rights to memory. Reading it locally is always allowed.
type Access uint32

// The rights, with the bits that libibverbs gives them.
const (
	LocalWrite   Access = 1 << iota // for receives, and for the results of READs and atomics
	RemoteWrite                     // it needs LocalWrite too
	RemoteRead                      // for the peer's READs
	RemoteAtomic                    // it needs LocalWrite too
	BindWindows                     // for MW.Bind
)

// String lists the rights, as "local write, remote read" does.
func (a Access) String() string { return driver.Access(a).String() }

// SGE is a piece of this end's registered memory: one entry of a scatter or gather list.
type SGE struct {
	Addr        uint64
	Length, Key uint32
}

// Remote is a piece of memory as a peer names it. The end that owns the memory sends one to the other.
// It will gain no field, so encoding/binary always makes 16 bytes of it.
type Remote struct {
	Addr        uint64
	Length, Key uint32
}

// PD is a protection domain. A QP, and its peer, can use only the memory of the QP's own.
type PD struct {
	impl   driver.PD
	device *Device
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	impl, err := d.impl.NewPD()
	if err != nil {
		return nil, err
	}
	return &PD{impl, d}, nil
}

// Device returns the PD's device.
func (pd *PD) Device() *Device { return pd.device }

// Close fails with ErrBusy, and names them, if anything made from the PD is still open.
func (pd *PD) Close() error { return pd.impl.Close() }

// MR is a region of registered memory.
type MR struct {
	impl   driver.Region
	memory []byte
	key    uint32
}

// Register registers memory. A software device takes any slice, at the same small cost whatever its size.
// Code that is to run on any device uses Allocate.
func (pd *PD) Register(memory []byte, access Access) (*MR, error) {
	impl, err := pd.impl.Register(memory, addressOf(memory), driver.Access(access))
	if err != nil {
		return nil, err
	}
	return &MR{impl, memory, impl.Key()}, nil
}

// Allocate returns registered memory, filled with zeros and aligned for atomics, of the kind that suits the device best.
func (pd *PD) Allocate(size int, access Access) (*MR, error) {
	memory, err := pd.impl.Allocate(size)
	if err != nil {
		return nil, err
	}
	return pd.Register(memory, access)
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// Bytes returns the region's memory.
func (mr *MR) Bytes() []byte { return mr.memory }

// Key returns the region's key, which serves as both its local and its remote key.
func (mr *MR) Key() uint32 { return mr.key }

// SGE names a part of the region's memory for a work request. A slice that lies outside the region fails the
// request with a ProtectionError. SGE panics if the slice has 4 GiB or more, which an entry cannot express.
func (mr *MR) SGE(part []byte) SGE { return SGE(describe(part, mr.key)) }

// Remote is like SGE, but for the peer to use.
func (mr *MR) Remote(part []byte) Remote { return describe(part, mr.key) }

func describe(part []byte, key uint32) Remote {
	if uint64(len(part)) > math.MaxUint32 {
		panic(fmt.Sprintf("verbs: %d bytes are too many for one SGE or Remote; name a smaller part", len(part)))
	}
	return Remote{Addr: addressOf(part), Length: uint32(len(part)), Key: key}
}

// Close deregisters the memory. A request that still needs it fails. It returns ErrBusy while a window is bound to
// the region.
func (mr *MR) Close() error { return mr.impl.Close() }
