// Package layers holds the test that imports point down.
package layers

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/verbena-rdma/verbena"

// layers go from the top down. A name stands for a directory and those below it, and "." for the root package alone.
// A package may import those under its own name, and those of lower layers. The top one is test support.
var layers = [][]string{
	{"interop", "internal/soak", "internal/promise", "internal/wire/wiretest", "internal/sim"},
	{"cmd"},
	{"dropin"},
	{"internal/explain", "internal/bench", "internal/launch"},
	{"nfs", "iser", "internal/relay"},
	{"internal/nfs"},
	{"rpcrdma", "rsocket", "internal/rping", "internal/conformance"},
	{"."},
	{"device/roce", "device/iwarp", "device/shm", "device/nic", "internal/simnet"},
	{"cm", "internal/fabric", "internal/rpckit"},
	{"internal/serving", "internal/iscsiaddr"},
	{"verbs"},
	{"internal/roce", "internal/iwarp", "internal/shm", "internal/nic"},
	{"internal/inject/calls", "internal/inject/packets", "internal/status"},
	{"internal/roce/link", "internal/soft", "internal/address", "internal/pump"},
	{"fault", "capture"},
	{"internal/driver"},
	{"internal/inject"},
	{"internal/wire"},
	{"internal/mailbox"},
	{"internal/ring", "internal/timer", "internal/secret", "internal/units", "internal/racesync", "internal/cpu", "internal/private", "internal/allow"},
}

// protocols are written to packages verbs and cm, and so run on any device.
var protocols = []string{"nfs", "internal/nfs", "iser", "rpcrdma", "rsocket", "internal/rping", "internal/conformance"}

// fabrics are what a protocol must not know.
var fabrics = []string{"device", "internal/roce", "internal/iwarp", "internal/shm", "internal/nic", "internal/soft"}

// lean packages are in every program, and import nothing from outside but golang.org/x/sys.
var lean = []string{".", "verbs", "cm", "fault", "device/roce", "device/iwarp", "device/shm", "internal/roce", "internal/soft",
	"internal/driver", "internal/wire"}

func under(dir string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return dir == name || strings.HasPrefix(dir, name+"/") })
}

// place returns the longest name that stands for a directory, and its layer.
func place(dir string) (name string, layer int) {
	for i, names := range layers {
		for _, candidate := range names {
			if under(dir, candidate) && len(candidate) > len(name) {
				name, layer = candidate, i
			}
		}
	}
	return name, layer
}

// objection says why a package must not have an import, or nothing if it may.
func objection(dir, imported string) string {
	from, upper := place(dir)
	if !under(imported, module) {
		host, _, _ := strings.Cut(imported, "/")
		if strings.Contains(host, ".") && under(from, lean...) && !under(imported, "golang.org/x/sys") && upper > 0 {
			return "every program would depend on it"
		}
		return ""
	}
	target := path.Join(".", strings.TrimPrefix(imported, module))
	to, lower := place(target)
	switch {
	case from == "" || to == "":
		return "one of them has no layer; add it to the list"
	case from != to && lower <= upper:
		return "imports point down"
	case under(dir, protocols...) && under(target, fabrics...):
		return "a protocol knows no device"
	case target == "device/nic" && !under(dir, "cmd", "interop"):
		return "it needs glibc, so only a program may choose it"
	}
	return ""
}

func TestImportsPointDown(t *testing.T) {
	root, files := os.DirFS("../.."), 0
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == "testdata" || name != "." && entry.Name()[0] == '.'):
			return fs.SkipDir
		case path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), path.Join("../..", name), nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		files++
		for _, spec := range file.Imports {
			if why := objection(path.Dir(name), strings.Trim(spec.Path.Value, `"`)); why != "" {
				t.Errorf("%s must not import %s: %s", name, spec.Path.Value, why)
			}
		}
		return nil
	})
	if err != nil || files == 0 {
		t.Fatalf("read %d files: %v", files, err)
	}
}

func TestWrongImportsAreCaught(t *testing.T) {
	for _, wrong := range [][2]string{
		{"verbs", module + "/cm"}, {"cm", module}, {"nfs", module + "/iser"}, {"rsocket", module + "/device/roce"},
		{".", module + "/device/nic"}, {"internal/wire/ib", module + "/internal/driver"}, {"unlisted", module + "/verbs"},
		{"verbs", "github.com/spf13/cobra"},
	} {
		if objection(wrong[0], wrong[1]) == "" {
			t.Errorf("%s may import %s", wrong[0], wrong[1])
		}
	}
}
