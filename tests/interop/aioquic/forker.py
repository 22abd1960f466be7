"""Runs each fetch in a forked process, because importing aioquic costs more than a fetch.

A request on the Unix socket in the first argument is one line of JSON: a network
namespace, a folder, and the arguments of `fetch`. The answer is `ok`, or the error.
"""

import ctypes
import json
import os
import signal
import sys
from socketserver import ForkingMixIn, StreamRequestHandler, UnixStreamServer

from client import fetch

PATIENCE_IN_SECONDS = 60


class Forker(ForkingMixIn, UnixStreamServer):
    request_queue_size = 128


class Handler(StreamRequestHandler):
    def handle(self) -> None:
        signal.alarm(PATIENCE_IN_SECONDS)
        namespace, folder, arguments = json.loads(self.rfile.readline())
        try:
            enter(namespace)
            os.chdir(folder)
            fetch(*arguments)
        except OSError as error:
            self.wfile.write(repr(error).encode())
        else:
            self.wfile.write(b"ok")


def enter(namespace: str) -> None:
    # os.setns needs Python 3.12.
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.setns(os.open(namespace, os.O_RDONLY), 0) != 0:
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


if __name__ == "__main__":
    with Forker(sys.argv[1], Handler) as forker:
        print("ready", flush=True)
        forker.serve_forever()
