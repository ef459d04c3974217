"""Records the first steps of each wrapped optimizer, and then ends the run.

The job runs first. Its rank 0 logs the weights after each step, and sketches of all that is
compared. A single process then logs the same sketches, and takes the job's weights after each step.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from dpl import _torch, comparing, messages
from dpl.comm import world
from dpl.comm.engine.call_site import call_site
from dpl.comm.no_compile import no_compile
from dpl.compare import draws, state
from dpl.compare.batches import StepInputs
from dpl.compare.operators import Overrides
from dpl.compare.rounding import Rounding, lower_loss_scale
from dpl.compare.sketches import sketch
from dpl.train import random_states
from dpl.train.gradients.fusion import COMPRESSIONS
from dpl.train.loader.fetch import Fetched
from dpl.train.replicas.inventory import Named
from dpl.train.seams import SplitModel
from dpl.train.step import Stepper
from dpl_launcher.runtime.compare import log

_MOST_UNWRAPPED_STEPS = 20


@dataclass
class _Optimizer:
    number: int
    steps: int = 0
    # Of the step under way:
    fields: dict[str, Any] | None = None
    dtypes: set[torch.dtype] = field(default_factory=set)
    before: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # weights and gradient


class StepRecorder:
    """It is made when dpl is imported, since a script may draw its data before `dpl.init()`."""

    read = staticmethod(draws.read)
    on_share = staticmethod(draws.on_share)

    def __init__(self, orders: log.RunOrders, end_the_run: Callable[[], None]) -> None:
        self.orders, self._end_the_run = orders, end_the_run
        self._optimizers: weakref.WeakKeyDictionary[Stepper, _Optimizer]
        self._optimizers = weakref.WeakKeyDictionary()
        self._wrapped = self._steps = self._unwrapped_steps = 0
        self._has_ended = self._has_loader = False
        self._inputs, self._norms = StepInputs(), list[float]()
        self._random_states = self._agree_on_seeds()
        self._undo = ExitStack()
        self._overrides = Overrides(self._undo)
        draws.install(self._overrides)
        self._undo.enter_context(register_optimizer_step_post_hook(self._after_any_step))
        self._undo.callback(_torch.before_clipping(lambda _, __, norm: self.clipped(norm)))
        self._undo.enter_context(lower_loss_scale())

    def close(self) -> None:
        self._undo.close()
        comparing.recorder = None

    def _agree_on_seeds(self) -> bytes:
        """Gives a single process the generators that rank 0 of the job had, seeded or not."""
        if (path := self.orders.follows) is not None:
            entry = next(each for each in log.entries(path) if each["kind"] == "random states")
            random_states.restore(messages.loads(log.data_of(path, entry)))
        torch.cuda.manual_seed_all(torch.initial_seed())  # this does not start CUDA
        return messages.dumps(random_states.capture())

    # What dpl reports.

    def wrapped(self, stepper: Stepper, compression: str | None) -> None:
        replica = stepper.replica
        if isinstance(replica.model, SplitModel):
            self._end("a dpl.Pipeline needs a process for each stage, so it cannot run as one")
        if not self._wrapped:
            self._begin()
        self._optimizers[stepper] = _Optimizer(self._wrapped)
        self._log(
            "optimizer",
            name=replica.kind,
            site=stepper.site,
            compression=str(COMPRESSIONS[compression]),
            has_local=bool(replica.inventory.local_names or replica.local),
        )
        self._pass_on((self._wrapped, 0), state.optimized(replica) + state.buffers(replica))
        self._wrapped += 1

    def _begin(self) -> None:
        self._log("random states", self._random_states)
        self._rounding = Rounding(self._overrides, self.orders.rounds_otherwise)
        self._undo.enter_context(register_module_forward_pre_hook(self._before_forward))
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        # Inductor's kernels draw and multiply by themselves. This backend calls torch's operators.
        self._undo.enter_context(torch.compiler.set_stance(force_backend="aot_eager"))

    def batches(self, items: Iterator[Fetched]) -> Iterator[Fetched]:
        """Passes on a loader's batches. Its sampler and its dataset draw real numbers."""
        while True:
            with draws.in_this_thread(None):
                item = next(items, None)
            if item is None:
                return
            self._inputs.loaded += item.share.own
            if self._wrapped and not self._has_loader:
                self._has_loader = True
                self._prepare_draws()
            yield item

    def clipped(self, norm: Tensor) -> None:
        """Clipping would hide that the gradients were too large by some factor."""
        self._norms.append(float(state.whole(norm)))

    def has_gradients(self, stepper: Stepper) -> None:
        """For the moment at which the ranks have agreed on a step, before dpl clips."""
        own = self._optimizers[stepper]
        # This step's round shows that every rank has logged the step before.
        if own.steps == self.orders.steps:
            self._end()
        if self._has_ended or own.fields is not None:  # a closure may be called many times
            return
        gradients, own.dtypes = {}, self._rounding.dtypes.copy()
        for name, parameter in state.optimized(stepper.replica):
            if parameter.grad is not None:
                weights, gradient = state.whole(parameter), state.whole(parameter.grad)
                if world.rank() == 0:
                    own.before[name] = weights.to("cpu", copy=True), gradient.to("cpu", copy=True)
                    gradients[name] = sketch(own.before[name][1])
                    own.dtypes.add(gradient.dtype.to_real())
        own.fields = {
            "dtypes": sorted(map(str, own.dtypes)),
            "gradients": gradients,
            "norms": {f"norm {number}": [norm] for number, norm in enumerate(self._norms, 1)},
            "options": _numeric_options(stepper.optimizer),
        }

    def has_updated(self, stepper: Stepper) -> None:
        own, replica = self._optimizers[stepper], stepper.replica
        if own.fields is None:
            return
        own.steps += 1
        moment, updates = (own.number, own.steps), {}
        for name, parameter in state.optimized(replica):
            after = state.whole(parameter)
            if name in own.before:
                updates[name] = sketch(after, *own.before.pop(name), combine=_weighted_update)
        buffers = state.buffers(replica) if stepper.settings.shares_buffers else []
        self._log("inputs", moment=moment, **self._inputs.fields())
        if world.rank() == 0:
            sketches = {name: sketch(buffer.detach()) for name, buffer in buffers}
            self._log("step", moment=moment, buffers=sketches, updates=updates, **own.fields)
        self._pass_on(moment, state.optimized(replica) + buffers)
        own.fields, self._inputs, self._norms = None, StepInputs(), []
        self._rounding.dtypes = own.dtypes  # an update in bfloat16, as Muon's, rounds no gradient
        self._steps += 1
        self._prepare_draws()

    def ran_out_of_data(self) -> None:
        """Inside join(), the steps go on without this rank, whose weights then fall behind."""
        if world.rank() == 0:
            self._log("joined")
            self._end()

    # What torch reports.

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._note_forward(module, args)

    @no_compile
    def _note_forward(self, module: nn.Module, args: Any) -> None:
        draws.fix(self._steps)
        self._inputs.add(module, args)

    def _after_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not self._wrapped:
            self._unwrapped_steps += 1
            if self._unwrapped_steps == _MOST_UNWRAPPED_STEPS and world.is_initialized():
                self._end(
                    f"the {type(optimizer).__name__} that steps at {call_site()} is not wrapped "
                    "by dpl.DistributedOptimizer"
                )

    def _prepare_draws(self) -> None:
        """A script with no dpl loader may draw its batch, so that waits for its forward pass."""
        draws.fix(self._steps if self._has_loader else None)
        if self._has_loader:
            draws.seed_python_and_numpy(self._steps)

    def _pass_on(self, moment: tuple[int, int], tensors: Named) -> None:
        if self.orders.follows is not None:
            state.overwrite(tensors, self.orders.follows, moment)
            return
        for name, tensor in tensors:
            values = state.whole(tensor)
            if world.rank() == 0:
                state.write(self.orders.logs[0], moment, name, values)

    def _log(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        log.append(self.orders.logs[world.rank()], kind, data, **fields)

    def _end(self, obstacle: str | None = None) -> None:
        """The other ranks go on until they wait for rank 0."""
        if obstacle is not None:
            self._log("obstacle", text=obstacle)
        if not self._has_ended:
            self._has_ended = True
            if world.rank() == 0:
                self._end_the_run()


def _numeric_options(optimizer: Optimizer) -> dict[str, list[float]]:
    return {
        f"{key} of parameter group {number}": [float(value)]
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def _weighted_update(after: np.ndarray, before: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Where a gradient is mere rounding, Adam still makes a full step, in either direction."""
    weighted: np.ndarray = (after - before) * abs(gradient)
    return weighted
