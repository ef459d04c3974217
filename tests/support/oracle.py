"""Runs one training script twice, as a plain single process and through dpl, and compares.

A script takes a `run`, which is all that differs between the two, and returns the modules and
tensors to compare. The plain run uses nothing of dpl.
"""

import contextlib
import warnings
from unittest import mock

import torch
from torch import nn

import dpl
from dpl.train.gradients import buckets, embedding_rows, fusion, norm_cache
from dpl.train.sharding import ownership, slices

_WIDTHS = (6, 9, 7, 3)


def mlp(*widths, dtype=torch.float64):
    widths = widths or _WIDTHS
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs, dtype=dtype), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def mean_loss(model, x):
    """A mean of per-sample terms."""
    return (model(x) - x[:, :1].sin()).square().mean()


def prepared(run, make=mlp, kind=torch.optim.AdamW, **options):
    model = run.build(make)
    return model, run.wrap(kind(model.parameters(), lr=0.05), model, **options)


def train(run, model, optimizer, steps=4, loss=mean_loss, **batch):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, run.batch(**batch)).backward()
        optimizer.step()
    return model


class Alone:
    """One process, on whole batches, on the CPU."""

    alone = is_first = True
    device = torch.device("cpu")

    def __init__(self, ranks):
        self.ranks = ranks
        self._data = torch.Generator().manual_seed(7)
        self._builds = 0

    def build(self, make):
        self._builds += 1
        torch.manual_seed(self._builds + self._seed_offset())
        built = make()
        if isinstance(built, nn.Parameter):
            return nn.Parameter(built.detach().to(self.device))
        return built.to(self.device)

    def _seed_offset(self):
        return 0

    def wrap(self, optimizer, model, max_grad_norm=None, **_):
        # dpl would synchronize these while the batch of an earlier run is still in use.
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                dpl.local(module)

        @torch.no_grad()
        def clip(optimizer, args, kwargs):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            gradients = [p.grad for p in parameters if p.grad is not None]
            norm = sum((g.to_dense().abs().double().square().sum() for g in gradients), 0.0) ** 0.5
            optimizer.grad_norm = torch.as_tensor(norm).detach()
            for gradient in gradients:
                gradient.mul_(min(1.0, max_grad_norm / (float(norm) + 1e-6)))

        if max_grad_norm is not None:
            optimizer.register_step_pre_hook(torch.compiler.disable(clip))
        return optimizer

    def whole(self, *shape, dtype=torch.float64):
        values = torch.randn(*shape, generator=self._data, dtype=torch.float64).to(dtype)
        return values.to(self.device, non_blocking=True)

    def counts(self, rows):
        """An uneven split, unless `rows` is a list of each rank's count already."""
        if isinstance(rows, int):
            return [len(part) for part in torch.arange(rows).tensor_split(self.ranks)]
        return list(rows[: self.ranks])

    def batch(self, rows=11, *row_shape, dtype=torch.float64):
        counts = self.counts(rows)
        return self.take(self.whole(sum(counts), *(row_shape or [6]), dtype=dtype), counts)

    def take(self, whole, counts):
        return whole

    def no_sync(self, optimizer):
        return contextlib.nullcontext()

    def average(self, value):
        return value.detach()

    def join(self, *objects):
        return contextlib.nullcontext()

    def takes_part(self, counts):
        return True


class Together(Alone):
    """This rank of the job. Each builds other weights, which wrapping must overwrite."""

    def __init__(self, options):
        super().__init__(dpl.size())
        self.alone, self.is_first = False, dpl.rank() == 0
        self.device = dpl.device()
        self._options = options

    def _seed_offset(self):
        return 1000 * dpl.rank()

    def wrap(self, optimizer, model, **options):
        return dpl.DistributedOptimizer(optimizer, model, **self._options | options)

    def take(self, whole, counts):
        dpl.set_weight(counts[dpl.rank()])
        return whole.split(counts)[dpl.rank()]

    def no_sync(self, optimizer):
        return optimizer.no_sync()

    def average(self, value):
        return dpl.average(value)

    def join(self, *objects):
        return dpl.join(*objects)

    def takes_part(self, counts):
        return counts[dpl.rank()] > 0


def _tensors(results):
    found = []
    for result in results if isinstance(results, list | tuple) else [results]:
        if isinstance(result, nn.Module):
            found += result.state_dict().values()
        else:
            found.append(result)
    return [t if t is None else torch.as_tensor(t).detach().to_dense().cpu().clone() for t in found]


@contextlib.contextmanager
def case(name):
    """Adds to an error which of the cases in a test's loop has failed."""
    try:
        yield
    except Exception as error:
        error.add_note(f"The case was {name!r}.")
        raise


@contextlib.contextmanager
def small_thresholds():
    """Lets tiny models fill several buckets, and have tensors that count as large."""
    with (
        mock.patch.multiple(
            buckets, _LEAST_BYTES=100, _GPU_LEAST_BYTES=100, _GPU_BUCKETS_WANTED=16
        ),
        mock.patch.multiple(norm_cache, LEAST_BYTES=200, LEAST_BYTES_IN_ALL=0),
        mock.patch.object(embedding_rows, "_LEAST_BYTES", 100),
        mock.patch.object(ownership, "_LEAST_BLOCK_BYTES", 200),
        mock.patch.object(slices, "_SMALL_ELEMENTS", 25),
    ):
        yield


def without_gaps():
    """Leaves no padding between the gradients of a bucket, so that their bytes can be counted."""
    return mock.patch.object(fusion, "ALIGNMENT_BYTES", 8)


def wide_models():
    """Makes `mlp()` large enough to pass the shipped thresholds: 4.3 MiB, most in one tensor."""
    return mock.patch(f"{__name__}._WIDTHS", (6, 800, 700, 3))


def assert_trains_as_one(script, tolerance=1e-9, *, as_shipped=False, **options):
    """Runs the script both ways, and returns what it gave under dpl.

    `options` go to every DistributedOptimizer. Unless `as_shipped`, dpl has `small_thresholds`.
    """
    expected = _tensors(script(Alone(dpl.size())))
    thresholds = contextlib.nullcontext() if as_shipped else small_thresholds()
    with thresholds, warnings.catch_warnings():
        warnings.filterwarnings("error", module="torch.optim")
        actual = _tensors(script(Together(options)))
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False, equal_nan=False
    )
    for theirs in dpl.allgather_object(actual):
        torch.testing.assert_close(theirs, actual, rtol=0, atol=0)
    return actual
