"""Supervision goes on while nobody takes the output, and nothing is lost without a word."""

import os
import signal

import psutil
import pytest

CHATTER = """
    import os
    open(f"pid-{os.environ['RANK']}", "w").write(f"{os.getpid()}\\n")
    while True:
        os.write(1, b"x" * 9999 + b"\\n")
"""
slow = pytest.mark.slow


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    with open(reader, "rb") as reader, open(writer, "wb") as writer:
        yield reader, writer


def start_chatter(place, *options, **streams):
    program = place.write("chatter.py", CHATTER)
    return place.start(*place.ranks(2), "--stall-warning", 0.3, *options, program, **streams)


def rank_process(place, rank):
    path = place.folder / f"pid-{rank}"
    assert place.until(lambda: path.exists() and path.read_text().endswith("\n"))
    return psutil.Process(int(path.read_text()))


@pytest.mark.parametrize(
    ("event", "status", "report"),
    [
        ("kill", 137, "was killed by SIGKILL"),
        pytest.param("SIGINT", 130, "interrupted", marks=slow),
    ],
)
def test_with_standard_output_unread_the_job_still_ends(local, pipe, event, status, report):
    job = start_chatter(local, stdout=pipe[1]).wait_for("warning: holding back rank")
    assert rank_process(local, 1).io_counters().write_chars < 6 << 20
    assert os.get_blocking(pipe[1].fileno())
    if event == "kill":
        rank_process(local, 1).kill()
    else:
        job.send_signal(signal.Signals[event])
    assert report in job.finish(status).err
    assert "gave up on standard output" in job.err
    assert local.leftovers() == []


@slow
def test_the_timeout_ends_a_job_whose_report_is_unread_too(local, pipe):
    start_chatter(local, "--timeout", 2, stdout=pipe[1], stderr=pipe[1]).finish(124)
    assert local.leftovers() == []


@slow
def test_sigterm_ends_a_job_on_a_terminal_after_ctrl_s(local, terminal):
    job = start_chatter(local, preexec_fn=terminal.log_in)
    terminal.wait_for(b"xxx").type(b"\x13")
    ranks = [rank_process(local, rank) for rank in range(2)]  # the first may take all the room
    assert local.until(lambda: sum(rank.io_counters().write_chars for rank in ranks) > 1 << 20)
    job.terminate()
    job.finish(143)
    assert local.leftovers() == []


@slow
def test_a_file_that_cannot_be_opened_for_now_holds_up_no_signal(local):
    (local.folder / "logs/rank.0").mkdir(parents=True)
    os.mkfifo(local.folder / "logs/rank.0/stdout")
    job = start_chatter(local, "--output-filename", "logs").wait_for("written to the files in")
    job.terminate()
    assert "gave up on the files in" in job.finish(143).err


@slow
def test_a_late_reader_gets_every_byte_and_a_stall_names_it(cluster, pipe):
    script = """
        import os, time
        from dpl_launcher.runtime import reporting
        if os.environ["RANK"] == "1":
            for number in range(2000):
                os.write(1, b"%9999d\\n" % number)
        else:
            while not os.path.exists("held"):
                time.sleep(0.01)
            reporting.stalled([1], "barrier", 60)
    """
    options = ["--stall-warning", 0.3, cluster.write("count.py", script)]
    job = cluster.start(*cluster.ranks(2), *options, stdout=pipe[1])
    pipe[1].close()
    job.wait_for("holding back rank 1 on n2")
    cluster.write("held", "")
    job.wait_for("rank 1 on n2: held back").wait_for(", since nobody takes dpl-run's output")
    assert list(map(int, pipe[0])) == list(range(2000))
    job.finish()


def test_a_full_disk_gets_one_warning_or_else_a_status(local):
    with open("/dev/full", "wb") as full:
        jobs = [
            local.start("-np", 2, "seq", 100_000, stdout=full),
            local.start("sh", "-c", "echo lost >&2", stderr=full),
            local.start("echo", "lost", stdout=full, stderr=full),
        ]
    warning = "dpl-run: warning: cannot write standard output: No space left on device"
    assert jobs[0].finish().err == f"{warning}; output is lost\n"
    assert "could not be written to standard error" in jobs[1].finish().out
    jobs[2].finish(1)
