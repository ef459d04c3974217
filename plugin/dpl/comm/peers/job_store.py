"""Keeps dpl's messages in torch's store, in values that are small at any number of ranks.

No call here waits for a key, so all of a rank's threads can share one client.
"""

import copy
import select
import socket
import threading
from collections.abc import Iterator
from typing import Any

from dpl import messages
from dpl.comm.peers.gloo_groups import NEVER, Store, c10d, own_client

PIECE_BYTES = 1 << 20  # torch's server drops a client that sends it more than 8 MiB at once
_COUNT_BYTES = 4


class JobStore:
    """A part of the store, in which keys hold messages. A lost server raises `c10d.DistError`."""

    def __init__(self, store: Store) -> None:
        self._server = _Server(store)
        self.torchs = c10d.PrefixStore("dpl", own_client(store, NEVER))

    def within(self, prefix: str) -> "JobStore":
        part = copy.copy(self)
        part.torchs = c10d.PrefixStore(prefix, self.torchs)
        return part

    @property
    def route(self) -> tuple[str, str] | None:
        """This host's address and the server's, on the way there."""
        return self._server.route

    def put(self, key: str, value: Any) -> None:
        self.put_packed(key, messages.dumps(value))

    def put_packed(self, key: str, data: bytes) -> None:
        """The first piece, which tells how many there are, goes last. So a message shows whole."""
        first, *rest = (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
        for number, piece in enumerate(rest):
            self._client().set(f"{key}/{number}", piece)
        self._client().set(key, len(rest).to_bytes(_COUNT_BYTES) + first)

    def has(self, key: str) -> bool:
        return bool(self._client().check([key]))

    def get(self, key: str, remove: bool = False) -> Any:
        """Only for a key that is there."""
        head = self._client().get(key)
        pieces, keys = [head[_COUNT_BYTES:]], [key]
        for number in range(int.from_bytes(head[:_COUNT_BYTES])):
            if not self.has(further := f"{key}/{number}"):
                break  # the value is not dpl's, as reading it will show
            pieces.append(self._client().get(further))
            keys.append(further)
        for each in keys if remove else ():
            self.remove(each)
        return messages.loads(b"".join(pieces))

    def remove(self, key: str) -> None:
        try:
            self._client().delete_key(key)
        except RuntimeError as error:  # a script's own store may have no way to do that
            if isinstance(error, c10d.DistError):
                raise

    def add(self, key: str, amount: int) -> int:
        return int(self._client().add(key, amount))

    def count(self, key: str) -> int:
        """Reads what `add` has counted. Adding 0 would make a FileStore's file grow."""
        if not (text := self._client().get(key)).isdigit():
            raise messages.ForeignBytes(
                f"something outside the job has written to its store, under the key {key}"
            )
        return int(text)

    def _client(self) -> Store:
        self._server.check()
        return self.torchs


class Mailbox:
    """Any rank posts to it, and one reads it. Each letter has a key of its own until it is read."""

    def __init__(self, store: JobStore, name: str) -> None:
        self._store, self._name = store, name
        self._seen = 0
        self._awaited: list[int] = []  # numbers that are taken, but whose letters have not come
        store.add(name, 0)

    @staticmethod
    def post(store: JobStore, name: str, letter: bytes) -> None:
        store.put_packed(f"{name}/{store.add(name, 1)}", letter)

    def read(self) -> Iterator[Any]:
        """Yields each sender's letters in order. A sender that stops midway holds up no other."""
        count = self._store.count(self._name)
        numbers = [*self._awaited, *range(self._seen + 1, count + 1)]
        # From the last: if a sender's later letter is there, its earlier ones will be too.
        there = {number for number in reversed(numbers) if self._store.has(self._key(number))}
        self._seen, self._awaited = count, [each for each in numbers if each not in there]
        for number in sorted(there):
            yield self._store.get(self._key(number), remove=True)

    def _key(self, number: int) -> str:
        return f"{self._name}/{number}"


class _Server:
    """Tells when a TCPStore's server has gone, by a connection on which nothing is sent.

    torch's own client would find that out too, but fills the screen with C++ stacks as it does.
    """

    def __init__(self, store: Store) -> None:
        while isinstance(store, c10d.PrefixStore):
            store = store.underlying_store
        self._store = store  # one in Python loses its methods once the script lets go of it
        self._address = (store.host, store.port) if isinstance(store, c10d.TCPStore) else None
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self.route: tuple[str, str] | None = None
        self.check()
        if self._socket is not None:
            self.route = self._socket.getsockname()[0], self._socket.getpeername()[0]

    def check(self) -> None:
        with self._lock:
            if self._address is None or (self._socket and not _is_closed(self._socket)):
                return
            if self._socket is not None:  # perhaps by a proxy, so only a refusal is proof
                self._socket.close()
                self._socket = None
            try:
                self._socket = socket.create_connection(self._address, timeout=5)
            except ConnectionError as error:
                raise c10d.DistError(f"the store does not answer: {error.strerror}") from None
            except OSError:
                return  # the server may merely be slow, or out of reach for a while

    def __del__(self) -> None:
        if self._socket is not None:
            self._socket.close()


def _is_closed(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))
