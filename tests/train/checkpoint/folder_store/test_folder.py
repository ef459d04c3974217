"""Damaged checkpoints, other people's files, `keep`, and writes that fail."""

import contextlib
import errno
import json
import math
import os
import pickle
import resource
import shutil
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import dpl
from dpl.train.checkpoint.folder_store import finding, folder, storage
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
    checksum = folder.checksum_of(checkpoint / ".metadata")._asdict()
    edit_manifest(checkpoint, lambda manifest: manifest["files"].update({".metadata": checksum}))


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
def test_with_no_whole_checkpoint_or_a_newer_format_load_raises(tmp_path):
    run, _ = saved(tmp_path, 1)
    if dpl.rank() == 0:
        flip_a_bit(tmp_path / "checkpoint_000001" / "__0_0.distcp")
        (tmp_path / "checkpoint_000002").symlink_to("not mounted")
    with pytest.raises(dpl.DplError, match=r"none can be .*a link to nothing; nor .*has changed"):
        run.load()
    if dpl.rank() == 0:
        edit_manifest(tmp_path / "checkpoint_000001", lambda manifest: manifest.update(version=3))
    with pytest.raises(dpl.DplError, match="has format 3, and this dpl reads up to 2"):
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
    saved(path, 8, 9, keep=2)  # a later job, which has never tried to load the damaged one
    assert names_in(path) == [*checkpoints(1, 2, 3, 6, 8, 9), "notes.txt"]


@on_ranks("2-shm")
def test_weights_that_are_not_finite_push_out_no_good_checkpoint(tmp_path):
    run, _ = saved(tmp_path, 1, 2, math.inf, math.nan, -math.inf, keep=2)
    assert names_in(tmp_path) == checkpoints(1, 2, 4, 5)
    with warned_once(r"not finite. Those of \S+_000002 are"):
        assert run.load() == {"step": -math.inf}
    saved(tmp_path, 6, 7, keep=2)
    assert names_in(tmp_path) == checkpoints(6, 7)


@on_ranks("2-shm")
def test_the_path_of_one_checkpoint_loads_that_one(tmp_path):
    saved(tmp_path, 1, 2)
    if dpl.rank() == 0:
        shutil.copytree(tmp_path / "checkpoint_000001", tmp_path / "best")
    for path in tmp_path / "checkpoint_000001", tmp_path / "best":
        run, model = saved(path)
        assert run.load() == dpl.load(path) == {"step": 1}
        assert model.weight.unique().tolist() == [1]
        with pytest.raises(ValueError, match="is one checkpoint"):
            run.save()
    with pytest.raises(FileNotFoundError, match="checkpoint_000003"):
        saved(tmp_path / "checkpoint_000003")


@on_ranks("2-shm")
def test_every_file_is_synced_whole_before_the_rename(tmp_path):
    sizes, fsync = {}, os.fsync

    def noting(descriptor):
        if not (tmp_path / "checkpoint_000001").exists():
            sizes[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size
        fsync(descriptor)

    with mock.patch.object(os, "fsync", noting):
        saved(tmp_path, 1)
    synced = {inode: size for each in dpl.allgather_object(sizes) for inode, size in each.items()}
    files = [file.stat() for file in (tmp_path / "checkpoint_000001").iterdir()]
    assert len(files) == 4 and all(synced[each.st_ino] == each.st_size for each in files)


@on_ranks("2-shm")
@pytest.mark.parametrize("moment", ["_opened", "FolderCheckpoint"])
def test_a_job_loads_a_whole_checkpoint_while_another_saves_and_prunes(moment, tmp_path):
    """The other saves after the listing, and after the checks. Locks hold within a process too."""
    writer, _ = saved(tmp_path, 1, keep=1)
    reader, model = saved(tmp_path)
    original, steps = getattr(finding, moment), [2]

    def after_a_save(*arguments):
        if steps:
            writer.save(step=steps.pop())
            writer.wait()
        return original(*arguments)

    with mock.patch.object(finding, moment, after_a_save):
        assert reader.load() == {"step": 2 if moment == "_opened" else 1}
    assert model.weight.unique().tolist() == [1]
    writer.save(step=3)
    writer.wait()
    assert names_in(tmp_path) == checkpoints(3)


@on_ranks("2-shm")
def test_a_second_writer_spares_a_save_that_is_under_way(tmp_path):
    (first, _), may_write, write = saved(tmp_path), threading.Event(), storage.write
    is_waiting = threading.Event()

    def write_later(*arguments):
        is_waiting.set()
        return may_write.wait() and write(*arguments)

    with mock.patch.object(storage, "write", write_later):
        first.save(step=1)
        is_waiting.wait()
    saved(tmp_path, 2)
    may_write.set()
    assert first.load() == {"step": 1}
    assert dpl.load(tmp_path / "checkpoint_000001") == {"step": 2}
    assert names_in(tmp_path) == checkpoints(1, 2)


@on_ranks("2-shm")
def test_a_folder_is_shared_though_a_cache_says_that_it_is_absent(tmp_path):
    """As on NFS, only an attempt to create a name reaches the server."""
    lstat = os.lstat

    def cached(path, **options):
        if dpl.rank() and str(path).startswith(str(tmp_path / "run")):
            raise FileNotFoundError(path)
        return lstat(path, **options)

    with mock.patch.object(os, "lstat", cached):
        dpl.Checkpointer(tmp_path / "run")
    assert names_in(tmp_path / "run") == []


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


@on_ranks("2-shm")
def test_a_file_that_one_rank_cannot_read_is_an_os_error_on_all(tmp_path):
    run, _ = saved(tmp_path, 1)
    denied = mock.patch.object(folder, "checksum_of", side_effect=OSError(errno.EACCES, "denied"))
    with denied if dpl.rank() else contextlib.nullcontext(), pytest.raises(PermissionError):
        run.load()
    assert run.load() == {"step": 1}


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
        from dpl.train.checkpoint.folder_store import storage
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
