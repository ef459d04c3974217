"""Writes the script that mpiexec takes for its remote shell, and that calls the real one.

mpiexec would send the job's secret in clear, as it does all variables. The script sends it on the
remote shell's standard input instead, into the environment of that host's daemon. If the shell
passes no input, the secret goes on its command line, encrypted with the user's key. The script also
raises the daemon's limit on open files, which nothing that the daemon starts could do in time.
"""

import os
import shlex
import sys
from collections.abc import Sequence

from dpl_launcher.plan.environment import inheritable
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import env_vars, limits

REFUSAL = "dpl-run: cannot start on "  # after this line, no daemon will come
_NO_INPUT = 97

# On one line and without single quotes, so that any login shell passes it on as it is.
_ON_THE_HOST = (
    '[ "$(ulimit -Hn)" -ge {needed} ] || {{ echo "{refusal}$(uname -n): {problem}" >&2; exit 1; }};'
    ' [ "$(ulimit -Sn)" -ge {ample} ] || ulimit -Sn {ample} 2>/dev/null ||'
    ' ulimit -Sn "$(ulimit -Hn)";'
    " read -r {variable} || exit {no_input}; export {variable};"
    ' exec "${{SHELL:-sh}}" -c "$(cat)"'
)
_SCRIPT = """#!/bin/sh
{exports}
flags=
while :; do
    case $1 in
        -[BbcEFIiJlmoPpS]) flags="$flags $1 $2"; shift 2 ;;
        -*) flags="$flags $1"; shift ;;
        *) break ;;
    esac
done
host=$1
shift
read -r secret < {secret_file}
printf '%s\\n' "$secret" "$*" | {shell} $flags "$host" {on_the_host}
status=$?
[ $status = {no_input} ] || exit $status
{without_input}
"""
_SEALED = """sealed=$({python} -P -m dpl_launcher.ipc.secret < {secret_file}) || exit
exec {shell} $flags "$host" "export {variable}=$sealed;" "$@"
"""
_LEFT_TO_MPIEXEC = 'exec {shell} $flags "$host" "$@"'


def relay_script(job: Job, shell: Sequence[str], secret_file: str) -> str:
    needed = limits.daemons_descriptors(max(len(block.ranks) for block in job.blocks))
    words = {"variable": env_vars.CARRIED_SECRET, "no_input": _NO_INPUT}
    on_the_host = _ON_THE_HOST.format(
        needed=needed,
        ample=limits.ample_descriptors(job.size),
        refusal=REFUSAL,
        problem=limits.too_few_descriptors(needed, "$(ulimit -Hn)"),
        **words,
    )
    words |= {"secret_file": shlex.quote(secret_file), "shell": shlex.join(shell)}
    without_input = _LEFT_TO_MPIEXEC if job.settings.trusted_network else _SEALED
    return _SCRIPT.format(
        exports=_exports(),
        on_the_host=shlex.quote(f"sh -c '{on_the_host}'"),
        without_input=without_input.format(python=shlex.quote(sys.executable), **words),
        **words,
    )


def _exports() -> str:
    """mpiexec lacks the user's variables, but the remote shell may need some, to log in."""
    return "\n".join(
        f"command export {name}={shlex.quote(value)} 2>/dev/null"  # some names are read-only
        for name, value in inheritable(os.environ).items()
        if name.isascii() and name.isidentifier() and name not in ("IFS", "PWD")
    )
