"""An installed dpl trains from any folder, with its venv not activated."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BARE_ENVIRONMENT = {"PATH": "/usr/bin:/bin"}


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=300, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From the files that git has, through an sdist: so all three ways to install are covered."""
    folder = tmp_path_factory.mktemp("package")
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "source" / name)
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, folder / "source")
    return next(folder.glob("dpl-*.whl"))


@pytest.fixture(scope="module")
def installed(wheel):
    """A venv of its own, which borrows the dependencies so that nothing is downloaded."""
    prefix = wheel.parent / "my venv"
    venv.create(prefix)
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for file in metadata.files("mpich"):
        (packages / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file.locate(), os.path.normpath(packages / file))
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    run(*pip, "install", "--no-index", "--no-deps", "--ignore-installed", wheel)
    return prefix


def test_the_wheel_is_complete(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"dpl/py.typed", "dpl_launcher/py.typed", "dpl/comm/_native.abi3.so"} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    assert not any(name.startswith(("tests/", "horovod/")) for name in names)


def test_the_demo_trains_to_97_percent_from_another_folder(installed, tmp_path):
    where = "import importlib.util as u; print(u.find_spec('dpl').origin)"
    found = run(installed / "bin/python", "-c", where, cwd=tmp_path, env=BARE_ENVIRONMENT)
    assert found.stdout.startswith(str(installed))

    shutil.copy(ROOT / "examples/digits.py", tmp_path)
    command = installed / "bin/dpl-run", "-np", 2, "--cpu", "digits.py", "--epochs", 10
    result = run(*command, cwd=tmp_path, env=BARE_ENVIRONMENT)
    last = result.stdout.splitlines()[-1]
    accuracy = re.fullmatch(r"held-out accuracy (.*)%, [\d,]+ samples/s on 2 ranks", last)[1]
    assert float(accuracy) >= 97
    assert "100%" in result.stderr
