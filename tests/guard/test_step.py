import copy
import io
import math

import pytest
import torch
from torch import nn

from ampkit import Loss, StepGuard, TrainingDiverged
from tests.guard.rig import Rig
from tests.helpers import PRECISIONS, assert_same, state_of

OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, 1e-2),
    "fused adamw": lambda p: torch.optim.AdamW(p, 1e-2, fused=True),
    "fused sgd": lambda p: torch.optim.SGD(p, 0.3, momentum=0.9, fused=True),
}
HOPELESS = [
    Rig.nan_input,
    Rig.nan_loss_with_finite_gradients,
    Rig.finite_loss_with_nan_gradient,
    Rig.gradient_norm_overflow,
    Rig.poisoned_buffer,
]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_trains_even_after_a_first_step_that_is_skipped(device, precision, optimizer):
    rig = Rig(precision, device, OPTIMIZERS[optimizer])
    rig.y = rig.x.sum(1, keepdim=True)
    assert not rig.guard.step(rig.nan_input).applied
    results = [rig.guard.step(rig.loss) for _ in range(60)]
    assert all(result.applied for result in results)
    assert results[-1].loss < results[0].loss / 3
    assert rig.scheduler.last_epoch == 60


def test_healthy_fp32_steps_equal_the_usual_loop():
    guarded = Rig("fp32", max_grad_norm=0.05)
    norms = [guarded.guard.step(guarded.loss).grad_norm for _ in range(5)]
    usual = Rig("fp32")
    for norm in norms:
        usual.optimizer.zero_grad()
        usual.loss().backward()
        assert nn.utils.clip_grad_norm_(usual.model.parameters(), 0.05) == pytest.approx(norm)
        usual.optimizer.step()
        usual.scheduler.step()
    assert min(norms) > 0.05
    torch.testing.assert_close(guarded.model[3].state_dict(), usual.model[3].state_dict())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", HOPELESS)
def test_a_step_that_fp32_cannot_save_changes_nothing(device, precision, fault):
    rig = Rig(precision, device)
    rig.guard.step(rig.loss)
    before, scale = rig.state(), rig.guard.scale
    result = rig.guard.step(lambda: fault(rig))
    assert (result.applied, result.retried) == (False, precision != "fp32")
    assert_same(rig.state(), before)
    assert rig.guard.scale == scale
    assert all(parameter.grad is None for parameter in rig.model.parameters())


@pytest.mark.parametrize(
    ("fault", "scale"), [(Rig.forward_overflow, 2.0**16), (Rig.backward_overflow, 2.0**15)]
)
def test_a_rescued_step_is_the_fp32_step_with_the_same_dropout(device, fault, scale):
    half = Rig("fp16", device)
    result = half.guard.step(lambda: fault(half))
    single = Rig("fp32", device)
    expected = single.guard.step(lambda: fault(single))
    assert (result.applied, result.retried, result.loss) == (True, True, expected.loss)
    assert_same(half.state(), single.state())
    assert half.guard.scale == scale


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("fault", [Rig.forward_overflow, Rig.backward_overflow])
def test_without_retry_an_overflow_is_skipped_and_the_scale_halves(device, optimizer, fault):
    rig = Rig("fp16", device, OPTIMIZERS[optimizer], retry=False)
    assert rig.guard.step(rig.loss).applied
    before = rig.state()
    result = rig.guard.step(lambda: fault(rig))
    assert (result.applied, result.retried, rig.guard.scale) == (False, False, 2.0**15)
    assert_same(rig.state(), before)


@pytest.mark.parametrize("retry", [True, False])
def test_a_forward_overflow_leaves_batch_norm_fit_for_validation(device, retry):
    rig = Rig("fp16", device, retry=retry)
    rig.guard.step(rig.forward_overflow)
    assert rig.model[1].num_batches_tracked == int(retry)
    rig.model.eval()
    assert rig.loss().isfinite()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_25_skips_in_a_row_stop_the_run_and_name_the_clips(precision):
    rig = Rig(precision)
    before = rig.state()
    for _ in range(24):
        rig.guard.step(rig.nan_input)
    with pytest.raises(TrainingDiverged, match=r"25 steps in a row.*song7.*loss is nan"):
        rig.guard.step(rig.nan_input, ids=["song7"])
    assert_same(rig.state(), before)


def test_100_skips_in_200_steps_stop_the_run():
    rig = Rig("fp32")
    for step in range(199):
        rig.guard.step(rig.nan_input if step % 2 else rig.loss)
    with pytest.raises(TrainingDiverged, match="100 of the last 200"):
        rig.guard.step(rig.nan_input)


@pytest.mark.parametrize("count", [int, torch.tensor])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_accumulation_weights_by_frames(precision, count):
    x, results, models = torch.randn(9000, 4), [], [nn.Linear(4, 1)]
    models.append(copy.deepcopy(models[0]))
    for model, sizes in zip(models, ([9000], [1, 6999, 2000]), strict=True):
        guard = StepGuard(model, torch.optim.SGD(model.parameters(), 1.0), precision=precision)

        def closure(part, model=model):
            return lambda: Loss({"size": model(part).float().square().mean() / 8}, count(len(part)))

        results.append(guard.step([closure(part) for part in x.split(sizes)]))
    whole, parts = results
    tolerance = 1e-5 if precision == "fp32" else 2e-3
    assert (parts.frames, parts.retried) == (9000, False)
    assert parts.terms == pytest.approx(whole.terms, rel=tolerance)
    torch.testing.assert_close(*state_of(*models), rtol=tolerance, atol=tolerance)


def test_one_bad_micro_batch_skips_the_whole_step_and_names_its_term():
    rig = Rig("fp32")
    before = rig.state()
    result = rig.guard.step([rig.loss, lambda: Loss({"kl": rig.nan_input()}, 1), rig.loss])
    assert (result.applied, result.reason) == (False, "loss term kl is nan")
    assert_same(rig.state(), before)


def test_terms_and_outputs_come_back_detached():
    rig = Rig("bf16")

    def closure():
        loss = rig.loss()
        return Loss({"a": loss, "b": 2 * loss}, 5, outputs={"extras": [loss]})

    result = rig.guard.step(closure)
    (extra,) = result.outputs["extras"]
    assert not extra.requires_grad
    assert result.terms == pytest.approx({"a": extra.item(), "b": 2 * extra.item()})
    assert result.loss == pytest.approx(3 * extra.item())


def test_buffers_that_are_assigned_or_infinite_by_design():
    rig = Rig("fp32")
    rig.model.register_buffer("mask", torch.tensor([-math.inf, 0.0]))
    rig.model.register_buffer("memory", None)

    def closure(gain):
        rig.model.memory = torch.full((2,), gain)
        return rig.loss(gain)

    assert not rig.guard.step(lambda: closure(math.nan)).applied
    assert rig.model.memory is None
    assert rig.guard.step(lambda: closure(2.0)).applied
    assert not rig.guard.step(lambda: closure(math.nan)).applied
    assert rig.model.memory.tolist() == [2.0, 2.0]


def test_a_buffer_that_the_step_creates_is_checked_and_undone():
    rig = Rig("fp16")

    def closure():
        if not hasattr(rig.model, "first_peak"):
            rig.model.register_buffer("first_peak", rig.model[0](1e6 * rig.x).detach().abs().max())
            rig.model.register_buffer("mask", torch.tensor(-math.inf))
        return rig.loss()

    result = rig.guard.step(closure)
    assert (result.applied, result.reason) == (True, "buffer first_peak became non-finite")
    assert rig.model.first_peak.isfinite()


def test_constants_that_cannot_be_written_to_survive_an_undo():
    rig = Rig("fp16")
    with torch.inference_mode():
        rig.model.register_buffer("cached", torch.ones(2))
    rig.model.register_buffer("expanded", torch.ones(2).expand(3, 2))
    rig.model.register_buffer("sparse", torch.eye(2).to_sparse())
    assert rig.guard.step(rig.forward_overflow).applied


def test_a_micro_batch_without_frames_has_no_weight():
    rig = Rig("fp32")

    def empty():
        return Loss({"mean": rig.model[0](rig.x[:0]).mean()}, 0)

    assert rig.guard.step([empty, rig.loss, empty]).applied
    assert rig.guard.step(empty).reason == "the batch has no frames"


def test_sparse_gradients_are_unscaled():
    table = nn.Embedding(5, 4, sparse=True)
    guard = StepGuard(table, torch.optim.SGD(table.parameters(), 0.1), max_grad_norm=1.0)
    result = guard.step(lambda: table(torch.tensor([1, 1])).sum())
    assert (result.applied, result.grad_norm) == (True, 4.0)


def test_a_callers_autocast_block_does_not_serve_stale_weights():
    states = []
    for enabled in (False, True):
        rig = Rig("bf16")
        with torch.autocast("cpu", enabled=enabled):
            for _ in range(3):
                rig.guard.step(rig.loss)
        states.append(rig.state())
    assert_same(*states)


def test_a_healthy_step_reads_from_the_device_once(monkeypatch):
    rig, reads = Rig("fp16", optimizer=OPTIMIZERS["fused adamw"], max_grad_norm=1e-3), []
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        stock = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, f=stock: reads.append(f) or f(x))
    assert rig.guard.step([rig.loss, rig.loss]).applied
    assert len(reads) == 1


def test_its_state_is_plain_data_and_crosses_precisions():
    rig, file = Rig("fp16", max_skips_in_a_row=2), io.BytesIO()
    rig.guard.step(rig.backward_overflow)
    rig.guard.step(rig.nan_input)
    torch.save(rig.guard.state_dict(), file)
    single, again = Rig("fp32"), Rig("fp16", max_skips_in_a_row=2)
    single.guard.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    again.guard.load_state_dict(single.guard.state_dict())
    assert (single.guard.scale, again.guard.scale) == (1.0, 2.0**15)
    with pytest.raises(TrainingDiverged):
        again.guard.step(again.nan_input)


def test_mistakes_are_explained():
    rig = Rig("fp32")
    with pytest.raises(ValueError, match="Did you mean fp16"):
        Rig("fp61")
    with pytest.raises(ValueError, match="max_grad_norm must be above 0"):
        Rig("fp32", max_grad_norm=0)
    with pytest.raises(TypeError, match="takes a function"):
        rig.guard.step(rig.loss())
    with pytest.raises(TypeError, match="must return a tensor or a Loss"):
        rig.guard.step(lambda: rig.loss().item())
    with pytest.raises(ValueError, match="Average it to a scalar"):
        rig.guard.step(lambda: rig.model(rig.x))
    with pytest.raises(ValueError, match="one count"):
        Loss({"a": rig.loss()}, torch.tensor([3, 4]))
    with pytest.raises(RuntimeError, match="none of the optimizer's parameters"):
        rig.guard.step(Rig("fp32").loss)
    with pytest.raises(ValueError, match="lazy layers"):
        StepGuard(nn.LazyLinear(1), rig.optimizer)
    with pytest.raises(ValueError, match=r"Remove model\.half"):
        StepGuard(rig.model.half(), rig.optimizer)


def test_static_gradients_keep_their_addresses_and_change_no_step(device):
    rigs = [Rig("fp16", device, max_grad_norm=0.1, static_gradients=x) for x in (False, True)]
    seen = []
    rigs[1].optimizer.register_step_pre_hook(
        lambda *_: seen.append([x.grad for x in rigs[1].model.parameters()])
    )
    for rig in rigs:
        torch.manual_seed(1)
        rig.guard.on_fault = lambda _, rig=rig: rig.guard.probe(lambda: 7 * rig.loss())
        for closure in (rig.loss, rig.forward_overflow, rig.nan_input, [rig.loss, rig.loss]):
            rig.guard.step(closure)
        rig.guard.step(lambda rig=rig: rig.model[0](rig.x).float().mean())
        assert all(x.grad is None for x in rig.model.parameters())
    torch.testing.assert_close(*(list(x.model.parameters()) for x in rigs), rtol=0, atol=0)
    assert len(seen) == 4
    assert all(step[0] is seen[0][0] for step in seen)
    assert [x is None for x in seen[-1]] == [False] * 2 + [True] * 4
