"""Asks ranks for their Python stacks, parses those, and finds the user's own line in them."""

import linecache
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence

from dpl_launcher.supervisor.rank_state import RankState, name_ranks

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_LAUNCHER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LIBRARY = re.compile(
    "|".join(
        [
            r"/(site|dist)-packages/",
            r"/plugin/dpl/",
            "^<frozen ",
            r"\.(pyx|pxd|pxi)$",  # Cython's frames have relative paths
            "^<stringsource>$",
            "^" + re.escape(_LAUNCHER + os.sep),
            "^" + re.escape(os.path.join(sys.base_prefix, "lib", "python3")),
        ]
    )
)
_WAITING_FOR_AUTOGRAD = "/torch/autograd/graph.py"
# Python's threads begin in these files. torch starts autograd's threads from C++.
_STARTING_THREADS = "/threading.py", "/stack_requests.py"
_DEEPEST = 20
ANSWER_TIME = 1.5  # for an agent to send its rank's stack
_MOST_STACKS = 4

Frame = tuple[str, int, str]


def parse_dump(dump: str) -> list[Frame]:
    """Returns the frames of a `faulthandler` dump, outermost first.

    They are those of the thread that crashed, else of the main thread. Where the main thread waits
    for a backward pass on a GPU, the frames of autograd's own thread follow.
    """
    threads = [block for block in dump.split("\n\n") if _FRAME.search(block)]
    if "Fatal Python error" in dump:
        threads = [block for block in threads if block.startswith("Current thread")] or threads
    *others, frames = [_FRAME.findall(block) for block in threads] or [[]]  # the main one is last
    if frames and frames[0][0].endswith(_WAITING_FOR_AUTOGRAD):
        of_autograd = (each for each in others if not each[-1][0].endswith(_STARTING_THREADS))
        frames = next(of_autograd, []) + frames
    return [
        (_unescape(file), int(line), function)
        for file, line, function in reversed(frames)
        if file not in ("<frozen runpy>", os.path.join(_LAUNCHER, "runtime", "runner.py"))
    ]


def users_line(frames: Sequence[Sequence[str | int]], folder: str = "") -> str:
    """Returns " at train.py:12" for the innermost frame outside libraries, if there is one.

    The path is relative to `folder`, or else to the working folder.
    """
    prefix = os.path.join(folder, "") if folder else _working_folder()
    for file, line, *_ in reversed(frames):
        if not _LIBRARY.search(str(file)):
            return f" at {str(file).removeprefix(prefix)}:{line}"
    return ""


def _working_folder() -> str:
    try:
        return os.getcwd() + os.sep
    except FileNotFoundError:
        return ""


def format_frames(frames: Sequence[Frame]) -> str:
    lines = []
    for index, (file, line, function) in enumerate(frames):
        if index >= len(frames) - _DEEPEST or not _LIBRARY.search(file):
            lines.append(f'  File "{file}", line {line}, in {function}')
            if source := linecache.getline(file, line).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)


def describe_late(ranks: Iterable[RankState]) -> str:
    """Describes where each of these ranks is, by its agent's answer.

    Equal answers are shown once.
    """
    groups: dict[str, list[RankState]] = {}
    for rank in ranks:
        groups.setdefault(_whereabouts(rank), []).append(rank)
    shown = [f"{name_ranks(group)}: {text}" for text, group in groups.items()][:_MOST_STACKS]
    if rest := [rank for group in list(groups.values())[_MOST_STACKS:] for rank in group]:
        shown.append(f"{name_ranks(rest)}: elsewhere")
    return textwrap.indent("\n".join(shown), "  ")


def _whereabouts(rank: RankState) -> str:
    if rank.exited:
        return "has exited"
    if rank.stack is None:
        return "no answer from the host: it is down or cut off, or the rank's agent is stopped"
    frames = parse_dump(rank.stack["stack"])
    state = "stopped by a signal (SIGSTOP)" if rank.stack["stopped"] else "running"
    if rank.stack.get("held_back") and not rank.stack["stopped"]:
        text = f"held back{users_line(frames)}, since nobody takes dpl-run's output"
        return f"{text}\n{format_frames(frames)}".rstrip()
    if not frames:
        return f"{state}; no Python stack is available"
    return f"{state}{users_line(frames)}\n{format_frames(frames)}"


def _unescape(path: str) -> str:
    """Undoes the escapes that `faulthandler` writes for characters outside ASCII."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda match: chr(int(match[match.lastindex or 0], 16)), path)


def ask_for_stacks(ranks: Iterable[RankState], wake: bool) -> None:
    for rank in ranks:
        rank.stack = None
        rank.send("stack", wake=wake)


def have_answered(ranks: Iterable[RankState]) -> bool:
    return all(rank.stack is not None or rank.link is None for rank in ranks)
