//go:build !race

package cpu

import "unsafe"

// CanStream says that Stream differs from copy.
const CanStream = true

// Stream is copy for slices of one length that do not overlap. It writes to memory and not to the cache, and its stores
// are ahead of all later ones.
func Stream(dst, src []byte) {
	const line = 64
	head := min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst)))%line), len(dst))
	end := head + (len(dst)-head)&^(line-1)
	if copy(dst[:head], src); end > head {
		streamLines(&dst[head], &src[head:end][0], end-head)
	}
	copy(dst[end:], src[end:])
}

//go:noescape
func streamLines(dst, src *byte, size int)
