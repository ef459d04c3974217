"""Outlines a checkpoint file without holding it in memory, in one process.

torch maps the file, and so reads its pickle alone. Each tensor's address then tells where it lies
in the file. Its values are read from there, since the map's pages would stay in the process.
"""

import mmap
import os
import struct
import sys
import zipfile
from pathlib import Path
from typing import IO, Any

from torch import Tensor, nn

from dpl.errors import DplError
from dpl.train.checkpoint import nested
from dpl.train.checkpoint.file_store import archive
from dpl.train.checkpoint.state import OWN_ENTRY
from dpl.train.checkpoint.stored import StoredTensor
from dpl.train.dtensors import is_dtensor, shard_of
from dpl.train.replicas.inventory import is_plain

Span = tuple[int, int]  # where some bytes begin, and how many they are
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip record: the lengths of the fields that follow


class CheckpointFile:
    """An open file whose checksums are right."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._from_gpu: set[int] = set()
        archive.check(path, file)
        records = _records(file)
        file.seek(0)  # on some systems, opening /dev/fd/N goes on from here
        mapped = None if records is None else self._parse_mapped()
        self.contents = mapped or archive.parse(path, file, self._from_gpu)
        found = (leaf for _, leaf in nested.leaves(self.contents) if _is_storable(leaf))
        storages = set(map(_memory_of, found))
        self._address = _address_of_map(storages, records) if mapped and records else None
        self._on_gpu, self._plain = (
            set(self.contents[OWN_ENTRY].get(key, ())) for key in ("on_gpu", "plain")
        )

    def _parse_mapped(self) -> dict[str, Any] | None:
        """None if torch fails in a way that may be the map's fault, as on some file systems."""
        # By its descriptor where possible, since a save may replace the file meanwhile.
        same = Path(f"/dev/fd/{self._file.fileno()}")
        try:
            return archive.parse(self._path, same if same.exists() else self._path, self._from_gpu)
        except DplError as error:
            if not isinstance(error.__cause__, RuntimeError):
                raise
            return None

    def outline(self, place: nested.Keys, value: Any) -> Any:
        """Returns the part of `contents` at that place, with a `StoredTensor` for each tensor."""
        return nested.map_leaves(self._described, value, place)

    def _described(self, keys: nested.Keys, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if is_dtensor(leaf):
            if shard_of(leaf).shape != leaf.shape:
                raise DplError(
                    f"{self._path} holds only rank 0's shard of "
                    f"{nested.describe(keys[0], keys[1:])}, since an earlier dpl saved it"
                )
            leaf = shard_of(leaf).detach()
        is_storable = _is_storable(leaf)
        on_gpu = keys in self._on_gpu or (is_storable and _memory_of(leaf)[0] in self._from_gpu)
        if self._address is None or not is_storable:
            return StoredTensor.holding(leaf, on_gpu=on_gpu, stays_plain=keys in self._plain)
        return StoredTensor(
            source=leaf.data_ptr() - self._address,
            shape=tuple(leaf.shape),
            dtype=leaf.dtype,
            strides=leaf.stride(),
            is_parameter=isinstance(leaf, nn.Parameter),
            requires_grad=leaf.requires_grad,
            attributes=vars(leaf) or None,
            on_gpu=on_gpu,
            stays_plain=keys in self._plain,
        )


def _is_storable(leaf: Any) -> bool:
    """Other tensors, such as sparse or quantized ones, travel whole, by pickling."""
    if type(leaf) not in (Tensor, nn.Parameter) or not is_plain(leaf):
        return False
    return bool(leaf.numel()) and not (leaf.is_conj() or leaf.is_neg())


def _memory_of(tensor: Tensor) -> Span:
    return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()


def _records(file: IO[bytes]) -> set[Span] | None:
    """Finds the data of the archive's records. None if it is compressed, or byte-swapped."""
    found = set()
    with zipfile.ZipFile(file) as zipped:
        for entry in zipped.infolist():
            is_order = os.path.basename(entry.filename) == "byteorder"
            if entry.compress_type or (is_order and zipped.read(entry) != sys.byteorder.encode()):
                return None
            file.seek(entry.header_offset)
            fields = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
            found.add((file.tell() + fields, entry.file_size))
    return found


def _address_of_map(storages: set[Span], records: set[Span]) -> int | None:
    """Finds the one address that puts every storage on a record. torch does not tell it."""
    lowest, length = min(storages, default=(0, -1))
    fitting = [
        address
        for address in (lowest - offset for offset, size in records if size == length)
        if address % mmap.PAGESIZE == 0
        and all((begin - address, size) in records for begin, size in storages)
    ]
    return fitting[0] if len(fitting) == 1 else None
