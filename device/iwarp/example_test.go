package iwarp_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/device/iwarp"
)

// A connection is one of TCP, so the listener's port is a TCP port.
func ExampleOpen() {
	device, err := iwarp.Open(netip.MustParseAddr("127.0.0.1"), &iwarp.Options{GiveUp: time.Minute})
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
	listener, err := cm.Listen(device, 0)
	if err != nil {
		log.Fatal(err)
	}
	go listener.Accept(context.Background(), nil) //nolint:errcheck // Dial reports a failure
	conn, err := cm.Dial(context.Background(), device, listener.Addr(), nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(conn.QP().Status().State, "without datagrams:", !device.Caps().UD)
	// Output: RTS without datagrams: true
}
