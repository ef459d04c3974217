"""Saves a Lightning job's last step if it fails, through a `dpl.Checkpointer`.

The Checkpointer holds the module and the optimizers themselves, and copies nothing of them. The
rest of Lightning's checkpoint is a plain value, in which names stand for the module's tensors.
"""

import contextlib
import copy
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import Tensor

import dpl
from dpl import comparing
from dpl.frameworks.lightning.loops import Loops
from dpl.replacing import replaced
from dpl.train.checkpoint import nested
from dpl.train.checkpoint.folder_store import folder as folders

_FOLDER = "last_step"
_SOURCE = "dpl last step"  # in a loaded checkpoint: the folder that has the optimizers' state


class SaveOnFailure(OnExceptionCheckpoint):
    """Saves the last step when a rank fails or the job is pre-empted. It needs a `DplStrategy`.

    `fit(ckpt_path="last")` goes on from that step, or from a newer `last.ckpt`. A fit that ends
    well removes what was saved here. The `on_save_checkpoint` hooks run after every step.

    Args:
        dirpath: A folder that all ranks see. The step goes into `last_step` inside it.
    """

    def __init__(self, dirpath: str | os.PathLike[str]) -> None:
        super().__init__(os.fspath(dirpath))
        self._folder = Path(dirpath, _FOLDER)
        self._run: dpl.Checkpointer | None = None
        self._step = 0
        self._is_between_steps = False  # so no gradients have accumulated, which would be lost

    @property
    def ckpt_path(self) -> str:
        """Lightning compares this with its own checkpoints, unless it is empty."""
        found = folders.checkpoints(self._folder) if self._folder.is_dir() else []
        return str(found[0]) if found else ""

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not any(isinstance(each, Loops) for each in trainer.callbacks):
            raise dpl.DplError("SaveOnFailure needs the Trainer to have strategy=DplStrategy()")

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._run = _checkpointer(self._folder, module, trainer.optimizers)
        self._step, self._is_between_steps = trainer.global_step, False

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._step, self._is_between_steps = trainer.global_step, trainer.global_step > self._step
        self._note(trainer)

    def _note(self, trainer: Any, *_: Any) -> None:
        if self._run is not None and self._is_between_steps and trainer.state.fn == "fit":
            self._run.save_on_failure(step=self._step, **_outline(trainer))

    # A job that resumes from the end of a batch would leave these out.
    on_validation_end = on_train_epoch_end = _note

    def on_fit_end(self, *_: Any) -> None:
        if self._run is not None:
            self._run._drop_note()
        self._run = None
        dpl.barrier()  # a rank may still fail before it gets here
        if dpl.rank() == 0 and not comparing.recorder and self._folder.is_dir():
            for checkpoint, _manifest in list(folders.usable(self._folder)):
                shutil.rmtree(checkpoint)
            with contextlib.suppress(OSError):  # the script has files of its own there
                self._folder.rmdir()

    def on_exception(self, *_: Any, **__: Any) -> None:
        """Lightning's own checkpoint would need all ranks, and would come in mid-step."""

    def teardown(self, *_: Any, **__: Any) -> None:
        """The saved step outlasts a test or a validation."""


def _checkpointer(folder: str | Path, module: Any, optimizers: list[Any]) -> dpl.Checkpointer:
    numbered = {f"optimizer_{number}": each for number, each in enumerate(optimizers)}
    return dpl.Checkpointer(folder, keep=1, model=module, **numbered)


def _outline(trainer: Any) -> dict[str, Any]:
    """Returns Lightning's checkpoint without the module's tensors, and where those belong in it."""
    module, strategy = trainer.lightning_module, trainer.strategy
    state = strategy.lightning_module_state_dict()
    names = {id(each): name for name, each in state.items() if isinstance(each, Tensor)}
    given = partial(copy.copy, state)  # a hook may change it
    with replaced(strategy, lightning_module_state_dict=given, optimizer_state=lambda _: {}):
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)  # not weights only
    # These may be any objects, and a resumed fit() gets them from the script.
    for each in filter(None, (module, trainer.datamodule)):
        checkpoint.pop(each.CHECKPOINT_HYPER_PARAMS_KEY, None)
        checkpoint.pop(each.CHECKPOINT_HYPER_PARAMS_TYPE, None)
    places: dict[nested.Keys, str] = {}

    def leave_out(keys: nested.Keys, value: Any) -> Any:
        if id(value) not in names:
            return value
        places[keys] = names[id(value)]
        return None

    return {"checkpoint": nested.map_leaves(leave_out, checkpoint), "places": places}


def is_last_step(path: Any) -> bool:
    return os.path.isdir(path) and folders.is_checkpoint(Path(path))


def load(path: Any, module: Any) -> dict[str, Any]:
    """Collective: returns Lightning's checkpoint of that step, but for the optimizers' state."""
    values = _checkpointer(path, module, []).load()
    state, places = module.state_dict(), values["places"]
    checkpoint: dict[str, Any] = nested.map_leaves(
        lambda keys, value: state[places[keys]].clone() if keys in places else value,
        values["checkpoint"],
    )
    return checkpoint | {module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams), _SOURCE: path}


def load_optimizers(checkpoint: Any, module: Any, optimizers: list[Any]) -> bool:
    """Collective. Returns False for a checkpoint of Lightning's own, which has their state."""
    if _SOURCE in checkpoint:
        _checkpointer(checkpoint[_SOURCE], module, optimizers).load()
    return _SOURCE in checkpoint
