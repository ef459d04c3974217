"""What comes back is what went in, through either store and on every rank."""

import copy
import random
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close

import dpl
from dpl.train.checkpoint import nested
from support.ranks import on_ranks
from support.resumable import STORES, Keeper, save_and_load
from support.sharded import mesh_of, process_group

# Many of these spell the same path, once they are joined by dots.
KEYS = ["a", "b", "a.b", "b.a", "a.0", "", "0", 0, 1, 10**9, (0, "a"), None, 0.5, "state"]
PLAIN = [
    None,
    True,
    -3,
    0.25,
    "text",
    b"\0",
    Path("runs/a"),
    torch.float16,
    {1, 2},
    torch.Size([2]),
]


def any_tensor(chance, mesh):
    shape = chance.choices([0, 1, 2, 5], [1, 2, 4, 4], k=chance.randrange(4))
    seeded = torch.Generator().manual_seed(chance.randrange(1000))
    values = torch.randn(shape, generator=seeded) * 9
    dtype = chance.choice([torch.bool, torch.int8, torch.bfloat16, torch.double, torch.cfloat])
    kinds = [
        lambda: values.to(dtype),
        lambda: values.permute(chance.sample(range(len(shape)), len(shape))),
        lambda: nn.Parameter(values),
        lambda: values.requires_grad_(),
        lambda: values.to_sparse(),
    ]
    if mesh and values.numel() and shape:
        kinds += [
            lambda: distribute_tensor(values, mesh, [Shard(chance.randrange(len(shape)))])
        ] * 3
    return chance.choice(kinds)()


def any_state(chance, mesh=None, depth=3):
    kind = chance.choice([dict, dict, OrderedDict, list, tuple, Namespace, Counter, None])
    if not depth or kind is None:
        return any_tensor(chance, mesh) if chance.random() < 0.6 else chance.choice(PLAIN)
    if kind is Counter:
        return Counter(chance.choices(KEYS, k=3))
    inner_mesh = None if kind is Namespace else mesh
    items = [any_state(chance, inner_mesh, depth - 1) for _ in range(chance.randrange(5))]
    if kind is Namespace:
        return Namespace(**dict(zip("zyxwv", items, strict=False)))
    if kind in (list, tuple):
        return kind(items)
    return kind(zip(chance.sample(KEYS, len(items)), items, strict=True))


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, DTensor):
        assert found.placements == expected.placements
        assert_close(found.to_local(), expected.to_local(), rtol=0, atol=0)
    elif isinstance(expected, Tensor):
        assert_close(found, expected, rtol=0, atol=0)
        if expected.numel() and not expected.is_sparse:
            assert found.squeeze().stride() == expected.squeeze().stride()
        assert found.requires_grad == expected.requires_grad
    elif isinstance(expected, Namespace):
        assert_same(vars(found), vars(expected))
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif type(expected) in (list, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def emptied(_, leaf):
    return torch.zeros_like(leaf) if isinstance(leaf, DTensor) else None


@on_ranks("3-shm")
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 16), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_any_nested_state_comes_back_as_it_was(store, seeds, tmp_path):
    with process_group():
        mesh = mesh_of(dpl.size())
        for seed in seeds:
            alike, own = random.Random(seed), random.Random(f"{seed} on {dpl.rank()}")
            saved = {
                "shared": Keeper([any_state(alike), any_state(alike)]),
                "sharded": Keeper([any_state(alike, mesh), any_state(alike, mesh)]),
                "declared": dpl.local(Keeper([any_state(own)])),
                "undeclared": Keeper([any_state(own)]),
            }
            values = {"value": any_state(alike), "own_value": [any_state(own)]}
            loaded = {name: Keeper() for name in saved}
            loaded["sharded"].state = nested.map_leaves(emptied, saved["sharded"].state)
            assert_same(
                sorted(save_and_load(store, tmp_path, saved, loaded, **values).items()),
                sorted(values.items()),
            )
            for name in saved:
                assert_same(loaded[name].state, saved[name].state)


class ByTurns(torch.optim.Optimizer):
    """Each rank keeps the momentum of its own parameters, as some versions of Muon do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"][dpl.rank() :: dpl.size()]:
            self.state[parameter]["momentum"] = parameter.grad.clone()


@on_ranks("3-shm")
@pytest.mark.parametrize("store", STORES)
def test_what_differs_unannounced_is_kept_for_each_rank(store, tmp_path):
    def built():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model.register_buffer("seen", torch.zeros(()))
        return {
            "model": model,
            "optimizer": dpl.DistributedOptimizer(ByTurns(model.parameters()), model),
        }

    first, second = built(), built()
    first["model"](torch.ones(2)).sum().backward()
    first["optimizer"].step()
    first["model"].seen += dpl.rank()
    best = 0.5 if dpl.rank() == 0 else None  # which leaves it to rank 0
    assert save_and_load(store, tmp_path, first, second, best=best) == {"best": 0.5}
    for name in first:
        assert_close(second[name].state_dict(), first[name].state_dict(), rtol=0, atol=0)
    assert len(second["optimizer"].state) == 1 + (dpl.rank() == 0)


class Choosy(Keeper):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        if dpl.rank() == 1:
            raise ValueError("not for me")


@on_ranks("3-shm")
@pytest.mark.parametrize("store", STORES)
def test_nothing_is_changed_unless_all_fits_on_all_ranks(store, tmp_path):
    def built(seed, width=3):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        model.register_buffer("table", torch.rand(width))
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=seed)
        return {
            "a": Keeper(torch.rand(2)),
            "model": model,
            "optimizer": optimizer,
            "z": Keeper(seed),
        }

    # Only batch norm's own code can tell whether it takes another shape.
    other_norm = built(1)
    other_norm["model"][1].running_var = torch.ones(5)
    for loaded, words in [
        (built(1, width=3 + (dpl.rank() == 2)), "table has the shape"),
        (other_norm, "size mismatch for 1.running_var"),
        (built(1) | {"z": Choosy(1)}, "not for me"),
    ]:
        before = copy.deepcopy({name: each.state_dict() for name, each in loaded.items()})
        with pytest.raises((RuntimeError, ValueError), match=words):
            save_and_load(store, tmp_path, built(0), loaded)
        after = {name: each.state_dict() for name, each in loaded.items()}
        assert_close(after, before, rtol=0, atol=0)
