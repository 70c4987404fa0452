//go:build interop

package interop

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testkit/must"
)

// socketsBuild builds each scenario program twice: as it is for TCP, and with an r before its name for rsockets.
var socketsBuild = sync.OnceValue(func() error {
	err := buildDropIn()
	for _, name := range []string{"same", "streams", "reach"} {
		for prefix, flags := range map[string]string{"": "", "r": "-DRSOCKETS -lrdmacm"} {
			if err == nil {
				_, err = setUp("sh", "-ec", `gcc -O1 -Wall -Wextra -Werror -o "$0" "$1" $2; chmod 755 "$0"`,
					filepath.Join(scratch, "bin", prefix+name), "testdata/"+name+".c", flags)
			}
		}
	}
	if err == nil {
		_, err = setUp("../../scripts/install-tools", "sockets")
	}
	if err == nil { // Debian's package redis-server is this link, and a service that is not wanted
		err = os.Symlink("/usr/bin/redis-check-rdb", filepath.Join(scratch, "bin/redis-server"))
	}
	return err
})

func socketsSite(t *testing.T) *site {
	t.Helper()
	must.Succeed(t, socketsBuild())
	return newSite(t)
}

// socketsQuiet checks that a run succeeds and has nothing to say, as it would if it fell back to TCP.
func socketsQuiet(p *process) string {
	p.t.Helper()
	out := p.exits(0)
	if strings.Contains(p.stderr.String(), "verbena:") {
		p.t.Errorf("%v", p)
	}
	return out
}

// socketsEveryWay runs a scenario with --sockets and with rsockets, on each device that can.
func socketsEveryWay(t *testing.T, scenario string) {
	for _, way := range [][2]string{{"--sockets", ""}, {"--sockets --device=shm", ""}, {"", "r"}, {"--device=iwarp", "r"}, {"--device=shm", "r"}} {
		t.Run(way[1]+way[0], func(t *testing.T) { socketsQuiet(socketsSite(t).run(way[0], "%s%s", way[1], scenario)) })
	}
}

func TestSocketsAreTheSameAsTCP(t *testing.T) { socketsEveryWay(t, "same 150") }

func TestSocketsShutdownWakesPollWithTCPsBits(t *testing.T) {
	socketsEveryWay(t, "streams shutdowns")
}

func TestSocketsLetOneThreadConnectAndThenAccept(t *testing.T) { socketsEveryWay(t, "streams names") }

func TestSocketsPollBesideOtherDescriptors(t *testing.T) { socketsEveryWay(t, "streams mixed") }

func TestSocketsSurviveDupForkAndExec(t *testing.T) {
	socketsQuiet(socketsSite(t).run("--sockets", "streams inherited"))
}

func TestSocketsAreRefusedAsTCPIs(t *testing.T) {
	s := socketsSite(t)
	s.run("--sockets", "streams refusals").exits(0)
	for _, device := range []string{"roce", "iwarp", "shm"} {
		s.run("--device="+device, "rstreams refusals").exits(0)
	}
	if p := s.run("--sockets --device=iwarp", "true"); p.exits(2) != "" || !strings.Contains(p.stderr.String(), "cannot share a port") {
		t.Error(p)
	}
}

func TestSocketsConnectWithoutBlocking(t *testing.T) {
	const slowly = "--fault=delay:packet=req,time=3s"
	all := []*process{socketsSite(t).run(slowly, "rstreams slow")}
	for _, scenario := range []string{"slow", "slow_tcp", "interrupted"} {
		all = append(all, socketsSite(t).run("--sockets "+slowly, "streams %s", scenario))
	}
	for _, p := range all {
		p.exits(0)
	}
}

func TestSocketsFallBackToTCP(t *testing.T) {
	s := socketsSite(t)
	p := s.run("--sockets", "streams tcp")
	p.exits(0)
	if !regexp.MustCompile(`^verbena: .*TCP is used \(peer 127.0.0.1:\d+\).*\n$`).MatchString(p.stderr.String()) {
		t.Errorf("want one line about TCP: %v", p)
	}
	p = s.run("", "rstreams tcp")
	if p.exits(1) != "" || !strings.Contains(p.stderr.String(), "Connection refused") {
		t.Errorf("an rsocket is never TCP: %v", p)
	}
}

// socketsListens waits for a CM port. The TCP port is open a moment sooner.
func socketsListens(s *site, port int) {
	s.t.Helper()
	run(s.t, s.command("sh", "-c", fmt.Sprintf(`until verbena status | grep -q 'listening on port %d:'; do sleep 0.02; done`, port)))
}

// socketsNoRelay waits until the site has no relay, and so no device.
func socketsNoRelay(s *site) {
	s.t.Helper()
	run(s.t, s.command("sh", "-c", "while ss -Hxl | grep -q verbena; do sleep 0.05; done"))
}

func socketsData(s *site, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	must.Succeed(s.t, os.WriteFile(s.path("in"), data, 0o644))
	return data
}

func socketsArrived(s *site, data []byte) {
	s.t.Helper()
	if got, err := os.ReadFile(s.path("out")); err != nil || !bytes.Equal(got, data) {
		s.t.Errorf("%d bytes of %d arrived: %v", len(got), len(data), err)
	}
}

// The writer and its `verbena run` are gone before the reader has read.
func TestSocketsOutlastTheirProgram(t *testing.T) {
	s := socketsSite(t)
	data := socketsData(s, 8<<20)
	reader := s.run("--sockets", "streams sink 7000 | { until [ -e go ]; do sleep 0.02; done; cat >out; }")
	socketsListens(s, 7000)
	writer := s.run("--sockets", "streams source 7000 <in")
	select {
	case <-writer.exited:
	case <-time.After(5 * time.Second): // the host's socket buffers are too small for that
	}
	must.Succeed(t, os.WriteFile(s.path("go"), nil, 0o644))
	writer.exits(0)
	socketsQuiet(reader)
	socketsArrived(s, data)
	socketsNoRelay(s)
}

func TestSocketsServeADaemon(t *testing.T) {
	s := socketsSite(t)
	socketsQuiet(s.run("--sockets", "redis-server --daemonize yes --save '' --pidfile pid"))
	socketsListens(s, 6379)
	if out := socketsQuiet(s.run("--sockets", "redis-cli ping; redis-cli shutdown")); out != "PONG\n" {
		t.Errorf("the daemon says %q", out)
	}
	socketsNoRelay(s)
	run(t, s.command("sh", "-c", "while ls | grep -q verbena-run-; do sleep 0.05; done")) // the relay's last act
}

// The relay is to a program what its host's kernel is with TCP, so its death must not look like the end of the stream.
func TestSocketsOfAKilledRelayAreReset(t *testing.T) {
	s := socketsSite(t)
	reader := s.run("--sockets", "streams sink 7000")
	socketsListens(s, 7000)
	writer := s.run("--sockets", `exec 3<>/dev/tcp/127.0.0.1/7000; echo begun >&3; until [ -e go ]; do sleep 0.02; done
		for pid in $(cat /proc/$PPID/task/*/children); do [ $pid = $$ ] || kill -KILL $pid; done; cat <&3`)
	reader.prints("begun")
	must.Succeed(t, os.WriteFile(s.path("go"), nil, 0o644))
	for _, p := range []*process{reader, writer} {
		p.exits(1)
		if !strings.Contains(p.stderr.String(), "Connection reset by peer") {
			t.Error(p)
		}
	}
}

// socketsUsedRDMA checks that a capture has so many streams to a port, and so many bytes in their RDMA WRITEs.
func socketsUsedRDMA(t *testing.T, file string, port, streams, size int) {
	t.Helper()
	usedRDMA(t, file, streams)
	written := 0
	for line := range strings.Lines(run(t, command(t, "tshark", "-r", file, "-T", "fields", "-e", "infiniband.cm.req.serviceid.dport", "-e", "infiniband.reth.dmalen"))) {
		var n int
		if to, length, _ := strings.Cut(line, "\t"); to == fmt.Sprintf("%#04x", port) {
			streams--
		} else if _, err := fmt.Sscan(length, &n); err == nil {
			written += n
		}
	}
	if streams > 0 || written < size {
		t.Errorf("the capture lacks %d streams to port %d, and has %d bytes of %d", streams, port, written, size)
	}
}

func TestSocketsIperf3(t *testing.T) {
	s := socketsSite(t)
	server := s.run("--sockets", "iperf3 --server")
	socketsListens(s, 5201)
	socketsQuiet(s.run("--sockets --capture=iperf.pcapng", "iperf3 --client 127.0.0.1 --bytes 32M --parallel 2"))
	socketsUsedRDMA(t, s.path("iperf.pcapng"), 5201, 3, 2<<20) // it does not wait for the last of what it wrote
	server.kill()
	socketsNoRelay(s)
}

func TestSocketsRedis(t *testing.T) {
	const requests, clients = 2000, 20
	s := socketsSite(t)
	server := s.run("--sockets --capture=redis.pcapng", "redis-server --save ''")
	socketsListens(s, 6379)
	out := socketsQuiet(s.run("--sockets", "redis-benchmark -q -t set,incr,get -d 100 -n %d -c %d && redis-cli get counter:__rand_int__", requests, clients))
	if !strings.HasSuffix(out, fmt.Sprintln(requests)) {
		t.Errorf("the counter is not %d:\n%s", requests, out)
	}
	server.stop()
	socketsUsedRDMA(t, s.path("redis.pcapng"), 6379, 3*clients, 2*100*requests)
}

func TestRsocketProgramsOfRdmaCore(t *testing.T) {
	must.Succeed(t, boot())
	must.Succeed(t, rsocketInstall())
	const flags = "-T v -S 100001 -C 5 -I 3"
	for device, link := range rsocketLinks {
		t.Run(device, func(t *testing.T) {
			s, port := labSite(t), newPort()
			server := s.run("--device="+device+" --addr="+link.host, "%s/bin/rstream -p %d %s", rsocketTools, port, flags)
			socketsListens(s, port)
			run(t, guest(t, "%srstream -s %s -p %d %s", rsocketPrefix(), link.host, port, flags))
			socketsQuiet(server)

			port = newPort()
			server = rsocketServer(t, fmt.Sprintf("rstream -b %s -p %d %s", link.guest, port, flags), port)
			socketsQuiet(s.run("--device="+device, "%s/bin/rstream -s %s -p %d %s", rsocketTools, link.guest, port, flags))
			server.exits(0)
		})
	}
}
