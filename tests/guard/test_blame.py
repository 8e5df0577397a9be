import logging
import math

import pytest
import torch
from torch import nn

from ampkit import Loss, StepGuard, TrainingDiverged
from ampkit.precision.execution import on_plain_path
from tests.guard.rig import Rig
from tests.helpers import PRECISIONS, assert_same


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def diagnose(*functions, precision="fp16", device="cpu", x=None, **options):
    """Return the report on one step of Linear, `functions` as layers 1, 2 and so on, and Linear."""
    model = nn.Sequential(nn.Linear(4, 4), *map(Apply, functions), nn.Linear(4, 1)).to(device)
    guard = StepGuard(
        model, torch.optim.SGD(model.parameters(), 0.1), precision=precision, **options
    )
    x = (torch.randn(3, 4) if x is None else x).to(device)

    def loss():
        terms = {"fit": model(x).float().mean() / 100, "size": model[0].weight.square().mean()}
        return Loss(terms, 3)

    return guard.step(loss, ids=["a", "b", "c"]).diagnosis


def test_an_overflow_is_named_with_its_range_its_limit_and_its_cure(device):
    report = diagnose(lambda x: x * 0 + 300, lambda x: x * x / 1e4, device=device)
    assert "Where:    2, in the forward pass (test_blame.py:" in report
    assert "mul gave inf from inputs of 300 to 300; 300 to 300" in report
    assert "The true result reaches 9e+04, and fp16 ends at 65504" in report
    assert "Terms:    fit\n" in report
    assert report.endswith("keep 2 in fp32, with fp32_island")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_nan_gradient_is_traced_to_the_layer_and_the_term(device, precision):
    report = diagnose(
        torch.tanh, lambda x: (0 * x).sqrt(), torch.tanh, precision=precision, device=device
    )
    assert "Where:    2, in the backward pass" in report
    assert "SqrtBackward0 gave inf" in report
    assert "Terms:    fit\n" in report


def test_a_mask_and_a_value_that_is_thrown_away_are_not_blamed(device):
    def attend(x):
        return x.masked_fill(torch.eye(3, 4).bool().to(device), -math.inf).softmax(-1)

    def discard(x):
        return torch.where(x > -9, x, (-x.detach().abs()).log()) + torch.empty_like(x).zero_()

    report = diagnose(attend, discard, lambda x: (x - 9).log(), device=device)
    assert "Where:    3," in report
    assert "log gave NaN" in report


def test_a_row_that_is_all_masked_is_blamed_on_the_softmax(device):
    report = diagnose(
        lambda x: x.masked_fill(x < 99, -math.inf), lambda x: x.softmax(-1), device=device
    )
    assert "Where:    2," in report
    assert "softmax gave NaN from inputs of -inf to -inf" in report


def test_a_value_is_followed_through_views_and_writes_in_place(device):
    def spoil(x):
        x = x.clone()
        x[:, 0].div_(0)
        return x

    assert "Where:    1," in diagnose(spoil, lambda x: x.flip(0).T.mul_(2).T, device=device)


def test_a_nan_in_the_data_names_its_row(device):
    x = torch.randn(3, 4)
    x[1, 2] = math.nan
    report = diagnose(x=x, device=device)
    assert "was given an input of shape (3, 4)" in report
    assert "Clips:    b\n" in report


def test_the_log_of_silence_is_blamed_on_the_data():
    assert "Clips:    c\n" in diagnose(x=torch.tensor([[1.0], [2], [0]]).expand(3, 4).log())


def test_an_exception_of_half_precision_alone_is_placed():
    report = diagnose(lambda x: torch.zeros(3, 4).index_copy_(0, torch.arange(3), x))
    assert "Where:    1," in report
    assert report.endswith("keep 1 in fp32, with fp32_island")


def test_a_nan_in_another_guarded_model_is_not_blamed():
    other = nn.Linear(8, 8)
    guard = StepGuard(other, torch.optim.SGD(other.parameters(), 0.1), precision="fp32")
    guard.step(lambda: other(torch.ones(8)).sum())
    other.bias.data.fill_(math.nan)
    assert "Where:    1," in diagnose(lambda x: torch.linalg.cholesky(0 * x.T @ x) + x)


def test_an_exception_is_traced_to_what_made_the_nan(device):
    def check(x):
        return torch.distributions.Normal(x, 1.0).mean

    assert "Where:    1," in diagnose(lambda x: x / 0 * 0, check, device=device)
    assert "Where:    1," in diagnose(lambda x: torch.linalg.cholesky(0 * x.T @ x) + x)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("gradient_norm_overflow", "their norm overflows"),
        ("nan_loss_with_finite_gradients", "add gave NaN"),
        ("poisoned_buffer", "Where:    1,"),
    ],
)
def test_faults_outside_the_layers(device, fault, named):
    rig = Rig("fp32", device)
    assert named in rig.guard.step(getattr(rig, fault)).diagnosis


def test_a_fault_of_the_fast_path_alone_is_blamed_on_it():
    assert "Only the fast path" in diagnose(lambda x: x if on_plain_path() else x * math.nan)


def test_a_diagnosis_changes_nothing_of_the_run(device):
    results = []
    for diagnosing in (True, False):
        rig = Rig("fp16", device, diagnose=diagnosing, promote=False)
        steps = [rig.guard.step(x) for x in (rig.forward_overflow, rig.nan_input, rig.loss)]
        assert [bool(x.diagnosis) for x in steps] == [diagnosing, diagnosing, False]
        assert not any(m._forward_hooks or "forward" in vars(m) for m in rig.model.modules())
        results.append([rig.state(), torch.get_rng_state()])
    assert_same(*results)


def test_healthy_steps_run_once_and_a_run_of_faults_is_diagnosed_a_few_times():
    rig, calls = Rig("bf16", max_skips_in_a_row=70), []
    for _ in range(50):
        rig.guard.step(lambda: calls.append(1) or rig.loss())
    assert len(calls) == 50
    diagnosed = [n for n in range(1, 70) if rig.guard.step(rig.nan_input).diagnosis]
    assert diagnosed == [1, 2, 3, 8, 64]
    with pytest.raises(TrainingDiverged, match=r"(?s)70 steps in a row.*SqrtBackward0.*Remedy:"):
        rig.guard.step(rig.finite_loss_with_nan_gradient)


@pytest.mark.parametrize("kind", ["graph", "iterator"])
def test_a_closure_that_cannot_be_run_twice_is_skipped_with_the_reason(caplog, kind):
    rig = Rig("fp16")
    with torch.autocast("cpu", torch.float16):
        outside = rig.model[0](rig.x).square()
    once, before = iter([outside]), rig.state()
    with caplog.at_level(logging.WARNING):
        result = rig.guard.step(lambda: (outside if kind == "graph" else next(once)).float().sum())
    assert (result.applied, result.retried, rig.guard.scale) == (False, False, 2.0**15)
    assert "the closure cannot be run twice" in caplog.text
    assert "do the whole forward pass inside it" in caplog.text
    assert_same(rig.state(), before)
