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
from dpl.train.checkpoint import disk
from dpl.train.checkpoint.folder_store import folder
from dpl.train.checkpoint.folder_store.division import Item
from dpl.train.checkpoint.folder_store.folder import Draft

_log = logging.getLogger(__name__)


class Destination(NamedTuple):
    draft: Path
    checkpoint: Path  # its name, unless another writer takes that first
    keep: int | None
    writer: str  # see folder.Manifest
    notes: int


def naps(longest: float) -> Iterator[float]:
    nap = 0.002
    while True:
        yield (nap := min(longest, nap * 1.3))


class Save:
    """Runs on a thread of its own. `verify` may raise, after the writing and before it counts."""

    def __init__(
        self,
        to: Destination,
        draft: Draft | None,  # on the first writer alone, which commits it
        portion: Sequence[Item],
        rank: int,
        writers: Sequence[int],
        prepare: Callable[[], None] = lambda: None,
        verify: Callable[[], None] = lambda: None,
        logs: bool = True,
    ) -> None:
        self.checkpoint, self.commits = to.checkpoint, draft is not None
        self.error: Exception | None = None
        self.written = threading.Event()  # this rank's own part, or it has failed
        self.ended = threading.Event()  # on the first writer, the commit too
        self._to, self._draft = to, draft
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
        if self._draft:
            self._draft.close()
        shutil.rmtree(self._to.draft, ignore_errors=True)

    def _run(
        self, portion: Sequence[Item], prepare: Callable[[], None], verify: Callable[[], None]
    ) -> None:
        from dpl.train.checkpoint.folder_store import storage

        to = self._to
        try:
            prepare()
            to.draft.mkdir(exist_ok=True)
            receipt = storage.write(to.draft, self._rank, portion)
            verify()
            disk.write(self._receipt(self._rank), receipt)
            self.written.set()
            if self._draft:
                receipts = self._await_receipts()
                manifest = storage.finish(to.draft, receipts)
                for each in receipts:
                    each.unlink()
                manifest = manifest._replace(writer=to.writer, notes=to.notes)
                self.checkpoint = self._draft.commit(manifest)
                self._prune()
        except Exception as error:
            text = str(error) if isinstance(error, DplError) else repr(error)
            other = DplError(f"cannot save {self.checkpoint}: {text}", getattr(error, "ranks", ()))
            self.error = disk.failure_to_write(error, self.checkpoint) or other
            # The call that raises it may be hours away.
            if self._logs and not self._giving_up.is_set():
                _log.error("dpl: rank %d: %s", self._rank, self.error)
        finally:
            self.written.set()
            self.ended.set()

    def _receipt(self, rank: int) -> Path:
        return self._to.draft / f"receipt_{rank}"

    def _await_receipts(self) -> list[Path]:
        pauses = naps(0.1)
        while True:
            is_last_look = self._giving_up.is_set()
            # A listing, since NFS would go on saying that a name it was once asked for is absent.
            names = set(os.listdir(self._to.draft))
            if not (late := [r for r in self._writers if self._receipt(r).name not in names]):
                return list(map(self._receipt, self._writers))
            if is_last_look:
                raise DplError(f"the part of {name_ranks(late)} has not appeared", late)
            self._giving_up.wait(next(pauses))

    def _prune(self) -> None:
        try:
            if self._to.keep is not None:
                folder.prune(self.checkpoint.parent, self._to.keep)
        except OSError as error:  # the new checkpoint is whole all the same
            _log.warning("dpl: cannot remove an old checkpoint: %s", error)
