"""Makes the folder of wheels, and installs dpl on top of this Python without changing it."""

import configparser
import contextlib
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from gpu_check import ROOT, commands

# The machine's own are what is being checked. They are also far too large for the folder.
_KEPT = ("torch", "numpy", "cupy")
# Installed even if the machine has them: its mpi4py may be built for one particular MPI.
_MPI = ("mpich", "mpi4py")
_TOOLS = ("hypothesis", "pytest>=9", "tqdm")
_PIP = ("-m", "pip", "--disable-pip-version-check", "--quiet")
_PIP_SECONDS = 1800  # it may have to download torch


def requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return [*setup["options"]["install_requires"].strip().splitlines(), *_TOOLS]


@contextlib.contextmanager
def _source() -> Iterator[Path]:
    """A copy. pip builds in place, and the egg-info left there would make torch look for dpl."""
    unneeded = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.so", "*.whl")
    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copytree(ROOT, Path(folder, "dpl"), symlinks=True, ignore=unneeded)


def make_wheels(folder: Path, python_version: str | None, more: Sequence[str]) -> None:
    small = [line for line in requirements() if not line.startswith(_KEPT)]
    target = ["--python-version", python_version] if python_version else []
    with _source() as source:
        for arguments in (
            ["wheel", "--no-deps", "--wheel-dir", str(folder), str(source)],
            ["download", "--only-binary=:all:", *target, "--dest", str(folder), *small, *more],
        ):
            subprocess.run([sys.executable, *_PIP, *arguments], check=True)


def _wheel_in(folder: Path) -> Path:
    return max(folder.glob("dpl-*.whl"), key=os.path.getmtime)


def is_stale(folder: Path) -> bool:
    """Does the folder's dpl differ from the checkout, whose tests will run against it?"""
    sources = {
        path.relative_to(ROOT / top).as_posix(): path.read_bytes()
        for top in ("plugin", "launcher")
        for path in (ROOT / top).rglob("*.py")
    }
    with zipfile.ZipFile(_wheel_in(folder)) as wheel:
        packed = {name: wheel.read(name) for name in wheel.namelist()}
    return not sources.items() <= packed.items()


class Environment:
    """A venv that also sees the packages of this Python, which may be a venv itself."""

    def __init__(self, folder: Path, wheels: Path | None) -> None:
        self.folder, self.python = folder, folder / "bin/python"
        self._wheels, self._constraints = wheels, folder / "constraints.txt"
        venv.create(folder, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
        borrowed = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
        lines = [f"site.addsitedir({each!r})" for each in borrowed + site.getsitepackages()]
        lines.append(f"site.PREFIXES.append({sys.prefix!r})")  # where CuPy looks for CUDA
        own = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
        Path(own, "borrowed.pth").write_text(f"import site; {'; '.join(lines)}\n")
        self._kept = {
            each.name: each.version
            for each in reversed(list(metadata.distributions()))  # the first on the path counts
            if (each.name or "").partition("-cuda")[0] in _KEPT
        }
        self._constraints.write_text("".join(f"{n}=={v}\n" for n, v in self._kept.items()))

    def install(self, *arguments: str | Path) -> commands.Finished:
        source = ["--no-index", "--find-links", str(self._wheels)] if self._wheels else []
        options = ["--constraint", str(self._constraints), *source]
        return commands.run([self.python, *_PIP, "install", *options, *arguments], _PIP_SECONDS)

    def install_dpl(self) -> Iterator[commands.Finished]:
        mpi = [line for line in requirements() if line.startswith(_MPI)]
        with contextlib.nullcontext(_wheel_in(self._wheels)) if self._wheels else _source() as dpl:
            yield self.install("--ignore-installed", "--no-deps", dpl, *mpi)
        # Asked for a torch that is there, pip would also correct the versions of its libraries.
        rest = [line for line in requirements() if not line.startswith(tuple(self._kept))]
        yield self.install("--no-warn-conflicts", *rest)
