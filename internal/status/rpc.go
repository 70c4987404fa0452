package status

// RPC is an NFS client, or one listener of a server.
type RPC struct {
	Role         string          `json:"role"` // "client" or "server"
	Address      string          `json:"addr"` // the server's
	Connections  []RPCConnection `json:"connections"`
	Procedures   []Procedure     `json:"procedures"`
	Disconnects  uint64          `json:"disconnects"`
	LastError    string          `json:"last_error,omitempty"`
	LastErrorAgo int64           `json:"last_error_ago_us,omitempty"`
}

// RPCConnection is a client's calls, or those that a server has from one connection.
type RPCConnection struct {
	Peer         string        `json:"peer"`
	Credits      int           `json:"credits"` // 0 while a client has no connection
	CreditsInUse int           `json:"credits_in_use"`
	PendingCount int           `json:"pending_count"`
	Pending      []PendingCall `json:"pending"` // the oldest first
}

// PendingCall is a call that has not ended.
type PendingCall struct {
	XID       uint32 `json:"xid"`
	Procedure string `json:"procedure"`
	WaitsFor  string `json:"waits_for"`
	Age       int64  `json:"age_us"`
}

// Procedure counts the calls of one procedure that have ended.
type Procedure struct {
	Name   string `json:"name"`
	Calls  uint64 `json:"calls"`
	Errors uint64 `json:"errors"`
	Total  int64  `json:"total_us"`
	Max    int64  `json:"max_us"`
}
