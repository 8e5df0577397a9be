"""Finding the modules in which a forward pass overflows, and keeping them in fp32."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ampkit.guard.runner import StepRunner
from ampkit.guard.tracing import trace
from ampkit.numerics import fp32_island
from ampkit.precision.hardware import Precision

RESCUES_TO_PROMOTE = 3
# Give up after this many islands for one fault: the large values then run through the whole model.
_MOST_ISLANDS = 24


def find_islands(runner: StepRunner, precision: Precision) -> list[str]:
    """Return modules that, kept in fp32, let the forward pass through; or none if none do.

    A large value that leaves one island overflows at the next cast, so the set grows along the
    value's path, and ends where something has scaled it down.
    """
    chosen: list[str] = []

    def passes(names: Sequence[str]) -> bool:
        with _on_islands(runner.model, names):
            return runner.probe(precision, None).failure is None

    while len(chosen) < _MOST_ISLANDS:
        with _on_islands(runner.model, chosen):
            result, origin, place = trace(runner, precision, None)
        if result.failure is None:
            break
        # An operation between two layers takes its dtype from the earlier layer. Try that layer
        # first, since it is a smaller island than the module around both.
        place = origin.place if origin else place
        options = (*place.earlier, place.module, *_parents(place.module))
        name = next((x for x in options if _can_help(runner.model, x, chosen)), None)
        if name is None:
            return []
        chosen.append(name)
    if not (chosen and passes(chosen)):
        return []
    for name in list(chosen):
        rest = [other for other in chosen if other != name]
        if rest and passes(rest):
            chosen = rest
    return chosen


class Promotions:
    """Counts the rescues that each module causes, and keeps those that were promoted."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._rescues: Counter[str] = Counter()
        self.names: list[str] = []

    def count_rescue(self, module: str) -> bool:
        """Count a rescue, and tell whether `module` has now caused enough of them."""
        self._rescues[module] += 1
        return self._rescues[module] >= RESCUES_TO_PROMOTE

    def promote(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                fp32_island(self._model.get_submodule(name))
                self.names.append(name)

    def state_dict(self) -> dict[str, Any]:
        return {"strikes": dict(self._rescues), "names": list(self.names)}

    def load_state_dict(self, state: dict[str, Any], *, promote: bool) -> None:
        self._rescues = Counter(state["strikes"])
        known = {_unwrapped(name): name for name, _ in self._model.named_modules()}
        for name in state["names"] if promote else []:
            if _unwrapped(name) not in known:
                raise ValueError(f"The state keeps {name} in fp32, but there is no such module.")
            self.promote([known[_unwrapped(name)]])


def _unwrapped(name: str) -> str:
    """Drop the names of DDP's and torch.compile's wrappers, which a resume may add or remove."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _can_help(model: nn.Module, name: str, chosen: Sequence[str]) -> bool:
    if not name or {name, *_parents(name)} & set(chosen):
        return False
    module = model.get_submodule(name)
    whole = sum(1 for _ in module.parameters()) == sum(1 for _ in model.parameters())
    # Reject a ModuleList, which is never called, and a wrapper of the whole model, which would make
    # the run fp32.
    wrapper = whole and any(module.children())
    return not (wrapper or isinstance(module, nn.ModuleList | nn.ModuleDict))


@contextmanager
def _on_islands(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    modules = [model.get_submodule(name) for name in names]
    own = [vars(module).get("forward") for module in modules]
    try:
        for module in modules:
            fp32_island(module)
        yield
    finally:
        for module, forward in zip(modules, own, strict=True):
            vars(module).pop("forward", None)
            vars(module).update({"forward": forward} if forward else {})
