"""Lets the survivors of a failure agree through the folder, since their groups are broken.

Each says that it is here, and then makes its offer. The lowest decides. Should two take themselves
for that, the decision that is made first stands.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from dpl import messages
from dpl.train.checkpoint import disk
from dpl.train.checkpoint.folder_store.folder import Draft
from dpl.train.checkpoint.folder_store.saving import naps
from dpl.train.checkpoint.on_failure.decision import Offer, StepChoice

SECONDS_TO_COME = 3.0
# When a job is stopped, no rank is lost. The others may first have to finish a forward pass.
SECONDS_TO_COME_AT_A_STOP = 15.0


class Rendezvous:
    def __init__(self, path: Path, rank: int, seconds: float, is_stop: bool) -> None:
        self._path, self._rank, self._seconds = path, rank, seconds
        self._decision = path / "decision"
        self._since = time.monotonic()
        self._draft = Draft(path)
        if is_stop:
            (path / f"stop_{rank}").touch()
        (path / f"here_{rank}").touch()

    def _ranks(self, kind: str) -> set[int]:
        names = (name.partition("_") for name in os.listdir(self._path))
        return {int(rank) for prefix, _, rank in names if prefix == kind}

    def looks(self) -> Iterator[float]:
        """Yields the time so far, again and again. It raises TimeoutError at the deadline."""
        for nap in naps(0.1):
            yield time.monotonic() - self._since
            if time.monotonic() > self._since + self._seconds:
                raise TimeoutError
            time.sleep(nap)

    def gather(self, offer: Offer, expected: Collection[int]) -> list[int]:
        """Returns the ranks that have come, once all of those have made their offers."""
        disk.write(self._path / f"offer_{self._rank}", messages.dumps(offer))
        for waited in self.looks():
            here, patience = self._ranks("here"), SECONDS_TO_COME
            if self._ranks("stop"):
                patience = max(patience, min(SECONDS_TO_COME_AT_A_STOP, self._seconds / 2))
            if (waited > patience or here.issuperset(expected)) and here <= self._ranks("offer"):
                break
        return sorted(here)

    def settle(
        self, here: list[int], decide: Callable[[dict[int, Offer]], StepChoice]
    ) -> StepChoice:
        if self._rank == here[0]:
            texts = {rank: (self._path / f"offer_{rank}").read_bytes() for rank in here}
            decision = decide({rank: messages.loads(text) for rank, text in texts.items()})
            with contextlib.suppress(FileExistsError), self._decision.open("xb") as file:
                file.write(messages.dumps(decision))
        for _ in self.looks():
            if self.is_decided():
                with contextlib.suppress(messages.ForeignBytes):  # it is being written
                    decision = messages.loads(self._decision.read_bytes())
                    break
        return decision

    def is_decided(self) -> bool:
        return self._decision.name in os.listdir(self._path)

    def leave(self) -> None:
        self._draft.close()

    def close(self) -> None:
        """Ends it for all, whose next look raises FileNotFoundError. It needs no space."""
        self.leave()
        shutil.rmtree(self._path, ignore_errors=True)
