package verbs

import (
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Devices are written to package driver, which has a twin of each type here. The public ones are declared in full, so
// that their documentation is too, and cross over with a cast. TestTwinsAreAlike keeps that sound.

var (
	errClosed      error = driver.ErrClosed
	errInvalid     error = driver.ErrInvalid
	errUnsupported error = driver.ErrUnsupported
	errBusy        error = driver.ErrBusy
	errLimit       error = driver.ErrLimit
	errQueueFull   error = driver.ErrQueueFull
	errOverrun     error = driver.ErrOverrun
)

// twin returns the same memory as its twin type.
func twin[To, From any](p *From) *To { return (*To)(unsafe.Pointer(p)) }

func init() {
	driver.Wrap = func(d driver.Device) any { return &Device{d} }
	driver.Unwrap = func(handle any) any {
		switch h := handle.(type) {
		case *Device:
			return h.impl
		case *PD:
			return h.impl
		case *MR:
			return h.impl
		case *QP:
			return h.impl
		}
		return nil
	}
	driver.PublicStatus = func(s driver.Status) error { return Status(s) }
	driver.PublicProtectionError = func(e *driver.ProtectionError) error { return twin[ProtectionError](e) }
	driver.PublicRemoteError = func(e *driver.RemoteError) error { return twin[RemoteError](e) }
}
