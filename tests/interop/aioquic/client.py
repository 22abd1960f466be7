"""An HTTP/3 client on aioquic, which saves files in the working directory."""

import select
import socket
import time
from collections.abc import Callable
from pathlib import Path

from aioquic.h3.connection import H3_ALPN, ErrorCode, H3Connection
from aioquic.h3.events import DataReceived, H3Event, HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import ConnectionTerminated, HandshakeCompleted
from aioquic.quic.packet import QuicProtocolVersion
from aioquic.tls import CipherSuite, SessionTicket


class Client:
    """One connection, driven by a blocking socket."""

    def __init__(self, server: tuple[str, int], settings: QuicConfiguration) -> None:
        self.server = server
        self.tickets: list[SessionTicket] = []
        self.is_connected = False
        self.downloads: dict[int, tuple[str, bytearray]] = {}
        self.socket = self.new_socket()
        self.quic = QuicConnection(
            configuration=settings, session_ticket_handler=self.tickets.append
        )
        self.quic.connect(server, time.monotonic())
        self.http = H3Connection(self.quic)

    def new_socket(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.server[0] else socket.AF_INET
        return socket.socket(family, socket.SOCK_DGRAM)

    def fetch(self, files: list[str]) -> None:
        for file in files:
            stream = self.quic.get_next_available_stream_id()
            self.downloads[stream] = (file, bytearray())
            headers = [
                (b":method", b"GET"),
                (b":scheme", b"https"),
                (b":authority", str(self.quic.configuration.server_name).encode()),
                (b":path", f"/{file}".encode()),
            ]
            self.http.send_headers(stream, headers, end_stream=True)
        self.run_until(lambda: not self.downloads)

    def migrate(self) -> None:
        self.quic.change_connection_id()
        self.socket = self.new_socket()

    def close(self) -> None:
        self.quic.close(ErrorCode.H3_NO_ERROR)
        self.send()

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self.send()
            self.receive()
            self.handle_events()

    def send(self) -> None:
        for datagram, _ in self.quic.datagrams_to_send(time.monotonic()):
            self.socket.sendto(datagram, self.server)

    def receive(self) -> None:
        timer = self.quic.get_timer() or 0.0
        if select.select([self.socket], [], [], max(timer - time.monotonic(), 0))[0]:
            datagram = self.socket.recv(65536)
            self.quic.receive_datagram(datagram, self.server, time.monotonic())
        else:
            self.quic.handle_timer(time.monotonic())

    def handle_events(self) -> None:
        while event := self.quic.next_event():
            if isinstance(event, ConnectionTerminated):
                raise ConnectionError(event)
            self.is_connected |= isinstance(event, HandshakeCompleted)
            for http_event in self.http.handle_event(event):
                self.handle_response(http_event)

    def handle_response(self, event: H3Event) -> None:
        if not isinstance(event, HeadersReceived | DataReceived):
            return
        file, body = self.downloads[event.stream_id]
        if isinstance(event, DataReceived):
            body.extend(event.data)
        elif (b":status", b"200") not in event.headers:
            raise FileNotFoundError(file, event.headers)
        if event.stream_ended:
            Path(file).write_bytes(body)
            del self.downloads[event.stream_id]


def fetch(
    host: str, port: str, name: str, authority: str, behaviour: str, *names: str
) -> None:
    files = list(names)
    server = (host, int(port))
    settings = QuicConfiguration(
        alpn_protocols=H3_ALPN, server_name=name, cafile=authority
    )
    if behaviour == "chacha20":
        settings.cipher_suites = [CipherSuite.CHACHA20_POLY1305_SHA256]
    elif behaviour == "other-version":
        settings.original_version = QuicProtocolVersion.VERSION_2
    elif behaviour in ("resume", "early-data"):
        first = Client(server, settings)
        first.run_until(lambda: bool(first.tickets))
        first.fetch([files.pop(0)])
        first.close()
        settings.session_ticket = first.tickets[0]

    client = Client(server, settings)
    if behaviour != "early-data":
        client.run_until(lambda: client.is_connected)
    if behaviour in ("update-keys", "migrate"):
        # Neither is allowed until the handshake is confirmed, as it is after a response.
        client.fetch(["page.html"])
    if behaviour == "update-keys":
        client.quic.request_key_update()
    elif behaviour == "migrate":
        client.migrate()
    client.fetch(files)
    client.close()
