"""Times contenders side by side. Machines are noisy, so only ratios within one run count."""

import json
import os
import statistics
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed
from torch.autograd import graph

import dpl
from dpl.replacing import replaced


def wait_for_device() -> None:
    if dpl.device().type == "cuda":
        torch.cuda.synchronize()


def line_up() -> None:
    """Collective: lets all ranks start together, on idle devices."""
    wait_for_device()
    dpl.barrier()


def _seconds_per_call(work: Callable[[], object], calls: int) -> float:
    """Of the slowest rank."""
    line_up()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait_for_device()
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    return dpl.allreduce(elapsed, "max").item() / calls


def medians(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 15, seconds: float = 0.15
) -> dict[str, float]:
    """Collective: seconds per call. In each round every contender runs for about `seconds`."""
    calls = {}
    for name, work in contenders.items():
        _seconds_per_call(work, 3)
        calls[name] = max(1, round(seconds / _seconds_per_call(work, 2)))
    return in_turns(contenders, calls, rounds)


def in_turns(
    contenders: Mapping[str, Callable[[], object]], calls: Mapping[str, int], rounds: int
) -> dict[str, float]:
    """Collective: the median seconds per call, with no warming up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(contenders, rounds):
        samples[name].append(_seconds_per_call(contenders[name], calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def turns(names: Collection[str], rounds: int) -> Iterator[str]:
    """Back and forth, so that no contender always inherits the same one's caches."""
    for number in range(rounds):
        yield from reversed(list(names)) if number % 2 else names


def as_peer(step: Callable[[], None]) -> Callable[[], None]:
    """Spares a contender what dpl, elsewhere in the same process, adds to every backward()."""

    def plain_step() -> None:
        with replaced(torch.autograd, _engine_run_backward=graph._engine_run_backward):
            step()

    return plain_step


class ProcessorClock:
    """Times the host's part in a step on a GPU: queueing the work, and not waiting for it."""

    NAMES = "all threads", "script and autograd"

    def __init__(self) -> None:
        def note_thread(_: torch.Tensor) -> None:
            self._autograd = time.pthread_getcpuclockid(threading.get_ident())

        leaf = torch.zeros((), device=dpl.device(), requires_grad=True)
        leaf.register_hook(note_thread)
        leaf.backward()

    def _read(self) -> tuple[float, float]:
        return time.process_time(), time.thread_time() + time.clock_gettime(self._autograd)

    def seconds_for(self, work: Callable[[], object]) -> dict[str, float]:
        """This rank's processor seconds for one call, by `NAMES`."""
        before = self._read()
        work()
        return {n: b - a for n, a, b in zip(self.NAMES, before, self._read(), strict=True)}


def start_torch_distributed(interface: str = "lo") -> None:
    """The peer's default group: Gloo on CPUs, NCCL on GPUs. dpl-run has set its variables."""
    if not torch.distributed.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        torch.distributed.init_process_group("gloo" if dpl.device().type == "cpu" else "nccl")


def publish(result: Mapping[str, Any]) -> None:
    """One JSON line, from rank 0."""
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    if dpl.rank() == 0:
        print(json.dumps(result), flush=True)
