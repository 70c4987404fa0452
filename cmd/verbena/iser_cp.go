package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/iscsiaddr"
	"github.com/verbena-rdma/verbena/internal/units"
	"github.com/verbena-rdma/verbena/iser"
)

func newISERCopyCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "cp FROM TO",
		Short: "Copy an image to a LUN, a LUN to a file, or a LUN to another",
		Long: "A LUN is SCHEME://HOST[:PORT]/IQN/LUN. The other end is a file, a block device or, as TO, - for standard output.\n" +
			"A source that is larger than its destination is refused before anything is written, and one that is smaller leaves\n" +
			"the rest as it is. The copy is durable when the command ends.",
		Example: "  verbena iser cp disk.img roce://192.0.2.2/iqn.2026-01.com.example:disk/0\n" +
			"  verbena iser cp tcp://192.0.2.2/iqn.2026-01.com.example:disk/0 backup.img",
		Args: cobra.ExactArgs(2),
	}
	flags := addInitiatorFlags(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		from, fromErr := lunArg(args[0])
		to, toErr := lunArg(args[1])
		switch {
		case fromErr != nil || toErr != nil:
			return usageError{cmp.Or(fromErr, toErr)}
		case from.Portal == "" && to.Portal == "":
			return usagef("one of FROM and TO must be a LUN, written SCHEME://HOST/IQN/LUN")
		}
		return flags.with(command, schemesOf(from.Portal, to.Portal), func(initiator *iser.ClientConfig) error {
			return copyDisk(command, initiator, args[0], args[1], flags.json)
		})
	}
	return command
}

func isLUN(text string) bool { return strings.Contains(text, "://") }

// lunArg returns the zero address for a file.
func lunArg(text string) (a iscsiaddr.Address, err error) {
	if !isLUN(text) {
		return a, nil
	}
	if a, err = iscsiaddr.Parse(text); err == nil && a.LUN < 0 {
		err = fmt.Errorf("%q names no LUN; the form is SCHEME://HOST/IQN/LUN, and `verbena iser ls %s` lists them", text, a.Portal)
	}
	return a, err
}

// diskSource and diskSink are the ends of a copy.
type diskSource struct {
	io.ReaderAt
	io.Closer
	size int64
}

type diskSink struct {
	io.WriterAt
	inOrder bool
	commit  func() error // makes the copy durable, and puts it in place
	close   func()
}

func copyDisk(command *cobra.Command, initiator *iser.ClientConfig, from, to string, asJSON bool) error {
	ctx, fail := context.WithCancelCause(command.Context())
	defer fail(nil)
	source, err := openDiskSource(ctx, initiator, from)
	if err != nil {
		return err
	}
	defer source.Close()
	report := command.OutOrStdout()
	var sink *diskSink
	switch {
	case isLUN(to):
		sink, err = lunSink(ctx, initiator, to, source.size)
	case to == "-" || to == "/dev/stdout":
		sink, report = streamSink(command.OutOrStdout(), func() {}), command.ErrOrStderr()
	default:
		sink, err = fileSink(to, source.size)
	}
	if err != nil {
		return err
	}
	defer sink.close()
	bar := newProgress(command.ErrOrStderr(), from, source.size)
	copyPieces(ctx, fail, source, sink, bar)
	if err = context.Cause(ctx); err == nil {
		err = sink.commit()
	}
	copied, took := bar.finish()
	rate := float64(copied) / took.Seconds()
	switch {
	case err != nil:
		return fmt.Errorf("the copy stopped after %s of %s: %w", units.Rough(copied), units.Rough(source.size), err)
	case asJSON:
		return printSafeJSON(report, copiedJSON{copied, took.Seconds(), rate})
	}
	_, err = fmt.Fprintf(report, "copied %s in %v, %s/s\n", units.Rough(copied), roughly(took.Microseconds()), units.Rough(int64(rate)))
	return err
}

// copyPieces keeps both ends busy, by copying a few pieces at once.
func copyPieces(ctx context.Context, fail func(error), source *diskSource, sink *diskSink, bar *progress) {
	const piece = 2 << 20
	workers := 4
	if sink.inOrder {
		workers = 1
	}
	var next atomic.Int64
	var group sync.WaitGroup
	defer group.Wait()
	for range workers {
		group.Go(func() {
			buffer := make([]byte, piece)
			for at := next.Add(piece) - piece; at < source.size && ctx.Err() == nil; at = next.Add(piece) - piece {
				data := buffer[:min(piece, source.size-at)]
				n, err := source.ReadAt(data, at)
				if n == len(data) {
					_, err = sink.WriteAt(data, at)
				} else if errors.Is(err, io.EOF) {
					err = errors.New("the source has shrunk")
				}
				if err != nil {
					fail(err)
					return
				}
				bar.add(len(data))
			}
		})
	}
}

func openDiskSource(ctx context.Context, initiator *iser.ClientConfig, name string) (*diskSource, error) {
	if !isLUN(name) {
		return fileSource(name)
	}
	lun, err := iser.Open(ctx, name, initiator)
	if err != nil {
		return nil, err
	}
	return &diskSource{lun.WithContext(ctx), lun, lun.Size()}, nil
}

func lunSink(ctx context.Context, initiator *iser.ClientConfig, name string, size int64) (*diskSink, error) {
	lun, err := iser.Open(ctx, name, initiator)
	if err != nil {
		return nil, err
	}
	if err = roomFor(size, lun.Size(), name); err == nil && lun.ReadOnly() {
		err = fmt.Errorf("%s is read-only (write protected), so nothing was written", name)
	}
	if lun = lun.WithContext(ctx); err != nil {
		return nil, errors.Join(err, lun.Close())
	}
	return &diskSink{WriterAt: lun, commit: lun.Sync, close: func() { _ = lun.Close() }}, nil
}

func roomFor(size, room int64, name string) error {
	if size > room {
		return fmt.Errorf("the source (%d bytes) is larger than %s (%d), so nothing was written; use a larger disk", size, name, room)
	}
	return nil
}
