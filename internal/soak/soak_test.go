//go:build interop && full

package soak

import (
	"flag"
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/address"
)

var length = flag.Duration("soak", 20*time.Minute, "how long the soak runs")

// keepKilling replaces a process every few seconds, until it is stopped. The last one stays, if it is wanted.
func keepKilling(start func(generation int) *process, kills *atomic.Int64) (stop func() *process) {
	first, done, last := start(int(kills.Load())), make(chan struct{}), make(chan *process)
	go func() {
		for p := first; ; p = start(int(kills.Add(1))) {
			select {
			case <-time.After(time.Second + rand.N(20*time.Second)):
				p.kill()
			case <-done:
				last <- p
				return
			}
		}
	}()
	return func() *process {
		close(done)
		return <-last
	}
}

// flat leaves room for a connection or two that are being replaced, and for tables that have reached their size.
func flat(before, after usage) bool {
	return after.Goroutines <= before.Goroutines+8 && after.Descriptors <= before.Descriptors+8 &&
		after.Heap <= before.Heap+before.Heap/10+4<<20 && after.Resident <= before.Resident+before.Resident/4+after.Cached+32<<20
}

// Two processes last throughout, and are measured: this one, which is a client, and a server. The client also uses a
// server that keeps being killed, and the server has a client that does.
func TestSoak(t *testing.T) {
	steadyIP, mortalIP, steadyDir, mortalDir := address.FreeLoopback().String(), address.FreeLoopback().String(), t.TempDir(), t.TempDir()
	for range runtime.NumCPU() {
		defer spawn(t, "hog", "", "", 0).kill()
	}
	server := spawn(t, "server", steadyIP, steadyDir, 0)
	defer server.kill()
	var clients crew
	var serverKills, clientKills atomic.Int64
	mortal := &process{kill: func() {}}
	defer func() { mortal.kill() }()

	// work leaves the workers paused, with their connections open.
	began := time.Now()
	work := func(samples int) {
		mortal.kill()
		stopServers := keepKilling(func(n int) *process { return spawn(t, "server", mortalIP, mortalDir, n) }, &serverKills)
		stopClients := keepKilling(func(n int) *process { return spawn(t, "client", steadyIP, steadyDir, n) }, &clientKills)
		clients.pause.Unlock()
		for i := 0; i < samples && !t.Failed(); i++ {
			time.Sleep(*length / 20)
			t.Logf("%4.0f s  client: %v;  server: %v", time.Since(began).Seconds(), measure(), server.measure())
		}
		stopClients().kill()
		mortal = stopServers()
		clients.rest()
	}
	// rest waits until the server has noticed the killed clients, and idle memory has been given back.
	rest := func(settled func(client, server usage) bool) (ours, theirs usage) {
		for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
			time.Sleep(35 * time.Second)
			if ours, theirs = measure(), server.measure(); settled(ours, theirs) {
				break
			}
		}
		t.Logf("at rest client: %v;  server: %v", ours, theirs)
		return ours, theirs
	}

	clients.pause.Lock()
	clients.start(steadyIP, steadyDir, 0, 1)
	clients.start(mortalIP, mortalDir, 0, 2)
	work(2)
	ours, theirs := rest(func(usage, usage) bool { return true })
	work(18)
	bothFlat := func(client, server usage) bool { return flat(ours, client) && flat(theirs, server) }
	oursNow, theirsNow := rest(bothFlat)
	t.Logf("what has changed most in the client:%s\nand in the server:%s", changed(ours, oursNow), changed(theirs, theirsNow))
	if !bothFlat(oursNow, theirsNow) {
		t.Error("a process holds more at the end than it did after a tenth of the time")
	}
	clients.stop.Store(true)
	clients.pause.Unlock()
	clients.working.Wait()

	var faults uint64
	for _, host := range clients.hosts {
		for _, outcome := range host.Faults.Report() {
			faults += outcome.Fired
		}
		check(host.Close())
	}
	t.Logf("verified %d MiB of NFS, %d MiB of iSER and %d MiB of streams, with %d faults at this end, %d cut streams, %d killed servers and %d killed clients",
		tally.files.Load()>>20, tally.blocks.Load()>>20, tally.streamed.Load()>>20, faults, tally.cut.Load(), serverKills.Load(), clientKills.Load())
	if min(tally.files.Load(), tally.blocks.Load(), tally.streamed.Load(), int64(faults), serverKills.Load(), clientKills.Load()) == 0 {
		t.Error("one of those is 0, so the soak was too short to show anything")
	}
}
