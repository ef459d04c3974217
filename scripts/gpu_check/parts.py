"""The parts in their order: what each runs, and what counts as a pass."""

import re
from functools import partial

from gpu_check import ROOT, commands, suites
from gpu_check.machine import Machine, last_json
from gpu_check.report import Verdict
from gpu_check.schedule import Part

LEAST_ACCURACY = 97
NOISE = 0.03  # a step that is slower by less counts as no slower


def _verdict(passed: bool) -> Verdict:
    return Verdict.PASSED if passed else Verdict.FAILED


def _launch(
    machine: Machine, seconds: float, ranks: int, *program: object, **variables: str
) -> commands.Finished:
    sharing = ["--share-gpus"] * (ranks > machine.gpus)
    command = [machine.bin / "dpl-run", *sharing, "-np", str(ranks), *program]
    return commands.run(command, seconds, machine.variables | variables)


def _self_check(machine: Machine, seconds: float) -> commands.Finished:
    return _launch(machine, seconds, max(2, machine.gpus), "--check", NCCL_DEBUG="INFO")


def _judge_self_check(machine: Machine, log: str) -> tuple[Verdict, str]:
    if failed := re.findall(r"^  (.*): FAILED$", log, re.MULTILINE):
        return Verdict.FAILED, "; ".join(failed)
    if "GPU, NCCL: passed" not in log:
        return Verdict.FAILED, "no result for NCCL"
    return Verdict.PASSED, f"every backend on {max(2, machine.gpus)} ranks"


def _digits(machine: Machine, seconds: float) -> commands.Finished:
    program = ROOT / "examples/digits.py", "--workers", "2"
    return _launch(machine, seconds, 2, *program, DPL_BACKEND="nccl", TQDM_MININTERVAL="5")


def _judge_digits(_: Machine, log: str) -> tuple[Verdict, str]:
    if not (found := re.search(r"held-out accuracy ([\d.]+)%", log)):
        return Verdict.FAILED, "no accuracy"
    detail = f"accuracy {found[1]}%, of {LEAST_ACCURACY}% needed"
    return _verdict(float(found[1]) >= LEAST_ACCURACY), detail


def _benchmark(script: str, machine: Machine) -> list[object]:
    return [ROOT / "scripts/benchmarks" / script, *["--tiny"] * machine.mocked]


def _step_time(machine: Machine, seconds: float) -> commands.Finished:
    return _launch(machine, seconds, max(2, machine.gpus), *_benchmark("gpu_step.py", machine))


def _judge_step_time(machine: Machine, log: str) -> tuple[Verdict, str]:
    if (result := last_json(log)) is None:
        return Verdict.FAILED, "no times"
    lines, ratios = [], []
    for model, figures in result["models"].items():
        for what, each in figures.items():
            ours, theirs = each["dpl"] * 1e3, each["ddp"] * 1e3
            lines.append(f"{model}, {what}: {ours:.1f}/{theirs:.1f} ms = {ours / theirs:.2f}")
        ratios.append(figures["step"]["dpl"] / figures["step"]["ddp"])
    if machine.mocked or result["shared"]:
        reason = "these are mocks" if machine.mocked else "the ranks shared a GPU"
        return Verdict.MEASURED, "\n".join([f"not judged, since {reason}", *lines])
    return _verdict(max(ratios) <= 1 + NOISE), "\n".join(lines)


def _pass_cost(machine: Machine, seconds: float) -> commands.Finished:
    return _launch(machine, seconds, 1, *_benchmark("pass_cost.py", machine))


def _judge_pass_cost(machine: Machine, log: str) -> tuple[Verdict, str]:
    if (result := last_json(log)) is None:
        return Verdict.FAILED, "no figure"
    costs = ", ".join(f"{tokens:,.0f} tokens in {name}" for name, tokens in result["costs"].items())
    caveat = "; on mocks it means nothing" * machine.mocked
    return Verdict.MEASURED, f"{costs}, for {result['parameters']:,} parameters{caveat}"


def _tests(number: int, title: str, share: int, marks: str, **variables: str) -> Part:
    return Part(number, title, share, partial(suites.run, marks, variables), suites.judge)


_REST = "real_gpus and not beyond_mocks"
_PROGRAMS = f"{_REST} and not on_ranks and not staged"
# The shares are about the seconds that the usual nine minutes leave after the installation.
PARTS = (
    Part(1, "dpl-run --check", 70, _self_check, _judge_self_check),
    _tests(2, "Real kernels and NCCL", 200, "beyond_mocks and on_ranks"),
    _tests(2, "A killed or stuck rank", 90, "beyond_mocks and not on_ranks"),
    Part(3, "Step time, dpl/DDP", 70, _step_time, _judge_step_time),
    Part(3, "pass_cost", 30, _pass_cost, _judge_pass_cost),
    Part(4, "Digits, with workers", 50, _digits, _judge_digits),
    _tests(5, "Other tests on NCCL", 0, f"{_REST} and on_ranks and not staged"),
    # These tests compare what their jobs print, and NCCL logs to stdout by default.
    _tests(6, "Tests of whole programs", 0, _PROGRAMS, NCCL_DEBUG_FILE="/dev/stderr"),
    _tests(7, "Tests, staged backend", 0, "real_gpus and staged"),
)
