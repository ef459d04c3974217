import pytest

from support.hosts import DPL_RUN

FLAKY = """
    import os, sys
    attempt = int(os.environ["DPL_RESTART_COUNT"])
    if os.environ["RANK"] == "1":
        print("attempt", attempt)
        sys.exit(4 if attempt < 2 else 0)
"""
SURVIVOR = """
    import os, time
    from dpl_launcher.runtime.mpi.start import start_mpi
    size, attempt = start_mpi().allreduce(1), os.environ["DPL_RESTART_COUNT"]
    print(f"attempt {attempt} with {size}")
    time.sleep(600 if size == 3 else 0)
"""


@pytest.mark.parametrize(("restarts", "status"), [(1, 4), (5, 0)])
def test_a_failed_job_starts_again(local, restarts, status):
    local.write("flaky.py", FLAKY)
    job = local.run("-np", 2, "--max-restarts", restarts, "flaky.py", status=status)
    assert job.out.splitlines() == [f"attempt {n}" for n in range(min(restarts, 2) + 1)]
    assert job.err.count("exited with status 4") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("least", "status"), [(2, 0), (3, 1)])
def test_the_job_goes_on_without_a_host_that_is_gone(cluster, least, status):
    cluster.write("survivor.py", SURVIVOR)
    job = cluster.start("-H", "n1:2,n2:1", "--max-restarts", 1, "--min-np", least, "survivor.py")
    job.wait_for("attempt 0 with 3", times=3)
    cluster.hosts.power_off("n2")
    assert "rank 2 on n2 was lost" in job.finish(status).err
    assert job.out.count("attempt 1 with 2") == (0 if status else 2)
    assert ("fewer than --min-np 3" if status else "going on without n2, with -np 2") in job.err


@pytest.mark.slow
def test_a_spare_host_stands_in_for_one_that_is_gone_from_the_start(cluster):
    job = cluster.run("-np", 2, "-H", "n1:1,gone:1,n2:1", "--min-np", 2, "hostname")
    assert sorted(job.out.split()) == ["n1", "n2"]
    assert "host gone cannot be reached" in job.err


def test_a_low_limit_on_descriptors_is_raised(local):
    low = ["sh", "-c", 'ulimit -Sn 100 && exec "$@"', "sh"]
    job = local.spawn([*low, DPL_RUN, "sh", "-c", "ulimit -Sn"]).finish()
    assert int(job.out) > 100
