"""Random models, batch splits and sequences of actions train as in one process."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpl
from support.oracle import assert_trains_as_one, case, mean_loss
from support.ranks import on_ranks

OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.8, dampening=0.1),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, amsgrad=True),
    lambda parameters: torch.optim.RMSprop(parameters, lr=0.01, eps=1e-3, weight_decay=0.1),
    lambda parameters: torch.optim.Adagrad(parameters, lr=0.05, eps=1e-3),
]


class Block(nn.Module):
    """Changes the samples above a threshold only, so some ranks may not use it."""

    def __init__(self, draw):
        super().__init__()
        width = draw.randint(1, 12)
        layers = nn.Linear(6, width, bias=draw.random() < 0.7), nn.Tanh(), nn.Linear(width, 6)
        self.layers = nn.Sequential(*layers).double()
        self.threshold = draw.choice([-99, -99, 0, 1.2, 99])
        self.reentrant = draw.choice([None, None, True, False])

    def forward(self, x):
        chosen = (x[:, 0] > self.threshold).nonzero()[:, 0]
        if not len(chosen):
            return x
        if self.reentrant is None:
            return x.index_add(0, chosen, self.layers(x[chosen]))
        change = checkpoint(self.layers, x[chosen], use_reentrant=self.reentrant)
        return x.index_add(0, chosen, change)


def pick(draw, optimizer):
    """Returns a group's list and a place in it."""
    listed = draw.choice([g["params"] for g in optimizer.param_groups if g["params"]])
    return listed, draw.randrange(len(listed))


def replace_parameter(draw, model, optimizer):
    listed, place = pick(draw, optimizer)
    old, listed[place] = listed[place], nn.Parameter(listed[place].detach() * 0.9)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter is old:
                setattr(module, name, listed[place])
    optimizer.state.pop(old, None)
    optimizer.zero_grad()


def remove_parameter(draw, model, optimizer):
    listed, place = pick(draw, optimizer)
    if len(listed) > 1:
        del listed[place]


def move_parameter(draw, model, optimizer):
    listed, place = pick(draw, optimizer)
    optimizer.param_groups.append(optimizer.param_groups[0] | {"lr": 0.03})
    optimizer.param_groups[-1]["params"] = [listed.pop(place)]


def reset_state(draw, model, optimizer):
    listed, place = pick(draw, optimizer)
    if not isinstance(optimizer, torch.optim.Adagrad):  # which makes its state only at first
        optimizer.state.pop(listed[place], None)


def scale_weights(draw, model, optimizer):
    model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})


EDITS = [replace_parameter, remove_parameter, move_parameter, reset_state, scale_weights]


def random_script(seed):
    def script(run):
        draw, draw_apart = random.Random(seed), random.Random(f"{seed} {dpl.rank()}")
        model = run.build(lambda: nn.Sequential(nn.Linear(6, 6).double()))
        model.extend(
            run.build(lambda: nn.ModuleList(Block(draw) for _ in range(draw.randint(1, 4))))
        )
        if draw.random() < 0.3:
            model.append(model[1])
        parameters = list(model.parameters())
        cut = draw.choice([2, len(parameters)])
        if not run.is_first and draw_apart.random() < 0.5:
            parameters[:cut] = draw_apart.sample(parameters[:cut], cut)
        parts = [part for part in (parameters[:cut], parameters[cut:]) if part]
        # The second part has a wrapped optimizer, an unwrapped one, or none.
        wrapped, unwrapped = draw.choice([(parts, []), (parts[:1], parts[1:]), (parts[:1], [])])
        optimizers = [
            run.wrap(draw.choice(OPTIMIZERS)(part), model, max_grad_norm=draw.choice([None, 0.2]))
            for part in wrapped
        ]
        others = [draw.choice(OPTIMIZERS)(part) for part in unwrapped]

        def make_pass(last):
            counts = [draw.choice([0, 0, 1, 2, 5]) for _ in range(run.ranks)]
            counts[draw.randrange(run.ranks)] += 1
            local, skips = draw.random() < (0.2 if last else 0.6), draw.random() < 0.5
            x = run.batch(counts if draw.random() < 0.7 else [2] * run.ranks)
            with contextlib.ExitStack() as stack:
                for optimizer in optimizers if local else ():
                    stack.enter_context(run.no_sync(optimizer))
                if len(x) or not skips:
                    mean_loss(model, x).backward()

        for _ in range(6):
            action = draw.choice(["toggle", "add", "reset", "evaluate", "edit", "edit", None])
            if action == "toggle":
                model[draw.randrange(1, len(model))].requires_grad_(draw.random() < 0.5)
            elif action == "add":
                model.append(run.build(lambda: Block(draw)))
                optimizers[-1].add_param_group({"params": model[-1].parameters()})
            elif action == "edit":
                draw.choice(EDITS)(draw, model, draw.choice(optimizers))
            elif action == "reset" and not run.alone:
                dpl.reset()
            elif action == "evaluate" and run.is_first:
                model.eval().train()
            model.zero_grad(set_to_none=draw.random() < 0.7)
            passes = draw.randint(1, 3)
            for number in range(passes):
                make_pass(last=number == passes - 1)
            for optimizer in optimizers + others:
                optimizer.step()
        return model, *(parameter.grad for parameter in model.parameters())

    return script


@on_ranks("2-mpi", slow=["3-shm"])
@pytest.mark.parametrize("shard", [False, True])
def test_random_training(shard):
    first = 100 * dpl.size() + 50 * shard
    for seed in range(first, first + 12):
        with case(seed):
            assert_trains_as_one(random_script(seed), 1e-8, shard=shard, reset_on_mode_change=True)


# Losses, layers and random draws, on the batches of dpl's loaders.


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class SometimesSkipped(nn.Linear):
    """Layer drop, for which all ranks must draw alike."""

    shared = contextlib.nullcontext

    def forward(self, x):
        with self.shared():
            is_skipped = torch.rand(()) < 0.4
        return x if is_skipped else super().forward(x)


def random_term(draw):
    options = {"label_smoothing": draw.choice([0, 0.2])}
    classes = torch.tensor([draw.uniform(0.2, 3) for _ in range(6)], dtype=torch.float64)
    return draw.choice(
        [
            lambda out, y: F.cross_entropy(out.mT, y, **options),
            lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten(), weight=classes),
            lambda out, y: (out.square().sum(-1) * (y >= 0)).sum() / (y >= 0).sum(),
            lambda out, y: F.huber_loss(out[y >= 0], torch.ones_like(out[y >= 0])),
            lambda out, y: out.sin().mean(),
        ]
    )


def random_loss(draw, most_terms):
    if draw.random() < 0.2:
        return lambda out, y: F.cross_entropy(out.mT, y, reduction="sum")
    terms = [(draw.uniform(0.5, 2), random_term(draw)) for _ in range(draw.randint(1, most_terms))]
    return lambda out, y: sum(factor * term(out, y) for factor, term in terms)


def random_loop(seed):
    def script(run):
        draw = random.Random(seed)
        habit = draw.choice(["plain", "no_sync", "closure", "scaler", "microbatches"])
        in_parts = habit == "microbatches"
        kinds = [nn.Tanh, lambda: nn.LayerNorm(6), lambda: nn.Linear(6, 6)]
        if not in_parts:  # each of these sees a whole batch at once
            momentum = draw.choice([0.1, None])
            kinds += [lambda: nn.BatchNorm1d(4, momentum=momentum), lambda: NormThenTanh(4)]
            kinds += [lambda: SometimesSkipped(6, 6)]
        layers = [lambda: nn.Linear(6, 6), *draw.choices(kinds, k=3)]
        model = run.build(lambda: nn.Sequential(*(make() for make in layers)).double())
        for layer in () if run.alone else model:
            layer.shared = dpl.shared_rng
        optimizer = run.wrap(OPTIMIZERS[0](model.parameters()), model, max_grad_norm=1.0)
        loss, noise = random_loss(draw, 1 if in_parts else 3), draw.choice([0, 0.01])
        scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=habit == "scaler")

        size, count = draw.randint(2, 9), draw.randint(10, 20)
        labels = run.whole(count, 4, 6).argmax(-1)
        labels[run.whole(count, 4) > draw.choice([-0.5, 0.5, 9])] = -100
        labels[::size, 0] = 1  # each whole batch has a label, though a share may have none
        dataset = data.TensorDataset(run.whole(count, 4, 6), labels)
        most, set_to_none = draw.randint(1, 3), draw.random() < 0.7
        if run.alone or not in_parts:
            loader = (data.DataLoader if run.alone else dpl.DataLoader)(dataset, size)
        else:
            loader = dpl.MicrobatchLoader(dataset, size, microbatch_size=most)

        def make_passes(batch):
            for x, y in batch if in_parts and not run.alone else [batch]:
                scaler.scale(loss(model(x), y)).backward()

        torch.manual_seed(seed)
        for number, batch in enumerate(loader):
            if habit == "closure" and run.alone:  # whose hook would clip before the closure
                make_passes(batch)
                optimizer.step()
            elif habit == "closure":
                optimizer.step(lambda batch=batch: make_passes(batch))
            elif habit == "no_sync" and number % 2 == 0:
                with run.no_sync(optimizer):
                    make_passes(batch)
                continue
            else:
                make_passes(batch)
                scaler.unscale_(optimizer)
                first = model[0].weight.grad
                first += noise * torch.randn_like(first)
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad(set_to_none)
        return model

    return script


@on_ranks("3-shm")
@pytest.mark.parametrize(
    "seeds", [range(300, 306), pytest.param(range(306, 350), marks=pytest.mark.slow)], ids=str
)
def test_random_losses_layers_and_draws(seeds):
    for seed in seeds:
        with case(seed):
            assert_trains_as_one(random_loop(seed), 1e-8)
