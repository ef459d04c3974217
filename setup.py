"""What setup.cfg cannot express: two source roots, and the C++ extension."""

from glob import glob

from setuptools import Extension, find_packages, setup

ROOTS = ("plugin", "launcher")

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
)

setup(
    packages=[package for root in ROOTS for package in find_packages(root)],
    package_dir={"dpl": "plugin/dpl", "dpl_launcher": "launcher/dpl_launcher"},
    ext_modules=[native],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
