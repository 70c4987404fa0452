// Package launch is what `verbena run` shares with the programs that it starts: the settings of their device, the
// counts of the fault rules, one capture, and a directory that stands in for the kernel's view of the device.
//
// The command calls Prepare and passes on the environment. The engine inside each program calls JoinWith.
package launch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/fault"
	"github.com/verbena-rdma/verbena/internal/inject"
	"github.com/verbena-rdma/verbena/internal/roce/ibcm"
	"github.com/verbena-rdma/verbena/internal/roce/share"
	"github.com/verbena-rdma/verbena/verbs"
)

// settingsVariable holds the Settings, as JSON. dropin/core/engine.c reads it too.
const settingsVariable = "VERBENA_RUN"

// Settings describes the device of a run.
type Settings struct {
	Device       string
	Addr         netip.Addr
	GiveUp       time.Duration
	SocketBuffer int
	NoOffload    bool
	LogLevel     slog.Level
	Capture      string
	Faults       []string
	Seed         uint64
	Sockets      bool   // TCP connections travel over rsockets
	Dir          string // Prepare sets it
	Relay        string // the name of the relay's socket, a space, and its secret
}

// NodeGUID returns the GUID that programs see. Like a card's, it is the same for all on the address.
func (s *Settings) NodeGUID() uint64 {
	sum := fnv.New32a()
	_, _ = sum.Write(s.Addr.AsSlice())
	return ibcm.GUIDPrefix<<32 | uint64(sum.Sum32())
}

// Check says whether the kind of device can have the capture, and a plan of the rules.
func (s *Settings) Check(plan *fault.Plan) error {
	switch wire := inject.Of(plan).Rules((*inject.Rule).OnWire); {
	case len(wire) > 0 && s.Device != "roce":
		return fmt.Errorf("the fault rule %s acts on packets, which only --device roce shows", wire[0].Text)
	case s.Sockets && s.Device == "iwarp":
		return errors.New("--sockets keeps a program's TCP ports open, and iwarp and tcp cannot share a port; use --device roce or shm")
	case s.Capture != "" && s.Device == "shm":
		return errors.New("the shm device sends no packets to capture; leave out --capture, or use --device roce")
	}
	return nil
}

// Member is one process's part in a run.
type Member struct {
	Settings
	// Plan has the counts of the whole run. It is nil without rules.
	Plan *fault.Plan

	state   *state
	capture *jointCapture
	created *os.File // the capture, which keeps a pipe open between one member and the next
}

// Prepare starts a run, of which the caller is the first member.
func Prepare(s Settings) (m *Member, err error) {
	if s.Dir, err = os.MkdirTemp("", "verbena-run-"); err != nil {
		return nil, fmt.Errorf("cannot make a directory for the run: %w; set TMPDIR to one that you can write", err)
	}
	m = &Member{Settings: s}
	// Servers change their user after they start, and must still see the device.
	err = os.Chmod(m.Dir, 0o755)
	if m.Dir, _ = filepath.Abs(m.Dir); err == nil {
		err = m.attach(true)
	}
	if err == nil {
		err = m.describeDevice()
	}
	if err != nil {
		return nil, errors.Join(err, m.Close(true))
	}
	return m, nil
}

// Join returns this process's part in the run that started it. Outside one, the device is RoCE on loopback.
func Join() (*Member, error) { return JoinWith(os.Getenv(settingsVariable)) }

// JoinWith is Join for a process that has kept the variable's value, since its environment may not last.
func JoinWith(settings string) (*Member, error) {
	m := &Member{Settings: Settings{Device: "roce", Addr: netip.MustParseAddr("127.0.0.1"), LogLevel: slog.LevelWarn}}
	if err := json.Unmarshal([]byte(cmp.Or(settings, "{}")), &m.Settings); err != nil {
		return nil, fmt.Errorf("the variable %s is damaged (%w); leave it as `verbena run` set it", settingsVariable, err)
	}
	return m, m.attach(false)
}

func (m *Member) attach(first bool) (err error) {
	if len(m.Faults) == 0 && m.Capture == "" {
		return nil
	}
	if m.state, err = openState(filepath.Join(m.Dir, "state"), len(m.Faults), first); err != nil {
		return err
	}
	if len(m.Faults) > 0 {
		if m.Plan, err = fault.Parse(m.Seed, m.Faults...); err != nil {
			return err
		}
		inject.Of(m.Plan).Share(m.state.counts)
	}
	return nil
}

func (m *Member) host(log *slog.Logger) (*verbena.Host, error) {
	host := &verbena.Host{GiveUp: m.GiveUp, Logger: log, Faults: m.Plan, SocketBuffer: m.SocketBuffer, NoOffload: m.NoOffload}
	if m.Capture == "" {
		return host, nil
	}
	if m.capture == nil {
		var err error
		if m.capture, err = joinCapture(m.Capture, m.state); err != nil {
			return nil, err
		}
	}
	host.Capture = m.capture.record
	return host, nil
}

// Open opens the run's device.
func (m *Member) Open(log *slog.Logger) (*verbs.Device, error) { return m.OpenAt(m.Addr, log) }

// OpenAt opens a device like the run's, on any local address.
func (m *Member) OpenAt(addr netip.Addr, log *slog.Logger) (*verbs.Device, error) {
	host, err := m.host(log)
	if err != nil {
		return nil, err
	}
	device, err := host.Open(context.Background(), m.Device+"://"+addr.String())
	if err == nil && m.capture != nil && addr == m.Addr && m.Device == "roce" {
		m.capture.own(share.Port(ibcm.SlotOf(device.Info().GUID)))
	}
	return device, err
}

// Close ends the first member's part, and says whether the capture is complete. The directory is removed if no other
// member can still need it.
func (m *Member) Close(last bool) (err error) {
	if m.created != nil {
		err = errors.Join(m.state.settle(m.created), m.created.Close())
	}
	if last {
		err = errors.Join(err, os.RemoveAll(m.Dir))
	}
	return err
}
