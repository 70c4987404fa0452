package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench/scale"
)

const (
	large = 1 << 20
	small = 64
)

func sections(far setting) []section {
	loopback := setting{addr: "127.0.0.1"}
	return []section{
		{"RoCE on loopback", append(against(loopback, true), costs(loopback)...)},
		{"RoCE between two namespaces, 1500-byte MTU", against(far, false)},
		{"RoCE on loopback, 208 KiB socket buffer", against(loopback.with("--socket-buffer=208KiB"), false)},
		{"RoCE on loopback, without the offloads", against(loopback.with("--no-offload"), false)},
		{"RoCE with 1% of packets dropped each way", loss(loopback)},
		{"Many connections", crowd()},
		{"Many senders into one receiver", incast(loopback)},
		{"iWARP on loopback, CRC on", iwarp(setting{addr: "127.0.0.1", device: "iwarp"})},
		{"Shared memory", shm(setting{addr: "127.0.0.1", device: "shm"})},
		{"C programs under verbena run", dropIn(loopback)},
		{"Streams", streams()},
		{"NFS from the page cache, with our client", nfsOwnClient()},
		{"NFS over TCP, with libnfs as the client", nfsWithLibnfs()},
		{"Explaining a capture", explaining()},
		{"iSER and iSCSI", iserRows()},
		{"QEMU live migration of 1 GiB, on RoCE", liveMigration()},
	}
}

// against compares with plain TCP and with UCX over TCP.
func against(s setting, targets bool) []row {
	write, read, send, tcp := s.bandwidth("write"), s.bandwidth("read"), s.bandwidth("send"), s.bandwidth("--device=tcp")
	latency, rate := s.latency("send"), s.rate("send")
	rows := []row{
		{what: "1 MiB WRITE", ours: write, peerName: "TCP", peer: tcp, least: 0.9},
		{what: "1 MiB READ", ours: read, peerName: "TCP", peer: tcp, least: 0.9},
		{what: "1 MiB SEND", ours: send, peerName: "TCP", peer: tcp, least: 0.9},
		{what: "1 MiB WRITE", ours: write, peerName: "UCX ucp_put_bw", peer: s.ucx("ucp_put_bw", large, 4000, gigabytes)},
		{what: "1 MiB READ", ours: read, peerName: "UCX ucp_get", peer: s.ucx("ucp_get", large, 2000, gigabytes), least: 1.5},
		{what: "1 MiB SEND", ours: send, peerName: "UCX tag_bw", peer: s.ucx("tag_bw", large, 2000, gigabytes), least: 1.5},
		{what: "64 B SEND latency", ours: latency, peerName: "UCX tag_lat", peer: s.ucx("tag_lat", small, 200_000, microseconds), most: 1},
		{what: "64 B SEND latency", ours: latency, peerName: "TCP", peer: s.latency("--device=tcp"), most: 1.2},
		{what: "64 B SEND rate", ours: rate, peerName: "UCX tag_bw", peer: s.ucx("tag_bw", small, 400_000, millions), least: 5},
	}
	for i := range rows {
		if !targets {
			rows[i].least, rows[i].most = 0, 0
		}
	}
	return rows
}

func costs(s setting) []row {
	return []row{
		{what: "allocations per 64 B SEND", ours: s.allocations("send", small), most: 0.01},
		{what: "allocations per 1 MiB WRITE", ours: s.allocations("write", large), most: 0.01},
		{what: "CPU with an idle connection", ours: idleLoad(1), most: 0.5},
	}
}

func iwarp(s setting) []row {
	tcp := s.bandwidth("--device=tcp")
	return []row{
		{what: "1 MiB WRITE", ours: s.bandwidth("write"), peerName: "TCP", peer: tcp, least: 0.85},
		{what: "1 MiB READ", ours: s.bandwidth("read"), peerName: "TCP", peer: tcp},
		{what: "1 MiB SEND", ours: s.bandwidth("send"), peerName: "TCP", peer: tcp},
		{what: "64 B SEND latency", ours: s.latency("send"), peerName: "UCX tag_lat", peer: s.ucx("tag_lat", small, 200_000, microseconds), most: 1},
		{what: "64 B SEND rate", ours: s.rate("send"), peerName: "UCX tag_bw", peer: s.ucx("tag_bw", small, 400_000, millions)},
		{what: "allocations per 64 B SEND", ours: s.allocations("send", small), most: 0.01},
	}
}

func shm(s setting) []row {
	return []row{
		{what: "1 MiB SEND", ours: s.bandwidth("send"), peerName: "UCX tag_bw", peer: s.ucx("tag_bw", large, 20_000, gigabytes), least: 1},
		{what: "64 B SEND latency", ours: s.latency("send"), peerName: "UCX tag_lat", peer: s.ucx("tag_lat", small, 5_000_000, microseconds), most: 1},
		{what: "64 B SEND rate", ours: s.rate("send"), peerName: "UCX tag_bw", peer: s.ucx("tag_bw", small, 10_000_000, millions)},
		{what: "allocations per 64 B SEND", ours: s.allocations("send", small), most: 0.01},
	}
}

func loss(clean setting) (rows []row) {
	lossy := clean.with("--fault=drop:rate=1%")
	for _, op := range []string{"write", "read", "send"} {
		rows = append(rows, row{
			what: "1 MiB " + strings.ToUpper(op), ours: lossy.bandwidth(op), peerName: "no loss", peer: clean.bandwidth(op), least: 0.8,
		})
	}
	return rows
}

func crowd() []row {
	const many, few = 10_000, 1000
	elapsed := func(r *scale.Report) float64 { return r.Elapsed.Seconds() }
	return []row{
		{
			what: "set up, use and close 10,000", ours: connections(many, 0, seconds, elapsed),
			peerName: "1,000", peer: connections(few, 0, seconds, elapsed), most: 12,
		},
		{
			what: "resident memory of each", most: 32,
			ours: connections(many, 0, kibibytes, func(r *scale.Report) float64 { return r.BytesEach(many) }),
		},
		{what: "CPU with 1,000 idle", ours: idleLoad(few)},
	}
}

func incast(s setting) (rows []row) {
	const senders = 64
	one, _ := s.incast(1, false)
	for _, shared := range []bool{false, true} {
		total, slowest := s.incast(senders, shared)
		from := map[bool]string{false: "devices", true: "QPs of one device"}[shared]
		rows = append(rows,
			row{what: fmt.Sprintf("1 MiB WRITE from %d %s", senders, from), ours: total, peerName: "from one", peer: one, least: 0.7},
			row{what: "  the slowest, of an equal share", ours: slowest})
	}
	return rows
}

// idleLoad waits long enough for two keep-alives.
func idleLoad(n int) *figure {
	return connections(n, 11*time.Second, percent, func(r *scale.Report) float64 { return r.IdleLoad })
}
