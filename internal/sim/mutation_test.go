//go:build interop && full

package sim

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// mutations are ways of breaking the protocol. Each replaces some text, which must occur once in its file.
var mutations = []struct{ name, file, old, new string }{
	{
		"a repeated atomic is carried out again", "transport/fetch.go",
		"j.repeat = true", "if j.repeat = true; j.atomic { r.runAtomic(p) }",
	},
	{
		"PSNs are compared without wrapping", "transport/transport.go",
		"near + uint64(p.Since(psn(near)))", "near&^ib.Mask24 | uint64(p)",
	},
	{
		"a fence is ignored", "transport/requester.go",
		"w.Fence && r.fetches.Len() > 0", "false",
	},
	{
		"a sequence NAK acknowledges the missing packet", "transport/recovery.go",
		"r.acknowledged(now, seq)", "r.acknowledged(now, seq+1)",
	},
	{
		"a standard peer gets a NAK for every packet after a gap", "transport/responder.go",
		"r.naked = true\n", "r.naked = false\n",
	},
	{
		"SEND with invalidate leaves the key alive", "transport/inbound.go",
		"doomed.Invalidate()", "",
	},
	{
		"the rest of a WRITE is acknowledged after its key has died", "transport/inbound.go",
		"driver.RemoteWrite); err != nil {",
		"driver.RemoteWrite); err != nil && in.offset > 0 { memory = make([]byte, size) } else if err != nil {",
	},
	{
		"a timeout sends nothing", "transport/timeout.go",
		"r.waitFrom, r.probeDue = now, true", "r.waitFrom = now",
	},
	{
		"a late REJ ends a connection", "ibcm/connect.go",
		"rej.About != mad.AboutREQ", "true",
	},
}

// TestMutationsAreCaught builds the workload against each broken protocol, and expects the model to object.
func TestMutationsAreCaught(t *testing.T) {
	violated := regexp.MustCompile(`seed \d+: the model is violated.*`)
	for _, m := range mutations {
		t.Run(m.name, func(t *testing.T) {
			path := must(filepath.Abs(filepath.Join("..", "roce", m.file)))
			source := string(must(os.ReadFile(path)))
			if n := strings.Count(source, m.old); n != 1 {
				t.Fatalf("%s has %q %d times; update the mutation to fit the code", m.file, m.old, n)
			}
			mutant, overlay := filepath.Join(t.TempDir(), "mutant.go"), filepath.Join(t.TempDir(), "overlay.json")
			check(os.WriteFile(mutant, []byte(strings.Replace(source, m.old, m.new, 1)), 0o600))
			check(os.WriteFile(overlay, must(json.Marshal(map[string]any{"Replace": map[string]string{path: mutant}})), 0o600))
			out, _ := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-vet=off", "-count=1",
				"-run", "^TestWorkload$", ".").CombinedOutput()
			finding := violated.Find(out)
			if finding == nil {
				t.Fatalf("the model did not object:\n%s", out)
			}
			t.Logf("%s", finding)
		})
	}
}
