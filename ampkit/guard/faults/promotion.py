"""Finding the modules in which a pass overflows, and keeping them in fp32."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ampkit.guard.faults.tracing import trace
from ampkit.guard.runner import StepRunner
from ampkit.numerics.islands import fp32_island, layers_of, method_island
from ampkit.precision.hardware import Precision

RESCUES_TO_PROMOTE = 3
# Give up after this many islands for one fault: the large values then run through the whole model.
MOST_ISLANDS = 24


def find_islands(runner: StepRunner, precision: Precision, scale: float | None = None) -> list[str]:
    """Return modules that, kept in fp32, let the pass through; or none if none do.

    With a loss scale, the backward pass must succeed too.
    A large value that leaves one island overflows at the next cast, so the set grows along the
    value's path, and ends where something has scaled it down.
    """
    chosen: list[str] = []

    def passes(names: Sequence[str]) -> bool:
        with on_islands(runner.model, names):
            return runner.probe(precision, scale).failure is None

    while len(chosen) < MOST_ISLANDS:
        with on_islands(runner.model, chosen):
            result, origin, place = trace(runner, precision, scale)
        if result.failure is None:
            break
        # A gradient that overflows before it enters any layer is the loss's fault.
        if origin and origin.backward and not origin.place.module:
            return []
        # An operation between two layers takes its dtype from the earlier layer. Try that layer
        # first, since it is a smaller island than the module around both.
        place = origin.place if origin else place
        options = (*place.earlier, place.module, *parents(place.module))
        name = next((x for x in options if can_help(runner.model, x, chosen)), None)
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
                make_island(self._model, name)
                self.names.append(name)

    def state_dict(self) -> dict[str, Any]:
        return {"strikes": dict(self._rescues), "names": list(self.names)}

    def load_state_dict(self, state: dict[str, Any], *, promote: bool) -> None:
        self._rescues = Counter(state["strikes"])
        known = {_unwrapped(name): name for name, _ in self._model.named_modules()}
        for name in state["names"] if promote else []:
            owner, _, last = _unwrapped(name).rpartition(".")
            here = known.get(_unwrapped(name)) or f"{known.get(owner, owner)}.{last}".lstrip(".")
            if not is_island_name(self._model, here):
                raise ValueError(f"The state keeps {name} in fp32, but there is no such module.")
            self.promote([here])


def is_island_name(model: nn.Module, name: str) -> bool:
    """Tell whether `name` is that of a layer, or of a layer's method such as `net.forward`."""
    owner, _, last = name.rpartition(".")
    try:
        target = getattr(model.get_submodule(owner), last)
    except AttributeError:
        return False
    # A container is never called, so an island around one would do nothing.
    return callable(target) and not isinstance(target, nn.ModuleList | nn.ModuleDict)


def make_island(model: nn.Module, name: str) -> None:
    module, method = _target(model, name)
    if method:
        method_island(module, method)
    else:
        fp32_island(module)


def _target(model: nn.Module, name: str) -> tuple[nn.Module, str | None]:
    """Return the module that an island's name refers to, and its method if it names one."""
    path, _, last = name.rpartition(".")
    owner = model.get_submodule(path)
    target = getattr(owner, last)
    return (target, None) if isinstance(target, nn.Module) else (owner, last)


def _unwrapped(name: str) -> str:
    """Drop the names of DDP's and torch.compile's wrappers, which a resume may add or remove."""
    return ".".join(part for part in name.split(".") if part not in ("module", "_orig_mod"))


def parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def can_help(model: nn.Module, name: str, chosen: Sequence[str]) -> bool:
    if not name or {name, *parents(name)} & set(chosen):
        return False
    module = model.get_submodule(name)
    whole = sum(1 for _ in module.parameters()) == sum(1 for _ in model.parameters())
    # Reject a ModuleList, which is never called, and a wrapper of the whole model, which would make
    # the run fp32.
    wrapper = whole and any(module.children())
    return not (wrapper or isinstance(module, nn.ModuleList | nn.ModuleDict))


@contextmanager
def on_islands(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Make islands for the length of the block."""
    methods = []
    for module, method in (_target(model, name) for name in names):
        methods.append((module, method or "forward"))
        methods += [(layer, "forward") for layer in layers_of(module)] if method else []
    own = {(module, method): vars(module).get(method) for module, method in methods}
    try:
        for name in names:
            make_island(model, name)
        yield
    finally:
        for (module, method), function in own.items():
            vars(module).pop(method, None)
            vars(module).update({method: function} if function else {})
