package rpckit

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/serving"
)

// maxConnections is how many connections a listener has at once.
const maxConnections = 1024

// Door admits the clients of one listener, and records and logs how each leaves.
type Door struct {
	Ledger *Ledger
	Logger *slog.Logger
	Admit  func(peer netip.AddrPort) error // or nil
	inside atomic.Int32
}

// Enter calls serve, which returns why the connection ended, or else refuse.
func (d *Door) Enter(peer netip.AddrPort, refuse func(why error), serve func(*slog.Logger) error) {
	var objection error
	defer d.inside.Add(-1)
	if d.inside.Add(1) > maxConnections {
		objection = fmt.Errorf("the server has its limit of %d connections", maxConnections)
	} else if d.Admit != nil {
		objection = d.Admit(peer)
	}
	if objection != nil {
		d.Refuse(peer, objection, refuse)
		return
	}
	log := d.Logger.With("peer", peer)
	cause := serve(log)
	d.Ledger.Disconnected()
	for _, meant := range []error{serving.ErrStopping, driver.ErrDisconnected, net.ErrClosed, io.EOF, syscall.ECONNRESET} {
		if errors.Is(cause, meant) {
			log.Info("client left", "cause", cause)
			return
		}
	}
	d.Ledger.Failed(cause)
	log.Warn("client dropped", "cause", cause)
}

// Refuse records a refusal, and then makes it.
func (d *Door) Refuse(peer netip.AddrPort, why error, refuse func(why error)) {
	d.Ledger.Failed(why)
	d.Logger.Warn("client refused", "peer", peer, "cause", why)
	refuse(why)
}
