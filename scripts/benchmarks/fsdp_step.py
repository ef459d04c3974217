"""FSDP2's step on Gloo and under dpl, sharded block by block, with fused kernels and clipping.

dpl-run -np 2 fsdp_step.py time WORKLOAD SYSTEM...
dpl-run -np 2 fsdp_step.py peak WORKLOAD SYSTEM       (each system needs a process of its own)
python fsdp_step.py hosts WORKLOAD                    (bytes between two hosts; needs root)

A system is one of step_time.py's, or `fsdp-gloo`, `fsdp-on-dpl` (the backend alone) or `fsdp-dpl`;
or, for a model that is a sequence of layers, `pipeline`.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil
import step_time
import timing
import torch.distributed as dist
import workloads
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from two_hosts import link_bytes
from workloads import MAX_GRAD_NORM, Workload

import dpl

BLOCKS = ("TransformerEncoderLayer", "GPT2Block")


def build_pipeline(workload: Workload) -> Callable[[], None]:
    """A stage to each rank, and a microbatch of what would be each rank's share."""
    layers, size = list(workload.model.children()), dpl.size()
    cuts = [round(len(layers) * stage / size) for stage in range(size + 1)]
    stages = [partial(copy.deepcopy, nn.Sequential(*layers[a:b])) for a, b in pairwise(cuts)]
    pipe = dpl.Pipeline(stages, lambda z, y: cross_entropy(z.mT, y), microbatches=size)
    optimizer = workload.optimizer(pipe.parameters(), fused=True)
    dpl.DistributedOptimizer(optimizer, pipe, max_grad_norm=MAX_GRAD_NORM)

    def step() -> None:
        optimizer.zero_grad()
        pipe.train_step(workload.inputs, workload.targets)
        optimizer.step()

    return step


def build(system: str, workload: Workload) -> Callable[[], None]:
    if system == "pipeline":
        return build_pipeline(workload)
    if not system.startswith("fsdp"):
        return step_time.build(f"{system}+fused", workload)
    timing.start_torch_distributed("lo" if dpl.local_size() == dpl.size() else "eth0")
    group = dist.group.WORLD if system == "fsdp-gloo" else dist.new_group(backend="dpl")
    mesh = DeviceMesh.from_group(group, dpl.device().type)
    model = copy.deepcopy(workload.model)
    for block in [each for each in model.modules() if type(each).__name__ in BLOCKS]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    parameters = list(model.parameters())
    optimizer = workload.optimizer(parameters, fused=True)
    loss_of = workload.loss_on(dpl.rank(), dpl.size(), dpl.device())
    if system == "fsdp-dpl":
        dpl.DistributedOptimizer(optimizer, model, max_grad_norm=MAX_GRAD_NORM)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model).backward()
        if system != "fsdp-dpl":
            nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()

    return step


def peak(system: str, workload: Workload) -> dict[str, float]:
    """Beyond what the process holds with the workload's own model, which stands for its loading."""
    count = sum(parameter.numel() for parameter in workload.model.parameters())
    rows = 2 * dpl.size()  # the same activations on each rank, however many there are
    workload.inputs, workload.targets = (
        each[:2].repeat(rows // 2, 1) for each in (workload.inputs, workload.targets)
    )
    build(system, workloads.transformer(64, 16))()  # pays for lazy imports
    for parameter in workload.model.parameters():
        parameter.data = parameter.data.clone()  # a mapped file would count only once it is read
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    step = build(system, workload)
    for _ in range(3):
        step()
    status = Path("/proc/self/status").read_text()
    most = int(status.partition("VmHWM:")[2].split()[0]) << 10
    return {"bytes per parameter": max(dpl.allgather_object(most - before)) / count}


def bytes_on_link(step: Callable[[], None]) -> int:
    step()
    dpl.barrier()
    before = link_bytes()
    dpl.barrier()
    step()
    dpl.barrier()
    return link_bytes() - before


def on_two_hosts(name: str) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
    from support.hosts import TwoHosts

    results = {}
    with tempfile.TemporaryDirectory() as folder, TwoHosts(folder) as hosts:
        for count in (1, 2):
            program = Path(__file__).resolve(), "bytes", name, "fsdp-gloo", "fsdp-dpl"
            done = hosts.dpl_run("-H", f"n1:{count},n2:{count}", "--cpu", *program, timeout=600)
            if done.returncode:
                sys.exit(done.stderr)
            results[f"{count}+{count}"] = json.loads(done.stdout.splitlines()[-1])
    print(json.dumps(results))


def main(task: str, name: str, *systems: str) -> None:
    if task == "hosts":
        return on_two_hosts(name)
    dpl.init()
    workload = workloads.load(name)
    if task == "peak":
        return timing.publish(peak(systems[0], workload))
    steps = {system: build(system, workload) for system in systems}
    if task == "bytes":
        return timing.publish({system: bytes_on_link(step) for system, step in steps.items()})
    timing.publish(timing.medians(steps, rounds=7 if name == "distilgpt2" else 15))


if __name__ == "__main__":
    main(*sys.argv[1:])
