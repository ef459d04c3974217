"""Defines horovodrun's flags. Those that mpirun has too, such as -np and -H, are in table.py."""

import importlib.util
import os
from collections.abc import Callable
from functools import partial

from dpl_launcher.errors import LaunchError
from dpl_launcher.options import horovod_tuning as tuning
from dpl_launcher.options.horovod_tuning import KNOBS, Knob
from dpl_launcher.options.parser import (
    Option,
    no_effect,
    refuse,
    store,
    switch,
    whole_number,
)
from dpl_launcher.options.settings import Settings
from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.env_vars import seconds

ALIAS_FOLDER = os.path.join(
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "horovod_path"
)
# Horovod shuns each host that fails, which ends a job that always fails. dpl-run needs a count.
DEFAULT_RESET_LIMIT = 10


def _set(knob: Knob, settings: Settings, spelling: str, text: str) -> None:
    settings.environment[f"HOROVOD_{knob.variable}"] = knob.convert(text)
    if knob.no_effect:
        no_effect(knob.no_effect)(settings, spelling)


def _options_for(knob: Knob) -> list[Option]:
    apply = partial(_set, knob)
    if knob.convert not in (tuning.on_off, tuning.off_on):
        return [Option(f"--{knob.flag}", "VALUE", apply)]
    on, off = f"--{knob.flag}", f"--no-{knob.flag}"
    if knob.flag == "log-with-timestamp":
        on, off = f"{on} --no-log-hide-timestamp", "--log-without-timestamp --log-hide-timestamp"
    return [Option(on, "", partial(apply, text="1")), Option(off, "", partial(apply, text="0"))]


def _controller(name: str) -> Callable[..., None]:
    def choose(settings: Settings, spelling: str) -> None:
        if settings.controller not in (None, name):
            raise ValueError("give one of --gloo and --mpi")
        settings.controller = name
        if name == "gloo":
            no_effect("dpl starts every job through MPI")(settings, spelling)

    return choose


def mpi_stands_alone(settings: Settings, following: str) -> bool:
    """Tells whether --mpi is horovodrun's, which has no value, from the word that follows."""
    name = os.path.basename(following)
    is_mpi = name == "bundled" or name.startswith(("mpiexec", "mpirun"))
    is_other = following.startswith("-") or name.startswith("python") or name.endswith(".py")
    return is_other or (settings.horovod and not is_mpi)


def mpi(settings: Settings, spelling: str, mpiexec: str | None = None) -> None:
    if mpiexec is None:
        _controller("mpi")(settings, spelling)
    else:
        settings.mpi = mpiexec


def _tcp(settings: Settings, _: str) -> None:
    settings.environment |= {"NCCL_IB_DISABLE": "1", "OMPI_MCA_pml": "ob1"}
    settings.environment |= {"OMPI_MCA_btl": "^openib,uct,ofi", "FI_PROVIDER": "tcp"}


def interfaces(settings: Settings, _: str, text: str) -> None:
    names = [name.strip() for name in text.split(",")]
    if not all(names) or any(name.startswith("-") for name in names):
        raise ValueError("must be names of network interfaces, such as eth0,eth1")
    settings.interfaces += names


def _cooldown(settings: Settings, spelling: str, least: str, most: str) -> None:
    if not 1 <= seconds(least) <= seconds(most) <= 3600:
        raise ValueError("must be two rising numbers of seconds from 1 to 3600")
    no_effect("a host that is lost stays out")(settings, spelling)


# fmt: off
OPTIONS = [
    Option("--horovod", "", switch("horovod"), "act as horovodrun; `import horovod` gives dpl's"),
    Option("--config-file", "FILE", store("config_file"), "horovodrun's YAML file"),
    Option("--host-discovery-script", "COMMAND", store("discovery"),
           "prints the hosts; run at each start and restart"),
    Option("--slots-per-host --slots", "N", store("discovered_slots", whole_number)),
    Option("--max-np --max-num-proc", "N", store("max_ranks", whole_number)),
    Option("--elastic-timeout", "SECONDS", store("discovery_timeout", seconds)),
    Option("--reset-limit", "N", store("reset_limit", lambda text: whole_number(text, 0))),
    Option("--blacklist-cooldown-range", "MIN MAX", _cooldown),
    Option("--network-interfaces --network-interface", "NAMES", interfaces),
    Option("-prefix-timestamp --prefix-output-with-timestamp", "", switch("timestamp_output")),
    Option("--disable-cache", "", no_effect("dpl-run remembers nothing between jobs")),
    Option("-cb --check-build", "", switch("action", "check-build")),
    Option("--gloo", "", _controller("gloo")),
    Option("--jsrun", "", refuse("leave it out: dpl-run reads LSF's allocation by itself")),
    Option("--binding-args", "TEXT", refuse("use --bind-to and --map-by")),
    Option("--tcp", "", _tcp),
    *(option for knob in KNOBS for option in _options_for(knob)),
]
# fmt: on


def complete(settings: Settings) -> None:
    """Applies Horovod's config file and variables to the settings.

    Call it once all flags are read, since a flag beats the config file wherever it stands.
    """
    for knob, value in tuning.read_config(settings.config_file) if settings.config_file else ():
        if f"HOROVOD_{knob.variable}" not in settings.environment:
            settings.environment[f"HOROVOD_{knob.variable}"] = value
            if knob.no_effect:
                no_effect(knob.no_effect)(settings, knob.key)
    try:
        warning, limit = env_vars.horovod_stall_limits(os.environ | settings.environment)
    except ValueError as error:
        raise LaunchError(str(error)) from None
    settings.stall_warning = settings.stall_warning if warning is None else warning
    settings.stall_timeout = settings.stall_timeout if limit is None else limit
    _complete_elastic(settings)
    if settings.horovod:
        _put_alias_first(settings)
        settings.oversubscribe = bool(settings.oversubscribe)


def _complete_elastic(settings: Settings) -> None:
    if settings.discovery and (settings.hostfile or settings.programs[0].hosts):
        raise LaunchError("give only one of --host-discovery-script, --hosts and --hostfile")
    if settings.max_ranks and settings.max_ranks < (settings.programs[0].count or 0):
        raise LaunchError(f"--max-np {settings.max_ranks} is less than -np")
    if settings.discovery:
        settings.notes.append("hosts that are discovered while the job runs join at a restart only")
    elif settings.max_ranks:
        settings.notes.append("--max-np has no effect without --host-discovery-script")
    if settings.discovery or (settings.horovod and settings.min_ranks):
        settings.environment["HOROVOD_ELASTIC"] = "1"
        settings.max_restarts = settings.max_restarts or DEFAULT_RESET_LIMIT
    if settings.reset_limit is not None:
        settings.max_restarts = settings.reset_limit


def _put_alias_first(settings: Settings) -> None:
    settings.environment[env_vars.HOROVOD] = "1"
    settings.environment.setdefault("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    for variables in (settings.environment, *(each.environment for each in settings.programs)):
        if "PYTHONPATH" in variables:
            folders = filter(None, (ALIAS_FOLDER, variables["PYTHONPATH"]))
            variables["PYTHONPATH"] = os.pathsep.join(folders)


def build_checklist() -> str:
    has = importlib.util.find_spec
    sections = {
        "Frameworks": {"TensorFlow": False, "PyTorch": has("torch"), "MXNet": False},
        "Controllers": {"MPI": has("mpi4py"), "Gloo": False},
        "Tensor Operations": {
            "NCCL": has("cupy"),
            "DDL": False,
            "CCL": False,
            "MPI": has("mpi4py"),
            "Gloo": False,
        },
    }
    lines = ["Horovod's interface, by dpl:"]
    for title, entries in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in entries.items()]
    return "\n".join(lines)
