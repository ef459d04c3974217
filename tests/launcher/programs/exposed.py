"""Runs the given job, whose program is this file, and says where a secret or HF_TOKEN showed.

It records the test hosts' own link meanwhile. Each rank notes the secret, from its agent's
environment, and all command lines.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from dpl_launcher.ipc import secret
from dpl_launcher.runtime.mpi.start import start_mpi

ALL_PROTOCOLS = socket.htons(3)


def as_rank():
    world = start_mpi()
    assert len(set(world.allgather(os.environ.get("HF_TOKEN") is None))) == 1
    given = psutil.Process().parent().environ()
    key = secret.read(given.get("DPL_CARRIED_SECRET", given["DPL_SECRET"]))
    Path(f"secret-{world.rank}").write_text(key.hex())
    lines = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    Path(f"commands-{world.rank}").write_text("\n".join(lines))
    world.barrier()


def record_link(argv):
    packets = b""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, ALL_PROTOCOLS) as link:
        with contextlib.suppress(OSError):
            link.setsockopt(socket.SOL_SOCKET, 33, 1 << 24)  # SO_RCVBUFFORCE, so that none is lost
        link.bind(("eth0", 0))
        job = subprocess.Popen(argv)
        while (waiting := select.select([link], [], [], 0.05)[0]) or job.poll() is None:
            packets += link.recv(1 << 17) if waiting else b""
    assert job.returncode == 0
    assert b"dpl_launcher.agent.shim" in packets  # mpiexec's own traffic was seen
    return packets


if sys.argv[1:]:
    packets = record_link(sys.argv[1:])
    (key,) = {path.read_text() for path in Path().glob("secret-*")}
    keys = [key, os.environ.get("DPL_JOB_SECRET", key)]
    commands = "".join(path.read_text() for path in Path().glob("commands-*"))
    keys += filter(None, [os.environ.get("HF_TOKEN")])
    places = {
        "link": any(each.encode() in packets for each in keys) or bytes.fromhex(key) in packets,
        "command line": any(each in commands for each in keys),
    }
    print("exposed:", ", ".join(filter(places.get, places)) or "nowhere")
else:
    as_rank()
