"""Lets the survivors of a failure agree through the folder, since their groups are broken.

Each says that it is here, and then makes its offer. The lowest decides. Should two take themselves
for that, the decision that is made first stands.
"""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from dpl.train.checkpointer import folder
from dpl.train.checkpointer.failure.decision import Offer, StepChoice
from dpl.train.checkpointer.saving import naps

SECONDS_TO_COME = 3.0


class Meeting:
    def __init__(self, path: Path, rank: int, deadline: float) -> None:
        self._path, self._rank, self._deadline = path, rank, deadline
        self._decision = path / "decision"
        self._since = time.monotonic()
        path.mkdir(exist_ok=True)
        (path / f"here_{rank}").touch()

    def _ranks(self, kind: str) -> set[int]:
        names = (name.partition("_") for name in os.listdir(self._path))
        return {int(rank) for prefix, _, rank in names if prefix == kind}

    def looks(self) -> Iterator[None]:
        """Yields again and again, and raises TimeoutError at the deadline."""
        for nap in naps(0.1):
            yield
            if time.monotonic() > self._deadline:
                raise TimeoutError
            time.sleep(nap)

    def gather(self, offer: Offer, expected: Collection[int]) -> list[int]:
        """Returns the ranks that have come, once all of those have made their offers."""
        folder.write_whole(self._path / f"offer_{self._rank}", json.dumps(offer).encode())
        for _ in self.looks():
            here = self._ranks("here")
            has_waited = time.monotonic() > self._since + SECONDS_TO_COME
            if (has_waited or here.issuperset(expected)) and here <= self._ranks("offer"):
                break
        return sorted(here)

    def settle(
        self, here: list[int], decide: Callable[[dict[int, Offer]], StepChoice]
    ) -> StepChoice:
        if self._rank == here[0]:
            texts = {rank: (self._path / f"offer_{rank}").read_bytes() for rank in here}
            decision = decide({rank: Offer(*json.loads(text)) for rank, text in texts.items()})
            with contextlib.suppress(FileExistsError), self._decision.open("x") as file:
                json.dump(decision, file)
        for _ in self.looks():
            if self.is_decided():
                with contextlib.suppress(ValueError):  # it is being written
                    decision = StepChoice(*json.loads(self._decision.read_bytes()))
                    break
        return decision

    def is_decided(self) -> bool:
        return self._decision.name in os.listdir(self._path)

    def close(self) -> None:
        """Ends the meeting for all, whose next look raises FileNotFoundError. It needs no space."""
        shutil.rmtree(self._path, ignore_errors=True)
