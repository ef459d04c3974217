"""Ways in which scripts take batches from a loader, and a model to train on them."""

import collections
import functools
import itertools
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils import data

import dpl
from dpl import _torch
from support.oracle import assert_trains_as_one, case, mlp


def pairs(run, count):
    return data.TensorDataset(run.whole(count, 6).cpu(), run.whole(count, 3).cpu())


def tokens(run, count=19):
    labels = run.whole(count, 4, 3).cpu().argmax(-1)
    labels[:, 1:][run.whole(count, 3).cpu() > 0] = -100
    return data.TensorDataset(run.whole(count, 4, 6).cpu(), labels)


def token_loss(model, batch, **options):
    x, y = batch.values() if isinstance(batch, dict) else batch
    device = next(model.parameters()).device
    return cross_entropy(model(x.to(device)).flatten(0, 1), y.to(device).flatten(), **options)


def load(run, dataset, batch_size=6, weight_fn=None, **options):
    if run.alone:
        return data.DataLoader(dataset, batch_size, **options)
    return dpl.DataLoader(dataset, batch_size, weight_fn=weight_fn, **options)


def learner(run, make=mlp):
    model = run.build(make)
    return model, run.wrap(torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5), model)


def loss_of(model, batch):
    x, y = batch.values() if isinstance(batch, dict) else batch
    device = next(model.parameters()).device
    return mse_loss(model(x.to(device)), y.to(device))


def fit(model, optimizer, batches, loss=loss_of):
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return model


def copied(batches, device="cpu"):
    """As a prefetcher moves them to a GPU: the loader's own tensors are dropped at once."""
    for x, y in batches:
        yield {"x": x.to(device, copy=True) * 1, "y": y.to(device, copy=True)}


def ahead(batches, depth=1):
    held = collections.deque()
    for batch in batches:
        held.append(batch)
        del batch
        if len(held) > depth:
            yield held.popleft()
    while held:
        yield held.popleft()


def in_thread(batches, depth=2):
    ready, stop = queue.Queue(depth), threading.Event()

    def fill():
        for batch in itertools.chain(batches, [None]):
            ready.put(batch)
            if stop.is_set():
                return

    thread = threading.Thread(target=fill, daemon=True)
    thread.start()
    try:
        yield from iter(ready.get, None)
    finally:
        stop.set()
        while not ready.empty():
            ready.get()
        thread.join(30)


def in_slowest_thread(batches):
    """It fetches each batch only once the script asks for it."""
    batches = iter(batches)
    with ThreadPoolExecutor(1) as thread:
        yield from iter(lambda: thread.submit(next, batches, None).result(), None)


def in_fastest_thread(batches):
    """It has fetched every batch before the script gets the first."""
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(collections.deque, batches).result()
    while found:
        yield found.popleft()


def epochs(loader, count=None):
    for _ in itertools.islice(itertools.count(), count):
        yield from loader


def in_chunks(batches, size=3):
    batches = iter(batches)
    while chunk := list(itertools.islice(batches, size)):
        yield from chunk


READERS = {
    "plain": iter,
    "ahead": ahead,
    "three ahead": lambda batches: ahead(batches, 3),
    "copies ahead": lambda batches: ahead(copied(batches)),
    "copies three ahead": lambda batches: ahead(copied(batches), 3),
    "thread": in_thread,
    "slowest thread": in_slowest_thread,
    "fastest thread": in_fastest_thread,
    "copies in the slowest thread": lambda batches: in_slowest_thread(copied(batches)),
    "copies in the fastest thread": lambda batches: in_fastest_thread(copied(batches)),
    "copies in a thread": lambda batches: in_thread(copied(batches)),
    "chunks": lambda batches: in_chunks(copied(batches)),
    "list": list,
    "list of copies": lambda batches: list(copied(batches)),
}


def for_each_reader(script, names=READERS):
    for name in names:
        with case(name):
            assert_trains_as_one(functools.partial(script, read=READERS[name]))


def rows(batch):
    return len(batch[0])


class Listed(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def strict(compiling=False):
    """Makes warnings errors, and forgets that earlier tests of the job have compiled."""
    os.environ["DPL_STRICT"] = "1"  # until the test ends
    if _torch.may_be_compiling():
        torch.compiler.reset()
    if compiling:
        torch.compile(lambda: None, backend="eager")
