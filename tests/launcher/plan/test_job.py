import pytest

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.table import parse_options
from dpl_launcher.plan.job import plan_job

SLURM = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "3,1", "SLURM_NTASKS": "4"}


def plan(text, **environ):
    return plan_job(parse_options([*text.split(), "x"]), {"CUDA_VISIBLE_DEVICES": ""} | environ)


def layout(job):
    return " ".join(f"{host}:{len(ranks)}" for host, ranks in job.blocks)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "localhost:1"),
        ("-np 9", "localhost:9"),
        ("-H a:2,b:3", "a:2 b:3"),
        ("-H a,b,a", "a:2 b:1"),
        ("-np 3 -H a:2,b:2,c:2", "a:2 b:1"),
        ("-np 5 -H a,b", "a:3 b:2"),
        ("-np 6 -H a:1,b:2", "a:3 b:3"),
        ("-N 2 -H a:8,b:8", "a:2 b:2"),
        ("-np 3 -ppn 2 -hosts a,b,c", "a:2 b:1"),
        ("-np 6 --map-by node -H a:4,b:1,c:4", "a:3 b:1 c:2"),
        ("-np 1 -H a x : -np 2 -H a,b", "a:2 b:1"),
        ("-H a:2,b:2 -np 1 x : -np 2", "a:2 b:1"),
    ],
)
def test_placement(text, expected):
    assert layout(plan(text)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", "n1:3 n2:1"), ("-np 2", "n1:2"), ("-N 1", "n1:1 n2:1"), ("-H n1", "n1:3")],
)
def test_placement_in_an_allocation(text, expected):
    assert layout(plan(text, **SLURM)) == expected


def test_more_ranks_than_slots_are_noted_unless_meant():
    assert "3 ranks are more than the 2 slots" in plan("-np 3 -H a:2").settings.notes[0]
    assert plan("-np 3 -H a:2 --oversubscribe").settings.notes == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-np 3 -H a:2 --nooversubscribe", "more than the 2 slots"),
        ("-H a:0", "none of the listed hosts has a slot"),
        ("-H a:257", "past the limit of 256"),
        ("-np 2 --min-np 3", "more than the job's 2 ranks"),
        ("-H a x : -H b x : -H a", "must be consecutive"),
        ("-f absent", "cannot read the host file absent"),
        ("x : -np 1 :", "no program to run"),
    ],
)
def test_impossible_jobs_are_refused(text, message):
    with pytest.raises(LaunchError, match=message):
        plan(text)


def test_ten_thousand_hosts(tmp_path):
    (tmp_path / "hosts").write_text("".join(f"n{n} slots=8\n" for n in range(10_000)))
    job = plan(f"--hostfile {tmp_path}/hosts --map-by node -np 70001")
    assert job.blocks[0] == ("n0", range(8))
    assert job.blocks[-1] == ("n9999", range(69_994, 70_001))


def test_a_job_shrinks_to_no_less_than_min_np():
    job = plan("-np 6 -H a:2,b:2,c:2,d:1 --min-np 4")
    assert layout(job.without({"a"})) == "b:2 c:2 d:1"
    assert job.without({"a", "b"}) is None


@pytest.mark.parametrize(
    "hosts",
    [
        ["localhost:0", "a:2", "b:2"],
        ["localhost,", "a,b"],
        ["a:2 b:2"],
        ["a b"],
        ["localhost", "b"],
    ],
)
def test_hosts_parted_by_spaces_are_told_to_use_commas(local, hosts):
    assert "by commas" in local.run("-H", *hosts, "hello.py", status=2).err
