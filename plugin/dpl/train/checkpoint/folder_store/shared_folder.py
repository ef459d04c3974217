"""Checks that all ranks see the Checkpointer's folder."""

import contextlib
import errno
import os
from pathlib import Path

from dpl.comm import world
from dpl.errors import DplError, name_ranks
from dpl.train.checkpoint import disk
from dpl.train.checkpoint.folder_store import folder
from dpl.train.transfer.transfers import Transfers


def share_folder(transfers: Transfers, path: Path) -> bool:
    """Collective: makes the folder, and raises unless all ranks see the same one.

    Returns whether it is a single checkpoint.
    """

    def leave_sign() -> tuple[str, bool]:
        disk.refuse_dangling_link(path)
        if folder.is_checkpoint(path):
            return min(os.listdir(path)), True  # which raises if it is gone
        path.mkdir(parents=True, exist_ok=True)
        try:
            cleanup.callback(_remove, sign := path / f".probe.{folder.new_token()}")
            sign.mkdir()
        except OSError:
            if not (found := folder.checkpoints(path)):
                raise
            sign = found[0]  # a full or read-only folder can still be read
        return sign.name, False

    with contextlib.ExitStack() as cleanup:
        name, is_single = transfers.on_first(leave_sign)
        seen = transfers.compare(transfers.rank == 0 or _exists(path / name))
    if blind := sorted(seen.get(False, ())):
        hosts = ", ".join(dict.fromkeys(world.engine().job.host_names[rank] for rank in blind))
        raise DplError(
            f"a Checkpointer needs one folder that all ranks see, but what rank 0 writes to its "
            f"folder does not show on {name_ranks(blind)} (on {hosts}). Choose a folder on a "
            "shared file system, or use dpl.save(), which needs none",
            blind,
        )
    return is_single


def _exists(path: Path) -> bool:
    """Tries to create what seems absent, since only that makes NFS ask its server.

    For up to a minute, NFS answers from its cache that a name which was once absent still is.
    """
    for each in (*reversed(path.parents), path):
        if os.path.lexists(each):
            continue
        try:
            each.mkdir()
        except OSError as error:
            if error.errno == errno.EEXIST:
                continue
        else:
            _remove(each)
        return False
    return True


def _remove(sign: Path) -> None:
    with contextlib.suppress(OSError):
        sign.rmdir()
