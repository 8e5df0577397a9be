import itertools
import math

import numpy as np
import pytest
import torch
from scipy.fft import idct

from ampkit import StepGuard
from ampkit.engine.optim import ObjectiveOptimizers
from ampkit.recipes.tacotron2 import losses
from ampkit.recipes.tacotron2.evaluation import mcd_dtw
from ampkit.recipes.tacotron2.losses import ssim_loss
from tests.helpers import DTYPES, PRECISIONS, assert_same, autocast, state_of
from tests.tacotron2.tiny import make_batch, make_items, make_recipe


def ssim_by_the_book(x, y, lengths):
    values = []
    for one, other, length in zip(x.double(), y.double(), lengths, strict=True):
        for row, column in itertools.product(range(0, length - 7, 4), range(0, x.shape[2] - 7, 4)):
            pair = torch.stack(
                [z[row : row + 8, column : column + 8].flatten() for z in (one, other)]
            )
            (a, b), cov = pair.mean(1), pair.cov(correction=0)
            level = (2 * a * b + 1e-4) / (a * a + b * b + 1e-4)
            values.append(level * (2 * cov[0, 1] + 9e-4) / (cov.trace() + 9e-4))
    return 1 - torch.stack(values).mean().item()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("level", "spread"), [(0.5, 0.2), (30.0, 0.01)])
def test_ssim_is_exact_even_where_the_mean_dwarfs_the_spread(device, dtype, level, spread):
    x, noise = level + spread * torch.randn(3, 23, 16), spread * torch.randn(3, 23, 16)
    x, y, lengths = x.to(dtype), (x + noise).to(dtype), [23, 12, 7]
    with autocast(device, dtype):
        got = ssim_loss(x.to(device), y.to(device), torch.tensor(lengths, device=device))
    assert got.item() == pytest.approx(ssim_by_the_book(x, y, lengths), abs=1e-4)


def test_a_clip_of_one_frame_and_one_symbol_has_finite_losses():
    terms = make_recipe().loss(make_batch(items=make_items([(1, 1)]))).terms
    assert torch.stack(list(terms.values())).isfinite().all()


def test_guided_attention_charges_only_what_is_off_each_clips_own_diagonal():
    lengths, alignment = torch.tensor([4]), torch.eye(6)[None]
    assert losses._guided_attention(alignment, lengths, lengths, 0.2) == 0
    stuck = torch.eye(6)[[0] * 6][None]
    want = sum(1 - math.exp(-((step / 4) ** 2) / 0.08) for step in range(4)) / 4
    assert losses._guided_attention(stuck, lengths, lengths, 0.2).item() == pytest.approx(want)


def test_the_two_decoders_are_compared_at_the_same_moments():
    coarse = torch.randn(1, 5, 7).softmax(-1)
    fine = torch.nn.functional.interpolate(coarse[:, :4].mT, scale_factor=3, mode="linear").mT
    steps = torch.tensor([12]), torch.tensor([4])
    assert losses._ddc_attention(fine, coarse, *steps, 1 / 3) < 1e-6
    assert losses._ddc_attention(fine.roll(1, 1), coarse, *steps, 1 / 3) > 0.1


def test_the_stop_is_asked_for_at_the_last_step_and_the_one_after():
    logits = torch.zeros(1, 6, requires_grad=True)
    losses._stop(logits, torch.tensor([3]), 5.0).backward()
    assert (8 * logits.grad).tolist() == [[1, 1, -5, -5, 0, 0]]


def test_weights_scale_their_terms_and_a_weight_of_0_drops_one():
    def terms(*overrides):
        torch.manual_seed(0)
        return make_recipe(*overrides).loss(make_batch()).terms

    usual, changed = terms(), terms("loss.decoder_ssim=1.5", "loss.postnet_diff=0")
    assert changed.pop("decoder_ssim").item() == pytest.approx(3 * usual.pop("decoder_ssim").item())
    del usual["postnet_diff"]
    assert_same(changed, usual)


def test_the_kl_is_annealed_by_applied_steps():
    recipe, batch, values = make_recipe("loss.kl_warmup=10", "model.r=[4]").eval(), make_batch(), []
    for step in (0, 4, 9, 500):
        recipe.set_step(step)
        values.append(recipe.loss(batch).terms["prosody_kl"].item())
    assert [x / values[-1] for x in values] == pytest.approx([0.1, 0.5, 1, 1])


def test_the_alignments_are_drawn_together_only_at_first():
    recipe, batch, values = make_recipe("loss.ddc_steps=5"), make_batch(), []
    for step in (4, 5):
        recipe.set_step(step)
        values.append(recipe.loss(batch).terms["ddc_attention"].item())
    assert values[0] > values[1] == 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_collapsed_posterior_trains_and_a_nan_gradient_is_skipped(device, precision):
    recipe, batch = make_recipe("loss.kl_warmup=1", "optimizer=adam").to(device), make_batch(device)
    posterior = recipe.tacotron.prosody.posterior
    with torch.no_grad():
        posterior.weight.zero_()
        posterior.bias[:] = torch.tensor([0, 0, 0, -100, -100, -100])
    guard = StepGuard(
        recipe, ObjectiveOptimizers(recipe, recipe.config.optimizer), precision=precision
    )
    result = guard.step(lambda: recipe.loss(batch))
    assert result.applied
    assert result.terms["prosody_kl"] == pytest.approx(0.05 * 9 * 49.5 / 175)
    assert (posterior.bias[3:] > -100).all()

    before = state_of(recipe)
    posterior.bias.register_hook(
        lambda gradient: gradient.index_fill(0, batch["speaker"][:1], math.nan)
    )
    result = guard.step(lambda: recipe.loss(batch))
    assert (result.applied, result.overflowed) == (False, ("main",))
    assert_same(state_of(recipe), before)


def test_mcd_ignores_pace_and_level_and_is_in_decibels():
    mel = np.random.default_rng(0).normal(size=(20, 80)).astype(np.float32)
    assert mcd_dtw(mel.repeat(2, axis=0) + 3, mel) == pytest.approx(0, abs=1e-4)
    tilt = idct(np.eye(80)[2])
    one_db = tilt / tilt.std() * math.log(10) / 20
    assert mcd_dtw(mel + one_db, mel) == pytest.approx(1, 1e-3)


def test_a_voice_that_never_stops_cannot_be_the_best():
    recipe, scores = make_recipe().eval().requires_grad_(False), []
    for logit in (-100.0, 100.0):
        recipe.tacotron.stop[2].bias.fill_(logit)
        scores.append(recipe.metrics([make_batch(items=make_items([(6, 3), (60, 3)]))]))
    assert [x["speech_error"] / x["mcd_dtw_db"] for x in scores] == pytest.approx([2, 1])
    assert [x["stop_rate"] for x in scores] == [0, 0.5]


def test_mcd_does_not_reward_a_voice_that_drones_on():
    real = np.random.default_rng(0).normal(size=(20, 80)).astype(np.float32)
    short, long = (mcd_dtw(real[:1].repeat(count, axis=0), real) for count in (20, 200))
    assert long == pytest.approx(short)
