"""Implements dpl.shared_rng."""

from contextlib import AbstractContextManager

from dpl.comm.no_compile import no_compile, no_compile_methods
from dpl.train.draws.switch import States, switch


@no_compile_methods
class _SharedBlock:
    def __init__(self) -> None:
        self._outside: list[States | None] = []

    def __enter__(self) -> None:
        self._outside.append(switch.enter_block())

    def __exit__(self, *_: object) -> None:
        switch.leave_block(self._outside.pop())


@no_compile
def shared_rng() -> AbstractContextManager[None]:
    """Makes all ranks draw the same random numbers, inside a loop over a dpl loader.

    Not collective, but all ranks must make the same draws in it, and need the same
    `torch.manual_seed`. Otherwise a later `step()` raises. Use it for what one process would draw
    once for the whole batch, such as the layers to drop or the weights to prune.

    Returns:
        A context manager. Inside it, torch's generators are as the script has seeded them.

    Example:
        torch.manual_seed(0)
        for share in dpl.DataLoader(range(8), batch_size=4):
            with dpl.shared_rng():
                skips_layer = bool(torch.rand(()) < 0.5)
            assert dpl.allgather_object(skips_layer) == [skips_layer] * dpl.size()
    """
    return _SharedBlock()
