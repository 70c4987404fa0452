package roce_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/device/roce"
)

// A device on a loopback address of its own needs no network and no privilege.
func ExampleOpen() {
	device, err := roce.Open(netip.MustParseAddr("127.82.79.67"), &roce.Options{GiveUp: time.Minute})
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
	fmt.Println(conn.QP().Status().State, "with an MTU of", conn.QP().Attr().MTU)
	// Output: RTS with an MTU of 4096
}
