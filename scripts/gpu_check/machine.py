"""Gets a machine ready for the parts: installs what it lacks, and finds its GPUs."""

import contextlib
import json
import os
import re
import shutil
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpu_check import commands, packages
from gpu_check.report import Report

_HERE = Path(__file__).parent
_PROBE_SECONDS = 300  # the first import of torch may come from a slow disk
_GPU_FIELDS = "name,driver_version,memory.total,compute_mode,mig.mode.current"
# A hang should end in dpl's own report, and leave time for more.
_DEFAULTS = {"DPL_MPI": "bundled", "NCCL_DEBUG": "WARN", "DPL_STALL_TIMEOUT": "40"}


class NotReady(Exception):
    """No part can run. The text says why."""


@dataclass
class Machine:
    bin: Path
    scratch: Path
    gpus: int
    variables: dict[str, str] = field(default_factory=dict)
    mocked: bool = False


def on_mocks() -> bool:
    """Is this running under scripts/mock-gpus?"""
    return "CUDA_MOCK" in os.environ


def prepare(scratch: Path, wheels: Path | None, report: Report) -> Machine:
    def needed(finished: commands.Finished, what: str) -> str:
        report.log(what, finished.log)
        if finished.status != 0:
            raise NotReady(f"{what} failed:\n{finished.log[-2000:]}")
        return finished.log

    def probe() -> Any:
        command = [environment.python, "-P", _HERE / "probe.py"]
        return last_json(needed(commands.run(command, _PROBE_SECONDS), "Importing torch"))

    if wheels and packages.is_stale(wheels):
        report.note(f"The dpl in {wheels} differs from this checkout: make the folder again.")
    if not _has_loopback():
        report.note("The ranks need the loopback interface, which is down: ip link set lo up")
    environment = packages.Environment(scratch / "venv", wheels)
    for finished in environment.install_dpl():
        needed(finished, "Installing")
    found = probe()
    # Without one of these, the parts that need it fail and the others still run.
    lacking = [] if "scikit-learn" in found["versions"] else ["scikit-learn"]
    if not any(name.startswith("cupy") for name in found["versions"]):
        lacking.append(f"cupy-cuda{(found['cuda'] or '12').partition('.')[0]}x>=14")
    for requirement in lacking:
        report.log("Installing", (finished := environment.install(requirement)).log)
        if finished.status != 0:
            report.note(f"Could not install {requirement}. A folder of wheels gets it by --with.")
    found = probe() if lacking else found
    report.facts |= found["versions"] | {"GPUs": ", ".join(found["gpus"]) or "none"}
    if tool := shutil.which("nvidia-smi"):
        query = [tool, f"--query-gpu={_GPU_FIELDS}", "--format=csv"]
        report.log("The driver", commands.run(query, 20).log)

    if not found["gpus"]:
        built = f"for CUDA {found['cuda']}" if found["cuda"] else "without CUDA"
        raise NotReady(
            f"torch, which is built {built}, can use no GPU here. Install one whose CUDA version "
            "the driver supports (see nvidia-smi), or name another Python in the variable PYTHON."
        )
    variables = {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
    return Machine(environment.python.parent, scratch, len(found["gpus"]), variables, on_mocks())


def _has_loopback() -> bool:
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), timeout=5).close()
    except OSError:
        return False
    return True


def last_json(log: str) -> Any:
    """Libraries print warnings around it. None if there is no such line."""
    for line in reversed(re.findall(r"^\{.*\}$", log, re.MULTILINE)):
        with contextlib.suppress(ValueError):
            return json.loads(line)
    return None
