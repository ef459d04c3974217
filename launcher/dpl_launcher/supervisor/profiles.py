"""Collects the measurements that the ranks send for --timeline and --summary."""

import json
import os
from collections.abc import Sequence
from functools import partial

from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.options.settings import Settings
from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.accounting.findings import Figures
from dpl_launcher.runtime.accounting.summary import summarise
from dpl_launcher.runtime.trace_file import Event, TraceFile
from dpl_launcher.supervisor.rank_state import RankState
from dpl_launcher.supervisor.streams.output import Output

_MOST_UNWRITTEN = 32 << 20  # as JSON; in memory it is several times that
_TIME_FOR_LEDGERS = 5.0


class ProfileCollector:
    """Writes a timeline of all attempts at a job, and a summary of the last."""

    def __init__(self, settings: Settings, output: Output) -> None:
        path, self._wants_summary = env_vars.profiling_switches(os.environ | settings.environment)
        self._say = output.say
        self._has_left_out = False
        self._ranks: Sequence[RankState] = ()  # of the last attempt
        self._has_events = False
        self._unfinished: dict[int, list[Event]] = {}
        try:
            self._file = TraceFile(path, output.say_later) if path else None
        except OSError as error:
            raise LaunchError(f"cannot write the timeline {path}: {error.strerror}") from None
        self._spool = output.add_spool(path) if path else None

    def receive(self, rank: int, data: bytes) -> None:
        profile = json.loads(data)
        self._has_events = True
        self._unfinished[rank] = profile["unfinished"]
        self._add(profile["events"], len(data))

    def _add(self, events: list[Event], size: int = 0) -> None:
        if self._file is None or self._spool is None:
            return
        if self._spool.unwritten < _MOST_UNWRITTEN:
            self._spool.submit(partial(self._file.add, events), size)
        elif not self._has_left_out:
            self._has_left_out = True
            self._say(f"warning: events are left out of {self._spool.name}: its disk is too slow")

    def begin_attempt(self) -> None:
        self._write_unfinished()

    def read_ledgers(self, loop: EventLoop, ranks: Sequence[RankState]) -> None:
        """Asks the agents for the summary's figures. Call it before they are ended."""
        if not self._wants_summary:
            return
        self._ranks = ranks
        for rank in ranks:
            rank.ask_for_status(rank.on_status or (lambda _: None))
        loop.run_until(lambda: not any(r.on_status and r.link for r in ranks), _TIME_FOR_LEDGERS)

    def _write_unfinished(self) -> None:
        """Writes the spans that were open when each rank was last heard from."""
        while self._file is not None and self._unfinished:
            events = self._unfinished.popitem()[1]
            self._add([event | {"args": {"unfinished": True}} for event in events])

    def close(self) -> None:
        self._write_unfinished()
        if self._file is not None and self._spool:
            self._spool.submit(self._file.close)
        figures = [
            Figures(rank.number, rank.host, rank.ledger, rank.ledger.whole)
            for rank in self._ranks
            if rank.ledger
        ]
        if figures:
            self._say(summarise(figures, len(self._ranks)))
        elif self._wants_summary or (self._file is not None and not self._has_events):
            self._say("note: no rank has measured anything; that begins with dpl.init()")
