"""Prints the listening sockets of this host while MPI runs, and what `ss` knows of them."""

import subprocess

from dpl_launcher.runtime.mpi.start import start_mpi

world = start_mpi()
assert world.allreduce(1) == world.size
if world.rank == 0:
    subprocess.run(["ss", "--no-header", "--listening", "-ntup"], check=True)
world.barrier()
