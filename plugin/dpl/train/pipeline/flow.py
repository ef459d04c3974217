"""Takes one batch through this rank's stage, by the instructions of the 1F1B schedule."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from dpl.comm import world
from dpl.comm.engine.operation import Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.errors import DplError, PeerError, StallError
from dpl.train.pipeline import messages, microbatches, schedule, stage
from dpl.train.pipeline.messages import MessageLayout, TensorMessage, Values, pack
from dpl.train.pipeline.microbatches import BatchInfo
from dpl.train.pipeline.schedule import Action, Instruction, Microstep


@dataclass
class Route:
    """This rank's place among the stages of its replica."""

    group: world.Group
    stage: int
    channel: Hashable
    last_layouts: dict[Header, MessageLayout] = field(default_factory=dict)

    @property
    def stages(self) -> int:
        return len(self.group.ranks)

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def links(self) -> list[int]:
        return [link for link in (self.stage - 1, self.stage) if 0 <= link < self.stages - 1]

    def inline_links(self) -> frozenset[int]:
        """Returns the links that run through shared memory."""
        engine = world.engine()
        if world.device().type != "cpu" or engine.backend_name == engine.job.network:
            return frozenset()
        hosts = [engine.job.hosts[rank] for rank in self.group.ranks]
        return frozenset(link for link in self.links if hosts[link] == hosts[link + 1])

    def scheduler_on(self, link: int) -> GroupScheduler:
        return world.engine().pair(self.group.ranks[link + (link == self.stage)])

    @contextmanager
    def underway(self) -> Iterator[None]:
        """Breaks the pipeline's groups after an error, which also tells the other stages.

        Otherwise messages of this batch could be taken for the next one's.
        """
        try:
            yield
        except BaseException as error:
            if self.stages > 1:
                self._fail_groups(error)
            raise

    def _fail_groups(self, error: BaseException) -> None:
        if not isinstance(error, PeerError | StallError):
            cause = error
            error = DplError(
                f"{type(cause).__name__} interrupted stage {self.stage} of a pipeline, so the "
                "stages are out of step. To go on, call dpl.shutdown() and dpl.init() on all "
                "ranks, and build the pipeline again."
            )
            error.__cause__ = cause
        for scheduler in (*map(self.scheduler_on, self.links), world.scheduler_of(self.group)):
            scheduler.fail(error, raised=True)


@dataclass
class PipelineCall:
    """One call of the pipeline."""

    name: str
    x: Any
    batch: BatchInfo
    most_microbatches: int
    # Given the microbatches' sizes. None if the outputs are wanted.
    losses: Callable[[list[int]], stage.Losses] | None
    training: bool = False
    scale: Callable[[Tensor], Tensor] = lambda loss: loss
    before_last_backward: Callable[[], None] = lambda: None


class Flow:
    """Runs one call of the pipeline on this stage."""

    def __init__(self, route: Route, module: nn.Module, call: PipelineCall) -> None:
        self._route, self._module, self._call = route, module, call
        self._batch = call.batch
        self._graphs = stage.Graphs()
        self._started: dict[tuple[int, Microstep], Operation] = {}
        self._received: dict[Microstep, TensorMessage] = {}
        self._to_send: dict[Microstep, TensorMessage] = {}
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._losses: stage.Losses | None = None
        self._seeds: list[Tensor] = []  # the gradient of the latest loss
        self._count = 0

    def run(self) -> None:
        route, call = self._route, self._call
        if route.stage:
            self._learn_batch()
        sizes = self._batch.sizes(call.most_microbatches)
        self._count = len(sizes)
        if route.stage == 0:
            self._inputs = microbatches.split(call.x, sizes)
        if route.is_last and call.losses is not None:
            self._losses = call.losses(sizes)
        inline = route.inline_links()
        steps = schedule.program(route.stage, route.stages, self._count, call.training, inline)
        for step in steps[bool(route.stage) :]:
            if step.action is Action.COMPUTE:
                self._compute(step.work)
            else:
                self._communicate(step)

    def share_result(self) -> Values:
        """Gives all stages the last stage's loss or outputs."""
        route, scheduler = self._route, world.scheduler_of(self._route.group)
        header = Header(route.channel, f"the end of {self._call.name}")
        if not route.is_last:
            receiving = messages.receiving(header, route.stages - 1, route.last_layouts)
            return cast(TensorMessage, scheduler.run(receiving)).values
        result = self._losses.mean() if self._losses else microbatches.join(self._outputs)
        if route.stages == 1:
            return result
        message = pack(result)[0]
        scheduler.run(messages.sending(header, message))
        return message.values

    def _learn_batch(self) -> None:
        """Receives the first message, which tells how many there will be."""
        route = self._route
        first = schedule.program(route.stage, route.stages, 1, self._call.training)[0]
        self._communicate(first)
        earlier = cast(BatchInfo, self._received[first.work].label)
        ranks = route.group.ranks[route.stage - 1], route.group.ranks[route.stage]
        self._batch = self._batch.merged_with(earlier, ranks)

    def _communicate(self, step: Instruction) -> None:
        scheduler, key = self._route.scheduler_on(step.link), (step.link, step.work)
        if step.action is Action.START:
            self._started[key] = scheduler.submit(self._message(scheduler, step))
            return
        if step.action is Action.FINISH:
            message = scheduler.wait(self._started.pop(key))
        else:
            message = scheduler.run(self._message(scheduler, step))
        if message is not None:
            self._received[step.work] = message

    def _message(self, scheduler: GroupScheduler, step: Instruction) -> Operation:
        route, work = self._route, step.work
        source = step.link + work.backward
        what = "gradient from stage" if work.backward else "activation from stage"
        details = (what, source), ("microbatch", work.microbatch)
        header = Header(route.channel, self._call.name, details)
        label = self._batch if work == Microstep(False, 0) else None
        if source != route.stage:
            return messages.receiving(header, 1 - scheduler.rank, route.last_layouts, label)
        return messages.sending(header, self._to_send.pop(work)._replace(label=label))

    def _compute(self, work: Microstep) -> None:
        try:
            if work.backward:
                self._backward(work)
            else:
                self._forward(work)
        except Exception as error:
            direction = "backward" if work.backward else "forward"
            error.add_note(
                f"This happened in stage {self._route.stage} of the pipeline, in the {direction} "
                f"pass of microbatch {work.microbatch}."
            )
            raise

    def _forward(self, work: Microstep) -> None:
        route, index, training = self._route, work.microbatch, self._call.training
        if route.stage == 0:
            inputs = self._inputs[index]
        elif training:
            inputs = self._graphs.enter(index, self._received.pop(work))
        else:
            inputs = self._received.pop(work).values
        outputs = stage.call(self._module, inputs)
        ends: list[Tensor] = []
        if not route.is_last:
            self._to_send[work], ends = pack(outputs)
        elif self._losses is None:
            self._outputs.append(outputs)
        elif (term := self._losses.term(index, outputs)) is not None and training:
            if not term.requires_grad:
                raise RuntimeError("the loss does not depend on anything that requires a gradient")
            ends = [self._call.scale(term)]
        if training:
            self._graphs.leave(index, ends)
            self._seeds = [torch.ones_like(end) for end in ends] if route.is_last else []

    def _backward(self, work: Microstep) -> None:
        gradients = self._seeds if self._route.is_last else self._received.pop(work).values
        if work.microbatch == self._count - 1:
            self._call.before_last_backward()
        message = self._graphs.backward(work.microbatch, list(gradients))
        if self._route.stage:
            self._to_send[work] = message
