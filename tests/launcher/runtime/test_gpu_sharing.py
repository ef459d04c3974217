"""--share-gpus, beside a fake nvidia-smi that shows three GPUs."""

import json
from types import SimpleNamespace

import pytest

from dpl_launcher.options.table import parse_options
from dpl_launcher.plan.job import plan_job
from dpl_launcher.supervisor.startup.rank_specs import agree, start_specs


def variables_by_rank(job):
    found = [json.loads(line)["env"] for line in job.out.splitlines()]
    return sorted(found, key=lambda variables: int(variables["RANK"]))


def test_each_rank_poses_as_a_host_and_it_says_once_that_this_is_slow(gpus):
    job = gpus.run("--share-gpus", "-np", 4, "hello.py")
    ranks = variables_by_rank(job)
    assert len({each["NCCL_HOSTID"] for each in ranks}) == 4
    for each in ranks:
        assert each["DPL_SHARE_GPUS"] == "1"
        assert (each["NCCL_NET"], each["NCCL_SOCKET_IFNAME"]) == ("Socket", "lo")
    assert job.err.count("developing and testing") == job.err.count("slow") == 1


def test_with_enough_gpus_nccl_is_left_alone(gpus):
    ranks = variables_by_rank(gpus.run("--share-gpus", "-np", 3, "hello.py"))
    assert ["NCCL_HOSTID" in each or "NCCL_NET" in each for each in ranks] == [False] * 3


def test_the_users_values_win_unless_nccl_would_refuse_the_ranks(gpus):
    own = {"NCCL_NET": "IB", "NCCL_SOCKET_IFNAME": "ib0", "NCCL_HOSTID": "node"}
    ranks = variables_by_rank(gpus.run("--share-gpus", "-np", 4, "hello.py", env=own))
    assert len({each["NCCL_HOSTID"] for each in ranks}) == 4
    assert (ranks[0]["NCCL_NET"], ranks[0]["NCCL_SOCKET_IFNAME"]) == ("IB", "ib0")
    assert "NCCL_IB_DISABLE" not in ranks[0]


@pytest.mark.slow
def test_one_oversubscribed_host_puts_all_hosts_on_sockets_but_not_on_loopback(cluster):
    job = cluster.with_three_gpus().run("--share-gpus", *cluster.ranks(5), "hello.py")
    ranks = variables_by_rank(job)
    assert len({each["NCCL_HOSTID"] for each in ranks}) == 5
    assert {(each["NCCL_NET"], each.get("NCCL_SOCKET_IFNAME")) for each in ranks} == {
        ("Socket", None)
    }


def test_ranks_that_share_a_gpu_share_the_cores_next_to_it(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    job = plan_job(parse_options(["--share-gpus", "-np", "3", "true"]), {})
    cores = [[cpu] for cpu in range(4)]
    survey = {
        "cores": cores,
        "gpus": [[2, 3], [0, 1]],
        "quota": None,
        "rdma_ports": [],
        "free_port": 1,
    }
    ranks = [SimpleNamespace(number=0, ready=survey, host="here", link=None)] * 3
    orders = start_specs(job, ranks, agree(job, ranks))
    assert [order["cpus"] for order in orders] == [[2], [0, 1], [3]]
