package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/launch"
)

func init() { commands = append(commands, newRunCommand) }

type runFlags struct {
	*deviceFlags
	device  deviceValue
	addr    string
	sockets bool
}

func newRunCommand() *cobra.Command {
	f := runFlags{device: deviceValue{"roce", []string{"roce", "iwarp", "shm"}}}
	command := &cobra.Command{
		Use:   "run [flags] -- PROGRAM [ARGUMENT...]",
		Short: "Run an unmodified RDMA program, or a script of them, on a software device",
		Long: "Run a program with Verbena in place of libibverbs and librdmacm. It sees one device, " + launch.DeviceName + ".\n" +
			"The processes that it starts share that device's address, the fault rules and the capture.\n" +
			"Signals and the exit status pass through.",
		Example: "  verbena run -- ibv_devinfo\n" +
			"  verbena run -- sh -c 'rping -s -C 3 & sleep 1; rping -c -a 127.0.0.1 -C 3 -v'\n" +
			"  verbena run --sockets -- redis-server\n" +
			"  verbena run --fault drop:rate=1% --capture run.pcapng -- make check",
		RunE: func(command *cobra.Command, args []string) error { return f.run(command, args) },
	}
	f.deviceFlags = addDeviceFlags(command)
	f.logLevel.Level = slog.LevelWarn
	flags := command.Flags()
	flags.SetInterspersed(false) // what follows the program's name is the program's
	flags.Var(&f.device, "device", "the `kind` of device: roce, iwarp or shm")
	flags.StringVar(&f.addr, "addr", "127.0.0.1", "the device's `IP` address, which a wildcard bind also means")
	flags.BoolVar(&f.sockets, "sockets", false, "carry the program's TCP connections over rsockets, where the peer speaks that")
	level := flags.Lookup("log-level")
	level.Usage, level.DefValue = "what to say on standard error: debug, info, warn or error", "warn"
	return command
}

func (f *runFlags) run(command *cobra.Command, args []string) (err error) {
	if len(args) == 0 {
		return usagef("name a program to run, as in: verbena run -- ibv_devinfo")
	}
	if err := strayFlag(command, args); err != nil {
		return err
	}
	settings, err := f.settings(command)
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	libraries, err := launch.FindLibraries(self)
	if err != nil {
		return err
	}
	path, err := findProgram(args[0])
	if err != nil {
		return err
	}
	stderr := command.ErrOrStderr()
	if why := launch.Unreachable(path); why != nil {
		fmt.Fprintln(stderr, "verbena: warning:", oneLine(why.Error()))
	}
	member, err := launch.Prepare(settings)
	if err != nil {
		return err
	}
	end := ending{alone: true}
	defer func() {
		if closeErr := member.Close(end.alone); err == nil && end.status == 0 {
			err = closeErr
		} else if closeErr != nil {
			fmt.Fprintln(stderr, "verbena:", oneLine(closeErr.Error()))
		}
		if err == nil {
			err = end.err()
		}
	}()
	if err := member.CreateCapture(); err != nil {
		return err
	}
	keeper, err := keepRelay(self, member, stderr)
	if err != nil {
		return err
	}
	closeRelay := sync.OnceFunc(func() { end.alone = keeper.Close(end.alone) })
	defer closeRelay()
	environ, err := member.Environ(os.Environ(), libraries)
	if err != nil {
		return err
	}
	if end, err = supervise(path, args, environ); err == nil {
		closeRelay()
		f.faults.report(stderr, member.Plan)
	}
	return err
}

// strayFlag refuses one of run's own flags after the program's name, where it would silently go to the program and
// leave a test without its faults. After -- nothing is in doubt.
func strayFlag(command *cobra.Command, args []string) error {
	if command.ArgsLenAtDash() >= 0 {
		return nil
	}
	for _, arg := range args[1:] {
		flag, _, _ := strings.Cut(arg, "=")
		if name, long := strings.CutPrefix(flag, "--"); long && name != "help" && command.Flags().Lookup(name) != nil {
			return usagef("%s comes after the program's name; put it before if it is for verbena, or else put -- before the program", flag)
		}
	}
	return nil
}

// settings checks the flags. What would fail in every program fails here, once.
func (f *runFlags) settings(command *cobra.Command) (s launch.Settings, err error) {
	s = launch.Settings{
		Device: f.device.kind, GiveUp: time.Duration(f.giveUp),
		SocketBuffer: int(f.socketBuffer), NoOffload: f.noOffload, LogLevel: f.logLevel.Level, Capture: f.capture,
		Faults: f.faults.rules, Seed: f.faults.seed.seed, Sockets: f.sockets,
	}
	a, err := address.Parse(f.addr)
	if err != nil || a.Port != 0 || a.Path != "" || strings.Contains(f.addr, "://") {
		return s, usagef("--addr takes an IP address of this host, with no scheme or port, not %q", f.addr)
	}
	if s.Addr, err = a.Resolve(command.Context()); err != nil {
		return s, err
	}
	if s.Addr.IsUnspecified() || s.Addr.IsMulticast() {
		return s, usagef("--addr takes one specific address of this host, not %v; `ip address` lists them", s.Addr)
	}
	if err := f.check(); err != nil {
		return s, err
	}
	plan, err := f.faults.plan(command.ErrOrStderr())
	if err != nil {
		return s, err
	}
	if err := s.Check(plan); err != nil {
		return s, usageError{err}
	}
	return s, nil
}

// findProgram fails with the statuses that a shell gives.
func findProgram(name string) (string, error) {
	const cannotRun, notFound = 126, 127
	path, err := exec.LookPath(name)
	switch {
	case err == nil || errors.Is(err, exec.ErrDot):
		return path, nil
	case strings.ContainsAny(name, " |&;") && !errors.Is(err, os.ErrPermission):
		return "", statusError{fmt.Errorf("there is no program called %q; for a shell command, use: verbena run -- sh -c '...'", name), notFound}
	case errors.Is(err, exec.ErrNotFound) || errors.Is(err, os.ErrNotExist):
		return "", statusError{fmt.Errorf("there is no program called %q; install it, or give its path", name), notFound}
	}
	return "", statusError{fmt.Errorf("cannot run %q: %w; check that it is an executable file", name, errors.Unwrap(err)), cannotRun}
}
