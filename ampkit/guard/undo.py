"""What a forward pass changes besides gradients, and how to take it back."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class _Saved(NamedTuple):
    name: str
    owner: nn.Module
    attribute: str
    tensor: Tensor | None  # The forward pass may assign a new one instead of writing into it.
    value: Tensor | None


class Snapshot:
    """A model's buffers and the random state, as they are before a step."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        # named_buffers() would leave out those that are still None.
        self._saved = [
            _Saved(f"{prefix}.{attribute}".lstrip("."), owner, attribute, tensor, _copy(tensor))
            for prefix, owner in model.named_modules()
            for attribute, tensor in owner._buffers.items()
        ]
        self._cpu_random = torch.get_rng_state()
        self._device_random = (
            None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        )

    @torch.no_grad()
    def restore_buffers(self) -> None:
        for _, owner, attribute, tensor, value in self._saved:
            if tensor is not None and value is None:
                continue  # A lazy module has only now made it.
            if tensor is not None and value is not None:
                if tensor.shape != value.shape:
                    tensor.resize_(value.shape)
                tensor.copy_(value)
            owner._buffers[attribute] = tensor

    def restore_random_state(self) -> None:
        torch.set_rng_state(self._cpu_random)
        if self._device_random is not None:
            torch.get_device_module(self._device).set_rng_state(self._device_random, self._device)

    def any_poisoned(self) -> Tensor:
        """Tell, without a host sync, whether a buffer has newly become non-finite."""
        pairs = self._comparable().values()
        if not pairs:
            return torch.zeros((), dtype=torch.bool, device=self._device)
        # Joined first, so that a model with many buffers still launches only a few kernels.
        before, after = (
            torch.cat([tensor.flatten().to(self._device) for tensor in side])
            for side in zip(*pairs, strict=True)
        )
        return _newly_non_finite(before, after)

    def poisoned_names(self) -> list[str]:
        return [name for name, pair in self._comparable().items() if _newly_non_finite(*pair)]

    def _comparable(self) -> dict[str, tuple[Tensor, Tensor]]:
        pairs = {}
        for name, owner, attribute, _, before in self._saved:
            after = owner._buffers.get(attribute)
            if before is None or after is None or before.shape != after.shape:
                continue
            if before.is_floating_point() and not before.is_sparse:
                pairs[name] = (before, after.detach())
        return pairs


def _copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None or nn.parameter.is_lazy(tensor) else tensor.detach().clone()


def _newly_non_finite(before: Tensor, after: Tensor) -> Tensor:
    # A mask may hold -inf by design.
    return (before.isfinite() & ~after.isfinite()).any()
