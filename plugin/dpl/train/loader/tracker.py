"""Follows a group's loops, to know the batch that the script is using. It need not be the newest.

A plain loop uses each batch before it fetches the next, and leaves no choice. Once a batch is
fetched while another waits, or by another thread, batches are marked (marks.py), and each call that
needs a weight searches for its batch (search.py). batch_weight.py then gives the group its weight.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from dpl import _torch
from dpl.comm import world
from dpl.errors import DplError
from dpl.train.draws.switch import switch
from dpl.train.graphs import Root
from dpl.train.group import TrainingGroup, Weight, training_group
from dpl.train.loader import advice, marks
from dpl.train.loader.batch_weight import BatchWeight
from dpl.train.loader.checks.audit import Audit
from dpl.train.loader.iteration import Batch, Choice, Iteration, Reader
from dpl.train.loader.search import Answer, Question, Use, made_in_time, search
from dpl.train.loader.stored import StoredBatchCheck, UnknownBatch
from dpl.train.weighting import pass_weight, weights
from dpl.train.weighting.backward_call import BackwardCall

if TYPE_CHECKING:
    from dpl.train.loader.position import LoaderPlace
    from dpl.train.microbatches.loop import MicrobatchLoop


def tracker_for(group: world.Group | None) -> "BatchTracker":
    owner = training_group(group)
    if owner.tracker is None:
        pass_weight.watch_backward_calls()
        owner.tracker = BatchTracker(owner)
    return owner.tracker


class RunOut(NamedTuple):
    """A plain loop that has reached the end of its epoch."""

    began: int  # the tracker's `fetches` at its iter()
    ended: int
    batches: int


class BatchTracker:
    """Follows the batches of one group. Its lock is never held while ranks communicate."""

    def __init__(self, owner: TrainingGroup) -> None:
        self._owner, self._group, self._scheduler = owner, owner.group, owner.scheduler
        self._size = owner.scheduler.size
        self.audit, self._stored = Audit(owner.group), StoredBatchCheck(owner.group)
        self._lock = threading.RLock()  # the garbage collector may end an iteration at any time
        self._users = weakref.WeakSet([threading.main_thread()])  # the threads that use batches
        self._iterations: list[Iteration] = []  # the one last fetched from, or used, comes last
        self.fetches = 0  # from all loaders, by the threads that use batches
        self.last_run_out: RunOut | None = None
        self.weight = BatchWeight(owner)
        self.is_pinned = False  # backward calls are the parts of one pass over the current batch
        self.microbatch_loop: MicrobatchLoop | None = None  # the latest
        # What the marks have shown. A pass resets all three, and an unmarked fetch the first two.
        self._touched: Batch | None = None  # since the last search
        self._in_graphs: deque[Batch] = deque(maxlen=2)
        self._has_marked_graph = False
        self._since_node = 0  # they say nothing of a loss whose node is older
        # The last pass.
        self._trained: Batch | None = None
        self._objection: str | None = None
        self._loss: Tensor | None = None
        self._unknown_pass: BackwardCall | None = None  # under way, on no known batch

    # What loaders report.

    def begin(self, owner: Reader, start: "LoaderPlace", site: str, weighs: bool) -> Iteration:
        """Returns the record of a new epoch, or of the last if a prefetcher runs on from that."""
        with self._lock:
            thread = threading.current_thread()
            for each in self._iterations:
                # A prefetcher may read all that was left of a resumed epoch before any is used.
                is_ahead = each.behind or (each.start.position and each.used is None)
                goes_on = each.background or each.blind or (is_ahead and each.has_more)
                if each.owner is owner and each.exhausted and each.thread is thread and goes_on:
                    each.open, each.exhausted = True, False
                    return each
            member = self._scheduler.rank, self._size
            return Iteration(owner, start, site, weighs, member, self._touch)

    def deliver(self, batch: Batch) -> None:
        with self._lock:
            iteration = batch.iteration
            iteration.thread = threading.current_thread()
            iteration.background = not self.is_user()
            if iteration.background:
                iteration.trace()
            else:
                self._trace_if_ambiguous(batch)
            iteration.add(batch)
            self._stored.note(batch)
            if iteration.background:
                if iteration not in self._iterations:
                    self._iterations.append(iteration)
                return
            self.fetches += 1
            self._put_last(iteration)
            switch.enter(iteration)
            self.audit.evaluations.fetched(batch)
            self.weight.note_fetch(iteration, self._in_graphs[-1] if self._in_graphs else None)
            if not batch.marked:
                self._forget_touches()
            if iteration.weighs or not self.weight.weighed:
                self.weight.use(iteration.waiting[0] if iteration.behind else batch)

    def _trace_if_ambiguous(self, batch: Batch) -> None:
        iteration = batch.iteration
        earlier = iteration.latest if iteration.used is None else None
        if earlier and batch.for_training and not earlier.for_training:
            iteration.waiting.clear()  # no_grad() is how a script says that it has skipped them
        # A batch of this loader, perhaps of an earlier epoch, waits for its backward pass.
        for pending in self._in_graphs:
            if pending.iteration.owner is iteration.owner:
                iteration.trace()
        for each in self._iterations:
            has_unused = bool(each.waiting) and (each.behind or (each.open and each.fetched))
            recent = None if each is iteration else each.recent
            is_rival = recent is not None and recent.awaits_pass(self._trained)
            may_store = each is iteration and self.audit.evaluations.has_run_no_model(each)
            # An evaluation may draw from the training iterator, while a batch that was fetched
            # for training is still unused.
            is_put_off = each is iteration and has_unused and each.waiting[-1].for_training
            may_be_late = each.behind or may_store or is_put_off
            if (has_unused or is_rival) and (batch.for_training or may_be_late):
                each.trace()
                iteration.trace()
            # An evaluation may never call dpl, so it gets a mark only where a batch differs.
            elif has_unused and each is iteration and not batch.is_same_size(each.waiting[-1]):
                batch.follow()

    def end(self, iteration: Iteration) -> None:
        with self._lock:
            iteration.end()
            switch.leave(iteration)
            if iteration.background:
                return
            if iteration.used is None and self.audit.evaluations.has_run_no_model(iteration):
                self._stored.note_unused(iteration)
            self.audit.evaluations.ended(iteration)
            self.weight.note_end(iteration)
            latest = iteration.latest
            # A script may fetch between a forward pass and its backward pass.
            awaits_backward = latest in self._in_graphs and latest in iteration.waiting
            has_seen_all = latest is not None and self._touched is latest
            has_seen_all &= not (iteration.behind and awaits_backward)
            if has_seen_all:
                self._touched = None
            elif iteration.behind and (iteration.has_more or iteration.blind):
                return  # the script's loop goes on
            may_come = iteration.used is None and iteration.has_marks and not has_seen_all
            if not (may_come or iteration.may_be_stored) and iteration in self._iterations:
                self._iterations.remove(iteration)
            if self.weight.in_use and self.weight.in_use.iteration is iteration:
                self._return_to_outer_loop()

    def _put_last(self, iteration: Iteration) -> None:
        """Also forgets the iterations that have ended, since the script has turned to this one."""
        others = [e for e in self._iterations if e is not iteration and e.may_be_in_use]
        self._iterations = [*others, iteration]

    def _return_to_outer_loop(self) -> None:
        running = [each for each in self._iterations if each.open and not each.background]
        outer = max(reversed(running), key=lambda each: each.weighs, default=None)
        batch = None if outer is None else outer.recent if outer.behind else outer.latest
        if batch is not self.weight.in_use:
            self.weight.use(batch)

    # What marks report.

    def _touch(self, batch: Batch, node: Any) -> None:
        # Neither a teacher that the prefetcher runs, nor a forward pass that backward repeats.
        if (node is None and not self.is_user()) or _torch.current_task() != -1:
            return
        with self._lock:
            before = self.weight.in_use or self._touched
            self._touched, batch.iteration.shows_use = batch, True
            if batch.iteration not in self._iterations:  # the script has stored the batch
                self._iterations.insert(0, batch.iteration)
            if is_new := node is not None and batch not in self._in_graphs:
                self._in_graphs.append(batch)
                self._has_marked_graph, self._since_node = True, _torch.node_number(node)
                is_peek = batch.iteration.yielded == 1 and not batch.iteration.exhausted
                if batch.trained or batch.iteration.background or not is_peek:
                    switch.enter(batch.iteration)  # no fetch on this thread may have announced it
            # Batch norm needs the weight in the forward pass, also in a teacher's, which makes no
            # graph. But a look at a stored batch makes none either. So a pass with no graph
            # changes the weight only if it is on a waiting batch of the loop that is in use.
            is_same_loop = before and before is not batch and before.iteration is batch.iteration
            is_next = is_same_loop and batch in batch.iteration.waiting
            if batch.iteration.weighs and (is_new or is_next):
                self.weight.use(batch)

    def _forget_touches(self) -> None:
        self._touched = None
        self._in_graphs.clear()

    # Passes and steps.

    def before_backward(self, call: BackwardCall) -> None:
        """Gives the group the weight of the batch behind the loss, before any gradient is made."""
        if self.is_pinned:
            return self.audit.evaluations.trained(self.weight.in_use)
        nodes = [loss.grad_fn for loss in call.losses]
        made = max(map(_torch.node_number, nodes), default=math.inf)
        self._train(Use.PASS, self._marked_behind(call.roots, made), roots=call.roots, made=made)
        self._since_node = _torch.next_node_number()
        if self._trained is None and self.weight.is_even_outside:
            self._unknown_pass = call
            call.hooks.callback(setattr, self, "_unknown_pass", None)
        self._share_draws_after(call.hooks)
        self._loss = losses[0].detach() if len(losses := call.losses) == 1 else None

    def _marked_behind(self, roots: Sequence[Root], made: float) -> list[Batch]:
        """Lists the marked batches in a loss. It walks the graph only where that is in doubt.

        `made` is the number of the loss's node.
        """
        in_graphs = self._in_graphs
        if len(self._iterations) < 2 and made >= self._since_node:
            if not self._has_marked_graph:
                return []
            if len(in_graphs) == 1 and in_graphs[0].iteration.open:
                return list(in_graphs)
        has_marks = self._has_marked_graph or any(each.has_marks for each in self._iterations)
        return cast(list[Batch], marks.sources_in_graph(roots)) if has_marks else []

    @contextmanager
    def pinning(self, source: Any, trains: bool = True) -> Iterator[None]:
        """Makes the backward calls inside one pass. `source` is a `Batch`, or tensors of one."""
        if isinstance(source, Batch):
            source.was_pinned = source.iteration.shows_use = True
        marked = [source] if isinstance(source, Batch) else _batches_in(source)
        if trains:  # a pipeline needs the weights of a pass for its evaluation too
            self._train(Use.PASS, marked, learns=torch.is_grad_enabled())
        else:
            self._add_user()
            with self._lock:
                self._accept(Use.AVERAGE, Answer(list(map(Choice, marked))))
        with ExitStack() as after_pass:
            if trains and torch.is_grad_enabled():
                self._share_draws_after(after_pass)
            self.is_pinned = True
            after_pass.callback(setattr, self, "is_pinned", False)
            yield

    def _share_draws_after(self, after_pass: ExitStack) -> None:
        """All ranks draw alike once they have the same gradients, so not under no_sync()."""
        reducer = self._owner.reducer
        if self._size == 1 or reducer is None or not self._owner.steppers:
            return
        switch.begin_pass()
        if all(each.syncing for each in reducer.sets.all()):
            after_pass.callback(switch.end_pass)

    def _train(
        self,
        use: Use,
        marked: list[Batch],
        learns: bool = True,
        roots: Sequence[Root] = (),
        made: float = math.inf,
    ) -> None:
        self._add_user()
        with self._lock:
            answer = made_in_time(self._search(use, marked, roots=roots), made)
            for each in marked:
                if each.trained and each.iteration.yielded == 1:  # it is the loop's only batch
                    each.iteration.calls = each.iteration.calls.with_next_batch()
            if use is Use.PASS and answer.choices:
                self._refuse_cycle_over_rest(answer.choices[-1].batch)
            batch = self._trained = self._accept(use, answer)
            self._forget_touches()
            self._has_marked_graph = False
            if learns:
                self.audit.evaluations.trained(batch)
            for choice in answer.choices:
                choice.batch.trained = choice.batch.iteration.owner.is_trained_on = True
            for iteration in self._iterations:
                iteration.fetched &= iteration.behind  # what this pass has left is not for training
        is_declared = self.weight.note_pass(batch)
        self._objection = answer.objection
        if answer.objection and is_declared:
            # The script's own weight is right for whichever batch it uses, unless that is filler.
            waiting = list(batch.iteration.waiting) if batch and batch.iteration.weighs else ()
            if all(each.share.fills(self._size) for each in waiting):
                self._objection = None

    def _refuse_cycle_over_rest(self, batch: Batch) -> None:
        loop = batch.iteration
        is_repeated = batch.is_first and batch.trained and batch is not loop.recent
        if loop.start.position and loop.is_over and is_repeated:
            self._owner.objections.refuse(advice.repeated_rest(loop))

    def begin_pass(self, accumulating: bool) -> None:
        """Collective under a `weight_fn`. The pass has turned out to reach the group's model."""
        if objection := self._objection:
            self._objection = None
            raise DplError(objection)
        if self._unknown_pass is not None:
            self._stored.note_pass(self._unknown_pass)
        batch = self._trained
        if batch is None or batch is not self.weight.in_use or not batch.iteration.weighs:
            return
        if batch.lacks_total and not batch.declared:
            total = weights.total_of(batch.weight.own, self._group)
            batch.weight = batch.weight._replace(total=total)
            self.weight.use(batch)
        if accumulating and math.isnan(self._owner.weight.total):
            raise DplError(advice.dropped_samples(batch), [world.rank()])

    def begin_step(self, joined: bool) -> None:
        if not self.weight.of_step:  # this rank has skipped its pass, or assigns gradients itself
            self._train(Use.STEP, list(self._in_graphs)[-1:])
        self.weight.note_step()
        self.begin_pass(accumulating=False)
        self._stored.compare(joined)
        if self._trained and not joined:
            self.compare_loaders(self._trained)

    def compare_loaders(self, batch: Batch) -> None:
        """Collective, given the batch that all ranks are using."""
        if not batch.unsure and self.audit.is_due(batch.iteration):
            beside = [each for each in self._iterations if each.open and not each.background]
            self.audit.run(list(dict.fromkeys([batch.iteration, *beside])))

    @property
    def weighed_by_rows(self) -> Batch | UnknownBatch | None:
        """The batch of the last pass, unless the script has said how much that counts."""
        return self.in_use_by_rows if self._trained is self.weight.in_use else None

    @property
    def in_use_by_rows(self) -> Batch | UnknownBatch | None:
        """The batch in use, if the weight is its rows rather than the script's."""
        if (batch := self.weight.in_use) is None:
            return self._stored.unknown_batch if self.weight.is_even_outside else None
        is_scripts = batch.declared or batch.iteration.owner.has_weight_fn
        return batch if batch.iteration.weighs and not is_scripts else None

    # Results and set_weight.

    def weight_of(self, value: Any, for_many_batches: bool) -> Weight:
        """Returns the weight of the batch that `value` is a result of."""
        self.audit.evaluations.means += for_many_batches
        self._find(Use.MEAN if for_many_batches else Use.AVERAGE, value)
        batch = self.weight.weighed
        return (batch.declared or batch.weight) if batch else self._owner.weight

    def rows_of_copy(self) -> float | None:
        """Returns the weight of a result of no known batch, if it may be of a stored copy."""
        is_unknown = self.weight.in_use is None and self.weight.is_even_outside
        return self._stored.rows_of_copy() if is_unknown else None

    def batch_of(self, owner: Reader, value: Any) -> Batch | None:
        """Returns the batch of one loader that `value` is a result of, if that can be told."""
        self._add_user()
        with self._lock:
            own = [each for each in self._iterations if each.owner is owner]
            shown = [*_batches_in(value)] or [*filter(None, [self._touched])]
            marked = [batch for batch in shown if batch.iteration.owner is owner]
            answer = search(Question(Use.GATHER, marked, own[-1].recent if own else None), own)
            if answer.objection:
                raise DplError(answer.objection)
            return self._accept(Use.GATHER, answer) if answer.choices else None

    def before_set_weight(self, n: Any) -> None:
        self._find(Use.WEIGHT, n)

    def declare(self, n: float, weight: Weight) -> None:
        with self._lock:
            if not self.weight.weighed:
                self._stored.forget()
                self._iterations = [e for e in self._iterations if e.open or e.has_more]
            self.weight.declare(n, weight)

    def _find(self, use: Use, value: Any) -> None:
        if any(each.thread is threading.current_thread() for each in self._iterations):
            self._add_user()
        if self.is_pinned or not self.is_user():  # a thread that only logs must not move the batch
            return
        with self._lock:
            shown = _batches_in(value) or [*filter(None, [self._touched])]
            marked = [batch for batch in shown if batch.iteration in self._iterations]
            answer = self._search(use, marked, value)
            if answer.objection:
                raise DplError(answer.objection)
            self._accept(use, answer)

    # Choosing a batch.

    def _search(
        self, use: Use, marked: list[Batch], value: Any = None, roots: Sequence[Root] = ()
    ) -> Answer:
        iterations, current = self._iterations, self.weight.in_use
        if current and not marked and iterations == [current.iteration] and current.is_plain:
            return Answer([Choice(current)])
        own = [batch for batch in marked if batch.iteration.on_touch == self._touch]
        call = Question(use, own, current, self._trained, value, self._loss, roots)
        return search(call, iterations)

    def _accept(self, use: Use, answer: Answer) -> Batch | None:
        self._touched = None
        if not answer.choices:
            self._return_to_outer_loop()
            return self.weight.in_use
        for batch, is_certain in answer.choices:
            batch.iteration.take(batch, is_certain, use)
            if use.trains:
                switch.join(batch.iteration)
            elif not batch.trained:
                switch.leave(batch.iteration)  # as after the last result of an evaluation
        self._put_last(batch.iteration)
        if batch is not self.weight.in_use and (batch.iteration.weighs or use is not Use.GATHER):
            self.weight.use(batch)
        return batch

    def is_user(self) -> bool:
        """Says whether this thread uses batches, rather than fetching them for another."""
        return threading.current_thread() in self._users

    def _add_user(self) -> None:
        if not self.is_user():
            with self._lock:
                self._users.add(thread := threading.current_thread())
                for each in self._iterations:
                    each.background &= each.thread is not thread


def _batches_in(value: Any) -> list[Batch]:
    return cast(list[Batch], list(marks.sources_of(value)))
