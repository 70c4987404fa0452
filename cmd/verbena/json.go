package main

import (
	"encoding/json"
	"fmt"
	"io"
	"unicode"
	"unicode/utf16"

	"github.com/verbena-rdma/verbena/internal/status"
)

// The objects that --json prints, where they have no better home. api/commands.txt records their fields.
type (
	listeningJSON struct {
		Listening []string `json:"listening"`
	}
	servingJSON struct {
		listeningJSON
		Linux []string `json:"linux"` // the commands with which Linux uses the server
	}
	mountedJSON struct {
		Mounted string `json:"mounted"`
		Dir     string `json:"dir"`
	}
	copiedJSON struct {
		Bytes   int64   `json:"bytes"`
		Seconds float64 `json:"seconds"`
		Rate    float64 `json:"bytes_per_sec"`
	}
	copiedFilesJSON struct {
		Files int `json:"files"`
		copiedJSON
	}
	statusJSON struct {
		Processes []status.Process `json:"processes"`
	}
	targetsJSON struct {
		Targets []listedTarget `json:"targets"`
	}
)

// printSafeJSON escapes all that a terminal might act on, which is more than JSON asks for.
func printSafeJSON(out io.Writer, object any) error {
	encoded, err := json.Marshal(object)
	if err != nil {
		return err
	}
	var safe []byte
	for _, r := range string(encoded) {
		if unicode.IsPrint(r) {
			safe = append(safe, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			safe = fmt.Appendf(safe, `\u%04x`, unit)
		}
	}
	_, err = out.Write(append(safe, '\n'))
	return err
}
