"""Runs the benchmarks and prints a table for each. Uses GPUs, with NCCL, where there are two."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import plots

HERE = Path(__file__).resolve().parent
DOCS = HERE.parents[1] / "docs"
YARDSTICK = ("lenet", "wide", "deep", "transformer")
SYSTEMS = {"ddp": "DDP", "dpl": "dpl", "dpl-shard": "dpl, `shard=True`"}
SHARDED = ("transformer", "distilgpt2")
MIB = 1 << 20
Times = dict[str, float]


def launch(
    script: str,
    *arguments: object,
    ranks: int = 2,
    options: Sequence[str] = (),
    under: Sequence[object] = (),
) -> Any:
    """The script's JSON line. With no ranks it runs under plain Python."""
    starter = ["dpl-run", "-np", ranks, "--timeout", 900, *options] if ranks else [sys.executable]
    words = [*under, HERE.parent / "isolated", *starter, HERE / script, *arguments]
    command = list(map(str, words))
    print("running", script, *arguments, file=sys.stderr)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=1200)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def time_steps(workload: str, *systems: str, rounds: int = 21, **job: Any) -> Times:
    """Gives every system torch's fused optimizer kernel, which shard=True switches on by itself.

    The system `unfused` is `silent` without it.
    """
    names = ["silent" if each == "unfused" else f"{each}+fused" for each in systems]
    seconds = launch("step_time.py", workload, *names, "--rounds", rounds, **job)
    return {system: seconds[name] for system, name in zip(systems, names, strict=True)}


def table(heads: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    heads = list(heads)
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def ratios(runs: Sequence[Times], system: str, base: str = "silent") -> list[float]:
    return [run[system] / run[base] for run in runs]


def spread(values: Sequence[float], digits: int = 2) -> str:
    middle, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low}-{high})"


def milliseconds(runs: Sequence[Times], system: str) -> str:
    return f"{1e3 * statistics.median(run[system] for run in runs):,.1f} ms"


def step(options: argparse.Namespace) -> str:
    runs: dict[str, list[Times]] = {name: [] for name in YARDSTICK}
    for _ in range(options.runs):
        for name in YARDSTICK:
            whole = ["whole"] if name == "lenet" else []
            runs[name].append(time_steps(name, "silent", "unfused", *SYSTEMS, *whole))
    if options.write:
        heights = {
            label: {name: statistics.median(ratios(each, system)) for name, each in runs.items()}
            for system, label in SYSTEMS.items()
        }
        plots.step_time(heights, DOCS / "step-time.png")
    rows = [["No communication", *(milliseconds(each, "silent") for each in runs.values())]]
    for system, label in SYSTEMS.items():
        rows.append([label, *(spread(ratios(each, system)) for each in runs.values())])
    kernel = [spread(ratios(each, "silent", "unfused")) for each in runs.values()]
    gains = [spread(ratios(runs["lenet"], "whole", s)) for s in ("dpl", "silent")]
    return (
        f"{table(['', *YARDSTICK], rows)}\n\nLeNet's batch of 64 is {gains[0]} times as fast on "
        f"two ranks as on one core; with no communication it would be {gains[1]} times.\n\n"
        "The fused kernel's own gain, which needs no dpl and which `shard=True` switches on:\n\n"
        + table(["", *YARDSTICK], [["Step with `fused=True`, over the step without", *kernel]])
    )


def uneven(options: argparse.Namespace) -> str:
    _download_distilgpt2()
    labels = {"ddp": "DDP", "grouped": "DDP, other batches grouped by length", "dpl": "dpl"}
    rows, heights = [], {label: dict[str, float]() for label in labels.values()}
    for name, jobs in ("bytes", options.runs), ("distilgpt2", 1):
        runs = [launch("uneven_lengths.py", name) for _ in range(jobs)]
        times = [run["seconds"] for run in runs]
        for system, label in labels.items():
            gains = ratios(times, "ddp", system)
            heights[label][name] = statistics.median(gains)
            rest = f"{runs[0]['tokens'][system]:.2f}", f"{runs[0]['loss'][system]:.5f}"
            rows.append([f"`{name}`", label, milliseconds(times, system), spread(gains), *rest])
    if options.write:
        plots.uneven_lengths(heights, DOCS / "uneven-lengths.png")
    heads = "Model", "", "Step", "Speed over DDP", "Tokens computed per real one", "Loss"
    return table(heads, rows)


def microbatches(options: argparse.Namespace) -> str:
    equal = [launch("uneven_lengths.py", "equal") for _ in range(options.runs)]
    planning = [launch("uneven_lengths.py", "planning", ranks=0)]
    rows = [
        ["Equal lengths: step over accumulation by hand", spread(ratios(equal, "dpl", "by hand"))],
        ["Planning 4,096 samples for 256 ranks", milliseconds(planning, "4096")],
        ["Planning 65,536 samples for 4,096 ranks", milliseconds(planning, "65536")],
    ]
    return table(["Measure", "Result"], rows)


def allreduce(options: argparse.Namespace) -> str:
    runs = [launch("allreduce_time.py") for _ in range(options.runs)]
    peers = [name for name in runs[0]["4 KiB"] if name != "dpl"]
    rows = []
    for size in runs[0]:
        times = [run[size] for run in runs]
        own = f"{1e6 * statistics.median(each['dpl'] for each in times):,.1f} µs"
        rows.append([size, own, *(spread(ratios(times, peer, "dpl")) for peer in peers)])
    return table(["Size", "dpl", *(f"{peer} / dpl" for peer in peers)], rows)


def _download_distilgpt2() -> None:
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    snapshot_download("distilbert/distilgpt2", allow_patterns=files)


def distilgpt2(options: argparse.Namespace) -> str:
    _download_distilgpt2()
    systems = {"ddp": "DDP", "ddp-zero": "DDP + `ZeroRedundancyOptimizer`"} | SYSTEMS
    run = [time_steps("distilgpt2", "silent", *systems, rounds=5)]
    row = [milliseconds(run, "silent"), *(spread(ratios(run, name)) for name in systems)]
    return table(["No communication", *systems.values()], [row])


def oversubscribed(options: argparse.Namespace) -> str:
    rows = []
    for name in ("lenet", "deep", "transformer"):
        run = [time_steps(name, *SYSTEMS, rounds=5, ranks=8, options=["--cpu"])]
        rows.append([name, *(milliseconds(run, system) for system in SYSTEMS)])
    return table(["Workload", *SYSTEMS.values()], rows)


def memory(options: argparse.Namespace) -> str:
    plain = launch("memory.py", "peak", "silent", ranks=1, options=["--cpu", "--no-keep-heap"])
    rows = []
    for system in ("dpl", "dpl-shard"):
        peaks = [
            launch("memory.py", "peak", system, options=["--cpu", *heap])["peak"] - plain["peak"]
            for heap in ([], ["--no-keep-heap"])
        ]
        growth = launch("memory.py", "growth", system, options=["--cpu"])["growth"]
        rows.append([SYSTEMS[system], *(f"{each / MIB:+.1f} MiB" for each in (*peaks, growth))])
    heads = "", "Peak", "Peak with `--no-keep-heap`", "Growth over 10,000 steps"
    return (
        f"{table(heads, rows)}\n\nOne copy of the gradients is {plain['gradients'] / MIB:.0f} MiB."
    )


def heap(options: argparse.Namespace) -> str:
    rows = []
    for name in YARDSTICK:
        kept, returned = (
            [launch("step_time.py", name, "silent", "dpl", "--rounds", 9, options=flags)]
            for flags in ([], ["--no-keep-heap"])
        )
        times = [milliseconds(run, s) for s in ("silent", "dpl") for run in (returned, kept)]
        rows.append([name, *times])
    heads = "Workload", "No communication, off", "No communication, on", "dpl, off", "dpl, on"
    return table(heads, rows)


def scaling(options: argparse.Namespace) -> str:
    rows = []
    for system, models in launch("scaling.py", options=["--cpu"]).items():
        base = models.pop("base")
        for name, grown in models.items():
            rows.append([SYSTEMS[system], name, *(f"{grown[k] / base[k]:.1f}x" for k in base)])
    return table(["", "Model", "Time", "Optimizer state", "Python objects"], rows)


def hosts(options: argparse.Namespace) -> str:
    runs = [launch("two_hosts.py", "transformer", times, ranks=0) for times in (1, 4)]
    columns = [_on_two_hosts(run) for run in runs]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return table(["", "8 x 64 tokens", "32 x 64 tokens"], rows)


def _on_two_hosts(found: Any) -> dict[str, str]:
    seconds, rate = found["1+1"]["seconds"], found["bits per second"]
    systems = {"ddp": "DDP", "dpl": "dpl", "dpl-bf16": 'dpl, `"bf16"`'}
    cells = {
        "Link": f"{rate / 1e9:.2f} Gbit/s",
        "Backward": milliseconds([found], "backward"),
        "Transfer alone": milliseconds([seconds], "transfer"),
        "Step, no communication": milliseconds([seconds], "silent"),
    }
    on_link = found["1+1"]["bytes"]
    share_sent = {system: on_link[system] / on_link["ddp"] for system in systems}
    for system, label in systems.items():
        paid = (seconds[system] - seconds["silent"]) / seconds["transfer"]
        shares = f"{1 - paid:.0%} saved, {1 - paid / share_sent[system]:.0%} hidden"
        cells[f"Step, {label}"] = f"{milliseconds([seconds], system)}: {shares}"
    for system, label in systems.items():
        sent = (f"{found[layout]['bytes'][system] / MIB:.0f}" for layout in ("1+1", "2+2"))
        cells[f"MiB on the link at 1+1 and 2+2 ranks, {label}"] = ", ".join(sent)
    return cells


def pipeline(options: argparse.Namespace) -> str:
    rows = []
    for width, tokens, dtype in (256, 128, "float32"), (768, 64, "float32"), (128, 32, "bfloat16"):
        shape = "--width", width, "--length", tokens, "--dtype", dtype
        systems = "dpl", "torch", "ideal", "parts"
        runs = [launch("pipeline_step.py", *systems, *shape) for _ in range(options.runs)]
        relative = [spread(ratios(runs, "dpl", peer)) for peer in systems[1:]]
        rows.append([f"{width}, {tokens}, {dtype}", milliseconds(runs, "dpl"), *relative])
    heads = "Width, tokens, dtype", "dpl", "dpl / torch", "dpl / ideal", "dpl / parts"
    return table(heads, rows)


def host_cost_jobs(variants: Sequence[str], runs: int, *arguments: object) -> list[Any]:
    mocks = [HERE.parent / "mock-gpus", "--count-only"]
    subprocess.run([*mocks, "true"], check=True)  # the first time, it installs for minutes
    flags = ["-x", "CUDA_MOCK_NO_SPIN=1"]
    return [
        launch("host_cost.py", variant, *arguments, options=flags, under=mocks)
        for variant in [*variants] * runs
    ]


def host_cost(options: argparse.Namespace) -> str:
    counted = {"Kernels": "kernel", "Events recorded": "event record", "NCCL calls": "nccl call"}
    counted["Waits for the GPU"] = "sync"
    jobs_with: dict[str, list[Any]] = {}
    for job in host_cost_jobs(["plain", "clipped", "sharded"], options.runs):
        for name in job["systems"]:
            jobs_with.setdefault(name, []).append(job["systems"])

    def over_ddp(name: str, clock: str) -> list[float]:
        return [
            each[name]["added"][clock] / each["DDP"]["added"][clock] for each in jobs_with[name]
        ]

    rows = []
    for name, jobs in jobs_with.items():
        first, added = jobs[0][name], [1e3 * each[name]["added"]["all threads"] for each in jobs]
        cells = [added, over_ddp(name, "all threads"), over_ddp(name, "all threads, cold")]
        times = [spread(each) if any(added) else "" for each in cells]
        counts = (f"{first['whole'].get(key, 0):.0f}" for key in counted.values())
        rows.append([name, *times, *counts, f"{first['peak'] / MIB:,.0f}"])
    heads = ["Per step", "Added ms", "Over DDP's", "Over DDP's, cold"]
    silent = [1e3 * each["No communication"]["whole"]["all threads"] for each in jobs_with["DDP"]]
    shards = job["gathering"]
    return (
        f"{table([*heads, *counted, 'Peak MiB'], rows)}\n\n"
        f"The step with no communication takes {spread(silent, 1)} ms. "
        f"With `shard=True` on 8 ranks, the model is gathered by {shards['calls']} "
        f"`ncclAllGather` calls in one group, and {shards['packed']:.1%} of its bytes are packed."
    )


def host_cost_of_loops(options: argparse.Namespace) -> str:
    variants = "loader", "accumulation", "weighted", "microbatches"
    by_name: dict[str, list[Any]] = {}
    for job in host_cost_jobs(variants, options.runs, "--rounds", 60):
        *_, name = job["systems"]
        by_name.setdefault(name, []).append(job["systems"].values())
    rows = []
    for name, jobs in by_name.items():
        silent, ddp, own = zip(*jobs, strict=True)
        whole = [1e3 * each["whole"]["all threads"] for each in silent]
        theirs, ours = ([1e3 * job["added"]["all threads"] for job in each] for each in (ddp, own))
        over = [a / b for a, b in zip(ours, theirs, strict=True)]
        kernels = (each[0]["whole"]["kernel"] - silent[0]["whole"]["kernel"] for each in (ddp, own))
        times = (f"{statistics.median(each):.1f}" for each in (whole, theirs, ours))
        rows.append([name, *times, spread(over), " and ".join(f"{n:.0f}" for n in kernels)])
    heads = ["No communication, ms", "DDP adds", "dpl adds", "Over DDP's", "Kernels that they add"]
    return table(["Per step", *heads], rows)


def launchers(options: argparse.Namespace) -> str:
    runs = [
        [launch("launchers.py", name, ranks=0) for _ in range(options.runs)] for name in YARDSTICK
    ]
    cells = (spread(ratios(each, "torchrun", "dpl-run"), digits=3) for each in runs)
    return table(["", *YARDSTICK], [["Step under torchrun / under `dpl-run`", *cells]])


def fsdp(options: argparse.Namespace) -> str:
    _download_distilgpt2()
    labels = {
        "fsdp-gloo": "FSDP2 on Gloo",
        "fsdp-on-dpl": 'FSDP2 on the "dpl" backend',
        "fsdp-dpl": "The same, with `DistributedOptimizer`",
    }
    columns = [
        [launch("fsdp_step.py", "time", name, "silent", *labels) for _ in range(options.runs)]
        for name in SHARDED
    ]
    rows = [["No communication", *(milliseconds(runs, "silent") for runs in columns)]]
    for system, label in labels.items():
        rows.append([label, *(spread(ratios(runs, system)) for runs in columns)])
    gains = (spread(ratios(runs, "fsdp-gloo", "fsdp-dpl")) for runs in columns)
    return table(["", *SHARDED], [*rows, ["Its speed over Gloo's", *gains]])


def fsdp_memory(options: argparse.Namespace) -> str:
    _download_distilgpt2()
    labels = {"fsdp-gloo": "FSDP2 on Gloo", "fsdp-dpl": "Under dpl"}
    jobs = [(name, ranks) for name in SHARDED for ranks in (2, 4)]
    # Or glibc would raise that threshold as it goes, and hold on to what has been freed.
    flags = ["--no-keep-heap", "-x", "MALLOC_MMAP_THRESHOLD_=65536"]

    def peak(system: str, name: str, ranks: int) -> str:
        found = launch("fsdp_step.py", "peak", name, system, ranks=ranks, options=flags)
        return f"{found['bytes per parameter']:.1f}"

    rows = [[label, *(peak(system, *job) for job in jobs)] for system, label in labels.items()]
    return table(["Bytes per parameter", *(f"{name}, {n} ranks" for name, n in jobs)], rows)


def fsdp_hosts(options: argparse.Namespace) -> str:
    found = launch("fsdp_step.py", "hosts", "transformer", ranks=0)
    rows = [
        [label, *(f"{sent[system] / MIB:.0f}" for sent in found.values())]
        for system, label in {"fsdp-gloo": "FSDP2 on Gloo", "fsdp-dpl": "Under dpl"}.items()
    ]
    return table(["MiB on the link per step", *(f"{each} ranks" for each in found)], rows)


def messages(options: argparse.Namespace) -> str:
    program, rows = HERE.parents[1] / "tests/support/simulated_job.py", []
    for size in (128, 1024):
        counts = launch(str(program), size, ranks=0)
        late, stopped = (
            launch(str(program), size, *ending, ranks=0)["stall"]
            for ending in (("late", size // 2), ("stopped", 0))
        )
        cells = size, size * (size.bit_length() - 1), counts["start"], counts["allreduce"]
        rows.append([f"{each:,}" for each in (*cells, late, stopped, counts["exit"])])
    heads = "N log2 N", "Start", "An all-reduce", "A stall", "A stall of the hub itself", "Exit"
    return table(["Ranks", *heads], rows)


def many_ranks(options: argparse.Namespace) -> str:
    rows = [
        [
            job["ranks"],
            *(f"{1e3 * job[cost] / job['ranks']:.1f} ms" for cost in ("seconds", "processor")),
            f"{job['memory'] / MIB:.1f} MiB",
            *(f"{job[phase]:,}" for phase in ("news", "exit")),
        ]
        for job in launch("many_ranks.py", ranks=0)
    ]
    costs = "The job's time per rank", "`dpl-run`'s processor time per rank", "Its memory"
    return table(["Ranks", *costs, "Messages for news from all", "Messages at exit"], rows)


def compatibility(options: argparse.Namespace) -> str:
    horovod = [[launch("horovod_step.py", name, "--rounds", 15)] for name in YARDSTICK]
    ddp = [[launch("ddp_backend.py", name, "--rounds", 11)] for name in YARDSTICK]
    peer = next(name for name in ddp[0][0] if name != "dpl")
    rows = [
        ["Horovod-style step / no communication", *(spread(ratios(r, "horovod")) for r in horovod)],
        [f"DDP step on dpl / on {peer}", *(spread(ratios(run, "dpl", peer)) for run in ddp)],
    ]
    gain = spread(ratios([launch("ddp_backend.py", "allreduce")["16 MiB"]], peer, "dpl"))
    return (
        f"{table(['', *YARDSTICK], rows)}\n\n`torch.distributed.all_reduce` of 16 MiB is {gain} "
        f"times as fast on dpl as on {peer}."
    )


def frameworks(options: argparse.Namespace) -> str:
    rows = []
    for framework in "Trainer", "Lightning", "Accelerate":
        workloads = launch("frameworks.py", framework)
        peer = next(name for name in workloads["lenet"][0] if name != "dpl")
        cells = (
            f"{milliseconds(turns, 'dpl')}: {spread(ratios(turns, 'dpl', peer))}"
            for turns in workloads.values()
        )
        rows.append([framework, *cells])
    return table([f"Step on dpl: over that on {peer}", *workloads], rows)


def trainer_on_paragraphs(options: argparse.Namespace) -> str:
    _download_distilgpt2()
    rows = []
    for label, kind in ("All weights", "paragraphs"), ("LoRA", "paragraphs-lora"):
        found = launch("frameworks.py", kind)
        stock, ours = found["seconds"].values()
        gap = max(abs(a - b) for a, b in zip(*found["losses"].values(), strict=True))
        tokens = " and ".join(f"{each:.2f}" for each in found["tokens"].values())
        rows.append(
            [label, f"{stock:.2f} s", f"{ours:.2f} s", f"{stock / ours:.2f}", tokens, f"{gap:.0e}"]
        )
    heads = (
        "Stock class",
        "dpl's",
        "Times as fast",
        "Tokens computed per real one",
        "Gap in the loss",
    )
    return table(["", *heads], rows)


def load_memory(options: argparse.Namespace) -> str:
    labels = {"plain": "Plain", "shard": "`shard=True`", "fsdp": "`fully_shard`"}
    labels |= {"pipeline": "Pipeline", "frozen": "All but the biases frozen"}
    heads = ["Training, bytes per parameter", "Loading in a new job", "Training after that"]
    heads += ["Loading again"]
    rows = []
    for mode, label in labels.items():
        heaps = [
            launch("load_memory.py", "peaks", mode, 2, *option, ranks=0)
            for option in ([], ["--no-keep-heap"])
        ]
        columns = ("training", 1), ("new", 2), ("resumed", 2), ("trained", 2)
        cells = (" / ".join(f"{each[key]:.{n}f}" for each in heaps) for key, n in columns)
        rows.append([label, *cells])
    found = launch("load_memory.py", "generators", ranks=0)
    return (
        f"{table(['', *heads], rows)}\n\nWith the generators of 1,024 ranks, saving takes "
        f"{found['save']:.2f} s and loading {found['load']:.2f} s."
    )


def checkpoint(options: argparse.Namespace) -> str:
    _download_distilgpt2()
    labels = {
        "dpl.save": "`dpl.save`",
        "async_save": "torch's `async_save` and `load`",
        "async_save-stager": "torch's, with a stager that keeps its buffers",
        "Checkpointer": "`Checkpointer`",
    }

    def job(system: str, workload: object = "distilgpt2") -> Any:
        return launch("checkpoint_pause.py", workload, system)

    runs = [{system: job(system) for system in labels} for _ in range(options.runs)]
    columns = {"pause": "Training stands still", "first": "The first time"}
    columns |= {"whole": "Until it is on disk", "load": "Loading"}
    rows = [
        [label, *(spread([run[system][key] for run in runs]) for key in columns)]
        for system, label in labels.items()
    ]
    small = [
        [f"{labels[system]}, {count:,}", *(f"{found[key]:.2f}" for key in columns)]
        for system in ("async_save-stager", "Checkpointer")
        for count in (1000, 10_000)
        for found in [job(system, count)]
    ]
    noting, sizes = job("save_on_failure"), job("adapter")
    return (
        f"{table(['Seconds', *columns.values()], rows)}\n\n"
        f"{table(['Small parameters, seconds', *columns.values()], small)}\n\n"
        f"`save_on_failure` takes {milliseconds([noting], 'call')}, which is "
        f"{noting['call'] / noting['step']:.2%} of the step. With `skip_frozen=True`, a LoRA "
        f"adapter of {sizes['adapter'] / 1e6:.1f} MB and its AdamW take "
        f"{sizes['checkpoint'] / 1e6:.1f} MB."
    )


def fastest_split(options: argparse.Namespace) -> str:
    def job(kind: str, ranks: int = 2) -> Any:
        return launch("fastest_split.py", kind, ranks=ranks, options=["--cpu"])[kind]

    phases = [phase for _ in range(options.runs) for phase in job("straggler")["phases"]]
    equal, muon = job("equal"), job("muon")
    by_size, failures = job("memory")["seconds"], job("failures")
    found = by_size.pop("found") / min(by_size.values())
    gains = (spread(ratios(phases, peer, "balanced")) for peer in ("ddp", "even"))
    rows = {
        "One rank at half speed, then the other: the speed over DDP's": next(gains),
        "The same, over that of dpl's even split": next(gains),
        "Equal ranks: the step with `balance=True`, over that without": spread(
            ratios([equal], "balanced", "even"), digits=3
        ),
        "A microbatch size that is found: the step, over the best by hand": f"{found:.2f}",
        f"{failures['failures']} failures for lack of memory: the largest error in a weight": (
            f"{failures['difference']:.0e}"
        ),
        "Muon's update with `shard=True`, over DDP's": spread(ratios([muon], "sharded", "ddp")),
    }
    simulated = job("planner", ranks=1)
    planned = [
        [f"With noise of {noise}", *(f"{mean:.3f} ({worst:.3f})" for mean, worst in each.values())]
        for noise, each in simulated.items()
    ]
    heads = "Samples per rank", *next(iter(simulated.values()))
    return f"{table(['', 'Measured'], rows.items())}\n\n{table(heads, planned)}"


SECTIONS: dict[str, Callable[[argparse.Namespace], str]] = {
    section.__name__: section
    for section in (
        step,
        allreduce,
        memory,
        uneven,
        microbatches,
        fastest_split,
        heap,
        scaling,
        oversubscribed,
        distilgpt2,
        hosts,
        compatibility,
        frameworks,
        trainer_on_paragraphs,
        pipeline,
        host_cost,
        host_cost_of_loops,
        launchers,
        fsdp,
        fsdp_memory,
        fsdp_hosts,
        messages,
        many_ranks,
        load_memory,
        checkpoint,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    choices = ", ".join(SECTIONS)
    parser.add_argument("sections", nargs="*", help=f"all, or {choices} (default: the first three)")
    parser.add_argument("--runs", type=int, default=3, help="of the sections that give a range")
    parser.add_argument(
        "--write", action="store_true", help="update docs/benchmarks.md and the plots"
    )
    options = parser.parse_args()
    names = list(SECTIONS) if options.sections == ["all"] else options.sections or [*SECTIONS][:3]
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no benchmark named {min(unknown)!r}; choose from {choices}")
    for name in names:
        text = SECTIONS[name](options)
        print(f"\n## {name}\n\n{text}", flush=True)
        if options.write:
            page = DOCS / "benchmarks.md"
            before, rest = re.split(f"(?<=<!-- {name} -->\n)", page.read_text())
            page.write_text(f"{before}{text}\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    main()
