"""Writes through torch.distributed.checkpoint, with no process group."""

import dataclasses
import io
import math
import pickle
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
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
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import WriteResult

from dpl import _torch
from dpl.comm import tensors
from dpl.errors import DplError
from dpl.train.checkpoint import chunks, disk, encoding
from dpl.train.checkpoint.chunks import Chunk, Chunked
from dpl.train.checkpoint.folder_store import folder
from dpl.train.checkpoint.folder_store.division import Item
from dpl.train.checkpoint.folder_store.folder import METADATA, Checksum, Manifest
from dpl.train.checkpoint.nested import Keys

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


def unpickle(path: Path) -> Any:
    return _Unpickler(io.BytesIO(path.read_bytes())).load()


class _Writer(FileSystemWriter):
    def __init__(self, path: Path) -> None:
        # torch would sync a file before it has flushed it, and would start CUDA on this thread.
        super().__init__(path, sync_files=False, per_thread_copy_ahead=0)

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # torch's holds the path, whose pickle depends on Python's version


class _Source(DefaultSavePlanner):
    def __init__(self, values: Mapping[MetadataIndex, Any]) -> None:
        self._values = values

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        """Chunks are stored in row-major order, which lets a reader take just a part of one."""
        value = self._values[write_item.index]
        return tensors.plain(value.values) if isinstance(value, Chunk) else encoding.as_bytes(value)


def write(draft: Path, rank: int, portion: Sequence[Item]) -> bytes:
    """Writes a rank's file. Returns its receipt: what `finish` needs to know of it."""
    values: dict[MetadataIndex, Any] = {}
    planned: dict[MetadataIndex, tuple[WriteItem, dict[str, Keys]]] = {}
    for places, value, _ in portion:
        key = next(iter(places))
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
    writer = _Writer(draft)
    # The writer names a file after its plan's position.
    plans = [*[SavePlan([])] * rank, SavePlan([item for item, _ in planned.values()])]
    plan = writer.prepare_global_plan(plans)[rank]
    with _syncing_meanwhile(draft / f"__{rank}_0.distcp"):
        results = writer.write_data(plan, _Source(values)).wait()
        files = {result.storage_data.relative_path for result in results}
        sums = {name: tuple(folder.checksum_of(draft / name)) for name in files}
    for name in files:
        disk.sync(draft / name)
    trained = (
        each.value for each in portion if each.is_trained and isinstance(each.value, Chunked)
    )
    is_finite = all(chunks.is_finite(chunk.values) for each in trained for chunk in each.chunks)
    written = [(planned[r.index][1], planned[r.index][0].tensor_data, r) for r in results]
    return pickle.dumps((written, sums, is_finite))


@contextmanager
def _syncing_meanwhile(path: Path) -> Iterator[None]:
    """Keeps the disk at work while a file is being written, so that little is left to sync."""
    is_over, errors = threading.Event(), list[OSError]()

    def keep_syncing() -> None:
        try:
            while not is_over.wait(0.05):
                with suppress(FileNotFoundError):
                    disk.sync(path)
        except OSError as error:  # the system reports a failed write only once
            errors.append(error)

    thread = threading.Thread(target=keep_syncing, name="dpl-sync", daemon=True)
    with suppress(RuntimeError):  # Python 3.12 starts no thread at exit
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        if thread.is_alive():
            thread.join()
    if errors:
        raise errors[0]


def finish(draft: Path, receipts: Iterable[Path]) -> Manifest:
    """Writes the metadata, unless something is missing."""
    forms: dict[str, Any] = {}
    places: dict[str, Keys] = {}
    results: dict[MetadataIndex, WriteResult] = {}
    files: dict[str, Checksum] = {}
    is_finite = True
    for written, sums, is_finite_there in map(unpickle, receipts):
        files |= {name: Checksum(*each) for name, each in sums.items()}
        is_finite &= is_finite_there
        for several, form, result in written:
            for key, place in several.items():  # which share one copy, as tied weights do
                if places.setdefault(key, place) != place:
                    raise DplError(f"{places[key]} and {place} would both be stored as {key!r}")
                if (index := MetadataIndex(key, result.index.offset)) in results:
                    continue
                is_same = index == result.index
                results[index] = result if is_same else dataclasses.replace(result, index=index)
                if form is None:
                    forms[key] = BytesStorageMetadata()
                else:
                    whole = TensorStorageMetadata(form.properties, form.size, [])
                    forms.setdefault(key, whole).chunks.append(form.chunk)
    for key, form in forms.items():
        is_tensor = isinstance(form, TensorStorageMetadata)
        if is_tensor and sum(math.prod(c.sizes) for c in form.chunks) != math.prod(form.size):
            raise DplError(
                f"the ranks' parts of {key} do not make up the whole. Change them alike on all "
                "ranks, or declare what is one rank's own with dpl.local()"
            )
    _Writer(draft).finish(Metadata(forms, planner_data=places), [list(results.values())])
    disk.sync(draft / METADATA)
    return Manifest(files | {METADATA: folder.checksum_of(draft / METADATA)}, finite=is_finite)
