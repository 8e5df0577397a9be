"""Operations on all of a step's gradients, each in a few kernel launches however many they are."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ampkit.torch_private import foreach_copy_, foreach_mul_, foreach_norm

Objectives = Mapping[str, Sequence[Tensor]]  # The parameters of each objective, by its name.


class StaticGradients:
    """A tensor for each parameter that holds its gradient in every step, at one address.

    Backward would add to a gradient that is already there, in a launch for each parameter, and
    would not show which parameters took no part. So it starts with none, and they are then copied.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # By the parameter's place among the step's.

    def collect(self, parameters: Sequence[Tensor]) -> None:
        """Move each dense gradient into its buffer. A parameter that has none still has none."""
        owners, buffers, gradients = [], [], []
        for index, parameter in enumerate(parameters):
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                continue
            buffer = self._buffers.get(index)
            if buffer is None or _form(buffer) != _form(gradient):
                buffer = self._buffers[index] = torch.empty_like(gradient)
            owners.append(parameter)
            buffers.append(buffer)
            gradients.append(gradient)
        if owners:
            with torch.no_grad():
                foreach_copy_(buffers, gradients)
        for parameter, buffer in zip(owners, buffers, strict=True):
            parameter.grad = buffer


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    gradients = [parameter.grad for parameter in parameters]
    return [gradient for gradient in gradients if gradient is not None]


def on_device(device: torch.device, value: Tensor | float) -> Tensor | float:
    return value.to(device) if isinstance(value, Tensor) else value


def multiply(gradients: Sequence[Tensor], factor: Tensor | float) -> None:
    """Multiply `gradients` in place. They may be on several devices."""
    devices = {gradient.device for gradient in gradients}
    for device in devices:
        own = gradients if len(devices) == 1 else [x for x in gradients if x.device == device]
        foreach_mul_(list(own), on_device(device, factor))


def norms_of(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the norm of each tensor, in one vector on `device`."""
    if not tensors:
        return torch.empty(0, device=device)
    norms = foreach_norm(list(tensors))
    if any(norm.device != device for norm in norms):
        norms = tuple(norm.to(device) for norm in norms)
    return torch.stack(norms)


def gradient_norms(objectives: Objectives, device: torch.device) -> list[Tensor]:
    """Return the norm of each objective's gradients, as a tensor of one element."""
    # A norm overflows for finite gradients above 1.8e19. That counts as a failure on purpose:
    # clipping would zero them all, and Adam's second moment would become inf for good.
    groups = [gradients_of(parameters) for parameters in objectives.values()]
    dense = [x.coalesce().values() if x.is_sparse else x for group in groups for x in group]
    parts = norms_of(dense, device).split([len(group) for group in groups])
    return [torch.linalg.vector_norm(part, dim=0, keepdim=True) for part in parts]
