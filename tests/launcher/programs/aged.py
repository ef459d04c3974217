"""Trains, idles for longer than dpl's longest timeout, and trains again. The clock is scaled.

Rank 0 also runs a proxy to its store, at the given port, which closes idle connections.
"""

import contextlib
import os
import select
import socket
import socketserver
import sys
import threading
import time
from datetime import timedelta

import joined
import torch

import dpl
from dpl.comm.peers import gloo_groups

gloo_groups.NEVER = timedelta(seconds=8)
IDLE_SECONDS = 6


class Proxy(socketserver.BaseRequestHandler):
    def handle(self):
        store = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
        with contextlib.suppress(OSError), socket.create_connection(store) as server:
            other = {self.request: server, server: self.request}
            while ready := select.select(other, [], [], IDLE_SECONDS)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                other[ready[0]].sendall(data)
            print("the proxy has closed a connection", flush=True)


def serve():
    while True:  # until the store listens, so that callers are refused as they would be by it
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()
            break
        time.sleep(0.05)
    socketserver.ThreadingTCPServer.daemon_threads = True
    socketserver.ThreadingTCPServer(("", int(sys.argv[1])), Proxy).serve_forever()


if os.environ["RANK"] == "0":
    threading.Thread(target=serve, daemon=True).start()
dpl.init()
assert dpl.allreduce(torch.ones(1)) == 2
time.sleep(gloo_groups.NEVER.total_seconds() + 2)
dpl.reset()
joined.train()
