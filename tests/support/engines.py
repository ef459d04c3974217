"""Gives each test on a rank an engine that is new, or as good as new."""

import contextlib
import gc
import threading

import torch

import dpl
from dpl.comm import world
from dpl.comm.engine.operation import Header, Operation
from dpl.train import group


class FreshEngines:
    @contextlib.contextmanager
    def for_test(self, backend, fresh):
        try:
            dpl.init(backend)
            yield
        finally:
            dpl.shutdown()


class KeptEngine:
    """Hands one engine from test to test, since NCCL is slow to build a communicator and to end it.

    After each test the ranks vote on keeping it. A rank whose test has raised shuts down instead,
    and so makes the others' vote fail.
    """

    def __init__(self):
        self._backend = None

    @contextlib.contextmanager
    def for_test(self, backend, fresh):
        keep = False
        try:
            if fresh or backend != self._backend:
                dpl.shutdown()
            dpl.init(backend)
            self._backend, engine = backend, world.engine()
            yield
            keep = not fresh and _all_would_keep(engine)
        finally:
            if keep:
                _forget_the_test(engine)
            else:
                dpl.shutdown()


def _all_would_keep(engine):
    gc.collect()  # the test's optimizers and loaders must end in this test, not in the next
    if not dpl.is_initialized() or world.engine() is not engine or engine.scheduler.broken:
        return False
    torch.cuda.synchronize()  # likewise for a fault of its kernels
    scheduler = engine.scheduler
    as_new = (
        list(engine.schedulers.values()) == [scheduler]
        and scheduler.connected
        # While another thread may still call, a mismatch cannot be told from a wait.
        and scheduler._detector.sole_caller(threading.main_thread())
        and scheduler.rounds.generation == 1
        and not (scheduler.busy or scheduler.rounds.wants_reset)
    )
    # On a channel of its own, the vote cannot match a call that another rank's test still makes.
    vote = Operation(Header("tests", "end of the test"), lambda _, votes: all(votes), as_new)
    try:
        return scheduler.run(vote)
    except (dpl.PeerError, dpl.MismatchError):  # some rank's test has ended in another way
        return False


def _forget_the_test(engine):
    """Resets what the engine remembers of a script: its counts, weight, loaders and passes."""
    engine.counters.collectives = engine.counters.bytes_sent = 0
    group.begin_session()
