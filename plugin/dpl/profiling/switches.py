"""Opens the ledger under dpl-run, and acts on DPL_TIMELINE and DPL_SUMMARY."""

import atexit
import os
import sys
from functools import cache, partial
from pathlib import Path

from dpl.comm.job import JobInfo
from dpl.comm.world import engine
from dpl.profiling import clocks, recorder, torch_probes
from dpl.profiling.timeline import Events, Timeline
from dpl_launcher.runtime import env_vars, reporting
from dpl_launcher.runtime.accounting.findings import Figures
from dpl_launcher.runtime.accounting.ledger import ledger
from dpl_launcher.runtime.accounting.summary import summarise
from dpl_launcher.runtime.trace_file import Event


@cache  # a later init() goes on with the same ledger and timeline
def start() -> None:
    """For the end of init(). Measuring lasts until the process ends."""
    path, summary = env_vars.profiling_switches(os.environ)
    for name in (env_vars.TIMELINE, env_vars.SUMMARY):
        os.environ.pop(name, None)  # no child may start over
    job, supervised = engine().job, reporting.supervised()
    if supervised or summary:
        torch_probes.watch_loaders_and_optimizers()
        ledger.open(job.oversubscribed)
    if summary:
        torch_probes.watch_backward_and_updates()
        if not supervised:
            atexit.register(_print_summary, job)
    if path:
        events = Events(clocks.common_shift())
        if supervised:
            reporting.profile(events.labels, [])
            recorder.listen(partial(_send, events))
        else:
            Timeline(_path_of_rank(Path(path), job.rank), events, events.labels)


def _path_of_rank(path: Path, rank: int) -> Path:
    return path.with_stem(f"{path.stem}.rank{rank}") if rank else path


def _send(translate: Events, report: recorder.Report) -> None:
    events = [event for span in report.spans for event in translate(span)]
    unfinished: list[Event] = []
    for event in (event for span in report.unfinished for event in translate(span)):
        (events if event["ph"] == "M" else unfinished).append(event)
    reporting.profile(events, unfinished)


def _print_summary(job: JobInfo) -> None:
    ledger.note_usage()
    if os.getpid() == job.pid and (reading := ledger.read()):
        own = Figures(job.rank, job.host_names[job.rank], reading, reading.whole)
        sys.stderr.write(f"dpl: {summarise([own], job.size)}\n")
