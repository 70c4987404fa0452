package rsocket

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"
)

// endings are the ways to stop a connection from another goroutine, with what a waiting Read and Write then get.
var endings = []struct {
	name        string
	end         func(*Conn) error
	read, write error
}{
	{"Close", (*Conn).Close, net.ErrClosed, net.ErrClosed},
	{"shutdown", func(c *Conn) error { return cmp.Or(c.CloseRead(), c.CloseWrite()) }, io.EOF, syscall.EPIPE},
}

// interrupt starts three readers and two writers that cannot finish, and ends them when pause returns.
func interrupt(t *testing.T, config *Config, addr string, pause func(a, b *Conn)) {
	t.Helper()
	for _, e := range endings {
		a, b := connect(t, config, addr)
		check(t, a.SetDeadline(time.Time{})) // nothing else will end the waits
		if pause == nil {
			check(t, e.end(a))
		}
		var reads, writes []func() error
		for range 3 {
			reads = append(reads, later(func() error { return readOne(a) }))
		}
		for range 2 {
			writes = append(writes, later(func() error { return write(a, make([]byte, 2*minBuffer)) }))
		}
		if pause != nil {
			pause(a, b)
			check(t, e.end(a))
		}
		for _, wait := range reads {
			wantError(t, wait(), e.read)
		}
		for _, wait := range writes {
			wantError(t, wait(), e.write)
		}
		wantError(t, readOne(a), e.read)
		if _, err := io.Copy(io.Discard, b); err != nil {
			t.Errorf("after %s, the peer reads %v", e.name, err)
		}
		_, _ = a.Close(), b.Close()
	}
}

func TestF3a_ShutdownAndCloseWakeEveryWaiter(t *testing.T) {
	onEachDevice(t, func(t *testing.T, scheme string) {
		config := newConfig(t)
		config.Buffer, config.KeepAlive = minBuffer, -1
		interrupt(t, config, freeAddr(scheme), func(a, _ *Conn) {
			eventually(t, "the calls wait", a.sees(func() bool { return a.polling && a.out.taken == tableSize && a.out.room == 0 }))
		})
	})
}

func TestF3b_NoWakingDependsOnSpinning(t *testing.T) {
	onEachDevice(t, func(t *testing.T, scheme string) {
		config, addr := newConfig(t), freeAddr(scheme)
		config.Buffer, config.KeepAlive = minBuffer, -1
		interrupt(t, config, addr, nil)
		for _, micros := range []time.Duration{0, 5, 20, 50, 100, 140, 160, 300, 1000, 2000, 5000, 10_000, 20_000} {
			interrupt(t, config, addr, func(*Conn, *Conn) {
				for began := time.Now(); time.Since(began) < micros*time.Microsecond; {
					time.Sleep(micros / 1000 * time.Millisecond) // a shorter sleep would be rounded up
				}
			})
		}
	})
}

const victimVariable = "RSOCKET_TEST_VICTIM"

// victim is a second process. It writes a little, says so, and waits for a signal.
func victim(addr string) {
	c, err := Dial(context.Background(), addr, nil)
	if err == nil {
		err = write(c, pattern(100_000))
	}
	fmt.Println(err)
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(1)
}

func startVictim(t *testing.T, config *Config, scheme string) (*Conn, *os.Process) {
	l, err := Listen(t.Context(), freeAddr(scheme), config)
	check(t, err)
	defer l.Close()
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), victimVariable+"="+dialable(l))
	_, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	check(t, cmp.Or(inErr, outErr, cmd.Start()))
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	if line, _ := bufio.NewReader(out).ReadString('\n'); line != "<nil>\n" {
		t.Fatalf("the second process says %q", line)
	}
	accepted, err := l.Accept()
	check(t, err)
	c := accepted.(*Conn)
	t.Cleanup(func() { _ = c.Close() })
	check(t, c.SetDeadline(time.Now().Add(patience)))
	eventually(t, "its data has come", c.sees(func() bool { return c.in.arrived == 100_000 }))
	return c, cmd.Process
}

func TestAKilledPeerIsNoEndOfFile(t *testing.T) {
	onEachDevice(t, func(t *testing.T, scheme string) {
		c, peer := startVictim(t, newConfig(t), scheme)
		check(t, peer.Kill())
		got, err := io.ReadAll(c)
		if wantError(t, err, syscall.ECONNRESET, "exited"); !bytes.Equal(got, pattern(100_000)) {
			t.Errorf("%d bytes came first", len(got))
		}
		wantError(t, readOne(c), syscall.ECONNRESET)
		wantError(t, write(c, []byte{1}), syscall.ECONNRESET)
		wantError(t, c.Wait(), syscall.ECONNRESET)
	})
}

func freeze(t *testing.T, p *os.Process) {
	check(t, p.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(p.Pid, nil, syscall.WUNTRACED, nil)
	check(t, err)
}

func TestKeepAliveFindsAStoppedPeer(t *testing.T) {
	onEachDevice(t, func(t *testing.T, scheme string) {
		config := newConfig(t)
		config.Host.GiveUp, config.KeepAlive = 2*time.Second, 50*time.Millisecond
		c, peer := startVictim(t, config, scheme)
		freeze(t, peer)
		_, err := io.ReadAll(c)
		wantError(t, err, syscall.ECONNRESET, "give-up")
	})
}

func TestCloseDoesNotWaitForAStoppedPeer(t *testing.T) {
	onEachDevice(t, func(t *testing.T, scheme string) {
		config := newConfig(t)
		config.Host.GiveUp, config.Linger = time.Hour, 50*time.Millisecond
		c, peer := startVictim(t, config, scheme)
		readsAll(t, io.LimitReader(c, 100_000), pattern(100_000))
		freeze(t, peer)
		check(t, write(c, []byte("late")))
		wantError(t, later(c.Close)(), os.ErrDeadlineExceeded, "still being sent")
		check(t, peer.Signal(syscall.SIGCONT))
		eventually(t, "the sending ends", c.sees(func() bool { return c.released && c.out.completed == c.out.posted }))
	})
}

func TestResetComesAfterTheData(t *testing.T) {
	onEachDevice(t, func(t *testing.T, scheme string) {
		a, b := connect(t, newConfig(t), freeAddr(scheme))
		data := pattern(200_000)
		check(t, cmp.Or(write(a, data), a.Reset()))
		got, err := io.ReadAll(b)
		if wantError(t, err, syscall.ECONNRESET, "without closing"); !bytes.Equal(got, data) {
			t.Errorf("%d bytes came first", len(got))
		}
	})
}
