"""Decides whether a layer in training mode is synchronized, and over which ranks.

| The layer                    | Is synchronized                                                 |
|------------------------------|-----------------------------------------------------------------|
| Plain, in a wrapped model    | While its group has an optimizer, or a loader's batch is in use |
| Plain, elsewhere (a teacher) | While a loader's batch is in use                                |
| torch's SyncBatchNorm        | Once a model is wrapped, unless torch has other ranks           |
| dpl's SyncBatchNorm          | Always                                                          |

`batch_norm="local"` switches off the first two rows, and `dpl.local` the first three.
"""

import torch.distributed as dist
from torch import nn

from dpl.comm import world
from dpl.comm.warn import warn
from dpl.comm.world import Group
from dpl.train.batch_norm.exchange import LayerPlace
from dpl.train.group import TrainingGroup, training_group, training_groups
from dpl.train.records.models import WrappedModel
from dpl.train.replicas.local import is_local_layer
from dpl.train.weighting import weights

# A layer's wrapped model, by its `recency`, and its name there. Compiled graphs keep this.
Address = tuple[int, str]
_OUTSIDE: Address = 0, "a layer outside the wrapped models"
_IN_MICROBATCHES = (
    "batch norm in training mode needs a rank's whole share in one pass, but that is cut into "
    'several microbatches. Give DistributedOptimizer batch_norm="local" to normalize each '
    "microbatch by itself, which differs from one process. To match one process, use a single "
    "microbatch, or a layer that normalizes each sample, such as GroupNorm."
)


def address_of(layer: nn.Module) -> Address:
    """Where several models hold the layer, it belongs to the one that was wrapped last."""
    return max(filter(None, [g.models.find(layer) for g in training_groups()]), default=_OUTSIDE)


def address_by_id(key: int) -> Address:
    found = [group.models.find_by_id(key) for group in training_groups()]
    return max(filter(None, found), default=_OUTSIDE)


def _model_at(recency: int) -> tuple[TrainingGroup, WrappedModel] | None:
    """Returns the wrapped model that has this recency.

    0 stands for a layer outside all models, which may be a copy. It gets the model that was wrapped
    last, even a dead one, since the ranks collect a dead model at different times.
    """
    if recency:
        found = [(g, m) for g in training_groups() for m in g.models.alive()]
        return next((each for each in found if each[1].recency == recency), None)
    usable = [g for g in training_groups() if not g.scheduler.broken]
    latest = [(g, g.models.latest) for g in usable if g.models.latest]
    return max(latest, key=lambda each: each[1].recency, default=None)


def of_plain_layer(address: Address) -> LayerPlace | None:
    recency, name = address
    if not world.is_initialized() or (found := _model_at(recency)) is None:
        return None
    owner, model = found
    has_batch = bool(owner.weight.batch) and not owner.scheduler.broken
    if not (model.syncs_batch_norm and (has_batch or (recency and owner.steppers))):
        return None
    if recency and model.microbatches > 1:
        owner.objections.refuse(_IN_MICROBATCHES, owner.scheduler.rank == 0)
        return None
    return _checked(owner, name)


def of_torchs_sync_layer(layer: nn.SyncBatchNorm) -> LayerPlace | None:
    if not world.is_initialized() or layer.process_group is not None or is_local_layer(layer):
        return None
    torchs_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    recency, name = address_of(layer)
    remedies = training_group(None).models.batch_norm_remedies
    found = _model_at(recency) if recency or (torchs_size == 1 and not remedies) else None
    # torch's layer knows no weights, so dpl's is better even where both have the same ranks.
    if found is not None and torchs_size in (1, found[0].scheduler.size):
        return _checked(found[0], name)
    if torchs_size == 1 and (remedy := next(iter(remedies.values()), None)):
        remedies.update(dict.fromkeys(list(remedies.keys()), ""))  # it warns once
        # No error, since Horovod's interface computes what Horovod does.
        warn(
            "torch.nn.SyncBatchNorm is plain batch norm without a torch.distributed process group, "
            f"and sees only this rank's samples. {remedy}",
            speaks=world.rank() == 0,
        )
    return None


def of_dpls_layer(layer: nn.Module, group: Group | None) -> LayerPlace | None:
    recency, name = address_of(layer)
    found = _model_at(recency) if recency and group is None else None
    return _checked(training_group(group) if found is None else found[0], name)


def _checked(owner: TrainingGroup, name: str) -> LayerPlace | None:
    """Returns None where the plain layer will do, or has to."""
    if not weights.can_carry_gradients(owner, "synchronized batch norm", _IN_MICROBATCHES):
        return None
    return LayerPlace(owner, name) if owner.scheduler.size > 1 else None
