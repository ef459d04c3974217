"""The public classes."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, Self

import transformers
from torch import Tensor

from dpl.frameworks import job
from dpl.frameworks.transformers import last_step, refusals
from dpl.frameworks.transformers.overrides import TrainerOptions, TrainerOverrides


class TrainerMixin:
    """Puts a subclass of Hugging Face's `Trainer` on dpl. It comes first among the bases.

    Collective. The whole batch is the per-device batch times the accumulation times the ranks, and
    the job trains as the stock class does in one process on that batch.

    Args:
        *args: Those of the stock class.
        shard: Divides the optimizer's state among the ranks, as in `dpl.DistributedOptimizer`.
        lengths: The length of each training sample, by which batches are cut. `True` measures the
            samples' `input_ids`, if they have any, and `False` cuts with no regard to length.
        weight_fn: Counts what a microbatch's loss is a mean over, as in `dpl.MicrobatchLoader`. By
            default dpl reads that from the loss.
        balance: Lets the shares follow each rank's speed, as in `dpl.MicrobatchLoader`.
        batch_norm: As in `dpl.DistributedOptimizer`.
        loss_reduction: As in `dpl.DistributedOptimizer`.
        save_on_failure: Whether a job that fails or is stopped saves its last step. By default it
            does if it saves checkpoints that can be resumed, into one folder for all hosts.
        **kwargs: Those of the stock class.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come first among the bases of {cls.__name__}")

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        kind: Any = cls
        instance: Self = object.__new__(_with_overrides(kind))
        return instance

    def __init__(
        self,
        *args: Any,
        shard: bool | Literal["tensors"] = False,
        lengths: bool | Sequence[int] = True,
        weight_fn: Callable[[Any], float | Tensor] | None = None,
        balance: bool = False,
        batch_norm: Literal["sync", "local"] = "sync",
        loss_reduction: Literal["auto", "mean", "sum"] = "auto",
        save_on_failure: bool | None = None,
        **kwargs: Any,
    ) -> None:
        refusals.check_class(type(self))
        job.join()
        of_optimizer = {"shard": shard, "batch_norm": batch_norm, "loss_reduction": loss_reduction}
        of_loader = {"weight_fn": weight_fn, "balance": balance}
        self._dpl_options = TrainerOptions(of_optimizer, of_loader, lengths, save_on_failure)
        super().__init__(*args, **kwargs)
        refusals.check_trainer(self)

    def last_checkpoint(self) -> str | None:
        """Finds the checkpoint to go on from, for `train(resume_from_checkpoint=...)`.

        Collective. If a job has saved its last step as it failed, this loads that step, and writes
        it as an ordinary checkpoint. `resume_from_checkpoint=True` calls it.

        Returns:
            The newest whole checkpoint in `output_dir`, or None if there is none.
        """
        return last_step.last_checkpoint(self)


@cache
def _with_overrides(cls: type) -> type:
    """Puts dpl's methods before the script's, whose `training_step` must get a microbatch."""
    if issubclass(cls, TrainerOverrides):
        return cls
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (TrainerOverrides, cls), names)


class Trainer(TrainerMixin, transformers.Trainer):
    """Takes the place of `transformers.Trainer`. `TrainerMixin` lists the further arguments."""
