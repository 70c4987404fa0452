package iser

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"

	"github.com/verbena-rdma/verbena/internal/iscsiaddr"
	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
	"github.com/verbena-rdma/verbena/internal/wire/scsi"
	"github.com/verbena-rdma/verbena/iser/internal/login"
	"github.com/verbena-rdma/verbena/iser/internal/mover"
)

// socketPair returns the two ends of a connection on loopback.
func socketPair(listener *net.TCPListener) (near, far *net.TCPConn) {
	return must(net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))), must(listener.AcceptTCP())
}

func pdus(headers ...iscsi.Header) (stream []byte) {
	for _, h := range headers {
		stream = append(h.Append(stream), make([]byte, iscsi.Padded(h.Length))...)
	}
	return stream
}

// FuzzTarget gives a session any bytes after its login. It must end, and leave a read-only disk as it was.
func FuzzTarget(f *testing.F) {
	f.Add(pdus(
		iscsi.Header{Op: iscsi.SCSICommand, CmdSN: 1, Flags: iscsi.Final},
		iscsi.Header{Op: iscsi.SCSICommand, CmdSN: 2, Tag: 2, Flags: iscsi.Writes, Expected: 1024, Length: block, CDB: blocks(scsi.Write10, 0, 2)},
		iscsi.Header{Op: iscsi.DataOut, Tag: 2, Flags: iscsi.Final, Transfer: iscsi.NoTag, Offset: block, Length: block},
		iscsi.Header{Op: iscsi.SCSICommand, CmdSN: 3, Tag: 3, Flags: iscsi.Final | iscsi.Reads, Expected: 100, CDB: blocks(scsi.Read6, 1, 1)},
		iscsi.Header{Op: iscsi.TaskRequest, Immediate: true, Flags: iscsi.Final | iscsi.Flags(iscsi.ResetLUN)},
		iscsi.Header{Op: iscsi.TextRequest, Immediate: true, Flags: iscsi.Final, Transfer: iscsi.NoTag},
		iscsi.Header{Op: iscsi.LogoutRequest, Immediate: true, Flags: iscsi.Final}))
	listener := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer listener.Close()
	guarded := newMemory(8 * block)
	before, config := guarded.content(), newMemory(8*block).config()
	config.Targets[0].Disks = append(config.Targets[0].Disks, Disk{Storage: guarded, Size: 8 * block, ReadOnly: true})
	server := must(NewServer(config.Targets, &config.ServerConfig))
	text := "InitiatorName=iqn.2026-01.test:x\x00TargetName=" + diskName + "\x00InitialR2T=No\x00"
	text += "\x00\x00\x00"[:-len(text)&3]
	greeting := iscsi.Header{Op: iscsi.LoginRequest, Flags: iscsi.Transit | iscsi.Stages(iscsi.Operational, iscsi.FullFeature), CmdSN: 1, Length: len(text)}
	f.Fuzz(func(t *testing.T, stream []byte) {
		near, far := socketPair(listener)
		defer near.Close()
		sent := background(func() (int, error) {
			_, _ = near.Write(append(append(greeting.Append(nil), text...), stream...)) // the target may hang up first
			return 0, near.CloseWrite()
		})
		heard := background(func() (int, error) {
			n, err := io.Copy(io.Discard, near)
			return int(n), err
		})
		server.connection(context.Background(), "", func(context.Context) (mover.Conn, error) { return mover.NewTCP(far, mover.Target), nil })
		if _, _ = <-sent, <-heard; !bytes.Equal(guarded.content(), before) {
			t.Fatal("the read-only disk has changed")
		}
	})
}

// FuzzInitiator gives any bytes to an initiator that has a read and a write in flight. It must not pass their ends.
func FuzzInitiator(f *testing.F) {
	f.Add(pdus(
		iscsi.Header{Op: iscsi.NopIn, Tag: iscsi.NoTag, Transfer: 1},
		iscsi.Header{Op: iscsi.DataIn, Tag: 1, Length: 40},
		iscsi.Header{Op: iscsi.R2T, Tag: 2, Expected: 64},
		iscsi.Header{Op: iscsi.DataIn, Tag: 1, Flags: iscsi.HasStatus | iscsi.Underflow, Offset: 40, Length: 8, Residual: 16},
		iscsi.Header{Op: iscsi.SCSIResponse, Tag: 2, Status: 2, Length: 20}))
	listener := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	defer listener.Close()
	f.Fuzz(func(t *testing.T, stream []byte) {
		near, far := socketPair(listener)
		defer far.Close()
		l := tcpLink(near)
		l.maxCmdSN, l.params = 9, login.Params{InitialR2T: 1, PeerSegment: block}
		memory := bytes.Repeat([]byte{0xee}, 256)
		s := &Session{dialer: newDialer(must(new(ClientConfig).complete()), iscsiaddr.Address{}), alive: context.Background(), flying: map[uint32]*command{}}
		s.adopt(l)
		commands := []*command{s.start(order{data: memory[64:128]}), s.start(order{data: memory[128:192], out: true})}
		sent := background(func() (int, error) {
			_, _ = far.Write(stream) // the initiator may hang up first
			return 0, far.CloseWrite()
		})
		_ = (&pilot{Session: s, link: l}).drive() // the stream ends, if nothing else is wrong
		l.conn.Close()
		if <-sent; bytes.Count(append(memory[:64:64], memory[128:]...), []byte{0xee}) != 192 || max(commands[0].moved, commands[1].moved) > 64 {
			t.Fatalf("the memory is %x", memory)
		}
	})
}
