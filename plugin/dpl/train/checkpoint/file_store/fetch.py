"""Sends each rank the outlines of a file, and then the parts of its tensors that it asks for.

Rank 0 reads a piece once, however many ranks want it. So a replica is broadcast, a pipeline's stage
goes to that stage's ranks, and a shard to its owner.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from hashlib import blake2b
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from dpl import messages
from dpl.train.checkpoint import disk, generators, regions
from dpl.train.checkpoint.chunks import Chunk
from dpl.train.checkpoint.file_store import per_rank
from dpl.train.checkpoint.file_store.reading import CheckpointFile
from dpl.train.checkpoint.regions import Region
from dpl.train.checkpoint.state import OWN_ENTRY
from dpl.train.checkpoint.stored import Checkpoint, Saved, StoredTensor
from dpl.train.seams import hooks_of
from dpl.train.transfer import buffers
from dpl.train.transfer.transfers import Transfers

_ALIGNMENT = 16  # the size of the widest dtype


class _Outline(NamedTuple):
    """What all ranks are told of a file."""

    size: int
    objects: list[str]
    values: list[str]
    saved: dict[str, Saved]  # rank 0's
    parts: dict[str, per_rank.Part | None]  # rank 0's


class _Batch(NamedTuple):
    ranks: list[int]
    pieces: list[tuple[Region, int]]  # each with its place in the buffer
    length: int


@contextmanager
def opened(
    transfers: Transfers, path: Path, names: Collection[str], missing_ok: bool
) -> Iterator[Checkpoint | None]:
    """Collective: outlines the objects with these names, and all plain values."""
    file: FileIO | None = None
    for_each: list[bytes] = []

    def read() -> _Outline | None:
        nonlocal file
        try:
            file = cleanup.enter_context(path.open("rb", buffering=0))
        except FileNotFoundError:
            disk.refuse_dangling_link(path)
            if missing_ok:
                return None
            raise
        return _outline(CheckpointFile(path, file), names, transfers.size, for_each)

    with ExitStack() as cleanup:
        if (outline := transfers.on_first(read)) is None:
            yield None
        else:
            own = messages.loads(transfers.scatter(for_each))
            yield _FileCheckpoint(transfers, path, file, outline, *own)


def _outline(
    file: CheckpointFile, names: Collection[str], size: int, for_each: list[bytes]
) -> _Outline:
    """Adds each rank's own generators and parts to `for_each`, packed."""
    contents = dict(file.contents)
    record = contents.pop(OWN_ENTRY)
    values = [name for name in contents if name not in record["objects"]]
    wanted = [name for name in contents if name in names or name in values]
    local = {name: parts for name, parts in record.get("local", {}).items() if name in wanted}
    local = file.outline((OWN_ENTRY, "local"), local)
    saved = {
        name: Saved(
            file.outline((name,), contents[name]),
            needs_same_ranks=per_rank.first_that_needs_same_ranks(name, local.get(name, ())),
            optimizer=record.get("optimizers", {}).get(name),
        )
        for name in wanted
    }

    def parts_of(rank: int) -> dict[str, per_rank.Part | None]:
        return {name: parts[rank] for name, parts in local.items()}

    for rank in range(size):
        owner = rank if rank < len(record["random"]) else 0
        for_each.append(messages.dumps((owner, record["random"][owner], parts_of(owner))))
    return _Outline(len(record["random"]), record["objects"], values, saved, parts_of(0))


class _FileCheckpoint(Checkpoint):
    def __init__(
        self,
        transfers: Transfers,
        path: Path,
        file: FileIO | None,
        outline: _Outline,
        owner: int,
        states: generators.States,
        parts: dict[str, per_rank.Part | None],
    ) -> None:
        self.path, self._transfers, self._file, self._outline = path, transfers, file, outline
        self.size, self.objects, self.values = outline[:3]
        self._generators, self._parts = (owner, states), parts

    def saved(self, name: str, target: Any) -> Saved:
        first, own = self._outline.saved[name], self._parts.get(name)
        state = per_rank.state_for(first.outline, self._outline.parts.get(name), own)
        if isinstance(target, Optimizer) and (select := hooks_of(target).select):
            state = select(state)
        return first._replace(outline=state, own_keys=(own or {}).get("entries", ()))

    def generators(self) -> tuple[int, generators.States]:
        return self._generators

    def read(self, wanted: Iterable[tuple[Chunk, StoredTensor]]) -> None:
        transfers, targets = self._transfers, _by_piece(wanted)
        listing = messages.dumps(list(targets))
        alike = transfers.compare(blake2b(listing).digest() if targets else None)
        groups = [list(ranks) for digest, ranks in alike.items() if digest]
        if not groups:
            return
        speaks = any(ranks[0] == transfers.rank for ranks in groups)
        batches = _batches(groups, transfers.gather(listing if speaks else b""))
        buffer = buffers.new_buffer(buffers.BUFFER_BYTES)

        def slot(piece: Region, place: int) -> Tensor:
            return buffer[place : place + piece.nbytes].view(piece.dtype).view(piece.shape)

        def read_next() -> _Batch | None:
            assert self._file is not None
            batch = next(batches, None)
            for piece, place in batch.pieces if batch else ():
                regions.read(self._file, piece, slot(piece, place))
            return batch

        while batch := transfers.on_first(read_next):
            transfers.copy(buffer[: batch.length], 0, batch.ranks)
            for piece, place in batch.pieces if transfers.rank in batch.ranks else ():
                for target in targets[piece]:
                    target.copy_(slot(piece, place))


def _by_piece(wanted: Iterable[tuple[Chunk, StoredTensor]]) -> dict[Region, list[Tensor]]:
    """Cuts what is wanted into pieces of the file, each with the tensors that it is to fill."""
    targets = defaultdict(list)
    for (offsets, values), stored in wanted:
        assert stored.shape is not None and stored.strides is not None
        whole = Region(stored.source, stored.shape, stored.strides, stored.dtype)
        for piece, part in regions.pieces(whole.box(offsets, values.shape), values):
            targets[piece].append(part)
    return targets


def _batches(groups: Sequence[list[int]], listings: Sequence[bytes]) -> Iterator[_Batch]:
    """Packs together the pieces that go to the same ranks. Each group's ranks want the same."""
    takers: dict[Region, list[int]] = defaultdict(list)
    for number, ranks in enumerate(groups):
        for piece in messages.loads(listings[ranks[0]]):
            takers[piece].append(number)
    by_takers: dict[tuple[int, ...], list[Region]] = defaultdict(list)
    for piece, numbers in takers.items():
        by_takers[tuple(numbers)].append(piece)
    for members, pieces in by_takers.items():
        ranks = sorted(rank for number in members for rank in groups[number])
        placed: list[tuple[Region, int]] = []
        end = 0
        for piece in pieces:
            place = end + -end % _ALIGNMENT
            if place + piece.nbytes > buffers.BUFFER_BYTES:
                yield _Batch(ranks, placed, end)
                placed, place = [], 0
            placed.append((piece, place))
            end = place + piece.nbytes
        yield _Batch(ranks, placed, end)
