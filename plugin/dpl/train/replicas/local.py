"""Marks what is a rank's own, and no part of the replica.

The mark is a plain attribute, so that the copy of a local module is local too.
"""

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from dpl import _torch
from dpl.train.group import training_groups

Thing = TypeVar("Thing")
_WHOLE, _NAMES, _BUFFERS = "_dpl_local", "_dpl_local_names", "_dpl_local_buffers"
_has_marked_a_parameter = False  # no group can keep this, since marking may precede init()


def local(thing: Thing, *, names: Iterable[str] | None = None) -> Thing:
    """Declares a module, a tensor, a loader or an object with `state_dict()` to be this rank's own.

    Not collective. dpl never copies, reduces or compares what is local, so its gradient is that of
    this rank's own loss. It counts once per rank in the norm of `max_grad_norm`, and `dpl.save`
    keeps it for each rank. Declare it before `dpl.DistributedOptimizer` copies rank 0's model.

    Args:
        thing: What to declare. A module is local with all that it holds, now and later. For a
            `dpl.DataLoader`, each rank's results are its own, and are not meant to be combined.
        names: Declares only these parameters, buffers or submodules of a module. Prefer this for a
            buffer, since `module.to(device)` puts another tensor in its place.

    Returns:
        `thing` itself.

    Example:
        model = torch.nn.Sequential(Net(), dpl.local(torch.nn.Linear(3, 3)))  # a head per rank
        opt = dpl.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model)
    """
    if isinstance(thing, nn.Module):
        _mark_module(_torch.below_compiler(thing), names)
    elif names is not None:
        raise TypeError(f"names= needs a module, not a {type(thing).__name__}")
    elif declare := getattr(thing, "_declare_local", None):  # a loader, which imports this module
        declare()
    elif isinstance(thing, Tensor) or hasattr(thing, "state_dict"):
        mark(thing)
    else:
        raise TypeError(
            "dpl.local takes a module, a tensor, a dpl loader or an object with state_dict(), "
            f"not a {type(thing).__name__}"
        )
    _take_from_wrapped_optimizers()
    return thing


def _take_from_wrapped_optimizers() -> None:
    for group in training_groups():
        for stepper in group.steppers:
            stepper.replica.mark_outdated()
            stepper.follow_parameters()
            stepper.replica.mark_outdated()  # the tensor may enter the model only now
        if group.reducer is not None:
            group.reducer.sets.drop_local()


def _mark_module(module: nn.Module, names: Iterable[str] | None) -> None:
    if names is None:
        parts: list[object] = [module]
    else:
        listed = [names] if isinstance(names, str) else list(names)
        parts = [_part(module, name) for name in listed]
        mark_names(module, listed)
    # Tensors too, for those who are given no module: an optimizer's checkpoint, or clipping.
    for part in parts:
        inside = part.parameters() if isinstance(part, nn.Module) else ()
        for each in () if part is None else (part, *inside):
            mark(each)


def _part(module: nn.Module, name: str) -> object:
    path, _, last = name.rpartition(".")
    owner = dict(module.named_modules(remove_duplicate=False)).get(path)
    for members in () if owner is None else _torch.members_of(owner):
        if last in members:
            return members[last]
    raise ValueError(f"{type(module).__name__} has no parameter, buffer or submodule {name!r}")


def mark(thing: object) -> None:
    global _has_marked_a_parameter
    vars(thing)[_WHOLE] = True
    _has_marked_a_parameter |= isinstance(thing, nn.Parameter)


def has_marked_a_parameter() -> bool:
    return _has_marked_a_parameter


def mark_names(module: nn.Module, names: Iterable[str]) -> None:
    vars(module)[_NAMES] = sorted({*vars(module).get(_NAMES, ()), *names})


def mark_buffers(module: nn.Module, are_local: bool) -> None:
    """Notes whether the module is under `buffers="local"`."""
    if are_local:
        vars(module)[_BUFFERS] = True
    else:
        vars(module).pop(_BUFFERS, None)


def has_local_buffers(module: nn.Module) -> bool:
    return _BUFFERS in vars(module)


def is_local(thing: object) -> bool:
    own = getattr(thing, "__dict__", {})
    return _WHOLE in own or bool(own.get(_torch.DDP_IGNORES_TENSOR))


def is_local_layer(layer: nn.Module) -> bool:
    """For a layer with a `weight`. The compiler can trace this, unlike `is_local`."""
    return hasattr(layer, _WHOLE) or hasattr(layer.weight, _WHOLE)


def local_names(module: nn.Module) -> list[str]:
    """Lists the names that the module declares local, for dpl or for DDP."""
    return [*vars(module).get(_NAMES, ()), *vars(module).get(_torch.DDP_IGNORES_NAMES, ())]
