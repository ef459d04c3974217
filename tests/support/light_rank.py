"""A rank without torch, of which many fit on one machine. It runs dpl's joining, news and exit.

    dpl-run -np 100 light_rank.py [finalize | slow RANK]

Each rank tells all others its number, as in a long wait, and prints how many messages it sent.
A `slow` rank ends last, and pauses after the first message of its exit, as on a crowded host. Then
each rank also prints whether mail is left when MPI ends.
"""

import atexit
import importlib.util
import json
import os
import sys
import time

# The package's own first lines would import torch.
sys.modules["dpl"] = importlib.util.module_from_spec(importlib.util.find_spec("dpl"))


def main(ending="", slow_rank=None):
    from dpl.comm.job import this_job

    sent = {"news": 0, "exit": 0}
    atexit.register(lambda: os.write(1, json.dumps(sent).encode() + b"\n"))
    job, phase = this_job(), "news"
    send = job.peers.send

    def counting(peers, message):
        sent[phase] += len(peers := list(peers))
        send(peers, message)
        if sent["exit"] == len(peers) and phase == "exit" and str(job.rank) == slow_rank:
            time.sleep(0.8)

    def close_and_look(failed, close=job.peers.close):
        close(failed)
        job.peers.comm.Barrier()
        time.sleep(0.5)
        sent["left"] = any(job.peers._mail.iprobe() for _ in range(10))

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
    if ending == "slow":
        job.peers.close = close_and_look
        while str(job.rank) == slow_rank and len(job.exited) < job.size - 1:
            time.sleep(0.05)
            job.take_messages()


if __name__ == "__main__":
    main(*sys.argv[1:])
