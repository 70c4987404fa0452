//go:build interop

package interop

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testkit/must"
	"github.com/verbena-rdma/verbena/rsocket"
)

// These tests put a proxy made of package rsocket between a client and a server on Linux. So Verbena has both roles, and
// rdma-core's own programs check every byte.

// rsocketLinks are the lab's two fabrics.
var rsocketLinks = map[string]ends{"roce": ipv4, "iwarp": iwarpLinks[0]}

// rsocketTools is where conda-forge's rdma-core is, in the guest as on the host, since its paths are built in.
var rsocketTools = filepath.Join(cmp.Or(os.Getenv("VERBENA_TOOLS"), "/var/tmp/verbena-tools"), "rdma-core")

var rsocketInstall = sync.OnceValue(func() error {
	share, err := setUp("../lab/lab", "share")
	for _, step := range [][]string{
		{"../../scripts/install-tools", "rsocket"},
		{"gcc", "-O2", "-Wall", "-Wextra", "-Werror", "-o", share + "/rhalf", "testdata/rhalf.c", "-lrdmacm"},
		{"sh", "-ec", `cd "$0"; tar cf "$1/rdma-core.tar" bin/rstream bin/rcopy etc/libibverbs.d/rxe.driver etc/libibverbs.d/siw.driver lib/libibverbs* lib/librdmacm* lib/libnl-*`, rsocketTools, share},
		{"../lab/lab", "guest", fmt.Sprintf("mkdir -p %s && cd %[1]s && tar xf /share/rdma-core.tar && cp /share/rhalf bin/", rsocketTools)},
	} {
		if err == nil {
			_, err = setUp(step...)
		}
	}
	return err
})

// TestRsocketProxy is the proxy's process. It serves one client, and says how each direction ended.
func TestRsocketProxy(t *testing.T) {
	from, to, _ := strings.Cut(os.Getenv("VERBENA_RSOCKET_PROXY"), " ")
	if from == "" {
		return
	}
	config := rsocket.Config{Host: &verbena.Host{GiveUp: patience / 2}, Linger: patience / 2}
	defer config.Host.Close()
	listener, err := rsocket.Listen(context.Background(), from, &config)
	must.Succeed(t, err)
	fmt.Println("listening")
	client, err := listener.Accept()
	must.Succeed(t, err)
	server, err := rsocket.Dial(context.Background(), to, &config)
	must.Succeed(t, err)
	fmt.Println("connected")
	var both sync.WaitGroup
	for name, c := range map[string][2]io.ReadWriter{"up": {server, client}, "down": {client, server}} {
		both.Go(func() {
			n, err := rsocketForward(c[0], c[1])
			fmt.Printf("%s: %d bytes, then %v\n", name, n, err)
			_ = c[0].(*rsocket.Conn).CloseWrite() // nothing else closes it
		})
	}
	both.Wait()
	must.Succeed(t, cmp.Or(client.Close(), server.Close()))
}

// rsocketForward copies, in writes of at most $VERBENA_RSOCKET_PIECE bytes if that is set.
func rsocketForward(to io.Writer, from io.Reader) (int64, error) {
	if piece, err := strconv.Atoi(os.Getenv("VERBENA_RSOCKET_PIECE")); err == nil {
		return io.CopyBuffer(to, struct{ io.Reader }{from}, make([]byte, piece))
	}
	return io.Copy(to, from)
}

// rsocketPrefix starts one of those programs in the guest.
func rsocketPrefix() string {
	return fmt.Sprintf("LD_LIBRARY_PATH=%s/lib timeout %.0f %[1]s/bin/", rsocketTools, lifetime.Seconds()-10)
}

func rsocketServer(t *testing.T, command string, port int) *process {
	t.Helper()
	return start(t, guest(t, `%s%s & until rdma resource show cm_id | grep -q "LISTEN.*:%d "; do kill -0 $! || exit; sleep 0.05; done
		echo "ready $!"; wait $!`, rsocketPrefix(), command, port)).prints("ready")
}

// rsocketBetween starts a server in the guest, the proxy, and a client. In their commands, HOST and PORT stand for
// where to listen or connect.
func rsocketBetween(t *testing.T, scheme string, link ends, server, client string) (s, proxy, c *process) {
	t.Helper()
	must.Succeed(t, boot())
	must.Succeed(t, rsocketInstall())
	near, far := newPort(), newPort()
	fill := func(command, host string, port int) string {
		return strings.NewReplacer("HOST", host, "PORT", fmt.Sprint(port)).Replace(command)
	}
	s = rsocketServer(t, fill(server, link.guest, far), far)
	cmd := inLab(t, "tests", "-test.run", "^TestRsocketProxy$")
	cmd.Env = append(cmd.Env, "VERBENA_INTEROP_INNER=1",
		fmt.Sprintf("VERBENA_RSOCKET_PROXY=%s://%s %[1]s://%[3]s", scheme, hostPort(link.host, near), hostPort(link.guest, far)))
	proxy = start(t, cmd).prints("listening")
	return s, proxy, start(t, guest(t, "%s%s", rsocketPrefix(), fill(client, link.host, near)))
}

// rsocketEndsCleanly checks how many bytes the proxy carried, and that both streams had a proper end.
func rsocketEndsCleanly(t *testing.T, proxy *process, up, down int) {
	t.Helper()
	out := proxy.exits(0)
	if !strings.Contains(out, fmt.Sprintf("up: %d bytes, then <nil>", up)) || !strings.Contains(out, fmt.Sprintf("down: %d bytes, then <nil>", down)) {
		t.Errorf("want %d bytes up and %d down:\n%s", up, down, out)
	}
}

func rsocketStream(t *testing.T, scheme string, link ends, size, count, iterations int) {
	t.Helper()
	const syncSize = 16
	flags := fmt.Sprintf(" -p PORT -T v -S %d -C %d -I %d", size, count, iterations)
	server, proxy, client := rsocketBetween(t, scheme, link, "rstream -b HOST"+flags, "rstream -s HOST"+flags)
	for _, p := range []*process{client, server} {
		if out := p.exits(0); !strings.Contains(out, "custom") || strings.Contains(out, "verification failed") {
			t.Errorf("%v", p)
		}
	}
	rsocketEndsCleanly(t, proxy, syncSize+size*count*iterations, syncSize+size*count*iterations)
}

func TestRsocketRstream(t *testing.T) {
	for scheme, link := range rsocketLinks {
		t.Run(scheme, func(t *testing.T) {
			rsocketStream(t, scheme, link, 33, 1000, 2) // more messages than either end has credits
			rsocketStream(t, scheme, link, 700_001, 3, 2)
		})
	}
	t.Run("IPv6", func(t *testing.T) { rsocketStream(t, "roce", ipv6, 4096, 10, 10) })
}

func TestRsocketHalfClose(t *testing.T) {
	for scheme, link := range rsocketLinks {
		t.Run(scheme, func(t *testing.T) {
			server, proxy, client := rsocketBetween(t, scheme, link, "rhalf HOST PORT s", "rhalf HOST PORT c")
			client.exits(0)
			server.exits(0)
			rsocketEndsCleanly(t, proxy, 3000, 4)
		})
	}
}

// rsocketCopy has rcopy send a file from Linux to Verbena, and from there to Linux.
func rsocketCopy(t *testing.T, scheme string, size int) {
	must.Succeed(t, boot())
	share, err := setUp("../lab/lab", "share")
	must.Succeed(t, err)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	must.Succeed(t, os.WriteFile(share+"/rcopy.in", data, 0o644))
	run(t, guest(t, "mv /share/rcopy.in /tmp/"))
	server, proxy, client := rsocketBetween(t, scheme, rsocketLinks[scheme], "rcopy -p PORT", "rcopy /tmp/rcopy.in HOST:/tmp/rcopy.out -p PORT")
	client.exits(0)
	if out := proxy.exits(0); strings.Count(out, "then <nil>") != 2 {
		t.Error(out)
	}
	rsocketKill(t, server)
	run(t, guest(t, "cmp /tmp/rcopy.in /tmp/rcopy.out && rm /tmp/rcopy.*"))
}

// rsocketKill kills the program that a server's timeout(1) runs.
func rsocketKill(t *testing.T, server *process) {
	_, pid, _ := strings.Cut(server.stdout.String(), "ready ")
	run(t, guest(t, "kill -KILL $(cat /proc/%s/task/%[1]s/children)", strings.Fields(pid)[0]))
	<-server.exited
}

func TestRsocketRcopy(t *testing.T) {
	for scheme := range rsocketLinks {
		t.Run(scheme, func(t *testing.T) { rsocketCopy(t, scheme, 5_000_001) })
	}
}

func TestRsocketRcopyWithLoss(t *testing.T) {
	losing(1)(t, func() { rsocketCopy(t, "roce", 10_000_000) })
}

func TestRsocketKilledLinuxPeer(t *testing.T) {
	for scheme, link := range rsocketLinks {
		t.Run(scheme, func(t *testing.T) {
			const flags = " -p PORT -S 1000 -C 1 -I 100000000"
			server, proxy, _ := rsocketBetween(t, scheme, link, "rstream -b HOST"+flags, "rstream -s HOST"+flags)
			proxy.prints("connected")
			rsocketKill(t, server)
			if out := proxy.prints("down: ").stdout.String(); !regexp.MustCompile(`down: \d+ bytes, then .*connection reset`).MatchString(out) {
				t.Error(out)
			}
		})
	}
}

// On a card every byte is copied, since its memory must be registered. The peer is Verbena on the host.
func TestRsocketOnNIC(t *testing.T) {
	must.Succeed(t, boot())
	must.Succeed(t, installInGuest())
	for scheme, link := range rsocketLinks {
		t.Run(scheme, func(t *testing.T) {
			at := hostPort(link.host, newPort())
			start(t, inLab(t, "verbena", "bench", "--listen", scheme+"://"+at, "--give-up=1m")).prints("listening on")
			out := onNIC(t, "%s && %[1]s --latency --size=300k", "verbena bench stream --time=200ms --give-up=1m nic://"+at).exits(0)
			if strings.Count(out, "data checked") != 2 {
				t.Error(out)
			}
		})
	}
}
