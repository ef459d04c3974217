"""The states of a pass, with no ranks."""

from dpl.train.gradients.state import COUNTS, Backward, GroupState, LastPass, SetState


def test_a_hook_does_not_end_a_pipelines_hold():
    group = GroupState()
    group.hold()
    group.begin_pass()
    assert group.backward is Backward.HELD
    group.begin_last_backward()
    group.begin_pass()
    assert group.backward is Backward.HELD_LAST


def test_a_rank_shadows_passes_from_weight_0_until_it_has_caught_up():
    group = GroupState()
    assert group.kinds_to_shadow(has_optimizer=True) == {COUNTS}
    group.weight_changed(0)
    group.weight_changed(4)  # the loader has moved on
    assert "backward" in group.kinds_to_shadow(has_optimizer=True)
    assert not group.kinds_to_shadow(has_optimizer=False)
    group.begin_pass()
    assert group.kinds_to_shadow(has_optimizer=True) == {COUNTS}
    group.end_pass()
    group.caught_up(4)
    assert group.kinds_to_shadow(has_optimizer=True) == {COUNTS}


def test_a_rank_shadows_more_the_further_it_is_in_join():
    group, seen = GroupState(), []
    for move in group.begin_step, group.enter_join, group.begin_step, group.finish_join:
        move()
        group.count_shadowed()
        seen.append(group.kinds_to_shadow(has_optimizer=True))
    assert {COUNTS} == seen[0] < seen[1] < seen[2] < seen[3]
    assert group.shadowed_when_finished == 1


def test_only_a_reduction_ends_local_gradients():
    state = SetState(GroupState())
    state.end_local_pass()
    state.end_step()  # as after a step that raised
    assert state.is_local
    state.end_reduced_pass(shadowed=False)
    state.end_step()
    assert state.last_pass is LastPass.SETTLED
