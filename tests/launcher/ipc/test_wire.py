"""Messages survive any cutting of the stream, and a broken connection never raises."""

import errno
import random
import socket
from unittest import mock

import pytest

from dpl_launcher.ipc.encryption import Encryption
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link, encode


@pytest.fixture
def links():
    one, other = socket.socketpair()
    with one, other:
        other.settimeout(60)
        yield Link(one), Link(other)


def test_the_format():
    assert encode("a", b"xyz") == b'\0\0\0\x0d\0\0\0\x03{"kind": "a"}xyz'


@pytest.mark.parametrize("longest", [1, 9, 500])
def test_messages_come_whole_and_in_order_wherever_the_stream_is_cut(links, longest):
    sender, receiver = links
    draw = random.Random(longest)
    sent = [{"kind": "é", "n": n, "data": draw.randbytes(draw.choice([0, 40]))} for n in range(20)]
    stream, received = b"".join(encode(**message) for message in sent), []
    while stream:
        cut = draw.randint(1, longest)
        sender.socket.sendall(stream[:cut])
        received += receiver.receive()
        stream = stream[cut:]
    assert received == sent


def encrypted_ends():
    keys = bytes(32), bytes([1] * 32)
    return Encryption(*keys), Encryption(*reversed(keys))


def test_an_encrypted_stream_hides_its_text_and_may_be_cut_anywhere():
    (sender, receiver), draw = encrypted_ends(), random.Random(0)
    texts = [b"a token" * count for count in (1, 1, 20_000)]
    records = list(map(sender.encrypt, texts))
    stream, received = b"".join(records), b""
    assert b"token" not in stream and records[0] != records[1]
    while stream:
        cut = draw.choice([1, 5, 9000])
        received, stream = received + receiver.decrypt(stream[:cut]), stream[cut:]
    assert received == b"".join(texts)


@pytest.mark.parametrize("harm", ["changed", "replayed", "dropped", "sent back"])
def test_a_stream_that_was_tampered_with_breaks_the_link(links, harm):
    (sender, receiver), wire = encrypted_ends(), links[0].socket
    link = Link(links[1].socket, receiver)
    first, second, third = (sender.encrypt(encode("note")) for _ in range(3))
    wire.sendall(first)
    assert link.receive() == [{"kind": "note", "data": b""}]
    own = [receiver.encrypt(encode("note")) for _ in range(2)]
    changed = second[:-1] + bytes([second[-1] ^ 1])
    wire.sendall({"changed": changed, "replayed": first, "dropped": third}.get(harm, own[1]))
    assert link.receive() is None


def test_a_link_that_never_blocks_keeps_what_its_peer_is_not_ready_for(links):
    (sender, receiver), loop, received, answers = links, EventLoop(), [], []
    sender.never_block(loop)
    loop.watch(sender.socket.fileno(), lambda: answers.extend(sender.receive()))
    sent = [{"kind": "piece", "data": bytes([number]) * (1 << 20)} for number in range(4)]
    for message in sent:
        sender.send(**message)
    loop.watch(receiver.socket.fileno(), lambda: received.extend(receiver.receive()))
    loop.run_until(lambda: len(received) == len(sent), 60)
    assert received == sent
    receiver.send("thanks")
    loop.run_until(lambda: answers, 60)
    assert answers == [{"kind": "thanks", "data": b""}]


def test_a_peer_that_closes_shows_in_receive_after_its_last_message(links):
    sender, receiver = links
    sender.send("last", b"words", status=3)
    sender.socket.close()
    receiver.send("unheard")
    assert receiver.receive() == [{"kind": "last", "status": 3, "data": b"words"}]
    assert receiver.receive() is None
    assert not receiver.timed_out


@pytest.mark.parametrize(
    ("number", "silent"),
    [(errno.ETIMEDOUT, True), (errno.EHOSTUNREACH, True), (errno.ECONNRESET, False)],
)
def test_a_silent_host_is_told_from_a_closed_connection(number, silent):
    error = OSError(number, "broken")
    reading = Link(mock.Mock(**{"recv.side_effect": error}))
    assert (reading.receive(), reading.timed_out) == (None, silent)

    # The system reports the cause once, to whichever call comes first.
    writing = Link(mock.Mock(**{"sendall.side_effect": error, "recv.side_effect": BrokenPipeError}))
    writing.send("lost")
    assert (writing.receive(), writing.timed_out) == (None, silent)
