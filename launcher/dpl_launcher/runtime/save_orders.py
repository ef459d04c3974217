"""Carries dpl-run's order to save, after a failure, to a thread of the rank.

    rank --can_save--> dpl-run --save--> agent --a pipe of its own--> rank --saved--> dpl-run

The rank's main thread may be waiting for a lost host by then, so it cannot be the one to listen.
"""

import json
import os
import threading
from collections.abc import Callable, Sequence

from dpl_launcher.runtime import env_vars, reporting

SECONDS_TO_TELL = 1.0  # past the limit, for a rescue that has run out of time to say so itself
is_saving = False


def encode(missing: Sequence[int], seconds: float) -> bytes:
    """`missing` are the ranks that will not take part. With no `seconds`, nothing is saved."""
    return f"{json.dumps([missing, seconds])}\n".encode()


def name_limit(seconds: float, save_timeout: float | None = None) -> str:
    is_timeout = seconds == (env_vars.save_timeout() if save_timeout is None else save_timeout)
    return f"{seconds:g} s ({'--save-timeout' if is_timeout else 'the rest of the grace period'})"


def too_late(seconds: float, save_timeout: float | None = None) -> str:
    return f"The last step was not saved within {name_limit(seconds, save_timeout)}."


def stand_still_if_saving() -> None:
    """Keeps a thread out of MPI for good, since MPI may abort when it finds that a rank is lost."""
    if is_saving:
        threading.Event().wait()


def listen(obey: Callable[[Sequence[int], float], None]) -> None:
    """Only for a rank that is supervised. `obey` must answer with a report of the kind "saved"."""

    def wait(descriptor: int) -> None:
        global is_saving
        order = b""
        while b"\n" not in order:
            if not (more := os.read(descriptor, 1 << 16)):
                return
            order += more
        missing, seconds = json.loads(order.partition(b"\n")[0])
        is_saving = seconds > 0
        obey(missing, seconds)

    arguments = (reporting.orders_descriptor(),)
    threading.Thread(target=wait, args=arguments, name="dpl-rescue", daemon=True).start()
    reporting.send("can_save")
