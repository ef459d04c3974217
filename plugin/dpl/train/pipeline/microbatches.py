"""Splits a batch into microbatches, joins their results, and checks that stages share a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.comm.builders import even_split
from dpl.errors import disagreement
from dpl.train.weighting import weights

_ONE_BATCH = (
    "All stages of a replica need the same batch and weight: give group=pipe.data_group to "
    "dpl.DataLoader and dpl.set_weight, on every rank."
)


class BatchInfo(NamedTuple):
    """What one stage knows of the batch."""

    rows: int | None
    name: str  # the loader's, if it came from one
    share: float  # of this replica in the whole batch

    @classmethod
    def of(cls, x: Any, y: Any, data_group: world.Group) -> "BatchInfo":
        weight = weights.current(data_group)
        if (
            weights.current(None).batch
            and not weight.batch
            and len(data_group.ranks) < world.size()
        ):
            raise ValueError(f"this dpl.DataLoader gives each stage other samples. {_ONE_BATCH}")
        alone = len(data_group.ranks) == 1 or not weight.total
        return cls(_count_rows(x, y), weight.batch, 1.0 if alone else weight.own / weight.total)

    def merged_with(self, earlier: "BatchInfo", ranks: tuple[int, int]) -> "BatchInfo":
        """Fills this one's gaps from the previous stage's. `ranks` are that stage's and this."""
        mine = BatchInfo(
            earlier.rows if self.rows is None else self.rows, self.name or earlier.name, self.share
        )
        if mine != earlier._replace(name=earlier.name or mine.name):
            sides = {ranks[0]: earlier._describe(), ranks[1]: mine._describe()}
            raise disagreement("two stages of a pipeline got different batches", sides, _ONE_BATCH)
        return mine

    def _describe(self) -> str:
        origin = f" of {self.name}" if self.name else ""
        return f"{self.rows} rows{origin}, with a share of {self.share:g}"

    def sizes(self, microbatches: int) -> list[int]:
        """Returns each microbatch's rows. None is empty, unless the batch is."""
        assert self.rows is not None
        return even_split(self.rows, max(1, min(microbatches, self.rows)))


def _count_rows(x: Any, y: Any) -> int | None:
    leaves = [leaf for leaf in _torch.tree_leaves((x, y)) if leaf is not None]
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"a pipeline's x and y must hold tensors, not a {type(leaf).__name__}")
    counts = {len(leaf) if leaf.dim() else None for leaf in leaves}
    if len(counts) > 1 or None in counts:
        raise ValueError(
            "a pipeline cuts x and y along dim 0, so all their tensors need the same length "
            f"there; their shapes are {', '.join(str(tuple(leaf.shape)) for leaf in leaves)}"
        )
    return next(iter(counts), None)


def split(values: Any, sizes: Sequence[int]) -> list[Any]:
    """Makes microbatches on this rank's device. A tensor given twice stays one tensor."""
    distinct = {id(leaf): leaf for leaf in _torch.tree_leaves(values) if leaf is not None}
    parts = {key: _cut(leaf.to(world.device()), sizes) for key, leaf in distinct.items()}

    def microbatch(index: int) -> Any:
        return _torch.tree_map_only(Tensor, lambda leaf: parts[id(leaf)][index], values)

    return [microbatch(index) for index in range(len(sizes))]


def _cut(tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    # Views would share a version, so a stage that works in place would break earlier backwards.
    return tensor.unsafe_split_with_sizes(sizes)


def join(outputs: Sequence[Any]) -> Any:
    joined: dict[tuple[int, ...], Tensor | None] = {}

    def join_leaves(*parts: Any) -> Tensor | None:
        if parts[0] is None:
            return None
        if not (isinstance(parts[0], Tensor) and parts[0].dim()):
            raise TypeError(
                "pipe(x) joins the last stage's outputs along dim 0, so they must be tensors with "
                "such a dimension. For a loss, call pipe(x, y)."
            )
        if (key := tuple(map(id, parts))) not in joined:
            joined[key] = torch.cat(parts)
        return joined[key]

    return _torch.tree_map(join_leaves, *outputs)
