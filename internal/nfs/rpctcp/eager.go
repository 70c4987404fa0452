package rpctcp

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// spinFor is about what it costs a client to wake, read a reply and send its next call.
	spinFor = 100 * time.Microsecond
	// maxRest is the most reads that go straight to sleep, after spinning has found nothing.
	maxRest = 256
)

// spinning lets one connection of the process spin at a time. With more at work, the processors are awake anyway.
var spinning atomic.Bool

// eager reads a connection whose client is likely to send again at once. It spins before it sleeps, since waking takes
// longer than a small call does. The more often that finds nothing, the less often it is tried.
type eager struct {
	conn       net.Conn
	raw        syscall.RawConn // nil if the connection is no socket
	try        func(fd uintptr) bool
	into       []byte
	got        int
	err        error
	rest, left int
}

func newEager(conn net.Conn) *eager {
	e := &eager{conn: conn}
	if socket, ok := conn.(*net.TCPConn); ok {
		e.raw, _ = socket.SyscallConn()
	}
	e.try = e.spin
	return e
}

func (e *eager) Read(b []byte) (int, error) {
	if e.left > 0 {
		e.left--
	} else if e.raw != nil && spinning.CompareAndSwap(false, true) {
		e.into, e.got, e.err = b, 0, nil
		_ = e.raw.Read(e.try) // the read below finds a closed connection, or the stream's end, again
		e.into = nil
		spinning.Store(false)
		if e.err != nil {
			return 0, e.err
		} else if e.got > 0 {
			e.rest /= 2
			return e.got, nil
		}
		e.rest = min(2*e.rest+1, maxRest)
		e.left = e.rest
	}
	return e.conn.Read(b)
}

func (e *eager) spin(fd uintptr) bool {
	for began := time.Now(); time.Since(began) < spinFor; {
		n, err := unix.Read(int(fd), e.into)
		if err == nil {
			e.got = n
			break
		} else if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			e.err = os.NewSyscallError("read", err) // the kernel reports it only once
			break
		}
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // the client may be waiting for this processor
	}
	return true
}
