"""Reads a checkpoint file without holding it in memory, in one process.

torch maps the file, and so reads its pickle alone. Each tensor's address then tells where it lies
in the file. Its values are read from there, since the map's pages would stay in the process.
"""

import errno
import mmap
import os
import struct
import sys
import zipfile
from pathlib import Path
from typing import IO, Any

from torch import Tensor, nn

from dpl.errors import DplError
from dpl.train.checkpoint import file_format, nested, transfer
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
        file_format.check(path, file)
        records = _records(file)
        file.seek(0)  # on some systems, opening /dev/fd/N goes on from here
        mapped = None if records is None else self._parse_mapped()
        self.contents = mapped or file_format.parse(path, file, self._from_gpu)
        found = (leaf for _, leaf in nested.leaves(self.contents) if _is_storable(leaf))
        storages = set(map(_memory_of, found))
        self._address = _address_of_map(storages, records) if mapped and records else None

    def _parse_mapped(self) -> dict[str, Any] | None:
        """None if torch fails in a way that may be the map's fault, as on some file systems."""
        # By its descriptor where possible, since a save may replace the file meanwhile.
        same = Path(f"/dev/fd/{self._file.fileno()}")
        try:
            return file_format.parse(
                self._path, same if same.exists() else self._path, self._from_gpu
            )
        except DplError as error:
            if not isinstance(error.__cause__, RuntimeError):
                raise
            return None

    def outline(self, name: str, value: Any) -> Any:
        """Returns a part of `contents` with a `StoredTensor` in the place of each plain tensor."""

        def replace(keys: nested.Keys, leaf: Any) -> Any:
            if is_dtensor(leaf):
                if shard_of(leaf).shape != leaf.shape:
                    raise DplError(
                        f"{self._path} holds only rank 0's shard of {nested.describe(name, keys)}, "
                        "since an earlier dpl saved it"
                    )
                return shard_of(leaf).detach()
            if self._address is None or not _is_storable(leaf):
                return leaf
            on_gpu = leaf.untyped_storage().data_ptr() in self._from_gpu
            return StoredTensor.of(leaf, leaf.data_ptr() - self._address, on_gpu)

        return nested.map_leaves(replace, value)

    def read(self, piece: StoredTensor, out: Tensor) -> None:
        """Fills a buffer with the piece's elements, in row-major order."""
        values = out.view(piece.dtype).view(piece.shape)
        dims = zip(piece.shape, piece.strides, values.stride(), strict=True)
        in_order = all(length == 1 or stride == wanted for length, stride, wanted in dims)
        run = out if in_order else transfer.new_buffer(piece.extent().nbytes)
        self._file.seek(piece.offset)
        if self._file.readinto(run.numpy()) != len(run):  # type: ignore[attr-defined]
            raise OSError(errno.EIO, "the checkpoint has shrunk while loading", str(self._path))
        if not in_order:
            values.copy_(run.view(piece.dtype).as_strided(piece.shape, piece.strides))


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
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            is_order = os.path.basename(entry.filename) == "byteorder"
            if entry.compress_type or (is_order and archive.read(entry) != sys.byteorder.encode()):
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
