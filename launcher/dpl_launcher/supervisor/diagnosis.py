"""Turns the ranks' reports into one verdict: who is at fault, why, and the job's status."""

import re
import signal
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dpl_launcher.ipc.wire import Message
from dpl_launcher.runtime.wording import name_hosts
from dpl_launcher.supervisor.rank_state import RankState, name_ranks
from dpl_launcher.supervisor.stacks import describe_late, format_frames, parse_dump, users_line

START_FAILURE_STATUS = 2
# How Gloo, NCCL and sockets say that the other side went away.
_PEER_WENT_AWAY = re.compile(r"Connection (closed|reset) by peer|remote process exited")
_MOST_OTHER_FAULTS = 3
_MPIS_OWN_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV)
_ABORT_NOTICES = (
    re.compile(rb"called MPI_Abort\(.*, (?P<code>-?\d+)\) - process (?P<rank>\d+)"),
    re.compile(
        rb"MPI_ABORT was invoked on rank (?P<rank>\d+) .*?errorcode:? (?P<code>-?\d+)", re.S | re.I
    ),
)


class Verdict(NamedTuple):
    status: int
    report: str = ""
    lost_hosts: frozenset[str] = frozenset()
    may_restart: bool = True


def diagnose(ranks: Sequence[RankState], mpiexec_status: int | None = None) -> Verdict:
    """Returns the verdict on a job in which a rank has failed.

    The first to fail for a reason of its own is at fault.
    """
    failed = sorted((rank for rank in ranks if rank.failed_at), key=lambda r: r.failed_at or 0)
    own = [rank for rank in failed if not is_follow_on(rank)]
    if verdict := _diagnose_daemon(failed, own) or _diagnose_mpi_start(failed, own):
        return verdict
    if not own:
        return _diagnose_follow_ons(ranks, failed, mpiexec_status)
    crashed = [rank for rank in own if _signal_of(rank) not in (None, signal.SIGABRT)]
    first = crashed[0] if crashed and _library_may_have_quit(own[0]) else own[0]
    own = [first, *(r for r in own if r is not first and not _library_may_have_quit(r))]
    if first.abort_code is not None:  # MPI is gone for all, so later failures follow from that
        own = [rank for rank in own if rank.abort_code is not None]
    if _raised(first, "StallError"):
        return _diagnose_stall(ranks, first)

    groups: dict[tuple[str, str], list[RankState]] = {}
    for rank in own:
        groups.setdefault(_identity(rank), []).append(rank)
    main, *others = groups.values()
    _, status, detail = _cause(first)
    if first.raised and first.raised["blames"]:  # the message holds the call sites
        detail = _indent(first.raised["summary"])
    lines = [_headline(ranks, main), *([detail] if detail else [])]
    lines += [f"  Also, {_headline(ranks, group)}" for group in others[:_MOST_OTHER_FAULTS]]
    if rest := [rank for group in others[_MOST_OTHER_FAULTS:] for rank in group]:
        lines.append(f"  Also failed: {name_ranks(rest)}")
    return Verdict(status, "\n".join(lines), _lost_hosts(ranks))


def with_hidden_errors(
    report: str, ranks: Sequence[RankState], hidden_errors: Callable[[int], str]
) -> str:
    """Adds what --show-ranks hid of a rank that failed with no traceback to tell why."""
    own = [rank for rank in ranks if rank.failed_at and not is_follow_on(rank)]
    if first := min(own, key=lambda rank: rank.failed_at or 0, default=None):
        is_told = first.raised and "builtins.SystemExit" not in first.raised["classes"]
        if not is_told and (text := hidden_errors(first.number)):
            return f"{report}\n  rank {first.number} last wrote:\n{_indent(text, 4)}"
    return report


def find_abort(stderr: bytes) -> tuple[int, int] | None:
    """Finds the rank and code of an MPI_Abort in `stderr`.

    Only the library's own notice tells who called it.
    """
    if b"MPI_A" in stderr:
        for notice in _ABORT_NOTICES:
            if match := notice.search(stderr):
                return int(match["rank"]), int(match["code"])
    return None


def is_follow_on(rank: RankState) -> bool:
    """Tells whether a rank failed only because of another one."""
    if rank.abort_code is not None:
        return False
    if rank.raised and rank.raised["status"]:
        return (
            _raised(rank, "PeerError")
            or "mpi4py.MPI.Exception" in rank.raised["classes"]
            or bool(_PEER_WENT_AWAY.search(rank.raised["summary"]))
        )
    return (rank.abandoned or rank.daemon_lost) and not (rank.exited or rank.lost)


def late_ranks(ranks: Sequence[RankState]) -> list[RankState]:
    """Returns the ranks that a StallError names.

    Those that are themselves waiting are left out, if others remain.
    """
    waiting = {r.number: r.raised for r in ranks if r.raised and _raised(r, "StallError")}
    named = {late for error in waiting.values() for late in error["blames"]}
    if waiting and not named:  # a transfer broke off, so anybody may be the cause
        named = {rank.number for rank in ranks}
    return _select(ranks, named - waiting.keys() or named)


def _signal_of(rank: RankState) -> int | None:
    if rank.raised or not rank.exited or rank.exited["code"] >= 0:
        return None
    return -int(rank.exited["code"])


def _library_may_have_quit(rank: RankState) -> bool:
    """Tells whether MPI itself may have ended a rank.

    On losing a peer, some MPIs exit or abort with no word to Python.
    """
    silent = rank.joined and rank.exited and not rank.raised and rank.abort_code is None
    return bool(silent) and _signal_of(rank) in (None, signal.SIGABRT)


def _select(ranks: Sequence[RankState], numbers: set[int]) -> list[RankState]:
    return [rank for rank in ranks if rank.number in numbers]


def _raised(rank: RankState, dpl_class: str) -> bool:
    return rank.raised is not None and dpl_class in rank.raised["dpl_classes"]


def _identity(rank: RankState) -> tuple[str, str]:
    if rank.raised and rank.raised["dpl_classes"]:  # one message, raised from different lines
        return "", rank.raised["summary"]
    cause, _, detail = _cause(rank)
    return cause, detail if rank.raised else ""


def _witness(group: list[RankState]) -> RankState:
    """Picks one of several ranks with the same error, if possible one that the error blames."""
    return next((r for r in group if r.raised and r.number in r.raised["blames"]), group[0])


def _headline(ranks: Sequence[RankState], group: list[RankState]) -> str:
    witness = _witness(group)
    error = witness.raised
    blamed = _select(ranks, set(error["blames"])) if error else []
    if error and blamed:
        where = users_line(error["frames"]) if witness.number in error["blames"] else ""
        # Of two ranks that differ, nobody can tell which one is right.
        differs = "MismatchError" in error["dpl_classes"] and len(blamed) < len(ranks)
        verb = "disagreed with the rest" if differs else f"caused a {error['dpl_classes'][0]}"
        return f"{name_ranks(blamed)} {verb}{where}"
    cause = _cause(group[0])[0]
    return f"{name_ranks(group)} {re.sub('^was', 'were', cause) if len(group) > 1 else cause}"


def _cause(rank: RankState) -> tuple[str, int, str]:
    """Describes a rank's failure: the words after its name, its status, and lines of detail."""
    if rank.abort_code is not None:
        return f"called MPI_Abort({rank.abort_code})", rank.abort_code & 0xFF or 1, ""
    if rank.raised and rank.raised["status"]:
        error = rank.raised
        where, status = users_line(error["frames"]), error["status"]
        if "builtins.SystemExit" in error["classes"]:
            said = "" if error["message"].lstrip("-").isdigit() else f": {error['message']}"
            detail = ""
            if (frames := error.get("frames_behind")) is not None:
                detail = _indent(
                    f"after an error{users_line(frames)}:\n{_indent(error['summary'])}"
                )
            return f"exited with status {status}{where}{said}", status, detail
        name = error["classes"][0].rpartition(".")[2]
        hint = "\n  Memory ran out." if "builtins.MemoryError" in error["classes"] else ""
        return f"raised {name}{where}", status, _indent(error["traceback"]) + hint
    if rank.exited is None:
        return "was lost: its agent was killed, or the host is down or cut off", 1, ""
    if problem := rank.exited.get("not_started"):
        return f"could not be started: {problem}", START_FAILURE_STATUS, ""
    code = rank.exited["code"]
    if code < 0:
        return _death_by_signal(-code, rank.exited)
    if code == 0:
        return "exited with status 0 without leaving the job (os._exit?)", 1, ""
    frames = parse_dump(rank.exited["stack"])  # below a wrapper script, a crash is only a status
    return f"exited with status {code}{users_line(frames)}", code, format_frames(frames)


def _death_by_signal(number: int, exited: Message) -> tuple[str, int, str]:
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    frames = parse_dump(exited["stack"])
    details = [format_frames(frames)] if frames else []
    if number == signal.SIGKILL:
        peak = f"{exited['peak_memory'] / 2**20:,.0f} MiB"
        if exited["out_of_memory"]:
            hint = "Memory ran out: the kernel's out-of-memory killer struck on this host."
        else:
            hint = "If nobody sent it, the host or the scheduler's limit ran out of memory."
        details.append(f"  {hint} The rank's peak was {peak}.")
    elif number == signal.SIGBUS:
        details.append("  This often means that /dev/shm is full or that a mapped file shrank.")
    return f"was killed by {name}{users_line(frames)}", 128 + number, "\n".join(details)


def _diagnose_daemon(failed: list[RankState], own: list[RankState]) -> Verdict | None:
    """Blames a daemon that died by itself. One that ends a job on purpose kills its shims first."""
    orphans = [rank for rank in failed if rank.daemon_lost and not rank.abandoned]
    if not orphans or any(rank.abort_code is not None for rank in own):
        return None
    if (
        not is_follow_on(failed[0])
        and not failed[0].daemon_lost
        and not _library_may_have_quit(failed[0])
    ):
        return None
    hosts = name_hosts(rank.host for rank in orphans)
    return Verdict(1, f"MPI's daemon ({orphans[0].daemon}) on {hosts} was killed or has crashed")


def _diagnose_mpi_start(failed: list[RankState], own: list[RankState]) -> Verdict | None:
    """Explains the end of ranks inside MPI_Init, unless something else has ended them."""
    if any(r.mpi_failure is None or _signal_of(r) not in (None, *_MPIS_OWN_SIGNALS) for r in own):
        return None
    inside = [rank for rank in failed if rank.mpi_failure is not None]
    if cause := next((rank.mpi_failure for rank in [*own, *inside] if rank.mpi_failure), None):
        kind = cause.partition("(")[0]  # the figures differ from host to host
        inside = [rank for rank in inside if (rank.mpi_failure or "").startswith(kind)]
    elif own:
        inside, cause = own, f"it {_cause(own[0])[0]}. MPI's own words, if any, are above"
    else:
        return None
    return Verdict(START_FAILURE_STATUS, f"MPI could not start in {name_ranks(inside)}: {cause}")


def _diagnose_stall(ranks: Sequence[RankState], first: RankState) -> Verdict:
    assert first.raised
    late = late_ranks(ranks)
    if all(_raised(rank, "StallError") for rank in late):
        hosts = {rank.host for rank in late}
        reason = ": the link between their hosts may be cut" if len(hosts) > 1 else ""
        lines = [f"{name_ranks(late)} wait for each other{reason}"]
    else:
        lines = [f"{name_ranks(late)} stalled the job", describe_late(late)]
    lines.append(
        f"  {name_ranks([first], hosts=False)} gave up{users_line(first.raised['frames'])}:"
    )
    lines.append(_indent(first.raised["summary"], 4))
    silent = {rank.host for rank in late if rank.stack is None and not rank.raised}
    return Verdict(1, "\n".join(lines), _lost_hosts(ranks) | silent)


def _diagnose_follow_ons(
    ranks: Sequence[RankState], failed: list[RankState], mpiexec_status: int | None
) -> Verdict:
    errors = [(rank, rank.raised) for rank in failed if rank.raised and rank.raised["status"]]
    named = {number for _, error in errors for number in error["blames"]}
    blamed = _select(ranks, named - {rank.number for rank, _ in errors})
    ended = [rank for rank in failed if rank.abandoned]
    if not errors or (ended and not any(rank.has_returned for rank in blamed)):
        return Verdict(
            mpiexec_status or 1,
            f"mpiexec ended {name_ranks(ended or failed)}: a rank called MPI_Abort, or mpiexec, "
            "its daemon or a rank's shim was killed",
        )
    witness, error = errors[0]
    if not named and _PEER_WENT_AWAY.search(error["summary"]):
        blamed = [rank for rank in ranks if rank.has_returned]
    if not blamed:
        return Verdict(error["status"], f"{_headline(ranks, [witness])}\n{_cause(witness)[2]}")
    if blamed[0].has_returned:
        exit_call = blamed[0].raised
        how = f"exited with status 0{users_line(exit_call['frames'])}" if exit_call else "returned"
        cause = f"{how} while others still needed it"
    else:
        cause = "left the job"
    waiter = f"{name_ranks([witness], hosts=False)} was waiting{users_line(error['frames'])}"
    return Verdict(1, f"{name_ranks(blamed)} {cause}\n  {waiter}:\n{_indent(error['summary'], 4)}")


def _lost_hosts(ranks: Sequence[RankState]) -> frozenset[str]:
    alive = {rank.host for rank in ranks if not rank.lost}
    return frozenset(rank.host for rank in ranks) - alive


def _indent(text: str, width: int = 2) -> str:
    return textwrap.indent(text, " " * width)
