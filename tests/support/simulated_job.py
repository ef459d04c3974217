"""Runs dpl's own engine on many simulated ranks, and prints each phase's messages as JSON.

python simulated_job.py RANKS [exit | late RANK | stopped RANK]
"""

import json
import os
import random
import sys
import threading
import types
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import torch

import dpl
from dpl.comm import builders
from dpl.comm.job import ExitCheck, JobInfo
from dpl.comm.peers import bulletin
from dpl.comm.world import USER, Engine
from support import simulated_mpi
from support.simulated_mpi import clock, sent

SPREAD_SECONDS = 10  # over which the ranks reach a long wait, or their end


def simulate(size, ending="exit", culprit=None):
    os.environ.update(CUDA_VISIBLE_DEVICES="", DPL_STALL_WARNING="60", DPL_STALL_TIMEOUT="60")
    simulated_mpi.install()
    bulletin.threading = types.SimpleNamespace(Lock=threading.Lock, Thread=simulated_mpi.Thread)
    from dpl.comm.peers.mpi import MpiPeers

    world, engines, counts = simulated_mpi.Context(size), {}, {}
    delays = random.Random(0)

    def phase(name, work, ranks=range(size)):
        sent.clear()
        clock.run([clock.spawn(lambda rank=rank: work(rank), rank) for rank in ranks])
        counts[name] = sent.total()

    def start(rank):
        engines[rank] = Engine(JobInfo(MpiPeers(simulated_mpi.Comm(world, rank))), "mpi", 0)
        engines[rank].meet()

    def allreduce(rank):
        scheduler, value = engines[rank].scheduler, torch.ones(4)
        scheduler.run(builders.Allreduce(scheduler, USER, value, "sum", "allreduce"))
        assert value[0] == size

    def wait_in_vain(rank):
        clock.sleep(delays.uniform(0, SPREAD_SECONDS))
        try:
            allreduce(rank)
        except dpl.StallError as error:
            assert error.ranks == (culprit,), f"rank {rank}: {error}"
        else:
            raise AssertionError("nobody was late")

    def leave(rank):
        clock.sleep(delays.uniform(0, SPREAD_SECONDS))
        job = engines[rank].job
        job.exit_check = ExitCheck(lambda: {"rank": rank}, heard.update)
        engines[rank].close()
        job.say_farewell()
        assert len(job.exited) == size - 1

    phase("start", start)
    phase("allreduce", allreduce)
    if ending == "exit":
        heard = {}
        phase("exit", leave)
        assert heard == {rank: {"rank": rank} for rank in range(size)}
        assert not any(engines[0].job.peers._mail._context.letters.values()), "mail is left"
    else:
        if ending == "stopped":
            clock.stopped.add(culprit)
        phase("stall", wait_in_vain, [rank for rank in range(size) if rank != culprit])
    return counts


if __name__ == "__main__":
    print(json.dumps(simulate(*(int(w) if w.isdigit() else w for w in sys.argv[1:]))), flush=True)
    os._exit(0)  # without unwinding a thousand greenlets
