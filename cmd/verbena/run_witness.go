package main

import (
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// witness tells a signal that went to the whole process group, as Ctrl-C does, from one for this process alone. Go
// does not say who sent a signal. So where there is a terminal, the group has one more process, a cat, which such a
// signal kills.
type witness struct {
	mu  sync.Mutex
	cat *os.Process // nil if there is none
	end *os.File    // of the socket that it echoes
}

func newWitness() *witness {
	w := new(witness)
	if terminal, err := os.Open("/dev/tty"); err == nil {
		_ = terminal.Close()
		w.start()
	}
	return w
}

// start leaves the witness without a process if it fails, and every signal is then passed on.
func (w *witness) start() {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	_ = unix.SetNonblock(ends[0], true) // for its deadline
	ours, theirs := os.NewFile(uintptr(ends[0]), "witness"), os.NewFile(uintptr(ends[1]), "witness")
	defer func() { _ = theirs.Close() }()
	cat := exec.Command("/bin/cat")
	if cat.Stdin, cat.Stdout = theirs, theirs; cat.Start() != nil {
		_ = ours.Close()
		return
	}
	_ = unix.Prlimit(cat.Process.Pid, unix.RLIMIT_CORE, &unix.Rlimit{}, nil) // SIGQUIT is to leave no file
	w.cat, w.end = cat.Process, ours
}

// sawOne reports whether the group has had a signal since the last call. The kernel signals a group's newer processes
// first, and a process that has a fatal signal pending echoes nothing.
func (w *witness) sawOne() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.cat == nil {
		return false
	}
	_ = w.end.SetDeadline(time.Now().Add(5 * time.Second)) // somebody may have stopped it
	_, err := w.end.Write([]byte{0})
	if err == nil {
		_, err = w.end.Read(make([]byte, 1))
	}
	if err != nil {
		w.kill()
		w.start()
	}
	return err != nil && !os.IsTimeout(err)
}

// close ends the process, so that it is not taken for one that the program has left behind.
func (w *witness) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.cat != nil {
		w.kill()
	}
}

func (w *witness) kill() {
	_, _ = w.end.Close(), w.cat.Kill()
	_, _ = w.cat.Wait() // unless it has been reaped with the orphans
	w.cat = nil
}
