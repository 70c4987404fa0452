//go:build interop

package interop

import (
	"debug/elf"
	"io"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

// buildCases builds the program in testdata/dropin, against the system's own libraries.
var buildCases = sync.OnceValue(func() error {
	_, err := setUp("sh", "-c", `gcc -O1 -g -Wall -Wextra -Werror -o "$0" testdata/dropin/*.c -libverbs -lrdmacm && chmod 755 "$0"`,
		filepath.Join(scratch, "bin/cases"))
	return err
})

// passes runs one of that program's cases, and returns what was said on standard error.
func passes(t *testing.T, flags, name string) string {
	t.Helper()
	s := newSite(t)
	check(t, buildCases())
	p := s.run(flags, "cases %s", name).prints("passed")
	p.exits(0)
	return p.stdout.String() + p.stderr.String()
}

func says(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q is not in:\n%s", word, text)
		}
	}
}

func TestRunLibraries(t *testing.T) {
	for _, name := range []string{
		"no_runtime", "daemonises_first", "child_keeps_no_port", "process_is_left_as_it_was", "handlers_interrupt_the_engine",
		"faults_go_to_their_owner", "null_pointers", "wrong_states", "unmapped_registration", "full_queue", "descriptors",
		"disconnect", "unread_request_is_refused", "listens_again", "listens_in_both_families", "handlers_call_the_library", "handlers_jump_out_of_a_poll",
		"withdrawn_request_is_silent", "disconnects_after_a_refusal", "failed_connect_ends_once", "vfork_leaves_the_handlers",
	} {
		t.Run(name, func(t *testing.T) { passes(t, "", name) })
	}
	t.Run("no_time_wait", func(t *testing.T) { passes(t, "--device shm", "no_time_wait") })
	t.Run("sets_its_title", func(t *testing.T) { passes(t, "--addr 127.0.0.2", "sets_its_title") })
	t.Run("srq_and_port_events", func(t *testing.T) { passes(t, "--fault port-down:after=1s,for=10ms", "srq_and_port_events") })
}

func TestRunSurvivesUnmappedMemory(t *testing.T) {
	for _, device := range []string{"roce", "iwarp", "shm"} {
		t.Run(device, func(t *testing.T) {
			says(t, passes(t, "--device "+device, "unmapped_afterwards"), "unmapped or protected")
		})
	}
}

func TestRunTellsThePeerOfAnEnd(t *testing.T) {
	says(t, passes(t, "", "peer_exits"), "the last send: success")
	says(t, passes(t, "", "peer_is_killed"), "QP failed", "did not answer")
}

func TestRunSaysWhyAQPFailed(t *testing.T) {
	says(t, passes(t, "", "wrong_key"), "status 10", "verbena: cases[", "remote access error", "WRITE of 100 bytes", "failed the key check")
	if out := passes(t, "--log-level error", "wrong_key"); strings.Contains(out, "verbena:") {
		t.Errorf("it is not quiet:\n%s", out)
	}
}

func TestRunNamesWhatIsUnsupported(t *testing.T) {
	out := passes(t, "", "unsupported")
	for _, call := range []string{"ibv_attach_mcast", "ibv_open_xrcd", "rdma_join_multicast"} {
		if strings.Count(out, call+" is not supported") != 1 {
			t.Errorf("%s is not named once:\n%s", call, out)
		}
	}
}

func TestRunRefusesADestroyedChannel(t *testing.T) { passes(t, "", "read_destroyed_channel") }

func TestRunLetsAProgramCrash(t *testing.T) {
	s := newSite(t)
	check(t, buildCases())
	p := s.run("", "cases crashes")
	<-p.exited
	if p.cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGSEGV || p.stderr.String() != "" {
		t.Errorf("want a plain SIGSEGV, got %v: %v", p.cmd.ProcessState, p)
	}
}

func TestR6_DestroyWaitsForAcknowledgementsAndSaysSo(t *testing.T) {
	s := newSite(t)
	check(t, buildCases())
	cmd := s.command("verbena", "run", "sh", "-c", "cases R6 2>&1")
	input, err := cmd.StdinPipe()
	check(t, err)
	p := start(t, cmd).prints("ibv_destroy_cq is waiting for the acknowledgement of 2 of its 3 events")
	_, err = io.WriteString(input, "\n")
	check(t, err)
	p.prints("passed").exits(0)
}

func TestR7_ForkWithConnections(t *testing.T) {
	for _, device := range []string{"roce", "iwarp", "shm"} {
		t.Run(device, func(t *testing.T) { says(t, passes(t, "--device "+device, "R7"), "made before a fork") })
	}
}

func TestR8_RegistrationIgnoresTheLockedMemoryLimit(t *testing.T) { passes(t, "", "R8") }

func versionedSymbols(t *testing.T, library string) map[string]bool {
	file, err := elf.Open(library)
	check(t, err)
	defer file.Close()
	symbols, err := file.DynamicSymbols()
	check(t, err)
	defined := map[string]bool{}
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF && s.Section != elf.SHN_ABS {
			defined[s.Name+map[bool]string{true: "@", false: "@@"}[s.VersionIndex.IsHidden()]+s.Version] = true
		}
	}
	return defined
}

func TestRunHasEverySymbol(t *testing.T) {
	check(t, buildDropIn())
	for _, name := range []string{"libibverbs.so.1", "librdmacm.so.1"} {
		ours, theirs := versionedSymbols(t, filepath.Join(scratch, "lib/verbena", name)), versionedSymbols(t, "/usr/lib/x86_64-linux-gnu/"+name)
		for symbol := range theirs {
			if !ours[symbol] {
				t.Errorf("%s lacks %s", name, symbol)
			}
		}
		if len(theirs) < 50 {
			t.Errorf("only %d symbols were read from the system's %s", len(theirs), name)
		}
	}
}
