"""Decides which GradientSet reduces each parameter, so that every one is reduced once.

A wrapped optimizer has an `Ownership` of its own parameters and of its model's others, with a set
for each kind. A parameter belongs to the latest optimizer that updates it, or else to the latest
model that has it. So the sets are the same on all ranks, whichever optimizers a rank has collected.

An ownership outlasts its optimizer, for an unwrapped one that takes over: see `dormant` in
gradient_set.py.
"""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from dpl.train.gradients.gradient_set import GradientSet
from dpl.train.replicas.local import is_local


class Ownership:
    def __init__(self, own_set: GradientSet, rest_set: GradientSet) -> None:
        self.own_set, self.rest_set = own_set, rest_set
        self.own: dict[int, Tensor] = {}
        self.model: dict[int, Tensor] = {}
        self.embedding_ids: Container[int] = ()
        self.has_optimizer = self.has_model = True
        # The main set of the optimizer's parameters: its own, or that of a later optimizer which
        # has taken them all.
        self.gradients = own_set
        # The other sets that its step() settles: those with more of its parameters, and those of
        # its model that no optimizer updates.
        self.others: list[GradientSet] = []

    @property
    def sets(self) -> list[GradientSet]:
        return [self.gradients, *self.others]

    @property
    def is_superseded(self) -> bool:
        """Its optimizer is gone and later owners have all its parameters, so it has no effect."""
        return not (self.has_optimizer or self.own_set.ids or self.rest_set.ids)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            # Even while it is empty, since a new parameter may enter the model meanwhile.
            for gradients in dict.fromkeys([*self.sets, self.rest_set]):
                stack.enter_context(gradients.no_sync())
            yield


class SetRegistry:
    """The garbage collector may call `release` at any time, so every loop runs over a copy."""

    def __init__(self) -> None:
        self.by_number: dict[int, GradientSet] = {}
        self._numbers = itertools.count()  # the same on all ranks, as wrapping is collective
        self._ownerships: list[Ownership] = []

    def all(self) -> list[GradientSet]:
        return list(self.by_number.values())

    def new_ownership(self, new_set: Callable[[int], GradientSet]) -> Ownership:
        owner = Ownership(new_set(next(self._numbers)), new_set(next(self._numbers)))
        self.by_number.update({each.number: each for each in (owner.own_set, owner.rest_set)})
        self._ownerships.append(owner)
        return owner

    def update(
        self,
        owner: Ownership,
        own: Sequence[Tensor],
        model: Sequence[Tensor],
        embedding_ids: Container[int],
    ) -> None:
        owner.own, owner.model = {id(p): p for p in own}, {id(p): p for p in model}
        owner.embedding_ids = embedding_ids
        self._assign()

    def drop_local(self) -> None:
        """Takes what has been declared local from the owners that no optimizer updates."""
        for owner in list(self._ownerships):
            owner.own = {key: p for key, p in owner.own.items() if not is_local(p)}
            owner.model = {key: p for key, p in owner.model.items() if not is_local(p)}
        self._assign()

    def release(self, owner: Ownership, model_too: bool = False) -> None:
        """Notes that the optimizer is gone. It changes no set that another owner may use."""
        owner.has_optimizer = False
        owner.has_model &= not model_too
        owners = list(self._ownerships)
        in_use = [each.model for each in owners if each.has_model]
        for each in owners:
            is_unused = not each.has_model and all(m.keys().isdisjoint(each.model) for m in in_use)
            if is_unused or each.is_superseded:
                self._remove(each)
        self._connect()

    def _remove(self, owner: Ownership) -> None:
        if self.by_number.pop(owner.own_set.number, None) is None:
            return
        del self.by_number[owner.rest_set.number]
        self._ownerships.remove(owner)
        owner.own, owner.model = {}, {}
        owner.own_set.hold([], (), {})
        owner.rest_set.hold([], (), {})

    def _assign(self) -> None:
        earlier = {key: each for each in self.all() for key in each.ids}
        owners = list(self._ownerships)
        embedding_ids = {key for each in owners for key in each.model if key in each.embedding_ids}
        wanted = [(owner.own_set, owner.own) for owner in reversed(owners)]
        wanted += [(owner.rest_set, owner.model) for owner in reversed(owners)]
        taken: set[int] = set()
        for gradients, parameters in wanted:
            if gradients.number in self.by_number:
                members = [p for key, p in parameters.items() if key not in taken]
                gradients.hold(members, embedding_ids, earlier)
                taken.update(parameters)
        for owner in owners:
            if owner.is_superseded:
                self._remove(owner)
        self._connect()

    def _connect(self) -> None:
        live = [owner for owner in list(self._ownerships) if owner.has_optimizer]
        filled = [each for each in self.all() if each.ids]
        updated = {owner: [s for s in filled if not s.ids.isdisjoint(owner.own)] for owner in live}
        unowned = [s for s in filled if not any(s in sets for sets in updated.values())]
        for owner, sets in updated.items():
            owner.gradients, *owner.others = sets or [owner.own_set]  # its own set comes first
            owner.others += [each for each in unowned if not each.ids.isdisjoint(owner.model)]
        awake = {each for owner in live for each in (*owner.sets, owner.rest_set)}
        for gradients in self.all():
            gradients.set_dormant(gradients not in awake)
