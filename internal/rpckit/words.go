package rpckit

// What a call can wait for, on either transport.
const (
	ForCredit  = "a credit"
	ForReply   = "the reply"
	ForHandler = "its procedure to finish"
	ForClient  = "the client to take the reply"
)
