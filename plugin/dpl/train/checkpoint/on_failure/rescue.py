"""Plays one rank's part in saving the last step of a job that has failed, or is being stopped."""

import contextlib
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from dpl.errors import DplError, name_ranks
from dpl.train.checkpoint import comparison
from dpl.train.checkpoint.comparison import Findings
from dpl.train.checkpoint.folder_store import folder
from dpl.train.checkpoint.folder_store.run import Run
from dpl.train.checkpoint.folder_store.saving import Save
from dpl.train.checkpoint.on_failure.decision import DRIFTED, Offer, StepChoice, decide
from dpl.train.checkpoint.on_failure.last_step import LastStep, Note
from dpl.train.checkpoint.on_failure.rendezvous import Rendezvous
from dpl.train.checkpoint.state import StateEntry, steppers_of
from dpl_launcher.runtime import save_orders

# For a rank that is in the middle of a step to come to its end, on the host and then on the GPU.
SECONDS_FOR_A_STEP = 10.0
_MOVED = "the weights have changed since the last save_on_failure()"
_ABORTED = "the last step rests on a transfer between GPUs that not all ranks have confirmed"


class Rescued(NamedTuple):
    lines: list[str]  # for the report
    ranks: list[int] | None  # those that took part, if this one got as far as meeting them


class Rescue:
    def __init__(self, run: Run, last_step: LastStep, is_ending: Callable[[], bool]) -> None:
        self._run, self._last_step, self._is_ending = run, last_step, is_ending
        self._entries: list[StateEntry] = []
        self._lines: list[str] = []
        self._here: list[int] | None = None

    def attend(self, expected: Collection[int], seconds: float, is_stop: bool = False) -> Rescued:
        """`expected` are the ranks that may be alive. It raises nothing."""
        run, place = self._run, None
        patience = time.monotonic() + min(SECONDS_FOR_A_STEP, seconds / 2)

        def may_still_come() -> bool:
            return time.monotonic() < patience and not self._is_ending()

        try:
            path = folder.partial_of(run.folder, 0, run.token)
            place = Rendezvous(path, run.rank, seconds, is_stop)
            with self._last_step.held(may_still_come) as note:
                self._take_part(place, note, expected)
            place.leave()
        except Exception as error:
            # The rank that has ended the rendezvous tells why.
            if not (place and isinstance(error, FileNotFoundError)):
                is_late = isinstance(error, TimeoutError) and error.errno is None
                self._refuse(
                    f"it took over {save_orders.name_limit(seconds)}" if is_late else error
                )
            if place and self._here:
                place.close()
        return Rescued(self._lines, self._here)

    def _take_part(self, place: Rendezvous, note: Note | None, expected: Collection[int]) -> None:
        run, earlier = self._run, self._run.save
        is_committing = earlier and earlier.commits and not earlier.ended.is_set()
        if earlier:  # first, so that its receipt is there before the offer
            for _ in place.looks():
                if earlier.written.is_set():
                    break
        try:
            offer = self._offer(note)
        except RuntimeError as error:  # after a kernel has crashed, every call of CUDA raises
            offer = Offer(self._last_step.calls, str(error).partition("\n")[0])
        here = self._here = place.gather(offer, expected)
        if earlier and is_committing:
            earlier.give_up()
            outcome = "could not be finished" if earlier.error else "was finished"
            self._lines.append(f"{earlier.checkpoint}, which was being written, {outcome}.")
        if earlier and earlier.commits and earlier.error:
            earlier.discard()
        decision = place.settle(here, self._decide)
        if run.rank in decision.writers:
            assert note is not None
            self._write(place, note, decision)
        elif run.rank == here[0] and not decision.writers:
            if decision.text:
                self._refuse(decision.text)
            place.close()

    def _offer(self, note: Note | None) -> Offer:
        run, calls = self._run, self._last_step.calls
        if note is None:
            return Offer(calls, _MOVED if calls else "")
        offer, snapshot = Offer(note.number, "", note.label), note.snapshot
        if any(each.drift.last_update.drift_reported for each in steppers_of(snapshot.objects)):
            return offer._replace(problem=DRIFTED)
        if not note.await_gpu(SECONDS_FOR_A_STEP):
            return offer._replace(problem=_ABORTED)
        if not note.holds():
            return offer._replace(problem=_MOVED)
        try:
            entries = self._entries = note.entries()
        except (DplError, ValueError) as error:
            return offer._replace(problem=str(error))
        # A restart would go on from weights that have diverged.
        if name := self._last_step.first_diverged(entries):
            return offer._replace(problem=f"{name} is not finite")
        run.frozen.save_from_now_on(run.frozen.changed(entries))
        summary = comparison.summarize(snapshot, entries, thorough=True)
        needs = comparison.needs_of_layout(snapshot, entries)
        if summary.own and not any((run.rank,) in sets for sets in run.findings.needs):
            # This rank's own state is new since the ranks last compared. The others are taken to
            # have such state too.
            needs.setdefault(comparison.each_of(range(run.size)), summary.own)
        return offer._replace(summary=summary, known=Findings({}, needs) | run.findings)

    def _decide(self, offers: dict[int, Offer]) -> StepChoice:
        run, newest = self._run, max(offers.values(), key=lambda offer: offer.step)
        # By save(), or by ranks that came to a rendezvous earlier.
        for checkpoint, manifest in folder.usable(run.folder) if newest.label else ():
            if manifest.writer == run.token and manifest.notes >= newest.step:
                self._lines.append(f"{checkpoint} holds {newest.label} already.")
                return StepChoice()
        return decide(offers)._replace(number=folder.next_number(run.folder))

    def _write(self, place: Rendezvous, note: Note, decision: StepChoice) -> None:
        """Writes from the objects' own memory, since memory may be what the job has run out of."""
        run, writers = self._run, decision.writers

        def verify() -> None:
            if not note.holds():
                raise DplError(_MOVED)

        to = run.destination(decision.number, run.token, note.number)
        draft = folder.Draft(to.draft) if run.rank == writers[0] else None
        entries = decision.findings.applied_to(self._entries, run.rank)
        portion = run.portion(note.snapshot, entries, writers)
        save = Save(to, draft, portion, run.rank, writers, note.prepare_thread, verify, logs=False)
        try:
            for _ in place.looks():
                if save.ended.is_set():
                    break
                place.is_decided()  # raises if a writer that has failed has ended the rendezvous
        except FileNotFoundError:
            save.give_up()
            if save.error:
                save.discard()
                raise
        if save.error:
            place.close()
            save.discard()
            raise save.error
        if save.commits:
            place.close()
            folder.remove_abandoned_drafts(run.folder)
            self._lines.append(
                f"Saved {decision.text} as {save.checkpoint}, from {name_ranks(writers)}."
            )

    def _refuse(self, reason: object) -> None:
        last = f"{self._run.folder} has no checkpoint"
        with contextlib.suppress(OSError, IndexError):
            last = f"The last checkpoint is {folder.checkpoints(self._run.folder)[0]}"
        self._lines.append(f"The last step was not saved: {reason}. {last}.")
