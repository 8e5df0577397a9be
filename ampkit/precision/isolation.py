"""Running a model inside someone else's program, so that neither affects the other."""

import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ampkit.precision.cuda import true_fp32
from ampkit.random_state import forked_random

# The generators and most settings belong to the whole process, so threads have to take turns.
_lock = threading.RLock()


@contextmanager
def isolated(device: torch.device, seed: int | None) -> Iterator[None]:
    """Run the block in true fp32 under torch's defaults, and then put back the caller's state.

    The block draws random numbers from `seed`, or else from where the caller's generators stand.
    """
    with _lock, ExitStack() as stack:
        _keep_interpreter(stack)
        stack.enter_context(forked_random(_devices_in_use(device)))
        _use_defaults(stack, device)
        _use_true_fp32(stack, device)
        if seed is not None:
            seed_torch(seed, device)
            random.seed(seed)
            np.random.seed(divmod(seed, 2**32))
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` would reseed every other GPU too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def _keep_interpreter(stack: ExitStack) -> None:
    """Undo what imports do. scipy, joblib and others add warning filters and set variables."""
    stack.enter_context(warnings.catch_warnings())
    stack.callback(_restore_environment, dict(os.environ))
    stack.callback(sys.path.__setitem__, slice(None), list(sys.path))


def _restore_environment(saved: Mapping[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved.items() - os.environ.items())


def _devices_in_use(device: torch.device) -> list[torch.device]:
    # Reading a GPU's generator initialises CUDA, after which the caller could not fork.
    uses_cuda = device.type == "cuda" or torch.cuda.is_initialized()
    count = torch.cuda.device_count() if uses_cuda else 0
    gpus = [torch.device("cuda", index) for index in range(count)]
    return [*gpus, device] if device.type == "mps" else gpus


def _use_defaults(stack: ExitStack, device: torch.device) -> None:
    stack.enter_context(np.errstate(all="warn", under="ignore"))
    stack.enter_context(torch.inference_mode(False))  # This also turns gradients on.
    for kind in {"cpu", device.type}:
        stack.enter_context(torch.autocast(kind, enabled=False))
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    # A device context slows every operation, so enter one only to override the caller's.
    if torch.get_default_device().type != "cpu":
        stack.enter_context(torch.device("cpu"))
    if device.type == "cuda":
        stack.enter_context(torch.cuda.device(device))


def _use_true_fp32(stack: ExitStack, device: torch.device) -> None:
    """Turn off TF32, and the bf16 in which a CPU multiplies at "medium" matmul precision."""
    backends: Any = torch.backends
    cpu = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    # A switch at "none" reads as its parent. Clear the parents first, so that an inherited value
    # is not written back as the switch's own.
    for parent in (backends, backends.cudnn):
        stack.callback(_restore_precision, parent, parent.fp32_precision)
        parent.fp32_precision = "none"
    # Save these before `true_fp32`, whose older switches overwrite them.
    for switch in (backends.cuda.matmul, *cpu):
        stack.callback(_restore_precision, switch, switch.fp32_precision)
    stack.enter_context(true_fp32(device))
    for switch in cpu:
        switch.fp32_precision = "ieee"


def _restore_precision(switch: Any, value: str) -> None:
    """Have the switch inherit `value` if its parent has it, and otherwise set it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value
