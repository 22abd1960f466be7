package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

type client struct {
	server  *net.UDPAddr
	tls     *tls.Config
	quic    *quic.Config
	tickets *ticketCache
}

// ticketCache tells when the first ticket has come.
type ticketCache struct {
	tls.ClientSessionCache
	once   sync.Once
	filled chan struct{}
}

func (cache *ticketCache) Put(key string, session *tls.ClientSessionState) {
	cache.ClientSessionCache.Put(key, session)
	cache.once.Do(func() { close(cache.filled) })
}

func newClient(address, name, authorityFile string) (*client, error) {
	server, err := net.ResolveUDPAddr("udp", address)
	if err != nil {
		return nil, err
	}
	authority, err := os.ReadFile(authorityFile)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	tickets := &ticketCache{
		ClientSessionCache: tls.NewLRUClientSessionCache(1),
		filled:             make(chan struct{}),
	}
	return &client{
		server: server,
		tls: &tls.Config{
			ServerName:         name,
			RootCAs:            roots,
			NextProtos:         []string{http3.NextProtoH3},
			ClientSessionCache: tickets,
		},
		quic:    &quic.Config{HandshakeIdleTimeout: 30 * time.Second},
		tickets: tickets,
	}, nil
}

// fetch saves the files in the working directory.
func (c *client) fetch(behaviour string, files []string) error {
	switch behaviour {
	case "other-version":
		c.quic.Versions = []quic.Version{quic.Version2, quic.Version1}
	case "resume", "early-data":
		if err := c.connectAndFetch("await-ticket", files[:1]); err != nil {
			return err
		}
		files = files[1:]
	}
	// quic-go updates its keys unasked, after 100 packets.
	return c.connectAndFetch(behaviour, files)
}

func (c *client) connectAndFetch(behaviour string, files []string) error {
	transport, err := newTransport()
	if err != nil {
		return err
	}
	dial, method := transport.Dial, http.MethodGet
	if behaviour == "early-data" {
		dial, method = transport.DialEarly, http3.MethodGet0RTT
	}
	connection, err := dial(context.Background(), c.server, c.tls, c.quic)
	if err != nil {
		return err
	}
	defer connection.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "")

	session := new(http3.Transport).NewClientConn(connection)
	if behaviour == "migrate" {
		// A client may move only once the handshake is confirmed.
		if err := errors.Join(c.save(session, method, "page.html"), migrate(connection)); err != nil {
			return err
		}
	}
	failures := make([]error, len(files))
	var requests sync.WaitGroup
	for index, file := range files {
		requests.Go(func() { failures[index] = c.save(session, method, file) })
	}
	requests.Wait()
	if behaviour == "await-ticket" {
		select {
		case <-c.tickets.filled:
		case <-connection.Context().Done():
			return errors.New("the server gave no ticket")
		}
	}
	return errors.Join(failures...)
}

func newTransport() (*quic.Transport, error) {
	socket, err := net.ListenUDP("udp", nil)
	return &quic.Transport{Conn: socket}, err
}

func migrate(connection *quic.Conn) error {
	transport, err := newTransport()
	if err != nil {
		return err
	}
	path, err := connection.AddPath(transport)
	if err != nil {
		return err
	}
	if err := path.Probe(connection.Context()); err != nil {
		return err
	}
	return path.Switch()
}

func (c *client) save(session *http3.ClientConn, method, file string) error {
	request, err := http.NewRequest(method, "https://"+c.tls.ServerName+"/"+file, nil)
	if err != nil {
		return err
	}
	response, err := session.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", file, response.Status)
	}
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	return os.WriteFile(file, body, 0o644)
}
