// Package export is a directory as an NFS server sees it: files named by handles, and used on behalf of a client's
// user. It knows no version of the protocol. Its errors are errnos, or the four that export.go declares.
// Start reading there, at Request.
//
// Handles (handle.go, node.go, index.go, search.go). A process without root cannot open a file by its inode. So a
// handle holds the inode's number and generation, and an index remembers under what name each inode was last seen. That
// is only a hint: the path is opened beneath the export, following no link, and what is found there is checked against
// the handle. If the hint is wrong or missing, one shared search of the tree finds the inode again. Nothing is stored,
// so handles survive a restart.
//
// Permissions. A server with root makes each system call with the client's credentials, and the kernel decides
// (credentials.go). One without root makes them with its own, and so must apply the kernel's rules first (access.go,
// acl.go, creator.go). confine.go deals with guessed handles.
//
// Data (files.go, data.go). Files stay open between READs and WRITEs. writeback.go and flush.go keep each file's fsync
// errors until every client that wrote can have heard of them. open.go has the files that clients hold open, locks.go
// their byte-range locks, and sparse.go holes.
//
// Names and attributes are in lookup.go, create.go, names.go, list.go, attr.go and xattr.go. change.go syncs each change,
// changeattr.go counts it, and writers.go tells it from a local program's.
// mountpoint.go shows a file system that is mounted inside the export as an empty directory.
package export
