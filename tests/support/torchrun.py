"""Starts the real torchrun, on this machine or on both of `hosts.TwoHosts`."""

import contextlib
import socket
import sys

import psutil

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_commands(counts, arguments, hosts=None):
    """One command for each host, with that many ranks on the CPU."""
    master = "n1" if hosts else "127.0.0.1"
    common = ["env", "CUDA_VISIBLE_DEVICES=", "OMP_NUM_THREADS=1", *TORCHRUN]
    common += [f"--nnodes={len(counts)}", f"--master-addr={master}", f"--master-port={free_port()}"]
    commands = [
        [*common, f"--node-rank={node}", f"--nproc-per-node={count}", *map(str, arguments)]
        for node, count in enumerate(counts)
    ]
    if hosts:
        return [hosts.command(f"n{node}", *argv) for node, argv in enumerate(commands, 1)]
    return commands


def kill_tree(process):
    """torchrun's workers outlive it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()
