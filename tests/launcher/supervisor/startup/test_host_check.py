import sys

import pytest


def test_an_unreachable_host_is_named(cluster):
    job = cluster.run("-H", "n1,n2,n3", "touch", "ran", status=2)
    assert (
        job.err
        == "dpl-run: host n3 cannot be reached (ssh: connect to host n3: No route to host)\n"
    )
    assert not (cluster.folder / "ran").exists()
    assert cluster.until(lambda: not cluster.leftovers()), cluster.leftovers()


@pytest.mark.slow
def test_a_silent_host_is_named_after_the_start_timeout(cluster):
    with cluster.hosts.link_cut():
        job = cluster.run("-H", "n1,n2", "--start-timeout", 1.5, "true", status=2)
        assert "host n2 did not answer within 1.5 s" in job.err
        assert cluster.leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("lacking", ["script", "interpreter"])
def test_a_host_that_lacks_something_is_named(cluster, lacking):
    script = cluster.write("project/train.py", "open('ran', 'w')")
    hidden = script.parent if lacking == "script" else sys.prefix
    cluster.hosts.shell("n2", f"mount -t tmpfs tmpfs {hidden}")
    job = cluster.run("-H", "n1,n2", script, status=2)
    assert {
        "script": f"cannot start rank 1 on n2: there is no file {script}",
        "interpreter": f"host n2 lacks the interpreter {sys.executable}",
    }[lacking] in job.err
    assert not (cluster.folder / "ran").exists()


def test_the_port_and_the_key_reach_the_remote_shell(cluster):
    key = cluster.write("key", "")
    assert cluster.run("-H", "n2", "-p", 2222, "-i", "key", "hostname").out == "n2\n"
    assert f"-p 2222 -i {key}" in (cluster.folder / ".hosts/rsh.log").read_text()
