package iser

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/iscsiaddr"
	"github.com/verbena-rdma/verbena/internal/wire/scsi"
)

var be = binary.BigEndian

// unit is a disk as an initiator knows it.
type unit struct {
	number    int
	serial    string
	blockSize int
	size      int64
	thin      bool
	readOnly  bool
	hasFUA    bool
	// The most bytes of a READ or a WRITE, and of a WRITE SAME.
	maxTransfer, maxSame int

	patching chan struct{} // held while a part of a block is being replaced
	stale    error         // why commands must not be sent to it; Session.mu guards this
}

// query runs a command that reports something. The reply is padded with zeros to the room.
func (s *Session) query(ctx context.Context, lun int, cdb scsi.CDB, room int) ([]byte, error) {
	reply := make([]byte, room)
	n, err := s.do(ctx, order{lun: lun, cdb: cdb, data: reply})
	clear(reply[n:])
	return reply, err
}

// optional is query for what a target need not have. Then the reply is all zeros.
func (s *Session) optional(ctx context.Context, lun int, cdb scsi.CDB) ([]byte, error) {
	reply, err := s.query(ctx, lun, cdb, int(cdb[4]))
	if unsupported(err) {
		err = nil
	}
	return reply, err
}

// LUNs lists the target's logical units, in order. Not all need be disks.
func (s *Session) LUNs(ctx context.Context) ([]int, error) {
	const entry = 8
	for room := 256 * entry; ; {
		cdb := scsi.NewCDB(scsi.ReportLUNs)
		be.PutUint32(cdb[6:], uint32(room))
		reply, err := s.query(ctx, 0, cdb, room)
		if err != nil {
			return nil, err
		}
		need := entry + entry*int(min(be.Uint32(reply)/entry, scsi.MaxLUN+1))
		if need > room {
			room = need
			continue
		}
		var numbers []int
		for lun := range slices.Chunk(reply[entry:need], entry) {
			if number, ok := scsi.LUNNumber(be.Uint64(lun)); ok {
				numbers = append(numbers, number)
			}
		}
		slices.Sort(numbers)
		return slices.Compact(numbers), nil
	}
}

// Open opens a disk. If there is no such LUN, its error matches fs.ErrNotExist.
// The context bounds only the opening.
func (s *Session) Open(ctx context.Context, number int) (*LUN, error) {
	if number < 0 || number > scsi.MaxLUN {
		return nil, fmt.Errorf("the LUN %d is not from 0 to %d", number, scsi.MaxLUN)
	}
	u, err := s.identify(ctx, number)
	if err == nil {
		err = s.learnLimits(ctx, u)
	}
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.units[u] = struct{}{}
	return &LUN{session: s, unit: u, ctx: context.Background()}, nil
}

func inquiry(vital bool, page, room byte) scsi.CDB {
	cdb := scsi.NewCDB(scsi.Inquiry)
	if cdb[2], cdb[4] = page, room; vital {
		cdb[1] = 1
	}
	return cdb
}

// identify finds out which disk a LUN is, and its size.
func (s *Session) identify(ctx context.Context, number int) (*unit, error) {
	const standardSize, pageSerial = 36, 0x80
	where := iscsiaddr.Address{Portal: s.dialer.to.Portal, Target: s.dialer.to.Target, LUN: number}
	standard, err := s.query(ctx, number, inquiry(false, 0, standardSize), standardSize)
	switch {
	case err != nil:
		return nil, err
	case standard[0]>>5 != 0:
		return nil, fmt.Errorf("cannot open %v: %w", where, noLUNError{})
	case standard[0] != 0:
		return nil, fmt.Errorf("cannot open %v: %w, but a SCSI device of type %#02x", where, ErrNotDisk, standard[0])
	}
	serial, err := s.optional(ctx, number, inquiry(true, pageSerial, 252))
	if err != nil {
		return nil, err
	}
	u := &unit{number: number, serial: strings.Trim(string(serial[4:min(4+int(serial[3]), len(serial))]), " \x00"), patching: make(chan struct{}, 1)}
	cdb := scsi.NewCDB(scsi.ReadCapacity16)
	cdb[13] = 32
	capacity, err := s.query(ctx, number, cdb, int(cdb[13]))
	last, blockSize := be.Uint64(capacity), be.Uint32(capacity[8:])
	if u.thin = capacity[14]&0x80 != 0; unsupported(err) {
		capacity, err = s.query(ctx, number, scsi.NewCDB(scsi.ReadCapacity10), 8)
		last, blockSize = uint64(be.Uint32(capacity)), be.Uint32(capacity[4:])
	}
	if err != nil {
		return nil, err
	} else if blockSize == 0 || blockSize > unstatedTransfer || last >= math.MaxInt64/uint64(blockSize) {
		return nil, fmt.Errorf("cannot open %v: it claims that its last block is %d, of %d bytes", where, last, blockSize)
	}
	u.blockSize, u.size = int(blockSize), int64(last+1)*int64(blockSize)
	return u, nil
}

// A command moves up to bestTransfer. Where a target states no limit it gets what Linux sends on iSER, which is all
// that tgt takes there.
const bestTransfer, unstatedTransfer = 1 << 20, 512 << 10

func (s *Session) learnLimits(ctx context.Context, u *unit) error {
	const pageLimits, allPages, bestSame = 0xb0, 0x3f, 256 << 20
	limits, err := s.optional(ctx, u.number, inquiry(true, pageLimits, 64))
	if err != nil {
		return err
	}
	bytes := func(stated uint64, unstated, most int) int {
		return int(min(cmp.Or(stated, uint64(unstated/u.blockSize)), uint64(most/u.blockSize))) * u.blockSize
	}
	u.maxTransfer = bytes(uint64(be.Uint32(limits[8:])), unstatedTransfer, bestTransfer)
	u.maxSame = bytes(be.Uint64(limits[36:]), 16<<20, bestSame)
	cdb := scsi.NewCDB(scsi.ModeSense6)
	cdb[2], cdb[4] = allPages, 252
	modes, err := s.optional(ctx, u.number, cdb)
	u.readOnly, u.hasFUA = modes[2]&0x80 != 0, modes[2]&0x10 != 0
	return err
}
