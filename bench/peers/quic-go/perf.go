package main

import (
	"context"
	"encoding/binary"
	"io"
	"sync"

	"github.com/quic-go/quic-go"
)

var filler [1 << 20]byte

// io.Discard reads only 8 KiB at a time.
var readBuffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// serve answers the perf protocol until the listener fails.
func serve(listener *quic.Listener, datagrams bool) error {
	for {
		connection, err := listener.Accept(context.Background())
		if err != nil {
			return err
		}
		go acceptRequests(connection)
		if datagrams {
			go serveDatagrams(connection)
		}
	}
}

func acceptRequests(connection *quic.Conn) {
	for {
		stream, err := connection.AcceptStream(context.Background())
		if err != nil {
			return
		}
		go func() {
			// Whatever goes wrong with a stream is the client's to report.
			if respond(stream) != nil {
				stream.CancelWrite(0)
			}
		}()
	}
}

func respond(stream *quic.Stream) error {
	left, err := readRequest(stream)
	if err != nil {
		return err
	}
	for left > 0 {
		written, err := stream.Write(filler[:min(left, uint64(len(filler)))])
		if err != nil {
			return err
		}
		left -= uint64(written)
	}
	return stream.Close()
}

// readRequest reads to the end of the upload, and returns the size of the response.
func readRequest(stream *quic.Stream) (uint64, error) {
	buffer := readBuffers.Get().(*[64 << 10]byte)
	defer readBuffers.Put(buffer)
	if _, err := io.ReadFull(stream, buffer[:8]); err != nil {
		return 0, err
	}
	size := binary.BigEndian.Uint64(buffer[:])
	for {
		if _, err := stream.Read(buffer[:]); err == io.EOF {
			return size, nil
		} else if err != nil {
			return 0, err
		}
	}
}
