//go:build interop && full

package interop

import (
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testkit/must"
)

// bareRoot is a directory with what debootstrap's least variant has, and git, make and Go.
type bareRoot string

func newBareRoot(t *testing.T) bareRoot {
	dir, err := installed()
	must.Succeed(t, err)
	installTools(t, "bare")
	root := t.TempDir()
	shell(t, root, `
		debootstrap --variant minbase --include git,make bookworm . >/dev/null
		chmod 755 . && chroot . useradd -m -u 1000 user
		mkdir -p usr/local/go srv/modules srv/own
		cp -r "$1" srv/verbena && chown -R 1000 srv/verbena && cp "$2"/dist/* srv
		for source in examples/c/bug examples/c/fixed test/sweep/testdata/one; do
			gcc -g -pthread -o "srv/own/${source##*/}" "$1/$source.c" -lrdmacm -libverbs
		done
		chmod -R a+rX srv
		go -C "$1" mod download`, scratch+"/origin", dir)
	return bareRoot(root)
}

// asUser runs a script in the user's home. There is no network: Go's modules come from a directory, in place of the proxy.
func (r bareRoot) asUser(t *testing.T, script string) string {
	t.Helper()
	const enter = `
		mount --bind -o ro "$(go env GOROOT)" usr/local/go
		mount --bind -o ro "$(go env GOMODCACHE)/cache/download" srv/modules
		mount -t proc proc proc
		mount --rbind /dev dev
		ip link set lo up
		chroot --userspec 1000:1000 --groups "" . env -i -C /home/user HOME=/home/user PATH=/usr/local/go/bin:/usr/bin \
			GOPROXY=file:///srv/modules bash -ec "$0" >log 2>&1 || { grep -Ev "^(ok|\?) " log; exit 1; }
		cat log`
	cmd := commandWithin(t, time.Hour, "unshare", "--mount", "--net", "--pid", "--kill-child", "bash", "-euc", enter, script)
	cmd.Dir = string(r)
	return run(t, cmd)
}

func (r bareRoot) asRoot(t *testing.T, script string) {
	t.Helper()
	shell(t, string(r), `DEBIAN_FRONTEND=noninteractive chroot . env -u TMPDIR sh -ec "$1"`, script)
}

// checkAndSweep tries the verbena on the PATH on programs that were compiled elsewhere.
const checkAndSweep = `
	finds() { verbena "${@:2}" 2>said && exit 1; test $? = 1 && grep "^error  $1" said; }
	verbena check -- /srv/own/fixed
	finds buffer-modified check -- /srv/own/bug
	verbena sweep --budget 5s -- /srv/own/fixed
	finds crash sweep -- /srv/own/one`

// Each step has only what it and those before it install.
func TestBareDebian(t *testing.T) {
	root := newBareRoot(t)
	readme := blocks(t, "README.md", "sh")
	t.Run("the README's two commands", func(t *testing.T) {
		out := root.asUser(t, "if command -v cc gcc; then exit 1; fi; git clone -q file:///srv/verbena; cd verbena\n"+readme[0])
		says(t, out, "buffer-modified", "ok  \t"+modulePath+"/verbs")
	})
	t.Run("the tarball", func(t *testing.T) {
		root.asUser(t, "tar -xzf /srv/verbena-*.tar.gz; export PATH=$(echo $PWD/verbena-*/bin):$PATH"+checkAndSweep)
	})
	t.Run("the .deb", func(t *testing.T) {
		root.asRoot(t, "apt-get update -qq; apt-get install -qq -y --no-install-recommends /srv/verbena_*.deb ibverbs-utils")
		out := root.asUser(t, "verbena bench --time 20ms; verbena run -- ibv_devinfo; if ibv_devinfo; then exit 1; fi"+checkAndSweep)
		says(t, out, "atomic", "verbena0")
		root.asRoot(t, "dpkg -P verbena; test ! -e /usr/lib/verbena")
	})
	t.Run("make install", func(t *testing.T) {
		root.asRoot(t, "apt-get install -qq -y --no-install-recommends gcc libc6-dev libibverbs-dev librdmacm-dev")
		root.asUser(t, "cd verbena\n"+strings.Join(readme[1:], "")+"cd; rm -rf verbena"+checkAndSweep)
	})
}
