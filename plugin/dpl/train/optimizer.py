"""Wraps the user's own optimizer in place, and gives the result a type."""

import weakref
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl import comparing
from dpl.comm.engine.operation import Header
from dpl.comm.world import Group
from dpl.errors import DplError
from dpl.train import mode_changes, seams
from dpl.train.batch_norm import SyncBatchNorm, interception
from dpl.train.fsdp import model as fsdp
from dpl.train.gradients.fusion import COMPRESSIONS
from dpl.train.gradients.reducer import reducer_for
from dpl.train.group import training_groups
from dpl.train.joining.shadows import Shadows
from dpl.train.replicas import copying, ddp_wrapper, outside_step
from dpl.train.seams import SplitModel, StateHooks
from dpl.train.sharding.optimizers import can_use_slices
from dpl.train.sharding.sharded_step import ShardedStep
from dpl.train.step import Stepper, StepSettings
from dpl.train.weighting import pass_weight

if TYPE_CHECKING:
    # Python's types cannot say "the argument's class, and more". With Any as a base, the result can
    # go back into the variable that held the plain optimizer, and keeps its class's own attributes.
    class _OfAnyClass(Optimizer, Any): ...  # type: ignore[misc]
else:
    _OfAnyClass = Optimizer

_CHOICES: dict[str, tuple[object, ...]] = {
    "shard": (False, True, "tensors"),
    "compression": tuple(COMPRESSIONS),
    "buffers": ("broadcast", "local"),
    "batch_norm": ("sync", "local"),
    "loss_reduction": ("auto", "mean", "sum"),
}


class _MatchesWrapped(ABCMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Optimizer) and seams.is_wrapped(instance)


class WrappedOptimizer(_OfAnyClass, metaclass=_MatchesWrapped):
    """The type of what `dpl.DistributedOptimizer` returns, for annotations and `isinstance`.

    That object is still your own optimizer, of its own class, so it goes wherever a
    `torch.optim.Optimizer` does: to an LR scheduler or a GradScaler, say. This class has no
    instances of its own.

    Attributes:
        grad_norm: The norm of the whole batch's gradient at the last `step()`, before clipping.
            None before the first step, and without `max_grad_norm`.

    Example:
        def accumulate(optimizer: dpl.WrappedOptimizer, loss: torch.Tensor) -> None:
            with optimizer.no_sync():
                loss.backward()


        assert isinstance(opt, dpl.WrappedOptimizer)
        accumulate(opt, loss_fn(model(x), y))
    """

    grad_norm: Tensor | None

    @abstractmethod
    def no_sync(self) -> AbstractContextManager[None]:
        """Returns a context in which backward passes accumulate gradients without sending them.

        Not collective. The next pass outside it, or else `step()`, reduces them all. Inside
        `dpl.join()` these passes communicate too.

        Returns:
            A context manager.

        Example:
            with opt.no_sync():
                (loss_fn(model(x[:4]), y[:4]) / 2).backward()
            (loss_fn(model(x[4:]), y[4:]) / 2).backward()
            opt.step()
        """


def DistributedOptimizer(
    optimizer: Optimizer,
    model: nn.Module,
    *,
    max_grad_norm: float | None = None,
    shard: bool | Literal["tensors"] = False,
    compression: Literal["bf16", "fp16"] | None = None,
    buffers: Literal["broadcast", "local"] = "broadcast",
    batch_norm: Literal["sync", "local"] = "sync",
    loss_reduction: Literal["auto", "mean", "sum"] = "auto",
    reset_on_mode_change: bool = False,
    group: Group | None = None,
) -> WrappedOptimizer:
    """Hooks an optimizer in place, so that all ranks train as one.

    Collective. Every rank gets the first rank's parameters, buffers, optimizer state and options.
    From then on, when `backward()` returns, `p.grad` is the gradient of the whole batch, for every
    parameter of the model or the optimizer that is not `dpl.local`. Backward passes, `step()` and
    `add_param_group()` become collective too.

    Args:
        optimizer: A torch optimizer that is not wrapped yet.
        model: The module that it trains, which may be under `fully_shard`, or a `dpl.Pipeline`.
        max_grad_norm: Clips the gradients to this norm in `step()`. `math.inf` measures the norm
            without clipping.
        shard: With `True`, each rank keeps the optimizer state of its own part of the parameters,
            and updates only that part (ZeRO-1). `"tensors"` also allows an optimizer class that dpl
            does not know, which must update each tensor independently of all others.
        compression: `"bf16"` or `"fp16"` sends float32 and float64 gradients in half precision.
            `"fp16"` rescales each bucket by a power of two, so it cannot overflow. It pays across
            hosts only.
        buffers: With `"broadcast"`, each `step()` copies the persistent buffers from the lowest
            rank with data. `"local"` leaves them.
        batch_norm: With `"sync"`, batch norm in training mode has the statistics of the whole
            batch, and so is collective. `"local"` leaves it to each rank's share, as DDP does.
        loss_reduction: What the loss is over the samples: `"mean"` or `"sum"`. `"auto"` reads that
            from torch's own losses, and takes any other loss for a mean.
        reset_on_mode_change: After `train()` or `eval()` changes the model's mode on any rank, all
            rebuild their communicators at their next operation. dpl wraps `nn.Module.train` to
            notice.
        group: The ranks that train together. By default all, or a pipeline's `data_group`.

    Returns:
        `optimizer` itself, now a `dpl.WrappedOptimizer`: it gains `no_sync()` and `grad_norm`.

    Example:
        opt = dpl.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model, shard=True)
        for x, y in loader:
            opt.zero_grad()
            loss_fn(model(x), y).backward()
            opt.step()
    """
    _check(optimizer, model, max_grad_norm)
    choices = {
        "shard": shard,
        "compression": compression,
        "buffers": buffers,
        "batch_norm": batch_norm,
        "loss_reduction": loss_reduction,
    }
    _check_choices(choices)
    use_slices = bool(shard) and can_use_slices(optimizer, shard)
    if isinstance(model, SplitModel) and loss_reduction == "sum":
        raise ValueError('a dpl.Pipeline needs a loss that is a mean, not loss_reduction="sum"')
    if isinstance(model, SplitModel) and group is None:
        group = model.data_group
    reducer = reducer_for(group)
    if fsdp.sharded_modules(model):
        _check_with_fsdp(model, shard, compression)
        fsdp.adopt(model, reducer.owner)
    ownership = reducer.new_ownership(COMPRESSIONS[compression])
    try:
        settings = StepSettings(
            max_grad_norm,
            bool(shard),
            buffers == "broadcast",
            batch_norm == "sync",
            reset_on_mode_change,
            loss_reduction,
        )
        stepper = Stepper(optimizer, model, reducer, ownership, settings)
        compared = (
            ("optimizer", type(optimizer).__name__),
            ("group sizes", stepper.replica.group_sizes()),
            ("max_grad_norm", max_grad_norm),
            *choices.items(),
        )
        if len(stepper.ranks) > 1:
            _start_from_first_rank(stepper, compared)
        stepper.attach()
        _register_model(stepper)
    except BaseException:
        reducer.sets.release(ownership, model_too=True)
        raise
    weakref.finalize(optimizer, reducer.sets.release, ownership).atexit = False
    weakref.finalize(model, reducer.sets.release, ownership, True).atexit = False
    if reset_on_mode_change:
        mode_changes.wrap_train()

    def add_param_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        stepper.follow_parameters()
        if len(stepper.ranks) > 1:
            stepper.round.copy_new_parameters(Header(stepper.channel, "add_param_group"))

    hooks = StateHooks(stepper)
    if shard:
        sharded = ShardedStep(stepper, use_slices)
        hooks = hooks._replace(gather=sharded.gather_state, cut=sharded.cut_state)
        replace_method(optimizer, "step", sharded.step)
        replace_method(optimizer, "load_state_dict", sharded.load_state_dict)
    else:
        replace_method(optimizer, "step", stepper.step)
    replace_method(optimizer, "add_param_group", add_param_group)
    for inner in _optimizers_inside(optimizer).values():
        replace_method(inner, "step", partial(_step_inner, weakref.ref(stepper)))
    vars(optimizer).update(no_sync=ownership.no_sync, grad_norm=None)
    seams.set_hooks(optimizer, hooks)
    if isinstance(model, SplitModel):
        model._adopt(optimizer, stepper.rounds_by_stage)
    if comparing.recorder:
        comparing.recorder.wrapped(stepper, compression)
    return cast(WrappedOptimizer, optimizer)


def _start_from_first_rank(stepper: Stepper, compared: tuple[tuple[str, Any], ...]) -> None:
    """Collective: gives all ranks the first one's model and optimizer. `compared` must be equal."""
    replica, scheduler = stepper.replica, stepper.scheduler
    header = Header("wrap", "DistributedOptimizer")
    replica.refuse_unreadable()
    # The models come first: a difference there explains most differences in the settings.
    stepper.copy_model(header, 0)
    copying.copy_shards(replica.inventory.sharded)
    replica.has_copied_all()
    stepper.round.copy_new_parameters(header._replace(details=compared))
    copying.copy_optimizer(scheduler, header, stepper.optimizer, 0)
    stepper.drift.last_update.note(replica)
    outside_step.compare_at_exit(
        stepper.optimizer,
        stepper.ranks,
        (scheduler.key, stepper.channel),
        partial(outside_step.trained_by, stepper.drift.last_update),
        stepper.site,
        "Change weights on all ranks alike, or declare what is one rank's own with dpl.local().",
    )


def _register_model(stepper: Stepper) -> None:
    """Makes the model known to the engine, to backward(), to batch norm and to a DDP wrapper."""
    owner, model = stepper.owner, stepper.replica.model
    recency = 1 + max(each.models.recency for each in training_groups())
    microbatches = model.microbatches if isinstance(model, SplitModel) else 1
    owner.models.add(model, recency, stepper.settings.syncs_batch_norm, microbatches)
    owner.scheduler.set_join_hook(Shadows(owner))
    if len(stepper.ranks) > 1:
        pass_weight.watch_backward_calls()
        interception.wrap_torchs_sync_layer()
        ddp_wrapper.wrap_forward()
    if stepper.settings.syncs_batch_norm:
        interception.wrap_plain_layers(apart_from=SyncBatchNorm)


def _optimizers_inside(thing: object) -> dict[str, Optimizer]:
    """Finds those that SAM, Lookahead and the like keep as attributes, and leave the update to."""
    held = getattr(thing, "__dict__", {})
    return {
        name: value
        for name, value in held.items()
        if isinstance(value, Optimizer) and value is not thing and not seams.is_wrapped(value)
    }


def _step_inner(
    outer: "weakref.ref[Stepper]", update: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Makes an update that bypasses the wrapped optimizer's step() count as one."""
    stepper = outer()
    if stepper is None or stepper.is_stepping:
        return update(*args, **kwargs)
    if stepper.settings.shard:
        raise DplError(
            f"a sharded {stepper.replica.kind} must update in its own step(), not through the "
            "optimizer inside it. Wrap that inner one instead."
        )
    return stepper.step(update, *args, **kwargs)


def replace_method(optimizer: Optimizer, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a method on this instance alone. `replacement` gets the earlier one first."""
    reference = weakref.ref(optimizer)
    earlier = vars(optimizer).get(name)  # an LR scheduler puts its own `step` here
    function = getattr(type(optimizer), name)

    @wraps(getattr(earlier, "__func__", earlier) or function)
    def method(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (alive := reference()) is None:
            raise ReferenceError(f"keep a reference to the optimizer, not just to its {name}")
        # torch.compile would read `__get__` as a lookup on the instance, and find this method.
        return replacement(
            earlier or MethodType(getattr(type(alive), name), alive), *args, **kwargs
        )

    # LR schedulers expect a bound method. Bound to the optimizer itself, it would form a cycle.
    setattr(optimizer, name, MethodType(method, weakref.proxy(optimizer)))


def _check(optimizer: Optimizer, model: nn.Module, max_grad_norm: float | None) -> None:
    if not isinstance(optimizer, Optimizer):
        inner = next(iter(_optimizers_inside(optimizer)), None)
        remedy = f". Wrap the optimizer inside it, its attribute {inner!r}" if inner else ""
        raise TypeError(f"expected a torch optimizer, not a {type(optimizer).__name__}{remedy}")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if seams.is_wrapped(optimizer):
        raise ValueError("this optimizer is already wrapped by DistributedOptimizer")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"max_grad_norm must be above 0, or None, not {max_grad_norm}")


def _check_choices(given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {_CHOICES[name]}, not {value!r}")


def _check_with_fsdp(model: nn.Module, shard: bool | str, compression: str | None) -> None:
    if shard:
        raise ValueError("fully_shard has divided the optimizer's state already; leave shard= out")
    if compression:
        raise ValueError(
            "FSDP sends this model's gradients. In place of compression=, give fully_shard a "
            "MixedPrecisionPolicy with a reduce_dtype"
        )
    if isinstance(model, SplitModel):
        raise ValueError("the stages of a dpl.Pipeline cannot be under fully_shard")
