"""scripts/gpu-check's own logic. `scripts/gpu-check --rehearse` runs the whole of it."""

import json
import os
import re
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from gpu_check import ROOT, commands, packages
from gpu_check.machine import Machine
from gpu_check.parts import PARTS
from gpu_check.report import Report, Verdict
from gpu_check.schedule import Part, run_parts
from gpu_check.suites import files_with_gpu_tests

MACHINE = Machine(Path(), Path(), gpus=1)


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    script = ROOT / "scripts/gpu-check"
    job = subprocess.run(script, cwd=tmp_path, env=hidden, capture_output=True, text=True)
    assert job.returncode == 2
    assert "no GPU" in job.stderr


def part(code, share=1, limit=None, verdict=Verdict.PASSED):
    def run(_, seconds):
        return commands.run(["sh", "-c", code], limit or seconds)

    return Part(1, "part", share, run, lambda _, log: (verdict, "judged"))


def rows_of(parts, seconds, report):
    run_parts(parts, MACHINE, seconds, report)
    return [(row.verdict, row.detail) for row in report.rows]


def test_it_goes_on_after_a_part_fails_or_hangs(tmp_path, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "secret")
    monkeypatch.setenv("NCCL_DEBUG", "TRACE")
    report = Report(tmp_path / "report")
    parts = [part("echo $((6 * 7)); exit 3"), part("sleep 600", limit=0.1), part("true")]
    assert rows_of(parts, 300, report) == [
        ("FAILED", "exit status 3; judged"),
        ("FAILED", "out of time; judged"),
        ("passed", "judged"),
    ]
    text = report.path.read_text()
    assert "\n42\n" in text and "NCCL_DEBUG: TRACE" in text and "secret" not in text


def test_only_the_lack_of_time_is_excused_in_a_part_without_a_share(tmp_path):
    parts = [
        part("sleep 600", share=0, limit=0.1),
        part("sleep 600", share=0, limit=0.1, verdict=Verdict.FAILED),
        part("true", share=0, verdict=Verdict.UNFINISHED),
    ]
    report = Report(tmp_path / "report")
    assert [row[0] for row in rows_of(parts, 300, report)] == ["unfinished", "FAILED", "FAILED"]
    assert "NOT checked on this GPU" in report.summary()
    assert rows_of([part("exit 1", share=0)], 1, Report(tmp_path / "other")) == [
        ("unfinished", "no time was left to start it")
    ]


def test_a_part_may_use_all_the_time_but_the_shares_of_later_ones(tmp_path):
    def note(_, seconds):
        limits.append(seconds)
        return commands.Finished(0, "")

    limits = []
    parts = [part("", share)._replace(run=note) for share in (1, 2, 1, 0)]
    run_parts(parts, MACHINE, 4000, Report(tmp_path / "report"))
    assert limits == pytest.approx([1000, 3000, 4000, 4000], abs=100)


def times(dpl, shared=False):
    host = {"dpl": 0.009, "ddp": 0.003}
    steps = {"small": {"dpl": 1, "ddp": 2}, "large": {"dpl": dpl, "ddp": 1}}
    models = {name: {"step": step, "host": host} for name, step in steps.items()}
    return f"NCCL version 2\n{json.dumps({'models': models, 'shared': shared})}\n"


def judge(title, log, machine=MACHINE):
    return next(each for each in PARTS if title in each.title).judge(machine, log)


@pytest.mark.parametrize(
    ("title", "log", "verdict", "words"),
    [
        ("--check", "  CPU, MPI: passed\nAll is well.", "FAILED", "no result for NCCL"),
        ("--check", "  CPU, MPI: FAILED\n  GPU, NCCL: passed", "FAILED", "CPU, MPI"),
        ("Digits", "held-out accuracy 96.9%, 1 samples/s", "FAILED", "96.9%"),
        ("Digits", "held-out accuracy 97.0%, 1 samples/s", "passed", "97.0%"),
        ("Step", times(1.0), "passed", "large, host: 9.0/3.0 ms = 3.00"),
        ("Step", times(1.1), "FAILED", "1.10"),
        ("Step", times(1.3, shared=True), "measured", "not judged, since the ranks shared a GPU"),
        ("Step", "Traceback\n{broken}", "FAILED", "no times"),
        ("pass_cost", '{"costs": {"float32": 1500.2}, "parameters": 9}', "measured", "1,500 tok"),
        ("pass_cost", "Traceback", "FAILED", "no figure"),
    ],
)
def test_what_counts_as_a_pass(title, log, verdict, words):
    found, detail = judge(title, log)
    assert found == verdict
    assert words in detail


def test_no_time_is_judged_on_the_mocks():
    verdict, detail = judge("Step", times(5), replace(MACHINE, mocked=True))
    assert verdict == "measured" and "these are mocks" in detail


@pytest.mark.parametrize(
    ("bodies", "verdict", "detail"),
    [
        (["pass", "pytest.skip()"], "passed", "1 passed, 1 skipped"),
        (["pytest.skip()"], "unfinished", "1 skipped"),
        (["pass", "assert 0"], "FAILED", "1 passed, 1 failed"),
        (
            ["pass", "raise KeyboardInterrupt", "pass"],
            "unfinished",
            "1 passed, 2 not run, from test_some.py::test_1 on",
        ),
    ],
)
def test_pytests_own_log_is_read(bodies, verdict, detail, tmp_path):
    tests = [f"def test_{number}(): {body}" for number, body in enumerate(bodies)]
    (tmp_path / "test_some.py").write_text("\n".join(["import pytest", "def test_x(): 0", *tests]))
    command = [sys.executable, "-m", "pytest", "-v", "-k", "not test_x", tmp_path]
    _, log = commands.run(command, 100, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert judge("Real kernels", log) == (verdict, detail)


def test_a_wheel_from_other_sources_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "ROOT", tmp_path)
    (source := tmp_path / "plugin/dpl/a.py").parent.mkdir(parents=True)
    source.write_text("old")
    with zipfile.ZipFile(tmp_path / "dpl-1.whl", "w") as wheel:
        wheel.write(source, "dpl/a.py")
    assert not packages.is_stale(tmp_path)
    source.write_text("new")
    assert packages.is_stale(tmp_path)


def test_the_folder_of_wheels_holds_all_that_the_gpu_tests_import():
    ours = {path.stem for path in (ROOT / "tests").iterdir()} | {"dpl", "dpl_launcher"}
    installed = {re.match(r"\w+", line)[0] for line in [*packages.requirements(), "cupy"]}
    files = files_with_gpu_tests()
    sources = "\n".join(file.read_text() for file in files)
    imported = set(re.findall(r"^(?:from|import) (\w+)", sources, re.MULTILINE))
    assert imported - sys.stdlib_module_names - ours - installed == set()
