"""Plays one rank's part in saving the last step of a job that has failed."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from dpl.errors import DplError, name_ranks
from dpl.train.checkpointer import division, folder
from dpl.train.checkpointer.division import Holding
from dpl.train.checkpointer.failure.decision import DRIFTED, Offer, StepChoice, decide
from dpl.train.checkpointer.failure.last_step import LastStep, Note, describe
from dpl.train.checkpointer.failure.meeting import Meeting
from dpl.train.checkpointer.run import Run
from dpl.train.checkpointer.saving import Save
from dpl.train.checkpointer.snapshot import Contents, Need, steppers_of
from dpl.train.dtensors import shard_of
from dpl.train.replicas import checksums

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
        self._entries: list[Holding] = []
        self._lines: list[str] = []
        self._here: list[int] | None = None

    def attend(self, expected: Collection[int], seconds: float) -> Rescued:
        """`expected` are the ranks that may be alive. It raises nothing."""
        run, now = self._run, time.monotonic()
        patience, meeting = now + min(SECONDS_FOR_A_STEP, seconds / 2), None

        def may_still_come() -> bool:
            return time.monotonic() < patience and not self._is_ending()

        try:
            meeting = Meeting(run.meeting, run.rank, now + seconds)
            with self._last_step.held(may_still_come) as note:
                self._take_part(meeting, note, expected)
        except Exception as error:
            # The rank that has ended the meeting tells why.
            if not (meeting and isinstance(error, FileNotFoundError)):
                is_late = isinstance(error, TimeoutError) and error.errno is None
                self._refuse(f"it took over {seconds:g} s (--save-timeout)" if is_late else error)
            if meeting and self._here:
                meeting.close()
        return Rescued(self._lines, self._here)

    def _take_part(self, meeting: Meeting, note: Note | None, expected: Collection[int]) -> None:
        run, earlier = self._run, self._run.save
        is_committing = earlier and earlier.commits and not earlier.ended.is_set()
        if earlier:  # first, so that its receipt is there before the offer
            for _ in meeting.looks():
                if earlier.written.is_set():
                    break
        try:
            offer = self._offer(note)
        except RuntimeError as error:  # after a kernel has crashed, every call of CUDA raises
            offer = Offer(run.number, self._last_step.calls, str(error).partition("\n")[0])
        here = self._here = meeting.gather(offer, expected)
        if earlier and is_committing:
            earlier.give_up()
            outcome = "could not be finished" if earlier.error else "was finished"
            self._lines.append(f"{earlier.to.checkpoint}, which was being written, {outcome}.")
        if earlier and earlier.commits and earlier.error:
            earlier.discard()
        decision = meeting.settle(here, self._decide)
        if run.rank in decision.writers:
            assert note is not None
            self._write(meeting, note, decision)
        elif run.rank == here[0] and not decision.writers:
            if decision.text:
                self._refuse(decision.text)
            meeting.close()

    def _offer(self, note: Note | None) -> Offer:
        run, calls = self._run, self._last_step.calls
        if note is None:
            return Offer(run.number, calls, _MOVED if calls else "")
        saved_as = note.saved_as.name if note.saved_as else ""
        offer = Offer(run.number, note.number, "", describe(note.values), saved_as)
        steppers = steppers_of(note.snapshot.objects).values()
        if any(stepper.drift.last_update.drift_reported for stepper in steppers):
            return offer._replace(problem=DRIFTED)
        if not note.await_gpu(SECONDS_FOR_A_STEP):
            return offer._replace(problem=_ABORTED)
        if not note.holds():
            return offer._replace(problem=_MOVED)
        try:
            contents = Contents(note.snapshot, run.rank, run.size)
        except (DplError, ValueError) as error:
            return offer._replace(problem=str(error))
        if name := note.first_nan():
            return offer._replace(problem=f"{name} holds NaN")
        run.frozen.save_from_now_on(run.frozen.changed(note.snapshot))
        self._entries = run.frozen.leave_out(contents.entries)
        own_state = run.own_state
        if not own_state[run.rank]:  # if it has come since, then on all ranks, as a rule
            since = note.snapshot.first_own_state()
            own_state = [each or since for each in own_state]
        needs = [Need(what, ((rank,),)) for rank, what in enumerate(own_state) if what]
        return offer._replace(checksums=_checksums(self._entries), needs=contents.needs + needs)

    def _decide(self, offers: dict[int, Offer]) -> StepChoice:
        decision, path = decide(offers), self._run.folder
        if folder.path_of(path, decision.number).exists():  # ranks that were quicker have met
            return StepChoice(decision.number)
        saved_as = offers[decision.writers[0]].saved_as if decision.writers else ""
        if saved_as and (path / saved_as).exists():
            self._lines.append(f"{path / saved_as} holds {decision.text} already.")
            return StepChoice(decision.number)
        return decision

    def _write(self, meeting: Meeting, note: Note, decision: StepChoice) -> None:
        """Writes from the objects' own memory, since memory may be what the job has run out of."""
        run, writers = self._run, decision.writers

        def verify() -> None:
            if not note.holds():
                raise DplError(_MOVED)

        to = run.destination(decision.number, run.token)
        portion = division.portion_of(self._entries, run.rank, writers)
        save = Save(to, portion, run.rank, writers, note.prepare_thread, verify, logs=False)
        try:
            for _ in meeting.looks():
                if save.ended.is_set():
                    break
                meeting.is_decided()  # raises if a writer that has failed has ended the meeting
        except FileNotFoundError:
            save.give_up()
            if save.error:
                save.discard()
                raise
        if save.error:
            meeting.close()
            save.discard()
            raise save.error
        if save.commits:
            meeting.close()
            self._lines.append(
                f"Saved {decision.text} as {to.checkpoint}, from {name_ranks(writers)}."
            )

    def _refuse(self, reason: object) -> None:
        numbers = []
        with contextlib.suppress(OSError):
            numbers = folder.numbers(self._run.folder)
        last = (
            f"The last checkpoint is {folder.path_of(self._run.folder, numbers[0])}"
            if numbers
            else f"{self._run.folder} has no checkpoint"
        )
        self._lines.append(f"The last step was not saved: {reason}. {last}.")


def _checksums(entries: Sequence[Holding]) -> dict[str, int]:
    return {
        division.name_of(holders): checksums.of_all([shard_of(each[0].value) for each in tensors])
        for holders, tensors in division.replicated(entries).items()
    }
