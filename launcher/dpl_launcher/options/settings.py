"""Holds what the command line asked for."""

from dataclasses import dataclass, field

from dpl_launcher.runtime import env_vars
from dpl_launcher.runtime.hosts import Host


@dataclass
class Program:
    """One of the commands between colons, with the options that apply to it alone."""

    argv: list[str] = field(default_factory=list)
    count: int | None = None
    hosts: list[Host] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    folder: str | None = None


@dataclass
class Settings:
    programs: list[Program] = field(default_factory=lambda: [Program()])
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    action: str = "run"  # or "help", "version", "dry-run", "check", "check-build", "status"
    verbose: bool = False
    compare_steps: int = 0  # 0 without --compare

    status_of: int | None = None  # the process id of one job; None: all
    stacks: bool = False
    watch: bool = False
    json: bool = False

    hostfile: str | None = None
    per_host: int | None = None
    host_count: int | None = None
    node_rank: int | None = None
    spread: bool = False
    share_gpus: bool = False
    keep_heap: bool = True
    oversubscribe: bool | None = None  # None: allowed, with a note
    pin: bool = True
    cores_per_rank: int | None = None

    mpi: str | None = None
    # (family, spelling, arguments): for that family's mpiexec, or any if None; else noted.
    mpiexec_arguments: list[tuple[str | None, str, list[str]]] = field(default_factory=list)
    remote_shell: list[str] | None = None
    ssh_arguments: list[str] = field(default_factory=list)
    report_port: int = 0
    trusted_network: bool = False
    run_id: str = ""

    tag_output: bool = False
    output_folder: str | None = None
    shown_ranks: list[range] | None = None  # None: all
    timestamp_output: bool = False
    stdin_rank: int | None = 0

    timeout: float = 0
    start_timeout: float = 60
    stall_timeout: float = 1800
    stall_warning: float = 60
    grace_period: float | None = None
    save_timeout: float = env_vars.DEFAULT_SAVE_TIMEOUT
    max_restarts: int = 0
    min_ranks: int | None = None

    horovod: bool = False
    config_file: str | None = None
    controller: str | None = None
    interfaces: list[str] = field(default_factory=list)
    discovery: str | None = None  # the command that prints the hosts
    discovered_slots: int | None = None
    discovery_timeout: float = 600
    max_ranks: int | None = None
    reset_limit: int | None = None

    @property
    def program(self) -> Program:
        """Returns the program whose options are being read."""
        return self.programs[-1]
