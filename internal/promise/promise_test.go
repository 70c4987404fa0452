package promise

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

type complaints struct {
	testing.TB
	said []string
}

func (c *complaints) Errorf(format string, args ...any) {
	c.said = append(c.said, fmt.Sprintf(format, args...))
}

func TestABreakAndAnAdditionAreCaught(t *testing.T) {
	path, c := filepath.Join(t.TempDir(), "record"), &complaints{TB: t}
	if err := os.WriteFile(path, []byte("func Kept()\nfunc Changed(int)\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	Keep(c, path, []string{"func Kept()", "func Changed(int64)"})
	if len(c.said) != 2 || !strings.HasSuffix(c.said[0], "has changed: func Changed(int)") || !strings.HasSuffix(c.said[1], "func Changed(int64)") {
		t.Errorf("got %q", c.said)
	}
}

// Package interop checks that the libraries have what these maps say.
func TestPromisedC(t *testing.T) {
	var features []string
	node := regexp.MustCompile(`(?s)([\w.]+) \{\s*global:(.*?)(local:|\})`)
	for library, dir := range map[string]string{"libibverbs.so.1": "verbs", "librdmacm.so.1": "cm"} {
		text, err := os.ReadFile("../../dropin/" + dir + "/symbols.map")
		if err != nil {
			t.Fatal(err)
		}
		for _, version := range node.FindAllStringSubmatch(regexp.MustCompile(`(?s)/\*.*?\*/`).ReplaceAllString(string(text), ""), -1) {
			for symbol := range strings.FieldsSeq(strings.ReplaceAll(version[2], ";", " ")) {
				features = append(features, library+" "+symbol+"@"+version[1])
			}
		}
	}
	Keep(t, "../../api/c.txt", features)
}
