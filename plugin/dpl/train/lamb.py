"""Implements LAMB (You et al., 2019, algorithm 2), with norms summed in a fixed order."""

import math
import warnings
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from dpl import _torch
from dpl.comm import kernels, tensors
from dpl.comm.no_compile import no_compile
from dpl.train import dtensors
from dpl.train.dtensors import shard_of

_MOMENTS = ("exp_avg", "exp_avg_sq")


def _norms(values: Sequence[Tensor]) -> list[float]:
    return [math.sqrt(squares) for squares in kernels.squared_norms(values)]


def _squared_norms(values: Sequence[Tensor]) -> Tensor:
    if values[0].is_cpu:
        squares = kernels.squared_norms(list(map(tensors.dense, values)))
        return torch.tensor(squares, dtype=torch.float64, device="cpu")
    return torch.stack(_torch.foreach_norm(values)).double().square()


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Picks the moments' dtype. In half precision the second would underflow, or not decay."""
    return torch.promote_types(dtype, torch.float32)


class Lamb(Optimizer):
    """The LAMB optimizer (You et al., 2019), for training with large batches.

    Not collective, until `dpl.DistributedOptimizer` wraps it. It takes Adam's update plus weight
    decay, and rescales that for each tensor to `lr` times the tensor's norm. Where either norm is
    0, the ratio of the norms counts as 1. No tensor affects another's update. For DTensors, as
    under `fully_shard`, the norms are those of the whole tensors, so `step()` is collective.

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: The decay rates of the first and second moments, each from 0 to below 1.
        eps: Added to the square root of the second moment.
        weight_decay: The multiple of the tensor that is added to Adam's update, before rescaling.

    Example:
        opt = dpl.DistributedOptimizer(dpl.Lamb(model.parameters(), lr=2e-3), model)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of parameters, after checking its options.

        Collective only once the optimizer is wrapped.

        Args:
            param_group: A dict with `params`, and any options that differ from the constructor's.

        Example:
            lamb = dpl.Lamb(front.parameters())
            lamb.add_param_group({"params": back.parameters(), "weight_decay": 0.0})
        """
        options = self.defaults | param_group
        for name in "lr", "eps", "weight_decay":
            if not options[name] >= 0:
                raise ValueError(f"{name} must be 0 or more, not {options[name]}")
        if len(betas := options["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {betas}")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the optimizer's state, and keeps the moments in float32 or wider.

        Not collective.

        Args:
            state_dict: What `state_dict()` returned.

        Example:
            saved = dpl.Lamb(model.parameters()).state_dict()
            dpl.Lamb(model.parameters()).load_state_dict(saved)
        """
        load_without_copying(self, state_dict)
        for parameter, state in self.state.items():
            for name in state.keys() & _MOMENTS:
                state[name] = _new_moment(parameter).copy_(state[name])

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates each parameter that has a gradient.

        Collective only once the optimizer is wrapped. Sparse gradients and complex parameters raise
        `TypeError`.

        Args:
            closure: A function that computes the loss and its gradients, and returns the loss.

        Returns:
            The closure's loss, or `None` without one.

        Example:
            lamb = dpl.Lamb(model.parameters())
            loss_fn(model(x), y).backward()
            lamb.step()
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        used = [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]
        for parameter in chain.from_iterable(used):
            if parameter.grad.is_sparse or parameter.is_complex():
                raise TypeError("Lamb takes neither sparse gradients nor complex parameters")
        with torch.no_grad():
            for group, parameters in zip(self.param_groups, used, strict=True):
                sharded = list(filter(dtensors.is_dtensor, parameters))
                for members in dtensors.by_layout(sharded).values():
                    together = [sharded[index] for index in members]
                    for alike in tensors.by_device_and_dtype(together).values():
                        self._update(alike, group)
                plain = [p for p in parameters if not dtensors.is_dtensor(p)]
                for (device, _), alike in tensors.by_device_and_dtype(plain).items():
                    # A CPU finds one tensor still in its cache; a GPU gains from few launches.
                    for batch in [[p] for p in alike] if device.type == "cpu" else [alike]:
                        self._update(batch, group)
        return loss

    @no_compile
    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        dtype, rate = _wide(parameters[0].dtype), float(group["lr"])
        own = list(map(shard_of, parameters))
        values = [each.to(dtype) for each in own]
        gradients = [shard_of(parameter.grad).to(dtype) for parameter in parameters]
        updates = self._adam_updates(parameters, gradients, group)
        if group["weight_decay"]:
            _torch.foreach_add_(updates, values, alpha=group["weight_decay"])
        is_sharded = dtensors.is_dtensor(parameters[0])
        if values[0].is_cpu and not is_sharded:
            size, length = _norms([tensors.dense(values[0]), updates[0]])
            values[0].sub_(updates[0], alpha=rate * (size / length if size and length else 1))
        else:
            squares = _squared_norms([*values, *updates])
            if is_sharded:
                ((mesh, dims),) = dtensors.by_layout(parameters)
                squares = dtensors.sum_over_shards(squares, mesh, dims)
            sizes, lengths = squares.sqrt().to(dtype).chunk(2)
            trust = torch.where((sizes == 0) | (lengths == 0), 1, sizes / lengths)
            _torch.foreach_mul_(updates, trust.unbind())
            _torch.foreach_sub_(values, updates, alpha=rate)
        if dtype != parameters[0].dtype:
            _torch.foreach_copy_(own, list(values))

    def _adam_updates(
        self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any]
    ) -> list[Tensor]:
        beta1, beta2 = group["betas"]
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update({name: _new_moment(parameter) for name in _MOMENTS}, step=0)
            state["step"] += 1
        means, squares = ([shard_of(state[name]) for state in states] for name in _MOMENTS)
        _torch.foreach_lerp_(means, gradients, 1 - beta1)
        _torch.foreach_mul_(squares, beta2)
        _torch.foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        # (m / c1) / (sqrt(v / c2) + eps), arranged to need one temporary and few passes.
        roots = [math.sqrt(1 - beta2 ** state["step"]) for state in states]
        updates = list(_torch.foreach_sqrt(squares))
        _torch.foreach_add_(updates, [group["eps"] * root for root in roots])
        _torch.foreach_mul_(
            updates, [(1 - beta1 ** s["step"]) / r for s, r in zip(states, roots, strict=True)]
        )
        for mean, update in zip(means, updates, strict=True):
            torch.div(mean, update, out=update)
        return updates


def load_without_copying(optimizer: Lamb, state_dict: dict[str, Any]) -> None:
    """Loads a Lamb's state, which shares the given moments if their device and dtype are right."""
    # torch rounds the moments to their parameter's precision, which the loop below undoes.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        super(Lamb, optimizer).load_state_dict(state_dict)
    keys = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
    parameters = chain.from_iterable(group["params"] for group in optimizer.param_groups)
    for key, parameter in zip(keys, parameters, strict=True):
        if saved := state_dict["state"].get(key):
            for name in _MOMENTS:
                moment = saved[name].to(parameter.device, _wide(parameter.dtype))
                optimizer.state[parameter][name] = moment


def _new_moment(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, dtype=_wide(parameter.dtype))
