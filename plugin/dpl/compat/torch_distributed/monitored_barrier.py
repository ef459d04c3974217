"""A barrier in which rank 0 waits for a limited time, and names the ranks that have not come.

As on Gloo, each rank reports to rank 0. The answer goes to the late ranks too, so that all raise
the same error, and the group's messages stay in step.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpl.comm.engine.call_site import call_site
from dpl.compat.torch_distributed.messages import PeerRoute
from dpl.compat.torch_distributed.work import Submitted
from dpl.errors import StallError, name_ranks
from dpl_launcher.runtime import deadline_clock

TAG = "monitored_barrier"


def monitored_barrier(
    ranks: Sequence[int], rank: int, route: Callable[[int, bool], PeerRoute], seconds: float
) -> None:
    """`ranks` are global. `route(peer, sends)` takes a rank in the group, such as `rank`."""

    def start(peer: int, tensor: Tensor, sends: bool) -> Submitted:
        way = route(peer, sends)
        return Submitted(way.pair, [way.pair.submit(way.message(tensor))], [tensor])

    is_late = torch.zeros(len(ranks), dtype=torch.bool, device="cpu")
    if rank:
        works = [start(0, is_late.new_zeros(1), sends=True), start(0, is_late, sends=False)]
    else:
        peers, deadline = range(1, len(ranks)), deadline_clock.now() + seconds
        reports = {peer: start(peer, is_late.new_zeros(1), sends=False) for peer in peers}
        for peer, report in reports.items():
            came = report.ends_within(deadline - deadline_clock.now()) and report.is_success()
            is_late[peer] = not came
        answers = {peer: start(peer, is_late, sends=True) for peer in peers}
        works = [answer for peer, answer in answers.items() if not is_late[peer]]
    for work in works:
        work.wait()
    if late := [each for each, flag in zip(ranks, is_late.tolist(), strict=True) if flag]:
        raise StallError(
            f"{name_ranks(late)} failed to pass monitored_barrier at {call_site()} "
            f"within {seconds:g} s",
            late,
        )


def admit(group_type: type) -> None:
    """Lets such groups through torch's function, which before 2.14 takes only Gloo's."""
    if torch.__version__ >= "2.14.0a0":
        return
    c10d = dist.distributed_c10d
    torchs_own = c10d.monitored_barrier

    @functools.wraps(torchs_own)
    def wrapper(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        target: Any = dist.group.WORLD if group is None else group
        if not isinstance(target, group_type):
            return torchs_own(group, timeout, wait_all_ranks)
        limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        return target.monitored_barrier(limit, wait_all_ranks)  # type: ignore[attr-defined]

    dist.monitored_barrier = c10d.monitored_barrier = wrapper
