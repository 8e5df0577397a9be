"""A loss that raises on one batch."""

import math

import pytest
import torch

from tests.guard.rig import Rig
from tests.helpers import PRECISIONS, assert_same


def singular_cholesky(loss):
    return torch.linalg.cholesky(loss * loss.new_zeros(2, 2)).sum()


def nan_mean(loss):
    return torch.distributions.Normal(loss * math.nan, 1.0).entropy()


def nan_probability(loss):
    with torch.autocast(loss.device.type, enabled=False):  # CUDA's autocast refuses it.
        return torch.nn.functional.binary_cross_entropy(loss * math.nan, loss.new_ones(()))


def own_message(loss):
    raise RuntimeError("decoder loss is NaN")


def own_test_with_another_message(loss):
    if torch.isnan(loss * math.nan):
        raise ValueError("training exploded")


def own_test_in_steps(loss):
    sound = all(x.isfinite() for x in [loss / 0])
    if not sound:
        message = "bad batch"
        print(message)
        raise RuntimeError(message)


def nan_spread(loss):
    return torch.normal(loss, loss * math.nan)


# Compiled from text, because pytest would add the expression to the message.
bare_assert = {}
exec("def bare_assert(loss):\n    assert (loss / 0).isfinite()", bare_assert)

NUMERICAL = [
    (singular_cholesky, "not positive-definite"),
    (nan_mean, "Expected parameter loc"),
    (nan_probability, "between 0 and 1"),
    (own_test_in_steps, "bad batch"),
    (nan_spread, "std >= 0"),
    (own_message, "decoder loss is NaN"),
    (own_test_with_another_message, "training exploded"),
    (bare_assert["bare_assert"], "AssertionError"),
]


def shape_error(loss):
    return torch.ones(2, 3) @ torch.ones(2, 3)


def missing_key(loss):
    return {}["nan"]


def shape_check_after_a_nan_check(loss):
    if loss.isnan():
        print("training exploded")
    if loss.dim() != 3:
        raise ValueError("cannot infer the shape of nan_012.wav")


@pytest.mark.parametrize("retry", [True, False])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("raiser", "message"), NUMERICAL)
def test_a_numerical_exception_is_a_skip_with_its_message(
    caplog, device, precision, retry, raiser, message
):
    rig = Rig(precision, device, retry=retry)
    before, scale = rig.state(), rig.guard.scale
    result = rig.guard.step(lambda: raiser(rig.loss()), ids=["clip9"])
    assert not result.applied
    assert message in result.reason
    assert message in caplog.text
    assert "clip9" in caplog.text
    assert_same(rig.state(), before)
    assert rig.guard.scale == (scale / 2 if precision == "fp16" and not retry else scale)


def test_an_exception_that_only_half_precision_raises_is_rescued(caplog, device):
    rig = Rig("fp16", device)
    result = rig.guard.step(
        lambda: -torch.distributions.Normal(rig.model(1e6 * rig.x), 1.0).log_prob(rig.y).mean()
    )
    assert (result.applied, result.retried, rig.guard.scale) == (True, True, 2.0**16)
    assert "Expected parameter loc" in caplog.text


@pytest.mark.parametrize("retry", [True, False])
def test_anomaly_mode_still_lets_the_scale_come_down(device, retry):
    rig = Rig("fp16", device, retry=retry)
    with torch.autograd.set_detect_anomaly(True), pytest.warns(UserWarning, match="Error detected"):
        result = rig.guard.step(rig.backward_overflow)
    assert (result.applied, rig.guard.scale) == (retry, 2.0**15)
    assert "returned nan values" in result.reason


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("bug", [shape_error, missing_key, shape_check_after_a_nan_check])
def test_a_bug_is_raised_after_the_undo(device, precision, bug):
    rig = Rig(precision, device)
    before = rig.state()
    with pytest.raises((RuntimeError, KeyError, ValueError), match=r"shape|nan"):
        rig.guard.step(lambda: bug(rig.loss()))
    assert_same(rig.state(), before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_what_fp32_cannot_help_is_not_retried(error):
    rig, calls = Rig("fp16"), []
    before = rig.state()

    def closure():
        calls.append(rig.loss())
        raise error

    with pytest.raises(error):
        rig.guard.step(closure)
    assert len(calls) == 1
    assert_same(rig.state(), before)


def step_that_raises(message):
    def closure():
        raise ValueError(message)

    return Rig("fp16").guard.step(closure)


@pytest.mark.parametrize(
    "message",
    [
        "infinite loop in sampler",
        "the sampler is infinite, so it has no length",
        "a finite state machine needs a start state",
        "cannot inflect a singular noun",
        "no transcript for wavs/inf.wav",
        "corpora/nan/train is empty",
    ],
)
def test_a_message_that_only_shares_a_word_with_numerical_faults_is_raised(message):
    with pytest.raises(ValueError, match=message):
        step_that_raises(message)


@pytest.mark.parametrize(
    "message",
    [
        "Input contains infinity or a value too large",
        "array must not contain infs or NaNs",
        "Audio buffer is not finite everywhere",
        "the gradient norm is non-finite",
        "got infinite values in the mel",
        "infinite CTC loss",
        "mel_loss is infinite",
        "Singular matrix",
        "loss=nan.",
    ],
)
def test_a_message_about_values_is_a_skip(message):
    assert message in step_that_raises(message).reason


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "MPS backend out of memory (MPS allocated: 9 GB)",
        "HIP error: out of memory",
    ],
)
def test_running_out_of_memory_is_never_retried_whichever_library_says_so(message):
    calls = []

    def closure():
        calls.append(None)
        raise RuntimeError(message)

    with pytest.raises(RuntimeError):
        Rig("fp16").guard.step(closure)
    assert len(calls) == 1
