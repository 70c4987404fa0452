package iser_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/iser"
)

// A file is served as a disk over RoCE, and an initiator writes to it.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	var host verbena.Host
	defer host.Close()

	file, err := iser.OpenFile(filepath.Join(dir, "disk.img"), &iser.FileConfig{Size: 1 << 20})
	check(err)
	defer file.Close()
	server, err := iser.NewServer([]iser.Target{{Name: "iqn.2026-01.com.example:disk", Disks: []iser.Disk{file.Disk()}}}, nil)
	check(err)
	defer server.Close()
	ctx := context.Background()
	listener, err := host.Listen(ctx, "roce://127.0.0.1")
	check(err)
	go func() { _ = server.Serve(ctx, listener) }()

	addr := fmt.Sprintf("roce://%v/iqn.2026-01.com.example:disk/0", listener.Addr())
	lun, err := iser.Open(ctx, addr, &iser.ClientConfig{Host: &host})
	check(err)
	defer lun.Close()
	_, err = lun.WriteAt([]byte("hello, disk"), 1000)
	check(err)
	check(lun.Sync())
	got := make([]byte, 5)
	_, err = lun.ReadAt(got, 1000)
	check(err)
	fmt.Printf("%s from a disk of %d bytes\n", got, lun.Size())
	// Output: hello from a disk of 1048576 bytes
}
