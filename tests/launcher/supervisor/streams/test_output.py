import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpl_launcher.supervisor.streams.screen import Screen


def written(*writes, tagged=False, terminal=False):
    pieces = []
    screen = Screen(terminal, pieces.append)
    for rank, data in writes:
        screen.write(rank, b"[%d] " % rank if tagged else b"", data)
    screen.finish()
    return b"".join(pieces)


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.text("ab\n", min_size=1, max_size=5))))
def test_each_ranks_lines_come_out_whole_and_in_order(writes):
    lines = written(*((rank, text.encode()) for rank, text in writes), tagged=True).splitlines()
    for rank in range(3):
        sent = "".join(text for writer, text in writes if writer == rank).encode().splitlines()
        tag = b"[%d] " % rank
        assert [line[4:] for line in lines if line.startswith(tag)] == sent


def test_one_ranks_bytes_pass_unchanged():
    chunks = [b"a\r", b"\n\xff\x00", b"\r1%", b"\r2%\r", b"\r\n", b"x" * (5 << 20), b"y", b"end"]
    assert written(*((0, chunk) for chunk in chunks)) == b"".join(chunks)


@pytest.mark.parametrize(
    ("terminal", "expected"),
    [
        (False, b"\r[0] 1%\n[1] note\n\r[0] 2%\n"),
        (True, b"\r[0] 1%\r\x1b[K[1] note\n\r[0] 1%\r[0] 2%\n"),
    ],
)
def test_a_progress_bar_makes_way_for_a_line(terminal, expected):
    writes = [(0, b"\r1%"), (1, b"note\n"), (0, b"\r2%"), (0, b"\n")]
    assert written(*writes, tagged=True, terminal=terminal) == expected


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("start", [b"", b"\r"])
def test_endless_lines_are_never_repeated(terminal, start):
    writes = [(rank, b"%d" % rank * 100_000) for _ in range(100) for rank in (0, 1)]
    text = written((0, start), (1, start), *writes, terminal=terminal)
    assert text.count(b"0") == text.count(b"1") == 10_000_000


def test_long_lines_of_real_ranks_never_mix(anywhere):
    script = """
        import os
        for _ in range(20):
            for _ in range(10):
                os.write(1, os.environ["RANK"].encode() * 10_000)
            os.write(1, b"\\n")
    """
    options = ["--tag-output", "--output-filename", "logs"]
    job = anywhere.run(*anywhere.ranks(3), *options, anywhere.write("loud.py", script))
    lines = [f"[{rank}] {str(rank) * 100_000}" for rank in range(3) for _ in range(20)]
    assert sorted(job.out.splitlines()) == lines
    assert (anywhere.folder / "logs/rank.2/stdout").read_text() == ("2" * 100_000 + "\n") * 20


def test_on_a_terminal_bars_prompts_and_ctrl_c_work(local, terminal):
    script = """
        import os, sys, time
        if os.environ["RANK"] == "0":
            print("hello", input("name? "), os.get_terminal_size(2).columns, sys.stdout.isatty())
            sys.stderr.write("\\r50%")
        time.sleep(600)
    """
    job = local.start("-np", 2, local.write("ask.py", script), preexec_fn=terminal.log_in)
    terminal.wait_for(b"name? ").type(b"you\n")
    terminal.wait_for(b"hello you 111 True").wait_for(b"\r50%").type(b"\x03")
    job.finish(128 + signal.SIGINT)
    terminal.wait_for(b"dpl-run: interrupted")
