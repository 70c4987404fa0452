//go:build interop

package interop

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/core/address"
	"github.com/verbena-rdma/verbena/internal/testkit/must"
)

// nfsLease is long enough for a guest on a busy machine.
const nfsLease = 10

// sqliteServer is a server of a directory by version 4.
type sqliteServer struct {
	path    string                        // of the export
	python  func(script string) *exec.Cmd // runs in the directory, on the server's host
	restart func()                        // kills the server, and starts another
	ours    bool
	// loopback is where our mount reaches our server. On the link's address, root's RoCE device refuses to open behind nobody's.
	loopback string
}

func ourSQLiteServer(t *testing.T) sqliteServer {
	return ourSQLiteServerWith(t, "--lease", fmt.Sprint(nfsLease, "s"))
}

func ourSQLiteServerWith(t *testing.T, args ...string) sqliteServer {
	dir := nfsDir(t)
	args = append(args, "--state-dir", nfsDir(t)+"/state", "--mount-port", "0")
	loopback := address.FreeLoopback().String()
	for _, link := range nfsLinks {
		args = append(args, "--listen", link.scheme+"://"+link.host, "--listen", link.scheme+"://"+loopback)
	}
	server := nfsServe(t, dir, args...)
	return sqliteServer{
		path: "/", ours: true, loopback: loopback,
		python: func(script string) *exec.Cmd {
			return command(t, "sh", "-ec", `cd "$0"; umask 0; python3 -c "$1"`, dir, script)
		},
		restart: func() {
			server.kill()
			server = nfsServe(t, dir, args...)
		},
	}
}

// sqliteMount is a mount by version 4, and what can befall it.
type sqliteMount struct {
	shell func(script string) *exec.Cmd // runs in the mount
	cut   func()                        // ends its connection
	// kill ends a program at once, and if it can the client too, which then releases nothing.
	kill   func(pid string)
	end    func() // unmounts it, which must be done while the server is there
	writer string // where sqlite_writer.py is
}

type sqliteMounter func(t *testing.T, s sqliteServer) sqliteMount

func ourSQLiteMount(link nfsLink) sqliteMounter {
	return func(t *testing.T, s sqliteServer) sqliteMount {
		m := nfsMount(t, link.scheme+"://"+cmp.Or(s.loopback, link.guest)+s.path, "--vers=4.1")
		t.Cleanup(func() {
			if t.Failed() { // SQLite calls a database malformed for any EIO too, and the log has the cause of that
				t.Log(m.process)
			}
		})
		return sqliteMount{
			shell: m.shell, writer: must.Get(os.Getwd()) + "/testdata/sqlite_writer.py",
			cut: func() { must.Succeed(t, m.cmd.Process.Signal(syscall.SIGHUP)) },
			end: m.kill,
			kill: func(pid string) {
				m.kill()
				run(t, command(t, "sh", "-ec", `kill -KILL "$0"`, pid))
			},
		}
	}
}

// linuxSQLiteMount has Linux's default options.
func linuxSQLiteMount(link nfsLink) sqliteMounter { return linuxSQLiteMountWith(link, "") }

// linuxUncachedSQLiteMount caches no names. By default Linux remembers for up to a minute that a file is missing or empty,
// and SQLite would miss the journal of a writer whose lock has ended sooner than that.
func linuxUncachedSQLiteMount(link nfsLink) sqliteMounter {
	return linuxSQLiteMountWith(link, "-o lookupcache=none")
}

// linuxSQLiteMountWith is a client of its own for each link.
func linuxSQLiteMountWith(link nfsLink, more string) sqliteMounter {
	return func(t *testing.T, s sqliteServer) sqliteMount {
		dir := "/tmp/sqlite-" + link.name
		at := map[bool]string{true: link.host, false: link.guest}[s.ours]
		options := nfsOnlyOption(link) + " " + more
		share := strings.TrimSpace(run(t, command(t, "../lab/lab", "share")))
		run(t, command(t, "install", "-m", "644", "testdata/sqlite_writer.py", share))
		run(t, guest(t, "mkdir -p %s; mount -t nfs %s %s:%s %[1]s", dir, options, at, s.path))
		cut := "ss -K dport = :2049 >/dev/null"
		switch link.name {
		case "siw":
			cut = "ss -K dport = :20049 >/dev/null"
		case "rxe": // its connection times out
			cut = fmt.Sprintf("ip route add blackhole %s; sleep 3; ip route del blackhole %[1]s", at)
		}
		return sqliteMount{
			shell:  func(script string) *exec.Cmd { return guest(t, "set -e; cd %s; %s", dir, script) },
			writer: "/share/sqlite_writer.py",
			cut:    func() { run(t, guest(t, "%s", cut)) },
			end:    func() { run(t, guest(t, "umount %s || umount -fl %[1]s", dir)) },
			kill:   func(pid string) { run(t, guest(t, "kill -KILL %s", pid)) },
		}
	}
}

// sqliteWriter is sqlite_writer.py on a mount.
type sqliteWriter struct {
	*process
	sqliteMount
	input io.WriteCloser
}

var sqliteCommitted = regexp.MustCompile(`(?m)^\d+\n`)

func (w sqliteWriter) commits() int { return len(sqliteCommitted.FindAllString(w.stdout.String(), -1)) }

// sqliteProgress waits until each writer has committed some more.
func sqliteProgress(writers ...sqliteWriter) {
	const more = 4
	var goals []int
	for _, w := range writers {
		goals = append(goals, w.commits()+more)
	}
	for i, w := range writers {
		w.prints(fmt.Sprintf("\n%d\n", goals[i]))
	}
}

const (
	sqliteSchema = `import sqlite3
sqlite3.connect("db").executescript("""
	CREATE TABLE log (writer, number, earlier, total, filler, PRIMARY KEY (writer, number));
	CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance, filler);
	WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 100) INSERT INTO accounts SELECT i, 0, zeroblob(1000) FROM n""")`
	sqliteAudit = `import sqlite3
db = sqlite3.connect("db")
for query in ("PRAGMA integrity_check", "SELECT count(*) FROM log WHERE earlier != rowid - 1 OR total != 0",
		"SELECT sum(balance) FROM accounts", "SELECT count(*) FROM log GROUP BY writer ORDER BY writer"):
	print(*(row[0] for row in db.execute(query)))`
)

// sqliteTrouble befalls two writers, and returns those that are left.
type sqliteTrouble func(s sqliteServer, writers []sqliteWriter) []sqliteWriter

// sqliteOutages cuts the connections and kills the server, some times each.
func sqliteOutages(rounds int) sqliteTrouble {
	return func(s sqliteServer, writers []sqliteWriter) []sqliteWriter {
		for range rounds {
			for _, w := range writers {
				w.cut()
			}
			sqliteProgress(writers...)
			s.restart()
			sqliteProgress(writers...)
		}
		return writers
	}
}

// sqliteDeath kills the first writer in a transaction, which the second must roll back.
func sqliteDeath(_ sqliteServer, writers []sqliteWriter) []sqliteWriter {
	victim := writers[0]
	fmt.Fprintln(victim.input)
	_, pid, _ := strings.Cut(victim.prints("holding").stdout.String(), "holding ")
	victim.sqliteMount.kill(strings.TrimSpace(pid))
	sqliteProgress(writers[1])
	return writers[1:]
}

// sqliteWriters has two writers share a database through some trouble.
func sqliteWriters(t *testing.T, s sqliteServer, trouble sqliteTrouble, first, second sqliteMounter) {
	run(t, s.python(sqliteSchema))
	run(t, s.python(`import os; os.chmod("db", 0o666)`))
	var writers []sqliteWriter
	for i, mounter := range []sqliteMounter{first, second} {
		w := sqliteWriter{sqliteMount: mounter(t, s)}
		defer w.end()
		cmd := w.shell(fmt.Sprintf("umask 0; exec python3 -S %s db %d", w.writer, i))
		w.input = must.Get(cmd.StdinPipe())
		w.process = start(t, cmd)
		writers = append(writers, w)
	}
	sqliteProgress(writers...)
	left := trouble(s, writers)
	for _, w := range left {
		must.Succeed(t, w.input.Close())
	}
	for _, w := range left {
		w.exits(0)
	}
	if got, want := run(t, s.python(sqliteAudit)), fmt.Sprintf("ok\n0\n0\n%d %d\n", writers[0].commits(), writers[1].commits()); got != want {
		t.Errorf("the integrity, the rows that saw a wrong past, the sum and each one's commits are\n%snot\n%s", got, want)
	}
	t.Logf("%d and %d commits", writers[0].commits(), writers[1].commits())
}

func TestNFSTwoSQLiteWritersKeepEveryCommit(t *testing.T) {
	sqliteWriters(t, ourSQLiteServer(t), sqliteOutages(1), ourSQLiteMount(nfsLinks[0]), linuxSQLiteMount(nfsLinks[2]))
}

func TestNFSSQLiteRollsBackWhatADeadClientLeft(t *testing.T) {
	sqliteWriters(t, ourSQLiteServer(t), sqliteDeath, ourSQLiteMount(nfsLinks[0]), linuxUncachedSQLiteMount(nfsLinks[2]))
}
