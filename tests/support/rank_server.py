"""One rank of a job that tests share: it runs the bodies that ranks.py sends it."""

import contextlib
import gc
import importlib.util
import multiprocessing
import os
import socket
import sys
import traceback
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import cloudpickle
import pytest
import torch

import dpl
from dpl.train.draws.seeds import LoaderCount
from dpl.train.draws.switch import switch
from support import double
from support.engines import FreshEngines, KeptEngine


@cache
def _module_at(path):
    spec = importlib.util.spec_from_file_location(f"on_ranks_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run_test(engines, path, name, backend, fresh, arguments):
    environment = dict(os.environ)
    os.environ["DPL_STRICT"] = "1"  # so every test also shows that a right script gets no warning
    try:
        with engines.for_test(backend, fresh):
            torch.manual_seed(0)
            switch.loader_count = LoaderCount()  # or earlier tests would change the loaders' orders
            getattr(_module_at(path), name)(**arguments)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except dpl.PeerError:
        return "follows", traceback.format_exc()
    except (Exception, pytest.fail.Exception):
        return "failed", traceback.format_exc()
    finally:
        os.environ.clear()
        os.environ.update(environment)
        sys.stdout.flush()
    return "passed", ""


def _serve(folder, hardware):
    # A loader's workers could not import a test's module, and Python 3.14 no longer forks them.
    multiprocessing.set_start_method("fork")
    if hardware.endswith("sim"):
        double.install(folder)
    dpl.init()
    rank = dpl.rank()
    dpl.shutdown()
    engines = KeptEngine() if hardware.startswith("gpu") else FreshEngines()
    gc.freeze()  # torch's many objects would make each collection slow
    gc.set_threshold(700)  # as in a user's script, whatever quick_gc.pth has set
    frozen_modules = len(sys.modules)
    with socket.socket(socket.AF_UNIX) as client, contextlib.chdir(folder):
        client.connect("socket")
        tester = Connection(client.detach())
    with contextlib.suppress(EOFError):
        while True:
            outcome, text = _run_test(engines, *cloudpickle.loads(tester.recv_bytes()))
            if hardware.endswith("sim") and (faults := double.take_faults()):
                outcome, text = "failed", "\n".join([text, *faults])
            tester.send((rank, outcome, text))
            gc.collect()
            if len(sys.modules) > frozen_modules + 100:  # an optimizer imports the compiler
                gc.freeze()
                frozen_modules = len(sys.modules)
    dpl.shutdown()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
