"""A rank's own stream is read again up to its position, or resumes through its state_dict."""

import itertools

import pytest
import torch
from torch.utils import data

import dpl
from support.ranks import on_ranks


class Numbers(data.IterableDataset):
    """Each rank and worker has a number of its own of them. It rewinds itself at its end."""

    def __init__(self):
        self.position, self.reads = 0, 0

    def __iter__(self):
        worker = getattr(data.get_worker_info(), "id", 0)
        while self.position < 3 + 2 * self.rank + 3 * worker:
            self.position += 1
            self.reads += 1
            yield 100 * self.rank + 20 * worker + self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def numbers(kind=Numbers):
    stream = kind()
    stream.rank = dpl.rank()
    return stream


def hugging_face():
    datasets = pytest.importorskip("datasets")
    from datasets.distributed import split_dataset_by_node

    whole = datasets.Dataset.from_dict({"n": list(range(19))}).to_iterable_dataset(6)
    return split_dataset_by_node(whole, dpl.rank(), dpl.size())


def read(loader, count=None):
    found = (loader.gather(batch) for batch in itertools.islice(loader, count))
    return [(each["n"] if isinstance(each, dict) else each).tolist() for each in found]


@on_ranks("3-shm")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("numbers", {}),
        ("numbers", {"batch_size": None}),
        pytest.param("numbers", {"num_workers": 2}, marks=pytest.mark.slow),
        pytest.param(
            "numbers", {"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.slow
        ),
        pytest.param("hugging_face", {}, marks=pytest.mark.slow),
        pytest.param("hugging_face", {"num_workers": 2}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("trusted", [False, True])
def test_it_resumes_after_any_batch(source, options, trusted, tmp_path):
    make = {"numbers": numbers, "hugging_face": hugging_face}[source]

    def new_loader():
        collate = torch.tensor if options.get("batch_size", 2) is None else None
        given = {"batch_size": 2, "trust_stream_state": trusted} | options
        return dpl.DataLoader(make(), **given, split=False, collate_fn=collate)

    whole = read(new_loader())
    for done in range(1, len(whole) + 1):
        first, resumed = new_loader(), new_loader()
        read(first, done)
        dpl.save(tmp_path / "run.pt", loader=first)
        dpl.load(tmp_path / "run.pt", loader=resumed)
        assert read(resumed) == whole[done:]
        if trusted and make is numbers and not options:
            assert first.dataset.reads + resumed.dataset.reads == 3 + 2 * dpl.rank()
        if done == 1:
            assert read(resumed) == whole


@on_ranks("3-shm")
def test_rank_0s_state_alone_resumes_all_ranks():
    whole, first, resumed = (dpl.DataLoader(numbers(), 2, split=False) for _ in range(3))
    read(first, 1)
    resumed.load_state_dict(state := dpl.broadcast_object(first.state_dict()))
    assert read(resumed) == read(whole)[1:]
    if dpl.rank() == 0:
        with pytest.raises(dpl.DplError, match="num_workers=2"):
            dpl.DataLoader(numbers(), 2, split=False, num_workers=2).load_state_dict(state)


class Buffered(Numbers):
    """Its state leaves out the samples that wait in its buffer."""

    def __iter__(self):
        held = []
        for each in super().__iter__():
            held.append(each)
            if len(held) > 2:
                yield held.pop(1)
        yield from held


@on_ranks("3-shm")
def test_a_buffer_that_the_state_leaves_out_loses_nothing():
    whole, first, resumed = (dpl.DataLoader(numbers(Buffered), 2, split=False) for _ in range(3))
    read(first, 1)
    resumed.load_state_dict(state := first.state_dict())
    assert resumed.state_dict() == state
    assert read(resumed) == read(whole)[1:]


@on_ranks("3-shm")
def test_a_stream_that_begins_elsewhere_is_refused():
    first, resumed = (dpl.DataLoader(numbers(), 1, split=False) for _ in range(2))
    first.dataset.position = 1  # as after an earlier loop that was left
    read(first, 1)
    resumed.load_state_dict(first.state_dict())
    with pytest.raises(dpl.DplError, match="trust_stream_state=True"):
        read(resumed)
    with pytest.raises(ValueError, match="needs split=False"):
        dpl.DataLoader(numbers(), 2, trust_stream_state=True)


@on_ranks("3-shm")
@pytest.mark.slow
def test_a_second_resume_after_one_from_another_ranks_state():
    options = {"split": False, "num_workers": 2, "trust_stream_state": True}
    whole, first, second, third = (dpl.DataLoader(numbers(), 1, **options) for _ in range(4))
    read(first, 2)
    second.load_state_dict(dpl.broadcast_object(first.state_dict()))
    read(second, 1)
    third.load_state_dict(second.state_dict())
    assert read(third) == read(whole)[3:]
