// Package inject reads fault rules and decides when each acts. Package calls makes them act on a device's verbs, and
// package packets on a RoCE link.
package inject

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"
)

// ErrInjected is fault.ErrInjected.
var ErrInjected = errors.New("injected")

// Plan is a list of rules. Any number of devices and goroutines may use it. A nil plan has no rules.
type Plan struct {
	seed  uint64
	rules []*Rule
}

// Of returns the Plan inside a *fault.Plan, which may be nil. Package fault sets it.
var Of func(public any) *Plan

// Parse reads rules.
func Parse(seed uint64, texts ...string) (*Plan, error) {
	p, streams := &Plan{seed: seed}, rand.NewPCG(seed, 0)
	for _, text := range texts {
		r, err := parseRule(text)
		if err != nil {
			return nil, err
		}
		r.stream = streams.Uint64()
		p.rules = append(p.rules, r)
	}
	return p, nil
}

// Seed returns the seed.
func (p *Plan) Seed() uint64 { return p.seed }

// Rules returns the rules that match, in the order in which they were given.
func (p *Plan) Rules(match func(*Rule) bool) []*Rule {
	if p == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(p.rules), func(r *Rule) bool { return !match(r) })
}

// Action is what a rule does.
type Action string

// The actions.
const (
	Drop      Action = "drop"
	Delay     Action = "delay"
	Corrupt   Action = "corrupt"
	Duplicate Action = "duplicate"
	Reorder   Action = "reorder"
	Fail      Action = "fail"
	Complete  Action = "complete"
	Limit     Action = "limit"
	PortDown  Action = "port-down"
)

// Rule is one rule. Its exported fields never change, and hold names as the tables of this package spell them.
type Rule struct {
	Text    string // tidied, and safe to print
	Action  Action
	Packets []string // empty for all
	Ops     []string // empty for all
	Call    Call
	Errno   string // empty for the call's usual one
	Status  string
	Limits  map[string]int64
	Time    time.Duration
	// After and For are the span of a device's life in which the rule acts. A For of 0 has no end.
	After, For time.Duration

	rate              float64
	nth, every, count uint64
	stream            uint64
	*Counts
}

// Counts is what a rule has seen and done.
type Counts struct{ seen, fired atomic.Uint64 }

// Share makes the rules count in memory that other processes have too, one Counts for each. Call it before use.
func (p *Plan) Share(counts []Counts) {
	for i, r := range p.rules {
		r.Counts = &counts[i]
	}
}

// OnWire reports whether the rule needs a device that has packets.
func (r *Rule) OnWire() bool { return r.Call == "" && r.Action != Complete && r.Action != Limit }

// Pick is called for each thing of the kind that the rule is about, with the time since the device was opened.
// It reports whether the rule acts on this one, and then gives a random number to act with.
//
// The answer depends on the seed and on how many the rule has seen, and not on what any other rule has done.
func (r *Rule) Pick(age time.Duration) (random uint64, picked bool) {
	n := r.See(age)
	if n < r.nth || r.every > 1 && (n-r.nth)%r.every != 0 {
		return 0, false
	}
	var source rand.PCG
	source.Seed(r.stream, n*0x9e3779b97f4a7c15) // neighbouring states would give related numbers
	if float64(source.Uint64()>>11)/(1<<53) >= r.rate {
		return 0, false
	}
	for {
		fired := r.fired.Load()
		if fired >= r.count {
			return 0, false
		}
		if r.fired.CompareAndSwap(fired, fired+1) {
			return source.Uint64(), true
		}
	}
}

// See takes the place of Pick for a thing on which the rule cannot act. It returns the thing's number, from 1, or 0
// outside the rule's span.
func (r *Rule) See(age time.Duration) uint64 {
	if age < r.After || r.For != 0 && age-r.After >= r.For {
		return 0
	}
	return r.seen.Add(1)
}

// Note counts a chance for a rule that has no selectors.
func (r *Rule) Note(fired bool) {
	if r.seen.Add(1); fired {
		r.fired.Add(1)
	}
}

// Tally returns how many things the rule has seen, and on how many it has acted.
func (r *Rule) Tally() (seen, fired uint64) {
	fired = r.fired.Load()
	return r.seen.Load(), fired
}
