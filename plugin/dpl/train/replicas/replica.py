"""Follows, by identity, the shared parameters of one wrapped optimizer and of its model."""

import weakref
import zlib
from collections.abc import Sequence
from itertools import chain, zip_longest
from operator import itemgetter

from torch import Tensor, nn
from torch.optim import Optimizer

from dpl.comm import _native, tensors
from dpl.comm.backends.communicator import Communicator
from dpl.errors import disagreement
from dpl.train.dtensors import is_dtensor
from dpl.train.replicas import copying
from dpl.train.replicas.comparison import compare_replicas, over
from dpl.train.replicas.inventory import Inventory, Named, is_plain
from dpl.train.replicas.local import is_local

_PARAMETERS = itemgetter("params")


class Replica:
    """Holds the optimizer weakly. Only `synchronize` communicates."""

    def __init__(self, optimizer: Optimizer, model: nn.Module) -> None:
        self.optimizer_if_alive, self.model = weakref.ref(optimizer), model
        self.kind = type(optimizer).__name__
        self.revision = 0  # rises whenever the lists below change
        self._agreed: dict[int, Tensor] = {}  # the trained parameters at the last `synchronize`
        self._agreed_groups: list[list[int]] = []
        self.list_again()

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self.optimizer_if_alive()
        assert optimizer is not None
        return optimizer

    def follow(self, model_too: bool = True) -> None:
        """Brings the lists up to date. The garbage collector may have taken the optimizer."""
        if (optimizer := self.optimizer_if_alive()) is None:
            return
        has_changed = _identify_groups(optimizer) != self._identities
        if has_changed or (model_too and self.inventory.is_outdated()):
            self.list_again()

    def groups_have_changed(self) -> bool:
        optimizer = self.optimizer_if_alive()
        return optimizer is not None and _identify_groups(optimizer) != self._identities

    def list_again(self) -> None:
        self.inventory, self._identities = Inventory(self.model), _identify_groups(self.optimizer)
        self._groups = [list(map(id, group["params"])) for group in self.optimizer.param_groups]
        self._listed = {id(p): p for p in copying.parameters_of(self.optimizer)}
        self.local = [p for p in self._listed.values() if is_local(p)]
        inside = {id(p) for _, p in self.inventory.parameters}
        self.shards = [p for p in self._listed.values() if is_dtensor(p) and not is_local(p)]
        outside = [p for p in self._listed.values() if id(p) not in inside and not is_local(p)]
        # In the model's order, which is the same on all ranks.
        self.everything: Named = self.inventory.parameters + [
            (f"number {index} of those outside the model", p) for index, p in enumerate(outside)
        ]
        self.named: Named = [each for each in self.everything if is_plain(each[1])]
        self.parameters = [p for _, p in self.named]
        self.optimized = [p for p in self.parameters if id(p) in self._listed]
        self._names = {id(p): name for name, p in self.everything}
        self.shared_groups = [
            index
            for index, ids in enumerate(self._groups)
            if not ids or not self._names.keys().isdisjoint(ids)
        ]
        self.has_changed = bool(self._new()) or self._shared_ids() != self._agreed_groups
        self.revision += 1

    def mark_outdated(self) -> None:
        self._identities = -1

    def is_trained(self, parameter: Tensor) -> bool:
        return parameter.requires_grad or id(parameter) in self._listed

    def refuse_unreadable(self) -> None:
        """Raises if a parameter that neither dpl nor FSDP can reduce may get a gradient."""
        of_fsdp = {id(p) for _, p in self.inventory.sharded}
        for name, parameter in self.everything if len(self.named) < len(self.everything) else ():
            trained = parameter.requires_grad and id(parameter) not in of_fsdp
            if trained and not nn.parameter.is_lazy(parameter):
                try:
                    tensors.check(parameter)
                except TypeError as error:
                    raise TypeError(
                        f"cannot train {name}: {error}. Freeze it, or declare it dpl.local()"
                    ) from None

    def _new(self) -> Named:
        return [(n, p) for n, p in self.named if id(p) not in self._agreed and self.is_trained(p)]

    def _shared_ids(self) -> list[list[int]]:
        return [[key for key in ids if key in self._names] for ids in self._groups]

    def group_sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self._shared_ids()))

    def has_copied_all(self) -> None:
        self._agreed = {id(parameter): parameter for parameter in self.parameters}

    def synchronize(self, comm: Communicator, ranks: tuple[int, ...]) -> str | None:
        """Gives all ranks the first one's new parameters and its order, in a matched operation.

        Returns an objection if a new parameter differed, and has been used already.
        """
        new = self._new()
        listing = [copying.describe(name, parameter) for name, parameter in new]
        groups = [[self._names[key] for key in ids] for ids in self._shared_ids()]
        if len(set(comm.compare(zlib.crc32(repr((listing, groups)).encode())))) > 1:
            listings, all_groups = zip(*comm.compare((listing, groups)), strict=True)
            _require_equal("the ranks' new parameters differ", listings, ranks)
            members = [
                [f"{name} in group {index}" for index, g in enumerate(each) for name in sorted(g)]
                for each in all_groups
            ]
            _require_equal("the ranks' optimizers hold different parameters", members, ranks)
            self._reorder(all_groups[0])
        drift = None
        if new:
            used = set(chain(*comm.compare([name for name, p in new if p.grad is not None])))
            drift = compare_replicas(over(comm, ranks), [each for each in new if each[0] in used])
            copying.broadcast_fused(comm, [parameter for _, parameter in new], 0)
        self._agreed = {
            id(p): p for p in self.parameters if id(p) in self._agreed or self.is_trained(p)
        }
        self._agreed_groups, self.has_changed = self._shared_ids(), False
        if drift is None:
            return None
        return (
            f"the new parameter {drift.name} differed between the ranks when they first used it, "
            "so that gradient is not the one of one process. Make it inside "
            "dpl.shared_rng(), or dpl.broadcast it before its first use."
        )

    def _reorder(self, wanted: list[list[str]]) -> None:
        """State dicts, shards and the rounding of the norm all go by a parameter's position."""
        for group, names in zip(self.optimizer.param_groups, wanted, strict=False):
            place = {name: index for index, name in enumerate(names)}
            # Local parameters go last.
            places = [place.get(self._names.get(id(p), ""), len(names)) for p in group["params"]]
            order = sorted(range(len(places)), key=places.__getitem__)
            for key in group.keys() & copying.PER_PARAMETER:
                group[key] = [group[key][index] for index in order]
        self.list_again()


def _identify_groups(optimizer: Optimizer) -> int:
    return _native.identities_of(list(map(_PARAMETERS, optimizer.param_groups)), [])


def _require_equal(topic: str, listings: Sequence[list[str]], ranks: tuple[int, ...]) -> None:
    for row in zip_longest(*listings, fillvalue="no further one"):
        if len(set(row)) > 1:
            raise disagreement(
                f"{topic}, first in",
                dict(zip(ranks, row, strict=True)),
                "Change the model and the optimizer alike on all ranks, or declare what is one "
                "rank's own with dpl.local().",
            )
