package inject

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/base/units"
)

var (
	selectors = []string{"rate", "nth", "every", "count", "after", "for", "device", "peer", "process"}
	triggers  = slices.Concat([]string{"call", "packet"}, selectors, []string{"stack", "at"})
	keysOf    = map[Action][]string{
		Drop:          append([]string{"packet"}, selectors...),
		Delay:         append([]string{"time", "packet", "call", "stack", "at"}, selectors...),
		Corrupt:       append([]string{"packet"}, selectors...),
		Duplicate:     append([]string{"packet"}, selectors...),
		Reorder:       append([]string{"packet", "time"}, selectors...),
		Partition:     {"device", "peer", "process", "after", "for"},
		Fail:          append([]string{"call", "errno", "stack", "at"}, selectors...),
		Complete:      append([]string{"status", "op", "stack", "at"}, selectors...),
		Limit:         slices.Concat(LimitNames, []string{"device", "process"}),
		Reject:        selectors,
		PortDown:      triggers,
		Freeze:        triggers,
		RemoveDevice:  triggers,
		Kill:          triggers,
		Disconnect:    triggers,
		ChangeAddress: triggers,
	}

	// A value runs up to the next key, so it may hold spaces and commas.
	keyPattern = regexp.MustCompile(`(?:^|[ ,;]+)([\w-]+) ?=`)
	// bareStack is stack with no value.
	bareStack = regexp.MustCompile(`(?i)([:,;] ?stack) ?(,|;|$)`)
)

const (
	// maxText bounds a tidied rule.
	maxText = 600
	// unlimited is the count of a rule that has none.
	unlimited = math.MaxUint64
)

// longest bounds every time in a rule, so that adding one to a clock cannot overflow.
const longest = 1000 * time.Hour

func parseRule(text string) (*Rule, error) {
	r := &Rule{rate: 1, Counts: new(Counts)}
	if err := r.read(strings.Join(strings.Fields(text), " ")); err != nil {
		return nil, fmt.Errorf("fault rule %.100q: %w", text, err)
	}
	return r, nil
}

func (r *Rule) read(text string) error {
	text = bareStack.ReplaceAllString(text, "$1=yes$2")
	name, rest, _ := strings.Cut(text, ":")
	if at := keyPattern.FindStringIndex(text); at != nil && at[1] <= len(name) { // the colon is left out
		name = text[:at[0]]
		rest = text[at[0]:]
	}
	action, err := choose(cmp.Or(name, text), "an action", ActionNames)
	if err != nil {
		return err
	}
	r.Action = Action(action)
	rest = strings.Trim(rest, " ,;")
	keys := keyPattern.FindAllStringSubmatchIndex(rest, -1)
	given := map[string]bool{}
	var tidy []string
	if rest != "" && (keys == nil || keys[0][0] != 0) {
		return fmt.Errorf("write it as %s:key=value,...; choose keys from %s", action, strings.Join(keysOf[r.Action], ", "))
	}
	for i, at := range keys {
		end := len(rest)
		if i+1 < len(keys) {
			end = keys[i+1][0]
		}
		key, err := choose(rest[at[2]:at[3]], "a key of "+action, keysOf[r.Action])
		if err != nil {
			return err
		}
		if given[key] {
			return fmt.Errorf("%s= is given twice", key)
		}
		value, err := r.set(key, strings.TrimSpace(rest[at[1]:end]))
		if err != nil {
			return err
		}
		given[key] = true
		tidy = append(tidy, key+"="+value)
	}
	r.Text = action
	if len(tidy) > 0 {
		r.Text += ":" + strings.Join(tidy, ",")
	}
	if len(r.Text) > maxText {
		return fmt.Errorf("it has more than %d characters; give several rules", maxText)
	}
	return r.finish(given)
}

// set takes a value, and returns it tidied.
func (r *Rule) set(key, value string) (tidy string, err error) {
	switch key {
	case "packet":
		r.Packets, err = chooseSome(value, "a packet", PacketNames)
		return strings.Join(r.Packets, "+"), err
	case "op":
		r.Ops, err = chooseSome(value, "an operation", OpNames)
		return strings.Join(r.Ops, "+"), err
	case "call":
		choices := allCallNames
		if r.Action == Delay {
			choices = slices.Concat([]string{string(Completion)}, allCallNames)
		}
		tidy, err = choose(value, "a call", choices)
		r.Call = Call(tidy)
		return tidy, err
	case "errno":
		r.Errno, err = choose(value, "an errno", ErrnoNames)
		return r.Errno, err
	case "status":
		r.Status, err = choose(value, "a status", StatusNames)
		return r.Status, err
	case "device":
		return r.setDevices(value)
	case "peer":
		return r.setPeers(value)
	case "process":
		return r.setProcess(value)
	case "at":
		return r.setSite(value)
	case "stack":
		tidy, err = choose(value, "a value of stack=", []string{"yes", "no", "true", "false", "on", "off", "1", "0"})
		r.showsStack = slices.Contains([]string{"yes", "true", "on", "1"}, tidy)
		return tidy, err
	case "rate":
		return r.setRate(value)
	case "nth":
		return setCount(&r.nth, key, value)
	case "every":
		return setCount(&r.every, key, value)
	case "count":
		return setCount(&r.count, key, value)
	case "time":
		return setTime(&r.Time, key, value, time.Nanosecond)
	case "for":
		return setTime(&r.For, key, value, time.Nanosecond)
	case "after":
		return setTime(&r.After, key, value, 0)
	}
	if r.Limits == nil {
		r.Limits = map[string]int64{}
	}
	r.Limits[key], err = units.ParseSize(value)
	if err != nil {
		return "", fmt.Errorf("%s= takes a number, like 0, 16 or 4k, not %.40q", key, value)
	}
	return strconv.FormatInt(r.Limits[key], 10), nil
}

func (r *Rule) setRate(value string) (string, error) {
	number, percent := strings.CutSuffix(value, "%")
	rate, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	tidy := strconv.FormatFloat(rate, 'g', -1, 64)
	if percent {
		rate /= 100
		tidy += "%"
	}
	if err != nil || math.IsNaN(rate) || rate < 0 || rate > 1 {
		return "", fmt.Errorf("rate= takes 0%% to 100%%, or a fraction like 0.01, not %.40q", value)
	}
	r.rate = rate
	return tidy, nil
}

var countPattern = regexp.MustCompile(`^\d{1,3}([,_]\d{3})+$`)

func setCount(into *uint64, key, value string) (tidy string, err error) {
	if countPattern.MatchString(value) {
		value = strings.NewReplacer(",", "", "_", "").Replace(value)
	}
	*into, err = strconv.ParseUint(value, 10, 63)
	if err != nil || *into == 0 {
		return "", fmt.Errorf("%s= takes a whole number from 1, not %.40q", key, value)
	}
	return strconv.FormatUint(*into, 10), nil
}

func setTime(into *time.Duration, key, value string, least time.Duration) (tidy string, err error) {
	*into, err = units.ParseDuration(value)
	if err != nil || *into < least || *into > longest {
		return "", fmt.Errorf("%s= takes a time like 5ms or 2s, from %v to 1000h, not %.40q", key, least, value)
	}
	return into.String(), nil
}

// finish checks the keys against each other, and fills in the defaults.
func (r *Rule) finish(given map[string]bool) error {
	switch {
	case r.Action == Fail && !given["call"]:
		return fmt.Errorf("fail needs call=; choose from %s", strings.Join(allCallNames, ", "))
	case r.Action == Complete && !given["status"]:
		return fmt.Errorf("complete needs status=; choose from %s", strings.Join(StatusNames, ", "))
	case r.Action == Limit && r.Limits == nil:
		return fmt.Errorf("limit needs a limit, like max_inline=0; choose from %s", strings.Join(LimitNames, ", "))
	case r.Action == Delay && !given["time"]:
		return errors.New("delay needs time=, like time=5ms")
	case given["packet"] && given["call"]:
		return fmt.Errorf("%s takes packet= or call=, not both; give two rules", r.Action)
	}
	switch {
	case r.Action.isOutage() || r.Action.isInstant():
		r.OnPackets = !given["call"] && (given["packet"] || given["nth"] || given["every"] || given["rate"])
	case r.Action != Partition && r.Action != Reject:
		r.OnPackets = r.Call == "" && r.Action != Complete && r.Action != Limit
	}
	if err := r.checkSelectors(given); err != nil {
		return err
	}
	if given["nth"] && !given["rate"] && !given["every"] {
		r.count = cmp.Or(r.count, 1)
	}
	r.nth = cmp.Or(r.nth, r.every, 1)
	r.count = cmp.Or(r.count, unlimited)
	if r.Action == Reorder {
		r.Time = cmp.Or(r.Time, time.Millisecond)
	}
	return nil
}
