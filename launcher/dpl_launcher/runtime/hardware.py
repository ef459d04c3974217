"""Finds the cores, GPUs and RDMA ports that this process may use, without loading CUDA."""

import glob
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

Core = list[int]  # the hardware threads of one physical core


class InstalledGpu(NamedTuple):
    uuid: str
    near_cpus: list[int]  # empty where the system does not tell
    model: str = ""


def usable_cores(sysfs: str = "/sys") -> list[Core]:
    """Returns the cores that this process may use.

    They are ordered by package, so that neighbours in the list share caches and memory.
    """
    cores: dict[tuple[int, str], Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = f"{sysfs}/devices/system/cpu/cpu{cpu}/topology"
        package = int(_read(f"{topology}/physical_package_id") or 0)
        siblings = _read(f"{topology}/thread_siblings_list") or str(cpu)
        cores.setdefault((package, siblings), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def packages() -> int:
    files = glob.glob("/sys/devices/system/cpu/cpu[0-9]*/topology/physical_package_id")
    return len(set(map(_read, files))) or 1


def cpu_quota(sysfs: str = "/sys") -> int | None:
    """Returns a container's limit in cores, which the affinity mask does not show."""
    cgroup = f"{sysfs}/fs/cgroup"
    words = _read(f"{cgroup}/cpu.max").split() or [
        _read(f"{cgroup}/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")
    ]
    return math.ceil(int(words[0]) / int(words[1])) if all(map(str.isdigit, words)) else None


def rdma_ports(sysfs: str = "/sys") -> list[str]:
    """Returns the active ports of InfiniBand, RoCE and EFA, by UCX's names such as mlx5_0:1."""
    states = sorted(glob.glob(f"{sysfs}/class/infiniband/*/ports/*/state"))
    return [":".join(path.split("/")[-4::2]) for path in states if "ACTIVE" in _read(path)]


def hides_all_gpus(environ: Mapping[str, str]) -> bool:
    return not environ.get("CUDA_VISIBLE_DEVICES", "unset").strip()


def visible_gpus(environ: Mapping[str, str], sysfs: str = "/sys") -> list[InstalledGpu]:
    """Returns the GPUs in the order in which CUDA will number them, as far as that can be known."""
    if hides_all_gpus(environ):
        return []
    installed = _installed_gpus(environ, sysfs)
    numbered = _in_cudas_order(installed, environ)
    mask = environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None or not installed:
        return numbered
    visible: list[InstalledGpu] = []
    for entry in map(str.strip, mask.split(",")):
        if entry.startswith("MIG-"):  # a process can use one MIG instance only
            return visible or [InstalledGpu(entry, [])]
        if entry.isdigit():
            matches = numbered[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for gpu in installed if entry and gpu.uuid.startswith(entry)]
        if len(matches) != 1 or matches[0] in visible:
            break  # CUDA stops at the first entry that it cannot use
        visible += matches
    return visible


def _in_cudas_order(
    installed: list[InstalledGpu], environ: Mapping[str, str]
) -> list[InstalledGpu]:
    """Returns the GPUs in CUDA's order, or placeholders if that is unknown.

    nvidia-smi goes by bus. CUDA puts the fastest model first, by a rule that only it knows.
    """
    alike = len({gpu.model for gpu in installed}) == 1
    if alike or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return installed
    return [InstalledGpu(f"number {number}", []) for number in range(len(installed))]


def _installed_gpus(environ: Mapping[str, str], sysfs: str) -> list[InstalledGpu]:
    tools = (os.path.join(folder, "nvidia-smi") for folder in os.get_exec_path(environ))
    tool = next((path for path in tools if os.access(path, os.X_OK)), None)
    if tool is None:
        return _device_files()

    import subprocess

    query = [tool, "--query-gpu=uuid,pci.bus_id,name", "--format=csv,noheader"]
    try:
        answer = subprocess.run(
            query, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20
        )
    except (OSError, subprocess.SubprocessError):
        return []
    if answer.returncode:  # no driver, as on login nodes, or one that was updated with no reboot
        return _device_files() if "version mismatch" in answer.stdout + answer.stderr else []
    gpus = []
    for line in answer.stdout.splitlines():
        uuid, _, rest = line.partition(",")
        bus, _, model = rest.partition(",")
        if uuid.startswith("GPU-"):
            address = bus.strip().lower()[-12:]  # sysfs has 4 digits of the domain, the tool 8
            near = _read(f"{sysfs}/bus/pci/devices/{address}/local_cpulist")
            gpus.append(InstalledGpu(uuid, _parse_cpu_list(near), model.strip()))
    return gpus


def _device_files() -> list[InstalledGpu]:
    return [InstalledGpu(device, []) for device in sorted(glob.glob("/dev/nvidia[0-9]*"))]


def _parse_cpu_list(text: str) -> list[int]:
    spans = (span.split("-") for span in text.split(",") if span)
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""
