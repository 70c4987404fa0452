package soft

import (
	"fmt"
	"runtime/debug"

	"github.com/verbena-rdma/verbena/internal/cpu"
)

// Touch calls access, which reads or writes registered memory. Registering pins nothing, so the program may have
// unmapped that memory or made it read-only. That is an error here, and not the end of the process.
func Touch(access func()) (err error) {
	was, survived := debug.SetPanicOnFault(true), false
	defer func() {
		if debug.SetPanicOnFault(was); !survived {
			err = faulted(recover())
		}
	}()
	access()
	survived = true
	return nil
}

// Place is Touch for a copy. If that ends a message, its last byte becomes visible last, since programs spin on it.
func Place(dst, src []byte, last bool) (err error) {
	was, survived := debug.SetPanicOnFault(true), false
	defer func() {
		if debug.SetPanicOnFault(was); !survived {
			err = faulted(recover())
		}
	}()
	if end := len(src) - 1; last && end >= 0 {
		copy(dst, src[:end])
		cpu.OrderStores()
		dst[end] = src[end]
	} else {
		copy(dst, src)
	}
	survived = true
	return nil
}

func faulted(caught any) error {
	fault, ok := caught.(interface{ Addr() uintptr })
	if !ok {
		panic(caught)
	}
	return fmt.Errorf("the memory at %#x is unmapped or protected; keep it mapped until it is deregistered", fault.Addr())
}
