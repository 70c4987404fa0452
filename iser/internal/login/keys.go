// Package login is the login phase of iSCSI for both roles: its stages, the negotiation of keys, and CHAP.
// It takes PDUs and gives PDUs, and has no connection and no clock.
package login

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/verbena-rdma/verbena/internal/wire/iscsi"
)

// Params is what a session runs with. A yes is 1.
type Params struct {
	HeaderDigest, DataDigest  uint32
	InitialR2T, ImmediateData uint32
	FirstBurst, MaxBurst      uint32
	RDMA                      uint32
	// The most data in a PDU to the peer on TCP, and to each end on RDMA.
	PeerSegment, TargetSegment, InitiatorSegment uint32
}

// defaults hold for the keys that are not negotiated.
var defaults = Params{
	InitialR2T: 1, ImmediateData: 1, FirstBurst: 64 << 10, MaxBurst: 256 << 10,
	PeerSegment: iscsi.DefaultSegment, TargetSegment: iscsi.DefaultSegment, InitiatorSegment: iscsi.DefaultSegment,
}

// Limits is what this end's transport can do.
type Limits struct {
	RDMA                bool
	Segment, FirstBurst uint32
}

// rule is how the two ends' values of a key combine.
type rule uint8

const (
	least rule = iota
	most
	both   // yes if both say so
	either // yes if either does
	digest
)

type key struct {
	name     string
	rule     rule
	low, top uint32
	ours     uint32
	result   *uint32 // nil if only one outcome is possible, or the outcome is not used
}

const maxBurst = 4 << 20

// keys returns the negotiated keys, in the order in which an initiator offers them.
func (p *Params) keys(l Limits) []key {
	const minSegment = 512
	return []key{
		{"HeaderDigest", digest, 0, 1, flag(!l.RDMA), &p.HeaderDigest},
		{"DataDigest", digest, 0, 1, flag(!l.RDMA), &p.DataDigest},
		{"InitialR2T", either, 0, 1, 0, &p.InitialR2T},
		{"ImmediateData", both, 0, 1, 1, &p.ImmediateData},
		{"MaxBurstLength", least, minSegment, iscsi.MaxSegment, maxBurst, &p.MaxBurst},
		{"FirstBurstLength", least, minSegment, iscsi.MaxSegment, l.FirstBurst, &p.FirstBurst},
		{"MaxOutstandingR2T", least, 1, 65535, 1, nil},
		{"MaxConnections", least, 1, 65535, 1, nil},
		{"ErrorRecoveryLevel", least, 0, 2, 0, nil},
		{"DefaultTime2Wait", most, 0, 3600, 0, nil},
		{"DefaultTime2Retain", least, 0, 3600, 0, nil},
		{"DataPDUInOrder", either, 0, 1, 1, nil},
		{"DataSequenceInOrder", either, 0, 1, 1, nil},
		{"IFMarker", both, 0, 1, 0, nil},
		{"OFMarker", both, 0, 1, 0, nil},
		{"RDMAExtensions", both, 0, 1, flag(l.RDMA), &p.RDMA},
		{"TargetRecvDataSegmentLength", least, minSegment, iscsi.MaxSegment, l.Segment, &p.TargetSegment},
		{"InitiatorRecvDataSegmentLength", least, minSegment, iscsi.MaxSegment, l.Segment, &p.InitiatorSegment},
	}
}

// The last so many keys are iSER's, and the first so many are all that a discovery session offers.
const rdmaKeys, discoveryKeys = 3, 2

func find(keys []key, name string) *key {
	if i := slices.IndexFunc(keys, func(k key) bool { return k.name == name }); i >= 0 {
		return &keys[i]
	}
	return nil
}

// settle combines the peer's value with ours, and returns the outcome. It is not ok if the value is not valid.
func (k *key) settle(value string) (outcome string, ok bool) {
	var n uint32
	switch k.rule {
	case digest:
		var chosen string
		chosen, ok = firstOf(value, digests[:1+k.ours]...)
		n = flag(chosen == digests[1])
	case both, either:
		n, ok = flag(value == "Yes"), value == "Yes" || value == "No"
	default:
		n, ok = iscsi.ParseNumber(value)
	}
	if !ok || n < k.low || n > k.top {
		return "Reject", false
	}
	if k.rule == most || k.rule == either {
		n = max(n, k.ours)
	} else {
		n = min(n, k.ours)
	}
	if k.result != nil {
		*k.result = n
	}
	return k.format(n), true
}

var digests = []string{"None", "CRC32C"}

func (k *key) format(n uint32) string {
	switch k.rule {
	case digest:
		return digests[n]
	case both, either:
		return [...]string{"No", "Yes"}[n]
	}
	return strconv.FormatUint(uint64(n), 10)
}

// offer returns our value. A digest is offered last, so it is used only with a target that insists.
func (k *key) offer() string {
	if k.rule == digest {
		return strings.Join(digests[:1+k.ours], ",")
	}
	return k.format(k.ours)
}

// firstOf returns the first of a list's values that is acceptable.
func firstOf(list string, acceptable ...string) (string, bool) {
	for value := range strings.SplitSeq(list, ",") {
		if slices.Contains(acceptable, value) {
			return value, true
		}
	}
	return "", false
}

const segmentKey = "MaxRecvDataSegmentLength"

// Declare takes the peer's limit on the data in a PDU.
func (p *Params) Declare(value string) error {
	n, ok := iscsi.ParseNumber(value)
	if !ok || n < 512 || n > iscsi.MaxSegment {
		return fmt.Errorf("%s is %.20q, and must be from 512 to %d", segmentKey, value, iscsi.MaxSegment)
	}
	p.PeerSegment = n
	return nil
}

// finish makes the outcomes agree with each other, and sets PeerSegment for any transport.
func (p *Params) finish(l Limits, peerRDMASegment uint32) {
	p.FirstBurst = min(p.FirstBurst, p.MaxBurst)
	if p.RDMA != 0 {
		p.PeerSegment = peerRDMASegment
	} else if l.RDMA { // discovery, in which Linux does without RDMAExtensions
		p.PeerSegment = min(p.PeerSegment, l.Segment)
	}
}

func flag(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}

// MaxText bounds the text of a login or of a text request, in all its PDUs.
const MaxText = 64 << 10

// Negotiates reports whether a key is one that a login settles.
func Negotiates(name string) bool {
	return name == segmentKey || find(new(Params).keys(Limits{}), name) != nil
}
