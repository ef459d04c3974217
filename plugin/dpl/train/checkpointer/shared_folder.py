"""Checks that all ranks see the Checkpointer's folder."""

import contextlib
import os
import secrets
from pathlib import Path

from dpl.comm import world
from dpl.errors import DplError, name_ranks
from dpl.train.checkpoint.transfer import Transfers
from dpl.train.checkpointer import folder


def share_folder(transfers: Transfers, path: Path) -> None:
    """Collective: makes the folder, and raises unless all ranks see the same one."""

    def leave_sign() -> str:
        path.mkdir(parents=True, exist_ok=True)
        try:
            (sign := folder.partial_of(path, 0, secrets.token_hex(8))).mkdir()
        except OSError:
            if not (numbers := folder.numbers(path)):
                raise
            sign = folder.path_of(path, numbers[0])  # a full or read-only folder can still be read
        return sign.name

    sign = path / transfers.on_first(leave_sign)
    try:
        seen = transfers.on_all(lambda: os.path.lexists(sign))
    finally:
        if world.rank() == 0 and sign.suffix:
            with contextlib.suppress(OSError):
                sign.rmdir()
    if blind := [rank for rank, sees in enumerate(seen) if not sees]:
        hosts = ", ".join(dict.fromkeys(world.engine().job.host_names[rank] for rank in blind))
        raise DplError(
            f"a Checkpointer needs one folder that all ranks see, but what rank 0 writes to its "
            f"folder does not show on {name_ranks(blind)} (on {hosts}). Choose a folder on a "
            "shared file system, or use dpl.save(), which needs none",
            blind,
        )
