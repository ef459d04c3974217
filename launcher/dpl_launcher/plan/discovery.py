"""Plans a job on the hosts that the user's --host-discovery-script prints."""

import subprocess
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.settings import Settings
from dpl_launcher.plan.guarded import run_guarded
from dpl_launcher.plan.hostfile import MAX_HOSTFILE_BYTES, parse_lines
from dpl_launcher.plan.job import Job, plan_job
from dpl_launcher.runtime.hosts import Host, merge

_SCRIPT_SECONDS = 60


def plan_first_job(settings: Settings, say: Callable[[str], None]) -> Job:
    if len(settings.programs) > 1:
        raise LaunchError("--host-discovery-script cannot place a job of several programs")
    count = settings.program.count
    least = count or settings.min_ranks or 1
    return _plan(settings, least, count or settings.max_ranks, (), say, time.sleep)


def plan_next_job(
    settings: Settings,
    lost: Collection[str],
    say: Callable[[str], None],
    sleep: Callable[[float], None],
) -> Job:
    """Plans a restart on the hosts discovered now, from the failed job's `settings`."""
    return _plan(settings, settings.min_ranks or 1, settings.max_ranks, lost, say, sleep)


def _plan(
    settings: Settings,
    least: int,
    most: int | None,
    lost: Collection[str],
    say: Callable[[str], None],
    sleep: Callable[[float], None],
) -> Job:
    deadline, has_said = time.monotonic() + settings.discovery_timeout, False
    while True:
        hosts = [host for host in _discover(settings) if host.name not in lost]
        slots = sum(host.slots or 1 for host in hosts)
        if slots >= least:
            program = replace(settings.program, hosts=hosts, count=min(slots, most or slots))
            floor = settings.min_ranks or least
            return plan_job(replace(settings, programs=[program], min_ranks=floor))
        shortage = f"the discovered hosts have {slots} of the {least} slots needed"
        if time.monotonic() >= deadline:
            raise LaunchError(
                f"{shortage} after {settings.discovery_timeout:g} s (--elastic-timeout)"
            )
        if not has_said:
            say(f"{shortage}; waiting")
        has_said = True
        sleep(min(1, settings.discovery_timeout))


def _discover(settings: Settings) -> list[Host]:
    assert settings.discovery
    try:
        status, output = run_guarded(settings.discovery, _SCRIPT_SECONDS, MAX_HOSTFILE_BYTES)
    except OverflowError:
        most = f"{MAX_HOSTFILE_BYTES} bytes"
        raise LaunchError(
            f"the discovery script prints more than a host file may hold ({most})"
        ) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"the discovery script took more than {_SCRIPT_SECONDS} s") from None
    if status:
        raise LaunchError(f"the discovery script exited with status {status}")
    hosts = dict.fromkeys(parse_lines(output, "the discovery script's output"))
    usual = settings.discovered_slots or 1
    return merge(Host(name, usual if slots is None else slots) for name, slots in hosts)
