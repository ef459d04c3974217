"""Losses of each kind that dpl reads from autograd, and samples on which their counts differ."""

import contextlib
import functools

import torch
from torch.nn import functional as F
from torch.utils import data

import dpl
from support.loops import strict
from support.oracle import assert_trains_as_one, case, mlp

IN_PARTS = functools.partial(dpl.MicrobatchLoader, microbatch_size=2)
CLASSES = torch.tensor([0.5, 1, 3], dtype=torch.float64)


def samples(run):
    """In sevens, 16 give uneven shares and then filler. One whole share has no label."""
    labels = run.whole(16, 4, 3).cpu().argmax(-1)
    labels[:, 1:][run.whole(16, 3).cpu() > 0] = -100
    labels[3:5] = -100
    return data.TensorDataset(run.whole(16, 4, 6).cpu(), labels)


def script(run, loss, read=iter, local=False, make=mlp, size=7, loader=None, **options):
    model = run.build(make)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), lr=0.02), model, **options)
    kind = data.DataLoader if run.alone else loader or dpl.DataLoader
    for batch in read(kind(samples(run), size)):
        optimizer.zero_grad()
        for x, y in batch if loader and not run.alone else [batch]:
            with run.no_sync(optimizer) if local else contextlib.nullcontext():
                loss(model(x.to(run.device)), y.to(run.device)).backward()
        optimizer.step()
    return model


def tokens(out, y, **options):
    return F.cross_entropy(out.flatten(0, 1), y.flatten(), **options)


def masked_mean(out, y):
    return (out.square().sum(-1) * (y >= 0)).sum() / (y >= 0).sum()


def summed(out, y):
    return F.mse_loss(out, torch.ones_like(out), reduction="sum")


def each_samples(out, y):
    return [tokens(a[None], b[None].clamp(min=0)) for a, b in zip(out, y, strict=True)]


def one_by_one(out, y):
    return sum(each_samples(out, y)) / len(y)


def in_a_vector(out, y):
    terms = out.new_zeros(2)
    terms[0] = tokens(out, y)
    terms[1] += tokens(2 * out, y)
    terms[1] *= 0.5
    return terms.sum()


def offloaded(out, y):
    with torch.autograd.graph.save_on_cpu():
        return tokens(out, y)


def first_labelled(y):
    """Gives each sample a label at its first step, so that no sample's mean is over nothing."""
    return y.index_fill(1, y.new_zeros(1), 0)


def both(loss, out, y):
    return torch.stack([loss(out, y), loss(2 * out, y)])


def hooked(loss, out, y):
    """The loss comes from a module with a backward hook, among other results."""
    module = torch.nn.Module()
    module.forward = lambda out: (out, out.mean(), loss(out, y))
    module.register_full_backward_hook(lambda *_: None)
    return module(out)[-1]


LOSSES = {
    "ignore_index": tokens,
    "over a sequence": lambda out, y: F.cross_entropy(out.mT, y),
    "class weights": lambda out, y: tokens(out, y, weight=CLASSES.to(out.device)),
    "label smoothing": functools.partial(tokens, label_smoothing=0.1),
    "a sum over a count": masked_mean,
    "a summed loss over a count": lambda out, y: tokens(out, y, reduction="sum") / (y >= 0).sum(),
    "selected rows": lambda out, y: F.mse_loss(out[y >= 0], torch.ones_like(out[y >= 0])),
    "terms with different counts": lambda out, y: (
        (tokens(out, y) - 0.3 * masked_mean(out[:, :2], y[:, :2]) + out.square().mean()) / 2
    ),
    "the mean of a scalar, as after DataParallel": lambda out, y: tokens(out, y).mean(),
    "the mean of a selection's mean": lambda out, y: (2 * out[y >= 0].square().mean()).mean(),
    "reshaped": lambda out, y: tokens(out, y).unsqueeze(0).view(1, 1).squeeze().sum(),
    "stacked terms": lambda out, y: both(tokens, out, y).mean(),
    "stacked terms with weights": lambda out, y: (
        both(tokens, out, y) * out.new_tensor([1, 0.5])
    ).sum(),
    "terms in a vector": in_a_vector,
    "a dot product of terms": lambda out, y: torch.dot(
        both(tokens, out, y), out.new_tensor([1, 0.5])
    ),
    "Python's sum of a stack": lambda out, y: sum(both(tokens, out, y)),
    "a slice of a stack": lambda out, y: both(tokens, out, y)[1:].sum(),
    "a stack that is split": lambda out, y: both(tokens, out, y).split(1)[0],
    "two stacks": lambda out, y: (both(tokens, out, y) - 0.2 * both(masked_mean, out, y)).mean(),
    "behind a backward hook": functools.partial(hooked, tokens),
    "a sum behind a backward hook": functools.partial(hooked, summed),
    "a sum behind a backward hook, over a count": lambda out, y: (
        hooked(functools.partial(tokens, reduction="sum"), out, y) / (y >= 0).sum()
    ),
    "Python's sum of stacked sums": lambda out, y: sum(both(summed, out, y).clone()),
    "a function of each sample's sum": lambda out, y: (
        torch.stack([*map(summed, out, y)]).sqrt().mean()
    ),
    "a function of each sample's masked mean": lambda out, y: (
        torch.stack([*map(F.cross_entropy, out, first_labelled(y))]).exp().mean()
    ),
    "stacked sums": lambda out, y: both(summed, out, y).sum(),
    "a stack of the samples' terms": lambda out, y: torch.stack(each_samples(out, y)).mean(),
    "a stack of the samples' sums": lambda out, y: torch.stack([*map(summed, out, y)]).mean(),
    "a mean of what a mask selects": lambda out, y: out.square().sum(-1)[y >= 0].mean(),
    "selected and flattened": lambda out, y: out[y >= 0].square().flatten().mean(),
    "selected by indices": lambda out, y: out[(y >= 0).nonzero(as_tuple=True)].square().mean(),
    "kl_div of selected rows": lambda out, y: F.kl_div(
        rows := out[y >= 0].log_softmax(-1), torch.full_like(rows, 1 / 3), reduction="batchmean"
    ),
    "a selection's sum over the rows": lambda out, y: out[y >= 0].square().sum() / len(y),
    "a selection from each sample": lambda out, y: (
        sum(a[b < 1].square().mean().nan_to_num() for a, b in zip(out, y, strict=True))
        * (1 / len(y))
    ),
    "selected, then cut and squashed": lambda out, y: out[y >= 0][:, :2].tanh().abs().mean(),
    "selected, then split": lambda out, y: torch.maximum(*out[y >= 0].split(2, 1)).mean(),
    "pooled by selections": lambda out, y: torch.stack(
        [out[torch.arange(len(y)) == row].mean(0) for row in range(len(y))]
    ).mean(),
    "selected from stacked steps": lambda out, y: torch.stack(out.unbind(1), 1)[y >= 0].mean(),
    "selected from the last layer": lambda out, y: out.expand(2, -1, -1, -1)[-1][y >= 0].mean(),
    "selected, then mixed as over a graph": lambda out, y: (
        (torch.eye(len(rows := out[y >= 0])).to(out) @ rows).square().mean()
    ),
    "a maximum of each sample": lambda out, y: (
        sum(F.mse_loss(each.max(), each.new_ones(())) for each in out) * (1 / len(y))
    ),
    "masked_select": lambda out, y: out[..., 0].masked_select(y >= 0).square().mean(),
    "l1_loss of selected rows": lambda out, y: F.l1_loss(out[y >= 0], out[y >= 0].detach() + 1),
    "nanmean": lambda out, y: out[..., 0].square().where(y >= 0, torch.nan).nanmean(),
    "offloaded": offloaded,
    "a guard against NaN": lambda out, y: torch.where((term := tokens(out, y)).isnan(), 0, term),
    "nan_to_num": lambda out, y: tokens(out, y).nan_to_num(),
    "scaled as by a GradScaler": lambda out, y: tokens(out, y) * out.new_tensor(2.0),
    "a term that some ranks leave out": lambda out, y: (
        out.square().mean() + (tokens(out, y) if (y >= 0).cpu().any() else 0)
    ),
    "divided by 1, as frameworks do": lambda out, y: tokens(out, y) / 1,
    "sum": summed,
    "the sum of a loss that is not reduced": lambda out, y: tokens(out, y, reduction="none").sum(),
    "two sums": lambda out, y: summed(out, y) + tokens(out, y, reduction="sum"),
    "a sum over the rows": lambda out, y: summed(out, y) / len(y),
    "a sum over two numbers": lambda out, y: out.square().sum() / 4 / len(y),
    "a sum times one over the rows": lambda out, y: summed(out, y) * (1 / len(y)),
    "a term for each sample": one_by_one,
    "a mean for each sample": lambda out, y: (
        (out.square().sum(-1) * (y < 1)).sum(1) / (y < 1).sum(1).add(1)
    ).mean(),
    "a mean beside a selection": lambda out, y: (
        (out[..., 0] - 0 * out[y >= 0].sum()).square().mean()
    ),
}


# A microbatch has one weight, so these are refused there.
TWO_COUNTS = ("terms with different counts", "a term that some ranks leave out")


def assert_all_match(names, check=assert_trains_as_one, **how):
    strict()
    for name in names:
        with case(name):
            check(functools.partial(script, loss=LOSSES[name], **how))
