"""Prints one JSON line: where this rank is, and what it was given."""

import json
import os
import sys

from dpl_launcher.runtime.mpi.start import start_mpi

world = start_mpi()
facts = {
    "rank": world.rank if world else 0,
    "sum": world.allreduce(1) if world else 1,
    "vendor": sys.modules["mpi4py.MPI"].get_vendor() if world else None,
    "host": os.uname().nodename,
    "argv": sys.argv[1:],
    "cwd": os.getcwd(),
    "cpus": sorted(os.sched_getaffinity(0)),
    "env": dict(os.environ),
}
if "--brief" in sys.argv:  # other launchers mix long lines
    del facts["env"], facts["cwd"]
os.write(1, json.dumps(facts).encode() + b"\n")
