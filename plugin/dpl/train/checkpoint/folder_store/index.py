"""Lists what a checkpoint in a folder holds for one rank, and reads its leaves and chunks."""

import io
import pickle
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dpl.errors import DplError
from dpl.messages.arrays import CPU, load_tensors
from dpl.train.checkpoint import chunks, nested, regions
from dpl.train.checkpoint.chunks import Chunk, Shape
from dpl.train.checkpoint.folder_store import storage
from dpl.train.checkpoint.folder_store.division import OUTLINE, key_of, own_place
from dpl.train.checkpoint.folder_store.folder import METADATA, Damaged, Manifest
from dpl.train.checkpoint.nested import Keys
from dpl.train.checkpoint.state import OWN_ENTRY
from dpl.train.checkpoint.stored import StoredTensor

_VALUES_RECORD = b"/data/0"  # the end of the name under which torch.save keeps a tensor's values
_HEAD_BYTES = 1024


class StoredEntry(NamedTuple):
    """What a checkpoint holds of one `state.StateEntry`."""

    outline: Any
    is_own: bool = False
    needs_same_ranks: bool = False


class _Extent(NamedTuple):
    """Where torch has put one leaf or one chunk, as an archive of `torch.save`."""

    file: str
    offset: int
    length: int


class Index:
    def __init__(self, path: Path, manifest: Manifest, rank: int) -> None:
        self.path, self.manifest, self.rank = path, manifest, rank
        self._sources: dict[_Extent, str] = {}
        try:
            metadata = storage.unpickle(path / METADATA)
            self._forms = metadata.state_dict_metadata
            self.places: dict[str, Keys] = {key: metadata.planner_data[key] for key in self._forms}
            self._extents = {
                (index.fqn, index.offset): _Extent(each.relative_path, each.offset, each.length)
                for index, each in metadata.storage_data.items()
            }
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise Damaged(f"its {METADATA} cannot be used: {error}") from None
        if unlisted := {each.file for each in self._extents.values()} - manifest.files.keys():
            raise Damaged(f"{min(unlisted)} is not among its files")
        owners = (each[2] for each in self.places.values() if each[:2] == (OWN_ENTRY, "ranks"))
        self.ranks = sorted(map(int, set(owners)))  # those that took part in the save

    def leaf(self, place: Keys, gpu: Any = CPU) -> Any:
        """Reads a leaf that is not stored in chunks."""
        return self._load(key_of(place), None, gpu)

    def _load(self, key: str, offsets: Shape | None, gpu: Any = CPU) -> Any:
        extent = self._extents[key, offsets]
        with (self.path / extent.file).open("rb") as file:
            file.seek(extent.offset)
            data = io.BytesIO(file.read(extent.length))
        try:
            return load_tensors(data, gpu)
        except pickle.UnpicklingError:
            raise DplError(f"{key} in {self.path} is not safe to load") from None

    def stored(self, key: str, **facts: Any) -> StoredTensor | None:
        """None unless the leaf is stored in chunks."""
        if not isinstance(form := self._forms[key], TensorStorageMetadata):
            return None
        # Tied tensors have the same chunks, and so get the same source.
        first = self._extents[key, form.chunks[0].offsets]
        source = self._sources.setdefault(first, key)
        return StoredTensor(source, tuple(form.size), form.properties.dtype, **facts)

    def records(self, is_own: bool) -> dict[Keys, StoredEntry]:
        """Returns this rank's own entries, or those that are for all, by their places."""
        own = own_place(self.rank) + OUTLINE
        places = (p for p in self.places.values() if (p == own if is_own else p[:2] == OUTLINE))
        return {
            place: StoredEntry(self._filled(skeleton, tensors), *marks)
            for each in sorted(places)
            for place, skeleton, tensors, *marks in self.leaf(each)
        }

    def _filled(self, skeleton: Any, tensors: dict[Keys, tuple[str, dict[str, Any]]]) -> Any:
        def fill(keys: Keys, leaf: Any) -> Any:
            if keys not in tensors:
                return leaf
            key, facts = tensors[keys]
            return self.stored(key, **facts) or StoredTensor.holding(self.leaf((key,)), **facts)

        return nested.map_leaves(fill, skeleton) if tensors else skeleton

    def read(self, wanted: Iterable[tuple[Chunk, StoredTensor]]) -> None:
        """Fills each chunk from the stored chunks that it overlaps."""
        by_file: dict[str, list[Any]] = defaultdict(list)
        for chunk, source in wanted:
            for stored in self._forms[source.source].chunks:
                for inside, target in _overlap(chunk, stored.offsets, stored.sizes):
                    extent = self._extents[source.source, stored.offsets]
                    by_file[extent.file].append((extent, source, stored, inside, target))
        for name, reads in by_file.items():
            with (self.path / name).open("rb", buffering=0) as file:
                for extent, source, stored, inside, target in sorted(reads, key=lambda r: r[0]):
                    # Version 1 has not always stored a chunk in row-major order.
                    if self.manifest.version > 1 and (begin := _values_in(file, extent)):
                        strides = regions.row_major(stored.sizes)
                        whole = regions.Region(begin, stored.sizes, strides, source.dtype)
                        regions.read(file, whole.box(inside, target.shape), target)
                    else:
                        values = self._load(source.source, stored.offsets)
                        target.copy_(chunks.within(values, inside, target.shape))


def _overlap(
    chunk: Chunk, offsets: Sequence[int], sizes: Sequence[int]
) -> Iterator[tuple[list[int], Tensor]]:
    """Yields the chunk's part of a box, if it has one, after that part's offsets in the box."""
    in_box, in_chunk, lengths = [], [], []
    for at, size, own, length in zip(
        offsets, sizes, chunk.offsets, chunk.values.shape, strict=True
    ):
        begin, end = max(at, own), min(at + size, own + length)
        if begin >= end:
            return
        in_box.append(begin - at)
        in_chunk.append(begin - own)
        lengths.append(end - begin)
    yield in_box, chunks.within(chunk.values, in_chunk, lengths)


def _values_in(file: io.FileIO, extent: _Extent) -> int | None:
    """Finds a tensor's bytes in its archive, which spares torch.load's copy and its unpickling.

    None if the archive does not begin as expected, or has another byte order.
    """
    file.seek(extent.offset)
    head = file.read(min(_HEAD_BYTES, extent.length))
    name = head.find(_VALUES_RECORD)
    record = head.rfind(b"PK\x03\x04", 0, max(name, 0))
    if record < 0 or sys.byteorder.encode() not in head[:record]:
        return None
    compression, name_length, extra_length = struct.unpack_from("<8xH16xHH", head, record)
    if compression or record + 30 + name_length != name + len(_VALUES_RECORD):
        return None
    return int(extent.offset + record + 30 + name_length + extra_length)
