"""What a forward pass changes besides gradients, and how to take it back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ampkit.guard.gradients import norms_of
from ampkit.random_state import RandomState
from ampkit.torch_private import (
    flatten_tensors,
    foreach_mul,
    is_persistent,
    own_buffers,
    own_children,
    own_parameters,
)

# Parameters are copied too, since some forward passes write to one, as VQ does to its codebook. The
# large weights of these layer types are not: they are most of a model's bytes, and only the
# optimizer changes them.
_STOCK_LAYERS = (
    *(nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, ParametrizationList),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_LARGE = 2**16  # A weight with more elements than this counts as large.


class _Buffer(NamedTuple):
    """Where a buffer is registered, and its tensor, for which a forward pass may assign another."""

    owner: nn.Module
    attribute: str
    tensor: Tensor | None
    persistent: bool

    def restore(self, value: Tensor | None) -> None:
        tensor = self.tensor
        # Write only to a changed buffer: an expanded or inference tensor is read-only.
        if tensor is not None and value is not None and not torch.equal(tensor, value):
            # Write through .data, which leaves a shared pass's graph valid.
            (tensor.data if tensor.shape == value.shape else tensor.resize_as_(value)).copy_(value)
        if self.attribute in own_buffers(self.owner):
            own_buffers(self.owner)[self.attribute] = tensor
        else:
            self.owner.register_buffer(self.attribute, tensor, self.persistent)


class _Copies:
    """Copies of tensors of one type and device, end to end, which takes one kernel launch."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        first, *others = every = list(tensors.values())
        self._whole = flatten_tensors(every) if others else first.detach().clone()

    @property
    def flat(self) -> Tensor:
        return self._whole.flatten()

    def by_name(self) -> dict[str, Tensor]:
        if len(self.shapes) == 1:
            return dict.fromkeys(self.shapes, self._whole)
        parts = self._whole.split([shape.numel() for shape in self.shapes.values()])
        return {name: x.view(self.shapes[name]) for name, x in zip(self.shapes, parts, strict=True)}


class Snapshot:
    """Some models' buffers and parameters, and the random state, as they are before a step."""

    @torch.no_grad()
    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        self._models, self._device = models, device
        modules = _modules(models)
        self.all_parameters, self._parameters = _parameters(modules)
        self.random = RandomState({device, *(x.device for x in self._parameters)})
        self._saved = _buffers(modules)
        self._copies = {kind: _Copies(x) for kind, x in _by_kind(self._saved).items()}
        # Multiplying by 1 copies all the parameters in a few kernels.
        self._values = foreach_mul(list(self._parameters), 1) if self._parameters else ()
        self._attributes = [(x, dict(vars(x))) for _, x in modules if _is_custom(x)]

    @torch.no_grad()
    def restore_model(self) -> None:
        self._restore_flags()
        for parameter, saved in zip(self._parameters, self._values, strict=True):
            # Write through .data, or autograd would reject a graph that was built outside the
            # closure.
            if parameter.shape != saved.shape:
                parameter.data = saved.clone()
            else:
                parameter.data.copy_(saved)
        for name, buffer in _buffers(_modules(self._models)).items():
            if name not in self._saved:
                delattr(buffer.owner, buffer.attribute)
        values = self._buffer_values()
        for name, buffer in self._saved.items():
            buffer.restore(values.get(name))

    def _restore_flags(self) -> None:
        """Have a layer that set its own weights from the data, as ActNorm does, do so again."""
        saved = dict(zip(self._parameters, self._values, strict=True))
        for module, before in self._attributes:
            changed = changed_scalars(module, before)
            own = (x for x in module.parameters(recurse=False) if x in saved)
            if changed and not all(torch.equal(x, saved[x]) for x in own):
                vars(module).update(changed)

    @torch.no_grad()
    def probes(self) -> list[Tensor]:
        """Return vectors that are all finite unless `newly_non_finite` could find something.

        This takes no host sync, and a few launches however many tensors the models have.
        """
        found = [norms_of(list(self._parameters), self._device)]
        for kind, tensors in _by_kind(_buffers(_modules(self._models))).items():
            if not _is_inexact(next(iter(tensors.values()))):
                continue
            before, after = self._copies.get(kind), _Copies(tensors)
            if before is None or list(before.shapes.items()) != list(after.shapes.items()):
                values = self._buffer_values()
                before = _Copies({x: _earlier(values.get(x), y) for x, y in tensors.items()})
            # Zero times a number is NaN if that is not finite, and otherwise 0.
            zeros = torch.mul(after.flat, 0).masked_fill_(before.flat * 0 != 0, 0)
            found.append(zeros.sum(0, keepdim=True).real)
        return found

    @torch.no_grad()
    def newly_non_finite(self) -> dict[str, str]:
        """Name the tensors that have newly become non-finite, each as "buffer" or "parameter"."""
        found, values = {}, self._buffer_values()
        for name, (_, _, after, _) in _buffers(_modules(self._models)).items():
            if after is None or not _is_inexact(after):
                continue
            if _newly_non_finite(_earlier(values.get(name), after), after):
                found[name] = "buffer"
        for (after, place), saved in zip(self._parameters.items(), self._values, strict=True):
            before = saved if saved.shape == after.shape else torch.zeros_like(after)
            if _newly_non_finite(before, after):
                found[_joined(*place)] = "parameter"
        return found

    def _buffer_values(self) -> dict[str, Tensor]:
        return {name: x for each in self._copies.values() for name, x in each.by_name().items()}


def _is_custom(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.")


def changed_scalars(module: nn.Module, before: dict[str, Any]) -> dict[str, Any]:
    """Return the earlier value of each flag or number among `module`'s attributes that differs."""
    scalars = {name: x for name, x in before.items() if isinstance(x, bool | int | float)}
    return {name: x for name, x in scalars.items() if vars(module).get(name) is not x}


def _modules(models: Sequence[nn.Module]) -> list[tuple[str, nn.Module]]:
    """Like `named_modules`, which is several times as slow, over all of `models`."""
    names: dict[nn.Module, str] = {}
    for number, model in enumerate(models):
        _add_names(model, f"(model {number + 1})" if number else "", names)
    return [(name, module) for module, name in names.items()]


def _add_names(module: nn.Module | None, prefix: str, names: dict[nn.Module, str]) -> None:
    if module is not None and module not in names:
        names[module] = prefix
        for name, child in own_children(module).items():
            _add_names(child, _joined(prefix, name), names)


def _joined(prefix: str, attribute: str) -> str:
    return f"{prefix}.{attribute}" if prefix else attribute


def _buffers(modules: Iterable[tuple[str, nn.Module]]) -> dict[str, _Buffer]:
    """Like `named_buffers`, but with those that are still None, and without sparse ones."""
    return {
        _joined(prefix, name): _Buffer(owner, name, tensor, is_persistent(owner, name))
        for prefix, owner in modules
        for name, tensor in own_buffers(owner).items()
        if tensor is None or tensor.layout == torch.strided
    }


def _by_kind(buffers: dict[str, _Buffer]) -> dict[object, dict[str, Tensor]]:
    """Group the buffers that can be laid end to end. A quantised one or a subclass is alone."""
    kinds = defaultdict[object, dict[str, Tensor]](dict)
    for name, (_, _, tensor, _) in buffers.items():
        if tensor is not None:
            is_plain = type(tensor) is Tensor and not tensor.is_quantized
            kinds[tensor.dtype, tensor.device, None if is_plain else name][name] = tensor
    return kinds


def _earlier(before: Tensor | None, after: Tensor) -> Tensor:
    """Return what to compare a buffer with. In a new one, -inf is a mask and not a fault."""
    if before is None or before.shape != after.shape:
        return after.masked_fill(after != -math.inf, 0.0)
    return before.to(after.device)


def _parameters(
    modules: Iterable[tuple[str, nn.Module]],
) -> tuple[list[Tensor], dict[Tensor, tuple[str, str]]]:
    """Return all parameters, and those that a forward pass may write to, with their places."""
    every, writable = [], dict[Tensor, tuple[str, str]]()
    for prefix, owner in modules:
        for attribute, tensor in own_parameters(owner).items():
            if tensor is None:
                continue
            every.append(tensor)
            if tensor.layout != torch.strided or not _is_inexact(tensor):
                continue
            if tensor.numel() <= _LARGE or not isinstance(owner, _STOCK_LAYERS):
                writable.setdefault(tensor, (prefix, attribute))
    return every, writable


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _newly_non_finite(before: Tensor, after: Tensor) -> Tensor:
    return (before.isfinite() & ~after.isfinite()).any()
