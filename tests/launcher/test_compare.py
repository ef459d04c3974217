"""`dpl-run --compare` from the command line. tests/compare has what it finds in which script."""

import os
import signal
import stat
import sys

import pytest

TRAINING = """
    import torch, dpl
    from torch import nn

    waves = torch.arange(400 * 32).view(400, 4, 8).sin()
    data = torch.utils.data.TensorDataset(waves, waves.mT.repeat(1, 1, 4).cos())
    dpl.init()
    attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
    convolution = nn.Conv1d(4, 16, 3, padding=1)
    model = nn.ModuleList([convolution, attention]).to(dpl.device())
    opt = dpl.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model)
    run = dpl.Checkpointer("run", model=model, optimizer=opt)
    try:
        for step, (x, y) in enumerate(dpl.DataLoader(data, 9, shuffle=True), 1):
            opt.zero_grad()
            x = x.to(dpl.device())
            hidden = convolution(x + torch.randn_like(x)).mT
            nn.functional.mse_loss(attention(hidden), y.to(dpl.device())).backward()
            opt.step()
            run.save(step=step)
            run.save_on_failure(step=step)
            dpl.save("kept.pt", model=model)
            if dpl.rank() == 0:
                print(f"step {step} on {dpl.size()}, {dpl.device().type}")
    finally:
        open("finally", "w")
"""
# Logs one step without torch, which saves the time of importing it.
STAND_IN = """
    import json, os, sys, time
    from dpl_launcher.runtime.compare import log

    orders = log.RunOrders(*json.loads(os.environ["DPL_COMPARE"]))
    path, is_alone = orders.logs[int(os.environ["RANK"])], orders.follows is not None
    if "fails alone" in sys.argv and is_alone:
        raise MemoryError
    if "hangs" in sys.argv:
        print("log", path, flush=True)
        time.sleep(600)
    log.append(path, "optimizer", name="SGD", site="here", compression="None", has_local=False)
    log.append(path, "inputs", moment=[0, 1], loaded=0, rows=[], row_shapes=[])
    step = dict.fromkeys(log.QUANTITIES, {}) | {"gradients": {"w": [len(orders.logs), 0.0]}}
    log.append(path, "step", moment=[0, 1], dtypes=[], **step)
"""


def assert_trains_as_one_and_leaves_nothing(local, device, *options):
    local.write("train.py", TRAINING)
    local.write("kept.pt", "an earlier checkpoint")
    job = local.run("--compare", "-np", 2, *options, "train.py")
    steps = [f"step {step} on {size}, {device}" for size in (2, 1) for step in (1, 2, 3)]
    lines = job.out.splitlines()
    assert lines[:7] == [*steps, "Same: 2 ranks train as one process."]
    assert lines[7] == "  AdamW (train.py:10): 3 steps in float32"
    assert (local.folder / "kept.pt").read_text() == "an earlier checkpoint"
    assert list(local.folder.glob("run/*")) == []
    assert not (local.folder / "finally").exists()
    assert [each for each in local.leftovers() if "torchinductor" not in each] == []


@pytest.mark.slow
def test_an_unseeded_script_with_dropout_and_saves(local):
    assert_trains_as_one_and_leaves_nothing(local, "cpu")


@pytest.mark.slow
@pytest.mark.real_gpus
def test_the_same_on_a_gpu_that_the_ranks_share(local):
    if not pytest.importorskip("torch").cuda.device_count():
        pytest.skip("needs a GPU, and torch sees none")
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    local.environ |= {"CUDA_VISIBLE_DEVICES": first, "PATH": os.environ["PATH"]}
    assert_trains_as_one_and_leaves_nothing(local, "cuda", "--share-gpus")


def test_a_difference_gives_status_1(local):
    job = local.run("--compare", "-np", 2, local.write("log.py", STAND_IN), status=1)
    assert "First at step 1 of SGD (here), in 1 of 1 gradients:\n    w  off by 100%" in job.out
    assert "The ranks' gradients are 2 times one process's" in job.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "message"),
    [
        (["-c", "pass"], "the script made no step()"),
        (["-c", "1 / 0"], "the script has failed on 2 ranks"),
        (["log.py", "fails alone"], "the whole batch does not fit one process"),
    ],
)
def test_it_says_why_it_cannot_compare(local, program, message):
    local.write("log.py", STAND_IN)
    job = local.run("--compare", "-np", 2, sys.executable, *program, status=2)
    assert message in job.err
    assert job.out == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--compare -np 1", "needs 2 ranks or more"),
        ("--compare -np 2 --summary", "leave out --timeline and --summary"),
        ("--compare -H localhost:1,elsewhere.invalid:1", "runs on this host alone"),
        ("--compare-steps 0", "must be a whole number of at least 1"),
    ],
)
def test_bad_options(local, options, message):
    assert message in local.run(*options.split(), "hello.py", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_its_files_are_private_and_end_with_it(local, number):
    job = local.start("--compare", "-np", 2, local.write("log.py", STAND_IN), "hangs")
    path = job.wait_for("log", times=2).out.split()[1]
    status = os.stat(path)
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    job.send_signal(number)
    job.finish(130 if number == signal.SIGINT else -number)
    assert "one process" not in job.err
    assert local.until(lambda: not local.leftovers())


@pytest.mark.slow
def test_other_jobs_load_nothing_of_it(local):
    code = "import sys, dpl, dpl_launcher.cli; print([m for m in sys.modules if '.compare' in m])"
    assert local.spawn([sys.executable, "-c", code]).finish().out == "[]\n"
