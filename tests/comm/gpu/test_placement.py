"""Each rank takes a GPU of its own, and NCCL is used only where all ranks have it."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import dpl
from dpl.comm import cuda
from dpl.comm.gpu import nccl_library, placement
from dpl.comm.gpu.placement import GpuInfo
from support.double import libnccl, runtime
from support.modules import replacing_modules
from support.ranks import on_ranks
from support.told import warned_once


def gpus_of(monkeypatch, visible, hosts):
    """`visible[rank]` lists the GPUs that the rank sees."""
    infos = []
    for rank, uuids in enumerate(visible):
        api = SimpleNamespace(
            is_available=lambda uuids=uuids: bool(uuids),
            device_count=lambda uuids=uuids: len(uuids),
            get_device_properties=lambda number, uuids=uuids: SimpleNamespace(uuid=uuids[number]),
        )
        monkeypatch.setattr(cuda, "api", api)
        job = SimpleNamespace(local_rank=hosts[:rank].count(hosts[rank]))
        infos.append(placement.probe_gpu(job, wants_nccl=False))
    names = [f"node{host}" for host in hosts]
    placement.refuse_sharing(infos, SimpleNamespace(hosts=hosts, host_names=names))
    return [info.number for info in infos]


def test_ranks_take_their_local_rank_or_their_only_gpu(monkeypatch):
    assert gpus_of(monkeypatch, ["abc", "abc", "de", "de"], [0, 0, 2, 2]) == [0, 1, 0, 1]
    assert gpus_of(monkeypatch, ["a", "b", "c"], [0, 0, 0]) == [0, 0, 0]
    assert gpus_of(monkeypatch, ["", ""], [0, 0]) == [None, None]


@pytest.mark.parametrize("visible", [["ab"] * 3, ["a", "b", "a"], ["ab", "ab", "bca"]])
def test_sharing_is_refused_by_name(monkeypatch, visible):
    words = (
        r"ranks 0, 2 would share GPU a on node0, which has 3 ranks .* [12] GPU.*--cpu.*--share-gpus"
    )
    with pytest.raises(dpl.DplError, match=words):
        gpus_of(monkeypatch, visible, [0, 0, 0])


def test_under_share_gpus_the_ranks_go_round_the_gpus(monkeypatch):
    monkeypatch.setenv("DPL_SHARE_GPUS", "1")
    assert gpus_of(monkeypatch, ["ab"] * 3 + ["c"] * 2, [0, 0, 0, 3, 3]) == [0, 1, 0, 0, 0]


def test_different_versions_of_nccl_are_an_obstacle():
    infos = [GpuInfo(0, uuid, 1, version, "") for uuid, version in [("a", "2.1.0"), ("b", "2.2.0")]]
    assert "rank 1: NCCL 2.2.0" in placement.obstacle_to_nccl(infos)
    assert placement.obstacle_to_nccl(infos[:1]) is None


def cupy_with(version="14.0.0", available=True):
    nccl = SimpleNamespace(available=available)
    return {"cupy": SimpleNamespace(__version__=version), "cupy.cuda": SimpleNamespace(nccl=nccl)}


@pytest.mark.parametrize(
    ("modules", "variables", "words"),
    [
        ({"cupy": None}, {}, r"not installed; run pip install cupy-cuda13x"),
        (cupy_with(version="13.6.0"), {}, "13.6.0 is too old"),
        (cupy_with(available=False), {}, "no libnccl.so.2; run pip install nvidia-nccl-cu13"),
        (cupy_with(), {"NCCL_COMM_BLOCKING": "0"}, "unset it"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, modules, variables, words):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with (
        replacing_modules(modules),
        mock.patch.dict(os.environ, variables),
        pytest.raises(nccl_library.NcclUnavailable, match=words),
    ):
        nccl_library.load()


@on_ranks("3-sim")
def test_all_ranks_refuse_a_shared_gpu():
    dpl.shutdown()
    shared = SimpleNamespace(uuid=f"GPU-{min(1, int(os.environ['RANK']))}")
    with (
        mock.patch.object(runtime, "get_device_properties", lambda _: shared),
        pytest.raises(dpl.DplError, match="ranks 1, 2 would share GPU GPU-1"),
    ):
        dpl.init()


@on_ranks("3-sim")
def test_without_cupy_on_one_rank_all_go_through_the_host_after_one_warning():
    rank = dpl.rank()
    dpl.shutdown()
    with replacing_modules({"cupy": None} if rank == 2 else {}):
        with pytest.raises(dpl.DplError, match=r"(?s)'nccl' is not available.*rank 2: CuPy"):
            dpl.init("nccl")
        with pytest.raises(dpl.DplError, match="through host memory"):  # the tests are strict
            dpl.init()
        with warned_once(r"(?s)through host memory.*pip install"):
            dpl.init()
            assert dpl.allreduce(torch.ones(1, device=dpl.device())).item() == 3
    assert dpl.stats()["backend"] == "shm"
    assert not libnccl.comms


@on_ranks("3-sim", "2-gpu")
def test_nccl_is_the_default_and_the_device_is_current():
    dpl.shutdown()
    with mock.patch.object(cuda.api, "set_device", wraps=cuda.api.set_device) as set_device:
        dpl.init()
    assert dpl.stats()["backend"] == "nccl"
    assert dpl.device().type == cuda.DEVICE_TYPE
    set_device.assert_called_with(dpl.device())
