"""Every Python block of the README and the docs runs on two ranks, without a warning.

A sample may use the names of `Given` without defining them. A comment on the line before its fence
changes how it is treated:

    <!-- given: tokens -->       its samples are sequences of tokens; or "text", or "pipeline"
    <!-- given: trainer -->      it is for that framework, and slow; or "accelerate", or "lightning"
    <!-- not run: REASON -->     it is only compiled
"""

import ast
import contextlib
import logging
import os
import re
import sys
import textwrap
import warnings
from functools import cached_property
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import dpl
from dpl.train.checkpoint.on_failure import ending
from support.ranks import on_ranks
from support.torchrun import free_port

ROOT = Path(__file__).parents[2]
IMPORTED = {"contextlib": contextlib, "dpl": dpl, "nn": nn, "sys": sys, "torch": torch}
FEATURES, CLASSES, SAMPLES = 4, 3, 41
_BLOCK = re.compile(
    r"^(?: *<!-- (?P<key>given|not run): (?P<value>.+) -->\n+)?"
    r" *```(?:python|py)\n(?P<code>(?:.*\n)*?) *```$",
    re.MULTILINE,
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(FEATURES, 8), nn.Linear(8, CLASSES))

    def forward(self, x):
        return self.blocks(x)


class Given:
    """What samples take for granted. Each is built only for a sample that uses it."""

    Net, epochs, shape = Net, 2, ()
    loss_fn = cross_entropy = staticmethod(cross_entropy)

    model = cached_property(lambda self: Net())
    front = property(lambda self: self.model.blocks[0])
    back = property(lambda self: self.model.blocks[1])
    loader = cached_property(lambda self: dpl.DataLoader(self.dataset, 16, shuffle=True))
    validation_loader = cached_property(lambda self: dpl.DataLoader(self.dataset, 8))
    this_ranks_own_data = property(lambda self: [(self.x, self.y)] * (1 + dpl.rank()))
    x = property(lambda self: self.dataset.tensors[0][:8])
    y = property(lambda self: self.dataset.tensors[1][:8])
    optimizer = property(lambda self: self.opt)
    scheduler = cached_property(lambda self: torch.optim.lr_scheduler.StepLR(self.opt, 1))
    scaler = cached_property(lambda self: torch.amp.GradScaler("cpu"))

    @cached_property
    def dataset(self):
        rows = SAMPLES, *self.shape
        return TensorDataset(torch.randn(*rows, FEATURES), torch.randint(CLASSES, rows))

    @cached_property
    def opt(self):
        return dpl.DistributedOptimizer(torch.optim.AdamW(self.model.parameters()), self.model)

    @property
    def train_step(self):
        model, opt = self.model, self.opt

        def train_step(x, y):
            opt.zero_grad()
            cross_entropy(model(x), y).backward()
            opt.step()

        return train_step

    @property
    def plain_model(self):
        """One that knows nothing of dpl, and a checkpoint for it."""
        dpl.save("run.pt", model=self.model)
        return Net()


class GivenTokens(Given):
    shape = (5,)

    @cached_property
    def dataset(self):
        x, y = super().dataset.tensors
        y[::2, 3:] = -100
        return TensorDataset(x, y)


class GivenText(Given):
    @cached_property
    def dataset(self):
        lengths = torch.randint(1, 60, [SAMPLES]).tolist()
        return [(torch.randn(n, FEATURES), torch.randint(CLASSES, [n])) for n in lengths]

    @staticmethod
    def pad(samples):
        x, y = map(list, zip(*samples, strict=True))
        return pad_sequence(x, True), pad_sequence(y, True, -100)


class GivenPipeline(Given):
    @cached_property
    def model(self):
        return dpl.Pipeline(Net().blocks, cross_entropy, microbatches=2)

    pipe = property(lambda self: self.model)

    @staticmethod
    def build_front():
        return nn.ModuleDict({"embed": nn.Embedding(CLASSES, 8)})

    @staticmethod
    def build_back():
        return nn.ModuleDict({"head": nn.Linear(8, CLASSES)})


class GivenAccelerate(Given):
    loader = cached_property(lambda self: DataLoader(self.dataset, 8))
    opt = cached_property(lambda self: torch.optim.AdamW(self.model.parameters()))


class GivenTrainer(Given):
    class Model(Net):
        def forward(self, x, labels):
            return {"loss": cross_entropy(super().forward(x), labels)}

    model = cached_property(lambda self: self.Model())

    @cached_property
    def dataset(self):
        return [{"x": x, "labels": y} for x, y in super().dataset]


class GivenLightning(GivenAccelerate):
    @cached_property
    def model(self):
        from lightning import LightningModule

        class Model(LightningModule, Net):
            def training_step(self, batch):
                return cross_entropy(self.blocks(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        return Model()


FRAMEWORKS = {"trainer": GivenTrainer, "accelerate": GivenAccelerate, "lightning": GivenLightning}
GIVEN = {None: Given, "tokens": GivenTokens, "text": GivenText, "pipeline": GivenPipeline}
GIVEN |= FRAMEWORKS


def blocks_in(text):
    """Each block's marker, and its code after blank lines that keep the page's line numbers."""
    for block in _BLOCK.finditer(text):
        line = text.count("\n", 0, block.start("code"))
        marker = {block["key"]: block["value"]} if block["key"] else {}
        yield line + 1, marker, "\n" * line + textwrap.dedent(block["code"])


def free_names(code):
    """The names that the code reads and never assigns."""
    names = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return sorted({name.id for name in names} - assigned)


@contextlib.contextmanager
def leaving_no_trace():
    """Undoes what samples set for the whole process, since later tests share it."""
    try:
        with (
            mock.patch.object(logging.root, "handlers", []),
            mock.patch.object(ending, "of_process"),
        ):
            yield
    finally:
        logging.getLogger("dpl").setLevel(logging.NOTSET)
        if dist.is_initialized():
            dist.destroy_process_group()


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = [
    pytest.param(
        str(page),
        marker,
        code,
        id=f"{page.name}:{line}",
        marks=[pytest.mark.slow] * (marker.get("given") in FRAMEWORKS),
    )
    for page in PAGES
    for line, marker, code in blocks_in(page.read_text())
]


@on_ranks("2-shm")
@pytest.mark.parametrize(("page", "marker", "code"), BLOCKS)
def test_sample(page, marker, code, tmp_path):
    compiled = compile(code, page, "exec")
    if reason := marker.get("not run"):
        pytest.skip(f"only compiled: {reason}")
    given = GIVEN[marker.get("given")]()
    names = [name for name in free_names(code) if hasattr(type(given), name)]
    is_framework = marker.get("given") in FRAMEWORKS
    if is_framework:  # it may hold on to its store, which later tests must not meet
        os.environ["MASTER_PORT"] = str(dpl.broadcast_object(free_port()))
    sent = dpl.stats()["bytes_sent"]
    with contextlib.chdir(tmp_path), leaving_no_trace(), warnings.catch_warnings():
        # Frameworks give their tips as warnings.
        warnings.simplefilter("error", dpl.DplWarning if is_framework else UserWarning)
        exec(compiled, IMPORTED | {name: getattr(given, name) for name in names})
        dpl.barrier()  # a sample must leave the ranks in step
    if is_framework:  # which could have trained alone, or on Gloo
        assert dpl.stats()["bytes_sent"] - sent > sum(p.nbytes for p in given.model.parameters())


def test_no_block_is_overlooked():
    fences = sum(len(re.findall(r"(?i)(```|~~~) *py", page.read_text())) for page in PAGES)
    assert len(BLOCKS) == fences > 0


def test_a_marker_belongs_to_the_next_block_alone():
    text = "<!-- not run: it downloads -->\n```python\na\n```\n- item\n  ```python\n  b\n  ```\n"
    assert list(blocks_in(text)) == [
        (3, {"not run": "it downloads"}, "\n\na\n"),
        (7, {}, "\n" * 6 + "b\n"),
    ]
