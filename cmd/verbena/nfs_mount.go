package main

import (
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/nfs/fusefs"
)

func newNFSMountCommand() *cobra.Command {
	var readOnly, asJSON bool
	command := &cobra.Command{
		Use:   "mount ADDR DIR",
		Short: "Mount a directory of a server, through FUSE",
		Long: "Runs until DIR is unmounted, or until SIGTERM or SIGINT, which unmount it. While the server is away, programs\n" +
			"wait for it, and can be interrupted. SIGHUP makes it reconnect.",
		Example: "  verbena nfs mount roce://127.0.0.1/ ~/mnt",
		Args:    cobra.ExactArgs(2),
	}
	command.Flags().BoolVar(&readOnly, "read-only", false, "refuse every change")
	command.Flags().BoolVar(&asJSON, "json", false, "print one JSON object in place of the text")
	client := addNFSClientFlags(command, 0)
	command.RunE = func(command *cobra.Command, args []string) error {
		addr, dir := args[0], args[1]
		hangups := make(chan os.Signal, 1)
		signal.Notify(hangups, syscall.SIGHUP)
		defer signal.Stop(hangups)
		return client.with(command, args[:1], func(dial nfsDialer, log *slog.Logger) error {
			if err := fusefs.CheckDir(dir); err != nil {
				return err
			}
			c, rest, err := dial(addr)
			if err != nil {
				return err
			}
			root, err := c.Find(command.Context(), c.Top(), rest+"/.", true)
			if err != nil {
				return fmt.Errorf("cannot mount %s: %w", addr, err)
			}
			mount, err := fusefs.New(c, root.Object, c.Address(), dir, readOnly, log)
			if err != nil {
				return err
			}
			if out := command.OutOrStdout(); asJSON {
				_ = printSafeJSON(out, mountedJSON{addr, dir}) // the mount serves all the same
			} else {
				fmt.Fprintf(out, "mounted %s on %s\n", oneLine(addr), oneLine(dir))
			}
			for {
				select {
				case <-hangups:
					c.Reconnect()
				case <-mount.Done():
					return nil
				case <-command.Context().Done():
					return mount.Unmount(time.Duration(client.device.giveUp))
				}
			}
		})
	}
	return command
}
