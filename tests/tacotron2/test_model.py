import math
from contextlib import nullcontext

import pytest
import torch

from ampkit import fp32_island
from ampkit.precision.emulation import emulated_half
from ampkit.precision.execution import plain_path
from ampkit.precision.hardware import allow_tf32, has_onednn
from ampkit.recipes.tacotron2.dropout import dropout
from ampkit.recipes.tacotron2.model import steps_for
from ampkit.torch_private import has_forward_hooks
from tests.helpers import DTYPES, autocast, relative_error
from tests.tacotron2.tiny import SIZES, make_batch, make_items, make_recipe


def terms_and_gradients(recipe, batch, dtype=torch.float32, plain=False):
    torch.manual_seed(1)
    with plain_path(plain), nullcontext() if has_onednn(dtype) else emulated_half():
        with autocast(batch["mel"].device, dtype):
            terms = recipe.loss(batch).terms
        gradients = torch.autograd.grad(512 * sum(terms.values()), list(recipe.parameters()))
    return torch.stack(list(terms.values())), gradients


def test_base_is_the_published_model():
    with torch.device("meta"):
        recipe = make_recipe("size=base", usual=())
    assert sum(p.numel() for p in recipe.parameters()) == pytest.approx(28.2e6, rel=0.03)
    assert recipe.config.model.r_at(recipe.config.train.max_steps // 2) == 1


def test_the_fast_path_equals_the_plain_one_in_float64():
    recipe, batch = make_recipe().double(), make_batch()
    batch["mel"] = batch["mel"].double()
    fast, plain = (terms_and_gradients(recipe, batch, plain=x) for x in (False, True))
    assert len(fast[0]) == 11
    torch.testing.assert_close(fast, plain, rtol=1e-7, atol=1e-9)
    assert all(gradient.abs().max() > 0 for gradient in fast[1])


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_precision_follows_fp32_with_the_same_dropout(device, dtype, plain):
    allow_tf32(device, False)
    recipe, batch = make_recipe().to(device), make_batch(device)
    terms, gradients = terms_and_gradients(recipe, batch, dtype, plain)
    want, want_gradients = terms_and_gradients(recipe, batch, plain=not plain)
    tolerance = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}[dtype]
    assert terms.dtype == torch.float32
    assert relative_error(terms, want) < tolerance / 20
    flat = (torch.cat([x.flatten() for x in each]) for each in (gradients, want_gradients))
    assert relative_error(*flat) < tolerance


def test_torch_still_keeps_forward_hooks_in_the_same_private_attribute():
    """If this fails after an upgrade of torch, update torch_private.has_forward_hooks."""
    module = torch.nn.Identity()
    with module.register_forward_hook(lambda *_: None):
        assert has_forward_hooks(module)
    assert not has_forward_hooks(module)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_of_each_column_and_keeps_the_mean(device, rate):
    x = torch.ones(20_001, 4, device=device, requires_grad=True)
    y = dropout(x, rate, active=True)
    assert (y == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.015)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (torch.corrcoef(y.T) - torch.eye(4, device=device)).abs().max() < 0.03
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_batches_of_nearby_lengths_have_one_shape():
    batches = [make_recipe().collate(make_items([(n, n // 4), (9, 2)])) for n in (132, 144)]
    assert {(*x["mel"].shape, *x["text"].shape) for x in batches} == {(2, 144, 80, 2, 40)}
    assert batches[0]["mel_lengths"].tolist() == [132, 9]


@pytest.mark.parametrize("r", [1, 4, 6])
def test_teacher_forcing_with_its_own_speech_equals_the_step_by_step_decoder(device, r):
    allow_tf32(device, False)
    model = (
        make_recipe("model.synthesis_dropout=0", "model.prosody_size=0").tacotron.to(device).eval()
    )
    model.r, batch, residuals = r, make_batch(device), []
    torch.nn.init.constant_(model.stop[2].bias, -100.0)
    model.postnet.register_forward_hook(lambda _, inputs, output: residuals.append(inputs[0]))
    with torch.no_grad():
        spoken = model.infer(batch, batch["mel_lengths"])
        lengths = steps_for(batch["mel_lengths"], r) * r
        forced = model(batch | {"mel_lengths": lengths}, residuals[0])
    for index, speech in enumerate(spoken):
        steps, symbols = speech.alignment.shape
        assert (len(speech.mel), speech.stopped) == (lengths[index], False)
        torch.testing.assert_close(speech.mel, forced.postnet[index, : len(speech.mel)])
        torch.testing.assert_close(speech.alignment, forced.alignment[index, :steps, :symbols])


def test_padding_changes_no_clips_output():
    recipe, items = make_recipe().eval(), make_items()
    together = recipe.voice.teacher_force(make_batch(items=items))
    for index, (item, (frames, _)) in enumerate(zip(items, SIZES, strict=True)):
        alone = recipe.voice.teacher_force(make_batch(items=[item]))
        torch.testing.assert_close(alone.postnet[0], together.postnet[index, :frames])
        torch.testing.assert_close(alone.stop[0], together.stop[index, : alone.stop.shape[1]])


def test_padding_changes_no_loss_in_training():
    rates = (f"model.{part}_dropout=0" for part in ("encoder", "prenet", "decoder", "postnet"))
    recipe, batch = make_recipe(*rates), make_batch()
    junk = {
        "mel": torch.cat([batch["mel"], torch.full((3, 11, 80), 9.0)], dim=1),
        "text": torch.cat([batch["text"], torch.full((3, 4), 7)], dim=1),
    }
    junk["mel"][1, SIZES[1][0] :] = -20.0
    torch.testing.assert_close(
        *(terms_and_gradients(recipe, x) for x in (batch, batch | junk)), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("plain", [False, True])
def test_the_cell_and_the_attention_total_keep_fp32s_digits(plain):
    """Each adds a small step to a large sum, where bf16 would stall."""
    aligner = make_recipe().tacotron.decoder.aligner
    with torch.no_grad():
        for parameter in aligner.parameters():
            parameter.zero_()
        # Gates wide open, and 1/1024 into the cell at each step.
        aligner.feed.bias.view(4, -1)[:] = torch.tensor([30, 30, 1 / 1024, 30])[:, None]
        aligner.attention.filters.weight[0, 1, 2] = 0.01
        aligner.attention.location.weight[0, 0] = aligner.attention.energy.weight[0, 0] = -1.0
        aligner.keys.weight[0, 0] = 1.0
    encoded = torch.tensor([0.0, 0.5, 1.0])[None, :, None].expand(1, 3, 8)
    inputs = torch.zeros(600, 1, 8), encoded, torch.ones(1, 3, dtype=torch.bool)
    with torch.no_grad(), plain_path(plain), emulated_half():
        want = aligner(*inputs)
        with autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(aligner(*inputs), want, rtol=0, atol=1e-5)
    assert want[0][-1, 0, -1].item() == pytest.approx(math.tanh(600 / 1024), 1e-3)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "layer", ["decoder.aligner.feedback", "decoder.aligner.feed", "decoder.lstm"]
)
def test_an_island_is_honoured_inside_the_loops(layer, plain):
    recipe, batch = make_recipe(), make_batch()
    module = recipe.tacotron.get_submodule(layer)
    with torch.no_grad():
        next(module.parameters())[0, :2] = torch.tensor([1e6, -1e6])  # inf - inf in fp16.
    for island in (False, True):
        if island:
            fp32_island(module)
        terms, _ = terms_and_gradients(recipe, batch, torch.float16, plain)
        assert terms.isfinite().all() == island


def test_the_stop_loss_trains_the_stop_network_and_nothing_else_does():
    recipe = make_recipe()
    terms, parameters = dict(recipe.loss(make_batch()).terms), dict(recipe.named_parameters())

    def reached(loss):
        gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        return {name for name, x in zip(parameters, gradients, strict=True) if x is not None}

    own = {name for name in parameters if name.startswith("tacotron.stop.")}
    assert reached(terms.pop("stop")) == own
    assert reached(sum(terms.values())) == parameters.keys() - own


@pytest.mark.parametrize("plain", [False, True])
def test_a_step_on_the_meta_device_needs_no_host_sync(plain):
    recipe = make_recipe().to("meta")
    with plain_path(plain):
        sum(recipe.loss(make_batch("meta", make_items([(13, 3)] * 2))).terms.values()).backward()
    assert all(p.grad.is_meta and p.grad.shape == p.shape for p in recipe.parameters())
