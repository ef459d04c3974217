"""The ledger behind --status knows the GPU's memory, and never makes the host wait for the GPU."""

from unittest import mock

import torch

import dpl
from dpl.profiling import torch_probes
from dpl_launcher.runtime.accounting.ledger import ledger
from support.ranks import on_ranks


@on_ranks("2-gpu")
def test_steps_and_memory_are_noted_without_a_synchronization():
    torch_probes.watch_loaders_and_optimizers()
    weight = torch.ones(1 << 20, device=dpl.device(), requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    weight.sum().backward()
    for _ in range(2):  # loads the kernels, and ends the steps of earlier tests
        optimizer.step()
    ledger.open(False)
    with mock.patch.object(torch.cuda, "synchronize", side_effect=AssertionError):
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in torch.utils.data.DataLoader(range(3)):
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    reading = ledger.read()
    assert reading.steps == 3
    assert reading.gpu_memory >= 2 * weight.nbytes
