package verbs

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The kinds of error, for errors.Is. Each also matches the errno that libibverbs gives in its place.
var (
	// ErrClosed is the use of something after its Close. It also matches net.ErrClosed and fs.ErrClosed.
	ErrClosed = errClosed
	// ErrInvalid is a call that an argument, an option or the object's state does not allow.
	ErrInvalid = errInvalid
	// ErrUnsupported is something that the device cannot do. It also matches errors.ErrUnsupported.
	ErrUnsupported = errUnsupported
	// ErrBusy is a Close of something while another that was made from it is open.
	ErrBusy = errBusy
	// ErrLimit is one object more than the device's Caps allow, or more memory than the host has.
	ErrLimit = errLimit
	// ErrQueueFull is a post to a queue with no free slot. Poll a completion, and post again.
	ErrQueueFull = errQueueFull
	// ErrOverrun is a CQ that was full when a completion came. The CQ is of no further use.
	ErrOverrun = errOverrun
)

// Status is how a work request ended. Any but Success is an error that a completion's Err matches.
type Status uint8

// The statuses, with the numbers that libibverbs gives them. A card may give others of those.
const (
	Success                Status = 0
	LocalLengthError       Status = 1  // the message does not fit the receive
	LocalOperationError    Status = 2  // the QP cannot do what the request asks
	LocalProtectionError   Status = 4  // an SGE failed a check; see ProtectionError
	Flushed                Status = 5  // the QP failed or was disconnected first
	BindError              Status = 6  // a window could not be bound
	BadResponse            Status = 7  // the peer's answer does not fit the request
	LocalAccessError       Status = 8  // a WRITE with immediate failed a check at this end
	RemoteInvalidRequest   Status = 9  // the peer cannot serve such a request; see RemoteError
	RemoteAccessError      Status = 10 // the Remote failed a check at the peer; see RemoteError
	RemoteOperationalError Status = 11 // the peer failed in serving the request; see RemoteError
	RetryExceeded          Status = 12 // the peer did not answer
	RNRRetryExceeded       Status = 13 // the peer had no receive posted
	GeneralError           Status = 21
)

// Error returns the status in words.
func (s Status) Error() string { return driver.Status(s).Error() }

// Check is one of the checks on an access to memory.
type Check uint8

// The checks, in the order in which they are made.
const (
	CheckKey     Check = iota + 1 // the key was never issued
	CheckRevoked                  // it was deregistered or invalidated, or is not bound yet
	CheckDomain                   // it belongs to another PD or QP
	CheckRights                   // it does not allow this kind of access
	CheckBounds                   // it does not cover these addresses
)

// String names the check, as "bounds" does.
func (c Check) String() string { return driver.Check(c).String() }

// Range is a run of addresses.
type Range struct {
	Addr, Length uint64
}

// String describes the range, as "8 bytes at 0x1000" does.
func (r Range) String() string { return driver.Range(r).String() }

// ProtectionError is an access to this end's memory that was refused. Find it with errors.As.
type ProtectionError struct {
	Check          Check // the one that failed
	Key            uint32
	Asked, Allowed Range // Allowed is empty unless the key was valid
	Needs, Has     Access
}

// Error says what was asked for, and why it was refused.
func (e *ProtectionError) Error() string { return twin[driver.ProtectionError](e).Error() }

// RemoteError is a request that the peer refused. Find it with errors.As. A peer does not say which check failed;
// its own [ProtectionError] does.
type RemoteError struct {
	Op     Op
	Key    uint32 // the remote key that the request named
	Asked  Range  // the remote memory that it named
	Answer string // such as "NAK 2 (remote access error)"
}

// Error says what was asked for, and how the peer answered.
func (e *RemoteError) Error() string { return twin[driver.RemoteError](e).Error() }

// PostError names the first request that a post did not take. Those before it are posted, and the QP is unharmed.
type PostError struct {
	Index int // among the arguments
	ID    uint64
	Err   error // such as ErrQueueFull
}

// Error says which request it was, and why.
func (e *PostError) Error() string {
	return fmt.Sprintf("request %d (ID %d) was not posted: %v", e.Index, e.ID, e.Err)
}

// Unwrap returns Err.
func (e *PostError) Unwrap() error { return e.Err }
