package main

import (
	"fmt"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// witness tells a signal that went to the whole process group, as Ctrl-C does, from one for this process alone. Go
// does not say who sent a signal. So where there is a terminal, the group has one more process, a cat, which a signal
// from the keyboard kills. It ignores the others: signals are handled in any order, so its death must mean one thing.
type witness struct {
	mu  sync.Mutex
	cat *os.Process // nil if there is none
	end *os.File    // of the socket that it echoes
}

func fromKeyboard(sig os.Signal) bool { return sig == unix.SIGINT || sig == unix.SIGQUIT }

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
	cat := exec.Command("/bin/sh", "-c", `trap '' "$@"; exec /bin/cat`, "sh")
	for _, sig := range passedOn {
		if !fromKeyboard(sig) {
			cat.Args = append(cat.Args, fmt.Sprintf("%d", sig))
		}
	}
	if cat.Stdin, cat.Stdout = theirs, theirs; cat.Start() != nil {
		_ = ours.Close()
		return
	}
	_ = unix.Prlimit(cat.Process.Pid, unix.RLIMIT_CORE, &unix.Rlimit{}, nil) // SIGQUIT is to leave no file
	w.cat, w.end = cat.Process, ours
	if w.echo() != nil {
		w.kill()
	}
}

// echo fails if the process has a fatal signal pending, or has had one.
func (w *witness) echo() error {
	_ = w.end.SetDeadline(time.Now().Add(5 * time.Second)) // somebody may have stopped it
	_, err := w.end.Write([]byte{0})
	if err == nil {
		_, err = w.end.Read(make([]byte, 1))
	}
	return err
}

// sawOne reports whether the group has had a signal from the keyboard since the last call. The kernel signals a
// group's newer processes first.
func (w *witness) sawOne() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.cat == nil {
		return false
	}
	err := w.echo()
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
