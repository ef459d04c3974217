"""Decides which GradientSet reduces each parameter, so that every one is reduced once.

A wrapped optimizer *claims* its own parameters, and those of its model, and has a set for each
kind. A parameter belongs to the latest optimizer that updates it, or else to the latest model that
has it. So the sets follow from the claims alone, whichever optimizers a rank has collected.

A claim outlasts its optimizer, for an unwrapped one that takes over: see `GradientSet.dormant`.
"""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from dpl.train.gradients.gradient_set import GradientSet
from dpl.train.replicas.local import is_local


class Claim:
    def __init__(self, own_set: GradientSet, rest_set: GradientSet) -> None:
        self.own_set, self.rest_set = own_set, rest_set
        self.own: dict[int, Tensor] = {}
        self.model: dict[int, Tensor] = {}
        self.embedding_ids: Container[int] = ()
        self.has_optimizer = self.has_model = True
        self.gradients = own_set  # or a later claim's, if such have taken all its parameters
        self.others: list[GradientSet] = []  # with more of its parameters, or with no optimizer

    @property
    def sets(self) -> list[GradientSet]:
        return [self.gradients, *self.others]

    @property
    def is_superseded(self) -> bool:
        """Its optimizer is gone and later claims have all its parameters, so it has no effect."""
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
        self._claims: list[Claim] = []

    def all(self) -> list[GradientSet]:
        return list(self.by_number.values())

    def new_claim(self, new_set: Callable[[int], GradientSet]) -> Claim:
        claim = Claim(new_set(next(self._numbers)), new_set(next(self._numbers)))
        self.by_number.update({each.number: each for each in (claim.own_set, claim.rest_set)})
        self._claims.append(claim)
        return claim

    def update(
        self,
        claim: Claim,
        own: Sequence[Tensor],
        model: Sequence[Tensor],
        embedding_ids: Container[int],
    ) -> None:
        claim.own, claim.model = {id(p): p for p in own}, {id(p): p for p in model}
        claim.embedding_ids = embedding_ids
        self._assign()

    def drop_local(self) -> None:
        """Takes what has been declared local from the claims that no optimizer updates."""
        for claim in list(self._claims):
            claim.own = {key: p for key, p in claim.own.items() if not is_local(p)}
            claim.model = {key: p for key, p in claim.model.items() if not is_local(p)}
        self._assign()

    def release(self, claim: Claim, model_too: bool = False) -> None:
        """Notes that the optimizer is gone. It changes no set that another claim may use."""
        claim.has_optimizer = False
        claim.has_model &= not model_too
        claims = list(self._claims)
        in_use = [each.model for each in claims if each.has_model]
        for each in claims:
            is_unused = not each.has_model and all(m.keys().isdisjoint(each.model) for m in in_use)
            if is_unused or each.is_superseded:
                self._remove(each)
        self._connect()

    def _remove(self, claim: Claim) -> None:
        if self.by_number.pop(claim.own_set.number, None) is None:
            return
        del self.by_number[claim.rest_set.number]
        self._claims.remove(claim)
        claim.own, claim.model = {}, {}
        claim.own_set.hold([], (), {})
        claim.rest_set.hold([], (), {})

    def _assign(self) -> None:
        earlier = {key: each.state for each in self.all() for key in each.ids}
        claims = list(self._claims)
        embedding_ids = {key for each in claims for key in each.model if key in each.embedding_ids}
        wanted = [(claim.own_set, claim.own) for claim in reversed(claims)]
        wanted += [(claim.rest_set, claim.model) for claim in reversed(claims)]
        taken: set[int] = set()
        for gradients, parameters in wanted:
            if gradients.number in self.by_number:
                members = [p for key, p in parameters.items() if key not in taken]
                gradients.hold(members, embedding_ids, earlier)
                taken.update(parameters)
        for claim in claims:
            if claim.is_superseded:
                self._remove(claim)
        self._connect()

    def _connect(self) -> None:
        live = [claim for claim in list(self._claims) if claim.has_optimizer]
        filled = [each for each in self.all() if each.ids]
        updated = {claim: [s for s in filled if not s.ids.isdisjoint(claim.own)] for claim in live}
        unowned = [s for s in filled if not any(s in sets for sets in updated.values())]
        for claim, sets in updated.items():
            claim.gradients, *claim.others = sets or [claim.own_set]  # its own set comes first
            claim.others += [each for each in unowned if not each.ids.isdisjoint(claim.model)]
        awake = {each for claim in live for each in (*claim.sets, claim.rest_set)}
        for gradients in self.all():
            gradients.set_dormant(gradients not in awake)
