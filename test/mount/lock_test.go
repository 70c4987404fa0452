//go:build interop

package mount

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/core/address"
	"github.com/verbena-rdma/verbena/internal/testkit/must"
)

// lockSite is a server and two mounts of it by version 4.1, which have a file "f".
type lockSite struct {
	dir    string
	server *process
	mounts [2]mount
	args   []string
}

func newLockSite(t *testing.T, flags ...string) *lockSite {
	s := &lockSite{dir: newDir(t)}
	addr := "tcp://" + address.FreeLoopback().String()
	s.args = append([]string{"serve", s.dir, "--listen", addr, "--no-root-squash", "--state-dir", os.TempDir() + "/state"}, flags...)
	s.server = root.command(s.args...).start(t)
	must.Succeed(t, os.WriteFile(s.dir+"/f", nil, 0o666))
	for i := range s.mounts {
		s.mounts[i] = root.mount(t, addr, "--vers=4.1")
	}
	return s
}

func (s *lockSite) open(t *testing.T, mount, flags int) *os.File {
	return open(t, s.mounts[mount].dir+"/f", flags)
}

// lockers take or release a lock on a whole file, without waiting or with.
var lockers = map[string]func(f *os.File, kind int16, wait bool) error{
	"POSIX": func(f *os.File, kind int16, wait bool) error {
		return unix.FcntlFlock(f.Fd(), map[bool]int{false: unix.F_SETLK, true: unix.F_SETLKW}[wait], &unix.Flock_t{Type: kind})
	},
	"OFD": func(f *os.File, kind int16, wait bool) error {
		return unix.FcntlFlock(f.Fd(), map[bool]int{false: unix.F_OFD_SETLK, true: unix.F_OFD_SETLKW}[wait], &unix.Flock_t{Type: kind})
	},
	"flock": func(f *os.File, kind int16, wait bool) error {
		how := map[int16]int{unix.F_RDLCK: unix.LOCK_SH, unix.F_WRLCK: unix.LOCK_EX, unix.F_UNLCK: unix.LOCK_UN}[kind]
		return unix.Flock(int(f.Fd()), how|map[bool]int{false: unix.LOCK_NB}[wait])
	},
}

func TestEachKindOfLockExcludesOtherMountsAndTheServersPrograms(t *testing.T) {
	s := newLockSite(t)
	for name, lock := range lockers {
		holder := s.open(t, 0, os.O_RDWR)
		rival := s.open(t, 1, os.O_RDWR)
		local := open(t, s.dir+"/f", os.O_RDWR)
		must.Succeed(t, lock(holder, unix.F_RDLCK, false), lock(rival, unix.F_RDLCK, false))
		fails(t, name+": an upgrade", lock(rival, unix.F_WRLCK, false), unix.EAGAIN)
		must.Succeed(t, lock(rival, unix.F_UNLCK, false), lock(holder, unix.F_WRLCK, false))
		fails(t, name+": another mount", lock(rival, unix.F_RDLCK, false), unix.EAGAIN)
		fails(t, name+": the server's program", lockers["OFD"](local, unix.F_RDLCK, false), unix.EAGAIN)
		granted := make(chan error)
		go func() { granted <- lock(rival, unix.F_WRLCK, true) }()
		must.Succeed(t, holder.Close(), <-granted, rival.Close(), lockers["OFD"](local, unix.F_WRLCK, true), local.Close())
	}
}

func TestALockEndsWithTheRightClose(t *testing.T) {
	s := newLockSite(t)
	for name, lock := range lockers {
		rival := s.open(t, 1, os.O_RDWR)
		holder := s.open(t, 0, os.O_RDWR)
		must.Succeed(t, lock(holder, unix.F_WRLCK, true), s.open(t, 0, os.O_RDONLY).Close())
		if name == "POSIX" {
			must.Succeed(t, lock(rival, unix.F_WRLCK, false))
		} else {
			fails(t, name+" after another descriptor's close", lock(rival, unix.F_WRLCK, false), unix.EAGAIN)
		}
		must.Succeed(t, holder.Close(), rival.Close())
	}
	// A lock can be had again as soon as close has returned, and flock takes a descriptor of any kind.
	must.Succeed(t, exec.Command("sh", "-ec", `flock "$0" true; for i in $(seq 20); do flock -n "$0" true; done`, s.mounts[0].dir+"/f").Run())
}

// The model is a local file, on which the same descriptors take the same OFD locks.
func TestRangesAreLockedAsOnALocalFile(t *testing.T) {
	s := newLockSite(t)
	model := newDir(t) + "/f"
	var files [][2]*os.File
	for i := range 4 {
		files = append(files, [2]*os.File{s.open(t, i%2, os.O_RDWR), open(t, model, os.O_RDWR|os.O_CREATE)})
	}
	c := chooser{Rand: rand.New(rand.NewPCG(1, 21))}
	for step := range 1000 {
		pair := pick(c, files...)
		command := pick(c, unix.F_OFD_SETLK, unix.F_OFD_SETLK, unix.F_OFD_GETLK)
		lock := unix.Flock_t{Type: pick[int16](c, unix.F_RDLCK, unix.F_WRLCK), Start: c.Int64N(30), Len: c.Int64N(8)}
		if command == unix.F_OFD_SETLK && c.IntN(2) == 0 {
			lock.Type = unix.F_UNLCK
		}
		got, want := lock, lock
		err := unix.FcntlFlock(pair[0].Fd(), command, &got)
		wantErr := unix.FcntlFlock(pair[1].Fd(), command, &want)
		// Of several locks that are in the way, any may be named.
		overlaps := (got.Len == 0 || got.Start+got.Len > lock.Start) && (lock.Len == 0 || lock.Start+lock.Len > got.Start)
		if !errors.Is(err, wantErr) || (got.Type == unix.F_UNLCK) != (want.Type == unix.F_UNLCK) || got.Type != unix.F_UNLCK && !overlaps {
			t.Fatalf("step %d: command %d with %+v gives %+v and %v, not %+v and %v", step, command, lock, got, err, want, wantErr)
		}
	}
}

// The files stay open, so only the locks order what the two mounts cache.
func TestALockShowsWhatItsLastHolderDid(t *testing.T) {
	s := newLockSite(t)
	for name, lock := range lockers {
		for _, flags := range []int{os.O_RDWR, os.O_WRONLY | os.O_APPEND, os.O_RDWR | os.O_APPEND} {
			must.Succeed(t, os.Truncate(s.dir+"/f", 0))
			files := []*os.File{s.open(t, 0, flags), s.open(t, 1, flags)}
			want := ""
			for round := range 12 {
				f := files[round%2]
				must.Succeed(t, lock(f, unix.F_WRLCK, true))
				if flags&os.O_RDWR != 0 {
					got := make([]byte, 1000)
					if n, _ := f.ReadAt(got, 0); string(got[:n]) != want {
						t.Errorf("%s with %#o: round %d reads %q, not %q", name, flags, round, got[:n], want)
					}
				}
				if round == 6 {
					must.Succeed(t, f.Truncate(3))
					want = want[:3]
				}
				line := fmt.Sprintln("round", round)
				_, err := unix.Pwrite(int(f.Fd()), []byte(line), int64(len(want))) // with O_APPEND, the offset does not count
				if flags&os.O_APPEND == 0 {
					_, _ = f.WriteAt([]byte{byte('a' + round)}, 0) // which changes neither the size nor, maybe, the time
					want = string(rune('a'+round)) + (want + line)[1:]
				} else {
					want += line
				}
				must.Succeed(t, err, lock(f, unix.F_UNLCK, false))
				holds(t, s.dir+"/f", want)
			}
			must.Succeed(t, files[0].Close(), files[1].Close())
		}
	}
}

func TestALockOrdersMappingsToo(t *testing.T) {
	s := newLockSite(t)
	must.Succeed(t, os.Truncate(s.dir+"/f", 4096))
	lock := lockers["OFD"]
	var files []*os.File
	var pages [][]byte
	for i := range 2 {
		f := s.open(t, i, os.O_RDWR)
		page, err := unix.Mmap(int(f.Fd()), 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		must.Succeed(t, err)
		defer func() { _ = unix.Munmap(page) }()
		files = append(files, f)
		pages = append(pages, page)
	}
	for round := range 10 {
		must.Succeed(t, lock(files[round%2], unix.F_WRLCK, true))
		pages[round%2][0]++
		must.Succeed(t, lock(files[round%2], unix.F_UNLCK, false))
	}
	holds(t, s.dir+"/f", "\x0a"+strings.Repeat("\x00", 4095))
}

func TestASignalEndsTheWaitForALock(t *testing.T) {
	s := newLockSite(t)
	holder := s.open(t, 0, os.O_RDWR)
	must.Succeed(t, lockers["flock"](holder, unix.F_WRLCK, false))
	waiter := exec.Command("flock", "--timeout", "0.2", "--conflict-exit-code", "7", s.mounts[1].dir+"/f", "true") // which is by a signal
	if _ = waiter.Run(); waiter.ProcessState.ExitCode() != 7 {
		t.Errorf("it ends with %v", waiter.ProcessState)
	}
	must.Succeed(t, lockers["flock"](holder, unix.F_UNLCK, false), lockers["flock"](holder, unix.F_WRLCK, false))
}

func TestASignalEndsTheWaitForAGracePeriod(t *testing.T) {
	s := newLockSite(t, "--lease=10m")
	must.Succeed(t, lockers["flock"](s.open(t, 0, os.O_RDWR), unix.F_WRLCK, false), s.server.Process.Kill(), s.mounts[0].Process.Kill())
	_ = s.server.wait()
	root.command(s.args...).start(t)
	busy := exec.Command("sh", "-c", `while test -e "$0"; do sleep 0.1; done`, s.mounts[1].dir+"/f") // so the server is not silent
	must.Succeed(t, busy.Start())
	waiter := exec.Command("flock", "--timeout", "0.2", "--conflict-exit-code", "7", s.mounts[1].dir+"/f", "true")
	if _ = waiter.Run(); waiter.ProcessState.ExitCode() != 7 {
		t.Errorf("it ends with %v", waiter.ProcessState)
	}
	must.Succeed(t, os.Remove(s.dir+"/f"), busy.Wait())
}

func TestALockOutlivesTheServerAndEndsWithTheMount(t *testing.T) {
	s := newLockSite(t)
	lock := lockers["POSIX"]
	holder := s.open(t, 0, os.O_RDWR)
	rival := s.open(t, 1, os.O_RDWR)
	must.Succeed(t, lock(holder, unix.F_WRLCK, false), s.server.Process.Kill())
	_ = s.server.wait()
	root.command(s.args...).start(t)
	fails(t, "a rival", lock(rival, unix.F_RDLCK, false), unix.EAGAIN)
	_, err := holder.WriteString("kept")
	must.Succeed(t, err, s.mounts[0].Process.Signal(syscall.SIGTERM), s.mounts[0].wait(), lock(rival, unix.F_WRLCK, false), rival.Close())
	holds(t, s.dir+"/f", "kept")
}

func TestAMountThatHasLostALockWritesNothing(t *testing.T) {
	s := newLockSite(t, "--lease=2s")
	lock := lockers["POSIX"]
	holder := s.open(t, 0, os.O_RDWR)
	rival := s.open(t, 1, os.O_RDWR)
	must.Succeed(t, lock(holder, unix.F_WRLCK, false), s.mounts[0].Process.Signal(syscall.SIGSTOP))
	err := lock(rival, unix.F_WRLCK, true)
	_, failure := rival.WriteString("rival")
	must.Succeed(t, errors.Join(err, failure, rival.Close(), s.mounts[0].Process.Signal(syscall.SIGCONT)))
	_, _ = holder.WriteString("stale data") // which may not know yet
	fails(t, "fsync", errors.Join(holder.Sync(), second(holder.WriteString("more"))), unix.EIO)
	fails(t, "a new descriptor", second(s.open(t, 0, os.O_WRONLY).WriteString("more")), unix.EIO)
	fails(t, "ftruncate", holder.Truncate(1), unix.EIO)
	fails(t, "truncate", os.Truncate(holder.Name(), 1), unix.EIO)
	fails(t, "O_TRUNC", second(os.Create(holder.Name())), unix.EIO)
	fails(t, "a lock", lock(holder, unix.F_WRLCK, false), unix.EIO)
	fails(t, "close", holder.Close(), unix.EIO)
	holds(t, s.dir+"/f", "rival")
	again := s.open(t, 0, os.O_RDWR)
	must.Succeed(t, lock(again, unix.F_WRLCK, false), second(again.WriteString("again")), again.Close())
	holds(t, s.dir+"/f", "again")
}

func second[T any](_ T, err error) error { return err }
