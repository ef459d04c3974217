"""Starts and ends the ranks that report to this dpl-run: all, unless each host has its own."""

from collections.abc import Callable, Collection, Sequence

from dpl_launcher.ipc import process_tree
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link, Message
from dpl_launcher.mpiexec.process import MpiexecProcess
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime.mpi.library import Mpi
from dpl_launcher.runtime.wording import format_ranges
from dpl_launcher.supervisor.rank_state import RankState, name_ranks
from dpl_launcher.supervisor.roll_call import silent_ranks, stopped_starters
from dpl_launcher.supervisor.startup.connections import Connections
from dpl_launcher.supervisor.startup.rank_specs import Agreement, prepare_specs, start_specs
from dpl_launcher.supervisor.startup.shims import Shims
from dpl_launcher.supervisor.streams.console import Console
from dpl_launcher.supervisor.streams.output import Output

_TIME_FOR_WOKEN_AGENTS = 1.0


class OwnRanks:
    """Serves their output and input itself, and calls `handle` for each of their messages."""

    def __init__(
        self,
        job: Job,
        mpi: Mpi | None,
        restart_count: int,
        loop: EventLoop,
        output: Output,
        ranks: Sequence[RankState],
        handle: Callable[[RankState, Message], None],
        on_starters_output: Callable[[bytes], None],
    ) -> None:
        self.ranks = [ranks[number] for number in job.own_ranks]
        self.console = Console(loop, output, job.settings.stall_warning)
        self._job = job
        self._loop = loop
        self._output = output
        self._all_ranks = ranks
        self._handle = handle
        self._started = False
        self._specs = prepare_specs(job, mpi, restart_count)
        output.prepare(job.settings.output_folder, job.own_ranks, job.size)
        self._connections = Connections(loop, job, self.ranks, self._receive)
        variables = self._connections.variables
        self.starter = (
            MpiexecProcess(loop, job, mpi, variables, on_starters_output)
            if mpi
            else Shims(loop, job, variables, on_starters_output)
        )

    def start(self, agreement: Agreement) -> None:
        terminals = self._output.terminal_sizes()
        specs = list(start_specs(self._job, self._all_ranks, agreement))
        for rank, spec in zip(self.ranks, specs, strict=True):
            if self._job.settings.verbose:
                self._output.say(
                    f"{name_ranks([rank])}: CPUs {format_ranges(spec['cpus']) or 'any'}"
                )
            rank.send("start", terminals=terminals, **spec)
        self._started = True

    def end(self, lost_hosts: Collection[str] = ()) -> None:
        self.console.close()
        self._connections.stop_listening()
        for pid in stopped_starters():
            process_tree.resume(pid)
        for rank in self.ranks:
            rank.send("end")
        silent = {rank.number for rank in silent_ranks(self.ranks)}
        reachable = [r for r in self.ranks if r.host not in lost_hosts and r.number not in silent]
        self._loop.run_until(lambda: not any(rank.link for rank in reachable), 10)
        all_ended = not lost_hosts and not any(rank.link for rank in self.ranks)
        self._connections.close()
        # Left to end by itself, mpiexec removes its own files.
        if self._started and all_ended:
            self._loop.run_until(lambda: self.starter.status is not None, 5)
        self.starter.ask_to_end()
        self._loop.run_until(lambda: self.starter.status is not None, 5)
        self.starter.close()
        process_tree.end_descendants(0 if all_ended else _TIME_FOR_WOKEN_AGENTS)
        self._output.finish()

    def _receive(self, rank: RankState, message: Message) -> None:
        if message["kind"] == "connected":
            assert isinstance(rank.link, Link)
            rank.link.never_block(self._loop)
            rank.send("prepare", **self._specs[rank.number])
        elif message["kind"] == "abandoned" and self._job.node:
            rank.send("end")  # with no mpiexec, the fault is this rank's own; "lost" follows
        else:
            self.console.handle(rank, message)
            self._handle(rank, message)
