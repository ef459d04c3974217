"""Judges calls that came from different threads on different ranks. Pure, so all judge alike.

Calls match in the order in which each rank made them. Between two threads that order is chance, so
each may get the other's result. But it is no fault that one rank calls from its main thread and
another from a worker, or that pools hand one task to different workers. The question arises only
where a rank also runs the thread that called on the other side, its *counterpart*:

    rank 0:  A calls   B ...            The counterpart's next act answers it. If it calls in this
    rank 1:  A ...     B calls          group, the threads race. If it ends, or calls in another
                                        group, they do not.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import permutations
from typing import NamedTuple

ADVICE = (
    "Calls in a group match in the order in which each rank makes them, and between threads that "
    "order is chance. Give each thread a group of its own: call dpl.new_group(range(dpl.size())) "
    "for each before the threads start, and pass it as group=."
)


class Role(NamedTuple):
    """Stands for the same thread on every rank."""

    task: str
    number: int = 0  # among the threads that were started on one function


class Seen(Enum):
    """Where a thread was last seen to communicate."""

    WAITING_HERE = auto()
    HERE = auto()
    ELSEWHERE = auto()
    NOWHERE = auto()


class Origin(NamedTuple):
    """Says which thread made one rank's call, and what that rank's threads are doing."""

    role: Role
    threads: Mapping[Role, Seen]
    line: str = ""
    earlier_line: str = ""  # of the rank's last call here that met another thread's
    crowded: bool = False  # a thread of the same task has been blocked on the channel beside it
    overtaken: bool = False  # another thread's call has been matched in this thread's place
    stalled: bool = False  # the call has waited for as long as a stall takes to be reported


class Judgement(Enum):
    RUN = auto()
    HOLD = auto()
    FAIL = auto()


def judge(origins: Sequence[Origin], default_group: bool) -> Judgement:
    # Threads of one task are told apart by their order alone, which is too little to rely on.
    if any(each.crowded for each in origins) and len({each.role.task for each in origins}) == 1:
        return Judgement.FAIL
    if len({each.role for each in origins}) < 2:
        return Judgement.RUN
    seen = counterparts(origins)
    if Seen.WAITING_HERE in seen or any(each.overtaken for each in origins) or _swapped(origins):
        return Judgement.FAIL
    # A further group may be one thread's own, while its counterpart is yet to call in another.
    # That need not happen before this call has returned, so the call cannot wait for it.
    if Seen.HERE in seen or (Seen.NOWHERE in seen and default_group):
        return Judgement.FAIL if any(each.stalled for each in origins) else Judgement.HOLD
    return Judgement.RUN


def counterparts(origins: Sequence[Origin]) -> set[Seen]:
    """Tells what the counterparts are doing, wherever both of two sides have one."""
    sides: dict[Role, list[Origin]] = {}
    for each in origins:
        sides.setdefault(each.role, []).append(each)
    found = {
        (own, other): {each.threads[other] for each in sides[own] if other in each.threads}
        for own, other in permutations(sides, 2)
    }
    seen = set()
    for (own, other), there in found.items():
        if found[other, own]:
            seen |= there
        elif own.task == other.task:  # the other side may be about to start its second thread
            seen |= there & {Seen.NOWHERE}
    return seen


def _swapped(origins: Sequence[Origin]) -> bool:
    """True if two ranks have made the same two calls in opposite orders."""
    orders = {(each.earlier_line, each.line) for each in origins}
    return any(first != second and (second, first) in orders for first, second in orders)
