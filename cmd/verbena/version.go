package main

import (
	_ "embed"
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
)

// version is also that of the packages, which read the same file.
//
//go:embed VERSION
var version string

// describeVersion adds the commit, if the build knew it.
func describeVersion() string {
	commit := ""
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range build.Settings {
			if setting.Key == "vcs.revision" {
				commit = fmt.Sprintf("commit %.12s, ", setting.Value)
			}
		}
	}
	return fmt.Sprintf("%s (%s%s, %s)", strings.TrimSpace(version), commit, runtime.Version(), runtime.GOARCH)
}
