"""Run the usual code beside ampkit's on the faults that make people turn AMP off.

    python scripts/checks/reported_faults.py

Every cell is computed now, with the installed torch and matplotlib, and judged against the true
value. A fault that the usual code no longer has is marked as fixed.
"""

import logging
import math
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import matplotlib
import torch
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor, nn
from torch.distributions import Bernoulli, MultivariateNormal, Normal, kl_divergence

from ampkit import StepGuard, TensorBoardLogger
from ampkit.numerics import bernoulli_kl, gaussian_kl, masked_moments, mdn_nll

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Outcome(NamedTuple):
    """One cell of the table: what some code gave, and whether that is correct."""

    text: str
    right: bool


class Row(NamedTuple):
    """One fault, with the true result and the results of the usual code and of ampkit."""

    fault: str
    truth: str
    usual: Outcome
    ours: Outcome
    library: str  # The library and version to name if the usual code turns out to be correct.


def outcome(code: Callable[[], Outcome]) -> Outcome:
    try:
        return code()
    except Exception as error:
        return Outcome(f"raises {type(error).__name__}", right=False)


def describe(numbers: tuple[float, ...]) -> str:
    return ", gradient ".join(f"{number:.4g}" for number in numbers)


def numerical(
    fault: str,
    x: Tensor,
    truth: tuple[float, ...],
    usual: Callable[[Tensor], Tensor],
    ours: Callable[[Tensor], Tensor],
) -> Row:
    """Compare a value, and its gradient with respect to `x` if `truth` has one."""

    def measure(function: Callable[[Tensor], Tensor]) -> Outcome:
        leaf = x.clone().requires_grad_()
        value = function(leaf).sum()
        got = (value.item(), torch.autograd.grad(value, leaf)[0].sum().item())[: len(truth)]
        close = all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(got, truth, strict=True))
        return Outcome(describe(got), close)

    results = (outcome(partial(measure, function)) for function in (usual, ours))
    return Row(fault, describe(truth), next(results), next(results), f"torch {torch.__version__}")


def mdn_rows() -> list[Row]:
    def usual(log_sigma: Tensor, mu: Tensor, target: float, clip: float = math.inf) -> Tensor:
        sigma = log_sigma.exp()
        residual = target - mu
        if clip < math.inf:
            residual = torch.clamp(residual, -clip * sigma, clip * sigma)
        return -Normal(0.0, sigma).log_prob(residual).sum().exp().log()

    def ours(log_sigma: Tensor, mu: Tensor, target: float) -> Tensor:
        targets = torch.full_like(mu, target)
        return mdn_nll(torch.zeros(1), log_sigma.view(1, -1), mu.view(1, -1), targets)

    one, many = torch.zeros(1), torch.zeros(199)
    return [
        numerical(
            "MDN loss, log sigma = 90",
            one + 90,
            (90 + HALF_LOG_2PI, 1),
            lambda log_sigma: usual(log_sigma, one, 100),
            lambda log_sigma: ours(log_sigma, one, 100),
        ),
        numerical(
            "MDN loss, 199 outputs each 1 sigma away",
            many,
            (199 * (0.5 + HALF_LOG_2PI), -199),
            lambda mu: usual(many, mu, 1),
            lambda mu: ours(many, mu, 1),
        ),
        numerical(
            "MDN loss clipped at 5 sigma, target 100 away",
            one,
            (5000 + HALF_LOG_2PI, -100),
            lambda mu: usual(one, mu, 100, clip=5),
            lambda mu: ours(one, mu, 100),
        ),
    ]


def bernoulli_rows() -> list[Row]:
    def row(fault: str, p: float, q: float, truth: tuple[float, ...]) -> Row:
        target = torch.tensor(p)
        return numerical(
            fault,
            torch.tensor(q),
            truth,
            lambda x: kl_divergence(Bernoulli(logits=target), Bernoulli(logits=x)),
            lambda x: bernoulli_kl(target, x),
        )

    return [
        row(
            "Bernoulli KL, logits 30 and 1", 30.0, 1.0, (math.log1p(1 / math.e), -1 / (1 + math.e))
        ),
        row("Bernoulli KL, logits 0 and 40", 0.0, 40.0, (20 - math.log(2), 0.5)),
        row("Bernoulli KL, logits 10,000 and -10,000", 1e4, -1e4, (1e4, -1)),
    ]


def gaussian_row() -> Row:
    zero = torch.zeros(1)
    return numerical(
        "Gaussian KL through Cholesky, log variance = -110",
        zero - 110,
        (54.5, -0.5),
        lambda logvar: kl_divergence(
            MultivariateNormal(zero, logvar.exp().diag()), MultivariateNormal(zero, torch.eye(1))
        ),
        lambda logvar: gaussian_kl(zero, logvar, zero, zero),
    )


def variance_row() -> Row:
    x = 1000 + 0.01 * torch.randn(1000, generator=torch.Generator().manual_seed(0))
    return numerical(
        "Variance as E[x^2] - E[x]^2, mean 1,000, spread 0.01",
        x,
        (x.double().var(correction=0).item(),),
        lambda x: x.square().mean() - x.mean().square(),
        lambda x: masked_moments(x, torch.ones_like(x), dim=0)[1],
    )


def plot_row(dtype: torch.dtype, name: str) -> Row:
    alignment = torch.rand(20, 50).to(dtype)

    def usual() -> Outcome:
        figure = Figure()
        figure.subplots().imshow(alignment.numpy())
        figure.draw_without_rendering()
        return Outcome("drawn", right=True)

    def ours() -> Outcome:
        with tempfile.TemporaryDirectory() as folder:
            log = TensorBoardLogger(folder)
            log.alignment("attention", alignment, 0)
            log.close()
            drawn = EventAccumulator(folder).Reload().Tags()["images"] == ["attention"]
        return Outcome("drawn" if drawn else "missing", drawn)

    library = f"matplotlib {matplotlib.__version__}"
    return Row(f"Plot of an alignment in {name}", "drawn", outcome(usual), outcome(ours), library)


def scaler_row() -> Row:
    """150 batches overflow in the forward pass, and the 20 after them are healthy."""
    gains = [1e6] * 150 + [1.0] * 20

    def setting() -> tuple[nn.Linear, torch.optim.SGD, Callable[[float], Tensor]]:
        torch.manual_seed(0)
        model, x = nn.Linear(4, 1), torch.randn(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        return model, optimizer, lambda gain: (model(gain * x).float() / gain).square().mean()

    def verdict(model: nn.Linear, scale: float) -> Outcome:
        finite = bool(model.weight.isfinite().all())
        return Outcome(f"scale {scale:.5g}, weights {'finite' if finite else 'NaN'}", finite)

    def usual() -> Outcome:
        (model, optimizer, loss_at), scaler = setting(), torch.amp.GradScaler("cpu")
        for gain in gains:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_at(gain)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return verdict(model, scaler.get_scale())

    def ours() -> Outcome:
        model, optimizer, loss_at = setting()
        guard = StepGuard(model, optimizer, precision="fp16")
        for gain in gains:
            guard.step(partial(loss_at, gain))
        return verdict(model, guard.scale)

    fault = "GradScaler after 150 overflowing batches"
    return Row(fault, "weights finite", outcome(usual), outcome(ours), f"torch {torch.__version__}")


def compare() -> list[Row]:
    plots = [plot_row(torch.float16, "fp16"), plot_row(torch.bfloat16, "bf16")]
    return [*mdn_rows(), *bernoulli_rows(), gaussian_row(), variance_row(), *plots, scaler_row()]


def main() -> int:
    logging.disable(logging.WARNING)  # Keep the guard's warnings out of the table.
    warnings.simplefilter("ignore")
    rows = compare()
    print("| Fault | True result | Usual code | ampkit |\n|---|---|---|---|")
    for fault, truth, usual, ours, library in rows:
        note = f" (fixed, as of {library.split('+')[0]})" if usual.right else ""
        cells = [text if right else f"**{text}**" for text, right in (usual, ours)]
        print(f"| {fault} | {truth} | {cells[0]}{note} | {cells[1]} |")
    print("\nWrong results are in bold.")
    return 0 if all(row.ours.right for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
