package v4

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testkit/must"
	"github.com/verbena-rdma/verbena/internal/wire/nfs4"
)

// writeUntilLater writes to the file f until the kernel's coarse clock has passed the present.
func (r *rig) writeUntilLater(write func()) {
	now := time.Now()
	must.Eventually(r.t, "the file has a later time", func() bool {
		write()
		return must.Get(os.Stat(r.dir + "/f")).ModTime().After(now)
	})
}

func (r *rig) writeLocally() { r.writeUntilLater(func() { r.file("f", "local", 0o666) }) }

// crash is a restart in which the old server has no chance to mark its records.
func (r *rig) crash() {
	r.lastAlive.locked.Store(false)
	r.restart()
}

func (f *file) comeBack() *file {
	f.connect()
	f.reclaim(0).is(nfs4.OK)
	return f
}

func TestALockCannotBeReclaimedOnceALocalProgramHasWritten(t *testing.T) {
	for name, outage := range map[string]func(*rig){
		"without a server":    func(r *rig) { r.stop(); r.writeLocally(); r.start() },
		"in the grace period": func(r *rig) { r.crash(); r.writeLocally() },
		"before a second restart": func(r *rig) {
			r.crash()
			r.writeLocally()
			r.lastAlive.mark(true) // as another client's reclaim does
			r.restart()
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			f := r.client(1).open("f")
			f.lockAll().is(nfs4.OK)
			f.on(write(f.state, 0, "client")).is(nfs4.OK)
			outage(r)
			f.comeBack().reclaimLock().is(nfs4.ErrReclaimConflict)
			if r.localLock(unix.F_WRLCK, 0, 0) == nil {
				t.Error("the lock was refused, and is held")
			}
			r.holdsNothing()
		})
	}
}

func TestOtherChangesCostNoLock(t *testing.T) {
	for name, history := range map[string]func(*rig, *file){
		"a local write before the lock": func(r *rig, f *file) {
			r.writeLocally()
			f.lockAll().is(nfs4.OK)
			r.crash()
		},
		"a local write a tick before the end": func(r *rig, f *file) {
			r.writeLocally()
			r.pass(1, f.peer)
			r.crash()
		},
		"the holder's own write": func(r *rig, f *file) {
			r.writeLocally()
			f.on(write(f.state, 0, "client")).is(nfs4.OK)
			r.crash()
		},
		"a write that the server died in": func(r *rig, _ *file) {
			r.lastAlive.watch(1)
			said := r.lastAlive.said
			r.writeLocally()
			must.Succeed(r.t, os.Chtimes(r.dir+"/f", said, said)) // however slow this machine is
			r.crash()
		},
		"a client's write in the grace period": func(r *rig, f *file) {
			r.crash()
			other := r.client(2)
			r.writeUntilLater(func() { other.try(f.put, write(nfs4.Anonymous, 0, "client")).is(nfs4.OK) })
		},
		"a new mode": func(r *rig, _ *file) {
			r.crash()
			now := time.Now()
			must.Eventually(r.t, "the file has a later ctime", func() bool {
				var s unix.Stat_t
				must.Succeed(r.t, os.Chmod(r.dir+"/f", 0o666), unix.Stat(r.dir+"/f", &s))
				return s.Ctim.Nano() > now.UnixNano()
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			f := r.client(1).open("f")
			f.lockAll().is(nfs4.OK)
			history(r, f)
			f.comeBack().reclaimLock().is(nfs4.OK)
		})
	}
}

func TestRecordsFromBeforeTheBootAreDatedByIt(t *testing.T) {
	var host unix.Sysinfo_t
	must.Succeed(t, unix.Sysinfo(&host))
	boot := time.Now().Add(-time.Duration(host.Uptime) * time.Second)
	if ended := endOfLocks(boot.Add(-time.Hour)); ended.Sub(boot).Abs() > time.Minute {
		t.Errorf("the locks ended at %v, and the host booted at %v", ended, boot)
	}
}
