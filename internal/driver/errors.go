package driver

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"
)

// Kind is a class of error. It also matches the errno that libibverbs would give.
type Kind struct {
	text  string
	errno syscall.Errno
}

func (k *Kind) Error() string { return k.text }

// Unwrap returns the errno.
func (k *Kind) Unwrap() error { return k.errno }

// Is lets ErrClosed and ErrTimeout match their like in the standard library.
func (k *Kind) Is(target error) bool {
	return k == ErrClosed && (target == net.ErrClosed || target == fs.ErrClosed) || k == ErrTimeout && target == os.ErrDeadlineExceeded
}

// Errorf returns an error of this kind. Its text is the formatted text alone.
func (k *Kind) Errorf(format string, args ...any) error {
	return &kinded{k, fmt.Errorf(format, args...)}
}

type kinded struct {
	kind *Kind
	error
}

func (e *kinded) Unwrap() []error { return []error{e.kind, e.error} }

// The kinds of error. Packages verbs and cm document them.
var (
	ErrClosed       = &Kind{"closed", syscall.EBADF}
	ErrInvalid      = &Kind{"invalid argument", syscall.EINVAL}
	ErrUnsupported  = &Kind{errors.ErrUnsupported.Error(), syscall.EOPNOTSUPP}
	ErrBusy         = &Kind{"still in use", syscall.EBUSY}
	ErrLimit        = &Kind{"limit reached", syscall.ENOMEM}
	ErrQueueFull    = &Kind{"queue full", syscall.ENOMEM}
	ErrOverrun      = &Kind{"CQ overrun", syscall.EOVERFLOW}
	ErrAddrInUse    = &Kind{"address in use", syscall.EADDRINUSE}
	ErrUnreachable  = &Kind{"peer unreachable", syscall.EHOSTUNREACH}
	ErrDisconnected = &Kind{"disconnected", syscall.ENOTCONN}
	ErrTimeout      = &Kind{"timed out", syscall.ETIMEDOUT} // users know it as os.ErrDeadlineExceeded
)

// Check is verbs.Check.
type Check uint8

// The checks on an access to memory, in the order in which they are made.
const (
	CheckKey Check = iota + 1
	CheckRevoked
	CheckDomain
	CheckRights
	CheckBounds
)

func (c Check) String() string {
	return name(c, "none", "key", "revoked", "domain", "rights", "bounds")
}

// Range is a run of addresses.
type Range struct{ Addr, Length uint64 }

func (r Range) String() string { return fmt.Sprintf("%d bytes at %#x", r.Length, r.Addr) }

// ProtectionError is verbs.ProtectionError.
type ProtectionError struct {
	Check          Check
	Key            uint32
	Asked, Allowed Range
	Needs, Has     Access
}

func (e *ProtectionError) Error() string {
	var why string
	switch e.Check {
	case CheckKey:
		why = "no region has that key"
	case CheckRevoked:
		why = "the key was deregistered or invalidated, or is not bound yet"
	case CheckDomain:
		why = "the key belongs to another PD or QP"
	case CheckRights:
		why = fmt.Sprintf("the region of %v allows only %v", e.Allowed, e.Has)
	case CheckBounds:
		why = fmt.Sprintf("the region is %v", e.Allowed)
	}
	if e.Needs == 0 && e.Asked == (Range{}) { // an invalidation names no memory
		return fmt.Sprintf("key %#08x failed the %v check: %s", e.Key, e.Check, why)
	}
	return fmt.Sprintf("%v of %v with key %#08x failed the %v check: %s", e.Needs, e.Asked, e.Key, e.Check, why)
}

// RemoteError is verbs.RemoteError.
type RemoteError struct {
	Op     Op
	Key    uint32
	Asked  Range
	Answer string
}

func (e *RemoteError) Error() string {
	switch {
	case e.Op == OpSendInvalidate:
		return fmt.Sprintf("the peer answered a %v of %d bytes, for key %#08x, with %s", e.Op, e.Asked.Length, e.Key, e.Answer)
	case e.Op.IsSend():
		return fmt.Sprintf("the peer answered a %v of %d bytes with %s", e.Op, e.Asked.Length, e.Answer)
	}
	return fmt.Sprintf("the peer answered a %v of %v, key %#08x, with %s", e.Op, e.Asked, e.Key, e.Answer)
}

// RejectError is cm.RejectError.
type RejectError struct {
	Reason      int
	Meaning     string
	PrivateData []byte
}

func (e *RejectError) Error() string {
	return fmt.Sprintf("rejected with reason %d: %s", e.Reason, e.Meaning)
}
