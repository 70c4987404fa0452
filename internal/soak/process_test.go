//go:build interop && full

package soak

import (
	"bufio"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"testing"
)

// roleVariable makes the test binary a server, a client or a hog.
const roleVariable = "VERBENA_SOAK_ROLE"

func TestMain(m *testing.M) {
	runtime.MemProfileRate = 16 << 10
	role := os.Getenv(roleVariable)
	if role == "" {
		os.Exit(m.Run())
	}
	ip, dir, generation := os.Args[1], os.Args[2], must(strconv.Atoi(os.Args[3]))
	switch role {
	case "server":
		serve(ip, dir, uint64(generation))
	case "client": // what a killed one had in flight may land late, so the next has other regions
		new(crew).start(ip, dir, len(schemes)*(1+generation%(regions/len(schemes)-1)), uint64(generation))
	case "hog":
		go func() {
			for sum := [32]byte{}; ; {
				sum = sha256.Sum256(sum[:])
			}
		}()
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); { // it ends with the test
		check(json.NewEncoder(os.Stdout).Encode(measure()))
	}
}

// usage is what a process holds. Heap leaves out Cached.
type usage struct{ Goroutines, Descriptors, Heap, Cached, Resident int }

func (u usage) String() string {
	return fmt.Sprintf("%3d goroutines, %3d descriptors, heap %5.1f + %4.1f MiB, resident %3d MiB",
		u.Goroutines, u.Descriptors, float64(u.Heap)/(1<<20), float64(u.Cached)/(1<<20), u.Resident>>20)
}

func measure() (u usage) {
	var memory runtime.MemStats
	runtime.GC() // and once more below, for sync.Pool
	debug.FreeOSMemory()
	runtime.ReadMemStats(&memory)
	must(fmt.Sscan(string(must(os.ReadFile("/proc/self/statm"))), new(int), &u.Resident))
	u.Cached = cachedReplies()
	return usage{runtime.NumGoroutine(), len(must(os.ReadDir("/proc/self/fd"))), int(memory.HeapAlloc) - u.Cached, u.Cached, u.Resident * os.Getpagesize()}
}

// cachedReplies estimates the memory of NFS's duplicate request cache. That has a limit, but fills for 15 minutes.
func cachedReplies() (bytes int) {
	n, _ := runtime.MemProfile(nil, false)
	records := make([]runtime.MemProfileRecord, 2*n)
	n, _ = runtime.MemProfile(records, false)
	for _, r := range records[:min(n, len(records))] {
		for frames, more := runtime.CallersFrames(r.Stack()), r.InUseObjects() > 0; more; {
			var frame runtime.Frame
			if frame, more = frames.Next(); strings.Contains(frame.Function, "(*replyCache)") {
				sampled := -math.Expm1(-float64(r.InUseBytes()/r.InUseObjects()) / float64(runtime.MemProfileRate))
				bytes += int(float64(r.InUseBytes()) / sampled)
				break
			}
		}
	}
	return bytes
}

type process struct {
	t       *testing.T
	cmd     *exec.Cmd
	asks    io.Writer
	answers *json.Decoder
	kill    func()
}

// spawn returns once the process is ready. It must not end by itself.
func spawn(t *testing.T, role, ip, dir string, generation int) *process {
	cmd := exec.Command(must(os.Executable()), ip, dir, strconv.Itoa(generation))
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role), os.Stderr
	p := &process{t: t, cmd: cmd, asks: must(cmd.StdinPipe()), answers: json.NewDecoder(must(cmd.StdoutPipe()))}
	check(cmd.Start())
	p.kill = sync.OnceFunc(func() {
		if _, _ = cmd.Process.Kill(), cmd.Wait(); cmd.ProcessState.Exited() {
			t.Errorf("a %s ended by itself: %v", role, cmd.ProcessState)
		}
	})
	p.measure()
	return p
}

func (p *process) measure() (u usage) {
	_, _ = io.WriteString(p.asks, "\n")
	if err := p.answers.Decode(&u); err != nil {
		p.t.Errorf("a process is gone: %v", err)
	}
	return u
}
