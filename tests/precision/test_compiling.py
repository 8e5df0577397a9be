import functools
import logging
import shutil

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor

from ampkit.precision.execution import Fusable, compiled_path, plain_path
from ampkit.precision.hardware import allow_tf32
from ampkit.recipes.mdn_svs.fused import head, head_kernel
from ampkit.recipes.mdn_svs.fused.head import Costs
from ampkit.recipes.mdn_svs.losses import head_losses
from tests.helpers import relative_error, summary
from tests.mdn_svs.test_model import model
from tests.tacotron2.tiny import make_recipe

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


@pytest.fixture(autouse=True)
def _untried(monkeypatch):
    monkeypatch.setattr(Fusable, "failed", False)
    torch.compiler.reset()
    counters.clear()


def assert_compiled_equals_plain(module, forward):
    results = []
    for path in (compiled_path(), plain_path()):
        with path:
            outputs = list(forward())
        total = sum(x.sin().sum() if x.dim() else x for x in outputs)
        results.append([*outputs, *torch.autograd.grad(total, list(module.parameters()))])
    assert not Fusable.failed
    for compiled, plain in zip(*results, strict=True):
        assert relative_error(compiled, plain) < 1e-4


@needs_compiler
@pytest.mark.slow
def test_one_compiled_mdn_loss_equals_the_plain_one_at_any_length(device):
    allow_tf32(device, False)
    # In fp32, a CPU has a kernel of its own.
    like = {"device": device, "dtype": torch.float64 if str(device) == "cpu" else torch.float32}
    mdn, costs = model().head.to(**like), Costs(torch.rand(2, 6, **like), 2, 0.3)
    for frames in (37, 90):
        inputs = [torch.randn(frames, *shape, **like) for shape in ([8], [6], [])]
        assert_compiled_equals_plain(mdn, lambda x=inputs: head_losses(mdn, *x, costs)[:3])
    assert counters["stats"]["unique_graphs"] == 1


@needs_compiler
@pytest.mark.slow
def test_one_compiled_decoder_step_equals_the_plain_one_at_any_size(device):
    allow_tf32(device, False)
    # In any other dtype, a CPU would run its own kernels.
    dtype = torch.float64 if str(device) == "cpu" else torch.float32
    aligner = make_recipe().tacotron.decoder.aligner.to(device, dtype)
    for clips, symbols in ((3, 11), (7, 13)):
        mask = torch.arange(symbols) < torch.arange(clips)[:, None] + 5
        inputs = [torch.randn(4, clips, 8), torch.randn(clips, symbols, 8)]
        inputs = [*(x.to(device, dtype) for x in inputs), mask.to(device)]
        assert_compiled_equals_plain(aligner, lambda x=inputs: aligner(*x))
        # Forward and backward, and backward for step 0, whose rows torch tells by their offset.
        assert counters["stats"]["unique_graphs"] in (2, 3)


@pytest.mark.slow
def test_without_a_compiler_a_run_says_so_once_and_goes_on(
    train, no_previews, tmp_path, monkeypatch
):
    # Take a GPU's path, since a CPU's kernel needs no compiler.
    monkeypatch.setattr(head_kernel, "solve_in_chunks", lambda problem, **_: head._solve(problem))
    with inductor.patch({"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}):
        status, output = train("train.compile=true", "train.max_steps=3")
    assert (status, output.count("torch.compile does not work here")) == (0, 1)
    train("run=eager", "train.max_steps=3")
    assert summary(tmp_path / "run")["valid"] == summary(tmp_path / "eager")["valid"]


def test_nothing_is_compiled_unless_it_is_asked_for(caplog):
    double = Fusable(lambda x: 2 * x)
    with caplog.at_level(logging.INFO):
        assert double.choose()(torch.ones(())) == 2
    assert not caplog.text


def test_one_graph_too_many_is_not_blamed_on_the_compiler(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    with compiled_path(), torch._dynamo.config.patch(recompile_limit=1):
        double = Fusable(lambda x: 2 * x).choose()
        assert [double(torch.ones([3] * n)).sum() for n in (1, 2, 3)] == [6, 18, 54]
    assert (Fusable.failed, counters["stats"]["unique_graphs"]) == (False, 1)
    assert "C++" not in caplog.text
