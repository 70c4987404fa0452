//go:build interop

package interop

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testkit/must"
	"github.com/verbena-rdma/verbena/internal/wire/wiretest"
)

// buildDropIn lays out verbena and its libraries as make does, where an unprivileged user can run them.
var buildDropIn = sync.OnceValue(func() error {
	err := build()
	libraries := []string{"make", "-s", "-j2", "-C", "../../dropin", "OUT=" + filepath.Join(scratch, "lib/verbena")}
	if prebuilt != "" {
		libraries = []string{"cp", "-R", filepath.Join(filepath.Dir(prebuilt), "../lib"), scratch}
	}
	for _, step := range [][]string{
		{"install", "-D", filepath.Join(scratch, "verbena"), filepath.Join(scratch, "bin/verbena")},
		libraries,
		{"chmod", "-R", "a+rX", filepath.Join(scratch, "bin"), filepath.Join(scratch, "lib")},
	} {
		if err == nil {
			_, err = setUp(step...)
		}
	}
	return err
})

// site is a network namespace in which programs run as nobody, in a directory that they can write.
type site struct {
	t        *testing.T
	name     string
	dir      string
	asRoot   bool
	patience time.Duration
	runFlags []string // for every verbena run in the site
}

var sites atomic.Int32

// newSite returns a site that has only loopback. What still runs there when the test ends is killed.
func newSite(t *testing.T) *site {
	t.Helper()
	s := siteIn(t, fmt.Sprintf("%s-%d", labName, sites.Add(1)))
	_, err := setUp("sh", "-ec", `ip netns add "$0"; ip -n "$0" link set lo up`, s.name)
	t.Cleanup(func() {
		if _, err := setUp("sh", "-c", `ip netns pids "$0" | xargs -r kill -9; ip netns del "$0"`, s.name); err != nil {
			t.Error(err)
		}
	})
	must.Succeed(t, err)
	return s
}

// labSite returns the site that the lab's guests can reach.
func labSite(t *testing.T) *site {
	t.Helper()
	must.Succeed(t, boot())
	s := siteIn(t, labName)
	s.runFlags = []string{"--give-up", "1m"} // an emulated guest can be slower than any retry count allows
	return s
}

func siteIn(t *testing.T, namespace string) *site {
	t.Helper()
	must.Succeed(t, buildDropIn())
	dir := filepath.Dir(captureFile(t))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return &site{t: t, name: namespace, dir: dir}
}

func (s *site) path(name string) string { return filepath.Join(s.dir, name) }

// command returns a command in the site, on whose PATH verbena is.
func (s *site) command(args ...string) *exec.Cmd {
	if !s.asRoot {
		args = append([]string{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=keep"}, args...)
	}
	cmd := commandWithin(s.t, max(s.patience, lifetime), append([]string{"ip", "netns", "exec", s.name}, args...)...)
	cmd.Dir = s.dir
	cmd.Env = []string{"HOME=" + s.dir, "TMPDIR=" + s.dir, "LC_ALL=C", "PATH=" + scratch + "/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
	return cmd
}

// run starts a shell script under verbena run, which is given some flags. A single command takes the shell's place.
func (s *site) run(flags, format string, args ...any) *process {
	s.t.Helper()
	words := slices.Concat(launcher(), s.runFlags, strings.Fields(flags))
	return start(s.t, s.command(append(words, "--", "bash", "-c", fmt.Sprintf(format, args...))...))
}

// listens waits until a process listens on a port, of TCP or of the RDMA CM.
func (s *site) listens(p *process, port int) *process {
	s.t.Helper()
	cm := regexp.MustCompile(fmt.Sprintf(`"port":\s*%d\b`, port))
	for {
		out, _ := s.command("sh", "-c", fmt.Sprintf("ss -Hltn 'sport = :%d'; verbena status --json", port)).Output()
		if cm.Match(out) || strings.HasPrefix(string(out), "LISTEN") {
			return p
		}
		select {
		case <-p.exited:
			s.t.Fatalf("it ended without listening on port %d: %v", port, p)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// usedRDMA checks that a capture is sound, and holds at least so many RoCE packets.
func usedRDMA(t *testing.T, file string, packets int) {
	t.Helper()
	if seen := new(wiretest.Counts).Check(t, file); seen.Packets < packets {
		t.Errorf("the capture has %d RoCE packets, and at least %d were due", seen.Packets, packets)
	}
}
