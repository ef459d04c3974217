"""The mpich wheel's libfabric must not stand in for the one that a plug-in of NCCL asks for."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RANK = """
    import ctypes, os, sys
    from dpl_launcher.runtime.mpi.start import start_mpi

    total = start_mpi().allreduce(1)
    os.write(1, b"%d %d\\n" % (total, ctypes.CDLL("./plugin.so").asked()))
"""
MAPS = "import dpl_launcher.runtime.mpi.start as m; m.start_mpi()"
MAPS += "; print(open('/proc/self/maps').read())"


@pytest.fixture
def site(tmp_path):
    """A libfabric of version 7, and a plug-in whose run path leads to it."""
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    for source, name, flags in (
        ("int fi_version(void) { return 7; }", "libfabric.so.1", ["-Wl,-soname,libfabric.so.1"]),
        (
            "int fi_version(void); int asked(void) { return fi_version(); }",
            "plugin.so",
            [f"-L{tmp_path}", "-l:libfabric.so.1", f"-Wl,-rpath,{tmp_path}"],
        ),
    ):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name, *flags]
        subprocess.run(command, input=source, text=True, check=True)


def test_a_plug_in_gets_the_sites_libfabric(anywhere, site):
    anywhere.write("rank.py", RANK)
    assert anywhere.run("--mpi", "bundled", *anywhere.ranks(2), "rank.py").out == "2 7\n" * 2


def test_also_under_the_wheels_own_mpiexec(local, site):
    local.write("rank.py", RANK)
    command = [Path(sys.executable).with_name("mpiexec"), "-n", 2, sys.executable, "rank.py"]
    assert local.spawn(command).finish().out == "2 7\n" * 2


def test_ucx_still_finds_its_modules(local):
    """That for InfiniBand lies beside this one, but loads only where there is libibverbs."""
    assert "/mpich/ucx/libuct_cma.so" in local.run("-np", 2, "python", "-c", MAPS).out


def test_whoever_puts_mpich_on_libfabric_gets_the_library_as_it_is(local):
    chosen = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    assert "/mpich/libfabric.so.1" in local.run("-np", 2, "python", "-c", MAPS, env=chosen).out
