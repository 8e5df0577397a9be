"""What a forward pass changes besides gradients, and how to take it back."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


class Snapshot:
    """Some models' buffers and the random state, as they are before a step."""

    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        self._models, self._device = models, device
        # The tensor is kept beside its value, since the forward pass may assign another.
        self._saved = {
            name: (tensor, None if tensor is None else tensor.detach().clone())
            for name, _, _, tensor in _buffers(models)
        }
        self._cpu_random = torch.get_rng_state()
        self._device_random = (
            None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        )

    @torch.no_grad()
    def restore_buffers(self) -> None:
        for name, owner, attribute, _ in list(_buffers(self._models)):
            if name not in self._saved:
                delattr(owner, attribute)
                continue
            tensor, value = self._saved[name]
            # A constant may be expanded or an inference tensor, and cannot be written to.
            if tensor is not None and value is not None and not torch.equal(tensor, value):
                (tensor if tensor.shape == value.shape else tensor.resize_as_(value)).copy_(value)
            owner._buffers[attribute] = tensor

    def restore_random_state(self) -> None:
        torch.set_rng_state(self._cpu_random)
        if self._device_random is not None:
            torch.get_device_module(self._device).set_rng_state(self._device_random, self._device)

    def any_poisoned(self) -> Tensor:
        """Tell, without a host sync, whether a buffer has newly become non-finite."""
        pairs = self._before_and_after().values()
        if not pairs:
            return torch.zeros((), dtype=torch.bool, device=self._device)
        # Joined first, so that a model with many buffers still launches only a few kernels.
        before, after = (
            torch.cat([tensor.flatten().to(self._device) for tensor in side])
            for side in zip(*pairs, strict=True)
        )
        return _newly_non_finite(before, after)

    def poisoned_names(self) -> list[str]:
        return [name for name, pair in self._before_and_after().items() if _newly_non_finite(*pair)]

    @torch.no_grad()
    def _before_and_after(self) -> dict[str, tuple[Tensor, Tensor]]:
        pairs = {}
        for name, _, _, after in _buffers(self._models):
            if after is None or not after.is_floating_point():
                continue
            _, before = self._saved.get(name, (None, None))
            if before is None or before.shape != after.shape:
                # A new buffer has no past, so only -inf, as in a mask, is taken to be meant.
                before = after.masked_fill(after != -math.inf, 0.0)
            pairs[name] = (before, after)
        return pairs


def _buffers(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module, str, Tensor | None]]:
    """Like `named_buffers`, but with those that are still None, and without sparse ones."""
    seen: set[nn.Module] = set()
    for number, model in enumerate(models):
        for prefix, owner in model.named_modules(seen, f"(model {number + 1})" * bool(number)):
            for attribute, tensor in owner._buffers.items():
                if tensor is None or tensor.layout == torch.strided:
                    yield f"{prefix}.{attribute}".lstrip("."), owner, attribute, tensor


def _newly_non_finite(before: Tensor, after: Tensor) -> Tensor:
    return (before.isfinite() & ~after.isfinite()).any()
