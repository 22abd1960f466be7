package main

import (
	"context"
	"slices"
	"sync"

	"github.com/quic-go/quic-go"
)

const fanOutProtocol = "quicpath-fanout"

var fanOut struct {
	sync.RWMutex
	members []*quic.Conn
}

// serveDatagrams echoes a connection's datagrams or fans them out, as its protocol says.
func serveDatagrams(connection *quic.Conn) {
	fansOut := connection.ConnectionState().TLS.NegotiatedProtocol == fanOutProtocol
	if fansOut {
		join(connection)
		defer leave(connection)
	}
	for {
		datagram, err := connection.ReceiveDatagram(context.Background())
		if err != nil {
			return
		}
		// A datagram that cannot be sent is the client's to count as lost.
		if fansOut {
			sendToOthers(connection, datagram)
		} else {
			_ = connection.SendDatagram(datagram)
		}
	}
}

func join(connection *quic.Conn) {
	fanOut.Lock()
	defer fanOut.Unlock()
	fanOut.members = append(fanOut.members, connection)
}

func leave(connection *quic.Conn) {
	fanOut.Lock()
	defer fanOut.Unlock()
	at := slices.Index(fanOut.members, connection)
	fanOut.members = slices.Delete(fanOut.members, at, at+1)
}

func sendToOthers(sender *quic.Conn, datagram []byte) {
	fanOut.RLock()
	defer fanOut.RUnlock()
	for _, member := range fanOut.members {
		if member != sender {
			_ = member.SendDatagram(datagram)
		}
	}
}
