package rpctcp

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/address"
	"github.com/verbena-rdma/verbena/internal/rpckit"
	"github.com/verbena-rdma/verbena/internal/serving"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// Serve is rpcrdma.Server.Serve for TCP. The config needs a MaxCall and a TryHandle.
func Serve(ctx context.Context, listener net.Listener, handle func(context.Context, *rpcrdma.Exchange), config *rpcrdma.ServerConfig, giveUp time.Duration) error {
	ledger := rpckit.OpenLedger("server", address.Typed("tcp", addrOf(listener.Addr())))
	defer ledger.Close()
	door := rpckit.Door{Ledger: ledger, Logger: serving.Logger(config.Logger), Admit: config.Admit}
	return serving.Loop(ctx, serving.TCP(listener, door.Logger), func(ctx context.Context, conn net.Conn) {
		c := &session{handle: handle, server: config, conn: conn, afterReply: newEager(conn), peer: addrOf(conn.RemoteAddr())}
		door.Enter(c.peer, func(error) { _ = conn.Close() }, func(*slog.Logger) error {
			keepAlive(conn, giveUp)
			return c.run(ctx, ledger)
		})
	})
}

func addrOf(addr net.Addr) netip.AddrPort {
	at, _ := netip.ParseAddrPort(addr.String())
	return netip.AddrPortFrom(at.Addr().Unmap(), at.Port())
}

// session is the server's end of one connection.
type session struct {
	handle         func(context.Context, *rpcrdma.Exchange)
	server         *rpcrdma.ServerConfig
	conn           net.Conn
	afterReply     *eager
	peer           netip.AddrPort
	account        *rpckit.Account
	turns          rpckit.Gate
	calls, replies *rpckit.Pool
	tasks          sync.WaitGroup
	life           context.Context
	fail           context.CancelCauseFunc
	batch          []*job // answered by the reading goroutine, and not yet written
	idle           sync.Pool

	writing sync.Mutex // guards the connection's output, and list
	list    net.Buffers
}

func (c *session) run(ctx context.Context, ledger *rpckit.Ledger) error {
	c.life, c.fail = context.WithCancelCause(context.Background())
	defer context.AfterFunc(ctx, func() { c.fail(serving.ErrStopping) })()
	context.AfterFunc(c.life, func() { _ = c.conn.Close() })
	c.turns.SetLimit(cmp.Or(c.server.Credits, rpckit.DefaultCredits))
	c.calls, c.replies = rpckit.NewPool(nil, 0), rpckit.NewPool(nil, 0)
	c.account = ledger.Open(c.peer.String(), c.turns.Use)
	// The batch is written before each read of the socket, since that may wait.
	r := &records{in: bufio.NewReaderSize(readerFunc(c.flushAndRead), readAhead), limit: c.server.MaxCall}
	err := error(nil)
	for err == nil {
		err = c.receive(r)
	}
	if c.flush(); errors.Is(err, io.EOF) { // the client may have closed only its half
		c.tasks.Wait()
		err = fmt.Errorf("the client closed the connection (%w)", err)
	}
	c.fail(err)
	c.tasks.Wait()
	c.account.Close()
	c.calls.Close()
	c.replies.Close()
	return context.Cause(c.life)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(b []byte) (int, error) { return f(b) }

func (c *session) flushAndRead(b []byte) (int, error) {
	if len(c.batch) == 0 {
		return c.conn.Read(b)
	}
	c.flush()
	return c.afterReply.Read(b)
}

func (c *session) flush() {
	if len(c.batch) > 0 {
		c.write(c.batch...)
		c.batch = c.batch[:0]
	}
}

func (c *session) receive(r *records) (err error) {
	const worthBatching = 16 << 10
	if err := r.next(); err != nil {
		return err
	}
	beforeWaiting := func(string) { c.flush() }
	if err := c.turns.Acquire(c.life, 1, beforeWaiting, ""); err != nil {
		return err
	}
	size := r.left
	if !r.last {
		size = r.limit
	}
	j := c.newJob()
	if j.in, err = c.calls.Get(c.life, size, beforeWaiting); err != nil {
		return err
	}
	if size, err = r.read(j.in.Bytes[:size]); err != nil {
		return err
	}
	j.Call = j.in.Bytes[:size:size]
	c.account.Begin(&j.entry, j.Call, rpckit.ForHandler)
	if j.offer(true); c.server.TryHandle(&j.Exchange) {
		if c.batch = append(c.batch, j); len(j.Result) > worthBatching {
			c.flush()
		}
		return nil
	}
	j.offer(false)
	c.tasks.Go(func() {
		c.handle(c.life, &j.Exchange)
		c.write(j)
	})
	return nil
}

// write sends the replies of some jobs, and ends them.
func (c *session) write(jobs ...*job) {
	for _, j := range jobs {
		j.entry.Waits(rpckit.ForClient)
	}
	c.writing.Lock()
	for _, j := range jobs {
		if size := len(j.Reply) + len(j.Result); len(j.Reply) > 0 {
			c.list = append(c.list, appendMark(j.room[:0], size+xdr.Pad(size)), j.Reply, j.Result, xdr.Padding(size))
		}
	}
	list := c.list
	if _, err := list.WriteTo(c.conn); err != nil {
		c.fail(err)
	}
	clear(c.list)
	c.list = c.list[:0]
	c.writing.Unlock()
	for _, j := range jobs {
		j.entry.End(j.entry.Failure(j.Reply))
		c.calls.Put(j.in)
		c.replies.Put(j.out)
		j.Exchange, j.in, j.out = rpcrdma.Exchange{}, nil, nil
		c.idle.Put(j)
		c.turns.Release(1)
	}
}
