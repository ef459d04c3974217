import json
import re

import dpl
from examples.running import run_example
from examples.test_finetune_gpt2 import LINES, save_tiny_gpt2
from frameworks.sides import GPUS, needs, with_frameworks


@with_frameworks(*GPUS)
def test_the_trainers_example_learns_and_goes_on(rank_setup, tmp_path):
    needs("transformers", "accelerate")
    import transformers

    text, model, output = tmp_path / "text.txt", tmp_path / "tiny", tmp_path / "tuned"
    if dpl.rank() == 0:
        text.write_text("\n".join(LINES[1:2] * 10))
        save_tiny_gpt2(transformers, model)
    dpl.barrier()
    for epochs in 2, 4:
        options = "--model", model, "--output", output, "--epochs", epochs, "--lr", 0.02
        run_example(rank_setup, "trainer_gpt2.py", text, *options)
    dpl.barrier()
    logs = json.loads((output / "checkpoint-8/trainer_state.json").read_text())["log_history"]
    losses = [log["eval_loss"] for log in logs if "eval_loss" in log]
    assert logs[0]["step"] == 2  # of the first run, which the second has gone on from
    assert losses[-1] < losses[0] - 0.01
    assert (output / "model.safetensors").exists()


@with_frameworks("2-shm")
def test_lightnings_example_learns(rank_setup):
    needs("lightning", "sklearn")
    printed, _ = run_example(rank_setup, "lightning_digits.py", "--epochs", 2)
    if dpl.rank() == 0:
        assert float(re.search(r"accuracy (\d\.\d{4})", printed)[1]) > 0.9
