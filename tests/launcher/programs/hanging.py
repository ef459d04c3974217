"""Keeps ledgers as a training job would, but without torch. Then each rank hangs in its own way."""

import ctypes
import os
import time

from dpl_launcher.runtime.accounting.ledger import COLLECTIVE, ledger

rank = int(os.environ["RANK"])
ledger.open(False)
for _ in range(7):
    ledger.count_batch(rank + 1, 10)
    ledger.count_step()
print("hanging", flush=True)
if rank == 1:
    while True:
        ctypes.PyDLL(None).pause()  # holds the GIL
ledger.enter(COLLECTIVE)
time.sleep(600)  # waits
