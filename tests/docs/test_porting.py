"""Both sides of the diff in the porting guide run, and train the same model."""

import contextlib
import io
import re
from pathlib import Path

import torch

import dpl
from support.ranks import on_ranks

PAGE = Path(__file__).parents[2] / "docs/guide/porting.md"


def scripts():
    """The original and the port."""
    lines = re.search(r"```diff\n(.*?)```", PAGE.read_text(), re.DOTALL)[1].splitlines()
    return ["\n".join(line[1:] for line in lines if line[:1] != other) for other in "+-"]


def run(script, folder):
    """Returns what the script printed, and the weights that it saved."""
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(script, {})
    return printed.getvalue(), torch.load(folder / "run.pt")["model"]


@on_ranks("3-shm")
def test_the_port_trains_as_the_original(tmp_path):
    # The two loaders shuffle in different orders, as the page says.
    original, port = (script.replace("shuffle=True", "shuffle=False") for script in scripts())
    assert "dpl" not in original
    accuracy, weights = run(original, tmp_path / f"original of rank {dpl.rank()}")
    printed, ported_weights = run(port, tmp_path)
    assert printed == (accuracy if dpl.rank() == 0 else "")
    torch.testing.assert_close(ported_weights, weights, atol=1e-4, rtol=0)


@on_ranks("3-shm")
def test_the_port_learns_as_it_is_written(tmp_path):
    printed, _ = run(scripts()[1], tmp_path)
    assert float(re.fullmatch(r"accuracy (.*)%\n", dpl.broadcast_object(printed))[1]) > 85
