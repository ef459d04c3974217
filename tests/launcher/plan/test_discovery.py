import signal

import pytest

GROWING = """
    import os, pathlib, sys
    from dpl_launcher.runtime import commits
    if os.environ["RANK"] == "0":
        print(os.environ["WORLD_SIZE"], "ranks found", len(commits.kept()), "bytes")
        if not commits.kept():
            commits.keep(b"old")
            commits.keep(bytes(3_000_000))
            pathlib.Path("hosts").write_text("localhost:9")
            sys.exit(1)
"""


def test_a_restart_takes_the_hosts_of_that_moment_and_the_last_commit(local):
    local.write("growing.py", GROWING)
    local.write("hosts", "localhost\n")
    script = ["--host-discovery-script", "cat hosts", "--slots-per-host", 2]
    job = local.run("-np", 2, "--max-np", 3, *script, "growing.py")
    assert job.out.splitlines() == ["2 ranks found 0 bytes", "3 ranks found 3000000 bytes"]
    assert not local.leftovers()


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("echo localhost:1", "have 1 of the 2 slots needed after 0.1 s"),
        ("exit 3", "exited with status 3"),
        ("echo 'a;b'", "output, line 1: 'a;b' is not a host name"),
    ],
)
def test_a_script_that_gives_no_hosts(local, script, text):
    options = ["-np", 2, "--elastic-timeout", 0.1, "--host-discovery-script", script]
    assert text in local.run(*options, "true", status=2).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_a_script_that_hangs_ends_with_dpl_run(local, number):
    script = "sleep 600 & echo asking >&2; wait"
    job = local.start("--host-discovery-script", script, "true")
    job.wait_for("asking").send_signal(number)
    job.finish(-9 if number == signal.SIGKILL else 130)
    assert local.until(lambda: not local.leftovers()), local.leftovers()


def test_endless_output_is_refused(local):
    options = ["--dry-run", "--horovod", "--min-np", 1, "--host-discovery-script", "yes node1"]
    assert "prints more than a host file may hold" in local.run(*options, "true", status=2).err
