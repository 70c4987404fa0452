// Package iser is block storage over RDMA: an iSCSI target and initiator (RFC 7143) that move their data with iSER
// (RFC 7145) on any device, or with plain TCP. Linux works with both.
//
// # Serving disks
//
// A [Server] has targets, a [Target] has a name and disks, and a [Disk] is some [Storage] with a size. [OpenFile] makes
// a disk of a file or a block device. Anything else that has ReadAt, WriteAt and Sync will do as well. The disk
// tells initiators that it caches writes, and calls Sync before it answers a flush or a write with FUA.
//
// # Using disks
//
// [Discover] lists targets, [Dial] logs in to one, and [Open] goes straight to one of its disks. A [LUN] is an
// io.ReaderAt and an io.WriterAt. Calls from many
// goroutines are in flight together, and so are the pieces of one large call. If the connection drops, the session
// logs in again and sends what was unanswered, so a call fails only if the target refuses it or stays away.
//
// An address is SCHEME://HOST[:PORT], and a LUN's is SCHEME://HOST[:PORT]/TARGET/NUMBER. The schemes are those of
// package verbena, and tcp. The port is 3260 by default.
//
// Nothing is encrypted. [CHAP] keeps strangers from logging in, but not from reading or altering a session that they can reach.
package iser

import (
	"io"

	"github.com/verbena-rdma/verbena/iser/internal/login"
	"github.com/verbena-rdma/verbena/iser/internal/mover"
)

// Storage holds a disk's bytes. Many goroutines call it at once, always with whole blocks inside the disk's size.
type Storage interface {
	io.ReaderAt
	io.WriterAt
	// Sync returns when all the writes that have returned would survive a loss of power.
	Sync() error
}

// Discarder is Storage that can give space back. Its disk is thinly provisioned, and takes UNMAP.
type Discarder interface {
	// Discard makes a range read as zeros. If it returns errors.ErrUnsupported, the disk writes the zeros.
	Discard(offset, length int64) error
}

func limitsOf(conn mover.Conn) login.Limits {
	if _, ok := conn.(*mover.RDMA); ok {
		return login.Limits{RDMA: true, Segment: mover.RDMASegment, FirstBurst: mover.RDMABurst}
	}
	return login.Limits{Segment: mover.TCPSegment, FirstBurst: tcpBurst}
}

// tcpBurst is the most data that a write sends unasked on TCP.
const tcpBurst = 64 << 10

func settingsOf(p *login.Params) mover.Settings {
	return mover.Settings{HeaderDigest: p.HeaderDigest != 0, DataDigest: p.DataDigest != 0}
}
