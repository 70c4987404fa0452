package rsocket_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"

	"github.com/verbena-rdma/verbena/rsocket"
)

// This is net/http over RoCE. Only the listener and the dialer differ from a program for TCP.
func Example() {
	listener, err := rsocket.Listen(context.Background(), "roce://127.0.0.1", nil)
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "hello over", listener.Addr().Network())
	})}
	go func() { _ = server.Serve(listener) }()

	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
			return rsocket.Dial(ctx, "roce://"+addr, nil)
		},
	}}
	response, err := client.Get("http://" + listener.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	_, _ = io.Copy(os.Stdout, response.Body)
	_, _ = response.Body.Close(), server.Close()
	// Output: hello over roce
}
