//go:build interop

package interop

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testkit/must"
	"github.com/verbena-rdma/verbena/internal/wire/wiretest"
)

// as starts a command as a user, in a site of root's.
func (s *site) as(uid int, command string) *process {
	s.t.Helper()
	must.Succeed(s.t, os.Chmod(s.dir, 0o777))
	return start(s.t, s.command(strings.Fields(fmt.Sprintf("setpriv --reuid %d --regid %[1]d --clear-groups --pdeathsig keep %s", uid, command))...))
}

// serves waits until a process has a CM port.
func (s *site) serves(p *process, port int) *process {
	s.t.Helper()
	run(s.t, s.command("sh", "-c", fmt.Sprintf("until grep -q '/service/.*%04x/' /proc/net/unix; do sleep 0.01; done", port)))
	return p
}

func TestUsersShareLoopback(t *testing.T) {
	s := newSite(t)
	s.asRoot = true
	owner := s.serves(s.as(2000, "verbena run --capture owner.pcapng -- rping -s -P -p 7000"), 7000)
	s.serves(s.as(3000, "verbena run -- rping -s -P -p 7001"), 7001)
	const client = "verbena run -- rping -c -a 127.0.0.1 -V -C 20 -p "
	rpingEnds(s.as(4000, client+"7001"))
	if seen := new(wiretest.Counts).Check(t, s.path("owner.pcapng")); seen.Packets > 0 {
		t.Errorf("the owner of port 4791 saw %d packets of other users", seen.Packets)
	}
	rpingEnds(s.as(3000, client+"7000"))

	busy := s.as(4000, "verbena run -- stdbuf -oL rping -c -a 127.0.0.1 -V -v -p 7001").prints("ping data")
	s.killProgram(owner)
	busy.prints(fmt.Sprintf("rdma-ping-%d:", strings.Count(busy.stdout.String(), "\n")+200))
	s.killProgram(busy)
	rpingEnds(s.as(2000, client+"7001"))
}

// killProgram kills the program of a `verbena run`, and waits for that to end.
func (s *site) killProgram(p *process) {
	s.t.Helper()
	run(s.t, s.command("sh", "-c", `kill -9 $(cat /proc/$0/task/*/children)`, strconv.Itoa(p.cmd.Process.Pid)))
	<-p.exited
}

// The first user has slot 0, and a name which says that this slot has the second user's port.
func TestAUserCannotTakeTheRequestsForAnothersPort(t *testing.T) {
	s := newSite(t)
	s.asRoot = true
	s.serves(s.as(2000, "verbena run -- rping -s -p 7000"), 7000)
	s.serves(s.as(3000, "verbena run -- rping -s -p 7001"), 7001)
	must.Succeed(t, os.WriteFile(s.path("claim.py"), []byte(`import signal, socket
name = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
name.bind("\0verbena/roce/127.0.0.1/service/1061b59/0")
print("bound", flush=True)
signal.pause()`), 0o644))
	s.as(2000, "python3 claim.py").prints("bound")
	run(t, s.command("grep", "-q", "/service/1061b59/1$", "/proc/net/unix"))
	rpingEnds(s.as(3000, "verbena run -- rping -c -a 127.0.0.1 -C 1 -p 7001"))
}

func TestUsersShareAnAddressThatOtherMachinesReach(t *testing.T) {
	here, there := reachHosts(t, reachSockets)
	const server = "verbena run --addr 192.0.2.1 -- rping -s -P -p "
	const client = "verbena run --addr 192.0.2.2 -- rping -c -a 192.0.2.1 -V -C 20 -p 7001"
	owner := here.serves(here.as(2000, server+"7000"), 7000)
	second := here.serves(here.as(3000, server+"7001"), 7001)
	rpingEnds(there.as(4000, client))
	says(t, second.stderr.String(), "pass through another user's process")
	// What is not a test does not let its data pass there.
	here.as(3000, "verbena ping --listen roce://192.0.2.1:7002").fails("could read what other hosts send")
	here.killProgram(owner)
	rpingEnds(there.as(4000, client))
}

func TestRootTrustsAUserOnlyWhileAProcessOfItsRunIsThatUser(t *testing.T) {
	here, _ := reachHosts(t, reachSockets)
	const listen = "verbena ping --listen roce://192.0.2.1:"
	const dropsRoot = "setpriv --reuid 3000 --regid 3000 --clear-groups --pdeathsig KILL "
	member := here.serves(here.as(0, "verbena run --addr 192.0.2.1 -- "+dropsRoot+"rping -s -P -p 7000"), 7000)
	here.as(0, listen+"7001").prints("listening").kill()

	member.kill()
	run(t, here.command("sh", "-c", "while grep -q @verbena/roce/ /proc/net/unix; do sleep 0.01; done"))
	run(t, here.command("sh", "-c", "ls verbena-run-*/users/*/3000")) // a run that is killed leaves its directory
	here.as(3000, listen+"7002").prints("listening")
	here.as(0, listen+"7001").fails("could read what other hosts send")
}

// The user who has port 4791 is neither the client nor the server.
func TestAServerKnowsEachUserOfASharedAddress(t *testing.T) {
	s := newSite(t)
	s.asRoot = true
	s.serves(s.as(2000, "verbena run -- rping -s -p 7000"), 7000)
	must.Succeed(t, os.WriteFile(s.path("disk"), make([]byte, 1<<20), 0o666))
	s.serves(s.as(0, "verbena iser serve --allow user:3000 disk"), 3260)
	s.as(3000, "verbena iser ls 127.0.0.1").exits(0)
	for _, other := range []int{2000, 4000} {
		s.as(other, "verbena iser ls 127.0.0.1").exits(1)
	}
}
