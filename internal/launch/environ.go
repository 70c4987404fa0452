package launch

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// preloads are named outright, since a program's RPATH would beat LD_LIBRARY_PATH.
var preloads = []string{"libverbena.so", "libibverbs.so.1", "librdmacm.so.1"}

const engine = "libverbena-engine.so"

// FindLibraries returns the directory of the libraries that go with an executable: ../lib/verbena from its own.
func FindLibraries(executable string) (string, error) {
	dir := filepath.Join(filepath.Dir(executable), "..", "lib", "verbena")
	for _, name := range append(preloads, engine) {
		if _, err := os.Stat(filepath.Join(dir, name)); err != nil {
			return "", fmt.Errorf("`verbena run` needs its C libraries, and %s has no %s; `go install` and `go run` do not build them: "+
				"install the .deb, or run `make` in a checkout, with gcc, libibverbs-dev and librdmacm-dev installed, and use bin/verbena", dir, name)
		}
	}
	return dir, nil
}

// Environ returns an environment in which programs find the libraries and the run.
func (m *Member) Environ(environ []string, libraries string) ([]string, error) {
	if strings.ContainsAny(libraries, " :;$") { // which the loader takes for separators
		alias := filepath.Join(m.Dir, "lib")
		if err := os.Symlink(libraries, alias); err != nil {
			return nil, err
		}
		libraries = alias
	}
	var paths []string
	for _, name := range preloads {
		paths = append(paths, filepath.Join(libraries, name))
	}
	environ = slices.Clone(environ)
	// take removes a variable, and returns its value as a list of at most one.
	take := func(name string) (value []string) {
		environ = slices.DeleteFunc(environ, func(entry string) bool {
			old, found := strings.CutPrefix(entry, name+"=")
			if found && old != "" {
				value = []string{old}
			}
			return found
		})
		return value
	}
	for name, value := range map[string]string{
		"LD_PRELOAD":      strings.Join(append(take("LD_PRELOAD"), paths...), ":"), // a sanitizer wants to be first
		"LD_LIBRARY_PATH": strings.Join(append([]string{libraries}, take("LD_LIBRARY_PATH")...), ":"),
		settingsVariable:  m.encode(),
		// The C side reads these, so that listing devices need not start the engine.
		"VERBENA_RUN_DIR": m.Dir, "VERBENA_RUN_DEVICE": m.Device, "VERBENA_RUN_GUID": strconv.FormatUint(m.NodeGUID(), 16),
		"VERBENA_RUN_RELAY": m.Relay, "VERBENA_RUN_SOCKETS": strconv.FormatBool(m.Sockets),
		"VERBENA_RUN_QUIET": strconv.FormatBool(m.LogLevel > slog.LevelWarn),
	} {
		take(name)
		environ = append(environ, name+"="+value)
	}
	return environ, nil
}

// Variable returns the one entry of an environment that Join needs.
func (m *Member) Variable() string { return settingsVariable + "=" + m.encode() }

func (m *Member) encode() string {
	settings, _ := json.Marshal(m.Settings) // it holds nothing that JSON lacks
	return string(settings)
}
