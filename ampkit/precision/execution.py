"""How a model's code is run: on its fast path or its plain one, and compiled or not."""

import functools
import logging
from collections.abc import Callable
from typing import ClassVar, Generic, ParamSpec, TypeVar

import torch

from ampkit.flags import Flag
from ampkit.torch_private import is_recompile_limit, without_recompiling

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# Within `with plain_path():`, models use torch's stock operations, where hooks see every tensor.
plain_path = Flag("plain_path")
on_plain_path = plain_path.is_on
# Within `with compiled_path():`, each `Fusable` function goes through torch.compile.
compiled_path = Flag("compiled_path")


class Fusable(Generic[P, T]):
    """Marks a function that torch.compile may fuse. It must run outside autograd."""

    failed: ClassVar[bool] = False

    def __init__(self, function: Callable[P, T]) -> None:
        self.function = function

    def choose(self) -> Callable[P, T]:
        """Return the compiled or the eager function.

        Call this in the forward pass: a GPU's backward thread cannot see the compile setting.
        """
        return self._call_compiled if compiled_path.is_on() else self.function

    @functools.cached_property
    def _compiled(self) -> Callable[P, T]:
        log.info("Compiling %s. The first time, this may take a minute.", self.function.__name__)
        # Compile one graph with dynamic shapes, since a corpus has hundreds of batch shapes.
        return torch.compile(self.function, fullgraph=True, dynamic=True)

    def _call_compiled(self, *args: P.args, **kwargs: P.kwargs) -> T:
        if not Fusable.failed:
            try:
                return self._compiled(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Each missing build tool raises a different exception type.
                if is_recompile_limit(error):
                    log.info("%s has all the graphs that torch allows.", self.function.__name__)
                    self._compiled = without_recompiling(self.function)
                    return self.function(*args, **kwargs)
                Fusable.failed = True
                log.warning(
                    "torch.compile does not work here, so training goes on without it, a little "
                    "slower. It needs a C++ compiler, and Triton for a GPU; train.compile=false "
                    "turns it off. %s: %s",
                    type(error).__name__,
                    str(error).strip().partition("\n")[0][:200],
                )
        return self.function(*args, **kwargs)
