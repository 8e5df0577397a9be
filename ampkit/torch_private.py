"""Every use of a private name of torch. Each has a test that fails if torch changes it."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

# Each of these handles a whole list of tensors in a few kernel launches.
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_lerp_ = torch._foreach_lerp_
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
# Takes v, g and a dimension, and is one kernel each way.
weight_norm = torch._weight_norm
# Returns a list's elements end to end. For one contiguous tensor, that is a view and not a copy.
flatten_tensors = torch._utils._flatten_dense_tensors

# (gradient, output, dim, dtype), in one launch.
softmax_backward = torch._softmax_backward_data


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dict of buffers. Unlike `named_buffers`, it has those set to None."""
    return module._buffers


def own_parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Return the module's own dict of parameters, far more quickly than `named_parameters`."""
    return module._parameters


def own_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Tell whether one of the module's own buffers goes in its state dict."""
    return buffer not in module._non_persistent_buffers_set


def c_interface() -> ctypes.CDLL:
    """Return the library that has torch's stable C functions, such as `torch_parallel_for`."""
    # Except on Windows, a library also gives the names of those that it links to.
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def running_autograd_node() -> Any:
    """Return the node whose backward function is running, or None outside a backward pass."""
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    """Return an autograd node's place in the order in which its thread made them."""
    return node._sequence_nr()


def latest_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


def is_recompile_limit(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def without_recompiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Use the graphs that `function` has been compiled to, and run any other call eagerly."""
    return torch._dynamo.run(function)


def onednn_supports(precision: str) -> bool:
    """Tell whether oneDNN will run "bf16" or "fp16" here, which ONEDNN_MAX_CPU_ISA can forbid."""
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")())


def onednn_linear(weight: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    """Return x -> x @ weight.T, with the contiguous weight reordered once into oneDNN's layout."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


def set_own_parameters(module: nn.Module, tensors: Sequence[Tensor]) -> None:
    """Register `tensors` on `module` as they are. An optimizer's need not be `nn.Parameter`s."""
    own: dict[str, Any] = module._parameters
    own.update({str(index): tensor for index, tensor in enumerate(tensors)})


def ddp_parameters(ddp: DistributedDataParallel) -> list[Tensor] | None:
    """Return the parameters that DDP averages: those that were trainable when it was made.

    With sparse gradients, torch only tells how many they are. If that does not settle which, the
    result is None.
    """
    everything = list(ddp._module_parameters)
    count = ddp._get_ddp_logging_data()["num_parameter_tensors"]
    if len(everything) == count:
        return everything
    try:
        held = {x for each in ddp.reducer._get_zeros_like_grad_buckets() for x in each.parameters()}
    except RuntimeError:
        held = {x for x in everything if x.requires_grad}
    return [x for x in everything if x in held] if len(held) == count else None


def fill_buckets_in_order(ddp: DistributedDataParallel) -> None:
    """Have `rebuild_buckets` follow the order of the module's parameters."""
    ddp.reducer._push_all_rebuilt_params()


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Let DDP reorder its buckets, which it does once, in a collective, after a backward pass."""
    ddp.reducer._rebuild_buckets()


def reset_reducer(ddp: DistributedDataParallel) -> None:
    """Make DDP expect no backward pass, and forget the order that it saw. Its buckets stay."""
    ddp.reducer._reset_state()
