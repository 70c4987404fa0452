package driver

import (
	"fmt"
	"strings"
)

// SGE is verbs.SGE.
type SGE struct {
	Addr        uint64
	Length, Key uint32
}

// Remote is verbs.Remote.
type Remote struct {
	Addr        uint64
	Length, Key uint32
}

// SendWR is a request for the send queue. See verbs.SendWR.
type SendWR struct {
	ID                         uint64
	Op                         Op
	Signaled, Fence, Solicited bool
	Imm                        uint32 // or the key to invalidate
	SGL                        []SGE
	Inline                     []byte
	RemoteAddr                 uint64
	RemoteKey                  uint32 // or the Q_Key of a datagram
	DestQP                     uint32
	Operand, Compare           uint64
	AH                         AH
	Bind                       *Bind
}

// Bind is what OpBind or OpFastRegister is to do.
type Bind struct {
	Region Region
	Key    uint32 // its new key, which differs from the old one in the low byte only
	Access Access
	Addr   uint64
	Parent Region // OpBind: the registered region that holds the Length bytes at Addr
	Length uint64
	Memory []byte // OpFastRegister
}

// RecvWR is a request for a receive queue.
type RecvWR struct {
	ID  uint64
	SGL []SGE
}

// Completion is verbs.Completion.
type Completion struct {
	ID                                uint64
	Err                               error
	Status                            Status
	Op                                Op
	HasImm, HasInvalidated, Solicited bool
	Length, QP, SrcQP                 uint32
	Imm, Invalidated                  uint32
}

// Op is verbs.Op.
type Op uint8

// The operations.
const (
	OpSend Op = iota
	OpSendImm
	OpSendInvalidate
	OpWrite
	OpWriteImm
	OpRead
	OpCompareSwap
	OpFetchAdd
	OpLocalInvalidate
	OpBind
	OpFastRegister
	OpRecv
	OpRecvWriteImm
)

func (o Op) String() string {
	return name(o, "SEND", "SEND with immediate", "SEND with invalidate", "WRITE", "WRITE with immediate", "READ",
		"compare and swap", "fetch and add", "local invalidate", "window bind", "fast registration", "receive",
		"receive of a WRITE with immediate")
}

// IsSend reports whether the operation is a kind of SEND.
func (o Op) IsSend() bool { return o <= OpSendInvalidate }

// IsAtomic reports whether the operation is an atomic.
func (o Op) IsAtomic() bool { return o == OpCompareSwap || o == OpFetchAdd }

// Fetches reports whether the operation brings data back: a READ or an atomic.
func (o Op) Fetches() bool { return o >= OpRead && o <= OpFetchAdd }

// IsLocal reports whether the operation is done without the peer.
func (o Op) IsLocal() bool { return o >= OpLocalInvalidate && o <= OpFastRegister }

// Access is verbs.Access. The bits are those of libibverbs.
type Access uint32

// The rights.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	BindWindows

	AnyRemote = RemoteWrite | RemoteRead | RemoteAtomic
	AnyAccess = LocalWrite | AnyRemote | BindWindows
)

func (a Access) String() string {
	var rights []string
	for i, right := range [...]string{"local write", "remote write", "remote read", "remote atomic", "window binding"} {
		if a&(1<<i) != 0 {
			rights = append(rights, right)
		}
	}
	if len(rights) == 0 {
		return "local read"
	}
	return strings.Join(rights, ", ")
}

// RegionKind is how a key came to be.
type RegionKind uint8

// The kinds of region.
const (
	Registered RegionKind = iota
	FastRegistered
	WindowType1
	WindowType2
	Granted
)

func (k RegionKind) String() string {
	return name(k, "MR", "fast-registration MR", "type 1 window", "type 2 window", "grant")
}

func name[T ~uint8](value T, names ...string) string {
	if int(value) < len(names) {
		return names[value]
	}
	return strings.TrimPrefix(fmt.Sprintf("%T(%d)", value, uint8(value)), "driver.")
}
