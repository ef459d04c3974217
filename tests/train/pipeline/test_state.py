"""A pipeline's checkpoint is that of the whole model."""

import pytest
import torch

import dpl
from support.pipelines import (
    Twins,
    Whole,
    adamw,
    assert_close,
    language_batch,
    language_stages,
    stage_count,
    token_loss,
)
from support.ranks import on_ranks


def two_groups(parameters):
    listed = list(parameters)
    groups = [[p for p in listed if (p.dim() > 1) == matrices] for matrices in (True, False)]
    return adamw([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}])


def assert_same_optimizer_state(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    assert_close(actual["state"], expected["state"])


@on_ranks("2-shm", "3-shm", "2+2", "3-sim")
@pytest.mark.parametrize("shard", [False, True])
def test_it_is_the_one_process_checkpoint_in_both_directions(shard, tmp_path):
    def build():
        return Twins(language_stages(stage_count()), token_loss, two_groups, shard=shard)

    twins = build()
    twins.train(language_batch(6) for _ in range(2))
    dpl.save(tmp_path / "staged.pt", model=twins.pipe, optimizer=twins.optimizer)
    saved = torch.load(tmp_path / "staged.pt")
    assert list(saved["model"]) == list(twins.whole.state_dict())
    assert_close(saved["model"], twins.whole.state_dict())
    assert_same_optimizer_state(saved["optimizer"], twins.plain.state_dict())
    model, optimizer = dpl.state_dict(twins.pipe), dpl.state_dict(twins.optimizer)
    if dpl.rank() == 0:
        assert_close(model, twins.whole.state_dict())
        assert_same_optimizer_state(optimizer, twins.plain.state_dict())
    else:
        assert model is optimizer is None

    dpl.save(tmp_path / "plain.pt", model=twins.whole, optimizer=twins.plain)
    for name in ("staged.pt", "plain.pt"):
        resumed = build()
        dpl.load(tmp_path / name, model=resumed.pipe, optimizer=resumed.optimizer)
        dpl.load(tmp_path / name, model=resumed.whole, optimizer=resumed.plain)
        resumed.train([language_batch(6)])


def train_on(path, done, shard):
    """On the ranks: resumes from `done` steps, and makes one more."""
    twins = Twins(language_stages(), token_loss, shard=shard)
    *earlier, batch = (language_batch(6) for _ in range(done + 1))
    for x, y in earlier:
        token_loss(twins.whole(x), y).backward()
        twins.plain.step()
        twins.plain.zero_grad()
    dpl.load(path, missing_ok=not done, model=twins.pipe, optimizer=twins.optimizer)
    twins.train([batch])
    dpl.save(path, model=twins.pipe, optimizer=twins.optimizer)


@pytest.mark.uses_jobs("2+2", "2-shm")
@pytest.mark.slow
def test_it_loads_under_another_number_of_replicas(jobs, tmp_path):
    for done, setup in enumerate(["2+2", "2-shm", "2+2"]):
        arguments = {"path": tmp_path / "c.pt", "done": done, "shard": done < 2}
        jobs.run(setup, __file__, "train_on", arguments)


@on_ranks("2-shm")
def test_stages_keep_options_of_their_own(tmp_path):
    def build(rate):
        stages = language_stages()
        stages[1].words.weight = torch.nn.Parameter(stages[1].words.weight.detach().clone())
        pipe = dpl.Pipeline(stages, token_loss, microbatches=2)
        optimizer = torch.optim.Adam(pipe.named_parameters(), lr=rate * (1 + pipe.stage))
        return {"model": pipe, "optimizer": dpl.DistributedOptimizer(optimizer, pipe)}

    first, second = build(0.25), build(1.0)
    first["model"].train_step(*language_batch(4))
    first["optimizer"].step()
    dpl.save(tmp_path / "c.pt", **first)
    groups = torch.load(tmp_path / "c.pt")["optimizer"]["param_groups"]
    assert [(g["lr"], g["param_names"][0]) for g in groups] == [
        (0.25, "0.words.weight"),
        (0.5, "1.mix.weight"),
    ]
    dpl.load(tmp_path / "c.pt", **second)
    assert_same_optimizer_state(second["optimizer"].state_dict(), first["optimizer"].state_dict())


@on_ranks("2-shm")
def test_tied_weights_that_differ_in_the_file_take_the_first(tmp_path):
    twins = Twins(language_stages(), token_loss)
    state = twins.whole.state_dict()
    state["1.words.weight"] = state["0.words.weight"] + 1
    dpl.save(tmp_path / "c.pt", model=state)
    dpl.load(tmp_path / "c.pt", model=twins.pipe)
    assert_close(twins.pipe.module.words.weight, state["0.words.weight"])


@on_ranks("2-shm")
def test_what_does_not_fit_is_refused(tmp_path):
    twins, longer = Twins(language_stages(), token_loss), Whole(*language_stages(3))
    dpl.save(tmp_path / "c.pt", model=longer, optimizer=adamw(longer.parameters()))
    with pytest.raises(dpl.DplError, match=r"no place for 2\.|1\.words\.weight was not saved"):
        dpl.load(tmp_path / "c.pt", model=twins.pipe)
    with pytest.raises(dpl.DplError, match=r"hold \[7\] parameters.*together hold \[5\]"):
        dpl.load(tmp_path / "c.pt", optimizer=twins.optimizer)
    with pytest.raises(ValueError, match="one stage only"):
        dpl.save(tmp_path / "c.pt", model=twins.pipe, optimizer=adamw(twins.pipe.parameters()))
