package v4

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// recordsVersion is that of the file's format, which docs/nfs4.md gives. A new field that an older server may ignore needs
// no new version.
const recordsVersion = 1

// records is the file's contents, in JSON.
type records struct {
	Version      int      `json:"version"`
	Export       string   `json:"export"` // for people
	LeaseSeconds int      `json:"lease_seconds"`
	Clients      []record `json:"clients"`
}

// record is a client that may have opens.
type record struct {
	ID      string `json:"id"`
	Name    string `json:"name"` // for people
	Locks   bool   `json:"locks"`
	Denials bool   `json:"denials"`
	// LocksEnded is when the server ended that last had the client's locks. A client that is back has none.
	LocksEnded time.Time `json:"locks_ended,omitzero"`
}

func (r record) holds() holds {
	h := holdsOpens
	if r.Locks {
		h |= holdsLocks
	}
	if r.Denials {
		h |= holdsDenials
	}
	return h
}

func parseRecords(text []byte) (all records, err error) {
	err = json.Unmarshal(text, &all)
	switch {
	case err != nil:
		return records{}, err
	case all.Version != recordsVersion:
		return records{}, fmt.Errorf("its format has version %d, and this server knows %d", all.Version, recordsVersion)
	case all.LeaseSeconds < 1 || all.LeaseSeconds > int(time.Hour/time.Second):
		return records{}, fmt.Errorf("it has a lease of %d s", all.LeaseSeconds)
	}
	return all, nil
}

// recordFile is where one server of one export keeps its records. A nil one keeps nothing.
type recordFile struct {
	dir  *os.Root
	name string
	// claim has an OFD lock that keeps other servers from the name.
	claim *os.File
}

// openRecordFile claims a file in a state directory, or if that is empty in the first of the usual ones that will do.
func openRecordFile(stateDir, exportDir string, volume uint64) (*recordFile, error) {
	candidates := []string{stateDir}
	if stateDir == "" {
		candidates = stateDirs()
	}
	var failures []error
	for _, candidate := range candidates {
		dir, err := openStateDir(candidate, exportDir)
		if err == nil {
			f := &recordFile{dir: dir}
			if err = f.claimName(volume); err == nil {
				return f, nil
			}
			_ = dir.Close()
		}
		failures = append(failures, fmt.Errorf("cannot keep the server's state in %s: %w", candidate, err))
	}
	return nil, errors.Join(failures...)
}

// claimName takes the first name for an export that no running server has.
func (f *recordFile) claimName(volume uint64) (err error) {
	const maxServers = 256
	f.claim, err = f.dir.OpenFile("lock", os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	for n := range int64(maxServers) {
		lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(volume>>10)*maxServers + n, Len: 1}
		err = unix.FcntlFlock(f.claim.Fd(), unix.F_OFD_SETLK, &lock)
		if err == nil {
			f.name = fmt.Sprintf("%016x-%d.json", volume, n)
			return nil
		}
	}
	_ = f.claim.Close()
	return fmt.Errorf("locking a name: %w", err)
}

func (f *recordFile) path() string {
	if f == nil {
		return ""
	}
	return filepath.Join(f.dir.Name(), f.name)
}

// identity returns the server's owner and scope (RFC 5661 §2.10). A client reclaims only from a server whose scope is
// the one that it knows. Client IDs are random, so it cannot take two hosts whose files have one path for one server.
func (f *recordFile) identity() []byte {
	if f == nil {
		return []byte(rand.Text())
	}
	sum := sha256.Sum256([]byte(f.path()))
	return fmt.Appendf(nil, "verbena-%x", sum[:12])
}

func (f *recordFile) read() (records, error) {
	text, err := f.dir.ReadFile(f.name)
	if errors.Is(err, fs.ErrNotExist) {
		return records{}, nil
	}
	var all records
	if err == nil {
		all, err = parseRecords(text)
	}
	info, failure := f.dir.Stat(f.name)
	if err = cmp.Or(err, failure); err != nil {
		return records{}, fmt.Errorf("%s: %w", f.path(), err)
	}
	for i := range all.Clients {
		if r := &all.Clients[i]; r.Locks && r.LocksEnded.IsZero() {
			r.LocksEnded = endOfLocks(info.ModTime())
		}
	}
	return all, nil
}

// setTime sets the file's mtime, which lastalive.go explains.
func (f *recordFile) setTime(t time.Time) error {
	if f == nil {
		return nil
	}
	return f.dir.Chtimes(f.name, time.Time{}, t)
}

// write replaces the file in one step, so that a crash leaves the old records or the new. It removes the file if there
// are no clients, and also if it cannot be written, since old records could let a client reclaim what it has lost.
func (f *recordFile) write(all records) (err error) {
	if f == nil {
		return nil
	}
	draft := f.name + ".new"
	if len(all.Clients) > 0 {
		err = f.writeDraft(draft, all)
		if err == nil {
			err = f.dir.Rename(draft, f.name)
		}
	}
	if len(all.Clients) == 0 || err != nil {
		_ = f.dir.Remove(draft) // if there is one
		if failure := f.dir.Remove(f.name); !errors.Is(failure, fs.ErrNotExist) {
			err = cmp.Or(err, failure)
		}
	}
	dir, failure := f.dir.Open(".")
	if failure != nil {
		return cmp.Or(err, failure)
	}
	return cmp.Or(err, dir.Sync(), dir.Close())
}

func (f *recordFile) writeDraft(name string, all records) error {
	file, err := f.dir.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	return cmp.Or(json.NewEncoder(file).Encode(all), file.Sync(), file.Close())
}

func (f *recordFile) close() {
	if f != nil {
		_ = unix.FcntlFlock(f.claim.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK}) // a child may share the descriptor
		_ = f.claim.Close()
		_ = f.dir.Close()
	}
}
