package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ending is how a program ended.
type ending struct {
	status syscall.WaitStatus
	alone  bool // it left no process behind
}

// err returns the error that ends this process in the same way.
func (e ending) err() error {
	const signalled = 128 // what a shell adds to the signal's number
	switch {
	case e.status.Signaled():
		dieOf(e.status.Signal())
		return statusError{nil, signalled + int(e.status.Signal())}
	case e.status.ExitStatus() != 0:
		return statusError{nil, e.status.ExitStatus()}
	}
	return nil
}

// dieOf ends this process by a signal, without a core file that would replace the program's. Process 1 survives it.
func dieOf(sig syscall.Signal) {
	var byDefault [4]uint64 // the kernel's struct sigaction; package signal can only restore Go's own handler
	const maskSize = 8
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig), uintptr(unsafe.Pointer(&byDefault)), 0, maskSize, 0, 0)
	_ = unix.Kill(os.Getpid(), sig)
	time.Sleep(100 * time.Millisecond)
}

// passedOn are the signals that are meant for the program. Those of job control act on both processes by themselves.
var passedOn = []os.Signal{
	unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGABRT,
}

// supervise runs a program to its end.
func supervise(path string, args, environ []string) (ending, error) {
	signals := make(chan os.Signal, 16)
	signal.Reset() // a second signal must not kill this process and leave the program running
	for _, sig := range passedOn {
		if !signal.Ignored(sig) { // as under nohup
			signal.Notify(signals, sig)
		}
	}
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) // to know whether a daemon remains
	// Descriptors above 2 that this process inherited stay open, as make's jobserver needs.
	attr := &os.ProcAttr{
		Env: environ, Files: []*os.File{os.Stdin, os.Stdout, os.Stderr}, Sys: &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL},
	}
	group := newWitness()
	defer group.close()
	process, err := os.StartProcess(path, args, attr)
	if errors.Is(err, unix.ENOEXEC) { // a script without a #! line
		process, err = os.StartProcess("/bin/sh", append([]string{"sh", path}, args[1:]...), attr)
	}
	if err != nil {
		return ending{alone: true}, statusError{fmt.Errorf("cannot run %q: %w", path, errors.Unwrap(err)), 126}
	}
	go func() {
		for sig := range signals {
			// The program has had the terminal's signals too, unless it has left the group.
			typed := fromKeyboard(sig) && group.sawOne()
			if its, _ := unix.Getpgid(process.Pid); !typed || its != unix.Getpgrp() {
				_ = process.Signal(sig) // it may have just ended
			}
		}
	}()
	return reap(process.Pid, group)
}

// reap collects the program, and the orphans that end before it.
func reap(program int, group *witness) (end ending, err error) {
	for flags := 0; ; {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, flags, nil); {
		case pid == program:
			end.status, flags = status, syscall.WNOHANG
			group.close()
		case pid > 0 || errors.Is(err, unix.EINTR):
		case flags == 0:
			return end, fmt.Errorf("cannot wait for the program: %w", err)
		default:
			end.alone = err != nil
			return end, nil
		}
	}
}
