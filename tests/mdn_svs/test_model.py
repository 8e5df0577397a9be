import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from ampkit.cli.hydra_app import compose
from ampkit.engine.registry import typed
from ampkit.guard.faults.promotion import make_island
from ampkit.precision.emulation import emulated_half
from ampkit.precision.execution import plain_path
from ampkit.precision.hardware import allow_tf32, has_onednn
from ampkit.recipes import winograd
from ampkit.recipes.mdn_svs.config import ModelConfig
from ampkit.recipes.mdn_svs.fused import head_kernel, windows
from ampkit.recipes.mdn_svs.fused.windows import Frames
from ampkit.recipes.mdn_svs.model import Conv1dResnetMDN, PaddedLayout, nnsvs_keys
from ampkit.recipes.mdn_svs.recipe import SingingRecipe
from ampkit.singing.dataset import pack
from ampkit.tensors import map_tensors
from ampkit.torch_private import TorchDispatchMode
from tests.helpers import DTYPES, autocast, relative_error, torch_threads

LENGTHS = [150, 1, 2, 33, 71]


def model(width=8, dim_wise=True, inputs=5, outputs=6):
    return Conv1dResnetMDN(inputs, outputs, ModelConfig(width, 6, 4, dim_wise, True, -7.0))


def run(network, frames, lengths):
    return network(frames, torch.tensor(lengths, device=frames.device), max(lengths))


def recipe_and_batch(device, *overrides, timing=False):
    """A recipe with no pitch model, which has only one path."""
    config = typed(compose(["recipe=mdn_svs", "model.width=16", "model.pitch_width=0", *overrides]))
    prepared = {
        k: {"mean": [0.0] * n, "std": [1.0] * n} for k, n in (("inputs", 5), ("outputs", 67))
    }
    prepared |= {"layout": {"bands": 5}, "timing": {}}
    batch = {
        "inputs": torch.randn(sum(LENGTHS), 5).to(device),
        "targets": torch.randn(sum(LENGTHS), 67).to(device),
        "lengths": torch.tensor(LENGTHS).to(device),
        "longest": max(LENGTHS),
        "singing": torch.ones(sum(LENGTHS), 1).to(device),
    }
    if timing:
        unit = {"mean": [0.0], "std": [1.0]}
        prepared["timing"] = {"duration": {"inputs": unit, "outputs": unit, "frames_per_row": 20}}
        batch |= {f"duration_{x}": torch.randn(9, 1).to(device) for x in ("inputs", "targets")}
    return SingingRecipe(config, prepared).to(device), batch


def both_paths(module, losses):
    """Return each path's terms and gradients, under an arbitrary loss scale."""
    results = []
    for plain in (False, True):
        with plain_path(plain):
            terms = losses()
        gradients = torch.autograd.grad(512 * sum(terms.values()), list(module.parameters()))
        results.append([*terms.values(), *gradients])
    return zip(*results, strict=True)


@pytest.mark.parametrize(
    ("dim_wise", "outputs", "parameters"),
    [(True, 199, 996_436), (False, 199, 894_268), (True, 67, 792_100)],
)
def test_it_has_the_size_of_nnsvss_model(dim_wise, outputs, parameters):
    state = model(128, dim_wise, 86, outputs).state_dict()
    assert (len(state), sum(x.numel() for x in state.values())) == (66, parameters)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_its_weights_convert_one_to_one_to_nnsvss_layout():
    def conv(*sizes, **options):
        return nn.utils.weight_norm(nn.Conv1d(*sizes, **options))

    class Residual(nn.Module):
        def __init__(self, dilation):
            super().__init__()
            dilated = [nn.ReflectionPad1d(dilation), conv(8, 8, 3, dilation=dilation)]
            self.block = nn.Sequential(
                nn.LeakyReLU(0.2), *dilated, nn.LeakyReLU(0.2), conv(8, 8, 1)
            )
            self.shortcut = conv(8, 8, 1)

        def forward(self, x):
            return self.shortcut(x) + self.block(x)

    trunk = nn.Sequential(
        *(nn.ReflectionPad1d(3), conv(5, 8, 7)),
        *(Residual(2**n) for n in range(6)),
        *(nn.LeakyReLU(0.2), nn.ReflectionPad1d(3), conv(8, 8, 7)),
    )
    head = nn.ModuleDict({name: nn.Linear(8, 24) for name in ("log_pi", "log_sigma", "mu")})
    theirs = nn.ModuleDict({"model": nn.ModuleList([nn.ModuleDict({"model": trunk}), None, head])})
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.7)
    ours, x = model(), torch.randn(100, 5)
    keys = nnsvs_keys(6, relu=True)
    assert sorted(keys.values()) == sorted(theirs.state_dict())
    ours.load_state_dict({key: theirs.state_dict()[name] for key, name in keys.items()})
    expected = head["mu"](trunk(x.T[None])[0].T.relu()).view(100, 4, 6)
    assert relative_error(ours.head(run(ours, x, [100])).mu, expected) < 1e-5


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_a_clip_is_not_changed_by_its_neighbours_however_short(plain, dtype, tolerance):
    network, x = model().to(dtype), torch.randn(sum(LENGTHS), 5, dtype=dtype)
    with plain_path(plain):
        alone = [run(network, clip, [len(clip)]) for clip in x.split(LENGTHS)]
        assert relative_error(run(network, x, LENGTHS), torch.cat(alone)) < tolerance
        x[: LENGTHS[0]] = math.nan
        others = run(network, x, LENGTHS)[LENGTHS[0] :]
        assert relative_error(others, torch.cat(alone[1:])) < tolerance


@pytest.mark.parametrize("dim_wise", [True, False])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_the_fast_path_equals_the_plain_one(monkeypatch, device, dim_wise, tied, dtype, tolerance):
    monkeypatch.setattr(
        head_kernel, "_BLOCKS_A_THREAD", 1
    )  # Several chunks, the last of them short.
    allow_tf32(device, False)
    recipe, batch = recipe_and_batch(
        device, f"model.dim_wise={dim_wise}", f"model.tie_voicing={tied}", timing=True
    )
    recipe.to(dtype).duration.eval()
    batch = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, batch)
    for fast, plain in both_paths(recipe, lambda: recipe.loss(batch).terms):
        assert relative_error(fast, plain) < tolerance


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_two_paths_agree_in_half_precision(device, dtype):
    allow_tf32(device, False)
    recipe, batch = recipe_and_batch(device)

    def losses():
        with autocast(device, dtype):
            return recipe.loss(batch).terms

    with nullcontext() if has_onednn(dtype) else emulated_half():
        fast, plain = zip(*both_paths(recipe, losses), strict=True)
    assert {x.dtype for x in fast} == {torch.float32}
    assert relative_error(torch.stack(fast[:3]), torch.stack(plain[:3])) < 1e-3
    # The paths round at different places, which flips different ReLUs. So compare each with fp32.
    _, exact = zip(*both_paths(recipe, lambda: recipe.loss(batch).terms), strict=True)
    fast, plain, exact = (
        torch.cat([x.flatten() for x in side[3:]]) for side in (fast, plain, exact)
    )
    assert relative_error(fast, exact) < 1.25 * relative_error(plain, exact)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", ["tiles", torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("taps", "layers"), [(7, 1), (3, 6)])
def test_each_frame_is_convolved_with_its_own_clip(monkeypatch, threads, kind, taps, layers):
    monkeypatch.setattr(winograd, "_THREAD_TILES", 1)
    monkeypatch.setattr(winograd, "_BLOCK_TILES", 7)
    monkeypatch.setattr(windows, "_THREAD_FRAMES", 1)
    lengths, dtype = torch.tensor(LENGTHS), torch.float32 if kind == "tiles" else kind
    # Small whole numbers, whose sums are exact in half precision.
    shapes = (sum(LENGTHS), 2), (3, 2, taps), (3,), (sum(LENGTHS), 3)
    x, weight, bias, gradient = (torch.randint(-1, 2, shape).float() for shape in shapes)
    layout, leaves = (
        PaddedLayout(lengths, len(x), 150),
        [x.requires_grad_(), weight.requires_grad_()],
    )
    active = layout.arrange(nn.functional.leaky_relu(x, 0.5))
    y = layout.collect(layout.convolve(active, weight, bias, 2 ** (layers - 1)))
    expected = [nn.functional.leaky_relu(y, 0.25), *torch.autograd.grad(y, leaves, gradient)]

    frames = Frames(lengths, len(x))
    convolution = (frames.tiles if kind == "tiles" else frames.windows)(taps, layers)[-1]
    x, weight, bias, gradient = (t.detach().to(dtype) for t in (x, weight, bias, gradient))
    with emulated_half(), torch_threads(threads):
        y, kept = convolution.forward(x, weight, bias, 0.5, 0.25)
        actual = [y, *convolution.backward(gradient, x, weight, kept, 0.5, True)]
    torch.testing.assert_close([t.float() for t in actual], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("plain", [False, True])
def test_filler_changes_no_loss_and_no_gradient(device, plain):
    allow_tf32(device, False)
    recipe, whole = recipe_and_batch(device, timing=True)
    sizes = {"inputs": LENGTHS, "targets": LENGTHS, "singing": LENGTHS}
    sizes |= {key: [4, 0, 1, 2, 2] for key in ("duration_inputs", "duration_targets")}
    parts = zip(*(whole[key].cpu().split(size) for key, size in sizes.items()), strict=True)
    packed = pack([dict(zip(sizes, part, strict=True), phrase=None) for part in parts])
    assert [len(packed[key]) for key in ("inputs", "duration_inputs", "lengths")] == [264, 16, 8]
    results = []
    for batch in (whole, map_tensors(lambda x: x.to(device), packed)):
        with plain_path(plain):
            loss = recipe.eval().loss(batch)
        gradients = torch.autograd.grad(sum(loss.terms.values()), list(recipe.parameters()))
        results.append([loss.frames, loss.terms, gradients])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["blocks.1.dilated", "blocks.2", "blocks.2.forward", "last"])
def test_a_layer_that_is_an_island_is_run_in_fp32(name):
    network, x = model(), torch.randn(40, 5)
    make_island(network, name)
    dtypes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (torch.ops.aten.convolution.default, torch.ops.aten.add.Tensor):
                dtypes.append(args[0].dtype)
            return func(*args, **kwargs or {})

    with emulated_half(), autocast("cpu", torch.float16), Watching():
        run(network, x, [40])
    assert {torch.float16, torch.float32} <= set(dtypes)


def test_a_layers_hook_is_called():
    network, seen = model(), []
    network.blocks[1].shortcut.register_forward_hook(lambda *_: seen.append(1))
    run(network, torch.randn(40, 5), [40])
    assert seen == [1]


@pytest.mark.parametrize("column", [0, 61])
def test_a_nan_target_is_not_hidden_by_the_fused_path(column):
    recipe, batch = recipe_and_batch("cpu")
    batch["targets"][7, column] = math.nan
    assert sum(recipe.loss(batch).terms.values()).isnan()


def test_voicing_stays_tied_across_components():
    recipe, batch = recipe_and_batch("cpu")
    optimizer = torch.optim.AdamW(recipe.parameters(), 1e-2)
    rows = recipe.acoustic.head.mu.weight.view(4, 67, -1)[:, 61]
    start = rows.detach().clone()
    for _ in range(5):
        optimizer.zero_grad()
        sum(recipe.loss(batch).terms.values()).backward()
        optimizer.step()
    rows = recipe.acoustic.head.mu.weight.view(4, 67, -1)[:, 61]
    assert relative_error(rows, start) > 0.01
    torch.testing.assert_close(rows, rows[:1].expand_as(rows))


@pytest.mark.parametrize("plain", [False, True])
def test_a_step_on_the_meta_device_needs_no_host_sync(plain):
    recipe, batch = recipe_and_batch("meta")
    with plain_path(plain):
        sum(recipe.loss(batch).terms.values()).backward()
    assert all(p.grad.is_meta and p.grad.shape == p.shape for p in recipe.parameters())
