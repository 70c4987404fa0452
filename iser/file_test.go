package iser

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

func fileRig(t *testing.T, path string, options FileConfig) *rig {
	file := must(OpenFile(path, &options))
	t.Cleanup(func() { check(t, file.Close()) })
	return newRig(t, "tcp", setup{Targets: []Target{{Name: diskName, Disks: []Disk{file.Disk()}}}})
}

func TestOneWriterHasAFile(t *testing.T) {
	dir := t.TempDir()
	path, link := filepath.Join(dir, "disk"), filepath.Join(dir, "link")
	first := must(OpenFile(path, &FileConfig{Size: 4096}))
	check(t, os.Link(path, link))
	_, err := OpenFile(link, &FileConfig{Size: 8192})
	if failsWith(t, err, link, "another server"); must(os.Stat(path)).Size() != 4096 {
		t.Error("the second has changed its size")
	}
	check(t, must(OpenFile(path, &FileConfig{ReadOnly: true})).Close())
	check(t, first.Close())
	check(t, must(OpenFile(path, &FileConfig{})).Close())
}

func TestSizeCreatesAndExtendsButNeverShrinks(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	if _, err := OpenFile(path, &FileConfig{}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
	for _, step := range [][2]int64{{4096, 4096}, {512, 4096}, {0, 4096}, {8192, 8192}} {
		file := must(OpenFile(path, &FileConfig{Size: step[0]}))
		if check(t, file.Close()); file.Disk().Size != step[1] || must(os.Stat(path)).Size() != step[1] {
			t.Errorf("a size of %d gave a disk of %d", step[0], file.Disk().Size)
		}
	}
	_, err := OpenFile(path, &FileConfig{Size: 1 << 20, ReadOnly: true})
	failsWith(t, err, "cannot be extended")
	check(t, syscall.Mkfifo(path+".fifo", 0o600))
	_, err = OpenFile(path+".fifo", &FileConfig{ReadOnly: true})
	failsWith(t, err, "neither a file nor a block device")
}

// The derivation is promised for ever, since udev, multipath and fstab know a disk by it.
func TestIdentity(t *testing.T) {
	if got := newRig(t, "tcp", newMemory(block).config()).open().Serial(); got != "947205b24e38c018d20355db16318533" {
		t.Errorf("LUN 0 of %s has the serial number %s", diskName, got)
	}
	dir := must(filepath.EvalSymlinks(t.TempDir()))
	check(t, errors.Join(os.WriteFile(dir+"/real", random(block), 0o600), os.Symlink("real", dir+"/disk"), os.Symlink(".", dir+"/here")))
	sum := sha256.Sum256([]byte(diskName + "\n" + dir + "/disk"))
	t.Chdir(dir + "/here")
	for _, path := range []string{dir + "/disk", "disk", "./here/here//disk"} {
		if got := fileRig(t, path, FileConfig{ReadOnly: true}).open().Serial(); got != hex.EncodeToString(sum[:16]) {
			t.Errorf("as %s, the file has the serial number %s", path, got)
		}
	}
}

func TestAFileIsWrittenAndDiscarded(t *testing.T) {
	path, want := filepath.Join(t.TempDir(), "disk"), random(1<<20)
	r := fileRig(t, path, FileConfig{Size: 1 << 20, BlockSize: 4096})
	lun := r.open()
	must(lun.WriteAt(want, 0))
	clear(want[1000:900_000])
	check(t, errors.Join(lun.Discard(1000, 899_000), lun.Sync()))
	if works(t, lun, want); !bytes.Equal(must(os.ReadFile(path)), want) {
		t.Error("the file differs")
	}
	check(t, os.Truncate(path, 4096))
	_, err := lun.ReadAt(want, 0)
	failsWith(t, err, "MEDIUM ERROR")
	r.logs("the storage ends at byte 4096")
}
