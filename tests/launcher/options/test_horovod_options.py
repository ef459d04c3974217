import sys
import time
from pathlib import Path

import pytest

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.table import parse_options
from dpl_launcher.plan.job import plan_job

CONFIG = """\
controller: gloo
params:
  fusion_threshold_mb: 32   # MiB
  cycle_time_ms: 2.5
  hierarchical_allreduce: true
  unknown: [1, 2]
autotune:
timeline: {filename: "my trace.json", mark_cycles: False}
stall_check:
  enabled: yes
  warning_time_seconds: 10
  shutdown_time_seconds: 20
logging: {level: info, with_timestamp: true}
"""
FROM_CONFIG = {
    "HOROVOD_FUSION_THRESHOLD": "33554432",
    "HOROVOD_CYCLE_TIME": "2.5",
    "HOROVOD_HIERARCHICAL_ALLREDUCE": "1",
    "HOROVOD_TIMELINE": "my trace.json",
    "HOROVOD_TIMELINE_MARK_CYCLES": "0",
    "HOROVOD_STALL_CHECK_DISABLE": "0",
    "HOROVOD_STALL_CHECK_TIME_SECONDS": "10",
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "20",
    "HOROVOD_LOG_LEVEL": "INFO",
    "HOROVOD_LOG_HIDE_TIME": "0",
}


def parse(line):
    return parse_options([*line.split(), "python", "train.py"])


def test_tuning_flags_set_variables_and_get_one_note_each():
    settings = parse(
        "--num-proc 2 --mpi --fusion-threshold-mb 0 --no-autotune --log-hide-timestamp "
        "--timeline-filename t.json --no-stall-check --network-interface a --network-interface b"
    )
    assert set(settings.environment.items()) >= {
        ("HOROVOD_FUSION_THRESHOLD", "0"),
        ("HOROVOD_AUTOTUNE", "0"),
        ("HOROVOD_LOG_HIDE_TIME", "1"),
        ("HOROVOD_TIMELINE", "t.json"),
    }
    assert settings.interfaces == ["a", "b"]
    noted = [note.partition(" has no effect: ")[0] for note in settings.notes]
    assert noted == ["--fusion-threshold-mb", "--no-autotune", "--log-hide-timestamp"]
    assert (settings.program.count, settings.stall_timeout, settings.mpi) == (2, 0, None)


def test_mpi_and_v_mean_what_the_command_line_shows():
    assert parse("--mpi").program.argv == ["python", "train.py"]
    assert parse_options(["--horovod", "--mpi", "./train"]).program.argv == ["./train"]
    assert parse("--horovod --mpi bundled").mpi == "bundled"
    assert (parse("-v").action, parse("--horovod -v").action) == ("run", "version")


def test_a_stall_ends_the_job_only_after_the_warning():
    assert parse("--stall-check-shutdown-time-seconds 90").stall_timeout == 90
    assert parse("--stall-check-shutdown-time-seconds 30").stall_timeout == 0


def test_elastic_flags_allow_restarts():
    assert parse("--min-np 1").max_restarts == 0
    elastic = parse("--horovod --min-num-proc 1")
    assert (elastic.max_restarts, elastic.environment["HOROVOD_ELASTIC"]) == (10, "1")
    assert parse("--horovod --min-np 1 --reset-limit 0").max_restarts == 0


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("--jsrun", "--jsrun: not supported"),
        ("--binding-args=x", "--binding-args x: not supported"),
        ("--gloo --mpi", "one of --gloo and --mpi"),
        ("--cycle-time-ms -1", "0 or more"),
        ("--autotune-gaussian-process-noise 2", "from 0 to 1"),
        ("--blacklist-cooldown-range 9 2", "rising"),
        ("--host-discovery-script x -H a:1", "only one of"),
        ("--horovod -np 3 -H a:1,b:1", "more than the 2 slots"),
        ("--config-file missing.yaml", "cannot read the config file"),
    ],
)
def test_refusals(line, text):
    with pytest.raises(LaunchError, match=text):
        plan_job(parse(line), {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_the_config_file_wherever_it_stands(tmp_path, encoding):
    (path := tmp_path / "config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    settings = parse(f"--config-file {path}")
    assert settings.environment == FROM_CONFIG
    assert (settings.stall_warning, settings.stall_timeout) == (10, 20)
    settings = parse(f"--cycle-time-ms 7 --config-file {path} --no-hierarchical-allreduce")
    flags = {"HOROVOD_CYCLE_TIME": "7", "HOROVOD_HIERARCHICAL_ALLREDUCE": "0"}
    assert settings.environment == FROM_CONFIG | flags


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("params:\n  cache_capacity: -3", "params.cache_capacity: -3: must be a whole number"),
        ("params: 3", "params must hold lines"),
        ("timeline: {filename: [a]}", "a single value"),
        ("controller: nccl", "gloo or mpi"),
        ("a: b\n\tc: d", "not valid YAML.*line 2"),
        pytest.param("#" * 70_000, "larger than", id="large"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, content, text):
    (path := tmp_path / "config.yaml").write_text(content)
    with pytest.raises(LaunchError, match=text):
        parse(f"--config-file {path}")


def test_check_build(local):
    out = local.run("-cb").out
    assert "[X] PyTorch" in out and "[ ] TensorFlow" in out


def test_each_rank_gets_horovods_variables_and_prefix(cluster):
    cluster.write("hosts", "n1 slots=2\nn2 slots=1\n")
    names = "RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE HOSTNAME"
    script = "echo " + " ".join(f"$HOROVOD_{name}" for name in names.split()) + "; echo . >&2"
    job = cluster.run("--horovod", "-np", 3, "-hostfile", "hosts", "sh", "-c", script)
    assert sorted(job.out.splitlines()) == [
        "[0]<stdout>:0 3 0 2 0 2 n1",
        "[1]<stdout>:1 3 1 2 0 1 n1",
        "[2]<stdout>:2 3 0 1 1 2 n2",
    ]
    assert "[2]<stderr>:." in job.err


def test_timestamps(local):
    assert local.run("-prefix-timestamp", "date", "+%Y").out.endswith(
        "{0}[0]<stdout>:{0}\n".format(time.strftime("%Y"))
    )


FAKE_DPL = {
    "dpl/__init__.py": "",
    "dpl/compat/__init__.py": "",
    "dpl/compat/horovod/__init__.py": "",
    "dpl/compat/horovod/torch.py": "who = 'dpl'",
}
ASK = "import horovod.torch as hvd; print(hvd.who)"


def test_a_real_horovod_wins_unless_the_flag_is_given(local):
    """Stand-ins for both packages keep torch out of this."""
    for name, text in FAKE_DPL.items():
        local.write(f"ours/{name}", text)
    local.write("real/horovod/__init__.py", "")
    local.write("real/horovod/torch.py", "who = 'real'")
    alias = Path(sys.modules["dpl_launcher"].__file__).with_name("horovod_path")
    for path, who in (f"ours:{alias}", "dpl"), (f"ours:{alias}:real", "real"):
        job = local.spawn([sys.executable, "-c", ASK], env={"PYTHONPATH": path})
        assert job.finish().out == f"{who}\n"
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {ASK!r}])"
    job = local.run("--horovod", "python", "-c", child, env={"PYTHONPATH": "real:ours"})
    assert job.out == "[0]<stdout>:dpl\n"
