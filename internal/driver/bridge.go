package driver

import "syscall"

// Package verbs sets these, so that the rest of the module can cross between its types and this package's without
// the crossing becoming public API.
var (
	// Wrap returns the *verbs.Device for a device.
	Wrap func(Device) any
	// Unwrap returns the Device, PD, QP or Region inside a *verbs.Device, *verbs.PD, *verbs.QP or *verbs.MR.
	Unwrap func(handle any) any
)

// An error of this package unwraps to its public namesake, which is how errors.Is and errors.As find that. Packages
// verbs and cm set these. Without them there is no namesake to find.
var (
	PublicStatus          = func(Status) error { return nil }
	PublicProtectionError = func(*ProtectionError) error { return nil }
	PublicRemoteError     = func(*RemoteError) error { return nil }
	PublicRejectError     = func(*RejectError) error { return syscall.ECONNREFUSED }
)

func (s Status) Unwrap() error           { return PublicStatus(s) }
func (e *ProtectionError) Unwrap() error { return PublicProtectionError(e) }
func (e *RemoteError) Unwrap() error     { return PublicRemoteError(e) }
func (e *RejectError) Unwrap() error     { return PublicRejectError(e) }
