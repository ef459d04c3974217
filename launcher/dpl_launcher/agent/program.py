"""Turns the user's command into what a rank executes. Runs on the rank's own host."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from dpl_launcher import runtime
from dpl_launcher.errors import NO_PROGRAM, LaunchError

_RUNNER = os.path.join(runtime.__path__[0], "runner.py")
_FLAGS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


def resolve_program(argv: Sequence[str], environ: Mapping[str, str]) -> tuple[str, list[str]]:
    """Returns the file to execute and its arguments.

    Scripts of this interpreter go through the runner.
    """
    name = argv[0]
    if name == "-m" or (name.endswith(".py") and os.path.isfile(name)):
        return _python(argv)
    path = _find(name, environ)
    if _is_this_interpreter(path):
        return _python(argv[1:])
    if _is_this_interpreter(_shebang(path)):
        return _python([path, *argv[1:]])
    return path, list(argv)


def _find(name: str, environ: Mapping[str, str]) -> str:
    folders = [] if os.sep in name else os.get_exec_path(environ)
    for path in (os.path.join(folder, name) for folder in [*folders, os.curdir]):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    if os.path.exists(name):
        raise LaunchError(f"{name} is neither an executable file nor a .py file")
    if name.endswith(".py") or os.sep in name:
        raise _no_such_file(name)
    raise LaunchError(f"{NO_PROGRAM} {name} on PATH")


def _no_such_file(name: str) -> LaunchError:
    return LaunchError(f"there is no file {os.path.abspath(name)}")


def _python(arguments: Sequence[str]) -> tuple[str, list[str]]:
    flags, rest = [], list(arguments)
    while rest and (
        re.fullmatch(r"-[bBdOPqsuv]+|-[WX].+", rest[0]) or rest[0] in _FLAGS_WITH_A_VALUE
    ):
        taken = 2 if rest[0] in _FLAGS_WITH_A_VALUE else 1
        flags += rest[:taken]
        del rest[:taken]
    is_script = bool(rest) and not rest[0].startswith("-")
    if is_script and not os.path.exists(rest[0]):
        raise _no_such_file(rest[0])
    if is_script or (len(rest) > 1 and rest[0] in ("-m", "-c")):
        flags.append(_RUNNER)
    return sys.executable, [sys.executable, *flags, *rest]


def _is_this_interpreter(path: str) -> bool:
    """Tells whether `path` is this Python.

    The folder counts too, since the pythons of all venvs link to the same file.
    """
    folders = {os.path.realpath(os.path.dirname(file)) for file in (path, sys.executable)}
    return len(folders) == 1 and os.path.realpath(path) == os.path.realpath(sys.executable)


def _shebang(path: str) -> str:
    try:
        with open(path, "rb") as file:
            line = file.readline(512)
    except OSError:
        return ""
    return os.fsdecode(line[2:].strip()) if line.startswith(b"#!") and b"\0" not in line else ""
