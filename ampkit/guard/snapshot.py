"""What a forward pass changes besides gradients, and how to take it back."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ampkit.random_state import RandomState
from ampkit.torch_private import foreach_mul, foreach_norm, is_persistent, own_buffers

# Parameters are copied too, since some forward passes write to one, as VQ does to its codebook. The
# large weights of these layer types are not: they are most of a model's bytes, and only the
# optimizer changes them.
_STOCK_LAYERS = (
    *(nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, ParametrizationList),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_LARGE = 2**16  # A weight with more elements than this counts as large.


class _SavedBuffer:
    """One buffer. The tensor is kept beside its value, since a forward pass may assign another."""

    def __init__(self, owner: nn.Module, attribute: str, tensor: Tensor | None) -> None:
        self._owner, self._attribute, self._tensor = owner, attribute, tensor
        self._persistent = is_persistent(owner, attribute)
        self.value = None if tensor is None else tensor.detach().clone()

    def restore(self) -> None:
        tensor, value = self._tensor, self.value
        # Write only to a changed buffer: an expanded or inference tensor is read-only.
        if tensor is not None and value is not None and not torch.equal(tensor, value):
            # Write through .data, which leaves a shared pass's graph valid.
            (tensor.data if tensor.shape == value.shape else tensor.resize_as_(value)).copy_(value)
        if self._attribute in own_buffers(self._owner):
            own_buffers(self._owner)[self._attribute] = tensor
        else:
            self._owner.register_buffer(self._attribute, tensor, self._persistent)


class Snapshot:
    """Some models' buffers and parameters, and the random state, as they are before a step."""

    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        self._models, self._device = models, device
        modules = list(_modules(models))
        owned = [(*each, list(each[1].named_parameters(recurse=False))) for each in modules]
        self.all_parameters = [tensor for *_, own in owned for _, tensor in own]
        self._saved = {
            name: _SavedBuffer(owner, attribute, tensor)
            for name, owner, attribute, tensor in _buffers(modules)
        }
        self._parameters = _writable(owned)
        live = [parameter.detach() for parameter in self._parameters]
        # Multiplying by 1 copies all the parameters in a few kernels.
        self._values = foreach_mul(live, 1) if live else ()
        self._attributes = [(x, dict(vars(x))) for _, x in modules if _is_custom(x)]
        self.random = RandomState({device, *(x.device for x in self._parameters)})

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
        for name, owner, attribute, _ in list(_buffers(_modules(self._models))):
            if name not in self._saved:
                delattr(owner, attribute)
        for buffer in self._saved.values():
            buffer.restore()

    def _restore_flags(self) -> None:
        """Have a layer that set its own weights from the data, as ActNorm does, do so again."""
        saved = dict(zip(self._parameters, self._values, strict=True))
        for module, before in self._attributes:
            changed = changed_scalars(module, before)
            own = (x for x in module.parameters(recurse=False) if x in saved)
            if changed and not all(torch.equal(x, saved[x]) for x in own):
                vars(module).update(changed)

    @torch.no_grad()
    def may_be_non_finite(self) -> Tensor:
        """Tell, without a host sync, whether `newly_non_finite` could find anything."""
        pairs = list(self._before_and_after().values())
        if self._parameters:
            norms = foreach_norm(list(self._parameters))
            total = torch.stack([norm.to(self._device) for norm in norms]).sum()
            pairs.append((torch.zeros_like(total), total))
        if not pairs:
            return torch.zeros((), dtype=torch.bool, device=self._device)
        # Concatenate first, so that a model with many buffers still launches only a few kernels.
        before, after = (
            torch.cat([tensor.flatten().to(self._device) for tensor in side])
            for side in zip(*pairs, strict=True)
        )
        return _newly_non_finite(before, after)

    def newly_non_finite(self) -> dict[str, str]:
        """Name the tensors that have newly become non-finite, each as "buffer" or "parameter"."""
        pairs = self._before_and_after()
        found = {name: "buffer" for name, pair in pairs.items() if _newly_non_finite(*pair)}
        for (after, name), saved in zip(self._parameters.items(), self._values, strict=True):
            before = saved if saved.shape == after.shape else torch.zeros_like(after)
            if _newly_non_finite(before, after):
                found[name] = "parameter"
        return found

    @torch.no_grad()
    def _before_and_after(self) -> dict[str, tuple[Tensor, Tensor]]:
        pairs = {}
        for name, _, _, after in _buffers(_modules(self._models)):
            if after is None or not _is_inexact(after):
                continue
            before = self._saved[name].value if name in self._saved else None
            if before is None or before.shape != after.shape:
                # A new buffer has no earlier value. Treat any -inf in it as a mask, and not as a
                # fault.
                before = after.masked_fill(after != -math.inf, 0.0)
            pairs[name] = (before, after)
        return pairs


def _is_custom(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.")


def changed_scalars(module: nn.Module, before: dict[str, Any]) -> dict[str, Any]:
    """Return the earlier value of each flag or number among `module`'s attributes that differs."""
    scalars = {name: x for name, x in before.items() if isinstance(x, bool | int | float)}
    return {name: x for name, x in scalars.items() if vars(module).get(name) is not x}


def _modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    seen: set[nn.Module] = set()
    for number, model in enumerate(models):
        yield from model.named_modules(seen, f"(model {number + 1})" if number else "")


def _buffers(
    modules: Iterable[tuple[str, nn.Module]],
) -> Iterator[tuple[str, nn.Module, str, Tensor | None]]:
    """Like `named_buffers`, but with those that are still None, and without sparse ones."""
    for prefix, owner in modules:
        for attribute, tensor in own_buffers(owner).items():
            if tensor is None or tensor.layout == torch.strided:
                yield f"{prefix}.{attribute}".lstrip("."), owner, attribute, tensor


def _writable(
    owned: Iterable[tuple[str, nn.Module, Sequence[tuple[str, Tensor]]]],
) -> dict[Tensor, str]:
    """Return the parameters that a forward pass may write to, with their names."""
    found: dict[Tensor, str] = {}
    for prefix, owner, own in owned:
        for attribute, tensor in own:
            if tensor.layout != torch.strided or not _is_inexact(tensor):
                continue
            if tensor.numel() <= _LARGE or not isinstance(owner, _STOCK_LAYERS):
                found.setdefault(tensor, f"{prefix}.{attribute}".lstrip("."))
    return found


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _newly_non_finite(before: Tensor, after: Tensor) -> Tensor:
    return (before.isfinite() & ~after.isfinite()).any()
