"""The extension from other compilers, which scripts/test-release installs to run this file."""

import os
import platform
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.wheels import ROOT, build, install, run

ENVS = ROOT / ".envs"
COMPILERS = {"gcc8": f"{platform.machine()}-conda-linux-gnu-g++", "clang": "clang++"}

# test_kernels.py cannot say how a norm is rounded, or which NaN comes out. Builds must agree.
FINGERPRINT = """
import torch
from dpl.comm import _native, kernels

torch.manual_seed(0)
for name in _native.instruction_sets():
    _native.use_instruction_set(name)
    for dtype, code in kernels.TYPE_CODES.items():
        for op in kernels.OP_CODES.values():
            a, b = torch.randint(256, [2, 80_008], dtype=torch.uint8)
            _native.combine(code, op, a.data_ptr(), b.data_ptr(), b.nbytes)
            print(name, dtype, op, kernels.checksums([b]))
    for dtype in kernels.FLOATS:
        values = torch.randn(100_003).to(dtype)
        kernels.scale([values], 1 / 3)
        print(name, dtype, kernels.checksums([values]), kernels.squared_norms([values]))
"""

COUNTS_NONE = """
import sys
from dpl.comm import _native

name, before = _native.instruction_set(), sys.getrefcount(None)
for _ in range(1000):
    _native.use_instruction_set(name)
print(before - sys.getrefcount(None))
"""


@pytest.fixture(scope="module")
def manylinux():
    return Path(os.environ["MANYLINUX_WHEEL"])


@pytest.fixture(scope="module", params=[*COMPILERS, "manylinux"])
def python(request, tmp_path_factory):
    """One that has that build installed."""
    if request.param == "manylinux":
        wheel = request.getfixturevalue("manylinux")
    else:
        tools = ENVS / request.param / "bin"
        compiler = str(tools / COMPILERS[request.param])
        wheel = build(tmp_path_factory.mktemp(request.param), tools / "python", CXX=compiler)
    return install(wheel) / "bin/python"


def test_the_kernels_pass_their_tests(python):
    run(python, "-m", "pytest", "tests/comm/test_kernels.py", cwd=ROOT)


def test_the_bits_are_those_of_the_usual_build(python):
    theirs, usual = (run(each, "-c", FINGERPRINT).stdout for each in (python, sys.executable))
    assert "baseline" in usual and theirs == usual


def test_a_build_from_a_later_python_counts_its_references_to_none(python):
    """Python 3.11 aborts once they are used up."""
    assert int(run(python, "-c", COUNTS_NONE).stdout) < 100


def test_the_manylinux_wheel_needs_only_glibc_2_17_and_shares_no_symbols(manylinux, tmp_path):
    assert "-cp311-abi3-" in manylinux.name
    response = run(ENVS / "wheel/bin/auditwheel", "show", manylinux).stdout
    assert f'tag: "manylinux_2_17_{platform.machine()}"' in " ".join(response.split())
    library = zipfile.ZipFile(manylinux).extract("dpl/comm/_native.abi3.so", tmp_path)
    assert run(ENVS / "wheel/bin/patchelf", "--print-rpath", library).stdout.strip() == ""
    exported = run("nm", "--dynamic", "--defined-only", "-j", library).stdout.split()
    assert exported == ["PyInit__native"]


def test_the_sources_compile_for_macos(tmp_path):
    """Against macOS's own headers, which zig carries. Python's are those of this machine."""
    compiler = [ENVS / "zig/bin/zig", "c++", "--target=aarch64-macos", "-std=c++17", "-O0", "-c"]
    python = ["-DPy_LIMITED_API=0x030B0000", "-I", sysconfig.get_path("include")]
    for source in (ROOT / "csrc").glob("*.cpp"):
        run(*compiler, *python, source, "-o", tmp_path / "out.o")
        assert (tmp_path / "out.o").read_bytes().startswith(b"\xcf\xfa\xed\xfe")  # Mach-O
