//go:build interop && full

package soak

import (
	"bufio"
	"crypto/sha256"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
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
