"""Puts the ranks' parts together into the state that the unsharded optimizer would have."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dpl.comm.engine.operation import Header
from dpl.comm.engine.scheduler import GroupScheduler
from dpl.train.replicas import copying
from dpl.train.replicas.local import is_local
from dpl.train.seams import StateSlice
from dpl.train.sharding.shards import Shards
from dpl.train.sharding.slices import ParamState, Piece, is_per_element
from dpl.train.transfer.collect import collect
from dpl.train.transfer.transfers import Transfers


def own_slices(shards: Shards) -> list[StateSlice]:
    states = shards.states
    return [
        StateSlice(*piece, state)
        for sharded_set in shards.sharded_sets
        for each in sharded_set.slices
        if each.proxy in states
        for piece, state in zip(each.pieces, each.state_by_piece(states[each.proxy]), strict=True)
        if state
    ]


def gather(
    scheduler: GroupScheduler, header: Header, optimizer: Optimizer, shards: Shards
) -> dict[Any, ParamState]:
    """Collective: gathers the whole state on the group's first rank, in host memory."""
    # Local ones last, so that the others have the same places on all ranks.
    parameters = sorted(copying.parameters_of(optimizer), key=is_local)
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    states = shards.states
    pieces = [
        (places[id(parameter)], begin, end, state)
        for parameter, begin, end, state in own_slices(shards)
        if id(parameter) in places
    ]
    # The first rank adds what all have: the entries of wrappers, and its own local parameters'.
    whole = [
        (places[id(parameter)], state)
        for parameter, state in states.items()
        if state and id(parameter) in places
        if scheduler.rank == 0 or shards.owners.get(parameter) == scheduler.rank
    ]
    found: dict[int, ParamState] = defaultdict(dict)
    for _, (their_pieces, their_whole) in collect(Transfers(scheduler, header), (pieces, whole)):
        for place, begin, end, state in their_pieces:
            _fill_in(found[place], Piece(parameters[place], begin, end), state)
        for place, state in their_whole:
            found[place] |= state
    shared = {key: state for key, state in states.items() if not isinstance(key, Tensor)}
    return {parameters[place]: found[place] for place in sorted(found)} | shared


def _fill_in(whole: ParamState, piece: Piece, state: ParamState) -> None:
    for key, value in state.items():
        if not is_per_element(value, piece.end - piece.begin):
            # A copy, since each parameter needs a step count of its own.
            whole[key] = value.clone() if isinstance(value, Tensor) else value
            continue
        if key not in whole:
            whole[key] = torch.empty_like(piece.parameter, dtype=value.dtype, device="cpu")
        piece.of(whole[key]).copy_(value)
