"""--show-ranks."""

import pytest

from dpl_launcher.supervisor.streams.hidden_output import HiddenErrors

SCRIPT = """
    import os, sys, time
    from pathlib import Path
    rank = os.environ["RANK"]
    print("out", rank)
    print("err", rank, file=sys.stderr)
    Path(f"printed-{rank}").touch()
    while len(list(Path().glob("printed-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    if rank == "1":
        exec(sys.argv[1])
"""


def run(place, shown, code, status, *options):
    script = place.write("talk.py", SCRIPT)
    return place.run(*place.ranks(4), "--show-ranks", shown, *options, script, code, status=status)


def test_hidden_ranks_keep_their_files_and_their_tracebacks(anywhere):
    job = run(anywhere, "0,2-3", "1 / 0", 1, "--output-filename", "logs")
    assert sorted(job.out.splitlines()) == ["out 0", "out 2", "out 3"]
    assert "err 1" not in job.err
    assert "err 3" in job.err
    assert "ZeroDivisionError: division by zero" in job.err
    assert (anywhere.folder / "logs/rank.1/stdout").read_text() == "out 1\n"
    assert (anywhere.folder / "logs/rank.1/stderr").read_text() == "err 1\n"


def test_the_last_words_of_a_rank_that_fails_with_no_traceback_are_shown(local):
    job = run(local, "0", "print('no such data set', file=sys.stderr); sys.exit(3)", 3)
    assert job.err.endswith("rank 1 last wrote:\n    err 1\n    no such data set\n")


@pytest.mark.slow
def test_dpls_own_warnings_are_shown(local):
    code = "import warnings, dpl.comm.warn as w; warnings.warn('theirs'); w.warn('ours')"
    job = run(local, "0", code, 0)
    assert "DplWarning: ours" in job.err
    assert "theirs" not in job.err


def test_a_warning_is_found_whole_however_it_is_cut():
    warnings = b"a.py:3: DplWarning: why\n  step()\nERROR:dpl.comm:dpl: GPU results\n"
    text = b"note\n  indented\n\r1%\r2%\r" + warnings + b"mydpl: no\n"
    for size in (1, 7, len(text)):
        hidden = HiddenErrors()
        pieces = [hidden.sift(text[start : start + size]) for start in range(0, len(text), size)]
        assert b"".join(pieces) == warnings
        assert hidden.last_lines() == "note\n  indented\nmydpl: no"
