package export

import (
	"encoding/binary"
	"encoding/hex"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Clients hold such handles across upgrades. The bytes are worked out here as docs/nfs.md gives them.
func TestHandlesKeepTheirFormat(t *testing.T) {
	if got := hex.EncodeToString(Handle{exportID(2, 0x1122334455667788), 12, 7}.Append(nil)); got != "0000001c010000001ef2632030e48caf000000000000000c0000000000000007" {
		t.Errorf("got %s", got)
	}
	dir := t.TempDir()
	e, err := Open(dir, true)
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, dir, 0, unix.STATX_INO|unix.STATX_BTIME, &stat); err != nil {
		t.Fatal(err)
	}
	var system unix.Statfs_t
	_ = unix.Statfs(dir, &system)
	generation, flags := uint64(0), 0
	if system.Type == unix.OVERLAYFS_SUPER_MAGIC {
		flags = 0x200
	}
	if h, _, err := unix.NameToHandleAt(unix.AT_FDCWD, dir, flags); err == nil {
		generation = digest(append(binary.BigEndian.AppendUint32(nil, uint32(h.Type())), h.Bytes()...))
	} else if stat.Mask&unix.STATX_BTIME != 0 && flags == 0 {
		generation = uint64(time.Unix(stat.Btime.Sec, int64(stat.Btime.Nsec)).UnixNano())
	}
	if want := (Handle{exportID(stat.Ino, generation), stat.Ino, generation}); e.rootHandle != want {
		t.Errorf("the root is %+v, not %+v", e.rootHandle, want)
	}
}
