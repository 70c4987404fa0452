package iser

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/internal/wire/scsi"
	"github.com/verbena-rdma/verbena/iser/internal/mover"
)

// issue sends a command, with as much of its data as may go unasked.
func (d *pilot) issue(c *command) (err error) {
	l, p := d.link, &d.link.params
	h := iscsi.Header{
		Op: iscsi.SCSICommand, Flags: iscsi.Final | iscsi.Simple, LUN: scsi.LUN(c.lun), Tag: c.tag, Expected: uint32(len(c.data)), CDB: c.cdb,
	}
	immediate, unasked := 0, 0
	if burst := min(len(c.data), int(p.FirstBurst)); c.out {
		h.Flags, d.writing = h.Flags|iscsi.Writes, d.writing+len(c.data)
		if p.ImmediateData != 0 {
			immediate = min(burst, int(p.PeerSegment))
		}
		if unasked = immediate; p.InitialR2T == 0 && immediate < burst {
			h.Flags, unasked = h.Flags&^iscsi.Final, burst
		}
	} else if len(c.data) > 0 {
		h.Flags |= iscsi.Reads
	}
	if c.progress = immediate; l.rdma != nil {
		c.grant, err = l.rdma.Command(l.stamp(&h), c.data[:immediate], c.data[unasked:])
	} else {
		d.lend(c, &h, c.data[:immediate])
	}
	if err == nil {
		d.dataOut(c, iscsi.NoTag, unasked)
	}
	return err
}

// lend sends a PDU with some of a command's data. TCP sends all but a little from where it lies.
func (d *pilot) lend(c *command, h *iscsi.Header, data []byte) {
	const copied = 4096
	if d.link.tcp == nil || len(data) <= copied {
		d.link.send(h, data)
		return
	}
	c.lent++
	d.link.tcp.Lend(d.link.stamp(h), data, func() {
		c.lent, d.silent = c.lent-1, 0
		d.settle(c)
	})
}

// dataOut sends a burst, up to an offset.
func (d *pilot) dataOut(c *command, transfer uint32, end int) {
	h := iscsi.Header{Op: iscsi.DataOut, LUN: scsi.LUN(c.lun), Tag: c.tag, Transfer: transfer}
	for ; c.progress < end; h.DataSN++ {
		data := c.data[c.progress:min(end, c.progress+int(d.link.params.PeerSegment))]
		if h.Offset, c.progress = uint32(c.progress), c.progress+len(data); c.progress == end {
			h.Flags = iscsi.Final
		}
		d.lend(c, &h, data)
	}
}

// receive deals with the PDUs that have come.
func (d *pilot) receive() error {
	for {
		pdu, err := d.link.conn.Next()
		if pdu == nil || err != nil {
			return err
		}
		d.silent = 0
		left, err := d.link.hear(pdu)
		if left {
			err = d.handle(pdu)
		}
		if err != nil {
			return err
		}
	}
}

func (d *pilot) handle(pdu *mover.PDU) error {
	c := d.flying[pdu.Tag]
	switch {
	case pdu.Op == iscsi.TaskResponse && d.grace != nil && pdu.Tag == d.abortTag:
		return d.aborted(pdu.Code)
	case pdu.HasInvalidated && (c == nil || c.grant.Length == 0 || pdu.Invalidated != c.grant.Key):
		return fmt.Errorf("the target invalidated the key %#x, which is not that of the command it answered", pdu.Invalidated)
	case pdu.Op != iscsi.SCSIResponse && (d.link.tcp == nil || pdu.Op != iscsi.DataIn && pdu.Op != iscsi.R2T):
		return fmt.Errorf("the target sent a %v, for no reason", pdu.Op)
	case c == nil || c.answered:
		return nil // it was aborted
	case pdu.Op == iscsi.SCSIResponse:
		return d.response(c, pdu)
	}
	length := len(pdu.Data)
	if pdu.Op == iscsi.R2T {
		length = int(pdu.Expected)
	}
	if c.out != (pdu.Op == iscsi.R2T) || int(pdu.Offset) != c.progress || length < 0 || length > len(c.data)-c.progress {
		return fmt.Errorf("the target sent a %v for %d bytes at offset %d of a %v, which had reached %d", pdu.Op, length, pdu.Offset, c.cdb, c.progress)
	}
	if c.out {
		d.dataOut(c, pdu.Transfer, c.progress+length)
	} else if c.progress += copy(c.data[c.progress:], pdu.Data); pdu.Flags&iscsi.HasStatus != 0 {
		return d.response(c, pdu)
	}
	return nil
}

func (d *pilot) response(c *command, pdu *mover.PDU) error {
	if c.moved = len(c.data); pdu.Flags&iscsi.Underflow != 0 {
		c.moved -= int(min(pdu.Residual, uint32(c.moved)))
	}
	if d.link.tcp != nil {
		c.moved = min(c.moved, c.progress)
	}
	var sense scsi.Sense
	if scsi.Status(pdu.Status) == scsi.CheckCondition && pdu.Op == iscsi.SCSIResponse {
		sense, _ = scsi.ParseSense(iscsi.Sense(pdu.Data))
	}
	switch {
	case pdu.Op == iscsi.SCSIResponse && pdu.Code != 0:
		c.result = fmt.Errorf("the target could not run it (iSCSI response %#02x)", pdu.Code)
	case scsi.Status(pdu.Status) != scsi.Good && sense.Key != scsi.RecoveredError:
		c.result = &CommandError{Status: pdu.Status, Key: uint8(sense.Key), ASC: uint8(sense.Code >> 8), ASCQ: uint8(sense.Code)}
	case pdu.Flags&iscsi.Overflow != 0 && c.unit != nil:
		c.result = fmt.Errorf("the target takes it for %d bytes more than it is", pdu.Residual)
	}
	c.answered = true
	d.settle(c)
	return nil
}

func (d *pilot) aborted(code uint8) error {
	d.endAbort()
	switch c := d.flying[d.abortedTag]; {
	case c == nil || c.answered:
	case code != iscsi.FunctionComplete && code != iscsi.NoSuchTask:
		return fmt.Errorf("the target would not abort a command (response %d)", code)
	default:
		c.answered, c.result = true, errors.New("it was aborted")
		d.settle(c)
	}
	return nil
}
