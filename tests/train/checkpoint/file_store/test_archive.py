import argparse
import errno
import io
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import dpl
from dpl.train.checkpoint.file_store import archive

OWN = {"version": 1, "objects": [], "random": [{}]}


def write(path, **values):
    archive.write(path, {"dpl": OWN, **values})


def read(data):
    archive.check(Path("file"), io.BytesIO(data))
    return archive.parse(Path("file"), io.BytesIO(data), set())


@pytest.fixture(params=["unnamed", "named"])
def path(request, tmp_path, monkeypatch):
    """A checkpoint, on a file system with and without unnamed temporary files."""
    if request.param == "named":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # as on kernels that lack it
    write(tmp_path / "run.pt", step=1)
    return tmp_path / "run.pt"


def assert_untouched(path):
    assert read(path.read_bytes())["step"] == 1
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_keeps_the_earlier_file(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in 0, 5000, 400_200:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match=r"cannot save.*run\.pt") as caught:
                write(path, step=2, weights=torch.ones(100_000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert_untouched(path)


def test_a_full_disk_keeps_the_earlier_file(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=64k", "none", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("no permission to mount a small file system")
    try:
        write(tmp_path / "run.pt", step=1)
        with pytest.raises(OSError, match="No space left"):
            write(tmp_path / "run.pt", step=2, weights=torch.ones(100_000))
        assert_untouched(tmp_path / "run.pt")
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_kill_keeps_the_earlier_file_and_the_next_write_tidies_up(path, call):
    if (child := os.fork()) == 0:
        try:
            setattr(os, call, lambda *_: signal.raise_signal(signal.SIGKILL))
            write(path, step=2)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert read(path.read_bytes())["step"] == 1
    write(path, step=1)
    assert_untouched(path)


def test_values_that_would_not_load_are_refused(path):
    for value, culprit in (argparse.Namespace(), "argparse.Namespace"), ([lambda: 1], "lambda"):
        with pytest.raises(dpl.DplError, match=f"cannot save 'options'.*{culprit}"):
            write(path, step=2, options=value)
        assert_untouched(path)


def test_links_modes_folders_and_long_names(path):
    path.chmod(0o600)
    link = path.with_name("latest.pt")
    link.symlink_to(path.name)
    write(link, step=2)
    assert link.is_symlink()
    assert (read(path.read_bytes())["step"], path.stat().st_mode & 0o777) == (2, 0o600)
    deep = path.parent / "new" / "folder" / ("é" * 127)
    write(deep, step=3)
    assert read(deep.read_bytes())["step"] == 3
    os.mkfifo(pipe := path.with_name("pipe"))
    for special in pipe, path.parent:
        with pytest.raises(OSError, match="not a regular file"):
            write(special)


def test_no_damaged_byte_goes_unnoticed(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        write(tmp_path / "run.pt", step=7, weights=torch.arange(9.0))
    whole, refused = (tmp_path / "run.pt").read_bytes(), 0
    for place in range(len(whole)):
        try:
            contents = read(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        except dpl.DplError:
            refused += 1
        else:  # padding, or a field that nothing reads
            assert contents.pop("weights").tolist() == list(range(9))
            assert contents == {"dpl": OWN, "step": 7}
    assert 0 < refused < len(whole)
    for length in range(0, len(whole), 97):
        with pytest.raises(dpl.DplError, match="damaged"):
            read(whole[:length])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"dpl": {"version": 5}}, "format 5.*upgrade"),
        ({"dpl": {"version": 1}}, "incomplete"),
        ({"weight": torch.ones(1)}, "not written by dpl.save"),
        (torch.ones(1), "not written by dpl.save"),
        ({"dpl": OWN, "options": argparse.Namespace()}, "not safe to load"),
    ],
)
def test_other_files(contents, message):
    torch.save(contents, data := io.BytesIO())
    with pytest.raises(dpl.DplError, match=message):
        read(data.getvalue())
