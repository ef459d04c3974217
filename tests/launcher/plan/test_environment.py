"""What describes one host stays there."""

import json

import pytest

from dpl_launcher.options.table import parse_options
from dpl_launcher.plan.environment import split_environment
from dpl_launcher.plan.job import plan_job

OWN = {"CUDA_VISIBLE_DEVICES": "GPU-of-n1", "HOSTNAME": "n1", "DISPLAY": ":7", "PBS_NODENUM": "0"}


def environments(cluster, *options, env):
    job = cluster.run(*options, "hello.py", env=env)
    by_host = {each["host"]: each["env"] for each in map(json.loads, job.out.splitlines())}
    return by_host["n1"], by_host["n2"], job.err


def test_hiding_all_gpus_holds_everywhere_unless_a_scheduler_did_it():
    environ = {"CUDA_VISIBLE_DEVICES": ""}
    job = plan_job(parse_options(["-H", "a,b", "true"]), {})
    assert split_environment(job, environ).everywhere == environ
    job = plan_job(parse_options(["true"]), {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "a 1 b 1"})
    assert split_environment(job, environ).at_home == environ


@pytest.mark.slow
def test_a_host_never_gets_another_hosts_variables(cluster):
    cluster.hosts.shell("n1", "mkdir /tmp/pbs.7")
    own = OWN | {"TMPDIR": "/tmp/pbs.7"}
    batch = {"PBS_NODEFILE": str(cluster.write("nodes", "n1\nn2\n")), "PBS_JOBID": "7"}
    first, second, said = environments(cluster, "-np", 2, env=own | batch)
    assert own.items() <= first.items()
    assert (own.keys() & second.keys(), second["PBS_JOBID"], said) == (set(), "7", "")

    first, second, said = environments(cluster, "-H", "n1,n2", env=own)
    assert own.items() <= first.items()
    assert not own.keys() & second.keys()
    assert "`-x CUDA_VISIBLE_DEVICES` sets it on all" in said

    _, second, said = environments(cluster, "-H", "n1,n2", "-x", "CUDA_VISIBLE_DEVICES", env=own)
    assert (second["CUDA_VISIBLE_DEVICES"], said) == ("GPU-of-n1", "")
