"""Connects each rank's agent to the supervisor, and turns away callers that lack the secret.

Both sides prove that they know the job's secret without sending it:

    supervisor -> agent    challenge
    agent -> supervisor    rank, challenge, HMAC("agent", both challenges, rank)
    supervisor -> agent    HMAC("supervisor", both challenges, rank)

Over TCP, what follows is encrypted, with keys from the secret and both challenges. `secret.py` has
how an agent comes by the secret.

On one host the channel is an abstract Unix socket, which needs no port and no file. Where each
host has its own dpl-run, the others call that of node 0 in the same way, by their node ranks.
"""

import hmac
import os
import socket
import struct
from collections.abc import Sequence

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc.wire import Link

_CHALLENGE_SIZE = 16
_PROOF_SIZE = 32
_ANSWER = struct.Struct(f"!I{_CHALLENGE_SIZE}s{_PROOF_SIZE}s")


def _proof(secret: bytes, role: bytes, challenges: bytes, rank: int) -> bytes:
    return hmac.digest(secret, role + challenges + rank.to_bytes(4), "sha256")


def _link(
    connection: socket.socket, secret: bytes, challenges: bytes, rank: int, is_agent: bool
) -> Link:
    if connection.family == socket.AF_UNIX:
        return Link(connection)
    from dpl_launcher.ipc.encryption import Encryption

    up, down = (_proof(secret, role, challenges, rank) for role in (b"key up", b"key down"))
    return Link(connection, Encryption(up, down) if is_agent else Encryption(down, up))


class Listener:
    def __init__(
        self,
        local: bool,
        port: int = 0,
        secret: bytes | None = None,
        loopback: bool = False,
        cards: Sequence[str] = (),
    ) -> None:
        """Callers try the addresses of `cards` first."""
        self.secret = os.urandom(32) if secret is None else secret
        if local:
            address = f"@dpl-{os.urandom(8).hex()}"
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.bind("\0" + address[1:])
        else:
            both = socket.has_dualstack_ipv6() and not loopback
            family = socket.AF_INET6 if both else socket.AF_INET
            where = "127.0.0.1" if loopback else "", port
            try:
                self.socket = socket.create_server(where, family=family, dualstack_ipv6=both)
            except OSError as error:
                raise LaunchError(
                    f"cannot listen on port {port}: {os.strerror(error.errno or 0)}"
                ) from None
            address = ",".join([str(self.socket.getsockname()[1]), *_own_addresses(cards)])
        self.socket.listen(4096)
        self.socket.setblocking(False)
        self.address = address

    def accept(self) -> "Caller | None":
        try:
            return Caller(self.socket.accept()[0], self.secret)
        except OSError:
            return None


class Caller:
    """A connection that has not yet proved anything. Nothing that it sends is parsed."""

    def __init__(self, connection: socket.socket, secret: bytes) -> None:
        self.socket = connection
        self._secret = secret
        self._challenge = os.urandom(_CHALLENGE_SIZE)
        self._answer = b""
        connection.sendall(self._challenge)

    def read_answer(self) -> tuple[int, Link] | None:
        """Reads the caller's answer. Once that is whole, returns its rank and the link to it.

        Call it when the socket is readable. Raises OSError for a wrong answer.
        """
        chunk = self.socket.recv(_ANSWER.size - len(self._answer))
        if not chunk:
            raise ConnectionResetError
        self._answer += chunk
        if len(self._answer) < _ANSWER.size:
            return None
        rank, challenge, proof = _ANSWER.unpack(self._answer)
        challenges = self._challenge + challenge
        if not hmac.compare_digest(proof, _proof(self._secret, b"agent", challenges, rank)):
            raise PermissionError
        self.socket.sendall(_proof(self._secret, b"supervisor", challenges, rank))
        return rank, _link(self.socket, self._secret, challenges, rank, is_agent=False)


def connect(address: str, secret: bytes, rank: int) -> Link:
    """Connects an agent to the supervisor.

    Tries its addresses in turn, since only some of them are routed from this host.
    """
    first, *hosts = address.split(",")
    problems = {}
    for patience in (2, 20):
        for host in hosts or [first]:
            try:
                return _introduce(_open(host, first, patience), secret, rank)
            except OSError as error:
                problems[host] = error.strerror or str(error)
    tried = "; ".join(f"{host}: {problem}" for host, problem in problems.items())
    raise LaunchError(f"cannot reach dpl-run at {first} ({tried}). See --report-port")


def call(host: str, port: int, secret: bytes, number: int, patience: float) -> Link:
    """Calls once. Raises PermissionError if what answers has another secret."""
    return _introduce(socket.create_connection((host, port), patience), secret, number)


def give_up_after(connection: socket.socket, seconds: float) -> None:
    """Has the kernel break the connection once the other host has been silent for `seconds`."""
    if connection.family == socket.AF_UNIX:
        return
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if seconds:
        probe_every = max(1, min(60, int(seconds / 4)))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_every)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_every)
        milliseconds = min(int(seconds * 1000), 2**31 - 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _open(host: str, port: str, patience: float) -> socket.socket:
    if not host.startswith("@"):
        connection = socket.create_connection((host, int(port)), patience)
    else:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("\0" + host[1:])
    connection.settimeout(60)  # the supervisor may be busy with thousands of others
    return connection


def _introduce(connection: socket.socket, secret: bytes, rank: int) -> Link:
    with connection:
        own = os.urandom(_CHALLENGE_SIZE)
        challenges = _read_exactly(connection, _CHALLENGE_SIZE, ConnectionResetError) + own
        connection.sendall(_ANSWER.pack(rank, own, _proof(secret, b"agent", challenges, rank)))
        proof = _read_exactly(connection, _PROOF_SIZE, PermissionError)
        if not hmac.compare_digest(proof, _proof(secret, b"supervisor", challenges, rank)):
            raise PermissionError("not this job's supervisor")
        connection.settimeout(None)
        return _link(connection.dup(), secret, challenges, rank, is_agent=True)


def _read_exactly(connection: socket.socket, size: int, if_closed: type[OSError]) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise if_closed("turned away")
        data += chunk
    return data


def network_cards() -> dict[str, list[str]]:
    """Returns the addresses of each card that is up and has any."""
    import psutil

    cards: dict[str, list[str]] = {}
    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    for label, entries in psutil.net_if_addrs().items():
        name = label.partition(":")[0]  # eth0:1 labels a further address of eth0
        for family, address, *_ in entries:
            is_ip = family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and name not in down and not address.startswith("fe80"):
                cards.setdefault(name, []).append(address)
    return cards


def _own_addresses(favoured: Sequence[str]) -> list[str]:
    cards = network_cards()
    first = [address for name in favoured for address in cards.get(name, ())]
    rest = [address for addresses in cards.values() for address in addresses]
    outer = [address for address in rest if not address.startswith(("127.", "::1"))]
    return list(dict.fromkeys([*first, socket.gethostname(), *outer]))
