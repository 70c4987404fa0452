package nic_test

import (
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/verbena-rdma/verbena/device/nic"
	"github.com/verbena-rdma/verbena/device/roce"
	"github.com/verbena-rdma/verbena/verbs"
)

// A program uses a card where there is one, and software where there is none.
func ExampleOpen() {
	addr := netip.MustParseAddr("192.0.2.1")
	device, err := nic.Open(addr, nil)
	if errors.Is(err, verbs.ErrUnsupported) {
		device, err = roce.Open(addr, nil)
	}
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
	fmt.Println(device.Info().Name, "is outside this process:", device.Caps().External)
}
