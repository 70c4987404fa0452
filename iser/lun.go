package iser

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/verbena-rdma/verbena/internal/wire/scsi"
)

// LUN is a target's disk. Any goroutine may call any method, and a call may have any offset and length.
//
// When a call has returned, even with an error, nothing touches its buffer again. A write that failed may have changed
// any part of its range, and if its connection was lost may yet do so until the session logs in again.
type LUN struct {
	session     *Session
	unit        *unit
	ownsSession bool
	ctx         context.Context
	fua         bool
}

// Size returns the disk's size in bytes, as it was when opened.
func (l *LUN) Size() int64 { return l.unit.size }

// BlockSize returns the size of a block. To write a part of one, the LUN reads it first.
func (l *LUN) BlockSize() int { return l.unit.blockSize }

// ReadOnly reports whether the disk is write protected.
func (l *LUN) ReadOnly() bool { return l.unit.readOnly }

// Serial returns the disk's serial number, which is the target's own text, or nothing if it has none.
func (l *LUN) Serial() string { return l.unit.serial }

// WithContext returns a view of the LUN whose calls end when a context does.
func (l *LUN) WithContext(ctx context.Context) *LUN {
	view := *l
	view.ctx = ctx
	return &view
}

// WithFUA returns a view of the LUN whose writes are durable when they return. If the disk has no FUA, each is
// followed by a flush.
func (l *LUN) WithFUA() *LUN {
	view := *l
	view.fua = true
	return &view
}

// Close closes the LUN and its views, and its session if it came from the function Open. It does not flush.
func (l *LUN) Close() error {
	s := l.session
	s.mu.Lock()
	delete(s.units, l.unit)
	l.unit.stale = errClosed
	s.mu.Unlock()
	if l.ownsSession {
		return s.Close()
	}
	return nil
}

// ReadAt implements io.ReaderAt.
func (l *LUN) ReadAt(p []byte, offset int64) (n int, err error) {
	if offset < 0 {
		return 0, fmt.Errorf("cannot read at the offset %d", offset)
	}
	n, err = l.transfer(p[:min(int64(len(p)), max(l.Size()-offset, 0))], offset, false)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// WriteAt implements io.WriterAt. If the range does not fit the disk, nothing is written.
func (l *LUN) WriteAt(p []byte, offset int64) (n int, err error) {
	if err := l.fits(offset, int64(len(p))); err != nil {
		return 0, err
	}
	if n, err = l.transfer(p, offset, true); err == nil && l.fua && !l.unit.hasFUA {
		if err = l.Sync(); err != nil {
			n = 0
		}
	}
	return n, err
}

func (l *LUN) fits(offset, length int64) error {
	if offset < 0 || length < 0 || length > l.Size()-offset {
		return fmt.Errorf("cannot write %d bytes at the offset %d of a disk of %d", length, offset, l.Size())
	}
	return nil
}

// Sync makes the writes that have returned durable, with SYNCHRONIZE CACHE.
func (l *LUN) Sync() error {
	_, err := l.session.do(l.ctx, order{lun: l.unit.number, unit: l.unit, cdb: scsi.NewCDB(scsi.SyncCache10)})
	if unsupported(err) { // it has no cache
		return nil
	}
	return err
}

// Discard makes a range read as zeros, and lets the target free its space. On a disk that is not thinly provisioned
// its error matches errors.ErrUnsupported.
func (l *LUN) Discard(offset, length int64) error {
	const unmap = 0x08 // with WRITE SAME, since UNMAP is only a hint
	u, zeros := l.unit, make([]byte, l.BlockSize())
	if !u.thin {
		return fmt.Errorf("the disk is not thinly provisioned: %w", errors.ErrUnsupported)
	}
	err := l.fits(offset, length)
	for end := offset + length; err == nil && offset < end; {
		n, whole := u.step(offset, end-offset)
		if whole {
			n = min(n, int64(u.maxSame))
			o := order{lun: u.number, unit: u, cdb: u.blocks(scsi.WriteSame16, offset, n), data: zeros, out: true}
			o.cdb[1] = unmap
			_, err = l.session.do(l.ctx, o)
		} else {
			err = l.patch(zeros[:n], offset, true)
		}
		offset += n
	}
	if unsupported(err) {
		return fmt.Errorf("%w: %w", errors.ErrUnsupported, err)
	}
	return err
}

// step returns the length of the first part of a range that is either whole blocks or inside one block.
func (u *unit) step(offset, length int64) (n int64, whole bool) {
	block := int64(u.blockSize)
	if into := offset % block; into != 0 || length < block {
		return min(length, block-into), false
	}
	return length - length%block, true
}

func (u *unit) blocks(command scsi.Command, offset, length int64) scsi.CDB {
	cdb := scsi.NewCDB(command)
	cdb.SetRange(uint64(offset)/uint64(u.blockSize), uint32(length/int64(u.blockSize)))
	return cdb
}

func (l *LUN) transfer(p []byte, offset int64, out bool) (n int, err error) {
	for err = context.Cause(l.ctx); n < len(p) && err == nil; {
		at, moved := offset+int64(n), 0
		if length, whole := l.unit.step(at, int64(len(p)-n)); whole {
			moved, err = l.stream(p[n:][:length], at, out)
		} else if err = l.patch(p[n:][:length], at, out); err == nil {
			moved = int(length)
		}
		n += moved
	}
	return n, err
}

// patch reads or writes a part of one block. Writers take turns, so that two parts of a block both arrive.
func (l *LUN) patch(p []byte, offset int64, out bool) error {
	if out {
		select {
		case l.unit.patching <- struct{}{}:
			defer func() { <-l.unit.patching }()
		case <-l.ctx.Done():
			return context.Cause(l.ctx)
		}
	}
	block, into := make([]byte, l.BlockSize()), offset%int64(l.BlockSize())
	_, err := l.stream(block, offset-into, false)
	if err == nil && out {
		copy(block[into:], p)
		_, err = l.stream(block, offset-into, true)
	} else if err == nil {
		copy(p, block[into:])
	}
	return err
}

// stream moves whole blocks, with several commands in flight. It returns how much is done before the first failure.
func (l *LUN) stream(p []byte, offset int64, out bool) (n int, err error) {
	var flying [8]*command
	for sent, begun, ended := 0, 0, 0; ended < begun || sent < len(p) && err == nil; {
		if sent < len(p) && err == nil && begun-ended < len(flying) {
			data := p[sent:min(len(p), sent+l.unit.maxTransfer)]
			flying[begun%len(flying)] = l.session.start(l.order(data, offset+int64(sent), out))
			sent, begun = sent+len(data), begun+1
			continue
		}
		moved, failure := l.session.wait(l.ctx, flying[ended%len(flying)])
		if ended++; err == nil {
			n += moved
		}
		if err = cmp.Or(err, failure); err == nil && sent < len(p) {
			err = context.Cause(l.ctx)
		}
	}
	return n, err
}

func (l *LUN) order(data []byte, offset int64, out bool) order {
	u, read, write := l.unit, scsi.Read10, scsi.Write10
	if u.size/int64(u.blockSize) > math.MaxUint32 || len(data)/u.blockSize > math.MaxUint16 {
		read, write = scsi.Read16, scsi.Write16
	}
	o := order{lun: u.number, unit: u, cdb: u.blocks(read, offset, int64(len(data))), data: data, out: out}
	if out {
		if o.cdb[0] = write.Code(); l.fua && u.hasFUA {
			o.cdb[1] = scsi.FUA
		}
	}
	return o
}
