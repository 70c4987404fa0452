package fabric

import (
	"log/slog"

	"github.com/verbena-rdma/verbena/fault"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/inject"
	"github.com/verbena-rdma/verbena/internal/inject/calls"
	"github.com/verbena-rdma/verbena/internal/status"
	"github.com/verbena-rdma/verbena/verbs"
)

// Device is a device that can describe itself for `verbena status`.
type Device interface {
	driver.Device
	Report() status.Device
}

// Opener opens one kind of device. It is calls.Opener, for a Device.
type Opener struct {
	Name       string
	HasPackets bool
	Open       func(log *slog.Logger, lower func(*driver.Caps)) (Device, error)
}

// OpenWith opens a device under its fault rules, and lets `verbena status` see it until it is closed.
func (o Opener) OpenWith(faults *fault.Plan, log *slog.Logger) (*verbs.Device, error) {
	plan := inject.Of(faults)
	open := func(log *slog.Logger, lower func(*driver.Caps)) (driver.Device, error) {
		d, err := o.Open(log, lower)
		if err != nil {
			return nil, err
		}
		hide, err := status.Register(func(p *status.Process) {
			report := d.Report()
			report.Faults = faults.Report()
			report.Finish(func(err error) error { return calls.Explain(plan, err) })
			p.Devices = append(p.Devices, report)
		})
		if err != nil && log != nil { // it still works
			log.Warn("verbena status will not show this device", "err", err)
		}
		return &shown{d, hide}, nil
	}
	d, err := calls.Open(plan, log, calls.Opener{Name: o.Name, HasPackets: o.HasPackets, Open: open})
	if err != nil {
		return nil, err
	}
	return driver.Wrap(d).(*verbs.Device), nil
}

type shown struct {
	driver.Device
	hide func()
}

func (s *shown) Close() error {
	s.hide()
	return s.Device.Close()
}
