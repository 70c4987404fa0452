// Package remote is an NFS client at the level of handles, on which package nfs and the commands are built.
//
// A call outlives its connection: it is sent again, under the same XID, until it is answered, its context ends or
// the server has been silent for the timeout.
package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unicode"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/nfs/rpctcp"
	"github.com/verbena-rdma/verbena/internal/rpckit"
	"github.com/verbena-rdma/verbena/internal/timer"
	"github.com/verbena-rdma/verbena/internal/wire/nfs3"
	"github.com/verbena-rdma/verbena/internal/wire/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// The sizes of a READ or a WRITE.
const MinIOSize, DefaultIOSize, MaxIOSize = 4096, 1 << 20, 8 << 20

// CheckSizes checks the sizes that a client or a server is given, where 0 is the default.
func CheckSizes(credits, inline, ioSize int) error {
	if ioSize != 0 && (ioSize < MinIOSize || ioSize > MaxIOSize) {
		return driver.ErrInvalid.Errorf("the I/O size goes from 4 KiB to 8 MiB, not %d bytes", ioSize)
	}
	return rpckit.CheckSizes(credits, inline)
}

// DefaultPort returns the port of NFS for an address's scheme.
func DefaultPort(scheme string) uint16 {
	if scheme == "tcp" {
		return nfs3.TCPPort
	}
	return nfs3.RDMAPort
}

// User is an identity of AUTH_SYS.
type User struct {
	UID, GID uint32
	Groups   []uint32
}

// Config is as nfs.ClientConfig.
type Config struct {
	Host                    *verbena.Host
	MountPort               uint16
	Credits, Inline, IOSize int
	Timeout, ReplyTimeout   time.Duration
	User                    *User
	Logger                  *slog.Logger
}

// Client is a mounted export.
type Client struct {
	Export string // its path on the server
	Root   Object

	link                *link
	credential          []byte
	readSize, writeSize int
	blocks              sync.Pool    // of *[]byte, large enough for either
	uncommitted         atomic.Int64 // the memory of all files' pieces
	changed             atomic.Int64 // when a call that changes names or attributes last ended
}

// Dial mounts the longest export that begins an address's path, and returns the rest of the path.
func Dial(ctx context.Context, addr string, config Config) (c *Client, rest string, err error) {
	at, err := address.Parse(addr)
	if err = cmp.Or(err, CheckSizes(config.Credits, config.Inline, config.IOSize)); err != nil {
		return nil, "", err
	} else if config.Timeout < 0 || config.ReplyTimeout < 0 {
		return nil, "", driver.ErrInvalid.Errorf("a timeout cannot be negative")
	}
	path := at.Path
	if i := strings.LastIndex(addr, path); path != "" { // spaces that end a name are a part of it
		path = addr[i:]
	}
	at.Port, at.Path = cmp.Or(at.Port, DefaultPort(at.Scheme)), ""
	c = &Client{credential: credential(config.User)}
	if c.link, err = connect(ctx, at, &config); err != nil {
		return nil, "", err
	}
	if rest, err = c.mount(ctx, at, path, &config); err == nil {
		err = c.negotiate(ctx, cmp.Or(config.IOSize, DefaultIOSize))
	}
	if err != nil {
		c.Close()
		return nil, "", err
	}
	return c, rest, nil
}

func credential(user *User) []byte {
	if user == nil {
		user = &User{UID: uint32(os.Geteuid()), GID: uint32(os.Getegid())}
		groups, _ := os.Getgroups() // without them, less is allowed
		for _, group := range groups {
			user.Groups = append(user.Groups, uint32(group))
		}
	}
	name, _ := os.Hostname() // servers take no notice of it
	return (&oncrpc.Sys{Machine: []byte(name), UID: user.UID, GID: user.GID, Groups: user.Groups}).Append(nil)
}

func connect(ctx context.Context, at address.Address, config *Config) (*link, error) {
	giveUp := 5 * time.Second
	if config.Host != nil {
		giveUp = cmp.Or(config.Host.GiveUp, giveUp)
	}
	return newLink(ctx, at.String(), config, func(ctx context.Context) (transport, error) {
		if at.Scheme == "tcp" {
			conn, err := dialTCP(ctx, at, giveUp)
			if err != nil {
				return nil, fmt.Errorf("cannot connect to %v: %w; check the address, and that the server listens on TCP", at, err)
			}
			return rpctcp.NewClient(conn, config.Credits, giveUp, locateData), nil
		}
		c, err := rpcrdma.Dial(ctx, at.String(), &rpcrdma.ClientConfig{Host: config.Host, Credits: config.Credits, Inline: config.Inline})
		if err != nil {
			return nil, withReason(err)
		}
		return c, nil
	})
}

// withReason adds the words with which a Verbena server refuses.
func withReason(err error) error {
	if rejected, ok := errors.AsType[*cm.RejectError](err); ok {
		words := strings.TrimRight(string(rejected.PrivateData), "\x00")
		if words != "" && !strings.ContainsFunc(words, func(r rune) bool { return r > unicode.MaxASCII || !unicode.IsPrint(r) }) {
			return fmt.Errorf("%w; it says: %s", err, words)
		}
	}
	return err
}

// dialTCP comes from a reserved port if it can, since Linux's server asks for one by default.
func dialTCP(ctx context.Context, at address.Address, giveUp time.Duration) (net.Conn, error) {
	const lowest, reserved, tries = 665, 1024, 8
	ip, err := at.Resolve(ctx)
	if err != nil {
		return nil, err
	}
	for try := 0; ; try++ {
		dialer := net.Dialer{Timeout: giveUp}
		if try < tries && os.Geteuid() == 0 {
			dialer.LocalAddr = &net.TCPAddr{Port: lowest + rand.N(reserved-lowest)}
		}
		conn, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(ip.String(), strconv.Itoa(int(at.Port))))
		if dialer.LocalAddr == nil || !errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EACCES) {
			if failure, ok := errors.AsType[*net.OpError](err); ok {
				err = failure.Err
			}
			return conn, err
		}
	}
}

func (c *Client) negotiate(ctx context.Context, ioSize int) error {
	r := c.begin(nfs3.FSInfo, c.Root.Handle)
	err := c.link.do(ctx, r)
	if err == nil {
		nfs3.ParsePostOp(&r.results)
		size := func() int {
			most, _, _ := r.results.Uint32(), r.results.Uint32(), r.results.Uint32()
			return int(min(max(most, 512), uint32(ioSize)))
		}
		c.readSize, c.writeSize = size(), size()
	}
	if err = r.end(err); err == nil {
		c.Root.Attr, err = c.GetAttr(ctx, c.Root.Handle)
	}
	if err != nil {
		return fmt.Errorf("cannot use the export %q of %s: %w", c.Export, c.link.address, err)
	}
	return nil
}

// Address returns the server's, with no path.
func (c *Client) Address() string { return c.link.address }

// Reconnect replaces the connection. Calls that are in flight are sent again.
func (c *Client) Reconnect() { signal(c.link.kicked) }

// Quiet returns how long ago the server last answered.
func (c *Client) Quiet() time.Duration { return c.link.quiet() }

// ChangedSince reports whether this client may have changed a name or an attribute since some time.
func (c *Client) ChangedSince(t time.Time) bool {
	return timer.Now()-time.Duration(c.changed.Load()) <= time.Since(t)
}

// Close fails the calls that are in flight.
func (c *Client) Close() {
	c.link.close()
}

// block returns a buffer for the data of one READ or WRITE.
func (c *Client) block() []byte {
	if b, _ := c.blocks.Get().(*[]byte); b != nil {
		return *b
	}
	return make([]byte, max(c.readSize, c.writeSize))
}

func (c *Client) recycle(b []byte) {
	if b = b[:cap(b)]; len(b) == max(c.readSize, c.writeSize) {
		c.blocks.Put(&b)
	}
}
