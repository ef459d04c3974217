"""How gradients are cut into buckets."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dpl.train.buckets import plan

MIB = 1 << 20


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 40 * MIB)), max_size=40))
def test_each_gradient_is_in_one_bucket_of_its_kind(gradients):
    kinds, sizes = [kind for kind, _ in gradients], [size for _, size in gradients]
    buckets = plan(kinds, sizes)
    assert sorted(index for bucket in buckets for index in bucket) == list(range(len(sizes)))
    for bucket in buckets:
        assert len({kinds[index] for index in bucket}) == 1
        assert bucket == sorted(bucket, reverse=True)


def test_layers_do_not_wait_for_a_large_embedding():
    assert plan("aaa", [64 * MIB, MIB, MIB]) == [[2, 1], [0]]


def test_a_bias_is_not_worth_a_bucket_of_its_own():
    assert plan("aa", [64 * MIB, 1024]) == [[1, 0]]
