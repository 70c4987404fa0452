package client

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/wire/nfs3"
	"github.com/verbena-rdma/verbena/internal/wire/nfs4"
	"github.com/verbena-rdma/verbena/internal/wire/xdr"
)

// These are version 4's forms of the calls in calls.go, list.go and acl.go.

func (c *Client) getAttr4(ctx context.Context, h Handle) (nfs3.Attr, error) {
	r := c.on(h)
	r.askAttr()
	err := c.v4.do(ctx, r)
	attr := r.takeAttr()
	if attr.Type == 0 {
		r.results.Fail(xdr.ErrValue)
	}
	return attr, r.finish(err)
}

// getAttrs passes some attributes to a function, which must not keep them.
func (c *Client) getAttrs(ctx context.Context, h Handle, wanted nfs4.Bitmap, maxReply int, use func(*nfs4.Attrs)) error {
	r := c.on(h)
	r.Message = wanted.Append(r.op(nfs4.OpGetAttr))
	r.MaxReply = maxReply
	err := c.v4.do(ctx, r)
	var a nfs4.Attrs
	parseAttrs(r.next(nfs4.OpGetAttr), &a)
	use(&a)
	return r.finish(err)
}

// setAttr4 finishes a request that has the current file.
func (c *Client) setAttr4(ctx context.Context, r *request, h Handle, id nfs4.StateID, to *nfs3.NewAttr) (nfs3.Attr, error) {
	r.Message = (&nfs4.SetAttrArgs{State: id, Attrs: attrsOf(to)}).Append(r.change(nfs4.OpSetAttr))
	r.askAttr()
	err := c.v4.do(ctx, r)
	new(nfs4.Bitmap).Parse(r.next(nfs4.OpSetAttr))
	o, err := c.complete(ctx, Object{h, r.takeAttr()}, r.finish(err))
	return o.Attr, err
}

// resize4 is SETATTR of a size, for a user who has given no descriptor. It goes under the user's locks, as a WRITE does.
func (c *Client) resize4(ctx context.Context, h Handle, to *nfs3.NewAttr) (attr nfs3.Attr, err error) {
	o := c.share(h)
	defer func() { go o.release(nil) }()
	err = o.withStateID(c, nfs4.ShareWrite, true, func(r *request, id nfs4.StateID) error {
		attr, err = c.setAttr4(ctx, r, h, id, to)
		return err
	})
	return attr, err
}

func (c *Client) lookup4(ctx context.Context, dir Handle, name string) (Object, error) {
	r := c.on(dir)
	r.Message = xdr.Opaque(r.op(nfs4.OpLookup), name)
	r.askObject()
	err := c.v4.do(ctx, r)
	if errors.Is(err, nfs4.ErrSymlink) {
		err = nfs4.ErrNotDir
	}
	r.next(nfs4.OpLookup)
	return c.complete(ctx, r.takeObject(), r.finish(err))
}

func (c *Client) access4(ctx context.Context, h Handle, rights uint32) (attr nfs3.Attr, granted uint32, err error) {
	r := c.on(h)
	r.Message = xdr.Uint32(r.op(nfs4.OpAccess), rights)
	r.askAttr()
	err = c.v4.do(ctx, r)
	var result nfs4.AccessResult
	result.Parse(r.next(nfs4.OpAccess))
	return r.takeAttr(), result.Granted, r.finish(err)
}

// readLink4 offers no Write chunk. With one, Linux 6.12 gives a length that does not match what it has placed there.
func (c *Client) readLink4(ctx context.Context, h Handle) (string, error) {
	r := c.on(h)
	r.Message = r.op(nfs4.OpReadLink)
	r.MaxReply = maxPath + compoundRoom
	err := c.v4.do(ctx, r)
	target := string(r.next(nfs4.OpReadLink).Opaque(maxPath))
	return target, r.finish(err)
}

func (f *File) readOnce4(ctx context.Context, offset int64, into []byte) (n int, end bool, err error) {
	err = f.withStateID(nfs4.ShareRead, func(r *request, id nfs4.StateID) error {
		r.Message = (&nfs4.ReadArgs{State: id, Offset: uint64(offset), Count: uint32(len(into))}).Append(r.op(nfs4.OpRead))
		r.Sink = r.oneSegment(into)
		err := f.c.v4.do(ctx, r)
		end = r.next(nfs4.OpRead).Bool()
		n = r.readDDPItem()
		return r.finish(err)
	})
	return n, end, err
}

func (f *File) writeOnce4(ctx context.Context, offset int64, data []byte, stable uint32) (result nfs4.WriteResult, err error) {
	err = f.withStateID(nfs4.ShareWrite, func(r *request, id nfs4.StateID) error {
		r.Message = (&nfs4.WriteArgs{State: id, Offset: uint64(offset), Stable: stable}).AppendHead(r.change(nfs4.OpWrite), len(data))
		r.Data = r.oneSegment(data)
		err := f.c.v4.do(ctx, r)
		result.Parse(r.next(nfs4.OpWrite))
		return r.finish(err)
	})
	return result, err
}

// commit4 has its reply kept. A second COMMIT would not repeat the error of a flush that the first has met.
func (c *Client) commit4(ctx context.Context, h Handle) (verifier uint64, err error) {
	r := c.on(h)
	r.Message = new(nfs4.CommitArgs).Append(r.change(nfs4.OpCommit))
	err = c.v4.do(ctx, r)
	return r.next(nfs4.OpCommit).Uint64(), r.finish(err)
}

func (c *Client) space4(ctx context.Context, h Handle) (space nfs3.Space, err error) {
	wanted := nfs4.BitmapOf(nfs4.AttrSpaceTotal, nfs4.AttrSpaceFree, nfs4.AttrSpaceAvail, nfs4.AttrFilesTotal, nfs4.AttrFilesFree, nfs4.AttrFilesAvail)
	err = c.getAttrs(ctx, h, wanted, 0, func(a *nfs4.Attrs) {
		space = nfs3.Space{
			Bytes: a.SpaceTotal, FreeBytes: a.SpaceFree, AvailableBytes: a.SpaceAvail,
			Files: a.FilesTotal, FreeFiles: a.FilesFree, AvailableFiles: a.FilesAvail,
		}
	})
	return space, err
}

// maxReply returns the most that some results can be asked to have, and be within the session's limit.
func (c *Client) maxReply(wanted int) int {
	return min(wanted, int(min(c.v4.session.Load().channel.MaxResponse, MaxIOSize))-compoundRoom)
}

func (c *Client) readDir4(ctx context.Context, at *Listing) (page listPage, err error) {
	size := c.maxReply(listSize)
	args := nfs4.ReadDirArgs{
		Cookie: at.cookie, Verifier: nfs4.Verifier(at.verifier), DirCount: uint32(size), MaxCount: uint32(size),
		Attrs: nfs4.BitmapOf(nfs4.AttrReadDirError, nfs4.AttrType, nfs4.AttrFileID),
	}
	if !at.NamesOnly {
		args.Attrs = args.Attrs.Or(statAttrs).Or(nfs4.BitmapOf(nfs4.AttrHandle))
	}
	r := c.on(at.Dir)
	r.Message = args.Append(r.op(nfs4.OpReadDir))
	r.MaxReply = size + compoundRoom
	err = c.v4.do(ctx, r)
	if errors.Is(err, nfs4.ErrNotSame) { // of the verifier
		err = nfs4.ErrBadCookie
	}
	in := r.next(nfs4.OpReadDir)
	page = listPage{cookie: at.cookie, verifier: in.Uint64()}
	var e nfs4.Entry
	for e.Next(in) {
		page.cookie = e.Cookie
		page.entries = append(page.entries, Entry{Object{Handle(e.Attrs.Handle), attrOf(&e.Attrs)}, string(e.Name), e.Attrs.FileID})
	}
	page.end = in.Bool()
	return page, r.finish(err)
}

// acl4 passes the attribute acl to a function, unless the file has none.
func (c *Client) acl4(ctx context.Context, h Handle, use func(*nfs4.Attrs)) error {
	err := c.getAttrs(ctx, h, nfs4.BitmapOf(nfs4.AttrACL), c.maxReply(listSize), use)
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	} else if err != nil {
		return fmt.Errorf("cannot read an ACL: %w", err)
	}
	return nil
}
