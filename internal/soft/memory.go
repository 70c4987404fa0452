package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
)

// Memory returns the bytes that a key and a range name, if the QP may use them with these rights. The caller must
// let go of them before it releases the lock.
func (qp *QP) Memory(key uint32, addr uint64, length uint32, needs driver.Access) ([]byte, error) {
	return qp.pd.memory(qp, key, addr, uint64(length), needs)
}

func (pd *PD) memory(qp *QP, key uint32, addr, length uint64, needs driver.Access) ([]byte, error) {
	if memory, ok := pd.reach(qp, key, addr, length, needs); ok {
		return memory, nil
	}
	return nil, pd.denial(qp, key, addr, length, needs)
}

// reach decides every access to registered memory.
func (pd *PD) reach(qp *QP, key uint32, addr, length uint64, needs driver.Access) ([]byte, bool) {
	r := pd.dev.keys.lookUp(key >> 8)
	if r == nil || r.key != key || !r.valid || !r.serves(pd, qp) || !r.allows(needs) {
		return nil, false
	}
	offset, size := addr-r.addr, uint64(len(r.memory))
	if addr < r.addr || offset > size || length > size-offset {
		return nil, false
	}
	if r.steer != nil && needs == driver.RemoteWrite {
		if elsewhere := r.steer(offset, length); elsewhere != nil {
			return elsewhere, true
		}
	}
	return r.memory[offset : offset+length], true
}

func (r *Region) serves(pd *PD, qp *QP) bool { return r.pd == pd && (r.qp == nil || r.qp == qp) }

// allows holds that a window is no local key.
func (r *Region) allows(needs driver.Access) bool {
	return r.access&needs == needs && (r.parent == nil || needs&driver.AnyRemote != 0)
}

// denial says why reach has refused.
func (pd *PD) denial(qp *QP, key uint32, addr, length uint64, needs driver.Access) error {
	r, check := pd.find(qp, key)
	err := &driver.ProtectionError{Check: check, Key: key, Asked: driver.Range{Addr: addr, Length: length}, Needs: needs}
	if r != nil {
		if err.Check, err.Allowed, err.Has = driver.CheckBounds, r.span(), r.access; !r.allows(needs) {
			err.Check = driver.CheckRights
		}
	}
	return err
}

// find returns the valid region that a key names for a QP, or the check that fails.
func (pd *PD) find(qp *QP, key uint32) (*Region, driver.Check) {
	keys := &pd.dev.keys
	r := keys.lookUp(key >> 8)
	switch {
	case r == nil && keys.indexes.Issued(key>>8):
		return nil, driver.CheckRevoked
	case r == nil, r.key != key && (r.kind == driver.Registered || r.kind == driver.Granted):
		return nil, driver.CheckKey
	case r.key != key || !r.valid:
		return nil, driver.CheckRevoked
	case !r.serves(pd, qp):
		return nil, driver.CheckDomain
	}
	return r, 0
}

// CheckSend says whether a request may use all of its local memory.
func (qp *QP) CheckSend(w *SendRequest) error {
	var needs driver.Access
	if w.Op.Fetches() {
		needs = driver.LocalWrite
	}
	for _, sge := range w.sgl.entries() {
		if sge.Length == 0 {
			continue
		}
		if _, err := qp.Memory(sge.Key, sge.Addr, sge.Length, needs); err != nil {
			return err
		}
	}
	return nil
}

// Gather fills dst from a request's data, starting at an offset in its message.
func (qp *QP) Gather(dst []byte, w *SendRequest, offset uint32) error {
	if len(w.inline) > 0 {
		copy(dst, w.inline[offset:])
		return nil
	}
	return qp.pd.transfer(qp, &w.sgl, offset, dst, 0, false)
}

// Fetched stores part of what a READ or an atomic brought back.
func (qp *QP) Fetched(w *SendRequest, offset uint32, data []byte) error {
	return qp.pd.transfer(qp, &w.sgl, offset, data, driver.LocalWrite, offset+uint32(len(data)) == w.Length)
}

// Received stores part of a message in the receive that TakeRecv took. The caller has checked that it fits.
func (qp *QP) Received(offset uint32, data []byte, last bool) error {
	pd := qp.pd
	if qp.srq != nil {
		pd = qp.srq.pd
	}
	if qp.config.PlaceAtPoll && offset == 0 && last && qp.keepBack(pd, data) {
		return nil
	}
	return pd.transfer(qp, &qp.receiving.sgl, offset, data, driver.LocalWrite, last)
}

// transfer copies between b and a list's memory: into the memory if needs is LocalWrite, else out of it.
func (pd *PD) transfer(qp *QP, list *sgList, offset uint32, b []byte, needs driver.Access, last bool) error {
	for _, sge := range list.entries() {
		if len(b) == 0 {
			break
		}
		if offset >= sge.Length {
			offset -= sge.Length
			continue
		}
		n := min(len(b), int(sge.Length-offset))
		memory, err := pd.memory(qp, sge.Key, sge.Addr+uint64(offset), uint64(n), needs)
		if err != nil {
			return err
		}
		if needs == driver.LocalWrite {
			err = Place(memory, b[:n], last && n == len(b))
		} else {
			err = Place(b[:n], memory, false)
		}
		if err != nil {
			return err
		}
		b, offset = b[n:], 0
	}
	return nil
}
