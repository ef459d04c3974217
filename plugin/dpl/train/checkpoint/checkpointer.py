"""The public class."""

import importlib
import os
from collections.abc import Mapping
from itertools import chain
from operator import index
from typing import Any

from torch import nn
from torch.optim import Optimizer

from dpl import comparing
from dpl.comm import world
from dpl.comm.confirmation import confirm_transfers
from dpl.comm.no_compile import no_compile
from dpl.train.checkpoint import api, comparison, disk, optimizer_state
from dpl.train.checkpoint.folder_store import folder as folders
from dpl.train.checkpoint.folder_store.frozen import Frozen
from dpl.train.checkpoint.folder_store.run import Run
from dpl.train.checkpoint.folder_store.saving import Save
from dpl.train.checkpoint.folder_store.shared_folder import share_folder
from dpl.train.checkpoint.folder_store.staging import Staging
from dpl.train.checkpoint.on_failure import ending
from dpl.train.checkpoint.on_failure.last_step import LastStep
from dpl.train.checkpoint.restore import restore
from dpl.train.checkpoint.state import OWN_ENTRY, Snapshot
from dpl.train.group import training_groups

# How long a file that another host has written may take to show. NFS caches listings for 60 s.
_SECONDS_FOR_RECEIPTS = 120.0


class Checkpointer:
    """Keeps a job's checkpoints in a folder, and writes them in the background.

    Collective over the whole job, with the same names on all ranks. Each rank writes a part, in the
    format of `torch.distributed.checkpoint`. A checkpoint loads on another number of ranks, and
    between a plain optimizer, `shard=True` and `fully_shard`.

    Args:
        folder: A folder that all ranks see. It is created if missing. To load one particular
            checkpoint, give that one's path.
        keep: How many checkpoints to keep. By default, all. Those that are damaged, or whose
            weights are not finite, never push out a good one.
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
        given = {name: each for name, each in objects.items() if each is not None}
        self._objects = api.below_compiler(given)
        _check(folder, keep, self._objects)
        # Now, and not in a step's time.
        importlib.import_module("dpl.train.checkpoint.folder_store.finding")
        path = disk.path_from(folder)
        transfers = api.transfers_for("Checkpointer", given, skip_frozen=bool(skip_frozen))
        self._is_single = share_folder(transfers, path)
        models = {n: each for n, each in self._objects.items() if isinstance(each, nn.Module)}
        frozen = Frozen(Snapshot(models).entries() if skip_frozen else [])
        token = transfers.on_first(folders.new_token)
        self._run = Run(path, keep, world.rank(), world.size(), frozen, token)
        self._staging, self._last_step = Staging(), LastStep(self._objects)
        self._has_compared = False

    @no_compile
    def save(self, **values: Any) -> None:
        """Begins a checkpoint, and returns once this rank's part of the state is copied.

        Collective over the whole job, with the same names on all ranks. It first waits for the
        previous checkpoint, as `wait()` does, and checks the models for drift.

        Args:
            **values: Plain values for `load()` to return: tensors, numbers, strings, paths and
                `None`, or lists, tuples, dicts and `argparse.Namespace`s of them. One that differs
                between the ranks is saved for each.

        Example:
            run = dpl.Checkpointer("runs/b", model=model, optimizer=opt)
            run.save(step=100)
            train_step(x, y)  # while the checkpoint is being written
            run.wait()
        """
        self._check_for_saving(values)
        if comparing.recorder:  # a trial of dpl-run --compare must not replace a checkpoint
            return
        self.wait()
        run, things = self._run, self._objects | values
        transfers = api.transfers_for("Checkpointer.save", things)
        snapshot, entries, run.findings = api.describe(transfers, things)
        changed: Any = transfers.compare(run.frozen.changed(entries))
        run.frozen.save_from_now_on(chain(*changed))
        writers, draft = range(run.size), None
        with transfers.together():
            portion = run.portion(snapshot, entries, writers)

        def begin() -> tuple[int, str]:
            nonlocal draft
            run.folder.mkdir(parents=True, exist_ok=True)
            folders.remove_abandoned_drafts(run.folder)
            number, token = folders.next_number(run.folder), folders.new_token()
            draft = folders.Draft(folders.partial_of(run.folder, number, token))
            return number, token

        to = run.destination(*transfers.on_first(begin), self._last_step.calls)
        staged = self._staging.copy(portion)
        confirm_transfers()
        run.save = Save(to, draft, staged, run.rank, writers)
        self._last_step.is_saved = True
        ending.of_process().watch(run, self._last_step)

    @no_compile
    def save_on_failure(self, **values: Any) -> None:
        """Notes the state of this step, to be written if the job fails or is told to stop.

        Collective at its first call, where the ranks compare their state, and under NCCL, where
        they confirm that their transfers have succeeded. All ranks call it, right after each step.
        It writes nothing, and copies all but the parameters and the optimizers' state. If those
        have changed by the time of the failure, or a part of them went with a lost rank, nothing is
        written. After SIGTERM it raises `SystemExit`, unless the script handles that signal itself.

        Args:
            **values: As for `save()`. Give both the same names, since `load()` may return either's.

        Example:
            run = dpl.Checkpointer("runs/e", model=model, optimizer=opt, loader=loader)
            for step, (x, y) in enumerate(loader, 1):
                train_step(x, y)
                run.save_on_failure(step=step)
        """
        self._check_for_saving(values)
        if comparing.recorder:
            return
        # Then the call comes from an `except` or a `finally`, after a step that was cut short.
        if any(each.failure_raised for each in list(world.engine().schedulers.values())):
            return
        run, snapshot = self._run, self._last_step.take_note(values)
        ending.of_process().watch(run, self._last_step)
        # The collectives come last, since the note may be good even if a rank is lost by now.
        if not (self._has_compared or _is_joined()):
            # The survivors cannot ask a lost rank whether its state was like theirs.
            transfers = api.transfers_for("Checkpointer.save_on_failure")
            run.findings = comparison.compare(transfers, snapshot, snapshot.entries())
            self._has_compared = True
        confirm_transfers()
        ending.of_process().stop_if_asked()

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
        transfers = api.transfers_for("Checkpointer.wait")
        save.written.wait()
        error = transfers.first_given(save.error)

        def commit() -> Exception | None:
            if error or not save.ended.wait(_SECONDS_FOR_RECEIPTS):
                save.give_up()
            if error or save.error:
                save.discard()
            return save.error

        of_commit = transfers.on_first(commit)
        self._run.save = None
        ending.of_process().watch(self._run, self._last_step)
        if failure := error or of_commit:
            raise failure

    @no_compile
    def load(self) -> dict[str, Any]:
        """Restores the objects, and the random generators, from the newest whole checkpoint.

        Collective over the whole job. A `DplWarning` names the damaged ones that it passes over. If
        all are damaged, or an object does not fit, it raises `DplError` and changes nothing.

        Returns:
            That checkpoint's plain values by name, with tensors on the CPU; or `{}` if the folder
            has no checkpoint.

        Example:
            run = dpl.Checkpointer("runs/d", model=model)
            assert run.load() == {}
            run.save(step=100)
            assert run.load() == {"step": 100}
        """
        from dpl.train.checkpoint.folder_store import finding

        self.wait()
        transfers = api.transfers_for("Checkpointer.load", self._objects)
        with finding.newest(transfers, self._run.folder, self._objects) as checkpoint:
            if checkpoint is None:
                return {}
            self._last_step.forget()
            return restore(transfers, checkpoint, self._objects)

    def _drop_note(self) -> None:
        """Lets go of the step that `save_on_failure` has noted, once training has ended well."""
        self._last_step.forget()
        self._last_step.is_saved = True
        ending.of_process().watch(self._run, self._last_step)

    def _check_for_saving(self, values: Mapping[str, Any]) -> None:
        if self._is_single:
            raise ValueError(
                f"{self._run.folder} is one checkpoint, so it can only be loaded. Save through "
                "another Checkpointer, for the folder above it or for a new one"
            )
        for name, value in values.items():
            if name == OWN_ENTRY or name in self._objects:
                raise ValueError(f"the name {name!r} is taken; give the value another")
            if hasattr(value, "state_dict"):
                raise TypeError(f"{name!r} has a state_dict(), so give it to dpl.Checkpointer()")
        for name, each in self._objects.items():
            is_sharded = isinstance(each, Optimizer) and optimizer_state.shards_of(each)
            if is_sharded and type(each).state_dict is not Optimizer.state_dict:
                raise ValueError(
                    f"{name!r} has a state_dict() of its own, which needs the whole state. With "
                    "shard=, save it by dpl.save()"
                )


def _is_joined() -> bool:
    """Inside dpl.join(), the ranks make different numbers of steps."""
    return any(each.is_joined for each in training_groups())


def _check(path: str | os.PathLike[str], keep: int | None, objects: Mapping[str, Any]) -> None:
    if "://" in os.fspath(path):
        raise ValueError(f"a Checkpointer needs a folder of the file system, not the URL {path}")
    if keep is not None and index(keep) < 1:
        raise ValueError(f"keep must be 1 or more, or None, not {keep}")
    for name, each in objects.items():
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"{name!r} is a {type(each).__name__}, without state_dict() and load_state_dict(). "
                "Give plain values to save(), and take them from load()"
            )
    api.check_names(objects)
