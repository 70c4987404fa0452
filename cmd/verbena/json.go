package main

import (
	"encoding/json"
	"fmt"
	"io"
	"unicode"
	"unicode/utf16"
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
