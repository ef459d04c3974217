"""What setup.cfg cannot express: two source roots, and the C++ extension."""

from setuptools import find_packages, setup

ROOTS = ("plugin", "launcher")

setup(
    packages=[package for root in ROOTS for package in find_packages(root)],
    package_dir={"dpl": "plugin/dpl", "dpl_launcher": "launcher/dpl_launcher"},
)
