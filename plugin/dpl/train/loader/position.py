"""Keeps a loader's position, from which a resumed run goes on.

The position is after the last batch that the script is done with. Once the loop has run out and
the script is done with all of its batches, that is the start of the next epoch.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from dpl.errors import DplError
from dpl.train.loader import advice, streams
from dpl.train.loader.iteration import Iteration, Reader
from dpl.train.loader.tracker import BatchTracker


class LoaderPlace(NamedTuple):
    epoch: int
    position: int = 0  # items drawn from the sampler, batch sampler or stream
    stream: streams.Position | None = None
    next_epoch: int = 0  # the first that no loop has begun


class PositionKeeper:
    def __init__(
        self, reader: Reader, place: LoaderPlace, is_chosen: bool, begun: int = -1
    ) -> None:
        self._reader = reader
        self._batches = 0  # that the latest loop has yielded
        self.choose(place, begun)
        self.is_chosen = is_chosen

    def choose(self, place: LoaderPlace, begun: int = -1) -> None:
        self.read = place  # how far the loader has been read
        # `read` has a next epoch too, but an earlier loop's thread may still overwrite `read`.
        self.next_epoch = place.next_epoch
        self.is_chosen = True  # the next loop starts at `read`, so no earlier one moves that
        self.begun = begun  # the latest epoch that has made its draw from the script's generator
        self._reader.resume_after = None

    def begin(self) -> LoaderPlace:
        """Returns where a new loop starts."""
        start = self.read if self.is_chosen else LoaderPlace(self.next_epoch)
        self.next_epoch = max(self.next_epoch, start.epoch + 1)
        self.read = start = start._replace(next_epoch=self.next_epoch)
        self.is_chosen = False
        return start

    def advance(self, place: LoaderPlace) -> None:
        self._batches += 1
        if not self.is_chosen:
            self.read = place

    def finish(self) -> None:
        epoch = self.next_epoch  # this uses no globals, as `follow` may call it while Python exits
        self.advance(self.read._replace(epoch=epoch, position=0, stream=None, next_epoch=epoch))

    def follow(self, batches: Iterator[Any], tracker: BatchTracker, began: int) -> None:
        """Ends the epoch if zip() drops `batches`, as a loop that began with it runs out."""
        self._batches = 0

        def on_drop(_: object) -> None:
            other = tracker.last_run_out
            if other is None or (other.began, other.ended) != (began, tracker.fetches):
                return
            if self._batches >= other.batches:
                self.finish()

        # A generator's `finally` would not run if zip() has never fetched from it.
        self._followed = weakref.ref(batches, on_drop)

    @property
    def now(self) -> LoaderPlace:
        """The position to save: `read`, less the batches that the script has yet to use."""
        if loop := self._loop_read_ahead():
            place = loop.used.place if loop.used else loop.start
            # A thread reaches the end of the epoch at no fixed time.
            is_over = loop.background and loop.used and loop.used.is_last
            return LoaderPlace(place.next_epoch, next_epoch=place.next_epoch) if is_over else place
        loop = self._reader.resume_after
        if self._reader.is_trained_on and loop and loop.open and loop.fetched:
            *earlier, newest = loop.newest
            if newest.for_training:
                return earlier[-1].place if earlier else loop.start
        return self.read

    def _loop_read_ahead(self) -> Iteration | None:
        loop = self._reader.resume_after
        if loop is None or not (loop.behind or loop.background):
            return None
        return None if loop.exhausted and not (loop.used and loop.has_more) else loop

    def state(self, rank: int) -> dict[str, Any]:
        if (loop := self._loop_read_ahead()) and loop.blind:
            raise DplError(advice.untraced(loop))
        epoch, position, stream, next_epoch = now = self.now
        state: dict[str, Any] = {"epoch": epoch, "position": position, "next_epoch": next_epoch}
        if self.begun >= epoch + bool(position):
            state["begun"] = self.begun
        # Another thread's progress differs between the ranks.
        if self._reader.is_trained_on and now != self.read and not (loop and loop.background):
            state["ahead"] = 1  # a resumed run may save again before its first pass
        return state if stream is None else state | {"streams": {rank: stream}}
