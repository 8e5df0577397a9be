"""Making CUDA's kernels as safe as the CPU's: true fp32, safe RNNs, and no device-side asserts."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ampkit.flags import Flag
from ampkit.numerics.islands import widen
from ampkit.precision.kernels import wrap_kernel
from ampkit.tensors import map_tensors

_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# Where `dropout` is among an RNN's arguments, for a padded and a packed input. `train` follows it.
_DROPOUT_AT = {"input": 5, "data": 6}


def _is_probability(x: Tensor) -> Tensor:
    return ((x >= 0) & (x <= 1)).all()


def _is_non_negative(x: Tensor) -> Tensor:
    return (x >= 0).all()


def _are_weights(x: Tensor) -> Tensor:
    return (x.isfinite() & (x >= 0)).all() & (x.sum(-1) > 0).all()


# These kernels assert on the device, which ends the process. For each: the arguments to test, the
# test, and what it demands. NaN fails every test.
_ASSERTS: dict[str, tuple[tuple[int, ...], Callable[[Tensor], Tensor], str]] = {
    "binary_cross_entropy": ((0, 1), _is_probability, "values between 0 and 1"),
    "bernoulli_.Tensor": ((1,), _is_probability, "probabilities between 0 and 1"),
    "multinomial": ((0,), _are_weights, "finite weights >= 0, with a sum above 0"),
    "normal.Tensor_Tensor": ((1,), _is_non_negative, "std >= 0"),
    "normal.float_Tensor": ((1,), _is_non_negative, "std >= 0"),
    "poisson": ((0,), _is_non_negative, "rates >= 0"),
}

_checking = Flag("checking")


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """Turn TF32 off in this block. The setting is process-wide, so it covers backward too."""
    with ExitStack() as stack:
        if device.type == "cuda":
            _turn_tf32_off(stack)
        yield


@contextmanager
def safe_kernels(device: torch.device) -> Iterator[None]:
    """In this block, raise FloatingPointError for inputs on which a CUDA kernel would assert."""
    if device.type == "cuda":
        _wrap_kernels()
    with _checking():
        yield


def _turn_tf32_off(stack: ExitStack) -> None:
    def change(backend: Any, name: str, value: object) -> None:
        stack.callback(setattr, backend, name, getattr(backend, name))
        setattr(backend, name, value)

    # torch has two sets of switches. Reading an old one raises once a new one disagrees with it, so
    # use the old ones where they can still be read, and then the new ones for whatever is left.
    with suppress(RuntimeError):
        if (matmul := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, matmul)
            torch.set_float32_matmul_precision("highest")
    cudnn: Any = torch.backends.cudnn
    with suppress(RuntimeError):
        if cudnn.allow_tf32:
            change(cudnn, "allow_tf32", False)
    for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
        if backend.fp32_precision == "tf32":
            change(backend, "fp32_precision", "ieee")


@functools.cache
def _wrap_kernels() -> None:
    """Install the wrappers, for good. A model that calls none of these operations pays nothing."""
    for name in _ASSERTS:
        wrap_kernel(name, "CUDA", _checked)
    for name in _RNNS:
        for overload in _DROPOUT_AT:
            wrap_kernel(f"{name}.{overload}", "AutogradCUDA", _safe_rnn)


def _checked(name: str, native: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
    indices, test, demand = _ASSERTS[name]
    # This costs a host sync. Without it, a bad value would cost the process.
    if _checking.is_on() and not all(test(args[index]) for index in indices):
        operation = name.partition(".")[0].rstrip("_")
        raise FloatingPointError(f"{operation} needs {demand}, and got others or NaN")
    return native.call_boxed(keyset, *args, **kwargs)


def _safe_rnn(name: str, native: Any, keyset: Any, /, *args: Any) -> Any:
    """Run an RNN so that its gradient exists, does not underflow, and can be repeated.

    This applies outside a guarded pass too, since an activation checkpoint runs the RNN again on
    autograd's thread, where no flag of ours is visible.
    """
    at = _DROPOUT_AT[name.partition(".")[2]]
    layers, dropout, train = args[at - 1 : at + 2]
    bf16 = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.bfloat16

    def run(*arguments: Any) -> Any:
        # Dropout is never cuDNN's, and without it training mode computes the same as eval mode.
        # That is the only mode in which cuDNN has a backward pass.
        arguments = (*arguments[:at], 0.0, train or torch.is_grad_enabled(), *arguments[at + 2 :])
        if not bf16:
            return native.call_boxed(keyset, *arguments)
        # Under bf16 autocast cuDNN would use fp16, where gradients underflow without a loss scale.
        with torch.autocast("cuda", enabled=False):
            return native.call_boxed(keyset, *map_tensors(widen, arguments))

    return _layer_by_layer(run, args, at) if train and dropout and layers > 1 else run(*args)


def _layer_by_layer(run: Callable[..., Any], args: tuple[Any, ...], at: int) -> tuple[Tensor, ...]:
    """Run a stacked RNN with torch's dropout between its layers.

    cuDNN's dropout has a random state of its own. A retry cannot restore it, and it is rebuilt,
    slowly, after each `manual_seed`, which the trainer calls for every micro-batch.
    """
    # cuDNN copies one layer's weights out of the flat buffer, and would advise flattening them.
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
    x, (hidden, weights, has_biases, layers, dropout), states = args[0], args[at - 4 : at + 1], []
    count = len(weights) // layers
    for layer in range(layers):
        start = map_tensors(lambda state: state.chunk(layers)[layer], hidden)  # noqa: B023
        own = weights[layer * count :][:count]
        x = torch.nn.functional.dropout(x, dropout) if layer else x
        x, *last = run(x, *args[1 : at - 4], start, own, has_biases, 1, *args[at:])
        states.append(last)
    return x, *(torch.cat(parts) for parts in zip(*states, strict=True))
