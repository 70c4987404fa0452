//go:build race || !amd64

package cpu

// CanStream says that Stream differs from copy.
const CanStream = false

// Stream is copy for slices of one length that do not overlap.
func Stream(dst, src []byte) { copy(dst, src) }
