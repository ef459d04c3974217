"""Sends the tests marked by `ranks.on_ranks` to the ranks of shared jobs, one job at a time."""

import inspect
import signal
from pathlib import Path

import pytest

from support.ranks import Jobs, as_parameters, resolve

_MARKS = (
    "slow: left out by scripts/test, unless it is given another -m",
    "further_setup: slow for its set-up; see tests/support/ranks.py",
    "release: repeats another test at a larger size or in a like setting, so CI leaves it out",
    "real_gpus: a set-up on real GPUs; see tests/support/ranks.py",
    "beyond_mocks: of real_gpus, what only a GPU can show; scripts/gpu-check runs these first",
    "staged: a set-up whose GPU tensors go through host memory, without NCCL",
    "fresh_engine: shares no engine with other tests; see tests/support/engines.py",
    "on_ranks(*setups, slow): run on every rank; see tests/support/ranks.py",
    "uses_jobs(*setups): calls `jobs.run` itself, on these set-ups",
)
# Their tests on NCCL depend on what real kernels, a real NCCL or the driver do.
_BEYOND_MOCKS = (
    "hardware",
    "comm/test_collectives.py",
    "comm/gpu/test_capture.py",
    "comm/gpu/test_fork.py",
    "comm/gpu/test_killed_rank.py",
)
# Each worker would make these again.
_COSTLY_FIXTURES = {"wheel", "one_process", "python", "control_plane"}
_LAST_USER_OF = pytest.StashKey[set]()


def pytest_configure(config):
    for line in _MARKS:
        config.addinivalue_line("markers", line)
    # A run that a shell has put in the background ignores SIGINT, and its jobs would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("on_ranks"):
        metafunc.parametrize(
            "rank_setup", as_parameters(*marker.args, **marker.kwargs), indirect=True
        )


def _setups_of(item):
    if item.get_closest_marker("on_ranks"):
        return [item.callspec.params["rank_setup"]]
    marker = item.get_closest_marker("uses_jobs")
    return marker.args if marker else ()


def _is_beyond_mocks(item):
    listed = any(item.path.is_relative_to(Path(__file__).parent / each) for each in _BEYOND_MOCKS)
    marks = {mark.name for mark in item.iter_markers()}
    return listed and "real_gpus" in marks and "staged" not in marks


def pytest_itemcollected(item):
    # One worker feeds the shared jobs. The other tests go singly to whichever is free, so that no
    # long file is left to one worker at the end.
    if _setups_of(item):
        item.add_marker(pytest.mark.xdist_group("shared"))
    elif not _COSTLY_FIXTURES.isdisjoint(item.fixturenames):
        item.add_marker(pytest.mark.xdist_group(item.path.stem))
    if _is_beyond_mocks(item):
        item.add_marker(pytest.mark.beyond_mocks)


@pytest.hookimpl(trylast=True)  # after -m and -k have made their choice
def pytest_collection_modifyitems(items):
    """Puts the tests of each job together, so that it can end before the next one starts."""
    needs = {item: sorted({resolve(s)[:2] for s in _setups_of(item)}) for item in items}
    # Within a job on GPUs, those of each backend too, since a change of backend ends the engine.
    items.sort(key=lambda item: bool(item.get_closest_marker("staged")))
    # Larger jobs first: scripts/gpu-check wants its longest tests last, and those have 2 ranks.
    items.sort(key=lambda item: (not needs[item], needs[item]), reverse=True)
    last_users = {key: item for item in items for key in needs[item]}
    for key, item in last_users.items():
        item.stash.setdefault(_LAST_USER_OF, set()).add(key)


@pytest.fixture(autouse=True)
def rank_setup(request, jobs):
    yield getattr(request, "param", None)
    jobs.close(request.node.stash.get(_LAST_USER_OF, ()))


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    jobs = Jobs(tmp_path_factory)
    yield jobs
    jobs.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("on_ranks"):
        return None
    given = pyfuncitem.funcargs
    arguments = {name: given[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    fresh = bool(pyfuncitem.get_closest_marker("fresh_engine"))
    body = pyfuncitem.path, pyfuncitem.originalname
    given["jobs"].run(given["rank_setup"], *body, arguments, fresh)
    return True
