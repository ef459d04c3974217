"""Gives a group the weight of the batch that the script is using, which need not be the newest.

A plain loop uses each batch before it fetches the next, and leaves no choice. Once a batch is
fetched while another waits, or by another thread, batches are marked (marks.py). Each call that
needs a weight then chooses a batch, by the best evidence that there is:

1. the marks on the call's own arguments, or the graph that the backward pass has entered;
2. the batch that has last touched the model;
3. the order of the batches, and which of them the script still holds (iteration.py, guessing.py).
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from dpl import _torch
from dpl.comm import world
from dpl.comm.engine.call_site import call_site
from dpl.comm.no_compile import no_compile
from dpl.comm.warn import warn
from dpl.train import weights
from dpl.train.group import training_group
from dpl.train.loader import advice, marks
from dpl.train.loader.audit import Audit
from dpl.train.loader.guessing import Question, Use, place
from dpl.train.loader.iteration import Batch, Iteration, Reader
from dpl.train.weights import Weight


class _Entry:
    """A hook where a batch has entered a graph. It lives as long as that does."""

    def __init__(self, tracker: "BatchTracker", batch: Batch) -> None:
        self._tracker, self.batch = tracker, batch

    @no_compile
    def __call__(self, _: Any) -> None:
        self._tracker.reached(self.batch)


def tracker_for(group: world.Group | None) -> "BatchTracker":
    owner = training_group(group)
    owner.tracker = owner.tracker or BatchTracker(group)
    return owner.tracker


class BatchTracker:
    """Follows the batches of one group. Its lock is never held while ranks communicate."""

    def __init__(self, group: world.Group | None) -> None:
        self._audit = Audit(group)
        self._group, self._scheduler = group, weakref.ref(world.scheduler_of(group))
        self._lock = threading.RLock()  # the garbage collector may end an iteration at any time
        self._users = weakref.WeakSet([threading.main_thread()])
        self._iterations: list[Iteration] = []  # the one that has last yielded comes last
        self._outside = weights.current(group)  # the weight where no batch gives one
        self._current: Batch | None = None
        self._trained: Batch | None = None
        self._pinned: Batch | None = None
        self._declared: tuple[Batch | None, float, Weight] | None = None  # since the last pass
        # The evidence since the last choice.
        self._touched: Batch | None = None
        self._entries: deque[weakref.ref[_Entry]] = deque(maxlen=8)
        self._reached: tuple[int, list[Batch]] = -1, []
        # Autograd's number for the last pass, and what the passes of this step have found.
        self._task = -1
        self._passed = False
        self._rival: Batch | None = None
        self._of_step: deque[Batch] = deque(maxlen=256)  # a script may never call step()
        self._of_last_step: list[Batch] = []
        self._warned: set[Hashable] = set()

    # What loaders report.

    def begin(self, owner: Reader, site: str, weighs: bool) -> Iteration:
        return Iteration(owner, site, weighs, self._touch)

    def deliver(self, batch: Batch, may_read_ahead: bool) -> None:
        """Unless `may_read_ahead`, marks wait until some call proves ambiguous."""
        with self._lock:
            iteration = batch.iteration
            iteration.thread = threading.current_thread()
            iteration.background = iteration.thread not in self._users
            if iteration.background:
                iteration.trace()
            elif may_read_ahead:
                self._trace_if_waiting(batch)
            if iteration.traced:
                batch.mark()
            iteration.add(batch)
            if self._iterations[-1:] != [iteration]:
                others = [each for each in self._iterations if each is not iteration]
                for each in others:
                    each.unexplained &= each.open or iteration.background
                self._iterations = [*(each for each in others if each.may_be_in_use), iteration]
            if self._declared and self._declared[0] is None and iteration.yielded == 1:
                self._declared = None
            if iteration.background:
                return
            stale = self._touched or self._entries
            if stale and not (batch.marked or any(each.traced for each in self._open())):
                self._forget_touches()
            if self._declared and (self._declared[0] or batch).iteration is iteration:
                self._declared = None
            if iteration.weighs or not (self._current and self._current.iteration.weighs):
                self._activate(batch)

    def _trace_if_waiting(self, batch: Batch) -> None:
        for other in self._iterations:
            if other.waiting and (other.moved or other.behind) and (other.open or other.behind):
                fresh = not other.traced
                other.trace()
                batch.iteration.trace()
                batch.mark()
                if fresh and batch.marked:
                    other.waiting[-1].lost = True

    def end(self, iteration: Iteration) -> None:
        with self._lock:
            iteration.end()
            if not iteration.may_be_in_use:
                self._iterations = [each for each in self._iterations if each is not iteration]
            if iteration.background:
                return
            self._audit.note(iteration)
            if self._declared and self._declared[0] and self._declared[0].iteration is iteration:
                self._declared = None
            if self._current and self._current.iteration is iteration and self._is_in_session():
                rest = [each for each in self._open() if not each.background]
                top = max(reversed(rest), key=lambda each: each.weighs, default=None)
                self._activate(None if top is None else top.recent if top.behind else top.latest)

    @contextmanager
    def pinning(self, batch: Batch) -> Iterator[None]:
        """Inside, this batch is certainly the one in use."""
        self._pinned, batch.was_pinned = batch, True
        try:
            yield
        finally:
            self._pinned = None

    def _open(self) -> list[Iteration]:
        return [each for each in self._iterations if each.open]

    def _is_in_session(self) -> bool:
        return world.is_initialized() and world.scheduler_of(self._group) is self._scheduler()

    # What marks report.

    def _touch(self, batch: Batch, node: Any) -> None:
        thread, iteration = threading.current_thread(), batch.iteration
        if node is None and thread not in self._users:  # such as a teacher, run by the prefetcher
            return
        with self._lock:
            self._touched = batch
            iteration.pass_over(batch)
            if node is not None:
                node.register_prehook(entry := _Entry(self, batch))
                last = self._entries[-1]() if self._entries else None
                if last is None or last.batch is not batch:
                    self._entries.append(weakref.ref(entry))
                self._anticipate(batch)

    def reached(self, batch: Batch) -> None:
        """A backward pass has come to where the batch entered the graph."""
        with self._lock:
            if (task := _torch.current_task()) == self._task:  # its weight is chosen already
                self._note_rival(batch)
                batch.iteration.take(batch)
            elif task == self._reached[0]:
                self._reached[1].append(batch)
            else:
                self._reached = task, [batch]
                self._anticipate(batch)

    def _anticipate(self, batch: Batch) -> None:
        """SyncBatchNorm needs the weight before any gradient arrives."""
        if batch.iteration.weighs and batch is not self._current and self._is_in_session():
            self._activate(batch)

    def _forget_touches(self) -> None:
        self._touched, self._reached = None, (-1, [])
        self._entries.clear()

    # The calls that need a weight.

    def is_provisional(self) -> bool:
        with self._lock:
            return any(
                each.weighs
                and (each.waiting or each.background)
                and (each.uneven or (each.background and _torch.may_be_compiling()))
                for each in self._iterations
            ) or bool(self._current and not self._current.even)

    def begin_pass(self, accumulating: bool, inputs: Any) -> None:
        task = _torch.current_task()
        if task == self._task != -1:
            return
        self._task, self._passed = task, True
        reached = self._reached[1] if self._reached[0] == task else []
        batch = self._train(_batches_in(inputs) or reached)
        if batch and accumulating and math.isnan(weights.current(self._group).total):
            batch.weight = batch.weight._replace(own=batch.share.own, total=batch.share.total)
            self._activate(batch)
            self._warn_once(advice.dropped_samples(batch), anywhere=True)

    def begin_step(self, joined: bool) -> None:
        if not self._passed:  # this rank has skipped it, or has no hooks as the only one
            self._train(self._reached[1])
        batch, rival = self._trained, self._rival
        self._of_last_step = list(self._of_step)
        self._of_step.clear()
        self._passed, self._rival = False, None
        if batch and rival:
            self._warn_once(advice.two_batches(batch, rival))
        if batch and not joined:
            self.compare_loaders(batch)

    def compare_loaders(self, batch: Batch) -> None:
        """Collective, given the batch that all ranks are using."""
        if not batch.unsure and self._audit.is_due(batch.iteration):
            beside = [each for each in self._open() if not each.background]
            self._audit.run(list(dict.fromkeys([batch.iteration, *beside])))

    def before_average(self, value: Any) -> None:
        if self._is_user():
            self._choose(Use.RESULT, _batches_in(value))

    def before_set_weight(self, n: Any) -> None:
        if self._is_user():
            self._choose(Use.WEIGHT, _batches_in(n))

    def declare(self, n: float, weight: Weight) -> None:
        with self._lock:
            batch = self._current if self._current and self._current.iteration.weighs else None
            if batch is None:
                self._outside = weight._replace(batch="")
            else:
                batch.declared = weight._replace(batch=batch.weight.batch)
            self._declared = batch, n, weight
            self._activate(self._current)

    def batch_of(self, owner: Reader, value: Any) -> Batch | None:
        """Returns the batch of one loader that `value` is a result of, if that can be told."""
        self._add_user()
        return self._choose(Use.RESULT, _batches_in(value), owner)

    def closure_loss(self, loss: Any) -> Any:
        batches = self._of_last_step
        if not batches or batches[-1].iteration.open or batches[-1].iteration.behind:
            return weights.average(loss, group=self._group)
        alike = all(batch.is_like(batches[0]) and not batch.declared for batch in batches)
        weight = (batches[0].declared or batches[0].weight) if alike or len(batches) == 1 else None
        mean = weights.weighted_mean(loss, (weight or self._outside).own, self._group)
        if weight is None and not torch.as_tensor(mean).allclose(torch.as_tensor(loss), rtol=1e-6):
            self._warn_once(advice.closure_over(batches[-1].iteration))
        return mean

    def _is_user(self) -> bool:
        """A thread that only logs must not move the training thread's batch."""
        thread = threading.current_thread()
        if thread not in self._users and any(each.thread is thread for each in self._iterations):
            self._add_user()
        return thread in self._users

    def _add_user(self) -> None:
        if (thread := threading.current_thread()) not in self._users:
            with self._lock:
                self._users.add(thread)
                for each in self._iterations:
                    each.background &= each.thread is not thread

    def _train(self, evidence: list[Batch]) -> Batch | None:
        self._add_user()
        declared = self._declared
        batch = self._trained = self._choose(Use.TRAINING, evidence)
        self._declared = None
        if declared:
            self._move(*declared, to=batch if batch and batch.iteration.weighs else None)
        if batch is None or not batch.iteration.weighs:
            if not declared:
                self._warn_if_untraced()
            return None
        if batch.declared:
            self._rival = None
        elif batch.lacks_total:
            total = weights.total_of(batch.weight.own, self._group)
            batch.weight = batch.weight._replace(total=total)
            self._activate(batch)
        if not self._of_step or self._of_step[-1] is not batch:
            self._of_step.append(batch)
        return batch

    def _move(self, given_to: Batch | None, n: float, weight: Weight, to: Batch | None) -> None:
        """Gives set_weight's weight to the batch that the pass has shown to be in use."""
        owners = {each.iteration.owner for each in (given_to, to) if each}
        if to is given_to or len(owners) > 1:  # then it was for a validation batch
            return
        size = world.size(self._group)
        if any(each and each.share.total < size for each in (given_to, to)):  # it has filler
            own = 0.0 if to and to.weight.filler else n
            weight = weight._replace(own=own, total=weights.total_of(own, self._group))
        if given_to:
            given_to.declared = None
        if to:
            to.declared = to.weight._replace(own=weight.own, total=weight.total)
        else:
            self._outside = Weight(weight.own, weight.total)
        self._activate(to or self._current)

    # Choosing.

    def _choose(self, use: Use, evidence: list[Batch], owner: Reader | None = None) -> Batch | None:
        with self._lock:
            training, current = use is Use.TRAINING, self._current
            pinned = self._pinned
            if pinned and not (current is pinned and self._is_only_choice(pinned, owner)):
                evidence = [pinned]
            if current and not (evidence or self._touched) and self._is_only_choice(current, owner):
                current.iteration.take(current)
                current.trained |= training
                return current
            question = Question(use, owner, self._trained if training else current, self._touched)
            evidence = evidence or self._from_touches(training)
            own = [batch for batch in evidence if batch.iteration.on_touch == self._touch]
            found = question.answer([] if pinned else self._iterations, own)
            self._touched = None
            for batch in found:
                iteration = batch.iteration
                if len(iteration.waiting) > 1:
                    iteration.trace()
                iteration.take(batch)
                batch.trained |= training
                outlasts = (iteration.behind or iteration.stored) and not (training and evidence)
                if outlasts and (iteration.open or (use is Use.RESULT and iteration.has_more)):
                    iteration.places.add(place())
                if iteration not in self._iterations:
                    self._iterations.insert(0, iteration)
            chosen = max(reversed(found), key=lambda each: each.iteration.weighs, default=None)
            if training:
                self._forget_touches()
                for iteration in self._iterations:
                    iteration.moved = False
            weighs = chosen is not None and chosen.iteration.weighs
            if chosen is not current and (weighs or owner is None):
                self._activate(chosen)
            if training:
                for batch in found:
                    self._note_rival(batch)
            return chosen

    def _is_only_choice(self, batch: Batch, owner: Reader | None) -> bool:
        """Says whether this is a plain loop."""
        iteration = batch.iteration
        alone = len(self._iterations) == 1 and iteration.open and owner in (None, iteration.owner)
        newest = batch is iteration.latest and len(iteration.waiting) < 2
        return alone and newest and not batch.marked

    def _from_touches(self, training: bool) -> list[Batch]:
        if not training:
            return [self._touched] if self._touched else []
        entries = filter(None, (entry() for entry in reversed(self._entries)))
        return [entry.batch] if (entry := next(entries, None)) else []

    def _activate(self, batch: Batch | None) -> None:
        self._current, weight = batch, self._outside
        if batch is not None and batch.iteration.weighs and not batch.unsure:
            weight = batch.declared or batch.weight
        elif batch is not None and batch.iteration.weighs:
            # As on a rank that cannot tell the batch, wherever that makes no difference.
            even = Weight(1, world.size(self._group)) if batch.even else None
            weight = (batch.declared or even or batch.weight)._replace(batch="")
        elif batch is not None and not batch.iteration.background:
            weight = weight._replace(batch=batch.weight.batch)
        weights.assign(weight, self._group)

    # Warnings.

    def _note_rival(self, batch: Batch) -> None:
        trained = self._current
        if trained and batch.iteration.weighs and not (batch.is_like(trained) or trained.declared):
            self._rival = batch

    def _warn_if_untraced(self) -> None:
        for each in self._iterations:
            if each.weighs and each.uneven and each.unexplained and (each.blind or not each.open):
                self._warn_once(advice.untraced(each))

    def _warn_once(self, message: str, anywhere: bool = False) -> None:
        """With `anywhere`, this rank may be the only one to have the evidence."""
        if message not in self._warned:
            self._warned.add(message)
            warn(message, anywhere or world.rank(self._group) == 0, call_site())


def _batches_in(value: Any) -> list[Batch]:
    return cast(list[Batch], list(marks.sources_of(value)))
