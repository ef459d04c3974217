"""Writes and reads the forms in which the job's secret reaches a shim, as DPL_SECRET.

hex digits      the secret itself
/proc/...       a file in dpl-run's memory, which only its user can read, and on its host
MUNGE:...       a MUNGE credential, which only that user can open, on any node of the cluster
"""

import contextlib
import os

from dpl_launcher.errors import LaunchError

_MUNGE_SECONDS = 10


def seal(secret: str) -> str | None:
    """Returns the secret as a MUNGE credential, or None where MUNGE does not serve."""
    return _filter(["munge", f"--restrict-uid={os.getuid()}"], secret) or None


def read(form: str) -> bytes:
    text, source = form, "its environment"
    if form.startswith("MUNGE:"):
        # For a node's second rank, unmunge fails as on any replay, but still gives the payload.
        text, source = _filter(["unmunge", "--metadata=/dev/null"], form), "unmunge"
    elif form.startswith("/"):
        source = form
        with contextlib.suppress(OSError), open(form) as file:
            text = file.read()
    with contextlib.suppress(ValueError):
        if secret := bytes.fromhex(text):
            return secret
    raise LaunchError(f"the rank did not get the job's secret from {source}")


def _filter(argv: list[str], text: str) -> str:
    import subprocess

    try:
        done = subprocess.run(
            argv, input=text, capture_output=True, text=True, timeout=_MUNGE_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()
