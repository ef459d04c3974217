"""Writes one checkpoint. The ranks meet in the file system alone.

Each writer puts its file into a hidden folder, and then a receipt. Once the first writer has all
receipts, it adds the metadata and renames the folder.
"""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dpl.errors import DplError, name_ranks
from dpl.train.checkpointer import folder
from dpl.train.checkpointer.division import Portion

_log = logging.getLogger(__name__)


class Destination(NamedTuple):
    folder: Path
    number: int
    token: str  # tells this attempt at the number from others
    keep: int | None
    damaged: frozenset[int]  # the numbers that `load` has passed over
    meeting: Path  # where this job's ranks meet if it fails, which may be during this save

    @property
    def partial(self) -> Path:
        return folder.partial_of(self.folder, self.number, self.token)

    @property
    def checkpoint(self) -> Path:
        return folder.path_of(self.folder, self.number)


def naps(longest: float) -> Iterator[float]:
    nap = 0.002
    while True:
        yield (nap := min(longest, nap * 1.3))


class Save:
    """Runs on a thread of its own. `verify` may raise, after the writing and before it counts."""

    def __init__(
        self,
        to: Destination,
        portion: Portion,
        rank: int,
        writers: Sequence[int],
        prepare: Callable[[], None] = lambda: None,
        verify: Callable[[], None] = lambda: None,
        logs: bool = True,
    ) -> None:
        self.to, self.commits = to, rank == writers[0]
        self.error: Exception | None = None
        self.written = threading.Event()  # this rank's own part, or it has failed
        self.ended = threading.Event()  # on the first writer, the commit too
        self._rank, self._writers, self._logs = rank, writers, logs
        self._giving_up = threading.Event()
        arguments = portion, prepare, verify
        threading.Thread(target=self._run, args=arguments, name="dpl-save", daemon=True).start()

    def give_up(self) -> None:
        """Has the first writer look for the receipts one last time. Returns once it has."""
        self._giving_up.set()
        self.ended.wait()

    def discard(self) -> None:
        """Removes what there is of a checkpoint that has failed."""
        self.give_up()
        shutil.rmtree(self.to.partial, ignore_errors=True)

    def _run(
        self, portion: Portion, prepare: Callable[[], None], verify: Callable[[], None]
    ) -> None:
        from dpl.train.checkpointer import storage

        try:
            prepare()
            self.to.partial.mkdir(parents=True, exist_ok=True)
            receipt = storage.write(self.to.partial, self._rank, portion)
            verify()
            folder.write_whole(self._receipt(self._rank), receipt)
            self.written.set()
            if self.commits:
                receipts = self._await_receipts()
                seals = storage.finish(self.to.partial, receipts)
                for each in receipts:
                    each.unlink()
                folder.commit(self.to.partial, self.to.checkpoint, seals)
                self._tidy_up()
        except Exception as error:
            self.error = self._explained(error)
            # The call that raises it may be hours away.
            if self._logs and not self._giving_up.is_set():
                _log.error("dpl: rank %d: %s", self._rank, self.error)
        finally:
            self.written.set()
            self.ended.set()

    def _receipt(self, rank: int) -> Path:
        return self.to.partial / f"receipt_{rank}"

    def _await_receipts(self) -> list[Path]:
        pauses = naps(0.5)
        while True:
            is_last_look = self._giving_up.is_set()
            # A listing, since NFS would go on saying that a name it was once asked for is absent.
            names = set(os.listdir(self.to.partial))
            if not (late := [r for r in self._writers if self._receipt(r).name not in names]):
                return list(map(self._receipt, self._writers))
            if is_last_look:
                raise DplError(f"the part of {name_ranks(late)} has not appeared", late)
            self._giving_up.wait(next(pauses))

    def _tidy_up(self) -> None:
        to = self.to
        try:
            folder.remove_partials(to.folder, to.number, to.meeting)
            if to.keep is not None:
                folder.prune(to.folder, to.keep, to.damaged)
        except OSError as error:  # the new checkpoint is whole all the same
            _log.warning("dpl: cannot remove an old checkpoint: %s", error)

    def _explained(self, error: Exception) -> Exception:
        # When a write fails, torch's attempt to finish the archive raises over it.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        if cause is not None and cause.errno is not None:
            reason = f"cannot save the checkpoint: {cause.strerror}"
            return OSError(cause.errno, reason, str(self.to.checkpoint))
        text = str(error) if isinstance(error, DplError) else repr(error)
        return DplError(f"cannot save {self.to.checkpoint}: {text}", getattr(error, "ranks", ()))
