// Package fault makes a device fail on demand, so that a test can see what a program does then.
//
// A rule is ACTION:key=value,... and acts on what a device sends, or on what the program calls:
//
//	drop:rate=1%                           lose packets
//	drop:packet=drep                       of one kind
//	delay:packet=ack,time=5ms
//	corrupt:nth=100
//	duplicate:rate=1%
//	reorder:rate=1%
//	fail:call=reg_mr,nth=3                 make a call fail
//	complete:status=retry_exceeded,nth=50  make a work request fail, and its QP with it
//	delay:call=complete,time=5ms           make completions late
//	limit:max_inline=0                     be a smaller card
//	port-down:after=2s,for=1s
//
// [Parse] makes a [Plan] of rules. Give it to a device as verbena.Host.Faults or roce.Options.Faults.
// The file docs/faults.md has every key. Rules about packets need the roce device; the rest work on any.
//
// A rule that never acts proves nothing, so a test ends by reading [Plan.Report]. An error that a rule caused names the
// rule, and matches [ErrInjected].
package fault

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/inject"
)

// ErrInjected is matched by the error of a call or a work request that a rule made fail, and of all that follows from
// it: flushed requests, the QP's status and the connection's end. Each also matches what the real failure would.
var ErrInjected = errInjected

var errInjected = inject.ErrInjected

// Plan is a list of rules, and a count of what they have done. Several devices may share one, and then share the
// counts: nth=3 is the third among them all. A nil or zero Plan has no rules. Any goroutine may call its methods.
type Plan struct{ impl *inject.Plan }

func init() { inject.Of = func(public any) *inject.Plan { return public.(*Plan).inner() } }

func (p *Plan) inner() *inject.Plan {
	if p == nil {
		return nil
	}
	return p.impl
}

// Parse makes a plan. With the same seed and rules, each rule acts on the same ones among the packets or calls that
// it sees. The error for a mistyped rule lists the valid choices, and matches verbs.ErrInvalid.
func Parse(seed uint64, rules ...string) (*Plan, error) {
	plan, err := inject.Parse(seed, rules...)
	if err != nil {
		return nil, driver.ErrInvalid.Errorf("%w", err)
	}
	return &Plan{plan}, nil
}

// Seed returns the seed that the plan was made with.
func (p *Plan) Seed() uint64 {
	if p.inner() == nil {
		return 0
	}
	return p.impl.Seed()
}

// Report returns what each rule has done so far, in the order in which they were given.
func (p *Plan) Report() []Outcome {
	var report []Outcome
	for _, r := range p.inner().Rules(func(*inject.Rule) bool { return true }) {
		seen, fired := r.Tally()
		report = append(report, Outcome{Rule: r.Text, Unit: unit(r), Seen: seen, Fired: fired})
	}
	return report
}

// Outcome is what one rule has done.
type Outcome struct {
	Rule  string `json:"rule"`
	Unit  string `json:"unit"`  // what is counted: packet, call, request, completion or device
	Seen  uint64 `json:"seen"`  // how many were of the rule's kind, and within its after= and for=
	Fired uint64 `json:"fired"` // on how many of those it acted
}

// String says it in a line, as "drop:rate=1% acted on 3 of 280 packets" does.
func (o Outcome) String() string {
	seen := fmt.Sprintf("%d %s", o.Seen, o.Unit)
	if o.Seen != 1 {
		seen += "s"
	}
	if o.Fired == 0 {
		return fmt.Sprintf("%s never fired: it saw %s", o.Rule, seen)
	}
	return fmt.Sprintf("%s acted on %d of %s", o.Rule, o.Fired, seen)
}

func unit(r *inject.Rule) string {
	switch {
	case r.Action == inject.Limit || r.Action == inject.PortDown:
		return "device"
	case r.Action == inject.Complete:
		return "request"
	case r.Call == inject.Completion:
		return "completion"
	case r.Call != "":
		return "call"
	}
	return "packet"
}
