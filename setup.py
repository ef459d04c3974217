"""What setup.cfg cannot express: two source roots, the extension, a .pth file and conda's MPI."""

import os
import runpy
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py
from setuptools.config.setupcfg import read_configuration

ROOTS = ("plugin", "launcher")
HOROVOD_PATH = "dpl_launcher/horovod_path"
CONDAS_MPIS = ("mpich", "openmpi", "mvapich", "impi_rt")

# pip asks for dist_info first, so it stops before it has downloaded torch. An sdist needs none.
if {"dist_info", "bdist_wheel", "editable_wheel", "build_ext"} & set(sys.argv):
    os.environ["CXX"] = runpy.run_path("csrc/compiler.py")["find_compiler"]()


class BuildWithHorovodPath(build_py):
    """The .pth file names one folder, and runs no code when Python starts."""

    def run(self):
        super().run()
        target, folder = self.build_lib, HOROVOD_PATH
        if self.editable_mode:
            target = self.get_finalized_command("install").install_lib
            folder = Path("launcher", HOROVOD_PATH).resolve()
        Path(target, "dpl-horovod.pth").write_text(f"{folder}\n")


def requirements() -> list[str]:
    """pip cannot see an MPI from conda, and would put MPICH's mpiexec and mpicc in its place."""
    records = Path(sys.prefix, "conda-meta")
    has_mpi = any(any(records.glob(f"{name}-[0-9]*.json")) for name in CONDAS_MPIS)
    listed = read_configuration("setup.cfg")["options"]["install_requires"]
    return [each for each in listed if not (has_mpi and each.startswith("mpich"))]


native = Extension(
    "dpl.comm._native",
    sources=sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/*.h")),
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # A fused multiply-add rounds once where two instructions round twice, and not every processor
    # has one: contraction would make results depend on the host.
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden"],
    extra_link_args=["-pthread", "-ldl"],  # libraries of their own before glibc 2.34
)

setup(
    packages=[
        *(package for root in ROOTS for package in find_packages(root)),
        HOROVOD_PATH.replace("/", "."),
    ],
    package_dir={"dpl": "plugin/dpl", "dpl_launcher": "launcher/dpl_launcher"},
    install_requires=requirements(),
    cmdclass={"build_py": BuildWithHorovodPath},
    ext_modules=[native],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
