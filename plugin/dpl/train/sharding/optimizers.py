"""Knows which optimizers can be sharded, how finely, and what they keep in their state."""

from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from dpl.train.lamb import Lamb

# By exact type: a subclass may look at whole tensors, and slices would silently change its result.
_FUSABLE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
_ELEMENT_WISE = (
    *_FUSABLE,
    *(optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam),
    *(optim.RAdam, optim.RMSprop, optim.Rprop),
)
_TENSOR_WISE = (optim.Adafactor, optim.Muon, optim.SparseAdam, Lamb)
# All that those keep for a parameter. Other entries are a wrapper's, such as Lookahead's.
_STATE_KEYS = {
    *("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum", "square_avg"),
    *("acc_delta", "exp_inf", "eta", "mu", "ax", "mu_product", "grad_avg", "prev", "step_size"),
    *("row_var", "col_var", "variance"),
}


def can_use_slices(optimizer: Optimizer, shard: bool | str) -> bool:
    """Says whether tensors may be split between ranks. Raises if nothing can be sharded."""
    kind = type(optimizer)
    if isinstance(optimizer, optim.LBFGS):
        raise ValueError("LBFGS searches over all parameters at once, so it cannot be sharded")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("a differentiable optimizer cannot be sharded")
    if shard != "tensors" and kind not in _ELEMENT_WISE + _TENSOR_WISE:
        raise ValueError(
            f"dpl does not know whether {kind.__name__} can be sharded. If it updates each tensor "
            'independently of all others, pass shard="tensors".'
        )
    return shard != "tensors" and kind in _ELEMENT_WISE


def cost_of_update(optimizer: Optimizer, group: dict[str, Any], parameter: torch.Tensor) -> int:
    """Returns a number in proportion to the time that a whole tensor's update takes."""
    if not isinstance(optimizer, optim.Muon) or parameter.dim() != 2:
        return parameter.nbytes
    # Each Newton-Schulz step makes two products of short * short * long terms, and one of a cube.
    short, long = sorted(parameter.shape)
    return int(group["ns_steps"]) * short * short * (2 * long + short) + parameter.nbytes


def is_own_state(optimizer: Optimizer, key: Any) -> bool:
    """Says whether this entry of a parameter's state may be one that step() keeps."""
    return key in _STATE_KEYS or type(optimizer) not in _ELEMENT_WISE + _TENSOR_WISE


def fuses(optimizer: Optimizer, group: dict[str, Any], sample: torch.Tensor) -> bool:
    """Says whether torch's fused kernel updates tensors like `sample` in this group."""
    if group.get("fused") is not None or type(optimizer) not in _FUSABLE:
        return bool(group.get("fused"))
    if sample.is_cpu:
        return sample.dtype in (torch.float32, torch.float64) and not group.get("capturable")
    return sample.dtype.is_floating_point and type(optimizer) is not optim.Adagrad
