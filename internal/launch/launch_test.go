package launch

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/verbena-rdma/verbena/internal/inject"
	"github.com/verbena-rdma/verbena/internal/wire/inet"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// begin returns a run's first member, and another that has joined through the environment.
func begin(t *testing.T, s Settings) (first, joined *Member) {
	t.Helper()
	t.Setenv("TMPDIR", t.TempDir())
	s.Device, s.Addr = "roce", netip.MustParseAddr("127.0.0.1")
	first, err := Prepare(s)
	check(t, err)
	check(t, first.CreateCapture())
	environ, err := first.Environ(nil, "/lib")
	check(t, err)
	t.Setenv(settingsVariable, variable(environ, settingsVariable))
	joined, err = Join()
	check(t, err)
	return first, joined
}

func variable(environ []string, name string) string {
	return strings.TrimPrefix(environ[slices.IndexFunc(environ, func(entry string) bool { return strings.HasPrefix(entry, name+"=") })], name+"=")
}

func TestMembersShareCounts(t *testing.T) {
	first, joined := begin(t, Settings{Faults: []string{"drop:nth=2", "corrupt"}})
	var picks []bool
	for _, m := range []*Member{joined, first, joined} {
		_, picked := inject.Of(m.Plan).Rules((*inject.Rule).OnWire)[0].Pick(0)
		picks = append(picks, picked)
	}
	if report := first.Plan.Report(); !slices.Equal(picks, []bool{false, true, false}) || report[0].Seen != 3 || report[1].Seen != 0 {
		t.Errorf("picked %v, and reports %v", picks, report)
	}
}

func TestBlockOfAKilledMemberIsCutOff(t *testing.T) {
	path := filepath.Join(t.TempDir(), "run.pcapng")
	first, joined := begin(t, Settings{Capture: path})
	c, err := joinCapture(joined.Capture, joined.state)
	check(t, err)
	datagram := inet.Datagram{Src: netip.MustParseAddrPort("127.0.0.1:4791"), Dst: netip.MustParseAddrPort("127.0.0.1:4791"), Length: 4}
	for range 2 {
		c.record(datagram.AppendFrame(nil, []byte("data")))
		joined.state.writing.Store(true)
		_, err = c.file.WriteString("half a block")
		check(t, err)
	}
	check(t, first.Close(true))
	file, err := os.Open(path)
	check(t, err)
	defer file.Close()
	reader, err := pcapgo.NewNgReader(file, pcapgo.DefaultNgReaderOptions)
	packets := -1
	for ; err == nil; packets++ {
		_, _, err = reader.ReadPacketData()
	}
	if packets != 2 || !errors.Is(err, io.EOF) {
		t.Errorf("read %d packets, and then: %v", packets, err)
	}
}

func TestCaptureThatCannotBeWrittenIsAnError(t *testing.T) {
	first, joined := begin(t, Settings{Capture: filepath.Join(t.TempDir(), "run.pcapng")})
	c, err := joinCapture(joined.Capture, joined.state)
	check(t, err)
	check(t, c.file.Close())
	c.record([]byte("frame"))
	if err := first.Close(true); err == nil || !strings.Contains(err.Error(), "lacks 1 packets") {
		t.Errorf("got %v", err)
	}
}

func TestEnvironKeepsThePreloadsAndHidesSeparators(t *testing.T) {
	first, _ := begin(t, Settings{})
	environ, err := first.Environ([]string{"LD_PRELOAD=libasan.so", "LD_LIBRARY_PATH=", "VERBENA_RUN_DIR=/outer"}, "/my files/lib")
	check(t, err)
	alias := variable(environ, "LD_LIBRARY_PATH")
	if target, _ := os.Readlink(alias); target != "/my files/lib" || variable(environ, "VERBENA_RUN_DIR") != first.Dir ||
		!strings.HasPrefix(variable(environ, "LD_PRELOAD"), "libasan.so:"+alias+"/libverbena.so:") {
		t.Errorf("got %q", environ)
	}
}
