package cpu

// Prefetch starts to fetch a cache line that is about to be read.
//
//go:noescape
func Prefetch(line *byte)

// Claim starts to fetch two cache lines that are about to be written, and to take them from other processors.
//
//go:noescape
func Claim(lines *[128]byte)

// Pause rests a loop that polls memory, so that it does not keep taking a cache line from its writer.
func Pause()
