"""Whatever torch.load would give comes back from dpl.load, though it goes piece by piece."""

import os
import zipfile
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dpl
from dpl.train.checkpoint import regions
from dpl.train.checkpoint.file_store import archive, reading
from dpl.train.transfer import buffers
from support.ranks import on_ranks

OWN = {"version": 3, "objects": [], "random": [{}]}


def all_kinds():
    base = torch.arange(600.0).view(20, 30)
    return {
        "sparse": base.to_sparse(),  # first, so that the file's first records are no plain tensors'
        "views": [base, base.T, base[3:9:2, 4], base[0].expand(3, 30), base[2, 2], base[:0]],
        "dtypes": [base.to(t) for t in (torch.bool, torch.bfloat16, torch.int64, torch.cdouble)],
        "float8": torch.ones(()).to(torch.float8_e4m3fn),
        "conjugate": (base * 1j).conj(),
        "parameter": nn.Parameter(base + 1),
        "leaf": (base + 2).requires_grad_(),
        "tied": (base, base.detach()),
    }


@on_ranks("3-shm", "2-mpi", slow=("1", "3-gloo", "2+1"))
@pytest.mark.parametrize("compressed", [False, True])
def test_every_kind_of_tensor_comes_back(compressed, tmp_path):
    path, expected = tmp_path / "run.pt", all_kinds()
    if compressed:
        del expected["float8"]  # torch cannot pickle it
    dpl.save(path, values=expected)
    if compressed and dpl.rank() == 0:
        with zipfile.ZipFile(path) as zipped:
            records = {name: zipped.read(name) for name in zipped.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
            for name, data in records.items():
                zipped.writestr(name, data)
    with mock.patch.object(buffers, "BUFFER_BYTES", 1000):
        loaded = dpl.load(path)["values"]
    if dpl.rank() == 0:
        os.truncate(path, 0)  # nothing may still be mapped
    assert_close(loaded, expected, rtol=0, atol=0, check_stride=True)
    assert type(loaded["parameter"]) is nn.Parameter and type(loaded["leaf"]) is torch.Tensor
    assert loaded["parameter"].requires_grad and loaded["leaf"].requires_grad
    assert compressed or loaded["tied"][0].data_ptr() == loaded["tied"][1].data_ptr()


def test_a_file_that_is_replaced_or_cut_while_it_is_read(tmp_path):
    path, out = tmp_path / "run.pt", torch.zeros(100_000)
    archive.write(path, {"dpl": OWN, "kinds": all_kinds(), "weights": torch.ones(100_000)})
    with path.open("r+b", buffering=0) as file:
        archive.write(path, {"dpl": OWN, "weights": torch.zeros(100_000)})
        opened = reading.CheckpointFile(path, file)
        stored = opened.outline(("weights",), opened.contents["weights"])
        weights = regions.Region(stored.source, stored.shape, stored.strides, stored.dtype)
        regions.read(file, weights, out)
        assert out.eq(1).all()
        file.truncate(weights.offset + 100)
        with pytest.raises(OSError, match=r"shrunk.*run\.pt"):
            regions.read(file, weights, out)


@on_ranks("3-shm")
def test_a_file_system_that_cannot_map(tmp_path):
    dpl.save(tmp_path / "run.pt", weights=torch.arange(5))
    refusal = RuntimeError("unable to mmap")
    with mock.patch.object(torch.UntypedStorage, "from_file", side_effect=refusal) as mapping:
        assert dpl.load(tmp_path / "run.pt")["weights"].tolist() == [0, 1, 2, 3, 4]
    assert mapping.called == (dpl.rank() == 0)


@on_ranks("3-shm")
def test_nothing_is_restored_if_the_last_tensor_is_damaged(tmp_path):
    path, model = tmp_path / "run.pt", nn.Linear(2, 2)
    dpl.save(path, model=model, last=torch.full([9], 0x41, dtype=torch.uint8))
    if dpl.rank() == 0:
        before, _, after = path.read_bytes().rpartition(b"A" * 9)
        path.write_bytes(before + b"AAAABAAAA" + after)
    nn.init.zeros_(model.weight)
    with pytest.raises(dpl.DplError, match="damaged"):
        dpl.load(path, model=model)
    assert not model.weight.any()
