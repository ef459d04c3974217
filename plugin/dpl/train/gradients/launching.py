"""Sends the buckets of a backward pass, as they become full.

Under NCCL, the ranks open a pass with one round, in which they reserve the buckets that they expect
to fill (comm/gpu/reservation.py). The hook's own thread then launches each one, in that order. If
the loss has counts to add up, the reservation is a part of that round (weighting/count_round.py).
Otherwise a full bucket becomes an operation of the engine, which the progress thread runs once all
ranks have submitted theirs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from dpl import tracing
from dpl.comm import cuda
from dpl.comm.backends.communicator import Communicator
from dpl.comm.engine.call_site import call_site
from dpl.comm.engine.operation import AllMetadata, Header, Operation
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.comm.events import Mark
from dpl.comm.gpu.reservation import Reservation
from dpl.train.gradients.buckets import Bucket
from dpl.train.gradients.gradient_set import GradientSet
from dpl.train.records.history import SKIPPED_PASS

_RESERVATION = Header("reservation", "start of backward")


class Proposal(NamedTuple):
    """The buckets that a rank would reserve."""

    buckets: tuple[int, ...] = ()
    # To be called inside the round, if all ranks have proposed the same ones.
    reserve: Callable[[Communicator], None] = lambda _: None
    site: str = ""


class PassLauncher:
    """Lasts from a pass's opening to its end."""

    def __init__(self, scheduler: GroupScheduler, first: GradientSet, is_sure: bool = True) -> None:
        """The pass reaches the set `first` first. Without `is_sure`, the pass may not reach it."""
        self.site = ""  # the line of backward(), if it has been looked up
        self._scheduler, self._first, self._is_sure = scheduler, first, is_sure
        self._filled: dict[Bucket, None] = {}  # in the order in which they became full
        self._reserved: list[Bucket] = []
        self._next = 0
        self._reservation: Reservation | None = None
        self._comm: Communicator | None = None

    def expect(self, sets: Iterable[GradientSet]) -> bool:
        """Chooses the buckets to reserve, and says if there are any.

        It takes the buckets of the last pass that began at the same line and with the same set, in
        the order in which that pass filled them. A wrong choice costs only time.
        """
        usable = {
            bucket
            for gradients in sets
            if gradients.sends_early and gradients.compression is None and gradients.reduces
            for bucket in gradients.buckets.all
            if bucket.can_reserve and not bucket.held_back
        }
        if not usable:
            return False
        self.site, own = call_site(), self._first.buckets.all
        before_last, last = self._first.filled_at.get(self.site, ([], []))
        # One line may serve passes over different models, as a GAN's, which then take turns.
        expected = [bucket for bucket in last if bucket in own or bucket in before_last]
        if set(own).isdisjoint(expected) and self._takes_first_for_granted:
            expected = own
        for bucket in expected:
            if bucket in usable:
                # Mark first and check second, since autograd's thread for another device may be
                # filling this bucket, and must not submit a reserved one.
                bucket.reserved = True
                bucket.reserved = len(bucket.missing) == len(bucket.ids)
                if bucket.reserved:
                    self._reserved.append(bucket)
        return bool(self._reserved)

    @property
    def _takes_first_for_granted(self) -> bool:
        return self._is_sure or self.site not in self._first.filled_at

    @contextmanager
    def proposing(self) -> Iterator[Proposal]:
        """Lets go of the chosen buckets, unless a round inside the block reserves them."""
        buckets = self._reserved if self._reservation is None else []
        flats = [bucket.fresh_memory().flat for bucket in buckets]
        allocated = Mark(cuda.current_stream(flats[0].device)) if flats else None

        def reserve(comm: Communicator) -> None:
            if allocated:
                backend = comm.backend_for(flats[0].device)
                self._comm, self._reservation = comm, backend.reserve(flats, allocated, self.site)

        try:
            yield Proposal(tuple([bucket.name for bucket in buckets]), reserve, self.site)
        finally:
            if self._reservation is None:
                for bucket in self._reserved:
                    bucket.reserved = False
                self._reserved = []

    def open(self) -> None:
        """Reserves the chosen buckets in a round of their own, if all ranks come to that."""
        with self.proposing() as proposal:

            def run(comm: Communicator, all_metadata: AllMetadata) -> None:
                if len(all_metadata) == 1:
                    proposal.reserve(comm)

            operation = Operation(_RESERVATION, run, proposal.buckets)
            operation.site, operation.advice = self.site, SKIPPED_PASS
            operation.optional = operation.on_host = operation.any_thread = True
            self._scheduler.run(operation)

    def launch(self, bucket: Bucket, newest: Tensor, compression: torch.dtype | None) -> None:
        """Sends a full bucket. `newest` is the parameter that has filled it."""
        self._filled[bucket] = None
        if self._reservation is None:
            if not bucket.reserved:
                bucket.submit(self._scheduler, newest, compression)
        elif bucket.reserved:
            while self._next < len(self._reserved) and not self._reserved[self._next].missing:
                self._launch_next(newest)
        elif bucket.on_gpu:
            bucket.watch(newest)  # a launch by the progress thread would make other ranks fill in
        else:
            bucket.submit(self._scheduler, newest, compression)

    def launch_rest(self) -> None:
        """Launches the reserved buckets that are left. One that is not full counts as stale."""
        # A rank with no microbatch has learnt nothing about the buckets that the others fill.
        if self.site and (self._filled or self._takes_first_for_granted):
            _, last = self._first.filled_at.get(self.site, ([], []))
            self._first.filled_at[self.site] = last, list(self._filled)
        while self._next < len(self._reserved):
            self._launch_next(None)

    def _launch_next(self, newest: Tensor | None) -> None:
        bucket = self._reserved[self._next]
        if not tracing.is_on():
            return self._send(bucket, newest)
        assert self._comm is not None
        activity = tracing.activity(tracing.Kind.TRANSFER, bucket.header, tracing.now())
        with tracing.span(activity, self._comm.bytes_sent):
            return self._send(bucket, newest)

    def _send(self, bucket: Bucket, newest: Tensor | None) -> None:
        assert self._reservation is not None and self._comm is not None
        index, self._next = self._next, self._next + 1
        self._reservation.launch(index, bucket.write, newest, bucket.share)
        self._comm.count(bucket.nbytes)

    def wait(self) -> None:
        """Makes the current stream follow the reserved all-reduces."""
        if self._reservation is not None:
            self._reservation.wait()

    def end(self) -> None:
        """Empties the reserved buckets that were not delivered."""
        for bucket in self._reserved:
            if bucket.reserved:
                bucket.clear()
