"""Writes and reads the forms in which the job's secret reaches a shim, as DPL_SECRET.

hex digits      the secret itself: on one host, through a remote shell, or on a trusted network
/proc/...       a file in dpl-run's memory, which only its user can read, and on its host
MUNGE:...       a MUNGE credential, which only that user can open, on any node of the cluster
KEY:HEX:PATH    encrypted with the user's key, a file in the home folder that the hosts share

Run as a program, this file turns the first form, on its standard input, into the last.
"""

import contextlib
import os
import sys

from dpl_launcher.errors import LaunchError

_MUNGE_SECONDS = 10
_KEY_FILE = "~/.dpl/key"
_KEY_BYTES = 32
_REMEDY = (
    "Reach the hosts with `--rsh ssh`, which carries the secret itself, or add --trusted-network "
    "to send it in clear"
)


def seal_with_munge(secret: str) -> str | None:
    """Returns None where MUNGE does not serve."""
    return _filter(["munge", f"--restrict-uid={os.getuid()}"], secret) or None


def seal_with_users_key(secret: str) -> str:
    """Makes that key the first time."""
    from dpl_launcher.ipc import encryption

    path, nonce = os.path.expanduser(_KEY_FILE), os.urandom(encryption.NONCE_BYTES)
    try:
        if not os.path.exists(path):
            _make_key(path)
        sealed = encryption.encrypt(_read_key(path), nonce, secret.encode())
    except OSError as error:
        why = error.strerror or error
        raise LaunchError(f"cannot keep a key in {path}: {why}. {_REMEDY}") from None
    return f"KEY:{(nonce + sealed).hex()}:{os.fsencode(path).hex()}"


def read(form: str) -> bytes:
    text, source = form, "its environment"
    if form.startswith("MUNGE:"):
        # For a node's second rank, unmunge fails as on any replay, but still gives the payload.
        text, source = _filter(["unmunge", "--metadata=/dev/null"], form), "unmunge"
    elif form.startswith("KEY:"):
        text = _open_with_users_key(*map(bytes.fromhex, form.split(":")[1:]))
    elif form.startswith("/"):
        source = form
        with contextlib.suppress(OSError), open(form) as file:
            text = file.read()
    with contextlib.suppress(ValueError):
        if secret := bytes.fromhex(text):
            return secret
    raise LaunchError(f"the rank did not get the job's secret from {source}")


def _open_with_users_key(sealed: bytes, path: bytes) -> str:
    from dpl_launcher.ipc.encryption import NONCE_BYTES, decrypt

    try:
        key = _read_key(os.fsdecode(path))
        return decrypt(key, sealed[:NONCE_BYTES], sealed[NONCE_BYTES:]).decode()
    except OSError as error:
        raise LaunchError(
            f"the job's secret needs the key {os.fsdecode(path)} of dpl-run's host "
            f"({error.strerror or error}). Copy that file here. Or: {_REMEDY}"
        ) from None


def _make_key(path: str) -> None:
    """Two jobs may start at once. The key appears whole, and the first one stands."""
    import tempfile

    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path)) as draft:
        draft.write(os.urandom(_KEY_BYTES))
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _read_key(path: str) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            raise PermissionError("others may read it; run chmod 600 on it")
        if len(key := file.read(_KEY_BYTES + 1)) != _KEY_BYTES:
            raise PermissionError("it is no key; remove it")
    return key


def _filter(argv: list[str], text: str) -> str:
    import subprocess

    try:
        done = subprocess.run(
            argv, input=text, capture_output=True, text=True, timeout=_MUNGE_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


if __name__ == "__main__":
    try:
        print(seal_with_users_key(input()))
    except LaunchError as problem:
        sys.exit(f"dpl-run: {problem}")
