// A perf server on quic-go.
package main

import (
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/quic-go/quic-go"
)

const (
	streamWindow      = 1_250_000
	connectionWindow  = 1 << 30
	concurrentStreams = 100
	idleTimeout       = 30 * time.Second
	// quic-go refuses a connection while 32 others wait to be accepted. Each waiting acceptor
	// takes one more of a burst.
	acceptors = 256
)

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal("error: ", err)
	}
}

func run() error {
	cert := flag.String("cert", "", "the certificate, in PEM")
	key := flag.String("key", "", "its PKCS#8 key, in PEM")
	port := flag.Int("port", 0, "the UDP port")
	workers := flag.Int("workers", 0, "how many threads serve")
	datagrams := flag.Bool("datagrams", false, "also echo and fan out DATAGRAM frames")
	flag.Parse()
	if *cert == "" || *key == "" || *port < 1 || *workers < 1 || flag.NArg() > 0 {
		return errors.New("give --cert FILE --key FILE --port N --workers N [--datagrams]")
	}
	runtime.GOMAXPROCS(*workers)

	identity, err := tls.LoadX509KeyPair(*cert, *key)
	if err != nil {
		return fmt.Errorf("--cert and --key must be a matching pair of PEM files: %w", err)
	}
	listener, err := listen(*port, identity, *datagrams)
	if err != nil {
		return err
	}
	failure := make(chan error)
	for range acceptors {
		go func() { failure <- serve(listener, *datagrams) }()
	}
	fmt.Printf("ready backend=quic-go version=%s workers=%d go=%s\n",
		version(), runtime.GOMAXPROCS(0), runtime.Version())
	return <-failure
}

func listen(port int, identity tls.Certificate, datagrams bool) (*quic.Listener, error) {
	// Given a plain UDPConn, quic-go turns on GSO, recvmmsg and MTU discovery, and enlarges the
	// socket's buffers.
	socket, err := net.ListenUDP("udp4", &net.UDPAddr{Port: port})
	if err != nil {
		return nil, fmt.Errorf("%w; choose another --port", err)
	}
	return quic.Listen(socket,
		&tls.Config{
			Certificates: []tls.Certificate{identity},
			NextProtos:   []string{"perf", fanOutProtocol},
		},
		&quic.Config{
			InitialStreamReceiveWindow:     streamWindow,
			MaxStreamReceiveWindow:         streamWindow,
			InitialConnectionReceiveWindow: connectionWindow,
			MaxConnectionReceiveWindow:     connectionWindow,
			MaxIncomingStreams:             concurrentStreams,
			MaxIdleTimeout:                 idleTimeout,
			HandshakeIdleTimeout:           idleTimeout,
			EnableDatagrams:                datagrams,
			// quic-go has no Cubic.
			CongestionControl: quic.CongestionControlNewReno,
		})
}

func version() string {
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			if module.Path == "github.com/quic-go/quic-go" {
				return module.Version[len("v"):]
			}
		}
	}
	return "unknown"
}
