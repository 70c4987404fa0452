package inject

import (
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"
)

// tidied maps rules as people type them to how they are shown.
var tidied = map[string]string{
	"drop":                                                   "drop",
	"drop:":                                                  "drop",
	"drop:rate=1%":                                           "drop:rate=1%",
	" DROP : Rate = 0.5 % , ":                                "drop:rate=0.5%",
	"drop rate=0.01 packet=ACK":                              "drop:rate=0.01,packet=ack",
	"drop:packet=ack,nak;nth=1,000":                          "drop:packet=ack+nak,nth=1000",
	"drop:packet=read_response|dreq":                         "drop:packet=read-response+dreq",
	"delay:packet=ack,time=5 ms":                             "delay:packet=ack,time=5ms",
	"kill:process=nginx:":                                    "kill:process=nginx:",
	"delay:call=complete,time=250us":                         "delay:call=complete,time=250µs",
	"fail:call=ibv_reg_mr,nth=3,errno=eperm":                 "fail:call=reg_mr,nth=3,errno=EPERM",
	"fail:call=rdma_connect":                                 "fail:call=connect",
	"complete:status=IBV_WC_RETRY_EXC_ERR":                   "complete:status=retry_exceeded",
	"complete:status=remote access error":                    "complete:status=remote_access_error",
	"limit:max_inline=0,MaxQP=4k":                            "limit:max_inline=0,max_qps=4096",
	"drop peer=::1":                                          "drop:peer=::1",
	"drop:device=Verbena1,127.0.0.2;peer=[::ffff:127.0.0.3]": "drop:device=verbena1+127.0.0.2,peer=127.0.0.3",
	"partition device=fe80::1%eth0":                          "partition:device=fe80::1",
	"kill:process=g++,call=rdma_accept,stack":                "kill:process=g++,call=accept,stack=yes",
	"remove_device:nth=5":                                    "remove-device:nth=5",
	"port_down:after=2,for=1s":                               "port-down:after=2s,for=1s",
}

// refused maps mistakes to what their errors say.
var refused = map[string]string{
	"":                                    "drop, delay, corrupt",
	"dorp:rate=1%":                        "drop, delay, corrupt",
	"rate=1%":                             "drop, delay, corrupt",
	"drop:1%":                             "packet, rate, nth",
	"drop:rat=1%":                         "packet, rate, nth",
	"drop:call=reg_mr":                    "packet, rate, nth",
	"drop:packet=":                        "send, write, read",
	"drop:packet=\x1b[2J":                 "dreq, drep",
	"drop:rate=5":                         "100%",
	"drop:rate=1,5%":                      "100%",
	"drop:rate=NaN":                       "100%",
	"drop:rate=-1%":                       "100%",
	"drop:nth=0":                          "from 1",
	"drop:nth=1,nth=2":                    "twice",
	"drop:for=0":                          "like 5ms",
	"delay:packet=ack":                    "needs time=",
	"delay:time=1,5s":                     "like 5ms",
	"delay:time=9999h":                    "1000h",
	"delay:time=1s,packet=ack,call=close": "complete, open_device",
	"delay:time=1,packet=ack,call=listen": "not both",
	"fail":                                "reg_mr",
	"fail:call=complete":                  "reg_mr",
	"fail:call=reg_mr,errno=12":           "ENOMEM, EINVAL",
	"complete:nth=5":                      "retry_exceeded",
	"complete:status=success":             "retry_exceeded",
	"limit":                               "max_inline",
	"limit:max_inline=-1":                 "a number",
	"partition:rate=1%":                   "after, for",
	"partition":                           "two sides",
	"drop:device=mlx5_0":                  "like verbena1",
	"drop:device=":                        "like verbena1",
	"drop:peer=127.0.0.1:4791":            "no port",
	"drop:peer=0.0.0.0":                   "IP address",
	"kill:process=/bin/server":            "without its directory",
	"kill:peer=127.0.0.2":                 "use partition",
	"kill:call=listen,packet=req":         "not both",
	"kill:packet=req,stack=1":             "add call=",
	"freeze:count=2":                      "add call= or packet=",
	"fail:call=reg_mr,peer=::1":           "reg_mr has no peer",
	"limit:device=verbena0":               "needs a limit",
}

func mustParse(t *testing.T, seed uint64, texts ...string) []*Rule {
	t.Helper()
	plan, err := Parse(seed, texts...)
	if err != nil {
		t.Fatal(err)
	}
	return plan.view.Load().current
}

func TestParseTidiesGoodRulesAndExplainsBadOnes(t *testing.T) {
	for typed, want := range tidied {
		if got := mustParse(t, 0, typed)[0].Text; got != want {
			t.Errorf("%q became %q, want %q", typed, got, want)
		}
	}
	for typed, want := range refused {
		if _, err := Parse(0, "drop", typed); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want an error with %q", typed, err, want)
		}
	}
}

func TestSynonymsNameSomething(t *testing.T) {
	for synonym, name := range synonyms {
		if squeeze(synonym) != synonym || !slices.Contains(slices.Concat(StatusNames, LimitNames), name) {
			t.Errorf("%q can never stand for %q", synonym, name)
		}
	}
}

// picks returns the numbers of the things that a rule acts on, among n that come a second apart.
func picks(r *Rule, n int) (numbers []int) {
	for i := 1; i <= n; i++ {
		if _, picked := r.Pick(time.Duration(i) * time.Second); picked {
			numbers = append(numbers, i)
		}
	}
	return numbers
}

func TestSelectorsPickTheEventsThatTheyName(t *testing.T) {
	for selectors, want := range map[string][]int{
		"":                      {1, 2, 3, 4, 5, 6, 7, 8},
		"rate=0":                nil,
		"nth=3":                 {3},
		"count=2":               {1, 2},
		"nth=3,count=2":         {3, 4},
		"nth=6,rate=100%":       {6, 7, 8},
		"every=3":               {3, 6},
		"nth=2,every=3":         {2, 5, 8},
		"nth=2,every=3,count=2": {2, 5},
		"after=7s":              {7, 8},
		"for=3s":                {1, 2},
		"after=3s,for=2s":       {3, 4},
		"after=3s,nth=2":        {4},
	} {
		r := mustParse(t, 0, "drop:"+selectors)[0]
		got := picks(r, 8)
		if _, fired := r.Tally(); !slices.Equal(got, want) || fired != uint64(len(want)) {
			t.Errorf("%q picked %v and counted %d, want %v", selectors, got, fired, want)
		}
	}
}

func TestTheSeedAloneDecidesWhatARulePicks(t *testing.T) {
	const n, rule = 200_000, "drop:rate=1%"
	twins := mustParse(t, 1, rule, rule)
	first := picks(twins[0], n)
	if again := picks(mustParse(t, 1, rule)[0], n); !slices.Equal(first, again) {
		t.Error("one seed gave two sets of decisions")
	}
	shifted := slices.Clone(first)
	for i := range shifted {
		shifted[i]++
	}
	for name, other := range map[string][]int{
		"a second rule": picks(twins[1], n), "the next seed": picks(mustParse(t, 2, rule)[0], n), "the next packet": shifted,
	} {
		both := slices.DeleteFunc(slices.Clone(other), func(i int) bool { _, in := slices.BinarySearch(first, i); return !in })
		if len(other) < 1800 || len(other) > 2200 || len(both) < 5 || len(both) > 40 {
			t.Errorf("%s picked %d, of which %d with the first; chance gives 2000 and 20", name, len(other), len(both))
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, seeds := range []map[string]string{tidied, refused} {
		for text := range seeds {
			f.Add(text)
		}
	}
	unprintable := func(r rune) bool { return !unicode.IsPrint(r) }
	f.Fuzz(func(t *testing.T, text string) {
		r, err := parseRule(text)
		if err != nil {
			if strings.ContainsFunc(err.Error(), unprintable) || len(err.Error()) > 2500 {
				t.Fatalf("the error is unfit to print: %q", err)
			}
			return
		}
		again := mustParse(t, 0, r.Text)[0]
		again.stream = r.stream
		if again.Text != r.Text || strings.ContainsFunc(r.Text, unprintable) || !slices.Equal(picks(r, 20), picks(again, 20)) {
			t.Fatalf("%q is shown as %q, which reads as %q", text, r.Text, again.Text)
		}
	})
}
