"""Sends messages on a stream socket: two lengths, a JSON object with a "kind", then raw bytes."""

import json
import socket
import struct
from collections import deque
from typing import TYPE_CHECKING, Any

from dpl_launcher.ipc.event_loop import EventLoop

if TYPE_CHECKING:  # its library takes time to load, and one host does without it
    from dpl_launcher.ipc.encryption import Encryption

Message = dict[str, Any]

# Bytes of one stream that an agent may send before dpl-run gives it new credit.
OUTPUT_WINDOW = 1 << 16

_LENGTHS = struct.Struct("!II")


def encode(kind: str, data: bytes = b"", **fields: Any) -> bytes:
    header = json.dumps({"kind": kind, **fields}).encode()
    return _LENGTHS.pack(len(header), len(data)) + header + data


class Link:
    """One end of a connection. A broken connection shows in `receive`, never in `send`."""

    def __init__(self, connection: socket.socket, encryption: "Encryption | None" = None) -> None:
        self.socket = connection
        self._encryption = encryption
        self.timed_out = False  # the other host went silent, rather than closing the connection
        self._buffer = bytearray()
        self._loop: EventLoop | None = None
        self._unsent: deque[memoryview] = deque()

    def never_block(self, loop: EventLoop) -> None:
        """From now on, `loop` sends what the peer is not ready for."""
        self._loop = loop

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        encoded = encode(kind, data, **fields)
        if self._encryption:
            encoded = self._encryption.encrypt(encoded)
        if self._loop:
            self._unsent.append(memoryview(encoded))
            if len(self._unsent) == 1:
                self._send_unsent()
            return
        try:
            self.socket.sendall(encoded, socket.MSG_NOSIGNAL)
        except OSError as error:
            self._note(error)

    def receive(self) -> list[Message] | None:
        """Reads once, and returns the messages now complete, or None when the peer is gone."""
        try:
            chunk = self.socket.recv(1 << 18)
        except OSError as error:
            self._note(error)
            return None
        if not chunk:
            return None
        try:
            self._buffer += self._encryption.decrypt(chunk) if self._encryption else chunk
        except PermissionError:  # somebody has tampered with the stream
            return None
        messages = []
        while len(self._buffer) >= _LENGTHS.size:
            header_size, data_size = _LENGTHS.unpack_from(self._buffer)
            data_start = _LENGTHS.size + header_size
            end = data_start + data_size
            if len(self._buffer) < end:
                break
            message = json.loads(self._buffer[_LENGTHS.size : data_start])
            message["data"] = bytes(self._buffer[data_start:end])
            messages.append(message)
            del self._buffer[:end]
        return messages

    def _send_unsent(self) -> None:
        assert self._loop
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent[0], socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
        except BlockingIOError:
            self._loop.watch(self.socket.fileno(), self._send_unsent, write=True)
            return
        except OSError as error:
            self._note(error)
            self._unsent.clear()
        self._loop.forget(self.socket.fileno(), only_writing=True)

    def _note(self, error: OSError) -> None:
        self.timed_out |= not isinstance(error, ConnectionError)
