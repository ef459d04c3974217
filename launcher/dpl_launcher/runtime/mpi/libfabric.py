"""Keeps the mpich wheel's libfabric from shadowing the site's.

Once a libfabric.so.1 is loaded, every later request for that name gets it, also that of NCCL's
network plug-in on EFA or Slingshot. But the wheel's has no CUDA support. So a rank loads copies, in
memory, of it and of libmpi, in which it has another name. MPICH talks through UCX, InfiniBand
included, and UCX's files are loaded from where they are.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from dpl_launcher.runtime.anonymous_file import anonymous_file

_NAME, _PRIVATE_NAME = b"libfabric.so.1\0", b"dplfabric.so.1\0"
_RUN_PATH = b"$ORIGIN:$ORIGIN/mpich\0"
_VARIABLE = "MPI4PY_LIBMPI"


@contextlib.contextmanager
def kept_private() -> Iterator[None]:
    """Makes an import of mpi4py.MPI load the renamed copies. Changes nothing for any other MPI."""
    library = os.environ.get(_VARIABLE, "")
    # MPICH can be told to use libfabric instead, whose providers ask for it by its own name.
    if not library or any(name.endswith("_CH4_NETMOD") for name in os.environ):
        yield
        return
    with contextlib.suppress(OSError):  # not the wheel, or code may not run from memory here
        os.environ[_VARIABLE] = _load_copies(Path(library))
    try:
        yield
    finally:
        os.environ[_VARIABLE] = library  # for child processes


def _load_copies(library: Path) -> str:
    """Loads renamed copies of libfabric and libmpi, and returns the path of libmpi's.

    The descriptors stay open, as those paths need them.
    """
    bundled = library.parent / "mpich"
    libfabric = (bundled / "libfabric.so.1").read_bytes()
    libmpi = library.read_bytes()
    if _RUN_PATH not in libmpi:
        return str(library)
    # A copy has no $ORIGIN, and no other path to that folder is sure to be short enough.
    run_path = f"/proc/self/fd/{os.open(bundled, os.O_RDONLY)}".encode()
    libmpi = libmpi.replace(_RUN_PATH, run_path.ljust(len(_RUN_PATH), b"\0"))
    _load("libfabric", libfabric.replace(_NAME, _PRIVATE_NAME))
    return _load("libmpi", libmpi.replace(_NAME, _PRIVATE_NAME))


def _load(label: str, image: bytes) -> str:
    descriptor = anonymous_file(label)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(image)
    path = f"/proc/self/fd/{descriptor}"
    ctypes.CDLL(path)
    return path
