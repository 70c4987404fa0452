//go:build interop

package interop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testkit/must"
)

// patience bounds every wait. The guest is emulated, and the machine may be busy.
const patience = 2 * time.Minute

// lifetime is how long a command may run.
var lifetime = patience

// ends is the two addresses of the lab's RoCE link in one IP version. They exist only in the lab's namespace.
type ends struct{ name, host, guest string }

var (
	ipv4     = ends{"IPv4", "192.0.2.1", "192.0.2.2"}
	ipv6     = ends{"IPv6", "2001:db8:1::1", "2001:db8:1::2"}
	families = []ends{ipv4, ipv6}
)

var (
	labName  = fmt.Sprintf("interop%d", os.Getpid())
	scratch  string // a directory that any user can read
	teardown = func() error { return nil }
)

func TestMain(m *testing.M) {
	if isInner {
		os.Exit(m.Run())
	}
	// Under nohup or in the background these are ignored, which programs would inherit. They do not inherit a handler.
	for _, sig := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(sig) {
			signal.Notify(make(chan os.Signal, 1), sig)
		}
	}
	var err error
	scratch, err = os.MkdirTemp("/tmp", "verbena-interop")
	if err == nil { // TMPDIR may be root's alone
		err = os.Chmod(scratch, 0o755)
	}
	status := 1
	if err == nil {
		status = m.Run()
	}
	if err = errors.Join(err, teardown(), os.RemoveAll(scratch)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		status = 1
	}
	os.Exit(status)
}

func labEnv() []string {
	return append(os.Environ(), "LAB_NAME="+labName, "LAB_MEMORY=1G", "LAB_MTU=9000")
}

// setUp runs a step that all tests share.
func setUp(args ...string) (string, error) {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = labEnv()
	out, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%v: %w\n%s", args, err, out)
	}
	return strings.TrimSpace(string(out)), nil
}

// installTools installs sets of programs. It has no time limit, since dpkg must not be cut short.
func installTools(t *testing.T, sets ...string) {
	t.Helper()
	_, err := setUp(append([]string{"../../scripts/install-tools"}, sets...)...)
	must.Succeed(t, err)
}

// prebuilt is the bin/verbena that make has built, if the tests are not to build their own.
var prebuilt = os.Getenv("VERBENA")

// build puts verbena and this test program where an unprivileged user can run them.
var build = sync.OnceValue(func() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	step := []string{"go", "build", "-buildvcs=false", "-o", scratch, "../../cmd/verbena"}
	if prebuilt != "" {
		step = []string{"cp", prebuilt, filepath.Join(scratch, "verbena")}
	}
	_, err = setUp(step...)
	_, copyErr := setUp("install", "-m", "755", self, filepath.Join(scratch, "tests"))
	if _, chmodErr := setUp("chmod", "-R", "a+rX", scratch); err == nil {
		err = cmp.Or(copyErr, chmodErr)
	}
	return err
})

var boot = sync.OnceValue(func() error {
	share, err := setUp("../lab/lab", "share")
	if err != nil {
		return err
	}
	// The janitor acts when its input ends, so the lab also goes if this process panics or is killed.
	janitor := exec.Command("sh", "-c", `cat; ../lab/lab down; rm -rf "$0"`, filepath.Dir(share))
	janitor.Env = labEnv()
	janitor.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	var janitorInput io.Closer
	janitorInput, err = janitor.StdinPipe()
	if err == nil {
		err = janitor.Start()
	}
	if err != nil {
		return err
	}
	teardown = func() error { return errors.Join(janitorInput.Close(), janitor.Wait()) }
	if _, err := setUp("../lab/lab", "up"); err != nil {
		return err
	}
	_, err = setUp("gcc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", share+"/peer", "testdata/peer.c", "-libverbs", "-lrdmacm")
	return err
})

func command(t *testing.T, args ...string) *exec.Cmd { return commandWithin(t, lifetime, args...) }

func commandWithin(t *testing.T, limit time.Duration, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env, cmd.WaitDelay = labEnv(), time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// guest returns a shell command in the guest. Like host, it boots the lab if that has not been done.
func guest(t *testing.T, format string, args ...any) *exec.Cmd {
	t.Helper()
	must.Succeed(t, boot())
	return command(t, "../lab/lab", "guest", fmt.Sprintf(format, args...))
}

// host returns a shell command, as root in the lab's namespace.
func host(t *testing.T, format string, args ...any) *exec.Cmd {
	t.Helper()
	must.Succeed(t, boot())
	return command(t, "../lab/lab", "host", "sh", "-ec", fmt.Sprintf(format, args...))
}

// unprivileged returns the words that run one of the built programs as nobody.
func unprivileged(t *testing.T, program string, args ...string) []string {
	t.Helper()
	must.Succeed(t, build())
	return append([]string{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", filepath.Join(scratch, program)}, args...)
}

// inLab returns one of the built programs, as nobody in the lab's namespace.
func inLab(t *testing.T, program string, args ...string) *exec.Cmd {
	t.Helper()
	must.Succeed(t, boot())
	return command(t, append([]string{"../lab/lab", "host"}, unprivileged(t, program, args...)...)...)
}

// setMTU sets the MTU of the RoCE link at each end, until the test ends.
func setMTU(t *testing.T, ofHost, ofGuest int) {
	set := func(ofHost, ofGuest int) {
		run(t, host(t, "ip link set roce2 mtu %d; ip link set roce mtu %[1]d", ofHost))
		run(t, guest(t, "ip link set eth1 mtu %d", ofGuest))
	}
	t.Cleanup(func() { set(9000, 9000) })
	set(ofHost, ofGuest)
}
