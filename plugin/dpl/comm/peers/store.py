"""The ranks of a job that met through torch's store, which also carries their mail.

No launcher need be watching the hosts of such a job, so the first rank of each does (lifeline.py).
"""

import contextlib
import ipaddress
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dpl import messages
from dpl.comm.peers import gloo_groups
from dpl.comm.peers.base import Peers
from dpl.comm.peers.gloo_groups import Store, c10d
from dpl.comm.peers.job_store import Mailbox
from dpl.comm.peers.keepalive import KeptAlive
from dpl.comm.peers.lifeline import Lifeline
from dpl.comm.peers.rendezvous import Deadline, Place, meet
from dpl.errors import DplError, group_by_value
from dpl_launcher.runtime import reporting

_LOOKOUT_SECONDS = 0.5
_CLOSING_SECONDS = 5.0


class _Died(NamedTuple):
    rank: int


class StorePeers(Peers):
    """Any call of the store may block, as when its host is stopped, so a thread makes them all."""

    network = "gloo"

    def __init__(self, store: Store, rank: int, size: int, deadline: Deadline) -> None:
        self._given: Any = store  # on rank 0, it may be the server
        self.store: Any
        self.store, self._places = meet(store, rank, size, deadline)
        by_host = group_by_value((place.rank, place.host) for place in self._places)
        super().__init__(
            rank,
            [by_host[place.host][0] for place in self._places],
            [place.host_name for place in self._places],
            {peer: self._places[peer].process for peer in by_host[self._places[rank].host]},
        )
        self.gloo_groups: dict[str, KeptAlive] = {}  # by name; the Gloo backend fills it
        self._outbox: deque[tuple[list[int], bytes]] = deque()
        self._inbox: deque[tuple[int, Any]] = deque()
        self._intrusion: DplError | None = None
        self._suspects: deque[int] = deque()
        self._announced: set[int] = set()
        self._dead: set[int] = set()
        self._wanted, self._closing = threading.Event(), False
        self._lifeline = self._connect_lifeline(deadline)
        self._postman = threading.Thread(target=self._carry_mail, name="dpl-mail", daemon=True)
        self._postman.start()

    def address_among(self, ranks: Iterable[int]) -> str | None:
        """Returns the address at which these ranks can reach this one, if it is known."""
        if all(self.hosts[rank] == self.hosts[self.rank] for rank in ranks):
            return "127.0.0.1"
        if (own := self._places[self.rank].route) is None:
            return None
        # On the store's own host its name may mean loopback. The other hosts know better.
        addresses = [own[0], *(place.route[1] for place in self._places if place.route)]
        return next((a for a in addresses if not ipaddress.ip_address(a).is_loopback), None)

    def close_gloo_groups(self, chosen: Callable[[str], bool]) -> None:
        for name in filter(chosen, list(self.gloo_groups)):
            self.gloo_groups.pop(name).close()

    def _connect_lifeline(self, deadline: Deadline) -> Lifeline | None:
        def sees(place: Place) -> object:
            return place.host, place.process.namespace

        within_sight = group_by_value(enumerate(map(sees, self._places)))
        lookouts = [ranks[0] for ranks in within_sight.values()]
        if len(lookouts) == 1 or self.rank not in lookouts:
            return None
        store, address = self.store.within("lifeline").torchs, self.address_among(lookouts)
        deadline.waits_for([rank for rank in lookouts if rank != self.rank], ", through Gloo,")
        try:
            group = gloo_groups.interruptibly(
                lambda: gloo_groups.connect(
                    store, lookouts.index(self.rank), len(lookouts), address
                ),
                deadline.check,
            )
        except DplError:
            raise
        except RuntimeError as error:
            raise DplError(
                f"rank {self.rank} cannot connect to the other hosts: {error}. Name the network "
                "interface in GLOO_SOCKET_IFNAME."
            ) from None
        return Lifeline(group, lookouts, self._suspect)

    def send(self, peers: Iterable[int], message: Any) -> None:
        self._outbox.append((list(peers), messages.dumps((self.rank, message))))
        self._wanted.set()

    def receive(self) -> list[tuple[int, Any]]:
        """Returns what the thread has fetched, and has it look for more."""
        if self._intrusion is not None:
            raise self._intrusion
        self._wanted.set()
        letters = []
        with contextlib.suppress(IndexError):
            while True:
                letters.append(self._inbox.popleft())
        return letters

    @property
    def in_transit(self) -> bool:
        return bool(self._outbox) and self._postman.is_alive()

    def dead(self) -> list[int]:
        return sorted({*self.dead_neighbours(), *self._dead.copy()})

    def close(self, failed: bool) -> None:
        self._closing = True
        self._wanted.set()
        self._postman.join(_CLOSING_SECONDS)
        limit = time.monotonic() + _CLOSING_SECONDS

        def check() -> None:
            if time.monotonic() > limit:
                raise DplError("the other ranks did not leave")

        if not (self._postman.is_alive() or 0 in self.dead()):
            with contextlib.suppress(DplError, c10d.DistError):
                gloo_groups.interruptibly(lambda: self._leave(failed, check), check)
        # Gloo's threads would abort the process if they woke while Python shuts down.
        if self._lifeline is not None:
            self._lifeline.close()
        self.close_gloo_groups(lambda name: True)
        self.store = self._given = None  # a FileStore removes its file with its last client
        if not failed:
            reporting.send("finalised")

    def _leave(self, failed: bool, check: Callable[[], None]) -> None:
        """Tells the lookouts that this rank's end is no death. Rank 0's store must be the last."""
        if not failed:
            self.store.put(f"left/{self.rank}", None)
        left = self.store.add("left", 1)
        while self.rank == 0 and not failed and left < self.size:
            check()
            time.sleep(0.005)
            left = self.store.count("left")

    def _suspect(self, rank: int) -> None:
        self._suspects.append(rank)
        self._wanted.set()

    # The thread.

    def _carry_mail(self) -> None:
        try:
            mailbox = Mailbox(self.store, f"mail/{self.rank}")
            while True:
                # Even an idle rank looks now and then, or a proxy might close its connection.
                pause = _LOOKOUT_SECONDS if self._lifeline else gloo_groups.longest_silence()
                self._wanted.wait(pause)
                self._wanted.clear()
                last = self._closing
                if self._lifeline is not None:
                    self._announce_deaths()
                self._deliver()
                self._fetch(mailbox)  # being answered, it also shows that all was delivered
                if last:
                    return
                time.sleep(self.size / 2000)  # bounds the load on the store, whatever the size
        except messages.ForeignBytes as error:
            self._intrusion = error
        except c10d.DistError:
            self._dead.add(0)  # the store is served by rank 0, or by its launcher
        except Exception:  # of a script's own store; nobody may go on waiting for mail
            self._dead.add(0)
            raise

    def _announce_deaths(self) -> None:
        self._suspects.extend(self.dead_neighbours())
        while self._suspects:
            if (rank := self._suspects.popleft()) not in self._announced:
                self._announced.add(rank)
                if not self.store.has(f"left/{rank}"):
                    self.send(range(self.size), _Died(rank))

    def _deliver(self) -> None:
        while self._outbox:
            peers, letter = self._outbox[0]
            for peer in peers:
                Mailbox.post(self.store, f"mail/{peer}", letter)
            self._outbox.popleft()

    def _fetch(self, mailbox: Mailbox) -> None:
        for sender, message in mailbox.read():
            if isinstance(message, _Died):
                self._dead.add(message.rank)
            else:
                self._inbox.append((sender, message))
