package cm

import (
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The kinds of error, for errors.Is. Those of package verbs apply here too.
var (
	// ErrAddrInUse is a port that has a listener already. It also matches syscall.EADDRINUSE.
	ErrAddrInUse = errAddrInUse
	// ErrUnreachable is a peer that has no route, or does not answer. It also matches syscall.EHOSTUNREACH.
	ErrUnreachable = errUnreachable
	// ErrDisconnected is a connection that either end ended on purpose. It also matches syscall.ENOTCONN.
	ErrDisconnected = errDisconnected
)

var errAddrInUse, errUnreachable, errDisconnected error = driver.ErrAddrInUse, driver.ErrUnreachable, driver.ErrDisconnected

// The commonest values of a RejectError's Reason.
const (
	ReasonNoListener = 8  // nothing listens on the port
	ReasonRefused    = 28 // the program that listens refused
)

// RejectError is a peer's refusal to connect. Find it with errors.As.
type RejectError struct {
	Reason      int    // as the InfiniBand CM numbers them, on every device
	Meaning     string // the reason in words
	PrivateData []byte // what the peer gave to Request.Reject; a fabric may pad it with zeros
}

func init() {
	driver.PublicRejectError = func(e *driver.RejectError) error { return (*RejectError)(e) }
}

// Error gives the reason, as a number and in words.
func (e *RejectError) Error() string { return (*driver.RejectError)(e).Error() }

// Unwrap returns syscall.ECONNREFUSED.
func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }
