"""Promoting to fp32 the few modules that a forward pass overflows in."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ampkit.guard.diagnosis import trace
from ampkit.guard.runner import Trial
from ampkit.numerics import fp32_island
from ampkit.precision.hardware import Precision

STRIKES = 3
_MOST_ISLANDS = 24  # For one fault. Past that, the large values run through the whole model.


def find_islands(trial: Trial, precision: Precision) -> list[str]:
    """Return modules that, kept in fp32, let the forward pass through; or none if none do.

    A large value that leaves one island overflows at the next cast, so the set grows along the
    value's path, and ends where something has scaled it down.
    """
    chosen: list[str] = []

    def passes(names: Sequence[str]) -> bool:
        with _on_islands(trial.model, names):
            return trial.probe(precision, None).fault is None

    while len(chosen) < _MOST_ISLANDS:
        with _on_islands(trial.model, chosen):
            attempt, origin, place = trace(trial, precision, None)
        if attempt.fault is None:
            break
        # An operation between layers takes its dtype from the layer before, which costs less.
        place = origin.place if origin else place
        options = (*place.earlier, place.module, *_parents(place.module))
        if not (name := next((x for x in options if _can_help(trial.model, x, chosen)), None)):
            return []
        chosen.append(name)
    if not (chosen and passes(chosen)):
        return []
    for name in list(chosen):
        if (rest := [other for other in chosen if other != name]) and passes(rest):
            chosen = rest
    return chosen


class Promotions:
    """Counts the rescues that each module causes, and keeps those that were promoted."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._strikes: Counter[str] = Counter()
        self.names: list[str] = []

    def strike(self, module: str) -> bool:
        """Count a rescue, and tell whether `module` has now caused enough of them."""
        self._strikes[module] += 1
        return self._strikes[module] >= STRIKES

    def promote(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                fp32_island(self._model.get_submodule(name))
                self.names.append(name)

    def state_dict(self) -> dict[str, Any]:
        return {"strikes": dict(self._strikes), "names": list(self.names)}

    def load_state_dict(self, state: dict[str, Any], *, promote: bool) -> None:
        self._strikes = Counter(state["strikes"])
        known = {_unwrapped(name): name for name, _ in self._model.named_modules()}
        for name in state["names"] if promote else []:
            if _unwrapped(name) not in known:
                raise ValueError(f"The state keeps {name} in fp32, but there is no such module.")
            self.promote([known[_unwrapped(name)]])


def _unwrapped(name: str) -> str:
    """A run may resume with DDP or torch.compile, or without."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _can_help(model: nn.Module, name: str, chosen: Sequence[str]) -> bool:
    if not name or {name, *_parents(name)} & set(chosen):
        return False
    module = model.get_submodule(name)
    whole = sum(1 for _ in module.parameters()) == sum(1 for _ in model.parameters())
    # A list is never called. A wrapper around all the layers would make it an fp32 run.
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
