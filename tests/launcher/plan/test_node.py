from pathlib import Path

import pytest
import yaml

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.table import parse_options
from dpl_launcher.plan.job import plan_job
from dpl_launcher.plan.node import Node

BATCH = {"SLURM_JOB_NODELIST": "n[1-2]"}
STEP = BATCH | {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "1"}


def plan(line, environ=()):
    return plan_job(parse_options([*line.split(), "train.py"]), dict(environ))


@pytest.mark.parametrize(
    ("line", "environ"),
    [("-H n1,n2,n3", {}), ("-H n1,n2", BATCH), ("", BATCH), ("", STEP | {"SLURM_PTY_PORT": "1"})],
)
def test_node_0_starts_all_ranks_where_it_knows_the_hosts(line, environ):
    job = plan(f"--nnodes 2 --node-rank 0 --master-addr n1 --nproc-per-node 3 {line}", environ)
    assert job.node is None
    assert job.blocks == [("n1", range(3)), ("n2", range(3, 6))]


@pytest.mark.parametrize(
    ("line", "environ", "node"),
    [
        ("--node-rank 0 --master-addr a -N 3", {}, Node(0, 2, "a", 29500)),
        ("--node_rank=1 --master_addr=::1 --master_port=7 -N 3", BATCH, Node(1, 2, "::1", 7)),
        ("--node-rank 0 --master-addr n1 -N 3", STEP, Node(0, 2, "n1", 29500)),
        ("--node-rank 0 --master-addr n1 -H localhost:3", BATCH, Node(0, 2, "n1", 29500)),
        ("--node-rank 1 -N 3", {"MASTER_ADDR": "a", "MASTER_PORT": "7"}, Node(1, 2, "a", 7)),
    ],
)
def test_otherwise_each_host_starts_its_own(line, environ, node):
    job = plan(f"--nnodes 2 {line}", environ)
    assert (job.node, job.size) == (node, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--node-rank 2 --master-addr a", "--node-rank 2 needs --nnodes 3 or more"),
        ("--node-rank 1", "needs --master-addr"),
        ("--rdzv-endpoint a:1", "needs --master-addr and --node-rank"),
        ("--node-rank 1 --master-addr a:1", "'a:1' is not a host name"),
        ("--node-rank 1 --master-addr a..b", "cannot meet at a..b"),
        ("--node-rank 1 --master-addr a -H a,b", "leave out a list of other hosts"),
        ("--node-rank 1 --master-addr a -np 4", "give --nproc-per-node"),
        ("--node-rank 1 --master-addr a --min-np 1", "leave out --min-np"),
        ("--node-rank 0 -H a", "only 1 listed in -H"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    with pytest.raises(LaunchError, match=message):
        plan(f"--nnodes 2 {line}")


@pytest.mark.parametrize("line", ["", "--nnodes 2 --rdzv_id 7 --rdzv_endpoint localhost:29411"])
def test_the_dpl_runs_that_srun_starts_form_one_job(line):
    nodes = [plan(f"-N 4 {line}", STEP | {"SLURM_NODEID": number}) for number in "01"]
    assert [(job.node[:3], job.size) for job in nodes] == [((0, 2, "n1"), 4), ((1, 2, "n1"), 4)]
    other_job = plan(line, STEP | {"SLURM_JOB_ID": "8"})
    assert nodes[0].node.master_port == nodes[1].node.master_port != other_job.node.master_port


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        ("", {"SLURM_STEP_NUM_TASKS": "8"}, "srun has started 8 dpl-runs"),
        ("-H n1,n2", {}, "each would start the whole job"),
        ("--nnodes 3", {}, "srun has 2 nodes"),
    ],
)
def test_under_srun_no_job_runs_twice(line, variables, message):
    with pytest.raises(LaunchError, match=message):
        plan(line, STEP | variables)


def test_srun_may_start_jobs_that_each_keep_to_their_own_host():
    job = plan("-H localhost:2", STEP)
    assert (job.node, job.size) == (None, 2)


def test_the_kubernetes_example_gives_each_pod_its_node_and_pod_0s_name():
    text = (Path(__file__).parents[3] / "examples/batch/kubernetes.yaml").read_text()
    parts = {part["kind"]: part for part in yaml.safe_load_all(text)}
    job, service = parts["Job"], parts["Service"]
    pod = job["spec"]["template"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert service["metadata"]["name"] == pod["spec"]["subdomain"]
    (container,) = pod["spec"]["containers"]
    first_pod = f"{job['metadata']['name']}-0.{pod['spec']['subdomain']}"
    for index in range(job["spec"]["completions"]):
        words = [word.replace("$(NODE_INDEX)", str(index)) for word in container["command"][1:]]
        planned = plan_job(parse_options(words), {})
        assert planned.node == Node(index, job["spec"]["parallelism"], first_pod, 29500)
        assert planned.size == container["resources"]["limits"]["nvidia.com/gpu"]
        assert planned.settings.grace_period < pod["spec"]["terminationGracePeriodSeconds"]
