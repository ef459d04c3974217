import copy
import gc
import io
import pickle

import pytest
import torch
from torch import Tensor, nn

from dpl.train.loader import marks


class Noting(marks.Traceable):
    def __init__(self, batch):
        super().__init__(batch)
        self.touches = []
        torch.compiler.reset()
        self.mark()

    def touched(self, node):
        self.touches.append(node is not None)


def test_a_mark_survives_preprocessing_and_ends_at_the_model():
    batch = Noting({"x": (x := torch.ones(2, 3))})
    layer, buffer = nn.Linear(3, 1), torch.zeros(3)
    prepared = torch.cat([x.to(torch.float64).sub_(1) / 2, torch.ones(1, 3)]).float().split(2)[0]
    del x
    assert (marks.sources_of([prepared]), batch.held, batch.touches) == ((batch,), True, [])
    buffer.add_(prepared[0])
    with torch.no_grad():
        evaluated = layer(prepared)
    assert {type(buffer), type(evaluated), type(layer(prepared))} == {Tensor}
    assert batch.touches == [False, True]
    del prepared
    gc.collect()
    assert not batch.held


def test_a_marked_tensor_prints_pickles_and_copies_as_a_plain_one():
    x, plain = torch.arange(3.0), torch.arange(3.0)
    Noting(x)
    assert type(x) is not Tensor
    assert (repr(x), f"{x.sum():.2f}", x.numpy().tolist()) == (repr(plain), "3.00", [0, 1, 2])
    torch.save(x, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in saved, pickle.loads(pickle.dumps(x)), copy.deepcopy(x), copy.copy(x):
        assert type(other) is Tensor and torch.equal(other, plain)


def test_a_parameter_or_buffer_made_from_a_batch_carries_nothing_into_pickles():
    Noting(x := torch.ones(2, 3))
    layer = nn.Linear(3, 2)
    layer.weight, layer.mean = nn.Parameter(x.clone()), nn.Buffer(x.mean(0))
    assert b"dpl" not in pickle.dumps(layer)
    for each in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert (type(each.weight), type(each.mean)) == (nn.Parameter, Tensor)


def test_another_subclass_still_sees_its_calls():
    class Doubling(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return 2 * super().__torch_function__(func, types, args, kwargs).as_subclass(Tensor)

    Noting(x := torch.ones(2))
    assert torch.add(x, torch.ones(2).as_subclass(Doubling)).tolist() == [4, 4]


@pytest.mark.slow
def test_a_tensor_that_was_marked_before_compiling_breaks_no_graph():
    Noting(x := torch.ones(2, 3))
    layer = nn.Linear(3, 1)
    compiled = torch.compile(
        lambda x: layer(x.sin() * x.shape[0]), backend="aot_eager", fullgraph=True
    )
    assert torch.equal(compiled(x), layer(torch.ones(2, 3).sin() * 2))
    compiled(x).sum().backward()
    assert layer.bias.grad == 2
