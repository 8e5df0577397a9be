"""A GAN's step in a bare loop, with one generator pass."""

import math

import pytest
import torch

from ampkit import SharedPass, StepGuard, UsageError
from tests.guard.gan import critic_loss, generator_loss, make_gan
from tests.helpers import assert_same


class Loop:
    def __init__(self, precision, device="cpu", *, together=True):
        self.gan, self.x = make_gan(device), torch.randn(32, 4).to(device)
        self.optimizers = [
            torch.optim.Adam(self.gan[x].parameters(), 1e-2) for x in ("critic", "generator")
        ]
        models = [self.gan] * 2 if together else [self.gan.critic, self.gan.generator]
        pairs = zip(models, self.optimizers, strict=True)
        self.guards = [StepGuard(*pair, precision=precision) for pair in pairs]

    def step(self, x=1.0, real=1.0, weight=1.0, **options):
        critic, fake = (
            self.gan.critic,
            SharedPass(lambda: self.gan.generator(self.x * x), **options),
        )
        return (
            self.guards[0].step(lambda: critic_loss(critic, self.x * real, fake())),
            self.guards[1].step(lambda: generator_loss(critic, fake()) * weight),
        )


@pytest.mark.parametrize("keep", [True, False])
def test_it_is_the_step_that_people_write(keep):
    guarded = Loop("fp32")
    for _ in range(4):
        guarded.step(keep=keep)
    plain = Loop("fp32")
    for _ in range(4):
        fake, critic = plain.gan.generator(plain.x), plain.gan.critic
        losses = (lambda x: critic_loss(critic, plain.x, x), lambda x: generator_loss(critic, x))  # noqa: B023
        for optimizer, loss in zip(plain.optimizers, losses, strict=True):
            optimizer.zero_grad()
            loss(fake).backward()
            optimizer.step()
    assert_same(guarded.gan.state_dict(), plain.gan.state_dict())
    assert guarded.gan.generator.slices[:: 1 if keep else 2] == plain.gan.generator.slices


def test_fp16_skips_no_step_from_the_initial_scale_and_runs_the_generator_once(device):
    loop, rescued = Loop("fp16", device), 0
    for _ in range(45):
        loop.gan.generator.slices.clear()
        results = loop.step(weight=45)
        assert all(result.applied for result in results)
        retries = sum(result.retried for result in results)
        assert loop.gan.generator.slices == loop.gan.generator.slices[:1] * (1 + retries)
        rescued += results[1].retried
    assert 3 <= rescued < 15
    assert loop.gan.generator.norm.num_batches_tracked == 45


@pytest.mark.parametrize("together", [True, False])
def test_an_overflow_in_the_generator_is_rescued_on_both_sides_and_healed(device, together):
    loop, exact = Loop("fp16", device, together=together), Loop("fp32", device)
    state = torch.get_rng_state()
    results = loop.step(x=1e6)
    assert [(x.applied, x.retried) for x in results] == [(True, True)] * 2
    assert "first, in the forward pass" in results[1].diagnosis
    assert len(set(loop.gan.generator.slices)) == 1
    make_gan()
    torch.set_rng_state(state)
    if device.type == "cpu":
        exact.step(x=1e6)
        assert_same(loop.gan.state_dict(), exact.gan.state_dict())
    later = [loop.step(x=1e6, weight=1e-2) for _ in range(8)]
    assert not any(result.retried for result in later[-1])


def test_an_overflow_in_the_critic_leaves_the_generators_graph_usable():
    loop = Loop("fp16")
    critic, generator = loop.step(real=1e6, weight=1e-2)
    assert (critic.applied, critic.retried) == (True, True)
    assert (generator.applied, generator.retried) == (True, False)


def test_a_nan_is_skipped_on_both_sides_and_leaves_no_trace():
    loop = Loop("fp16")
    before = {name: x.clone() for name, x in loop.gan.state_dict().items()}
    assert all(result.skipped for result in loop.step(x=math.nan))
    assert_same(loop.gan.state_dict(), before)


def test_a_pass_that_the_guard_cannot_repeat_is_named():
    loop = Loop("fp16")
    with torch.autocast("cpu", torch.float16):
        fake = loop.gan.generator(loop.x * 1e6)
    result = loop.guards[0].step(lambda: critic_loss(loop.gan.critic, loop.x, fake.float()))
    assert "It came in as fp16" in result.diagnosis
    assert "SharedPass" in result.diagnosis
    with pytest.raises(RuntimeError, match="first be called inside a closure"):
        SharedPass(lambda: fake)()
    with pytest.raises(RuntimeError, match="A closure has called a guard's step"):
        loop.guards[1].step(lambda: loop.guards[0].step(lambda: fake.sum()))


def test_a_missing_detach_is_named():
    loop = Loop("bf16")
    fake = SharedPass(lambda: loop.gan.generator(loop.x))
    loop.guards[0].step(lambda: generator_loss(loop.gan.critic, fake()))
    with pytest.raises(UsageError, match=r"fake.detach\(\)"):
        loop.guards[1].step(lambda: generator_loss(loop.gan.critic, fake()))
