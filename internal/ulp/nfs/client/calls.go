package client

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/wire/nfs3"
	"github.com/verbena-rdma/verbena/internal/wire/nfs4"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
)

const maxPath = 4096

// Handle is a file handle.
type Handle string

// Object is a file's handle, with the attributes that the server last gave for it.
type Object struct {
	Handle Handle
	Attr   nfs3.Attr
}

func parseHandle(r *xdr.Reader) Handle { return Handle(r.Opaque(nfs3.MaxHandle)) }

func (c *Client) begin(proc nfs3.Proc, h Handle) *request {
	r := newRequest(nfs3.Program, nfs3.Version, uint32(proc), c.credential)
	r.Message = xdr.Opaque(r.Message, h)
	return r
}

func (c *Client) beginAt(proc nfs3.Proc, dir Handle, name string) *request {
	r := c.begin(proc, dir)
	r.Message = xdr.Opaque(r.Message, name)
	return r
}

// GetAttr returns a file's attributes.
func (c *Client) GetAttr(ctx context.Context, h Handle) (nfs3.Attr, error) {
	if c.v4 != nil {
		return c.getAttr4(ctx, h)
	}
	r := c.begin(nfs3.GetAttr, h)
	err := c.rpc.do(ctx, r)
	return nfs3.ParseAttr(&r.results), r.finish(err)
}

// complete asks for attributes that a reply has left out.
func (c *Client) complete(ctx context.Context, o Object, err error) (Object, error) {
	if err == nil && o.Attr.Type == 0 {
		o.Attr, err = c.GetAttr(ctx, o.Handle)
	}
	return o, err
}

// SetAttr changes a file's attributes, and returns them.
func (c *Client) SetAttr(ctx context.Context, h Handle, to nfs3.NewAttr) (nfs3.Attr, error) {
	if c.v4 != nil && to.SetSize {
		return c.resize4(ctx, h, &to)
	} else if c.v4 != nil {
		return c.setAttr4(ctx, c.on(h), h, nfs4.Anonymous, &to)
	}
	r := c.begin(nfs3.SetAttr, h)
	r.Message = xdr.Bool(to.Append(r.Message), false)
	err := c.rpc.do(ctx, r)
	o, err := c.complete(ctx, Object{h, nfs3.ParseChange(&r.results)}, r.finish(err))
	return o.Attr, err
}

// Lookup returns the file that has a name in a directory.
func (c *Client) Lookup(ctx context.Context, dir Handle, name string) (Object, error) {
	if c.v4 != nil {
		return c.lookup4(ctx, dir, name)
	}
	r := c.beginAt(nfs3.Lookup, dir, name)
	err := c.rpc.do(ctx, r)
	return c.complete(ctx, Object{parseHandle(&r.results), nfs3.ParsePostOp(&r.results)}, r.finish(err))
}

func (c *Client) access(ctx context.Context, h Handle, rights uint32) (attr nfs3.Attr, granted uint32, err error) {
	if c.v4 != nil {
		return c.access4(ctx, h, rights)
	}
	r := c.begin(nfs3.Access, h)
	r.Message = xdr.Uint32(r.Message, rights)
	err = c.rpc.do(ctx, r)
	return nfs3.ParsePostOp(&r.results), r.results.Uint32(), r.finish(err)
}

// Access fails with ErrAccess unless the user has some rights. It returns the file's attributes.
func (c *Client) Access(ctx context.Context, h Handle, rights uint32) (nfs3.Attr, error) {
	attr, granted, err := c.access(ctx, h, rights)
	if err == nil && granted&rights != rights {
		err = nfs3.ErrAccess
	}
	o, err := c.complete(ctx, Object{h, attr}, err)
	return o.Attr, err
}

// readDDPItem returns the length of the DDP-eligible item that ends a reply (RFC 8267 §4). If the item came inline, and
// not in the Write chunk, it is copied to the request's Sink.
func (r *request) readDDPItem() int {
	sink := r.Sink[0]
	if r.Placed == 0 {
		return copy(sink, r.results.Opaque(len(sink)))
	}
	n := int64(r.results.Uint32())
	if n > int64(r.Placed) || n+int64(xdr.Pad(int(n))) < int64(r.Placed) { // an old server counts the padding
		r.results.Fail(xdr.ErrLong)
		return 0
	}
	return int(n)
}

func (r *request) oneSegment(b []byte) [][]byte {
	r.buffer[0] = b
	return r.buffer[:]
}

// ReadLink returns the target of a symbolic link.
func (c *Client) ReadLink(ctx context.Context, h Handle) (string, error) {
	if c.v4 != nil {
		return c.readLink4(ctx, h)
	}
	r := c.begin(nfs3.ReadLink, h)
	target := make([]byte, maxPath)
	r.Sink = r.oneSegment(target)
	err := c.rpc.do(ctx, r)
	nfs3.ParsePostOp(&r.results)
	return string(target[:r.readDDPItem()]), r.finish(err)
}

func (f *File) readOnce(ctx context.Context, offset int64, into []byte) (n int, end bool, err error) {
	if f.c.v4 != nil {
		return f.readOnce4(ctx, offset, into)
	}
	r := f.c.begin(nfs3.Read, f.handle)
	r.Message, r.Sink = xdr.Uint32(xdr.Uint64(r.Message, uint64(offset)), uint32(len(into))), r.oneSegment(into)
	err = f.c.rpc.do(ctx, r)
	nfs3.ParsePostOp(&r.results)
	r.results.Uint32()
	end = r.results.Bool()
	return r.readDDPItem(), end, r.finish(err)
}

// read fills a buffer of up to one READ's size, unless the file ends first.
func (f *File) read(ctx context.Context, offset int64, into []byte) (n int, end bool, err error) {
	for n < len(into) && !end && err == nil {
		var got int
		got, end, err = f.readOnce(ctx, offset+int64(n), into[n:])
		if err == nil && got == 0 && !end {
			err = errors.New("the server's READ gives no data, and no end of the file")
		}
		n += got
	}
	return n, end, err
}

// writeResult is what the replies to the WRITEs of some data said of its stability (RFC 1813 §3.3.7).
type writeResult struct {
	unstable   bool // the data is safe only once a COMMIT returns the same verifier
	verifier   uint64
	mustResend bool // its parts were written under different verifiers, so some may be lost
}

// writeOnce makes one WRITE. Both versions have the same results, with the same values.
func (f *File) writeOnce(ctx context.Context, offset int64, data []byte, stable uint32) (result nfs4.WriteResult, err error) {
	if f.c.v4 != nil {
		return f.writeOnce4(ctx, offset, data, stable)
	}
	r := f.c.begin(nfs3.Write, f.handle)
	r.Message, r.Data = xdr.Uint32(xdr.Uint64(r.Message, uint64(offset)), uint32(len(data)), stable, uint32(len(data))), r.oneSegment(data)
	err = f.c.rpc.do(ctx, r)
	nfs3.ParseChange(&r.results)
	result.Parse(&r.results)
	return result, r.finish(err)
}

// writeAll writes up to one WRITE's size.
func (f *File) writeAll(ctx context.Context, offset int64, data []byte, stable uint32) (got writeResult, err error) {
	for len(data) > 0 {
		result, err := f.writeOnce(ctx, offset, data, stable)
		if err != nil {
			return got, err
		}
		n := result.Count
		verifier := uint64(result.Verifier)
		if n == 0 || int64(n) > int64(len(data)) {
			return got, fmt.Errorf("the server says that it wrote %d bytes of %d", n, len(data))
		}
		if result.Committed != nfs3.FileSync {
			got = writeResult{true, verifier, got.mustResend || got.unstable && got.verifier != verifier}
		}
		offset = offset + int64(n)
		data = data[n:]
	}
	return got, nil
}

// commit has the server put the whole file on stable storage, and returns the write verifier (RFC 1813 §3.3.21).
func (c *Client) commit(ctx context.Context, h Handle) (verifier uint64, err error) {
	if c.v4 != nil {
		return c.commit4(ctx, h)
	}
	r := c.begin(nfs3.Commit, h)
	r.Message = xdr.Uint32(xdr.Uint64(r.Message, 0), 0)
	err = c.rpc.do(ctx, r)
	nfs3.ParseChange(&r.results)
	return r.results.Uint64(), r.finish(err)
}

// Space returns the free and total space of a file's file system.
func (c *Client) Space(ctx context.Context, h Handle) (nfs3.Space, error) {
	if c.v4 != nil {
		return c.space4(ctx, h)
	}
	r := c.begin(nfs3.FSStat, h)
	err := c.rpc.do(ctx, r)
	nfs3.ParsePostOp(&r.results)
	next := r.results.Uint64
	return nfs3.Space{Bytes: next(), FreeBytes: next(), AvailableBytes: next(), Files: next(), FreeFiles: next(), AvailableFiles: next()}, r.finish(err)
}
