"""The guard against a model of its policy, over any sequence of faults."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ampkit import TrainingDiverged
from ampkit.guard.skips import SkipBudget
from tests.guard.rig import Rig
from tests.helpers import PRECISIONS, assert_same

ALWAYS = ["nan_input", "finite_loss_with_nan_gradient", "poisoned_buffer"]
IN_FP16 = ["forward_overflow", "backward_overflow"]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*ALWAYS, *IN_FP16]), max_size=8),
    st.sampled_from(PRECISIONS),
    st.booleans(),
)
def test_each_step_is_applied_whole_or_leaves_no_trace(faults, precision, retry):
    options = {"diagnose": False, "promote": False, "max_skips_in_a_row": 4}
    rig, streak = Rig(precision, retry=retry, max_grad_norm=1.0, **options), 0
    for fault in faults:
        before, scale = rig.state(), rig.guard.scale
        overflows = precision == "fp16" and fault in IN_FP16
        skipped = fault in ALWAYS or (overflows and not retry)
        if (streak := streak + 1 if skipped else 0) == 4:
            with pytest.raises(TrainingDiverged):
                rig.guard.step(getattr(rig, fault))
            assert_same(rig.state(), before)
            return
        result = rig.guard.step(getattr(rig, fault))
        assert result.applied != skipped
        assert result.retried == (retry and precision != "fp32" and (overflows or skipped))
        lowered = (fault == "backward_overflow") if retry else skipped
        assert rig.guard.scale == (scale / 2 if precision == "fp16" and lowered else scale)
        assert rig.scheduler.last_epoch == before[2]["last_epoch"] + result.applied
        if skipped:
            assert_same(rig.state(), before)
        else:
            assert not torch.equal(rig.state()[0]["3.weight"], before[0]["3.weight"])


@given(
    st.lists(st.booleans(), max_size=40), st.integers(1, 6), st.integers(1, 20), st.integers(1, 12)
)
def test_the_budget_is_spent_just_when_a_limit_is_met_and_survives_a_resume(
    pattern, in_a_row, recent, times
):
    budget, history = SkipBudget(in_a_row, recent), []
    for skipped in pattern * times:
        history.append(skipped)
        spent = history[-in_a_row:] == [True] * in_a_row or (
            skipped and sum(history[-200:]) >= recent
        )
        state, budget = budget.state_dict(), SkipBudget(in_a_row, recent)
        budget.load_state_dict(state)
        assert bool(budget.record(skipped=skipped)) == spent
