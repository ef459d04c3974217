"""Implements dpl.Pipeline, the module that holds this rank's stage."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import index
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from dpl import _torch
from dpl.comm import world
from dpl.comm.engine.operation import BareRound, Header
from dpl.comm.no_compile import no_compile
from dpl.train import clip_grad_norm, seams
from dpl.train.draws.switch import switch
from dpl.train.gradients.reducer import reducer_for
from dpl.train.group import training_group
from dpl.train.optimizer import replace_method
from dpl.train.pipeline import microbatches, overflow, state, tied_weights
from dpl.train.pipeline.flow import Flow, PipelineCall, Route
from dpl.train.pipeline.microbatches import BatchInfo
from dpl.train.pipeline.stage import Losses
from dpl.train.seams import SplitModel
from dpl.train.weighting import weights
from dpl.train.weighting.checks import refusals


class Pipeline(SplitModel):
    """Runs a model as a chain of stages, one on each rank, under the 1F1B schedule.

    Collective over the whole job. The world size must be a multiple of the number of stages;
    further ranks are replicas, which split the batch. This rank's stage is moved to `dpl.device()`,
    and its parameters are named as in `nn.Sequential(*stages)`.

    Args:
        stages: Modules, or functions that build them. A rank calls only its own function.
        loss_fn: `loss_fn(output, y)` gives the mean loss of one microbatch.
        microbatches: How many parts a replica cuts its batch into, along dim 0. The batch need not
            divide evenly, and may have fewer rows.
        tied: For each weight that stages share, its names. It is needed only where functions build
            the stages.
        weight_fn: `weight_fn(y)` counts the terms of the loss's mean, where they are not the rows:
            `lambda y: (y != -100).sum()` for padded tokens. It also sets each replica's weight.

    Attributes:
        stage: The number of this rank's stage, from 0.
        stages: The number of stages.
        data_group: The replicas of this stage. Give it to `DataLoader`, `set_weight`, `average`,
            `join` and `SyncBatchNorm`.
        stage_group: The stages of this replica.

    Example:
        pipe = dpl.Pipeline([front, back], nn.CrossEntropyLoss(), microbatches=4)
        opt = dpl.DistributedOptimizer(torch.optim.AdamW(pipe.parameters()), pipe)
        for x, y in dpl.DataLoader(dataset, batch_size=32, group=pipe.data_group):
            opt.zero_grad()
            pipe.train_step(x, y)
            opt.step()
    """

    def __init__(
        self,
        stages: Iterable[nn.Module | Callable[[], nn.Module]],
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        microbatches: int,
        tied: Iterable[Iterable[str]] = (),
        weight_fn: Callable[[Any], float | Tensor] | None = None,
    ) -> None:
        super().__init__()
        listed = list(stages)
        _check(listed, loss_fn, microbatches)
        self.microbatches, self.stages = index(microbatches), len(listed)
        # Kept out of the module's children, so that the state is that of the stages alone.
        vars(self).update(_loss_fn=loss_fn, _weight_fn=weight_fn)
        shared = tied_weights.find(listed, tied)
        settings = ("stages", self.stages), ("microbatches", self.microbatches)
        settings_and_ties = (*settings, ("weight_fn", bool(weight_fn)), ("tied", tuple(shared)))
        header = Header(world.USER, "Pipeline", settings_and_ties)
        world.scheduler_of(None).run(BareRound(header))

        # Replicas of a stage have neighbouring ranks, since gradients outweigh activations.
        replicas = world.size() // self.stages
        self.stage, replica = divmod(world.rank(), replicas)
        grid = [range(first, world.size(), replicas) for first in range(replicas)]
        self.data_group = [world.new_group(ranks) for ranks in zip(*grid, strict=True)][self.stage]
        self.stage_group = [world.new_group(ranks) for ranks in grid][replica]
        channel = "pipeline", world.scheduler_of(self.stage_group).key
        self._route = Route(self.stage_group, self.stage, channel)
        with contextlib.ExitStack() as draws:
            # Functions that build equal stages would otherwise give them equal weights.
            if self.stages > 1 and not all(isinstance(each, nn.Module) for each in listed):
                draws.enter_context(switch.for_stage(self.stage))
                draws.enter_context(switch.shared())
            self.add_module(str(self.stage), _build(listed[self.stage], self.stage))
        self._ties = tied_weights.TiedWeights(shared, self, self.stage, grid)

    _loss_fn: Callable[[Any, Any], Tensor]
    _weight_fn: Callable[[Any], float | Tensor] | None

    @property
    def module(self) -> nn.Module:
        """This rank's stage.

        Not collective.

        Returns:
            The module that was given or built for it.

        Example:
            pipe = dpl.Pipeline([front, back], loss_fn, microbatches=4)
            assert pipe.module is (front if pipe.stage == 0 else back)
        """
        return self.get_submodule(str(self.stage))

    def extra_repr(self) -> str:
        return f"stage {self.stage} of {self.stages}, microbatches={self.microbatches}"

    @no_compile
    def train_step(self, x: Any, y: Any, *, scaler: GradScaler | None = None) -> Tensor:
        """Runs a batch forward and backward, and adds its gradient to `p.grad`.

        Collective over the whole job. It does not update the weights.

        Args:
            x: This replica's inputs: a tensor or a tuple of tensors. Stages after the first may
                give `None`.
            y: Its targets: a tensor, or a tuple or dict of them. Stages before the last may give
                `None`, unless there are a `weight_fn` and several replicas.
            scaler: A `GradScaler` that scales the loss. An overflow on any stage then skips the
                step on all.

        Returns:
            The whole batch's loss, on every rank.

        Example:
            pipe = dpl.Pipeline([front, back], loss_fn, microbatches=4)
            loss = pipe.train_step(x, y)
        """
        if not torch.is_grad_enabled():
            raise RuntimeError("train_step() needs gradients; to evaluate, call pipe(x, y)")
        with self._on_batch(x, y):
            call = self._new_call("train_step", x, y)
            call.training = True
            scaling = scaler is not None and scaler.is_enabled()
            if scaler is not None:
                scaler.scale(torch.zeros((), device=world.device()))  # makes its state everywhere
                call.scale = scaler.scale
            flow = Flow(self._route, self.module, call)
            with self._own_draws(), self._route.underway(), contextlib.ExitStack() as one_pass:
                self._ties.before_pass()
                if len(self.data_group.ranks) > 1:
                    reducing = reducer_for(self.data_group).one_pass(self.parameters())
                    call.before_last_backward = one_pass.enter_context(reducing)
                flow.run()
            self._ties.sum_gradients()
            if scaling:
                overflow.spread(self.parameters(), self.stage_group)
            return self._whole_loss(flow)

    @no_compile
    @torch.no_grad()
    def forward(self, x: Any, y: Any = None) -> Any:
        """Runs a batch through the stages without gradients; `pipe(x)` calls it.

        Collective over this replica's stages, and with `y` over the whole job.

        Args:
            x: This replica's inputs: a tensor or a tuple of tensors.
            y: Its targets, on every stage, to get the loss. That saves sending the output.

        Returns:
            The output for `x`, on all the replica's stages; or with `y`, the whole batch's loss on
            every rank.

        Example:
            pipe = dpl.Pipeline([front, back], loss_fn, microbatches=4).eval()
            logits = pipe(x)
            loss = pipe(x, y)
        """
        wants_loss = y is not None
        with self._on_batch(x, y):
            call = self._new_call("pipe(x, y)" if wants_loss else "pipe(x)", x, y, wants_loss)
            flow = Flow(self._route, self.module, call)
            with self._own_draws(), self._route.underway():
                flow.run()
            return self._whole_loss(flow) if wants_loss else self._result(flow)

    def _on_batch(self, x: Any, y: Any) -> contextlib.AbstractContextManager[None]:
        remedy = "It cuts microbatches by itself: give it the batches of a dpl.DataLoader."
        weights.refuse_in_inner_loop("a dpl.Pipeline", remedy)
        return weights.pass_over((x, y), self.data_group)

    def _own_draws(self) -> contextlib.AbstractContextManager[None]:
        """Otherwise all stages would have the same dropout masks."""
        may_draw = self.stages > 1 and (self.training or torch.is_grad_enabled())
        return switch.for_stage(self.stage) if may_draw else contextlib.nullcontext()

    def _new_call(self, name: str, x: Any, y: Any, wants_loss: bool = True) -> PipelineCall:
        batch = BatchInfo.of(x, y, self.data_group)
        if self.stage == 0 and (x is None or batch.rows is None):
            raise ValueError("the first stage of a pipeline needs x")
        if wants_loss and self._weight_fn is not None and len(self.data_group.ranks) > 1:
            if y is None:
                raise ValueError("with weight_fn and several replicas, every stage needs y")
            weights.set_weight(self._weight_fn(y), group=self.data_group)
            batch = BatchInfo.of(x, y, self.data_group)
        losses = partial(self._losses, y) if wants_loss else None
        return PipelineCall(name, x, batch, self.microbatches, losses)

    def _losses(self, y: Any, sizes: list[int]) -> Losses:
        targets = microbatches.split(y, sizes)
        if self._weight_fn is None:
            owner = training_group(self.data_group)
            return Losses(refusals.check_in_pipeline(owner, self._loss_fn, sizes), targets, sizes)
        counts = [float(self._weight_fn(target)) for target in targets]
        if not all(0 <= count < math.inf for count in counts):
            raise ValueError(f"weight_fn must give finite numbers, 0 or more, not {counts}")
        return Losses(self._loss_fn, targets, counts)

    def _result(self, flow: Flow) -> Any:
        with self._route.underway():
            return flow.share_result()

    def _whole_loss(self, flow: Flow) -> Tensor:
        loss = cast(Tensor, self._result(flow))
        alone = len(self.data_group.ranks) == 1
        return loss if alone else weights.average(loss, group=self.data_group)

    # For DistributedOptimizer and checkpoints: see seams.py.

    def _counted_elsewhere(self) -> Iterable[Tensor]:
        return self._ties.later_copies()

    def _tied(self) -> Iterable[tuple[Tensor, tuple[str, ...]]]:
        return [(copy.parameter, copy.tie) for copy in self._ties.copies]

    def _adopt(self, optimizer: Optimizer, rounds_by_stage: Callable[[], bool]) -> None:
        if self.stages == 1:
            return
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS needs all parameters in one place, so it cannot span stages")
        _span_stages(self, optimizer, rounds_by_stage)
        clip_grad_norm.watch_torchs_clipping()

    def _gather_state(self) -> state.StateDict | None:
        own = self.state_dict()
        parts = state.gather(
            self.stage_group, (dict(own), getattr(own, _torch.STATE_DICT_METADATA, {}))
        )
        return None if parts is None else state.join_models(parts, self._ties.all)

    def _select_state(self, whole: Mapping[str, Any]) -> state.StateDict:
        return state.part_of_model(whole, self.stage, self.stages, self._ties.all)


def _span_stages(pipe: Pipeline, optimizer: Optimizer, rounds_by_stage: Callable[[], bool]) -> None:
    """Keeps tied weights equal through a step, and makes checkpoints hold all stages' state."""
    own = weakref.proxy(optimizer)
    hooks = seams.hooks_of(optimizer)
    gather_own = hooks.gather or (lambda: own.state_dict())

    def step(update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        may_differ = rounds_by_stage()
        result = update(*args, **kwargs)
        if may_differ:
            pipe._ties.copy_weights()
        return result

    def keys() -> list[state.Keys]:
        tied = {id(copy.parameter): copy.tie[0] for copy in pipe._ties.copies}
        mine = [
            [tied.get(id(p), f"{pipe.stage}:{id(p)}") for p in group["params"]]
            for group in own.param_groups
        ]
        return state.exchange_keys(pipe.stage_group, mine)

    def gather() -> state.StateDict | None:
        all_keys, parts = keys(), state.gather(pipe.stage_group, gather_own())
        return None if parts is None else state.join_optimizers(parts, all_keys)

    def select(whole: state.StateDict) -> state.StateDict:
        return state.part_of_optimizer(whole, keys(), pipe.stage)

    if pipe._ties.copies:
        replace_method(optimizer, "step", step)
    seams.set_hooks(optimizer, hooks._replace(gather=gather, select=select))


def _check(stages: Sequence[object], loss_fn: object, microbatches: int) -> None:
    if not stages:
        raise ValueError("a pipeline needs at least one stage")
    for number, stage in enumerate(stages):
        if not callable(stage):
            raise TypeError(
                f"stage {number} must be a module or a function that builds one, not a "
                f"{type(stage).__name__}"
            )
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, not a {type(loss_fn).__name__}")
    if index(microbatches) < 1:
        raise ValueError(f"microbatches must be 1 or more, not {microbatches}")
    if world.size() % len(stages):
        raise ValueError(
            f"a pipeline of {len(stages)} stages needs {len(stages)} ranks or a multiple of that, "
            f"but this job has {world.size()}. Start it with, say, dpl-run -np {len(stages)}."
        )


def _build(stage: nn.Module | Callable[[], nn.Module], number: int) -> nn.Module:
    try:
        module = stage if isinstance(stage, nn.Module) else stage()
        if not isinstance(module, nn.Module):
            raise TypeError(f"a stage's function must return a module, not {type(module).__name__}")
        return module.to(world.device())
    except Exception as error:
        error.add_note(f"This happened while building stage {number} of the pipeline.")
        raise
