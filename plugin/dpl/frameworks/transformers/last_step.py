"""Saves a Trainer's last step if the job fails, and later makes an ordinary checkpoint of it."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCALER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

import dpl
from dpl import comparing
from dpl.comm.warn import warn

GENERATORS = "dpl_generators.pt"  # in a checkpoint
_FOLDER = "_last_step"  # in output_dir. push_to_hub leaves out what begins with an underscore.
_NOT_IN_JSON = ("log_history", "is_local_process_zero", "is_world_process_zero")


def _checkpointer(trainer: Any) -> dpl.Checkpointer:
    return dpl.Checkpointer(
        Path(trainer.args.output_dir, _FOLDER),
        keep=1,
        skip_frozen=hasattr(trainer.model, "peft_config"),  # as in Trainer's own checkpoints
        model=trainer.model,
        optimizer=trainer._plain_optimizer(),
    )


class _Noting(TrainerCallback):
    """Tells a Checkpointer the state after each step."""

    def __init__(self, trainer: Any, is_asked_for: bool) -> None:
        self._trainer, self._is_asked_for = trainer, is_asked_for
        self.run: dpl.Checkpointer | None = None
        # The log grows, so each entry is encoded once. A string costs a note no copy.
        self._log, self._entries = "", 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.run, self._log, self._entries = None, "", 0
        try:
            self.run = _checkpointer(self._trainer)
        except dpl.DplError as error:
            if self._is_asked_for or type(error) is not dpl.DplError:
                raise
            warn(
                f"this job cannot save its last step if it fails, since {error}. Give the Trainer "
                "save_on_failure=False to do without.",
                dpl.rank() == 0,
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.run is None:
            return
        trainer, is_first = self._trainer, not self._log
        self._log += "".join(_json(entry) + "\n" for entry in state.log_history[self._entries :])
        self._entries = len(state.log_history)
        if is_first:  # the ranks' times of an evaluation differ, and any rank may have to save
            self._log = dpl.broadcast_object(self._log) + "\n"
        fields = {name: value for name, value in vars(state).items() if name not in _NOT_IN_JSON}
        fields["stateful_callbacks"] = self._states_of_callbacks()
        scaler = trainer.accelerator.scaler
        self.run.save_on_failure(
            step=state.global_step,
            state=_json(fields),
            log=self._log,
            scheduler=trainer.lr_scheduler.state_dict(),
            scaler=None if scaler is None else scaler.state_dict(),
        )

    def _states_of_callbacks(self) -> dict[str, Any]:
        """Leaves out the control's state, which asks for a log or a save that never came."""
        callbacks = [*self._trainer.callback_handler.callbacks, type(self._trainer.control)()]
        states: dict[str, list[Any]] = {}
        for each in callbacks:
            if isinstance(each, ExportableState):
                states.setdefault(type(each).__name__, []).append(each.state())
        return {name: each if len(each) > 1 else each[0] for name, each in states.items()}


def _json(value: Any) -> str:
    """Trainer encodes its state only when it saves, so a log may hold anything until then."""
    return json.dumps(value, default=str)


@contextlib.contextmanager
def saving_on_failure(trainer: Any, wanted: bool | None) -> Iterator[None]:
    args = trainer.args
    can_resume = args.save_strategy != "no" and not (args.save_only_model or args.save_on_each_node)
    if not (can_resume if wanted is None else wanted):
        yield
        return
    trainer.add_callback(noting := _Noting(trainer, is_asked_for=bool(wanted)))
    try:
        yield
    finally:
        trainer.remove_callback(noting)
    if noting.run is not None:
        noting.run._drop_note()
        with contextlib.suppress(OSError):  # another rank was first, or it holds an earlier step
            Path(args.output_dir, _FOLDER).rmdir()


def last_checkpoint(trainer: Any) -> str | None:
    """Collective. What the first rank finds counts, since it is the one that writes."""
    output = Path(trainer.args.output_dir)
    folder = output / _FOLDER
    found = _newest_step(output), any(folder.glob("checkpoint*"))
    step, has_last_step = dpl.broadcast_object(found)
    if has_last_step and not comparing.recorder:  # dpl-run --compare writes no checkpoint
        trainer.create_optimizer()
        values = _checkpointer(trainer).load()
        if values.get("step", 0) > step:
            step = values["step"]
            _write_checkpoint(trainer, values, output / f"checkpoint-{step}")
        if dpl.rank() == 0:
            shutil.rmtree(folder)
        dpl.barrier()
    return str(output / f"checkpoint-{step}") if step else None


def _newest_step(output: Path) -> int:
    """Trainer writes its state last, so a checkpoint without one was cut short."""
    names = (each.parent.name for each in output.glob(f"checkpoint-*/{TRAINER_STATE_NAME}"))
    matches = (re.fullmatch(r"checkpoint-(\d+)", name) for name in names)
    return max((int(match[1]) for match in matches if match), default=0)


def _write_checkpoint(trainer: Any, values: dict[str, Any], folder: Path) -> None:
    dpl.save(folder / GENERATORS)
    trainer.save_model(str(folder), _internal_call=True)
    optimizer = dpl.state_dict(trainer._plain_optimizer())
    if dpl.rank() != 0:
        return
    torch.save(optimizer, folder / OPTIMIZER_NAME)
    torch.save(values["scheduler"], folder / SCHEDULER_NAME)
    if values["scaler"] is not None:
        torch.save(values["scaler"], folder / SCALER_NAME)
    log = [json.loads(line) for line in values["log"].splitlines() if line]
    state = type(trainer.state)(**json.loads(values["state"]), log_history=log)
    state.save_to_json(folder / TRAINER_STATE_NAME)
