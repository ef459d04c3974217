"""Compares the ranks' replicas by checksums. Every check for drift goes through this file.

| When                                   | What                           | Called from      |
|----------------------------------------|--------------------------------|------------------|
| step(), if the ranks' evidence differs | trained weights, gradients (*) | drift.py         |
|                                        | frozen weights                 | drift.py         |
|                                        | buffers                        | buffers.py       |
| step(), when due                       | hybrid sharding's shards (*)   | drift.py         |
| step(), after the parameters changed   | new weights, if used           | replica.py       |
| Two early steps                        | other modules that have run    | sampled_steps.py |
| Passes without a step(), when due      | trained weights                | outside_step.py  |
| An unwrapped optimizer's step, if due  | its weights                    | unwrapped.py     |
| Saving                                 | the models' weights            | checkpoint/      |
| The end of the job                     | trained weights                | outside_step.py  |

A difference is an error. Under --no-strict it is a warning, except where marked (*).

Checksums make the host wait for a GPU, so they are *due* only now and then: see `drift.is_due`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpl.comm.backends.communicator import Communicator
from dpl.errors import MismatchError, disagreement
from dpl.train.replicas import checksums
from dpl.train.replicas.checksums import Checksums

# Collective: takes this rank's small value, and returns all ranks' by global rank.
Gather = Callable[[Any], dict[int, Any]]
_HARDWARE = (
    " These ranks also differ in thread count or processor, which can change the rounding of an "
    "update: set OMP_NUM_THREADS and ATEN_CPU_CAPABILITY alike on all."
)


class Drift(NamedTuple):
    """What differs between the replicas. All ranks get the same one."""

    names: list[str]
    when: str
    sides: dict[int, str]  # by global rank: what it holds under the first name
    advice: str
    hardware_differs: bool

    @property
    def name(self) -> str:
        return self.names[0]

    def error(self, subject: str) -> MismatchError:
        """`subject` is the message's beginning, up to the tensor's name."""
        advice = self.advice + _HARDWARE * self.hardware_differs
        return disagreement(f"{subject} {self.name} differs {self.when}", self.sides, advice)


def over(comm: Communicator, ranks: Sequence[int]) -> Gather:
    """Gathers inside a matched operation. `ranks` are the group's global ranks."""
    return lambda value: dict(zip(ranks, comm.compare(value), strict=True))


def compare_replicas(
    gather: Gather,
    named: Sequence[tuple[str, Tensor]] | None,
    when: str = "",
    advice: Callable[[str], str] = lambda name: "",
) -> Drift | None:
    """Collective: returns what differs among the ranks' tensors, or None if nothing does.

    A rank that gives None is left out. `advice` says what this rank knows of a tensor that differs.
    """
    own = None if named is None else checksums.by_name(named)
    digest = None if own is None else hash(tuple(checksum for _, checksum in own.values()))
    if len(set(gather(digest).values()) - {None}) <= 1:
        return None
    found = differences({rank: each for rank, each in gather(own).items() if each is not None})
    if not found:
        return None
    name, sums = next(iter(found.items()))
    tensor = dict(named or ()).get(name)
    hardware = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    details = gather(None if tensor is None else (_norm(tensor), when, advice(name), hardware))
    norms, whens, advices, hardwares = zip(*(details[rank] for rank in sums), strict=True)
    sides = {
        rank: f"norm {norm:.9g}, checksum {checksum % (1 << 64):x}"
        for (rank, checksum), norm in zip(sums.items(), norms, strict=True)
    }
    # One wording on all ranks, so that the launcher can fold their errors into one.
    first_advice = next(filter(None, advices), "")
    return Drift(list(found), whens[0], sides, first_advice, len(set(hardwares)) > 1)


def differences(by_rank: Mapping[int, Checksums]) -> dict[str, dict[int, int]]:
    """Finds the names whose checksums differ, and gives each rank's checksum of them.

    Only tensors of one dtype and kind of device are compared, since checksums depend on both.
    """
    alike: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for rank, own in sorted(by_rank.items()):
        for name, (form, checksum) in own.items():
            alike[name, form][rank] = checksum
    return {name: sums for (name, _), sums in alike.items() if len(set(sums.values())) > 1}


def first_given(gather: Gather, text: str | None) -> str | None:
    """Collective: returns the text of the lowest rank that has one."""
    return next(filter(None, gather(text).values()), None)


def _norm(tensor: Tensor) -> float:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return float(torch.linalg.vector_norm(tensor.detach().to(wide)))
