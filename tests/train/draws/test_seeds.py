"""A loader with no seed follows torch.manual_seed, and all ranks get one order."""

import pytest
import torch
from torch.utils import data

import dpl
from support.loops import in_thread
from support.ranks import on_ranks


def order(loader):
    return [each for share in loader for each in loader.gather(share).tolist()]


def shuffled(**options):
    return dpl.DataLoader(range(30), 6, shuffle=True, **options)


@on_ranks("3-shm")
def test_the_order_follows_the_seed_and_differs_between_loaders():
    def orders(scripts_seed, **options):
        torch.manual_seed(scripts_seed)
        found = []
        for _ in range(3):
            loader = shuffled(**options)
            found.append(())
            for share in loader:
                torch.rand(len(share))  # in a world of one, this moves the script's generator
                found[-1] += tuple(loader.gather(share).tolist())
        return found

    first = orders(1)
    assert len({*first, *orders(2)}) == 6
    assert orders(1) == orders(1) == first
    alone = [dpl.new_group([rank]) for rank in range(3)][dpl.rank()]
    assert orders(1, group=alone) == first
    assert len(set(orders(1, generator=torch.Generator().manual_seed(3)))) == 3
    assert len({*orders(1, seed=5), *orders(2, seed=5)}) == 1


@on_ranks("3-shm", slow=["3-gloo"])
def test_ranks_that_are_seeded_differently_take_the_first_ones_order():
    torch.manual_seed(40)
    expected = order(shuffled())
    for reader in iter, in_thread:
        torch.manual_seed(40 + dpl.rank())
        loader = shuffled()
        assert [
            each for x in reader(iter(loader)) for each in dpl.allgather(x).tolist()
        ] == expected
    torch.seed()
    assert sorted(order(shuffled())) == list(range(30))
    assert len(set(dpl.allgather_object(shuffled().state_dict()["seed"]))) == 1


@on_ranks("3-shm")
@pytest.mark.parametrize("peeker", [0, 2])
def test_one_rank_may_peek_or_have_a_loader_of_its_own(peeker):
    loader = dpl.DataLoader(range(30), 6, sampler=data.RandomSampler(range(30)))
    if dpl.rank() == peeker:
        next(iter(loader))
        next(iter(dpl.DataLoader(range(31), 6, shuffle=True)))
    dpl.barrier()
    loader.set_epoch(0)
    assert sorted(order(loader)) == sorted(order(shuffled())) == list(range(30))
