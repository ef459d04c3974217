"""A pipeline's gradients are clipped to one norm over all stages, or not at all."""

import math

import pytest
import torch

import dpl
from support.pipelines import (
    Twins,
    assert_close,
    language_batch,
    language_stages,
    mlp_batch,
    mlp_stages,
    token_loss,
)
from support.ranks import on_ranks
from support.told import refused


@on_ranks("2-shm", slow=["2+2"])
def test_a_tied_weight_counts_once_in_the_norm_of_the_stages():
    twins = Twins(language_stages(), token_loss)
    twins.backward(*language_batch(6))
    norm = dpl.clip_grad_norm_(twins.pipe.parameters(), 0.1, group=twins.pipe.stage_group)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(twins.whole.parameters(), 0.1))
    twins.assert_equal_gradients()


@on_ranks("2-shm")
@pytest.mark.parametrize("whose", ["dpl", "torch"])
def test_clipping_a_whole_stage_by_itself_is_refused(whose):
    clip = (dpl if whose == "dpl" else torch.nn.utils).clip_grad_norm_
    twins = Twins(language_stages(), token_loss)
    twins.backward(*language_batch(6))
    with refused("one stage.*max_grad_norm"):
        clip(twins.pipe.parameters(), 0.1)
    clip(twins.pipe.parameters(), math.inf)
    clip(twins.pipe.module.mix.parameters(), 0.01)
    for stage in twins.whole:
        torch.nn.utils.clip_grad_norm_(stage.mix.parameters(), 0.01)
    twins.assert_equal_gradients()


@on_ranks("2-shm", slow=["2+2"])
def test_a_script_may_declare_that_each_stage_has_its_own_norm():
    twins = Twins(mlp_stages(), torch.nn.functional.mse_loss)
    twins.backward(*mlp_batch(6))
    dpl.clip_grad_norm_(twins.pipe.parameters(), 0.01, group=twins.pipe.data_group)
    for stage in twins.whole:
        torch.nn.utils.clip_grad_norm_(stage.parameters(), 0.01)
    twins.assert_equal_gradients()
