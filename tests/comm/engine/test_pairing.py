"""The verdict on calls from different threads, without any process."""

import pytest

from dpl.comm.engine.pairing import Judgement, Origin, Role, Seen, judge

A, B, OTHER = Role("work", 0), Role("work", 1), Role("log")


def call(role, threads=(), **options):
    return Origin(role, {role: Seen.WAITING_HERE, **dict(threads)}, **options)


@pytest.mark.parametrize(
    ("seen", "in_a_further_group", "in_the_default_group"),
    [
        (Seen.WAITING_HERE, Judgement.FAIL, Judgement.FAIL),
        (Seen.HERE, Judgement.HOLD, Judgement.HOLD),
        (Seen.NOWHERE, Judgement.RUN, Judgement.HOLD),
        (Seen.ELSEWHERE, Judgement.RUN, Judgement.RUN),
    ],
)
def test_a_crossing_is_judged_by_the_counterparts(seen, in_a_further_group, in_the_default_group):
    for default_group, expected in (False, in_a_further_group), (True, in_the_default_group):
        first, second = call(A, {B: seen}), call(B, {A: Seen.ELSEWHERE})
        assert judge([first, second], default_group) is expected
        at_last = judge([first, second._replace(stalled=True)], default_group)
        assert at_last is (Judgement.FAIL if expected is Judgement.HOLD else expected)


def test_a_thread_that_only_one_side_has_matters_only_before_its_first_call():
    assert judge([call(A, {OTHER: Seen.NOWHERE}), call(OTHER)], True) is Judgement.RUN
    assert judge([call(A), call(B, {A: Seen.HERE})], True) is Judgement.RUN
    assert judge([call(A), call(B, {A: Seen.NOWHERE})], True) is Judgement.HOLD


def test_one_rank_of_a_side_is_enough_for_a_crossing():
    calls = [call(A), call(A, {B: Seen.WAITING_HERE}), call(B, {A: Seen.HERE})]
    assert judge(calls, True) is Judgement.FAIL


def test_threads_of_one_task_may_be_blocked_together_only_if_they_meet_another_task():
    assert judge([call(A, crowded=True), call(A)], True) is Judgement.FAIL
    assert judge([call(A, crowded=True), call(OTHER)], True) is Judgement.RUN


def test_a_thread_that_was_overtaken_may_meet_only_itself():
    assert judge([call(A, overtaken=True), call(B)], False) is Judgement.FAIL
    assert judge([call(A, overtaken=True), call(A)], False) is Judgement.RUN
