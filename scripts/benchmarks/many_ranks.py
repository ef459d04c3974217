"""What dpl-run costs per rank, and the ranks' messages, for a small job and a tenfold one.

    python many_ranks.py [RANKS_PER_HOST]

The ranks do without torch, on eight hosts made of network namespaces. Needs root.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

TESTS = Path(__file__).resolve().parents[2] / "tests"
HOSTS = 8


def measure(hosts: Any, per_host: int, *program: object) -> tuple[dict[str, float], str]:
    layout = ",".join(f"{host}:{per_host}" for host in hosts.addresses)
    command = hosts.dpl_run_command("-H", layout, "--cpu", "--timeout", 600, *program)
    began, size, peak, busy = time.monotonic(), HOSTS * per_host, 0, 0.0
    with tempfile.TemporaryFile("w+") as output:
        job = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output)
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak, busy = max(peak, job.memory_info().rss), sum(job.cpu_times()[:2])
            time.sleep(0.01)
        if job.returncode:
            sys.exit(f"dpl-run ended with status {job.returncode}")
        output.seek(0)
        costs = {"seconds": time.monotonic() - began, "processor": busy, "memory": peak}
        return {"ranks": size} | costs, output.read()


def main(per_host: str = "2") -> None:
    sys.path.insert(0, str(TESTS))
    from support.hosts import ManyHosts, why_unavailable

    if reason := why_unavailable():
        sys.exit(reason)
    results = []
    with tempfile.TemporaryDirectory() as folder, ManyHosts(folder, HOSTS) as hosts:
        for count in (int(per_host), 10 * int(per_host)):
            result, _ = measure(hosts, count, "true")
            _, output = measure(hosts, count, TESTS / "support/light_rank.py")
            sent = list(map(json.loads, output.splitlines()))
            results.append(result | {phase: sum(s[phase] for s in sent) for phase in sent[0]})
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
