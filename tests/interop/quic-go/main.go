// An HTTP/3 client and a file server on quic-go.
package main

import (
	"errors"
	"log"
	"net"
	"net/http"
	"os"

	"github.com/quic-go/quic-go/http3"
)

const usage = "give: fetch HOST PORT NAME CA BEHAVIOUR FILE..., or: serve ROOT HOST PORT KEY CERT"

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal("error: ", err)
	}
}

func run(args []string) error {
	switch {
	case len(args) > 6 && args[0] == "fetch":
		client, err := newClient(net.JoinHostPort(args[1], args[2]), args[3], args[4])
		if err != nil {
			return err
		}
		return client.fetch(args[5], args[6:])
	case len(args) == 6 && args[0] == "serve":
		files := http.FileServer(http.Dir(args[1]))
		return http3.ListenAndServeQUIC(net.JoinHostPort(args[2], args[3]), args[5], args[4], files)
	}
	return errors.New(usage)
}
