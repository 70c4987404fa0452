package shm_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/device/shm"
)

// The address is only a name, which another process of this user can dial as shm://demo:PORT.
func ExampleOpen() {
	device, err := shm.Open(shm.Addr("demo"), &shm.Options{GiveUp: time.Minute})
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
	fmt.Println(conn.QP().Status().State, "to", conn.RemoteAddr().Addr())
	// Output: RTS to ::1%demo
}
