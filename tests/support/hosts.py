"""Two hosts, n1 and n2, made of namespaces on this machine and joined by one link.

    with TwoHosts(tmp_path, rate="200mbit") as hosts:
        hosts.dpl_run("-H", "n1:2,n2:1", script)       # a CompletedProcess, with text output
        hosts.link_bytes()

Each has its own name, network, /tmp and /dev/shm. Both see the given folder, this repository and
the interpreter. Needs root; `why_unavailable()` says what is missing, and `needs_hosts()` skips.

Run as a program, this file is the hosts' sshd (`serve`) and their ssh (`rsh`). So remote processes
are no descendants of dpl-run and inherit nothing from it, as on a real cluster.
"""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

ADDRESSES = {"n1": "10.77.0.1", "n2": "10.77.0.2"}
DPL_RUN = str(Path(sys.executable).with_name("dpl-run"))

_THIS = [sys.executable, "-IS", str(Path(__file__).resolve())]
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_PRIVATE_MOUNTS = """
mount --bind {state}/hosts /etc/hosts
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
for kept in {kept}; do
    mkdir -p "/dev/shm/${{kept#/tmp/}}"
    mount --rbind "$kept" "/dev/shm/${{kept#/tmp/}}"
done
mount --move /dev/shm /tmp
mount -t tmpfs tmpfs /dev/shm
"""


@functools.cache
def why_unavailable():
    for tool in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(tool):
            return f"{tool} is not installed"
    trial = "ip link add name v1 type veth peer name v2 && mount -t sysfs sysfs /sys"
    result = subprocess.run(["unshare", "-numi", "sh", "-c", trial], capture_output=True, text=True)
    return (
        f"namespaces are not allowed here: {result.stderr.strip()}" if result.returncode else None
    )


def needs_hosts():
    """Call in a test or a fixture."""
    import pytest

    if reason := why_unavailable():
        pytest.skip(reason)


class TwoHosts:
    """`rate` limits each direction of the link, in tc's words. `setup` is shell code that each
    host runs once, in its own mount namespace."""

    addresses = ADDRESSES

    def __init__(self, folder, rate=None, setup=""):
        self.folder = Path(folder).resolve()
        self._state = self.folder / ".hosts"
        self.rsh = str(self._state / "rsh")
        self._rate = rate
        self._setup = setup
        self._daemons = {}
        self._namespaces = {}
        self._held = contextlib.ExitStack()

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host in list(self._daemons):
            self.power_off(host)
        self._held.close()

    def command(self, host, *argv):
        """The argv that runs a command on a host, in the shared folder."""
        target = f"--target={self._daemons[host].pid}"
        enter = ["nsenter", target, "--net", "--uts", "--mount", "--ipc"]
        return [*enter, "env", f"--chdir={self.folder}", *map(str, argv)]

    def dpl_run_command(self, *arguments):
        """The argv of dpl-run on n1. Name the hosts among the arguments, as in `-H n1:2,n2:2`."""
        return self.command("n1", DPL_RUN, "--rsh", self.rsh, *arguments)

    def dpl_run(self, *arguments, timeout=120, **options):
        options = {"capture_output": True, "text": True, "input": ""} | options
        return subprocess.run(self.dpl_run_command(*arguments), timeout=timeout, **options)

    def shell(self, host, script):
        return subprocess.check_output(self.command(host, "sh", "-ec", script), text=True)

    def limit_rate(self, rate):
        """None lifts the limit."""
        queue = f"tbf rate {rate} burst 256kb latency 50ms" if rate else "pfifo limit 10000"
        for host in ADDRESSES:
            self.shell(host, f"tc qdisc replace dev eth0 root {queue}")

    def link_bytes(self):
        """All bytes that have crossed the link so far, in both directions together."""
        table = Path(f"/proc/{self._daemons['n1'].pid}/net/dev").read_text()
        counters = table.partition("eth0:")[2].split()
        return int(counters[0]) + int(counters[8])

    @contextlib.contextmanager
    def link_cut(self):
        """Packets vanish without an error, as when a switch fails."""
        peers = dict(zip(ADDRESSES, reversed(ADDRESSES.values()), strict=True))
        (self._state / "cut").touch()
        for host, peer in peers.items():
            self.shell(host, f"ip neigh replace {peer} lladdr 02:00:00:00:00:00 dev eth0")
        try:
            yield
        finally:
            (self._state / "cut").unlink()
            for host in self._daemons:
                self.shell(host, f"ip neigh del {peers[host]} dev eth0 2>/dev/null || true")

    def processes(self, host):
        """The command lines of the live processes on a host, by pid, apart from its sshd."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/net") == self._namespaces[host]:
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        found.pop(self._daemons[host].pid, None)
        return found

    def temporary_files(self, host):
        root = Path(f"/proc/{self._daemons[host].pid}/root")
        found = {f"/{top}/{name}" for top in ("tmp", "dev/shm") for name in os.listdir(root / top)}
        return found - {str(Path(*path.parts[:3])) for path in self._kept_below_tmp()}

    def power_off(self, host):
        """Kill everything on a host, for good."""
        while host in self._namespaces and (pids := self.processes(host)):
            # None may see another one die. Children go first, since its parent's death would wake
            # a stopped agent.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in sorted(pids, key=_ancestors, reverse=True):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
            time.sleep(0.01)
        with self._daemons.pop(host) as daemon:
            daemon.kill()

    def _kept_below_tmp(self):
        paths = (self.folder, Path(__file__).parents[2], sys.prefix, sys.base_prefix)
        return sorted({p for path in paths if (p := Path(path).resolve()).is_relative_to("/tmp")})

    def _build(self):
        shutil.rmtree(self._state, ignore_errors=True)
        self._state.mkdir()
        names = "".join(f"{address} {host}\n" for host, address in self.addresses.items())
        (self._state / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        client = shlex.join([*_THIS, "rsh", str(self._state)])
        Path(self.rsh).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        Path(self.rsh).chmod(0o755)

        mounts = _PRIVATE_MOUNTS.format(
            state=shlex.quote(str(self._state)), kept=shlex.join(map(str, self._kept_below_tmp()))
        )
        for host in self.addresses:
            serve = shlex.join([*_THIS, "serve", str(self._state), host])
            script = f"hostname {host}; ip link set lo up\n{self._setup}\n{mounts}\nexec {serve}"
            self._daemons[host] = subprocess.Popen(
                ["unshare", "-numi", "sh", "-ec", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        for host, daemon in self._daemons.items():
            if daemon.stdout.readline() != b"up\n":
                raise RuntimeError(f"host {host} did not come up")
            network = Path(f"/proc/{daemon.pid}/ns/net")
            self._namespaces[host] = os.readlink(network)
            # Or powering off one host would take the other's end of the link with it.
            self._held.enter_context(network.open("rb"))
        self._link()
        for host, address in self.addresses.items():
            self.shell(host, f"ip addr add {address}/24 dev eth0; ip link set eth0 up")
        for host in self.addresses:  # MPI passes over an interface that has no carrier yet
            self.shell(host, "until grep -q up /sys/class/net/eth0/operstate; do sleep 0.02; done")
        if self._rate:
            self.limit_rate(self._rate)

    def _link(self):
        peer = self._daemons["n2"].pid
        self.shell("n1", f"ip link add eth0 type veth peer name eth0 netns {peer}")


class ManyHosts(TwoHosts):
    """Hosts n1, n2, ... on one switch, inside n1. Its links cannot be limited or cut."""

    def __init__(self, folder, count):
        super().__init__(folder)
        self.addresses = {f"n{number}": f"10.77.0.{number}" for number in range(1, count + 1)}

    def _link(self):
        self.shell("n1", "ip link add switch type bridge; ip link set switch up")
        for host in self.addresses:
            cable = f"ip link add {host} type veth peer name eth0 netns {self._daemons[host].pid}"
            self.shell("n1", f"{cable}; ip link set {host} master switch up")


def _ancestors(pid):
    """Counts them. A process that has ended has none."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/stat").read_bytes()
        return 1 + _ancestors(int(status.rpartition(b")")[2].split()[1]))
    return 0


def _serve(state, host):
    import select

    os.chdir(state)  # a socket's path must be short
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(host)
    server.listen(64)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("up", flush=True)
    while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
        with server.accept()[0] as client:
            if os.fork() == 0:
                server.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                script, streams, _, _ = socket.recv_fds(client, 1 << 17, 3)
                status = subprocess.call(
                    [b"sh", b"-c", script],
                    **dict(zip(("stdin", "stdout", "stderr"), streams, strict=True)),
                    env={"PATH": _SYSTEM_PATH, "HOME": state},
                    start_new_session=True,
                )
                with contextlib.suppress(OSError):
                    client.send(bytes([status & 0xFF]))
                os._exit(0)


def _remote_shell(state, *words):
    os.chdir(state)
    with open("rsh.log", "a") as log:
        print(*words, file=log)
    words = list(words)
    while words[0].startswith("-"):
        del words[: 2 if words[0] in ("-p", "-i", "-o", "-l") else 1]
    host, *command = words
    while os.path.exists("cut"):
        time.sleep(0.1)
    client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        client.connect(host)
    except OSError:
        print(f"ssh: connect to host {host}: No route to host", file=sys.stderr)
        sys.exit(255)
    socket.send_fds(client, [os.fsencode(" ".join(command))], [0, 1, 2])
    sys.exit((client.recv(1) or [255])[0])


if __name__ == "__main__":
    {"serve": _serve, "rsh": _remote_shell}[sys.argv[1]](*sys.argv[2:])
