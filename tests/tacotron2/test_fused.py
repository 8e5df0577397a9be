"""Each part of the fast path against the plain one, at sizes that fill and overrun its blocks."""

import copy
import math

import pytest
import torch

from ampkit.precision.emulation import emulated_half
from ampkit.precision.execution import plain_path
from ampkit.precision.hardware import allow_tf32, has_onednn
from ampkit.recipes.tacotron2.fused.cpu import attention, loops
from ampkit.recipes.tacotron2.fused.cpu.matmul import add_panels, pack
from ampkit.recipes.tacotron2.fused.lstm import Lstm
from ampkit.recipes.tacotron2.layers import Convolutions, length_mask
from ampkit.recipes.tacotron2.losses import _mel_terms
from ampkit.torch_private import onednn_linear, softmax_backward
from tests.helpers import DTYPES, autocast, relative_error
from tests.tacotron2.tiny import make_recipe

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_WIDE = (
    *("model.encoder_width=18", "model.decoder_width=35"),
    *("model.attention_width=21", "model.attention_kernel=11"),
)


@pytest.fixture
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def results(module, *inputs, dtype=torch.float32):
    """Return the outputs, and the gradients of the parameters and of the float inputs."""
    torch.manual_seed(1)
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    with emulated_half():
        with autocast(inputs[0].device, dtype):
            outputs = module(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        sources = [*module.parameters(), *(x for x in inputs if x.requires_grad)]
        total = sum((3 * x + 1).sin().sum() for x in outputs)
        return [*outputs, *torch.autograd.grad(total, sources), *module.buffers()]


def assert_follows_the_plain_path(module, *inputs, dtype=torch.float32):
    reference = copy.deepcopy(module).double()
    with plain_path():
        want = results(reference, *(x.double() if x.is_floating_point() else x for x in inputs))
    for got, wanted in zip(results(module, *inputs, dtype=dtype), want, strict=True):
        assert relative_error(got, wanted) < _TOLERANCES[dtype]


def aligner_and_inputs(device="cpu", steps=9):
    mask = length_mask(torch.tensor([13, 1, 7, 12, 13, 2, 9]), 13)
    inputs = torch.randn(steps, 7, 8), torch.randn(7, 13, 18), mask
    return [x.to(device) for x in (make_recipe(*_WIDE).tacotron.decoder.aligner, *inputs)]


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (128, 16), (300, 53)])
def test_the_packed_matmul_adds_the_product_and_writes_nothing_else(inputs, outputs):
    weight = torch.randn(outputs, inputs).T
    panels = pack(weight)
    for rows in (1, 2, 3, 4, 5, 6, 7, 19):
        x, out = torch.randn(rows, inputs), torch.randn(rows + 1, outputs)
        want = out + torch.cat([x @ weight, torch.zeros(1, outputs)])
        add_panels(0, len(panels), out[:rows].numpy(), x.numpy(), panels)
        torch.testing.assert_close(out, want, rtol=1e-5, atol=1e-4)


@pytest.mark.usefixtures("_three_threads")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("large", [False, True])
def test_the_cpus_loops_follow_the_plain_path(monkeypatch, dtype, large):
    if large:
        monkeypatch.setattr(attention, "_WORTH_FACTORING", math.inf)
        monkeypatch.setattr(loops, "_STAYS_IN_CACHE", 0)
    assert_follows_the_plain_path(*aligner_and_inputs(), dtype=dtype)
    assert_follows_the_plain_path(Lstm(5, 37), torch.randn(9, 7, 5), dtype=dtype)


def test_a_large_half_precision_weight_needs_no_onednn(monkeypatch):
    monkeypatch.setattr(loops, "_STAYS_IN_CACHE", 0)
    monkeypatch.setattr(loops, "has_onednn", lambda _: False)
    assert_follows_the_plain_path(Lstm(5, 37), torch.randn(9, 7, 5), dtype=torch.bfloat16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_aligner_follows_the_plain_path_over_several_chunks(device, dtype):
    allow_tf32(device, False)
    assert_follows_the_plain_path(*aligner_and_inputs(device, steps=66), dtype=dtype)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["attention.energy", "attention.location", "feedback", "keys"])
def test_the_aligner_hides_no_bad_weight_that_the_plain_path_shows(device, name, bad):
    aligner, *inputs = aligner_and_inputs(device, steps=3)
    with torch.no_grad():
        aligner.get_submodule(name).weight[0, :2] = torch.tensor([bad, -bad])
    for plain in (True, False):
        with plain_path(plain):
            assert not all(x.isfinite().all() for x in results(aligner, *inputs))


def test_a_second_backward_pass_raises_since_the_first_overwrites_the_gates():
    aligner, *inputs = aligner_and_inputs()
    for total in (aligner(*inputs)[0].sum(), Lstm(8, 3)(inputs[0]).sum()):
        total.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()


@pytest.mark.usefixtures("_three_threads")
@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
@pytest.mark.parametrize(("rate", "lengths"), [(0.3, [11, 4, 1]), (0.0, [11, 0, 7])])
def test_convolutions_and_their_statistics_follow_the_plain_path(device, activation, rate, lengths):
    allow_tf32(device, False)
    stack = Convolutions([5, 101, 7], activation, rate, linear_end=True).to(device)
    for norm in stack.norms:
        torch.nn.init.normal_(norm.bias, std=0.3)
    mask = length_mask(torch.tensor(lengths, device=device), 11)
    assert_follows_the_plain_path(stack, torch.randn(3, 11, 5, device=device), mask)


def test_one_frame_leaves_the_running_statistics_alone(device):
    stack = Convolutions([5, 7], torch.relu, 0.0).to(device)
    before = copy.deepcopy(stack.state_dict())
    stack(torch.randn(1, 3, 5, device=device), length_mask(torch.ones(1, device=device), 3))
    torch.testing.assert_close(stack.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_the_fused_norm_passes_on_a_bad_value(device, activation, bad):
    stack, x = Convolutions([5, 7], activation, 0.3).to(device), torch.randn(1, 9, 5, device=device)
    x[0, 4, 0] = bad
    assert stack(x, torch.ones(1, 9, dtype=torch.bool, device=device)).isnan().all()


@pytest.mark.usefixtures("_three_threads")
@pytest.mark.parametrize(("level", "spread"), [(0.0, 1.0), (30.0, 0.02)])
def test_each_mel_loss_of_the_cpu_follows_the_plain_path(level, spread):
    recipe, lengths = make_recipe(), torch.tensor([23, 12, 7, 1])
    mel, target = level + spread * torch.randn(2, 4, 23, 80)

    def terms(x):
        batch = {"mel": target.to(x.dtype), "mel_lengths": lengths}
        return _mel_terms({"decoder": x}, batch, recipe.scaler, recipe.config.loss).values()

    wide = mel.double().requires_grad_()
    for got, want in zip(terms(mel.requires_grad_()), terms(wide), strict=True):
        assert got.item() == pytest.approx(want.item(), rel=1e-4)
        pairs = (got, mel), (want, wide)
        gradients = (torch.autograd.grad(*pair, retain_graph=True)[0] for pair in pairs)
        assert relative_error(*gradients) < 1e-3
    for bad in (math.nan, math.inf):
        assert not any(x.isfinite() for x in terms(mel.index_fill(1, torch.tensor([5]), bad)))


@pytest.mark.skipif(not has_onednn(torch.float32), reason="needs oneDNN")
def test_torch_still_has_the_private_onednn_operators():
    """If this fails after an upgrade of torch, update torch_private.onednn_linear."""
    x, weight = torch.randn(2, 3), torch.randn(4, 3)
    torch.testing.assert_close(onednn_linear(weight, len(x))(x), x @ weight.T)


def test_torch_still_has_the_private_softmax_backward():
    """If this fails after an upgrade of torch, update torch_private.softmax_backward."""
    x, gradient = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3)
    (want,) = torch.autograd.grad(x.softmax(1), x, gradient)
    torch.testing.assert_close(softmax_backward(gradient, x.softmax(1), 1, x.dtype), want)
