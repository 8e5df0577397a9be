"""Early warnings about a run whose numbers are finite, but which is not learning."""

import functools
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from ampkit.guard.optimizers import Optimizers
from ampkit.guard.results import PassResult, of_objective
from ampkit.guard.runner import FP32, StepRunner
from ampkit.guard.scaler import CAP
from ampkit.numerics import MDNHead
from ampkit.numerics.mdn import Mixture
from ampkit.precision.hardware import Precision, runs_bf16
from ampkit.torch_private import foreach_norm

# Check after 10 and 40 applied steps, and then every 250.
_EARLY_CHECKS, _CHECK_EVERY = (10, 40), 250
_OVERFLOWS_AT_FLOOR = 10
# Suspect underflow above this share of zero gradients. ReLUs and embeddings give fewer.
_MOSTLY_ZERO = 0.9
_LOST = 0.25  # The share of a parameter's gradients that must underflow for it to be named.
_ZERO_STEPS = 10
_RESCUES, _RESCUE_WINDOW = 15, 30  # Warn when this many of this many last steps were rescued.
_SAME_LOSS = 0.01  # The relative tolerance within which two losses count as equal.
_COLLAPSED = 0.5  # Warn if this share of a mixture's weight is on components at the sigma floor.


def is_checked(step: int) -> bool:
    """Tell whether the periodic checks are made in the applied step with this number."""
    return step in _EARLY_CHECKS or step % _CHECK_EVERY == 0


class HealthMonitor:
    """Looks at gradients, weights and MDN sigmas now and then. Each warning is given once."""

    def __init__(self, model: nn.Module, optimizers: Optimizers, precision: Precision) -> None:
        self._model, self._optimizers, self._precision = model, optimizers, precision
        self._safer = "precision=bf16" if runs_bf16(optimizers.device) else "precision=fp32"
        self._applied = self._at_floor = 0
        # For each objective, the steps in a row with a gradient norm of 0.
        self._zeros: Counter[str] = Counter()
        self._rescued: deque[bool] = deque(maxlen=_RESCUE_WINDOW)
        self._given: set[str] = set()
        self._pending: list[str] = []
        self._groups: dict[str, tuple[list[float], bool]] = {}

    def take_notices(self) -> list[str]:
        taken, self._pending = self._pending, []
        return taken

    def note_overflow_at_floor(self) -> None:
        self._at_floor += 1
        if self._at_floor == _OVERFLOWS_AT_FLOOR:
            self._warn_once(
                "floor",
                f"The loss scale is stuck at its floor of 1, where the gradients of "
                f"{self._at_floor} steps have still overflowed. Use {self._safer}.",
            )

    def note_hidden_overflow(self, overflow: str) -> None:
        remedy = f"Put that code in an fp32_island, or use {self._safer}."
        self._warn_once("hidden overflow", f"{overflow} {remedy}")

    def note_rescue(self, reason: str | None) -> None:
        """Count a step. `reason` is why it needed rescuing in fp32, or None if it did not."""
        self._rescued.append(reason is not None)
        if sum(self._rescued) >= _RESCUES:
            self._warn_once(
                "rescues",
                f"{_RESCUES} of the last {len(self._rescued)} steps failed in "
                f"{self._precision.name} and were run again, which is slower than training in "
                f"fp32. Put the code that fails in an fp32_island, or use precision=fp32. The last "
                f"cause was: {reason}",
            )

    @contextmanager
    def watching_sigmas(self, *, always: bool = False) -> Iterator[None]:
        """Watch each `MDNHead`'s next output, if this step is one of those that are checked."""
        with ExitStack() as stack:
            for name, module in self._model.named_modules() if always or self._is_due() else ():
                if isinstance(module, MDNHead):
                    hook = functools.partial(self._check_sigmas, name or "the model")
                    stack.enter_context(module.register_forward_hook(hook))
            yield

    def check(
        self, runner: StepRunner, result: PassResult, scale: float | None, *, may_probe: bool
    ) -> None:
        """Look over a step that is about to be applied. `scale` is None unless it ran in fp16."""
        due = self._is_due()
        self._applied += 1
        for name, parameters in runner.objectives.items():
            # Count zero gradients over several steps: one batch may rightly give none, as when a
            # hinge loss is satisfied.
            zero = not result.grad_norms[name] and any(x.grad is not None for x in parameters)
            zeros = self._zeros[name] = self._zeros[name] + 1 if zero else 0
            wanted = (due or zeros == _ZERO_STEPS) and f"underflow {name}" not in self._given
            whose = of_objective(name, runner.objectives)
            if scale and may_probe and wanted and _looks_lost(parameters):
                self._check_underflow(runner, result, name, whose, scale)
            if zeros == _ZERO_STEPS and f"underflow {name}" not in self._given:
                cure = (
                    f"Use {self._safer}" if scale and not may_probe else "Check the loss's weights"
                )
                self._warn_once(
                    f"zeros {name}",
                    f"The gradient{whose} has been zero, or has underflowed to it, for {zeros} "
                    f"steps, so nothing is learned. {cure}.",
                )
        if due:
            self._check_groups()
            self._check_buffers()

    def _is_due(self) -> bool:
        return is_checked(self._applied + 1)

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._given:
            self._given.add(key)
            self._pending.append(message)

    def _check_underflow(
        self, runner: StepRunner, result: PassResult, name: str, whose: str, scale: float
    ) -> None:
        zeros = {
            x: torch.eq(x.grad, 0)
            for x in runner.objectives[name]
            if x.grad is not None and not x.grad.is_sparse
        }
        lost: dict[Tensor, float] = {}
        # If the fp32 pass does not fit in memory, give up the check and keep the step.
        with runner.preserving_state(), suppress(RuntimeError, MemoryError):
            exact = runner.probe(FP32, 1.0)
            # Compare only if the losses match. Otherwise the closure has fetched another batch.
            if not exact.failure and math.isclose(exact.loss, result.loss, rel_tol=_SAME_LOSS):
                needed = {x: x.grad != 0 for x in zeros if x.grad is not None}
                lost = {
                    x: float((zeros[x] & y).sum() / y.sum().clamp_min(1)) for x, y in needed.items()
                }
        names = [name for name, x in self._model.named_parameters() if lost.get(x, 0) > _LOST]
        if names:
            faster = " A lower growth_interval lets the scale rise sooner." if scale < CAP else ""
            self._warn_once(
                f"underflow {name}",
                f"Gradients{whose} underflow to zero in fp16 at a loss scale of {scale:g}, in "
                f"{len(names)} of {len(zeros)} parameters, such as {', '.join(names[:3])}."
                f"{faster} Use {self._safer}.",
            )

    def _check_buffers(self) -> None:
        buffers = {n: x for n, x in self._model.named_buffers() if x.layout == torch.strided}
        name = next((name for name, x in buffers.items() if x.isnan().any()), None)
        if name:
            self._warn_once(
                "buffers",
                f"Buffer {name} holds NaN from outside a guarded step, which will spoil the model "
                "in eval mode. Do the whole forward pass inside the closure.",
            )

    def _check_groups(self) -> None:
        for label, group in self._optimizers.groups().items():
            parameters = [x for x in group["params"] if x.requires_grad]
            if not parameters:
                continue  # The whole group is frozen on purpose.
            gradients = [x.grad for x in parameters if x.grad is not None]
            sizes = torch.stack(foreach_norm([x.detach() for x in parameters])).tolist()
            unreached = not any(x.is_sparse or x.any() for x in gradients)
            sizes_before, unreached_before = self._groups.get(label, (None, False))
            self._groups[label] = sizes, unreached
            if unreached and unreached_before:
                cause = "it gets no gradient. Check for a detach, or a loss weight of 0"
            elif sizes == sizes_before:
                cause = f"its weights stay the same at a learning rate of {group.get('lr', 0):g}"
            else:
                continue
            first = next((n for n, x in self._model.named_parameters() if x is parameters[0]), None)
            holding = f", which holds {first}," if first else ""
            self._warn_once(label, f"Parameter group {label}{holding} never updates: {cause}.")

    def _check_sigmas(self, name: str, head: MDNHead, _: object, mixture: Mixture) -> None:
        floored = (mixture.log_sigma.detach() <= head.log_sigma_min).float()
        weighted = mixture._replace(logit_pi=mixture.logit_pi.detach(), mu=floored).mean()
        shares = weighted.reshape(-1, head.out_features).mean(dim=0)
        outputs = (shares > _COLLAPSED).nonzero()[:, 0].tolist()
        if outputs:
            self._warn_once(
                f"sigmas {name}",
                f"The sigmas of {name} have collapsed to their floor for {len(outputs)} of "
                f"{head.out_features} outputs, such as {', '.join(map(str, outputs[:5]))}. Their "
                "targets are constant or discrete, or the floor is too high for them; such an "
                "output can swamp the gradient of the others.",
            )


def _looks_lost(parameters: Sequence[Tensor]) -> bool:
    gradients = [x.grad for x in parameters if x.grad is not None and not x.grad.is_sparse]
    if not gradients:
        return False
    counts = torch.stack([gradient.count_nonzero() for gradient in gradients]).tolist()
    # Only an all-zero weight matrix is suspect: a bias before a normalization rightly has no
    # gradient.
    dead = any(x.dim() > 1 and not count for x, count in zip(gradients, counts, strict=True))
    return dead or sum(counts) < (1 - _MOSTLY_ZERO) * sum(x.numel() for x in gradients)
