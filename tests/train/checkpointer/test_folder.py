"""Damaged checkpoints, other people's files, `keep`, and writes that fail."""

import contextlib
import errno
import json
import os
import pickle
import resource
import subprocess
import sys

import pytest
import torch
from torch import nn

import dpl
from dpl.train.checkpointer import folder
from support.hosts import DPL_RUN
from support.ranks import on_ranks
from support.resumable import checkpoints, names_in
from support.told import warned_once


def saved(path, *steps, **options):
    model = nn.Linear(100, 100)
    run = dpl.Checkpointer(path, model=model, **options)
    for step in steps:
        nn.init.constant_(model.weight, step)
        nn.init.constant_(model.bias, step)
        run.save(step=step)
    run.wait()
    return run, model


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit_manifest(checkpoint, edit):
    manifest = json.loads((checkpoint / "dpl.json").read_text())
    edit(manifest)
    (checkpoint / "dpl.json").write_text(json.dumps(manifest))


def plant_code(checkpoint):
    """With the right checksum, as somebody who means harm would give it."""

    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(checkpoint.parent / "harm"),)

    (checkpoint / ".metadata").write_bytes(pickle.dumps(Harmful()))
    seal = folder.seal_of(checkpoint / ".metadata")._asdict()
    edit_manifest(checkpoint, lambda manifest: manifest["files"].update({".metadata": seal}))


DAMAGE = {
    "__0_0.distcp has changed": lambda at: flip_a_bit(at / "__0_0.distcp"),
    "__1_0.distcp has changed": lambda at: flip_a_bit(at / "__1_0.distcp"),
    "__1_0.distcp has 9 bytes": lambda at: os.truncate(at / "__1_0.distcp", 9),
    "__1_0.distcp is missing": lambda at: os.remove(at / "__1_0.distcp"),
    ".metadata has changed": lambda at: flip_a_bit(at / ".metadata"),
    "it has no dpl.json": lambda at: os.remove(at / "dpl.json"),
    "its dpl.json cannot be understood": lambda at: (at / "dpl.json").write_text("[1"),
    "its dpl.json lists other files": lambda at: edit_manifest(
        at, lambda manifest: manifest["files"].update({"../notes": {"size": 0, "crc32": 0}})
    ),
    "__1_0.distcp is not among its files": lambda at: edit_manifest(
        at, lambda manifest: manifest["files"].pop("__1_0.distcp")
    ),
    "its .metadata cannot be used: it names posix.mkdir, which is not safe": plant_code,
}


@on_ranks("2-shm")
def test_load_passes_over_damaged_checkpoints_and_says_why(tmp_path):
    for number, (why, damage) in enumerate(DAMAGE.items()):
        run, model = saved(path := tmp_path / str(number), 1, 2)
        if dpl.rank() == 0:
            damage(path / "checkpoint_000002")
        with warned_once(f"loads checkpoint_000001 .* passes over checkpoint_000002, as {why}"):
            assert run.load() == {"step": 1}
        assert model.weight.unique().tolist() == [1]
        assert names_in(path) == checkpoints(1, 2)


@on_ranks("2-shm")
def test_with_no_whole_checkpoint_load_says_so_and_a_newer_format_raises(tmp_path):
    run, _ = saved(tmp_path, 1)
    if dpl.rank() == 0:
        flip_a_bit(tmp_path / "checkpoint_000001" / "__0_0.distcp")
    with warned_once("finds no whole checkpoint"):
        assert run.load() == {}
    if dpl.rank() == 0:
        edit_manifest(tmp_path / "checkpoint_000001", lambda manifest: manifest.update(version=2))
    with pytest.raises(dpl.DplError, match="has format 2, and this dpl reads up to 1"):
        run.load()


@on_ranks("2-shm")
def test_keep_spares_good_checkpoints_and_all_that_dpl_did_not_write(tmp_path):
    saved(elsewhere := tmp_path / "elsewhere", 0)
    path = tmp_path / "run"
    if dpl.rank() == 0:
        (path / "checkpoint_000002").mkdir(parents=True)
        (path / "checkpoint_000001").symlink_to(elsewhere / "checkpoint_000001")
        (path / "checkpoint_000002" / "__0_0.distcp").touch()
        (path / "notes.txt").touch()
    saved(path, 3, 4, 5, 6)
    if dpl.rank() == 0:
        (path / "checkpoint_000003" / "samples.txt").touch()
        flip_a_bit(path / "checkpoint_000006" / "__0_0.distcp")
    run, _ = saved(path, keep=2)
    with warned_once("passes over checkpoint_000006"):
        run.load()
    run.save(step=7)
    run.wait()
    assert names_in(path) == [*checkpoints(1, 2, 3, 5, 6, 7), "notes.txt"]
    assert names_in(path / "checkpoint_000002") == ["__0_0.distcp"]
    assert names_in(path / "checkpoint_000003") == ["samples.txt"]
    assert saved(elsewhere)[0].load() == {"step": 0}
    run.save(step=8)
    run.wait()
    assert names_in(path) == [*checkpoints(1, 2, 3, 7, 8), "notes.txt"]


@contextlib.contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_ranks("2-shm")
@pytest.mark.parametrize("victim", [0, 1])
def test_a_failed_write_is_raised_on_all_ranks_by_the_next_call(victim, tmp_path):
    run, _ = saved(tmp_path, 1, keep=1)
    with files_limited_to(5000) if dpl.rank() == victim else contextlib.nullcontext():
        run.save(step=2)
        with pytest.raises(OSError, match=r"cannot save .*checkpoint_000002") as caught:
            run.save(step=3)
    assert caught.value.errno == errno.EFBIG
    assert names_in(tmp_path) == checkpoints(1)
    assert run.load() == {"step": 1}
    run.save(step=4)
    assert run.load() == {"step": 4}
    assert names_in(tmp_path) == checkpoints(2)


FILLING = """
import errno, os, sys, torch, dpl
dpl.init()
torch.manual_seed(0)
model = torch.nn.Linear(500, 500)
run = dpl.Checkpointer(sys.argv[1], keep=1, model=model)
run.save(step=1)
run.wait()
before, failures = model.weight.clone(), 0
for free in range(0, 1_200_000, 24 << 10):  # so the disk fills at every stage of a save
    if dpl.rank() == 0:
        with open(sys.argv[1] + "/ballast", "wb") as ballast:
            room = os.statvfs(sys.argv[1])
            ballast.write(bytes(max(0, room.f_bavail * room.f_frsize - free)))
    run.save(step=2)
    try:
        run.wait()
        break
    except OSError as error:
        assert error.errno == errno.ENOSPC
        failures += 1
    torch.nn.init.zeros_(model.weight)
    assert dpl.Checkpointer(sys.argv[1], model=model).load() == {"step": 1}
    assert torch.equal(model.weight, before)
assert failures > 40 and run.load() == {"step": 2}
print("filled")
run.save(step=3, more=torch.zeros(2_000_000))
"""


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_and_fails_the_job_at_its_exit(tmp_path):
    small_disk = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs -o size=4m tmpfs "$0"; exec "$@"']
    if subprocess.run([*small_disk, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    command = [DPL_RUN, "-np", "2", "--cpu", "--timeout", "100", sys.executable, "-c", FILLING]
    job = subprocess.run(
        [*small_disk, tmp_path, *command, tmp_path], capture_output=True, text=True
    )
    assert job.stdout == "filled\n" * 2, job.stderr
    assert job.returncode == 1
    assert "No space left on device" in job.stderr.partition("dpl-run: ")[2]


@pytest.mark.slow
def test_the_end_of_a_job_waits_for_its_last_checkpoint(tmp_path):
    program = """if True:
        import sys, time, torch, dpl
        from dpl.train.checkpointer import storage
        dpl.init()
        write = storage.write
        storage.write = lambda *args: time.sleep(dpl.rank()) or write(*args)
        dpl.Checkpointer(sys.argv[1]).save(last=torch.ones(3))
    """
    command = [DPL_RUN, "-np", "2", "--cpu", "--timeout", "100", sys.executable, "-c", program]
    subprocess.run([*command, tmp_path], check=True)
    dpl.init()
    try:
        assert torch.equal(dpl.Checkpointer(tmp_path).load()["last"], torch.ones(3))
    finally:
        dpl.shutdown()
