import re
import runpy

import pytest
import torch

import dpl
from examples.running import EXAMPLES, run_example
from support.ranks import on_ranks


@on_ranks("2-shm", "2-gpu")
@pytest.mark.slow
def test_it_learns_and_reports_the_accuracy_of_its_weights(rank_setup):
    pytest.importorskip("sklearn")
    printed, parameters = run_example(rank_setup, "digits.py", "--epochs", 4)

    # Each rank scores its own weights again: alone, on the CPU and with nothing of dpl.
    example = runpy.run_path(str(EXAMPLES / "digits.py"))
    model, (_, held_out) = example["make_model"](), example["load"]()
    images, labels = held_out[:]
    with torch.no_grad():
        for own, trained in zip(model.parameters(), parameters, strict=True):
            own.copy_(trained)
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
    assert accuracy > 0.95
    reported = re.match(r"held-out accuracy ([\d.]+)%", dpl.broadcast_object(printed))
    # A GPU rounds in another way, which may decide one close case.
    assert float(reported[1]) / 100 == pytest.approx(accuracy, abs=1.5 / len(labels))
