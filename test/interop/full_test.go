//go:build interop && full

package interop

import "testing"

// The commands are longer, and the parts of `make interop-full` share the machine.
func init() { lifetime = 5 * patience }

func TestHeavyLoss(t *testing.T) {
	for _, family := range families {
		bothRoles(t, family, losing(10), mixedTraffic(4))
	}
}

func TestManyRounds(t *testing.T) {
	const many = 1000
	pingLinux(t, ipv4.guest, 65000, many)
	port := newPort()
	pingServer(t, hostPort(ipv4.host, port))
	rpingClient(t, ipv4.host, port, 65000, many)
}
