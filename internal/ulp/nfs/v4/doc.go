// Package v4 answers the calls of NFS version 4.1 (RFC 8881) from an export, on any transport. Of version 4.2 it has
// SEEK, ALLOCATE and DEALLOCATE (RFC 7862), the umask (RFC 8275) and extended attributes (RFC 8276). It never calls a
// client back, so it has no delegations and no pNFS. Sections are cited from RFC 5661, of which RFC 8881 is the revision.
//
// A call enters at service.go, which parses the RPC header. compound.go runs its operations, which operations.go lists.
// As in package v3, a call is first tried on the goroutine that reads its connection, where it must not block. If it
// would, it gives its slot back, having done nothing, and runs again on a goroutine of its own.
//
// The state is a tree, all guarded by Service.mu:
//
//	client      clients.go     its lease ends in lease.go
//	  session   sessions.go
//	    slot    sequence.go    runs each call once, and keeps its reply
//	  open      opens.go       one owner's descriptors and share reservation on a file; open.go has OPEN
//	    lock    locks.go       one owner's byte-range locks on that file, which the kernel holds
//
// stateid.go finds an open or a lock by its stateid, and limits.go bounds them all. After a restart, grace.go lets the
// clients that records.go has on the disk take their state back, unless lastalive.go shows that it is too late.
//
// The other operations need little state: handles.go, attrs.go, names.go, readdir.go, data.go and xattr.go.
package v4
