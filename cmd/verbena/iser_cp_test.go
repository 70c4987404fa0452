package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/internal/testkit/must"
	"github.com/verbena-rdma/verbena/iser"
)

func TestISERCopyKeepsModeAndSerialNumber(t *testing.T) {
	s := newISERTarget(t)
	s.start("--size=1M")
	before := s.succeeds("ls", s.lun("tcp"))
	s.stop()
	must.Succeed(t, os.Chmod(s.path("disk"), 0o664))

	source := &iserTarget{t: t, dir: t.TempDir(), host: s.host}
	want := source.write("disk", 1<<20)
	source.start()
	for name, mode := range map[string]os.FileMode{"disk": 0o664, "new": 0o600} {
		s.succeeds("cp", source.lun("tcp"), s.path(name))
		s.holds(name, want)
		if info, err := os.Stat(s.path(name)); err != nil || info.Mode() != mode {
			t.Errorf("%s: want the mode %v, got %v, %v", name, mode, info, err)
		}
	}
	source.stop()
	s.start()
	if after := s.succeeds("ls", s.lun("tcp")); after != before {
		t.Errorf("before the copy: %safter: %s", before, after)
	}
}

// volatileDisk loses its cache and its connection each time that it has taken some bytes.
type volatileDisk struct {
	net.Listener
	every int

	mu             sync.Mutex
	conn           net.Conn
	cache, durable []byte
	taken, losses  int
}

func (d *volatileDisk) Accept() (net.Conn, error) {
	conn, err := d.Listener.Accept()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.conn = conn
	return conn, err
}

func (d *volatileDisk) ReadAt(p []byte, at int64) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return copy(p, d.cache[at:]), nil
}

func (d *volatileDisk) WriteAt(p []byte, at int64) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	copy(d.cache[at:], p)
	d.taken += len(p)
	if d.taken >= d.every {
		_ = d.conn.Close()
		copy(d.cache, d.durable)
		d.taken = 0
		d.losses++
	}
	return len(p), nil
}

func (d *volatileDisk) Sync() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	copy(d.durable, d.cache)
	return nil
}

func TestISERCopyWritesAgainWhatATargetHasLost(t *testing.T) {
	const size = 48 << 20
	s := newISERTarget(t)
	want := s.write("source", size-77)
	listener, err := net.Listen("tcp", s.host+":13260")
	must.Succeed(t, err)
	disk := &volatileDisk{Listener: listener, every: 20 << 20, cache: make([]byte, size), durable: make([]byte, size)}
	server, err := iser.NewServer([]iser.Target{{Name: iserName, Disks: []iser.Disk{{Storage: disk, Size: size}}}}, nil)
	must.Succeed(t, err)
	go func() { _ = server.ServeTCP(t.Context(), disk) }()
	defer server.Close()
	hasPatterns(t, s.succeeds("cp", s.path("source"), s.lun("tcp"), "--json"), `"bytes":50331571,`)
	must.Succeed(t, server.Close())
	if !bytes.HasPrefix(disk.durable, want) || disk.losses < 2 {
		t.Errorf("after %d losses of the cache, the disk is right: %v", disk.losses, bytes.HasPrefix(disk.durable, want))
	}
}

func TestISERCopyGivesUpOnATargetThatKeepsNothing(t *testing.T) {
	sink := streamSink(io.Discard, nil)
	sink.flush = func() error { return &iser.CacheLostError{Length: 1} }
	source := &diskSource{ReaderAt: bytes.NewReader([]byte(rand.Text())), size: 10}
	if err := copyAll(context.Background(), source, sink, drawProgress(nil, "", 0)); !errors.As(err, new(*iser.CacheLostError)) {
		t.Error(err)
	}
}

func TestISERCopyLeavesADanglingLinkAlone(t *testing.T) {
	s := newISERTarget(t)
	s.start("--size=1M")
	must.Succeed(t, os.Symlink("unmounted/backup", s.path("link")))
	s.run("cp", s.lun("tcp"), s.path("link")).fails(t, exitFailure, "symbolic link to unmounted/backup")
	if _, err := os.Readlink(s.path("link")); err != nil {
		t.Error("the link was replaced:", err)
	}
}

func TestISERCopyToStandardOutput(t *testing.T) {
	s := newISERTarget(t)
	want := s.write("disk", 1<<20)
	s.start()
	appendTo := func(name string, flags ...string) outcome {
		file := must.Get(os.OpenFile(s.path(name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
		defer file.Close()
		var stderr bytes.Buffer
		cmd := command(t, append([]string{"iser", "cp", s.lun("roce"), "-", "--give-up=1m"}, flags...)...)
		cmd.Stdout = file
		cmd.Stderr = &stderr
		_ = cmd.Run() // the status is in the outcome
		return outcome{stderr: stderr.String(), status: cmd.ProcessState.ExitCode()}
	}
	appendTo("disk").fails(t, exitFailure, "standard output", "locked")
	s.holds("disk", want)

	appendTo("copy", "--capture", s.path("copy")).fails(t, exitUsage, "cannot both go")
	s.run("cp", s.lun("roce"), "-", "--capture=/dev/stdout").fails(t, exitUsage, "cannot both go")
	if o := appendTo("copy"); o.status != 0 {
		t.Errorf("%+v", o)
	}
	s.holds("copy", want)
}

func TestISERCopyThatIsStoppedLeavesTheOldFile(t *testing.T) {
	s := newISERTarget(t)
	host := &verbena.Host{GiveUp: time.Minute}
	defer host.Close()
	server := must.Get(iser.NewServer([]iser.Target{{Name: iserName, Disks: []iser.Disk{{Storage: new(bottomless), Size: 1 << 40}}}}, nil))
	defer server.Close()
	listener := must.Get(host.Listen(t.Context(), s.host+":13260"))
	go func() { _ = server.Serve(t.Context(), listener) }()
	old := s.write("copy", 100)
	entries := func() int { return len(must.Get(os.ReadDir(s.dir))) }
	before := entries()
	for _, signal := range cleanSignals() {
		// The copy would take hours. The delay keeps its file small.
		client, _ := startVerbena(t, "", "iser", "cp", s.lun("roce"), s.path("copy"), "--give-up=1m", "--timeout=1m", "--fault=delay:call=complete,time=100ms")
		must.Eventually(t, "the temporary file", func() bool { return entries() > before })
		if o := client.end(signal); o.status != exitFailure || entries() != before {
			t.Fatalf("after %v there are %d files, not %d: %+v", signal, entries(), before, o)
		}
		s.holds("copy", old)
	}
}
