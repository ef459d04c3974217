"""What a rank knows of its Checkpointer's folder. It needs no engine, so it serves at exit too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch.optim import Optimizer

from dpl import _torch
from dpl.train.checkpoint import optimizer_state
from dpl.train.checkpoint.comparison import Findings
from dpl.train.checkpoint.folder_store import division, folder
from dpl.train.checkpoint.folder_store.frozen import Frozen
from dpl.train.checkpoint.folder_store.saving import Destination, Save
from dpl.train.checkpoint.state import OWN_ENTRY, Snapshot, StateEntry


@dataclass(eq=False)
class Run:
    """It holds none of the objects, so a save that is under way does not keep them alive."""

    folder: Path
    keep: int | None
    rank: int
    size: int
    frozen: Frozen
    token: str  # the same on all ranks, and in no other Checkpointer
    findings: Findings = field(default_factory=lambda: Findings({}, {}))  # of the last comparison
    save: Save | None = None  # until all ranks know its outcome

    def destination(self, number: int, token: str, notes: int) -> Destination:
        """`token` tells this attempt at the number from others."""
        draft = folder.partial_of(self.folder, number, token)
        return Destination(draft, folder.path_of(self.folder, number), self.keep, self.token, notes)

    def portion(
        self, snapshot: Snapshot, entries: Sequence[StateEntry], writers: Sequence[int]
    ) -> list[division.Item]:
        """Returns what this rank writes, the checkpoint's description of itself included."""
        facts = {
            name: optimizer_state.identity_of(each)
            if isinstance(each, Optimizer)
            else getattr(snapshot.trees.get(name), _torch.STATE_DICT_METADATA, None)
            for name, each in snapshot.objects.items()
        }
        # As tuples, so that each is one leaf in torch's format.
        job = self.size, tuple(sorted(snapshot.objects))
        record = [
            StateEntry((OWN_ENTRY, "job"), job, range(self.size)),
            StateEntry((OWN_ENTRY, "objects"), tuple(facts.items()), range(self.size)),
            StateEntry((OWN_ENTRY, "random"), tuple(snapshot.generators.items()), (), is_own=True),
        ]
        return division.portion_of(self.frozen.leave_out(entries) + record, self.rank, writers)
