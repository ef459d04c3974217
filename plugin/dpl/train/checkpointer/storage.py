"""Writes and reads through torch.distributed.checkpoint, with no process group.

Importing that package takes a second, so other modules import this one only when they need it.
"""

import dataclasses
import io
import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from dpl import _torch
from dpl.errors import DplError
from dpl.messages.arrays import CPU, load_tensors
from dpl.train.checkpointer import folder, trees
from dpl.train.checkpointer.chunks import Chunk, Chunked
from dpl.train.checkpointer.division import Portion
from dpl.train.checkpointer.folder import METADATA, Damaged, Seal
from dpl.train.checkpointer.trees import Place, key_of

# All that `.metadata` and the receipts are made of, besides torch's dtypes.
_SAFE_TO_UNPICKLE = {
    "torch.Size",
    *_torch.PICKLED_IN_CHECKPOINTS,
    *(
        f"torch.distributed.checkpoint.{name}"
        for name in (
            *("metadata.Metadata", "metadata.MetadataIndex", "metadata.StorageMeta"),
            *("metadata.BytesStorageMetadata", "metadata.TensorStorageMetadata"),
            *("metadata.ChunkStorageMetadata", "metadata.TensorProperties"),
            *("planner.TensorWriteData", "storage.WriteResult"),
        )
    ),
}


class _Unpickler(pickle.Unpickler):
    """torch's own reader would run whatever the file names."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if "." in name or not (is_dtype or f"{module}.{name}" in _SAFE_TO_UNPICKLE):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not safe to load")
        return super().find_class(module, name)


def _unpickle(path: Path) -> Any:
    return _Unpickler(io.BytesIO(path.read_bytes())).load()


class _Writer(FileSystemWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(path, per_thread_copy_ahead=0)  # or it would start CUDA on this thread

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # torch's holds the path, whose pickle depends on Python's version


class _Source(DefaultSavePlanner):
    def __init__(self, values: Mapping[MetadataIndex, Any]) -> None:
        self._values = values

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        value = self._values[write_item.index]
        return value.values if isinstance(value, Chunk) else trees.encode(value)


def write(partial: Path, rank: int, portion: Portion) -> bytes:
    """Writes a rank's file. Returns its receipt: what `finish` needs to know of it."""
    values: dict[MetadataIndex, Any] = {}
    planned: dict[MetadataIndex, tuple[WriteItem, list[Place]]] = {}
    for places, value in portion.items:
        key = key_of(places[0])
        if not isinstance(value, Chunked):
            values[index := MetadataIndex(key)] = value
            planned[index] = WriteItem(index, WriteItemType.BYTE_IO), places
            continue
        for chunk in value.chunks:
            values[index := MetadataIndex(key, chunk.offsets)] = chunk
            box = ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.values.shape)
            form = TensorWriteData(
                box, TensorProperties(chunk.values.dtype), torch.Size(value.shape)
            )
            planned[index] = WriteItem(index, WriteItemType.SHARD, tensor_data=form), places
    writer = _Writer(partial)
    # The writer names a file after its plan's position.
    plans = [*[SavePlan([])] * rank, SavePlan([item for item, _ in planned.values()])]
    results = writer.write_data(writer.prepare_global_plan(plans)[rank], _Source(values)).wait()
    files = {result.storage_data.relative_path for result in results}
    seals = {name: tuple(folder.seal_of(partial / name)) for name in files}
    written = [(planned[r.index][1], planned[r.index][0].tensor_data, r) for r in results]
    return pickle.dumps((written, seals, portion.digests))


def finish(partial: Path, receipts: Iterable[Path]) -> dict[str, Seal]:
    """Writes the metadata, unless something is missing. Returns the seals of all files."""
    forms: dict[str, Any] = {}
    places: dict[str, Place] = {}
    results: dict[MetadataIndex, WriteResult] = {}
    seals: dict[str, Seal] = {}
    digests: dict[str, int] = {}
    for written, own_seals, own_digests in map(_unpickle, receipts):
        seals |= {name: Seal(*seal) for name, seal in own_seals.items()}
        if any(digests.setdefault(key, each) != each for key, each in own_digests.items()):
            raise DplError("the replicas do not hold the same tensors. " + _DECLARE)
        # Several places may share one copy, as tied weights do.
        for place, form, result in ((p, f, r) for several, f, r in written for p in several):
            index = MetadataIndex(key := key_of(place), result.index.offset)
            if places.setdefault(key, place) != place:
                raise DplError(f"{places[key]} and {place} would both be stored as {key!r}")
            if index in results:
                continue
            results[index] = dataclasses.replace(result, index=index)
            if form is None:
                forms[key] = BytesStorageMetadata()
            else:
                whole = TensorStorageMetadata(form.properties, form.size, [])
                forms.setdefault(key, whole).chunks.append(form.chunk)
    for key, form in forms.items():
        is_tensor = isinstance(form, TensorStorageMetadata)
        if is_tensor and sum(math.prod(c.sizes) for c in form.chunks) != math.prod(form.size):
            raise DplError(f"the ranks' parts of {key} do not make up the whole. " + _DECLARE)
    _Writer(partial).finish(Metadata(forms, planner_data=places), [list(results.values())])
    return seals | {METADATA: folder.seal_of(partial / METADATA)}


_DECLARE = "Change them alike on all ranks, or declare what is one rank's own with dpl.local()"


class Stored(NamedTuple):
    """A leaf in the checkpoint. Only tensors have a shape."""

    key: str
    shape: tuple[int, ...] | None
    dtype: torch.dtype | None


class _Targets(DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, Chunked], gpu: torch.device) -> None:
        self._tensors, self._gpu = tensors, gpu
        self.leaves: dict[str, Any] = {}

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        try:
            self.leaves[key] = load_tensors(value, self._gpu)
        except pickle.UnpicklingError:
            raise DplError(f"the checkpoint's {key} is not safe to load") from None

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        index = read_item.dest_index
        assert index.index is not None
        box = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        values = self._tensors[index.fqn].chunks[index.index].values
        part: Tensor = values[tuple(slice(begin, begin + length) for begin, length in box)]
        return part


class Archive:
    """A checkpoint that is open for reading. `tree` nests its `Stored` leaves in dicts."""

    def __init__(self, checkpoint: Path, seals: Mapping[str, Seal]) -> None:
        self.tree: dict[Any, Any] = {}
        self._reader = FileSystemReader(checkpoint)
        try:
            metadata = _unpickle(checkpoint / METADATA)
            self._forms = metadata.state_dict_metadata
            for key, form in self._forms.items():
                *branches, last = metadata.planner_data[key]
                node = self.tree
                for branch in branches:
                    node = node.setdefault(branch, {})
                if isinstance(form, TensorStorageMetadata):
                    node[last] = Stored(key, tuple(form.size), form.properties.dtype)
                else:
                    node[last] = Stored(key, None, None)
            files = {each.relative_path for each in metadata.storage_data.values()}
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise Damaged(f"its {METADATA} cannot be used: {error}") from None
        if unlisted := files - seals.keys():
            raise Damaged(f"{min(unlisted)} is not among its files")
        self._reader.set_up_storage_reader(metadata, False)

    def read(
        self, tensors: Mapping[str, Chunked], leaves: Sequence[str] = (), gpu: torch.device = CPU
    ) -> dict[str, Any]:
        """Fills the tensors' chunks, and returns the other leaves. Both go by key.

        Tensors inside those leaves come to the device `gpu`, if they were saved from a GPU.
        """
        none = torch.Size([0])
        items = [
            ReadItem(LoadItemType.BYTE_IO, index, none, index, none, none)
            for index in map(MetadataIndex, leaves)
        ]
        for key, (shape, chunks) in tensors.items():
            wanted = [
                ChunkStorageMetadata(torch.Size(offsets), values.shape)
                for offsets, values in chunks
            ]
            if math.prod(shape):
                items += create_read_items_for_chunk_list(key, self._forms[key], wanted)
        self._reader.read_data(LoadPlan(items), targets := _Targets(tensors, gpu)).wait()
        return targets.leaves
