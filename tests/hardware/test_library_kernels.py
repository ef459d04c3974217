"""Models on cuDNN and on fused attention train as one.

Their operators have autograd nodes, memory layouts and random states of their own, which neither
the CPU nor the mocks have. The set-up on CPUs is the control.
"""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, ctc_loss, mse_loss
from torch.utils.data import TensorDataset

import dpl
from dpl.train.graphs import kind_of, nodes_behind
from support import loops
from support.oracle import Together, assert_trains_as_one
from support.ranks import ON_MOCKS, on_ranks

pytestmark = pytest.mark.skipif(ON_MOCKS, reason="the mocks have no cuDNN and no fused attention")
on_gpus = on_ranks("2-gpu", slow=["2-shm"])
SAMPLES, BATCH = 15, 7  # so the shares are uneven, and the last batch leaves a rank with filler
CLASSES = 5


class Segmenter(nn.Sequential):
    kernel, tolerance = "Convolution", 1e-8

    def __init__(self):
        layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh()
        super().__init__(*layers, nn.Conv2d(8, CLASSES, 3, padding=1))
        self.double()

    def samples(self, run):
        labels = run.whole(SAMPLES, CLASSES, 6, 6).argmax(1)
        labels[run.whole(SAMPLES, 6, 6) > 0] = -100
        return run.whole(SAMPLES, 3, 6, 6), labels

    def loss(self, images, labels):
        return cross_entropy(self(images), labels)


class ChannelsLast(Segmenter):
    def __init__(self):
        super().__init__()
        self.to(memory_format=torch.channels_last)


class Tagger(nn.Module):
    """cuDNN keeps all weights of an RNN in one buffer, and returns the gradients in another."""

    kernel, tolerance = "CudnnRnn", 1e-8

    def __init__(self, dropout=0.0):
        super().__init__()
        self.rnn = nn.LSTM(6, 9, 2, batch_first=True, bidirectional=True, dropout=dropout)
        self.head = nn.Linear(18, CLASSES)
        self.double()

    def samples(self, run):
        labels = run.whole(SAMPLES, 8, CLASSES).argmax(-1)
        labels[:, 1:][run.whole(SAMPLES, 7) > 0] = -100
        return run.whole(SAMPLES, 8, 6), labels

    def forward(self, x):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "RNN module weights are not part of single")
            return self.head(self.rnn(x)[0])

    def loss(self, x, labels):
        return cross_entropy(self(x).transpose(1, 2), labels)


class Transcriber(nn.Linear):
    kernel, tolerance, reduction = "CudnnCtcLoss", 1e-4, "mean"

    def __init__(self):
        super().__init__(6, CLASSES)

    def samples(self, run):
        letters = 1 + run.whole(SAMPLES, 3, CLASSES - 1).argmax(-1)
        return run.whole(SAMPLES, 8, 6, dtype=torch.float32) / 4, letters

    def loss(self, x, letters):
        """cuDNN takes only float32, with the targets in one row of int32 on the CPU."""
        scores, count = self(x).log_softmax(-1).transpose(0, 1), len(x)
        targets = letters.flatten().to("cpu", torch.int32)
        return ctc_loss(scores, targets, [8] * count, [3] * count, reduction=self.reduction)


class SummedTranscriber(Transcriber):
    reduction = "sum"


class Encoder(nn.TransformerEncoderLayer):
    kernel, tolerance = "ScaledDotProduct", 1e-4

    def __init__(self):
        super().__init__(32, 2, 48, dropout=0, batch_first=True)

    def samples(self, run):
        return [run.whole(SAMPLES, 8, 32, dtype=torch.float32) for _ in range(2)]

    def loss(self, x, y):
        return mse_loss(self(x), y)


class HalfEncoder(Encoder):
    """Flash attention takes only 16 bits."""

    tolerance = 5e-3

    def loss(self, x, y):
        with torch.autocast(x.device.type, torch.bfloat16):
            output = self(x)
        return mse_loss(output.float(), y)


MODELS = {
    "convolution": Segmenter,
    "channels-last": ChannelsLast,
    "lstm": Tagger,
    "ctc": Transcriber,
    "summed-ctc": SummedTranscriber,
    "attention": Encoder,
    "bfloat16-attention": HalfEncoder,
}


def learner(run, make, **options):
    model = run.build(make)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    return model, run.wrap(optimizer, model, **options)


def dataset_for(model, run):
    return TensorDataset(*(each.cpu() for each in model.samples(run)))


def loss_on_device(model, batch):
    device = next(model.parameters()).device
    loss = model.loss(*(each.to(device) for each in batch))
    if device.type == "cuda":
        kinds = set(map(kind_of, nodes_behind([loss])))
        assert any(kind.startswith(model.kernel) for kind in kinds), kinds
    return loss


@on_gpus
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("name", MODELS)
def test_on_uneven_shares(name, shard):
    make = MODELS[name]

    def script(run):
        model, optimizer = learner(run, make, max_grad_norm=2.0)
        loader = loops.load(run, dataset_for(model, run), BATCH)
        return loops.fit(model, optimizer, loops.epochs(loader, 2), loss_on_device)

    assert_trains_as_one(script, make.tolerance, shard=shard)


@on_gpus
@pytest.mark.parametrize("name", ["lstm", "ctc", "attention"])
def test_in_microbatches(name):
    make = MODELS[name]

    def script(run):
        model, optimizer = learner(run, make)
        dataset = dataset_for(model, run)
        if run.alone:
            return loops.fit(model, optimizer, loops.load(run, dataset, BATCH), loss_on_device)
        for batch in dpl.MicrobatchLoader(dataset, BATCH, microbatch_size=3):
            optimizer.zero_grad()
            batch.backward(lambda part: loss_on_device(model, part))
            optimizer.step()
        return model

    assert_trains_as_one(script, make.tolerance)


@on_gpus
def test_an_rnns_dropout_differs_between_ranks_and_steps():
    """cuDNN has a random state of its own, which torch seeds from the GPU's generator."""
    torch.manual_seed(0)
    model = Tagger(dropout=0.5).to(dpl.device())
    optimizer = dpl.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0), model)
    x, losses = torch.randn(2, 8, 6, dtype=torch.float64, device=dpl.device()), []
    model(x)  # a state that is seeded before the loop is the same on all ranks
    for _ in loops.epochs(dpl.DataLoader(range(12), 4), 2):
        optimizer.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    drawn = dpl.allgather(torch.stack(losses).detach())
    assert len(drawn.unique()) == 6 * dpl.size()


@on_gpus
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
def test_an_rnn_with_dropout_resumes_bit_for_bit(shard, tmp_path):
    def start():
        run = Together({"shard": shard})
        model, optimizer = learner(run, lambda: Tagger(dropout=0.5))
        loader = dpl.DataLoader(dataset_for(model, run), 4)
        return {"model": model, "optimizer": optimizer, "loader": loader}

    def train(parts, saving_at=None):
        for number, batch in enumerate(parts["loader"]):
            loops.fit(parts["model"], parts["optimizer"], [batch], loss_on_device)
            if number == saving_at:
                dpl.save(tmp_path / "run.pt", **parts)
        return parts["model"].state_dict()

    unbroken = train(start(), saving_at=1)
    dpl.load(tmp_path / "run.pt", **(parts := start()))
    torch.testing.assert_close(train(parts), unbroken, rtol=0, atol=0)
