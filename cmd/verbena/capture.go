package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
)

// captureFile is where --capture goes. It replaces what the file held only when the first packet comes, so a command
// that is refused neither leaves an empty capture nor destroys an earlier one, which a running server may be writing.
type captureFile struct {
	file    *os.File
	created bool   // there was no such file
	begun   bool   // writes go straight to the file
	header  []byte // the first write, which is held back until then
}

// openCapture makes a file that only its owner can read, since a capture holds the data.
func openCapture(path string) (*captureFile, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	created := err == nil
	if errors.Is(err, fs.ErrExist) {
		file, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot create the capture %s: %w; give --capture a file in a directory that you can write", path, cause(err))
	}
	info, err := file.Stat()
	return &captureFile{file: file, created: created, begun: err != nil || !info.Mode().IsRegular()}, nil
}

func (c *captureFile) Write(p []byte) (int, error) {
	if !c.begun && c.header == nil {
		c.header = slices.Clone(p)
		return len(p), nil
	} else if err := c.begin(); err != nil {
		return 0, err
	}
	return c.file.Write(p)
}

func (c *captureFile) begin() (err error) {
	if c.begun {
		return nil
	}
	c.begun = true
	if err = c.file.Truncate(0); err == nil {
		_, err = c.file.Write(c.header)
	}
	return err
}

// close leaves things as they were found, if the command failed before its first packet.
func (c *captureFile) close(failed bool) (err error) {
	if !failed {
		err = c.begin()
	} else if !c.begun && c.created {
		err = os.Remove(c.file.Name())
	}
	return errors.Join(err, c.file.Close())
}
