"""Makes a DistributedDataParallel wrapper passive, if it is left around a model that dpl trains.

DDP would overwrite dpl's gradients with a mean in which all ranks count alike. Frameworks add that
wrapper themselves, before or after the optimizer, so it is the class's `forward` that is wrapped.
"""

import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dpl.comm import world
from dpl.comm.no_compile import no_compile
from dpl.errors import DplError
from dpl.train.group import all_steppers, training_group


@functools.cache
def wrap_forward() -> None:
    plain_forward: Any = DistributedDataParallel.forward

    @functools.wraps(plain_forward)
    def forward(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if not _is_trained_by_dpl(self):
            return plain_forward(self, *args, **kwargs)
        # As under its no_sync(). Nor does it copy the buffers: step() does.
        syncs, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        self.require_forward_param_sync = False
        try:
            return plain_forward(self, *args, **kwargs)
        finally:
            self.require_backward_grad_sync = syncs

    DistributedDataParallel.forward = forward  # type: ignore[method-assign]


@no_compile
def _is_trained_by_dpl(wrapper: DistributedDataParallel) -> bool:
    if not world.is_initialized():
        return False
    steppers, verdicts = all_steppers(), training_group(None).models.ddp_verdicts
    key = [(id(each), each.site, each.replica.revision) for each in steppers]
    if (verdict := verdicts.get(wrapper)) is None or verdict[0] != key:
        verdict = verdicts[wrapper] = key, _judge(wrapper, steppers)
    return bool(verdict[1])


def _judge(wrapper: DistributedDataParallel, steppers: list[Any]) -> bool:
    trained = {id(p) for p in wrapper.parameters() if p.requires_grad}
    known: set[int] = set()
    for stepper in steppers:
        replica = stepper.replica
        if len(stepper.ranks) == 1 or trained.isdisjoint(map(id, replica.parameters)):
            continue
        if sorted(dist.get_process_group_ranks(wrapper.process_group)) != sorted(stepper.ranks):
            raise _refusal("has other ranks than the optimizer's group")
        modules = replica.inventory.modules.values()
        known.update(id(p) for each in modules for p in each.parameters(recurse=False))
        known.update(map(id, (*replica.parameters, *replica.local)))
    if known and not known >= trained:
        raise _refusal("also holds parameters that are in no wrapped model")
    if known and wrapper.static_graph:
        raise _refusal("has static_graph=True, so it cannot leave them alone")
    return bool(known)


def _refusal(reason: str) -> DplError:
    return DplError(
        "dpl.DistributedOptimizer reduces this model's gradients, and the DistributedDataParallel "
        f"around it {reason}. Take that wrapper away: dpl needs none."
    )
