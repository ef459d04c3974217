"""Keeps the batches that an iteration has yielded, and tells by their order which is in use.

used        waiting                       A script that reads ahead is *behind*: it uses
[ 3 ]       [ 4 ] [ 5 ] [ 6 ] <- loader   a batch while later ones wait.

A script has moved on once it has fetched again, or has let go of the batch that it used. It then
uses the oldest waiting batch that it still holds. A batch that has vanished unused was either
skipped or copied. Where nothing shows which, the iteration is *blind*.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from dpl import _torch
from dpl.comm.builders import even_split
from dpl.train.group import Weight
from dpl.train.loader.fetch import Fetched
from dpl.train.loader.fingerprint import Fingerprint
from dpl.train.loader.marks import Traceable
from dpl.train.loader.shares import proportions_of
from dpl.train.losses.loss_terms import Head

if TYPE_CHECKING:
    from dpl.train.loader.position import LoaderPlace

_MOST_WAITING = 256  # a loop that never calls dpl would otherwise keep a record of every batch


class Batch(Traceable):
    """What is known of one rank's share, once the loader has yielded it."""

    is_known = True

    def __init__(
        self,
        iteration: "Iteration",
        item: Fetched,
        weight: Weight,
        place: "LoaderPlace",
        is_last: bool,
    ) -> None:
        super().__init__(item.batch)
        self.iteration, self.weight = iteration, weight
        self.place = place  # where to resume after it
        self.share, self._kept = item.share, item.kept
        self.is_first = not iteration.yielded  # of its iteration
        self.is_last = is_last  # of its epoch, if that has a known length
        self.declared: Weight | None = None  # by set_weight
        self.for_training = torch.is_grad_enabled()
        # No node of the fetching thread with a lower number depends on it.
        self._first_node = _torch.next_node_number()
        self._has_entered_graph = False
        self.trained = False
        self.had_local_pass = False
        self.repeated_rows = 0  # of the microbatches that FSDP has had this rank run again
        # What the ranks agreed on for passes that then raised. See weighting/term_factors.py.
        self.failed_openings: dict[bool, Any] = {}
        self.was_pinned = False  # all ranks have named it as the one in use

    @property
    def even(self) -> bool:
        return self.share.proportions == 0

    @property
    def rows(self) -> int:
        """The samples that this rank's batch holds, which may be filler."""
        return self._kept or min(self.share.multiple_of, self.share.total) or 1

    @property
    def rows_on_ranks(self) -> set[int]:
        """The sizes of the ranks' shares, or none where those are not just an even split."""
        counts = even_split(self.share.total, self.iteration.member[1])
        is_even_split = (
            self.share.proportions == proportions_of(counts) and self.share.multiple_of == 1
        )
        return {max(rows, 1) for rows in counts} if is_even_split else set()

    @property
    def unsure(self) -> bool:
        """Without marks, ranks may differ in what they can tell of another thread's batches."""
        return self.iteration.background and not (self.marked or self.was_pinned)

    @property
    def is_plain(self) -> bool:
        """Says whether it is the only batch of its iteration that the script can be using."""
        iteration = self.iteration
        in_turn = iteration.open and not (iteration.behind or iteration.background)
        return in_turn and self is iteration.latest and len(iteration.waiting) < 2

    @property
    def lacks_total(self) -> bool:
        """Says whether all ranks must add up their weights before they train on it."""
        return self.share.proportions is None and math.isnan(self.weight.total)

    def rows_in(self, head: Head) -> float:
        """Returns the number of samples that a loss on this batch is over."""
        return self.weight.own

    def is_like(self, other: "Batch | None") -> bool:
        """Says, alike on all ranks, whether the two have the same shares. None has even ones."""
        own = self.share.proportions
        return other is self or (
            own not in (None, -1) and own == (other.share.proportions if other else 0)
        )

    def awaits_pass(self, trained: "Batch | None") -> bool:
        """Says whether it may be for training, and is newer than the batch of the last pass."""
        is_newer = trained is None or self.serial > trained.serial
        return is_newer and self.for_training and self.iteration.open and not self.trained

    def came_after(self, node: float) -> bool:
        """Says whether this thread had made the node of that number before it used the batch."""
        return node < self._first_node and self.iteration.thread is threading.current_thread()

    def is_same_size(self, other: "Batch | None") -> bool:
        return self.is_like(other) and (other is None or other.share.total == self.share.total)

    def touched(self, node: Any) -> None:
        if node is not None and not self._has_entered_graph:
            self._has_entered_graph = True
            if self.followed and self.iteration.thread is threading.current_thread():
                self._first_node = _torch.node_number(node)
        self.iteration.on_touch(self, node)


class Choice(NamedTuple):
    batch: Batch
    is_certain: bool = True


class Reader:
    """What one loader's iterations have found out. It holds neither the loader nor its data."""

    def __init__(self, split: bool, has_weight_fn: bool) -> None:
        self.split, self.has_weight_fn = split, has_weight_fn
        self.fingerprint: Fingerprint | None = None
        self.is_local = False  # each rank's results from it are its own
        # The name of the first batch that gather() was called on.
        self.first_gathered: str | None = None
        self.verified = False  # the ranks have compared their fingerprints
        self.is_trained_on = False  # some batch of the loader has had a pass or a step
        self.resume_after: Iteration | None = None  # the one whose batch was last used


class CallCounts(NamedTuple):
    """Counts the script's calls of dpl for each batch, by their kind."""

    now: Counter[Hashable]
    most: Counter[Hashable]  # that any earlier batch has had
    fewest: Counter[Hashable] | None = None

    def with_next_batch(self) -> "CallCounts":
        fewest = self.now if self.fewest is None else self.fewest & self.now
        return CallCounts(Counter(), self.most | self.now, fewest)


class Iteration:
    """One loop over a loader. It spans several epochs, if a prefetcher reads across their ends."""

    def __init__(
        self,
        owner: Reader,
        start: "LoaderPlace",
        site: str,
        weighs: bool,
        member: tuple[int, int],
        on_touch: Callable[[Batch, Any], None],
    ) -> None:
        """Unless it `weighs`, the weights are left to the script."""
        self.owner, self.site, self.weighs, self.on_touch = owner, site, weighs, on_touch
        self.member = member  # this rank in the loader's group, and the group's size
        self.start = start  # where the loader was before its first batch

        # What the loader has done.
        self.thread = threading.current_thread()  # the thread that fetched last
        self.background = False  # a prefetcher's thread fetches, not the training thread
        self.open, self.exhausted = True, False
        self.yielded = self.rows = 0  # batches, and this rank's rows in them with filler
        self.had_filler = False  # on any rank
        self.uneven = False  # some batch has had uneven shares
        self.varies = False  # some batch was divided otherwise than the one before
        self.newest: deque[Batch] = deque(maxlen=3)

        # How far the script has come.
        self.waiting: deque[Batch] = deque()
        self.used: Batch | None = None  # the used batch that comes last in the loader's order
        # The batch that was used last. It is an earlier one where stored batches are used again.
        self.recent: Batch | None = None
        self._recent_was_held = False
        self.calls = CallCounts(Counter(), Counter())
        self.fetched = False  # it has yielded since a batch was last used

        # What kind of loop it is. A plain one is never traced, behind or blind.
        # With `traced`, all its batches are marked from now on. The rest of a resumed epoch begins
        # so, since a prefetcher may take all of that before any is used.
        self.traced = bool(start.position) and owner.is_trained_on
        self.behind = self.blind = False  # see the top of this file
        # True once dpl has seen which batch the script uses. A batch that is freed unused was then
        # skipped, not copied.
        self.shows_use = False
        self.may_be_stored = False  # the script may hold batches, or copies, that have no marks

        # What checks/ and the microbatches note about it.
        self.ran_model = False  # noted only in a loop that has made no pass
        self.chances_to_compare = 0  # steps and gathers, at some of which the ranks compare loaders
        # Whether this rank runs a microbatch of filler when it has no sample. It must until it has
        # made a pass that needed no other rank: a GradScaler refuses to step before it has scaled
        # a loss, and a synchronized batch norm may lie outside the wrapped model.
        self.needs_filler = True

    @property
    def latest(self) -> Batch | None:
        return self.newest[-1] if self.newest else None

    @property
    def is_over(self) -> bool:
        """Says whether a loop that does not read ahead has run to the epoch's end."""
        return self.exhausted and not (self.behind or self.background)

    @property
    def has_marks(self) -> bool:
        """It has none under torch.compile, or if its batches hold no tensors."""
        return any(batch.marked for batch in list(self.newest))

    def add(self, batch: Batch) -> None:
        if self.traced:
            batch.follow()
        self.varies |= bool(self.newest) and not batch.is_like(self.newest[-1])
        self.newest.append(batch)
        self.waiting.append(batch)
        if len(self.waiting) > _MOST_WAITING and not self.waiting[_MOST_WAITING // 2].held:
            del self.waiting[_MOST_WAITING // 2]
        self.yielded += 1
        self.rows += batch.rows
        self.had_filler |= not batch.share.fills(self.member[1])
        self.fetched = True
        self.uneven |= not batch.even
        # The loop's variable still holds the batch before this one, but no earlier batch.
        if len(self.newest) == 3 and self._is_kept_after_pass(self.newest[0]):
            self._trace_stored()

    def end(self) -> None:
        self.open = False
        self.shows_use |= self.used is not None and not self.blind
        if self.yielded == 1:  # as by next(iter(loader))
            self.may_be_stored = True
            # That is often only a sample input, as for an export, so it stays plain where its rows
            # need no weights.
            if self.uneven or (self.exhausted and self.used is None):
                self.trace()
        elif self.yielded and (self._is_listed() or self._is_kept_after_pass(self.newest[-2])):
            self._trace_stored()

    def _is_listed(self) -> bool:
        """Says whether the script has used no batch and still holds the first, as list() does."""
        return self.used is None and len(self.waiting) > 1 and self.waiting[0].intact

    def _is_kept_after_pass(self, batch: Batch) -> bool:
        """Says whether a plain loop still holds a batch that it has trained on, as cycle() does."""
        return batch.trained and not (self.behind or self.background) and batch.intact

    def _trace_stored(self) -> None:
        self.may_be_stored = True
        self.trace()

    def trace(self) -> None:
        """Marks the batches that the script still holds, and all that are to come."""
        if not self.traced:
            self.traced = True
            for batch in [*self.waiting, *self.newest]:
                batch.mark()

    def take(self, batch: Batch, is_certain: bool, kind_of_call: Hashable) -> None:
        """Notes that the script uses this batch, and so is done with the earlier ones."""
        passes_over = self.waiting and self.waiting[0].serial < batch.serial
        # Without marks, several calls on one batch may have been one on each that is now gone.
        is_gap = passes_over and self.behind and not batch.marked
        self.blind = not is_certain or bool(is_gap and self.calls.now[kind_of_call] > 1)
        if batch is not self.recent and (self.recent or passes_over):
            self.calls = self.calls.with_next_batch()
        self.calls.now[kind_of_call] += 1
        self.recent, self._recent_was_held, self.fetched = batch, batch.held, False
        if self.used is None or batch.serial > self.used.serial:
            self.used, self.owner.resume_after = batch, self
            while self.waiting and self.waiting[0].serial <= batch.serial:
                skipped = self.waiting.popleft()
                self.may_be_stored |= skipped is not batch and not skipped.marked
        if self.waiting:
            self.behind = True
            self.trace()
        # Another thread holds the newest batch for a while, even if it passes on copies.
        if is_certain and not self.background and (batch.held or not self.waiting):
            self.shows_use = True

    def next_in_use(self) -> Choice | None:
        """Returns the waiting batch that the script has moved on to, if it has."""
        if not (self.waiting and self._has_moved_on()):
            return None
        oldest, newest = self.waiting[0], self.waiting[-1]
        if oldest is newest and self.open and not (self.behind or self.background):
            return Choice(oldest)
        is_unused_store = self.used is None and not (self.open or self.background)
        if newest.followed and not (oldest.followed or self.shows_use):
            # It was copied before it could be marked. A later batch would have shown itself.
            return None if is_unused_store and oldest.held else Choice(oldest)
        if is_unused_store:
            return None
        held = next((batch for batch in self.waiting if batch.held), None)
        if held and not self.open:  # then only the script can hold it
            return Choice(held)
        if self.blind or not (held is oldest or self.shows_use):
            return Choice(oldest, is_certain=False)
        return Choice(held or newest) if self.open else None

    def _has_moved_on(self) -> bool:
        if self.background:
            return self.recent is None or not self.recent.held
        return self.fetched or (self.behind and self.is_released) or (self.blind and not self.open)

    @property
    def is_released(self) -> bool:
        """Says whether the script has let go of the batch that it last used."""
        return self.recent is not None and self._recent_was_held and not self.recent.held

    @property
    def has_more(self) -> bool:
        """Says whether the script holds batches that it has yet to use."""
        return any(batch.held for batch in reversed(list(self.waiting)))

    @property
    def goes_on(self) -> bool:
        """Says whether the script's loop has batches to come. A prefetcher's may outlast this."""
        if self.background and self.used is not None and self.used.is_last and not self.waiting:
            return False  # however far that thread has come by now
        is_ahead = self.exhausted and (self.behind or self.background)
        return self.open or (is_ahead and (self.has_more or (self.blind and bool(self.waiting))))

    @property
    def may_be_in_use(self) -> bool:
        is_held = self.has_more or (self.recent is not None and self.recent.held)
        return self.open or ((self.behind or self.background) and is_held)

    def may_end_with(self, batch: Batch) -> bool:
        """Says whether the script's loop may be over, if this is the last batch that it used."""
        if self.background and batch.is_last:  # however far that thread has come by now
            return True
        later = (each for each in reversed(self.waiting) if each.serial > batch.serial)
        return not self.open and not any(each.held for each in later)
