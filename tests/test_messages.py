"""dpl's own messages carry data unchanged, and no bytes can make a rank run code."""

import os
import pickle
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

import dpl
from dpl import messages
from dpl.comm import world
from dpl.comm.engine.operation import Header
from dpl.comm.engine.pairing import Seen
from dpl.train.gradients.agreement import Sparse
from support.oracle import Together, mlp
from support.ranks import on_ranks

Point = namedtuple("Point", "x y")
_SINGLES = [
    *(torch.bfloat16, torch.Size([2, 3]), torch.device("cuda", 1), range(1, 9, 2), 2j),
    *(np.float64(0.1), np.int32(3), np.bool_(True), Sparse(2), next(iter(Seen))),
]
_KEYS = st.none() | st.integers() | st.text(max_size=3) | st.binary() | st.sampled_from(_SINGLES)
_VALUES = st.recursive(
    _KEYS,
    lambda inner: (
        st.lists(inner, max_size=3).flatmap(lambda v: st.sampled_from([v, tuple(v), deque(v, 5)]))
        | st.dictionaries(st.text(max_size=2), inner, max_size=3).flatmap(
            lambda d: st.sampled_from([d, OrderedDict(d), defaultdict(list, d)])
        )
        | st.tuples(inner, st.text(max_size=2)).map(lambda fields: Header(*fields))
        | st.builds(Counter, st.lists(st.integers(0, 3)))
    ),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(_VALUES)
def test_data_comes_back_with_its_types(value):
    assert repr(messages.loads(messages.dumps(value))) == repr(value)


def test_tensors_arrays_and_a_state_dicts_metadata_come_back():
    state = torch.nn.BatchNorm1d(2).state_dict()
    more = [torch.eye(2).to_sparse(), np.arange(6.0).reshape(2, 3).T]
    got_state, got_more = messages.loads(messages.dumps((state, more)))
    torch.testing.assert_close((got_state, got_more), (state, more))
    assert got_state._metadata == state._metadata


def test_errors_keep_what_a_report_needs():
    class OwnError(ValueError):
        pass

    errors = [dpl.PeerError("gone", [2]), OSError(28, "full", "a.pt"), OwnError("odd")]
    errors[0].add_note("a note")
    peer, full, odd = messages.loads(messages.dumps(errors))
    assert (type(peer), peer.ranks, peer.__notes__) == (dpl.PeerError, (2,), ["a note"])
    assert (full.errno, full.filename, repr(odd)) == (28, "a.pt", "ValueError('odd')")


@pytest.mark.parametrize("value", [print, lambda: 0, Path("a"), Point(1, 2), Header, object()])
def test_what_is_no_data_is_refused_by_the_sender(value):
    with pytest.raises(TypeError, match="add_safe_globals"):
        messages.dumps([value])


class Call:
    def __init__(self, *reduced):
        self._reduced = reduced

    def __reduce__(self):
        return self._reduced


def test_no_bytes_make_the_reader_call_a_function(tmp_path):
    mark = str(tmp_path / "mark")
    harmful, rebuild = Call(os.mkdir, (mark,)), messages._rebuild
    torch.save(harmful, saved := tmp_path / "saved")
    for value in (
        harmful,
        Call(rebuild, ("torch", saved.read_bytes())),
        Call(rebuild, ("error", ("os", "mkdir"), (mark,), {})),
        Call(rebuild, ("error", ("builtins", "open"), (mark, "w"), {})),
        Call(rebuild, ("error", ("dpl.comm.peers.rendezvous", "Path"), (mark,), {})),
        Call(rebuild, ("dataclass", ("dpl", "Checkpointer"), {})),
        Call(rebuild, ("dtype", "torch.load")),
        Call(rebuild, ("defaultdict", "eval", {})),
        Call(rebuild, ("numpy", "O", (1,), bytes(8), False)),
    ):
        with pytest.raises(messages.ForeignBytes):
            messages.loads(pickle.dumps(value))
    assert not os.path.exists(mark)


def test_only_the_calls_that_say_so_unpickle():
    """Nor may mpi4py do it, as its methods in lower case would."""
    root = Path(dpl.__file__).parent
    unpickles = (
        r"pickle\.(loads?|Unpickler)\b|weights_only=False|gather_objects\(sch|builders\.gather_o"
    )
    by_mpi = r"(comm|mail|nearby|parent)\.(allgather|allreduce|bcast|i?send|i?recv|i?mprobe)\("
    texts = {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}
    assert not [
        name for name in texts if name.endswith("mpi.py") and re.search(by_mpi, texts[name])
    ]
    assert {name for name, text in texts.items() if re.search(unpickles, text)} == {
        # Each of these two has a fixed list.
        *("messages/__init__.py", "train/checkpoint/folder_store/storage.py"),
        *("launch/job.py", "launch/task.py"),  # dpl.run, through private files
        *("comm/builders.py", "comm/collectives.py", "compat/horovod/torch/functions.py"),
        *("compat/horovod/adapters/commits.py", "train/results/gather.py"),
        "train/loader/own_parts.py",  # filler
        "train/contents/kept_samples.py",  # from the rank's own workers, as torch's loader does
    }


@on_ranks("3-shm", "2-mpi", "3-gloo")
def test_a_pickle_in_place_of_a_ranks_message_is_not_run(tmp_path):
    harmful = pickle.dumps(Call(os.mkdir, (str(tmp_path / "mark"),)))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(messages.ForeignBytes):
        patch.setattr(messages, "dumps", lambda _: harmful)
        world.scheduler_of(None).rounds.comm.compare(None)
    assert not (tmp_path / "mark").exists()


@on_ranks("3-shm")
def test_wrapping_copies_an_optimizers_data_and_leaves_each_rank_its_other_objects():
    run = Together({})
    model, rule, helper = run.build(mlp), lambda: dpl.rank(), Point(dpl.rank(), 0)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "rule": rule}], 1.0 + dpl.rank())
    optimizer.state[model[0].bias] = {"helper": helper, "count": torch.tensor(dpl.rank())}
    dpl.DistributedOptimizer(optimizer, model)
    (group,) = optimizer.param_groups
    assert (group["lr"], group["rule"]) == (1.0, rule)
    assert optimizer.state[model[0].bias] == {"helper": helper, "count": 0}


def test_a_tensor_that_wraps_others_comes_back():
    with torch.serialization.safe_globals([TwoTensor]):
        back = messages.loads(messages.dumps(TwoTensor(torch.ones(2), torch.zeros(2))))
    assert (back.a.tolist(), back.b.tolist()) == ([1, 1], [0, 0])
