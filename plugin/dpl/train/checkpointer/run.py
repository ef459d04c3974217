"""What a rank knows of its Checkpointer's folder. It needs no engine, so it serves at exit too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dpl.train.checkpointer.folder import partial_of
from dpl.train.checkpointer.frozen import Frozen
from dpl.train.checkpointer.saving import Destination, Save


@dataclass(eq=False)
class Run:
    folder: Path
    keep: int | None
    rank: int
    size: int
    frozen: Frozen
    number: int = 0  # of the newest checkpoint that was found or begun
    token: str = ""  # the same on all ranks, and in no other job
    damaged: set[int] = field(default_factory=set)
    own_state: Sequence[str | None] = ()  # by rank: something that it alone holds
    save: Save | None = None  # until all ranks know its outcome

    @property
    def meeting(self) -> Path:
        return partial_of(self.folder, 0, self.token)

    def destination(self, number: int, token: str) -> Destination:
        damaged = frozenset(self.damaged)
        return Destination(self.folder, number, token, self.keep, damaged, self.meeting)
