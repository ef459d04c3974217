"""Tries both kinds of checkpoint: a step, a save, and a second step by objects that have loaded."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import dpl
from dpl.check import workload
from dpl.check.trial import CannotTry, Comparison, from_all_ranks
from dpl.comm.job import this_job
from dpl.errors import name_ranks


def choose_folder() -> Path:
    """Collective: names a new folder. Hosts are most likely to share the working directory."""
    spread = len(set(this_job().hosts)) > 1
    parent = "." if spread and os.access(".", os.W_OK) else tempfile.gettempdir()
    return Path(*from_all_ranks((parent, f".dpl-check-{secrets.token_hex(8)}"))[0])


@contextlib.contextmanager
def removing(folder: Path) -> Iterator[None]:
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def try_file(folder: Path, device: torch.device) -> list[Comparison]:
    _make(folder)
    path = folder / "run.pt"
    return _resume(partial(dpl.save, path), partial(dpl.load, path), device)


def try_checkpointer(folder: Path, device: torch.device) -> list[Comparison]:
    _make(folder)
    sees = from_all_ranks(folder.is_dir())
    if not all(sees):
        blind = name_ranks(rank for rank, each in enumerate(sees) if not each)
        raise CannotTry(
            f"what rank 0 writes to {folder.parent.absolute()} does not show on {blind}. To try "
            "it, start from a folder that all hosts share and that you may write to"
        )

    def save(step: int, **parts: Any) -> None:
        checkpointer = dpl.Checkpointer(folder / "run", **parts)
        checkpointer.save(step=step)
        checkpointer.wait()

    def load(**parts: Any) -> dict[str, Any]:
        return dpl.Checkpointer(folder / "run", **parts).load()

    return _resume(save, load, device)


def _make(folder: Path) -> None:
    if dpl.rank() == 0:
        folder.mkdir(mode=0o700, exist_ok=True)
    dpl.barrier()


def _resume(
    save: Callable[..., object], load: Callable[..., dict[str, Any]], device: torch.device
) -> list[Comparison]:
    def build(seed: int) -> dict[str, Any]:
        model = workload.build_model(seed).to(device)
        optimizer = dpl.DistributedOptimizer(workload.build_optimizer(model), model)
        return {"model": model, "optimizer": optimizer}

    batches = workload.batches(2)
    shares = batches[:, dpl.rank()].to(device)
    first, second = build(seed=0), build(seed=1)
    workload.train(first["model"], first["optimizer"], shares[:1])
    save(step=1, **first)
    step = load(**second).get("step", 0)
    workload.train(second["model"], second["optimizer"], shares[step:])
    expected = workload.weights_of_one_process(batches)
    return [("the weights after resuming", workload.weights(second["model"]), expected)]
