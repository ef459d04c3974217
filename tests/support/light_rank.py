"""A rank without torch, of which many fit on one machine. It runs dpl's joining, news and exit.

    dpl-run -np 100 light_rank.py [finalize]

Each rank tells all others its number, as in a long wait, and prints how many messages it sent.
"""

import atexit
import importlib.util
import json
import os
import sys
import time

# The package's own first lines would import torch.
sys.modules["dpl"] = importlib.util.module_from_spec(importlib.util.find_spec("dpl"))


def main(ending=""):
    from dpl.comm.job import this_job

    sent = {"news": 0, "exit": 0}
    atexit.register(lambda: os.write(1, json.dumps(sent).encode() + b"\n"))
    job, phase = this_job(), "news"
    send = job.peers.send

    def counting(peers, message):
        sent[phase] += len(peers := list(peers))
        send(peers, message)

    job.peers.send = counting
    job.tell_all(job.rank)
    heard = {job.rank: job.rank}
    while len(heard) < job.size:
        time.sleep(0.05)
        heard.update(job.take_messages())
    assert heard == {rank: rank for rank in range(job.size)} and "torch" not in sys.modules
    barrier = job.peers.comm.Ibarrier()
    while not barrier.Test():
        time.sleep(0.01)
        job.take_messages()
    phase = "exit"
    if ending == "finalize":
        sys.modules["mpi4py.MPI"].Finalize()


if __name__ == "__main__":
    main(*sys.argv[1:])
