"""Scripts as users port them, right and wrong, for `dpl-run --compare`. None sets a seed."""

import contextlib
import itertools
import random
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import dpl
from support.habits import HABITS
from support.oracle import Together
from support.sharded import process_group, shard_layers


def points(count=66):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    return data.TensorDataset(x, (x[:, 0] * x[:, 1] > 0.3).float())


def classifier(*middle):
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.GELU(), nn.Linear(16, 1), nn.Flatten(0))


def mean_loss(model, x, y):
    return F.binary_cross_entropy_with_logits(model(x), y)


def train(loss=mean_loss, make=classifier, load=dpl.DataLoader, *, dtype=None, lr=0.01, **options):
    """`dtype` is that of autocast."""
    device = dpl.device()
    model, loader = make().to(device), load(points(), 14, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    dpl.DistributedOptimizer(optimizer, model, **options)
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            value = loss(model, x.to(device), y.to(device))
        value.backward()
        optimizer.step()


# Wrong.


def dice(model, x, y, gather=lambda rows, **_: rows):
    found, y = gather(model(x).sigmoid(), grad=True), gather(y)
    return 1 - (2 * (found * y).sum() + 1) / (found.sum() + y.sum() + 1)


def hardest_half(model, x, y):
    losses = F.binary_cross_entropy_with_logits(model(x), y, reduction="none")
    return losses.topk(len(x) // 2).values.mean()


def divided_by_the_ranks(model, x, y):
    return mean_loss(model, x, y) / dpl.size()


def clipping_hides_a_factor():
    model = classifier()
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    for x, y in dpl.DataLoader(points(), 15):
        optimizer.zero_grad()
        (mean_loss(model, x, y) * dpl.size()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()


def plain_loader(dataset, batch_size, shuffle):
    return data.DataLoader(dataset, batch_size)


def shares_by_sampler(dataset, batch_size, shuffle):
    sampler = data.DistributedSampler(dataset, dpl.size(), dpl.rank())
    return data.DataLoader(dataset, batch_size, sampler=sampler)


def with_a_clipping_hook():
    model = classifier()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
    return model


class Counting(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x)
        return x


def weight_decay_by_hand():
    model = classifier()
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    optimizer.register_step_post_hook(lambda *_: model[0].weight.data.mul_(1 - dpl.size() / 100))
    for x, y in dpl.DataLoader(points(), 15):
        optimizer.zero_grad()
        mean_loss(model, x, y).backward()
        optimizer.step()


def wrong_from_the_third_step():
    steps = iter(range(1, 10))
    train(lambda *batch: (dice if next(steps) >= 3 else mean_loss)(*batch))


def unwrapped():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in data.DataLoader(points(), 2):
        mean_loss(model, x, y).backward()
        optimizer.step()


_runs = itertools.count()


def never_the_same():
    """As with a generator that no seed reaches: each run in a process gets other inputs."""
    shift = next(_runs) % 4 + 5 * dpl.size()
    train(lambda model, x, y: mean_loss(model, (x + shift).sin(), y))


# Right.


def gathered_dice(dtype):
    loaders = []

    def load(*args, **options):
        loaders.append(dpl.DataLoader(*args, **options))
        return loaders[0]

    train(lambda *batch: dice(*batch, loaders[0].gather), load=load, dtype=dtype)


class Augmented(data.Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        x, y = self.dataset[index]
        return x + torch.randn(6) * random.random() + np.random.normal(), y


def masking_collate(samples):
    x, y = data.default_collate(samples)
    return x + torch.bernoulli(torch.full_like(x, 0.15)) * np.random.beta(2, 2), y


def augmenting_loader(dataset, *args, **options):
    return dpl.DataLoader(Augmented(dataset), *args, collate_fn=masking_collate, **options)


def noisy_loss(model, x, y):
    """Mixup, noise at a level for each sample as in diffusion, drop path and sampled labels."""
    ratio, level = np.random.beta(2, 2), torch.randint(10, (len(x), 1), device=x.device)
    x = ratio * x + (1 - ratio) * x[torch.randperm(len(x), device=x.device)]
    x = torch.normal(x, 0.1) + torch.randn_like(x) * level / 10 + torch.rand_like(x)
    x = x * x.new_empty(len(x), 1).bernoulli_(0.9) + F.gumbel_softmax(x)
    x = x + torch.distributions.Beta(x.abs() + 1, 2).sample()
    return mean_loss(model, x, y * torch.multinomial(x.softmax(1), 1)[:, 0] / 5)


class Sequences(nn.Module):
    """Dropout in a kernel of its own, inside attention and inside an LSTM, with time first."""

    def __init__(self):
        super().__init__()
        self.convolution, self.dropout = nn.Conv1d(1, 16, 3), nn.Dropout1d(0.2)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3)
        self.lstm = nn.LSTM(16, 8, 2, dropout=0.5)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.dropout(self.convolution(x[:, None])).permute(2, 0, 1)
        return self.head(self.lstm(self.attention(hidden))[0][-1])[:, 0]


def deep_with_batch_norm():
    """It magnifies rounding, and the gradients of its biases are nothing else."""
    blocks = ([nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()] for _ in range(3))
    return classifier(*(layer for block in blocks for layer in block))


def texts_in_microbatches(fsdp=False, dtype=None):
    """Padding differs between the runs. The model has two optimizers."""
    generator, device = torch.Generator().manual_seed(2), dpl.device()
    texts = [torch.randint(1, 20, (3 + n * 7 % 13,), generator=generator) for n in range(48)]
    layers = nn.Embedding(20, 16), nn.Dropout(0.3), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 20)
    model = nn.Sequential(*layers).to(device)
    loader = dpl.MicrobatchLoader(
        texts,
        12,
        lengths=list(map(len, texts)),
        max_tokens=40,
        collate_fn=partial(nn.utils.rnn.pad_sequence, batch_first=True),
        weight_fn=lambda part: (part[:, 1:] != 0).sum(),
        shuffle=True,
    )

    def loss_of(part):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            logits = model(part[:, :-1]).flatten(0, 1)
            return F.cross_entropy(logits, part[:, 1:].flatten(), ignore_index=0)

    with process_group() if fsdp else contextlib.nullcontext():
        if fsdp:
            shard_layers(model, torch.distributed.init_device_mesh(device.type, (dpl.size(),)))
        rest = [p for p in model.parameters() if p is not model[2].weight]
        first = torch.optim.SGD if fsdp else torch.optim.Muon
        optimizers = first([model[2].weight], 0.02), torch.optim.AdamW(rest)
        for optimizer in optimizers:
            dpl.DistributedOptimizer(optimizer, model, max_grad_norm=0.5, shard=not fsdp)
        for batch in loader:
            model.zero_grad()
            batch.backward(lambda part: loss_of(part.to(device)))
            for optimizer in optimizers:
                optimizer.step()


class OfThreeRanks(Together):
    """A habit's batches are the same in one process as on three ranks."""

    def __init__(self, **options):
        super().__init__(options)
        self.ranks = 3

    def take(self, whole, counts):
        return whole if dpl.size() == 1 else super().take(whole, counts)

    def takes_part(self, counts):
        return dpl.size() == 1 or super().takes_part(counts)


def habit(name, **options):
    HABITS[name][0](OfThreeRanks(**options))
