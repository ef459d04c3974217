"""Takes a rank's news to all others, for a few messages per rank even when all have news at once.

In a large job a rank posts to a *hub*, which sends everybody one batch for many posts:

    rank --post--> hub --batch--> every rank, the poster too

The hub waits twice as long before each batch of a burst, so a burst has few. A rank that does not
find its post in a batch in time takes the hub for stuck, and posts to the next one. Any rank serves
as a hub while it reads its mail; the first two also have a thread for that.
"""

import threading
import time
from typing import Any, NamedTuple

from dpl import messages
from dpl.comm.peers.base import Peers

MOST_WITHOUT_HUB = 8  # so few ranks tell each other directly, which is quicker
_FIRST_DELAY = 0.02
_SERVING_INTERVAL = 0.05
_HUBS_WITH_THREAD = 2


class _Post(NamedTuple):
    number: int  # counts its sender's posts, so that one which two hubs relay is read once
    packed: bytes


class _Batch(NamedTuple):
    packed: bytes  # {a packed message: [(sender, number), ...]}; ranks mostly say the same


class Bulletin:
    def __init__(self, peers: Peers, shortest_deadline: float) -> None:
        """News must arrive well within `shortest_deadline`, or its sender would count as late."""
        self._peers = peers
        self._longest_delay = min(max(0.1, peers.size / 200), shortest_deadline / 8)
        # One rank of each host first, since hosts fail as a whole.
        self._hubs = sorted(range(peers.size), key=lambda rank: peers.hosts[rank] != rank)
        self._lock = threading.Lock()
        self._news: list[tuple[int, Any]] = []
        self._last_read = [0] * peers.size  # the number of each rank's latest post
        self._posts = 0
        self._unrelayed: list[_Post] = []
        self._hub, self._posted_at = 0, 0.0
        self._batch: dict[bytes, list[tuple[int, int]]] = {}
        self._delay, self._sent_at, self._due = _FIRST_DELAY, 0.0, 0.0
        self._closed = False
        self._server: threading.Thread | None = None
        if peers.size > MOST_WITHOUT_HUB and peers.rank in self._hubs[:_HUBS_WITH_THREAD]:
            self._server = threading.Thread(target=self._serve, name="dpl-hub", daemon=True)
            self._server.start()

    def post(self, message: Any) -> None:
        """Sends without waiting. All other ranks read a rank's posts in the order given."""
        peers = self._peers
        if peers.size <= MOST_WITHOUT_HUB:
            return peers.send((peer for peer in range(peers.size) if peer != peers.rank), message)
        with self._lock:
            if not self._unrelayed:
                self._hub, self._posted_at = 0, time.monotonic()
            self._posts += 1
            self._unrelayed.append(_Post(self._posts, messages.dumps(message)))
            self._submit(self._unrelayed[-1:])

    def read(self) -> list[tuple[int, Any]]:
        """Returns the other ranks' posts, and what they have sent to this rank alone."""
        with self._lock:
            self._work()
            news, self._news = self._news, []
        return news

    def close(self) -> None:
        """Sends what this rank holds as a hub, and nothing after that."""
        self._closed = True
        if self._server is not None:
            self._server.join()
        with self._lock:
            if self._batch:
                self._send_batch()

    def _serve(self) -> None:
        while not (self._closed or self._peers.finalized):
            with self._lock:
                self._work()
            time.sleep(_SERVING_INTERVAL)

    def _work(self) -> None:
        for sender, message in self._peers.receive():
            if isinstance(message, _Post):
                self._add_to_batch(sender, message)
            elif isinstance(message, _Batch):
                self._unpack(message)
            else:
                self._news.append((sender, message))
        if self._closed:
            return
        now = time.monotonic()
        if self._batch and now >= self._due:
            self._send_batch()
        if self._unrelayed and now > self._posted_at + 2 * self._longest_delay + 0.25:
            self._hub, self._posted_at = self._hub + 1, now
            self._submit(self._unrelayed)

    def _submit(self, posts: list[_Post]) -> None:
        hub = self._hubs[self._hub]
        for post in posts:
            if hub == self._peers.rank:
                self._add_to_batch(hub, post)
            else:
                self._peers.send([hub], post)
        if hub == self._peers.rank:
            self._unrelayed = []

    def _add_to_batch(self, sender: int, post: _Post) -> None:
        if not self._batch:
            now = time.monotonic()
            quiet = now > self._sent_at + self._longest_delay
            self._delay = _FIRST_DELAY if quiet else min(2 * self._delay, self._longest_delay)
            self._due = now + self._delay
        self._batch.setdefault(post.packed, []).append((sender, post.number))

    def _send_batch(self) -> None:
        batch, self._batch = _Batch(messages.dumps(self._batch)), {}
        self._sent_at, peers = time.monotonic(), self._peers
        peers.send((peer for peer in range(peers.size) if peer != peers.rank), batch)
        self._unpack(batch)

    def _unpack(self, batch: _Batch) -> None:
        posts = []
        for packed, senders in messages.loads(batch.packed).items():
            message = messages.loads(packed)
            posts += [(number, sender, message) for sender, number in senders]
        for number, sender, message in sorted(posts, key=lambda post: post[0]):
            if number > self._last_read[sender]:
                self._last_read[sender] = number
                if sender != self._peers.rank:
                    self._news.append((sender, message))
        relayed = self._last_read[self._peers.rank]
        if self._unrelayed and self._unrelayed[0].number <= relayed:
            self._unrelayed = [post for post in self._unrelayed if post.number > relayed]
            self._posted_at = time.monotonic()
