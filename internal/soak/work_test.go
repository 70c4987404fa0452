//go:build interop && full

package soak

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/iser"
	"github.com/verbena-rdma/verbena/nfs"
	"github.com/verbena-rdma/verbena/rsocket"
)

// patience is how long one step may take before it counts as a hang.
const patience = 3 * time.Minute

// tally is what the workers of a process have done.
var tally struct{ files, blocks, streamed, cut atomic.Int64 }

// worker has one kind of traffic to one server. It panics at a wrong byte, or at an error that should not get through.
type worker struct {
	*rand.Rand
	noise  *rand.ChaCha8
	host   *verbena.Host
	at     string // SCHEME://IP
	region int
}

func newWorker(host *verbena.Host, at string, region int, seed uint64) *worker {
	noise := rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, at, region, seed)))
	return &worker{rand.New(noise), noise, host, at, region}
}

func (w *worker) fill(b []byte) []byte {
	_, _ = w.noise.Read(b)
	return b
}

// size is as often small as large.
func (w *worker) size() int { return 1 + w.IntN(1<<w.IntN(21)) }

func (w *worker) same(what string, got, want []byte) {
	if !bytes.Equal(got, want) {
		panic(fmt.Sprintf("%s of %s, region %d: the %d bytes that came are not the %d that were due", what, w.at, w.region, len(got), len(want)))
	}
}

// persist tries until a server that is being restarted is back.
func persist[T any](try func() (T, error)) T {
	for deadline := time.Now().Add(patience); ; time.Sleep(100 * time.Millisecond) {
		if value, err := try(); err == nil || time.Now().After(deadline) {
			return must(value, err)
		}
	}
}

// job is a worker's step, what it does before a rest, and its last check, which is given the server's directory.
type job struct {
	step, commit func()
	finish       func(dir string)
}

// storing writes and reads a region of some storage beside a model of it.
func (w *worker) storing(storage iser.Storage, base int64, verified *atomic.Int64, file string) job {
	model, got := w.fill(make([]byte, regionSize)), make([]byte, regionSize)
	must(storage.WriteAt(model, base))
	compare := func(from io.ReaderAt, at, size int) {
		must(from.ReadAt(got[:size], base+int64(at)))
		w.same(file, got[:size], model[at:][:size])
		verified.Add(int64(size))
	}
	return job{func() {
		size := w.size()
		at := w.IntN(regionSize - size)
		must(storage.WriteAt(w.fill(model[at:][:size]), base+int64(at)))
		if compare(storage, at, size); w.IntN(50) == 0 {
			check(storage.Sync())
		}
		size = w.size()
		compare(storage, w.IntN(regionSize-size), size)
	}, func() { check(storage.Sync()) }, func(dir string) {
		check(storage.Sync())
		compare(storage, 0, regionSize)
		local := must(os.Open(filepath.Join(dir, file)))
		defer local.Close()
		compare(local, 0, regionSize)
	}}
}

func (w *worker) files() job {
	client := persist(func() (*nfs.Client, error) {
		return nfs.Dial(context.Background(), w.at+":20049/", &nfs.ClientConfig{Host: w.host})
	})
	name := fmt.Sprint("file", w.region)
	j := w.storing(must(client.OpenFile(name, os.O_RDWR|os.O_CREATE, 0o644)), 0, &tally.files, name)
	return job{func() {
		if j.step(); w.IntN(20) == 0 { // handles come and go too
			first, data := fmt.Sprint(name, "-", w.Uint64()), w.fill(make([]byte, w.size()))
			check(client.WriteFile(first, data, 0o644))
			check(client.Rename(first, name+".new"))
			w.same(name+".new", must(client.ReadFile(name+".new")), data)
			tally.files.Add(int64(len(data)))
		}
	}, j.commit, j.finish}
}

func (w *worker) blocks() job {
	lun := persist(func() (*iser.LUN, error) {
		return iser.Open(context.Background(), w.at+":13260/"+target+"/0", &iser.ClientConfig{Host: w.host, RetryFor: patience})
	})
	return w.storing(lun, int64(w.region)*regionSize, &tally.blocks, "disk")
}

// streams may be cut. What came until then must be right, and the cut must not look like the end.
func (w *worker) streams() job {
	var conn *rsocket.Conn
	sent, got := make([]byte, 1<<20+1), make([]byte, 1<<20+1)
	return job{func() {
		if conn == nil {
			conn = persist(func() (*rsocket.Conn, error) {
				return rsocket.Dial(context.Background(), w.at+":7471", &rsocket.Config{Host: w.host, KeepAlive: 5 * time.Second})
			})
		}
		size, written := w.size(), make(chan error)
		go func() {
			_, err := conn.Write(w.fill(sent[:size]))
			written <- err
		}()
		n, err := io.ReadFull(conn, got[:size])
		if err != nil {
			_ = conn.Close()
		}
		<-written
		w.same("the echo", got[:n], sent[:n])
		tally.streamed.Add(int64(n))
		if errors.Is(err, syscall.ECONNRESET) {
			tally.cut.Add(1)
		} else {
			check(err)
		}
		if err != nil || w.IntN(200) == 0 {
			_, conn = conn.Close(), nil
		}
	}, func() {}, func(string) {}}
}

// crew is the workers of a process.
type crew struct {
	pause   sync.RWMutex // each step holds it for reading
	stop    atomic.Bool
	working sync.WaitGroup
	hosts   []*verbena.Host
	jobs    []*job
}

// rest pauses the workers, and commits their writes. Until then an NFS client keeps them, which is up to 64 MiB.
func (c *crew) rest() {
	c.pause.Lock()
	for _, j := range c.jobs {
		if j.commit != nil {
			j.commit()
		}
	}
}

// start puts every kind of worker on every device of a server, with three regions from the first.
func (c *crew) start(ip, dir string, first int, seed uint64) {
	for i, scheme := range schemes {
		host := faultyHost(scheme, seed)
		c.hosts = append(c.hosts, host)
		for kind, begin := range []func(*worker) job{(*worker).files, (*worker).blocks, (*worker).streams} {
			j := new(job)
			c.jobs = append(c.jobs, j)
			c.working.Go(func() {
				w := newWorker(host, scheme+"://"+ip, first+i, seed+uint64(kind))
				for c.watched(func() { *j = begin(w) }); !c.stop.Load(); {
					c.watched(j.step)
				}
				c.watched(func() { j.finish(dir) })
			})
		}
	}
}

func (c *crew) watched(step func()) {
	c.pause.RLock()
	defer c.pause.RUnlock()
	defer time.AfterFunc(patience, func() {
		debug.SetTraceback("all")
		panic("a step hangs")
	}).Stop()
	step()
}
