"""The public class."""

import importlib
import os
import secrets
from collections.abc import Mapping
from itertools import chain
from operator import index
from pathlib import Path
from typing import Any

from torch import nn

from dpl import _torch
from dpl.comm import world
from dpl.comm.confirmation import confirm_transfers
from dpl.comm.no_compile import no_compile
from dpl.train.checkpoint import model_check
from dpl.train.checkpoint.objects import check_optimizers, header_of
from dpl.train.checkpoint.transfer import Transfers
from dpl.train.checkpointer import division, folder
from dpl.train.checkpointer.division import OWN_ENTRY
from dpl.train.checkpointer.failure import ending
from dpl.train.checkpointer.failure.last_step import LastStep
from dpl.train.checkpointer.frozen import Frozen
from dpl.train.checkpointer.run import Run
from dpl.train.checkpointer.saving import Save
from dpl.train.checkpointer.shared_folder import share_folder
from dpl.train.checkpointer.snapshot import Contents, Snapshot, steppers_of
from dpl.train.checkpointer.staging import Staging

# How long a file that another host has written may take to show. NFS caches listings for 60 s.
_SECONDS_FOR_RECEIPTS = 120.0


class Checkpointer:
    """Keeps a job's checkpoints in a folder, and writes them in the background.

    Collective over the whole job, with the same names on all ranks. Each rank writes a part, in the
    format of `torch.distributed.checkpoint`. A checkpoint loads on another number of ranks, and
    between a plain optimizer, `shard=True` and `fully_shard`.

    Args:
        folder: A folder that all ranks see, and no other job writes to. It is created if missing.
        keep: How many checkpoints to keep. By default, all.
        skip_frozen: Leaves out the parameters that are frozen now, for as long as they stay
            unchanged. The script must then build them again before `load()`.
        **objects: What to save and restore, under any name but `dpl`. Each needs `state_dict()` and
            `load_state_dict()`. One that is `None` is skipped.

    Example:
        run = dpl.Checkpointer("runs/a", keep=3, model=model, optimizer=opt, loader=loader)
        step = run.load().get("step", 0)
        for x, y in loader:
            train_step(x, y)
            step += 1
        run.save(step=step)
        run.wait()
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = None,
        skip_frozen: bool = False,
        **objects: Any,
    ) -> None:
        self._objects = {name: each for name, each in objects.items() if each is not None}
        _check(folder, keep, self._objects)
        importlib.import_module("dpl.train.checkpointer.loading")  # now, not in a step's time
        path = Path(folder).absolute()
        header = header_of("Checkpointer", self._objects)
        header = header._replace(details=(*header.details, ("skip_frozen", bool(skip_frozen))))
        share_folder(transfers := Transfers.of_job(header), path)
        now = Snapshot(self._objects, {}, lasting=False)
        self._run = Run(
            path, keep, world.rank(), world.size(), Frozen(now if skip_frozen else None)
        )
        self._run.number, self._run.token = transfers.on_first(self._look_at_folder)
        self._run.own_state = transfers.on_all(now.first_own_state)
        self._staging, self._last_step = Staging(), LastStep(self._objects)

    @no_compile
    def save(self, **values: Any) -> None:
        """Begins a checkpoint, and returns once this rank's part of the state is copied.

        Collective over the whole job, with the same names on all ranks. It first waits for the
        previous checkpoint, as `wait()` does, and checks the models for drift.

        Args:
            **values: Plain values for `load()` to return: tensors, numbers, strings and `None`, or
                lists, tuples and dicts of them. Rank 0's are saved.

        Example:
            run = dpl.Checkpointer("runs/b", model=model, optimizer=opt)
            run.save(step=100)
            train_step(x, y)  # while the checkpoint is being written
            run.wait()
        """
        self._check_values(values)
        self.wait()
        run = self._run
        transfers = Transfers.of_job(header_of("Checkpointer.save", [*self._objects, *values]))
        self._check_for_drift()
        entries: list[division.Holding] = []

        def prepare() -> tuple[Any, ...]:
            check_optimizers(self._objects)
            now = Snapshot(self._objects, values, lasting=False)
            entries.extend(Contents(now, run.rank, run.size).entries)
            place = None if run.rank else self._make_room()
            return place, run.frozen.changed(now), now.first_own_state()

        places, changed, own_state = zip(*transfers.on_all(prepare), strict=True)
        (run.number, token), run.own_state = places[0], own_state
        run.frozen.save_from_now_on(chain(*changed))
        writers = range(run.size)
        portion = division.portion_of(run.frozen.leave_out(entries), run.rank, writers)
        staged = self._staging.copy(portion)
        confirm_transfers()
        to = run.destination(run.number, token)
        run.save = Save(to, staged, run.rank, writers)
        self._last_step.note_save(to.checkpoint)
        ending.of_process().watch(run, self._last_step)

    @no_compile
    def save_on_failure(self, **values: Any) -> None:
        """Notes the state of this step, for the survivors to write if the job fails.

        Collective only under NCCL, where the ranks confirm that their transfers have succeeded.
        All ranks call it, right after each step. It writes nothing, and copies all but the
        parameters and the optimizers' state. If those have changed by the time of the failure, or a
        part of them went with a lost rank, nothing is written.

        Args:
            **values: As for `save()`. Give both the same names, since `load()` may return either's.

        Example:
            run = dpl.Checkpointer("runs/e", model=model, optimizer=opt, loader=loader)
            for step, (x, y) in enumerate(loader, 1):
                train_step(x, y)
                run.save_on_failure(step=step)
        """
        self._check_values(values)
        # Then the call comes from an `except` or a `finally`, after a step that was cut short.
        if any(each.failure_raised for each in list(world.engine().schedulers.values())):
            return
        if not self._last_step.calls:  # so that what cannot be saved shows now
            check_optimizers(self._objects)
            Contents(Snapshot(self._objects, values, lasting=False), self._run.rank, self._run.size)
        self._last_step.take_note(values)
        ending.of_process().watch(self._run, self._last_step)
        confirm_transfers()  # last, since the note may be good even if a rank is lost by now

    @no_compile
    def wait(self) -> None:
        """Returns once the last checkpoint is whole, or raises on all ranks if it has failed.

        Collective over the whole job. `save()` and `load()` call it, and the end of the job waits
        too. A full disk, say, gives an `OSError`, after which the Checkpointer is still usable.

        Example:
            run = dpl.Checkpointer("runs/c", model=model)
            run.save()
            run.wait()
        """
        if (save := self._run.save) is None:
            return
        transfers = Transfers.of_job(header_of("Checkpointer.wait"))

        def own_part() -> Exception | None:
            save.written.wait()
            return save.error

        def commit(has_failed: bool) -> Exception | None:
            if has_failed or not save.ended.wait(_SECONDS_FOR_RECEIPTS):
                save.give_up()
            if has_failed or save.error:
                save.discard()
            return save.error

        error = next(filter(None, transfers.on_all(own_part)), None)
        of_commit = transfers.on_first(lambda: commit(error is not None))
        self._run.save = None
        ending.of_process().watch(self._run, self._last_step)
        if error := error or of_commit:
            raise error

    @no_compile
    def load(self) -> dict[str, Any]:
        """Restores the objects, and the random generators, from the newest whole checkpoint.

        Collective over the whole job. A `DplWarning` names the damaged ones that it passes over.

        Returns:
            That checkpoint's plain values by name, with tensors on the CPU; or `{}` if there is
            none.

        Example:
            run = dpl.Checkpointer("runs/d", model=model)
            assert run.load() == {}
            run.save(step=100)
            assert run.load() == {"step": 100}
        """
        from dpl.train.checkpointer import loading

        self.wait()
        run, transfers = self._run, Transfers.of_job(header_of("Checkpointer.load", self._objects))
        found = loading.find_newest(transfers, run.folder)
        run.damaged.update(found.damaged)
        run.number = max([run.number, found.number, *found.damaged])
        loading.tell_of_damage(run.folder, found)
        if found.path is None or found.archive is None:
            return {}
        self._last_step.forget()
        return loading.restore(transfers, found.path, found.archive, self._objects)

    def _look_at_folder(self) -> tuple[int, str]:
        return max(folder.numbers(self._run.folder), default=0), secrets.token_hex(8)

    def _make_room(self) -> tuple[int, str]:
        """Returns the next checkpoint's number and token."""
        self._run.folder.mkdir(parents=True, exist_ok=True)
        newest, token = self._look_at_folder()
        folder.remove_partials(self._run.folder, newest + 1, self._run.meeting)
        return newest + 1, token

    def _check_values(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name == OWN_ENTRY or name in self._objects:
                raise ValueError(f"the name {name!r} is taken; give the value another")
            if hasattr(value, "state_dict"):
                raise TypeError(f"{name!r} has a state_dict(), so give it to dpl.Checkpointer()")

    def _check_for_drift(self) -> None:
        steppers = steppers_of(self._objects).values()
        for stepper in steppers:
            stepper.verify()
        checked = {id(_torch.below_compiler(stepper.replica.model)) for stepper in steppers}
        others = {
            name: each
            for name, each in self._objects.items()
            if isinstance(each, nn.Module) and id(_torch.below_compiler(each)) not in checked
        }
        model_check.compare_models(header_of("Checkpointer.save", self._objects), others)


def _check(path: str | os.PathLike[str], keep: int | None, objects: Mapping[str, Any]) -> None:
    if "://" in os.fspath(path):
        raise ValueError(f"a Checkpointer needs a folder of the file system, not the URL {path}")
    if keep is not None and index(keep) < 1:
        raise ValueError(f"keep must be 1 or more, or None, not {keep}")
    if OWN_ENTRY in objects:
        raise ValueError(f"the name {OWN_ENTRY!r} is taken by the checkpoint's own entry")
    for name, each in objects.items():
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"{name!r} is a {type(each).__name__}, without state_dict() and load_state_dict(). "
                "Give plain values to save(), and take them from load()"
            )
    check_optimizers(objects)
