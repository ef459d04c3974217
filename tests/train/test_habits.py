"""N processes train as one, whatever the loop looks like."""

from unittest import mock

import pytest
import torch

import dpl
from dpl.train.gradients.buckets import Bucket
from dpl.train.gradients.norm_cache import NormCache
from support.habits import HABITS, REFUSED_WITH_SHARDS
from support.oracle import assert_trains_as_one, mlp, train, wide_models
from support.ranks import TWO_HOSTS, on_ranks

TORCH_OPTIMIZERS = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")  # see HABITS
]
EVERY_HABIT = [
    pytest.param(name, marks=[pytest.mark.slow] * name.startswith("compiled")) for name in HABITS
]
ON_WIDE_MODELS = [
    "plain_loop_with_clipping",
    "zeroing_in_place_after_the_step",
    "accumulation_under_no_sync_with_changing_weights",
    "editing_gradients_through_data_and_numpy",
    "later_hooks_that_scale_gradients",
    "two_optimizers_that_share_a_layer",
    "a_rank_with_no_data_skips_its_pass",
]
# These differ in what a backend is given to move, and not only in what the script does around it.
WITH_TRANSFERS_OF_THEIR_OWN = [
    "plain_loop_with_clipping",
    "state_loaded_on_the_first_rank_alone",
    "accumulation_under_no_sync_with_changing_weights",
    "gradients_as_views_with_gaps_or_in_another_order",
    "editing_gradients_through_data_and_numpy",
    "grad_scaler_with_clipping",
    "parameters_that_some_ranks_or_none_use",
    "sparse_and_dense_gradients_clipped_together",
    "large_dense_embeddings",
    "several_dtypes",
    "closure_with_adam",
    "ranks_that_run_out_of_data",
]


def check_habit(name, **options):
    assert_trains_as_one(*HABITS[name], **options)
    if name not in REFUSED_WITH_SHARDS:
        assert_trains_as_one(*HABITS[name], shard=True, **options)


def spy(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


@on_ranks("3-shm", "2-mpi")
@pytest.mark.parametrize("name", EVERY_HABIT)
def test_habit(name):
    """Training asks a backend only whether it overlaps: MPI does, and shared memory does not."""
    check_habit(name)


@pytest.mark.slow
@on_ranks("3-gloo", "2+1")
@pytest.mark.parametrize("name", WITH_TRANSFERS_OF_THEIR_OWN)
def test_habit_on_the_other_backends(name):
    check_habit(name)


@pytest.mark.slow
@on_ranks("2-mpi")
@pytest.mark.parametrize("name", EVERY_HABIT)
def test_habit_below_the_shipped_thresholds(name):
    check_habit(name, as_shipped=True)


@on_ranks("2-shm", slow=["2-mpi", "2+1"])
@pytest.mark.parametrize("name", ON_WIDE_MODELS)
def test_habit_above_the_shipped_thresholds(name):
    with wide_models():
        check_habit(name, as_shipped=True)


@on_ranks("2-shm", "2-mpi")
def test_only_wide_models_pass_the_shipped_thresholds():
    """Or the two tests above would take the same paths."""

    def paths_taken():
        with spy(Bucket, "deliver") as deliver, spy(NormCache, "add") as add:
            assert_trains_as_one(*HABITS["plain_loop_with_clipping"], as_shipped=True)
        # Shared memory keeps the norm. MPI sends buckets early.
        return add.called or len({call.args[0] for call in deliver.call_args_list}) > 1

    assert not paths_taken()
    with wide_models():
        assert paths_taken()


@on_ranks("1", "8-shm", *TWO_HOSTS[:2])
@pytest.mark.parametrize(
    "name", ["plain_loop_with_clipping", "parameters_that_some_ranks_or_none_use"]
)
def test_other_layouts(name):
    for shard in (False, True):
        assert_trains_as_one(*HABITS[name], shard=shard)


@on_ranks("3-shm", slow=["2-mpi"])
@pytest.mark.parametrize("shard", [False, True, "tensors"])
def test_every_optimizer(shard):
    for name in [*TORCH_OPTIMIZERS, "Lamb"]:

        def script(run, name=name):
            model = run.build(mlp)
            # Muon takes matrices only.
            parameters = [p for p in model.parameters() if p.dim() == 2 or name != "Muon"]
            optimizer = getattr(torch.optim, name, dpl.Lamb)(parameters, lr=0.02)
            return train(run, model, run.wrap(optimizer, model, max_grad_norm=0.2))

        # Muon rounds to bfloat16.
        assert_trains_as_one(script, 1e-3 if name == "Muon" else 1e-9, shard=shard)
