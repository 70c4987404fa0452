package verbs

import (
	"cmp"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// SRQ is a receive queue that several QPs share. A receive completes to the receive CQ of the QP that took it.
type SRQ struct {
	impl  driver.SRQ
	depth int
	recvs recvStage
}

// SRQConfig is what an SRQ is made with. Its defaults are those of a [QPConfig].
type SRQConfig struct {
	Depth  int // how many receives it can hold
	MaxSGE int // in one receive
}

// NewSRQ makes a shared receive queue.
func (pd *PD) NewSRQ(config SRQConfig) (*SRQ, error) {
	caps := pd.device.Caps()
	depth, maxSGE := cmp.Or(config.Depth, min(DefaultDepth, caps.MaxQueueDepth)), cmp.Or(config.MaxSGE, min(defaultSGE, caps.MaxSGE))
	srq := &SRQ{depth: depth}
	var err error
	if srq.impl, err = pd.impl.NewSRQ(driver.SRQConfig{Depth: depth, MaxSGE: maxSGE, Owner: srq}); err != nil {
		return nil, err
	}
	return srq, nil
}

// Depth returns how many receives the SRQ can hold.
func (srq *SRQ) Depth() int { return srq.depth }

// PostRecv is like QP.PostRecv.
func (srq *SRQ) PostRecv(requests ...RecvWR) error { return srq.recvs.post(srq.impl, requests) }

// SetLimit asks for one EventSRQLimit, when a message leaves fewer than limit receives. 0 takes the request back.
func (srq *SRQ) SetLimit(limit int) error { return srq.impl.SetLimit(limit) }

// Close fails with ErrBusy while a QP uses the SRQ.
func (srq *SRQ) Close() error { return srq.impl.Close() }
