"""Defines dpl-run's options.

To add one, add a row to SECTIONS and, if needed, a field to Settings.
"""

import fnmatch
import os
import re
import shlex
from collections.abc import Callable, Sequence

from dpl_launcher.errors import LaunchError
from dpl_launcher.options import horovod_options, parser, torchrun_options
from dpl_launcher.options.parser import (
    Option,
    no_effect,
    refuse,
    store,
    switch,
    whole_number,
)
from dpl_launcher.options.settings import Settings
from dpl_launcher.runtime import env_vars, hardware
from dpl_launcher.runtime.env_vars import seconds
from dpl_launcher.runtime.hosts import parse_hosts

USAGE = """\
  dpl-run -np 4 train.py              four ranks on this host (without -np, one per GPU)
  dpl-run -H a:8,b:8 train.py         two hosts, by ssh; in a batch job, leave out -H
  dpl-run --nnodes 2 --node-rank K --master-addr a --nproc-per-node 8 train.py
                                      two hosts, no ssh: run it on each, as with torchrun
  dpl-run --status                    look at your running jobs
  dpl-run --check                     test this installation

usage: dpl-run [options] train.py [arguments]
       dpl-run [options] -m module [arguments]
       dpl-run [options] program [arguments] [: [options] program [arguments]]...

Starts one process per rank and watches over them. Options take one dash or two, and the
spellings of torchrun, horovodrun and Open MPI's and MPICH's mpirun are understood."""

_DEFAULT_VARIABLES = {
    env_vars.SAVE_TIMEOUT: "save_timeout",
    env_vars.STALL_TIMEOUT: "stall_timeout",
    env_vars.STALL_WARNING: "stall_warning",
    "MPIEXEC_TIMEOUT": "timeout",
    "HOROVOD_START_TIMEOUT": "start_timeout",
    "HOROVOD_ELASTIC_TIMEOUT": "discovery_timeout",
}
_LEVELS = ("slot", "hwthread", "core", "l1cache", "l2cache", "l3cache", "numa", "socket", "package")


def parse_options(arguments: Sequence[str]) -> Settings:
    settings = Settings()
    for variable, name in _DEFAULT_VARIABLES.items():
        try:
            if (value := env_vars.seconds_in(os.environ, variable)) is not None:
                setattr(settings, name, value)
        except ValueError as error:
            raise LaunchError(str(error)) from None
    options = [option for section in SECTIONS.values() for option in section]
    horovod_options.complete(parser.parse(arguments, options, settings))
    _check_status_options(settings)
    return settings


def help_text() -> str:
    return f"{USAGE}\n{parser.describe(SECTIONS)}"


def _count(settings: Settings, _: str, text: str) -> None:
    settings.program.count = whole_number(text)


def _per_host(settings: Settings, _: str, text: str) -> None:
    if text not in ("gpu", "cpu", "auto"):  # torchrun's words
        settings.per_host = whole_number(text)
        return
    gpus = 0 if text == "cpu" else len(hardware.visible_gpus(os.environ))
    if text == "gpu" and not gpus:
        raise ValueError("this host has no GPU")
    settings.per_host = gpus or len(hardware.usable_cores())


def _hosts(settings: Settings, _: str, text: str) -> None:
    settings.program.hosts += parse_hosts(text)


def _folder(settings: Settings, _: str, text: str) -> None:
    settings.program.folder = os.path.abspath(text)


def _bind_to(settings: Settings, spelling: str, text: str) -> None:
    level = text.lower().partition(":")[0]
    if level not in ("none", *_LEVELS):
        raise ValueError(f"must be none or one of {', '.join(_LEVELS)}")
    settings.pin = level != "none"
    if settings.pin:
        settings.notes.append(f"{spelling} {text}: each rank is pinned to its share of the cores")


def _map_by(settings: Settings, spelling: str, text: str) -> None:
    level, *modifiers = text.lower().replace(",", ":").split(":")
    if level == "ppr" and len(modifiers) >= 2:
        count, unit, *modifiers = modifiers
        if unit not in ("node", "socket", "package"):
            raise ValueError("ppr counts per node, socket or package")
        settings.per_host = whole_number(count) * (1 if unit == "node" else hardware.packages())
    elif level == "node":
        settings.spread = True
        settings.notes.append(
            f"{spelling} node: ranks are spread evenly, but numbered host by host"
        )
    elif level not in ("", *_LEVELS):
        raise ValueError(f"must be node, ppr:N:node or one of {', '.join(_LEVELS)}")
    elif level not in ("", "slot", "core"):
        settings.notes.append(f"{spelling} {level}: ranks take their shares of the cores in order")
    for modifier in modifiers:
        if modifier.startswith("pe="):
            settings.cores_per_rank = whole_number(modifier[3:])
        elif modifier in ("oversubscribe", "nooversubscribe"):
            settings.oversubscribe = modifier == "oversubscribe"
        else:
            settings.notes.append(f"{spelling}: the modifier {modifier} has no effect")


def _variable(name: str) -> str:
    if not name or "=" in name or name.startswith("-") or any(map(str.isspace, name)):
        raise ValueError(f"{name!r} is not the name of a variable")
    return name


def _export(settings: Settings, spelling: str, text: str) -> None:
    name, equals, value = text.partition("=")
    if equals:
        _set_for_all(settings, spelling, name, value)
    elif matches := fnmatch.filter(os.environ, _variable(name)):
        settings.environment.update({match: os.environ[match] for match in matches})
    else:
        settings.notes.append(f"{spelling} {name} has no effect: the variable is not set")


def _export_list(settings: Settings, spelling: str, names: str) -> None:
    settings.notes.append(f"{spelling}: the other variables are passed on too")
    for name in names.split(","):
        _export(settings, spelling, name)


def _set_for_all(settings: Settings, _: str, name: str, value: str) -> None:
    settings.environment[_variable(name)] = value


def _set_for_program(settings: Settings, _: str, name: str, value: str) -> None:
    settings.program.environment[_variable(name)] = value


def _sets(name: str, convert: Callable[[str], object] = str) -> Callable[..., None]:
    return lambda settings, _, text: settings.environment.update({name: str(convert(text))})


def _no_gpus(settings: Settings, _: str) -> None:
    settings.environment["CUDA_VISIBLE_DEVICES"] = ""


def _share_gpus(settings: Settings, _: str) -> None:
    settings.share_gpus = True
    settings.notes.append(
        "--share-gpus is for developing and testing: ranks that share a GPU are slow"
    )


def _port(text: str) -> int:
    return whole_number(text, most=65535)


def _ssh_port(settings: Settings, _: str, text: str) -> None:
    settings.ssh_arguments += ["-p", str(_port(text))]


def _ssh_identity(settings: Settings, _: str, text: str) -> None:
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise ValueError("no such file")
    settings.ssh_arguments += ["-i", path]


def _mca(settings: Settings, spelling: str, name: str, value: str) -> None:
    if name in ("plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent"):
        settings.remote_shell = shlex.split(value)
    elif name in ("plm_rsh_args", "plm_ssh_args"):
        settings.ssh_arguments += shlex.split(value)
    elif f"OMPI_MCA_{name}" in (env_vars.OPEN_MPI_INCLUDE, env_vars.OPEN_MPI_EXCLUDE):
        settings.environment[f"OMPI_MCA_{name}"] = value  # dpl-run reads these under any MPI
    else:
        flag = "--" + spelling.lstrip("-")
        settings.mpiexec_arguments.append(("Open MPI", f"{spelling} {name}", [flag, name, value]))


def _passed_to(family: str, flag: str) -> Callable[..., None]:
    return lambda settings, spelling, *values: settings.mpiexec_arguments.append(
        (family, spelling, [flag, *values])
    )


def _mpi_args(settings: Settings, spelling: str, text: str) -> None:
    settings.mpiexec_arguments.append((None, spelling, shlex.split(text)))


def _output(settings: Settings, _: str, text: str) -> None:
    for directive in text.split(","):
        name, _, value = directive.partition("=")
        if name.lower().startswith("tag"):
            settings.tag_output = True
        elif name.lower() in ("dir", "directory") and value:
            settings.output_folder = value
        else:
            raise ValueError("only tag and dir=FOLDER are supported")


def _timeline(settings: Settings, _: str, path: str) -> None:
    if not path or path.startswith("-") or path.endswith(".py"):
        raise ValueError("needs the name of the file to write, such as trace.json")
    settings.environment[env_vars.TIMELINE] = path


def _status(settings: Settings, _: str, pid: str | None = None) -> None:
    settings.action = "status"
    settings.status_of = None if pid is None else whole_number(pid)


def _check_status_options(settings: Settings) -> None:
    if settings.action == "status" and settings.program.argv:
        raise LaunchError(
            "--status takes no program. Start the job without it, and then run `dpl-run --status` "
            "in another terminal"
        )
    for name in ("stacks", "watch", "json"):
        if getattr(settings, name) and settings.action not in ("status", "help"):
            raise LaunchError(f"--{name} goes with --status")


def _compare(settings: Settings, _: str) -> None:
    settings.compare_steps = settings.compare_steps or 3


def _turns_on(name: str) -> Callable[..., None]:
    return lambda settings, _: settings.environment.update({name: "1"})


def _turns_off(name: str) -> Callable[..., None]:
    return lambda settings, _: settings.environment.update({name: "0"})


def _stdin_rank(text: str) -> int | None:
    return None if text == "none" else whole_number(text, least=0)


def _ranks(text: str) -> list[range]:
    spans = []
    for item in text.split(","):
        if not (match := re.fullmatch(r" *([0-9]{1,9})(?:-([0-9]{1,9}))? *", item)):
            raise ValueError("must be a list of ranks, such as 0 or 0,4-7")
        spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
        if not spans[-1]:
            raise ValueError(f"{item.strip()} runs backwards")
    return spans


def _verbose_or_version(settings: Settings, _: str) -> None:
    """Takes -v for --verbose as mpirun does, or for --version as horovodrun does."""
    settings.verbose = True
    if settings.horovod:
        settings.action = "version"


def _implied(*_: object) -> None:
    """Does nothing, since the option asks for what dpl-run does anyway."""


# fmt: off
SECTIONS: dict[str, list[Option]] = {
    "Ranks and hosts": [
        Option("-np -n -c --num-proc", "N", _count,
               "ranks in all (default: all slots, else one per GPU)"),
        Option("-N --nproc-per-node -npernode -ppn -perhost", "N", _per_host, "ranks per host"),
        Option("-pernode", "", switch("per_host", 1)),
        Option("-H --host -hosts", "LIST", _hosts, "hosts and their slots: a:4,b:4"),
        Option("--hostfile -f -machinefile -machine --default-hostfile", "FILE", store("hostfile"),
               "a line per host: NAME, NAME:N or NAME slots=N"),
        Option("--map-by", "POLICY", _map_by, "slot, node or ppr:N:node; :PE=N cores per rank"),
        Option("--cpus-per-proc --cpus-per-rank", "N", store("cores_per_rank", whole_number)),
        Option("--bind-to", "LEVEL", _bind_to, "none: do not pin ranks to their cores"),
        Option("--oversubscribe", "", switch("oversubscribe"), "more ranks than slots is meant"),
        Option("--nooversubscribe", "", switch("oversubscribe", False)),
        Option("--cpu", "", _no_gpus, "hide the GPUs and train on CPUs"),
        Option("--share-gpus", "", _share_gpus, "allow more ranks than GPUs; slow, for testing"),
        Option("--no-keep-heap", "", switch("keep_heap", False), "give freed memory back at once"),
    ],
    "From torchrun, with --nproc-per-node, --max-restarts and --standalone": [
        *torchrun_options.OPTIONS,
        Option("--master-addr", "ADDRESS", _sets("MASTER_ADDR"), "node 0's name or address"),
        Option("--master-port", "PORT", _sets("MASTER_PORT", _port),
               "the port at which the hosts meet (default 29500)"),
    ],
    "Environment": [
        Option("-x", "NAME[=VALUE]", _export, "set a variable in all ranks"),
        Option("-genv", "NAME VALUE", _set_for_all, "the same"),
        Option("-env", "NAME VALUE", _set_for_program, "set a variable for this program"),
        Option("-genvlist -envlist", "NAMES", _export_list),
        Option("-wdir -wd", "FOLDER", _folder, "working folder"),
    ],
    "Input and output": [
        Option("--tag-output -l -prepend-rank", "", switch("tag_output"),
               "start each line with its rank"),
        Option("--show-ranks", "LIST", store("shown_ranks", _ranks),
               "show only these ranks' output, such as 0 or 0,4-7"),
        Option("--output-filename", "FOLDER", store("output_folder"),
               "also write FOLDER/rank.N/stdout and stderr"),
        Option("--output", "DIRECTIVES", _output),
        Option("--stdin", "RANK", store("stdin_rank", _stdin_rank),
               "the rank that reads standard input, or none (default 0)"),
    ],
    "Faults": [
        Option("--strict", "", _turns_on(env_vars.STRICT), "turn dpl's warnings into errors"),
        Option("--no-strict", "", _turns_off(env_vars.STRICT),
               "only warn where the result differs from one process"),
        Option("--timeout", "SECONDS", store("timeout", seconds), "limit on the whole job"),
        Option("--start-timeout", "SECONDS", store("start_timeout", seconds),
               "limit on reaching all hosts (default 60)"),
        Option("--stall-timeout", "SECONDS", store("stall_timeout", seconds),
               "limit on waiting for a rank (default 1800; 0 = never)"),
        Option("--stall-warning", "SECONDS", store("stall_warning", seconds),
               "warn of a rank this late (default 60)"),
        Option("--grace-period", "SECONDS", store("grace_period", seconds),
               "time to save after SIGTERM or SIGUSR1 (default 30)"),
        Option("--save-timeout", "SECONDS", store("save_timeout", seconds),
               "time to save after a failure (default 120; 0 = do not save)"),
        Option("--max-restarts", "K", store("max_restarts", lambda text: whole_number(text, 0)),
               "start a failed job again, up to K times"),
        Option("--min-np --min-num-proc", "M", store("min_ranks", whole_number),
               "go on without lost hosts while M ranks remain"),
    ],
    "Does it train as one process does?": [
        Option("--compare", "", _compare, "run the first steps both ways, and compare them"),
        Option("--compare-steps", "K", store("compare_steps", whole_number),
               "the same, for K steps (default 3)"),
    ],
    "Where the time goes": [
        Option("--status", "[PID]", _status, "show your running jobs on this host, or just one",
               lambda _, following: not following.isdigit()),
        Option("--stacks", "", switch("stacks"), "with --status: also each rank's Python stack"),
        Option("--watch", "", switch("watch"), "with --status: refresh the view every 2 s"),
        Option("--json", "", switch("json"), "with --status: print JSON"),
        Option("--timeline", "FILE", _timeline, "write a trace of all ranks, for Perfetto"),
        Option("--summary", "", _turns_on(env_vars.SUMMARY),
               "print each rank's speed and what it spent its time on"),
    ],
    "MPI and remote hosts": [
        Option("--mpi", "MPIEXEC", horovod_options.mpi, "'bundled', or the path of an mpiexec",
               horovod_options.mpi_stands_alone),
        Option("--mca -gmca --omca --prtemca --pmixmca", "NAME VALUE", _mca,
               "a parameter of Open MPI"),
        Option("--mpi-args", "TEXT", _mpi_args, "more arguments for the real mpiexec"),
        Option("-p --ssh-port", "PORT", _ssh_port, "port of sshd"),
        Option("-i --ssh-identity-file", "FILE", _ssh_identity, "private key for ssh"),
        Option("--rsh -launcher-exec -bootstrap-exec", "COMMAND",
               store("remote_shell", shlex.split), "remote shell in place of ssh"),
        Option("--report-port", "PORT", store("report_port", _port),
               "port on which remote ranks reach dpl-run (default: any)"),
        Option("--trusted-network", "", switch("trusted_network"),
               "run with no secret, or send it in clear"),
        Option("-iface", "NAMES", horovod_options.interfaces,
               "network cards for MPI, NCCL and Gloo (default: all that work)"),
        Option("-launcher -bootstrap", "NAME", _passed_to("MPICH", "-launcher")),
        Option("-rmk", "NAME", _passed_to("MPICH", "-rmk")),
        Option("-localhost", "NAME", _passed_to("MPICH", "-localhost")),
        Option("--prefix", "FOLDER", _passed_to("Open MPI", "--prefix")),
    ],
    "From horovodrun, whose other flags are understood too": horovod_options.OPTIONS,
    "Information": [
        Option("--check", "", switch("action", "check"), "test this installation, with -np and -H"),
        Option("--dry-run", "", switch("action", "dry-run"), "print the placement and the command"),
        Option("-v", "", _verbose_or_version),
        Option("--verbose --report-bindings --display-map --display-allocation", "",
               switch("verbose"), "print them, and each rank's cores, then run"),
        Option("-V --version", "", switch("action", "version"), "print the version"),
        Option("-h --help", "", switch("action", "help"), "print this text"),
    ],
    "Understood, but not needed or not supported": [
        Option("--allow-run-as-root -genvall -envall --standalone", "", _implied),
        Option("--rank-by", "POLICY", no_effect("ranks are numbered host by host")),
        Option("--use-hwthread-cpus", "", no_effect("a rank gets all threads of its cores")),
        Option("-q --quiet", "", no_effect("dpl-run prints only notes and faults")),
        Option("-print-all-exitcodes", "", no_effect("the report names the rank at fault")),
        Option("-genvnone -envnone", "", refuse("start dpl-run under `env -i` instead")),
        Option("--rankfile -rf -rankmap", "", refuse("use --hostfile")),
        Option("--app -configfile", "", refuse("join the programs with ':'")),
        Option("-outfile-pattern -errfile-pattern", "", refuse("use --output-filename")),
        Option("-prepend-pattern --timestamp-output", "", refuse("use --tag-output")),
        Option("--cpu-set --cpu-list", "", refuse("start dpl-run under taskset instead")),
        Option("-npersocket", "", refuse("use --map-by ppr:N:socket")),
    ],
}
# fmt: on
