package rpcrdma_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// The server answers each call with 64 KiB, which the device places straight in the caller's buffer.
// A real program's messages would have the headers of ONC RPC after the XID.
func Example() {
	const size = 64 << 10
	ctx := context.Background()
	var host verbena.Host
	defer host.Close()

	listener, err := host.Listen(ctx, "iwarp://127.0.0.1")
	if err != nil {
		log.Fatal(err)
	}
	server, err := rpcrdma.NewServer(func(_ context.Context, x *rpcrdma.Exchange) {
		x.Reply = binary.BigEndian.AppendUint32(append(x.Reply, x.Call[:4]...), size) // the XID, and the result's length
		x.Result = x.Buffer(size)
		copy(x.Result, bytes.Repeat([]byte("rdma"), size/4))
	}, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	go func() { _ = server.Serve(ctx, listener) }()

	client, err := rpcrdma.Dial(ctx, "iwarp://"+listener.Addr().String(), &rpcrdma.ClientConfig{Host: &host})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	buffer := make([]byte, size)
	call := rpcrdma.Call{Message: []byte{0, 0, 0, 1}, Sink: [][]byte{buffer}}
	if err := client.Do(ctx, &call); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d bytes were placed: %s...\n", call.Placed, buffer[:8])
	// Output: 65536 bytes were placed: rdmardma...
}
