"""--status knows the GPU's memory and autograd's thread, and never makes the host wait."""

from unittest import mock

import torch

import dpl
from dpl.profiling import torch_probes
from dpl_launcher.runtime import stack_requests
from dpl_launcher.runtime.accounting.ledger import ledger
from dpl_launcher.supervisor.stacks import parse_dump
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


@on_ranks("2-gpu")
def test_a_stack_goes_on_into_the_thread_that_runs_backward():
    dumps = []

    def slow_hook(_):
        agents_end, ranks_end = stack_requests.make_channel()
        stack_requests.answer_on(ranks_end)
        with agents_end:
            for _ in range(60):  # on a busy host, an answer may come too late
                if dump := stack_requests.ask(agents_end):
                    dumps.append(dump)
                    break

    weight = torch.ones(2, device=dpl.device(), requires_grad=True)
    weight.register_hook(slow_hook)
    weight.sum().backward()
    frames = parse_dump(*dumps)
    own = [function for file, _, function in frames if file == __file__]
    assert own == ["test_a_stack_goes_on_into_the_thread_that_runs_backward", "slow_hook"]
    assert frames[-1][2] == "ask"
