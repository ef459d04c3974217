"""`horovod.run`: runs a function on the ranks of a new job, through dpl-run."""

import shlex
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dpl.launch.call import FunctionCall
from dpl.launch.job import run_on_ranks

__all__ = ["run"]


def run(
    func: Callable[..., Any],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Returns each rank's result, in rank order. `func` calls `hvd.init()` itself.

    With remote hosts, the current folder must be shared: function and results pass through it.
    """
    if hosts is not None and hostfile is not None:
        raise ValueError("give hosts or hostfile, not both")
    if use_gloo and use_mpi:
        raise ValueError("give use_gloo or use_mpi, not both")
    least = _renamed("min_np", min_np, "min_num_proc", min_num_proc)
    interfaces = _renamed(
        "network_interface", network_interface, "network_interfaces", network_interfaces
    )
    options = {
        "horovod": True,
        "stdin": "none",
        "np": _renamed("np", np, "num_proc", num_proc),
        "min-np": least,
        "max-np": _renamed("max_np", max_np, "max_num_proc", max_num_proc),
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": interfaces,
        "verbose": bool(verbose),
    }
    call = FunctionCall(func, tuple(args), dict(kwargs or {}))
    words = ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []
    return run_on_ranks(call, options, [*words, *shlex.split(executable or "")])[: least or None]


def _renamed(old_name: str, old: Any, new_name: str, new: Any) -> Any:
    if old is None:
        return new
    warnings.warn(f"{old_name} is deprecated; use {new_name}", DeprecationWarning, stacklevel=3)
    return old
