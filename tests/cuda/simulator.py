"""Two simulated CUDA devices, whose tensors live in the host's memory.

    python -m pytest -p tests.cuda.simulator -k "cuda and not compiled"

Each CUDA kernel is replaced by a call to the CPU's. So CUDA's autocast table, the optimizers' fused
paths and autograd's device threads are torch's own, and the values are real. Host syncs are
counted. TF32, cuDNN's RNNs and device-side asserts are imitated. Speed, memory limits, streams,
NCCL and torch.compile are not simulated.

It must be imported before torch, and cannot be undone. It needs Linux and g++.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace


def _load_runtime():
    """Compile runtime.cpp, once for each build of torch, and load it ahead of torch."""
    assert "torch" not in sys.modules, "The simulator must be imported before torch."
    root = Path(importlib.util.find_spec("torch").origin).parent
    source = Path(__file__).with_name("runtime.cpp")
    digest = hashlib.sha256(source.read_bytes() + bytes(root) + (root / "version.py").read_bytes())
    built = source.with_name("__pycache__") / f"runtime-{digest.hexdigest()[:12]}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        paths = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        options = ["-std=c++20", "-shared", "-fPIC", "-w", "-o", partial]
        subprocess.run(["g++", *options, *paths, source, "-lc10", "-ltorch_cpu"], check=True)
        partial.replace(built)
    ctypes.CDLL(root / "lib" / "libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(built, ctypes.RTLD_GLOBAL)


_runtime = _load_runtime()

import torch  # noqa: E402
from torch import Tensor  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

_runtime.install()

syncs = []  # The name of each operation that has made the host wait for the device.

_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_HALF = (torch.float16, torch.bfloat16)


def _alias_on(tensor, device):
    """View a tensor's memory as another device's. A lazy conjugate or negation stays lazy."""
    if not (tensor.is_conj() or tensor.is_neg()):
        return torch.ops.simulated.alias_on.default(tensor, device)
    keys, key = torch._C.DispatchKeySet, torch._C.DispatchKey
    with torch._C._ExcludeDispatchKeyGuard(keys(key.Conjugate) | keys(key.Negative)):
        alias = torch.ops.simulated.alias_on.default(tensor, device)
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


# These change only a tensor's shape and strides, which the CPU's kernel does on any device.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_VIEWS |= {"set_", "is_set_to"}
# The host must read these operations' results, or the sizes of them.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The positions of the factors in each operation that runs on tensor cores.
_FACTORS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_FACTORS |= {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
# Where the CPU raises for a bad value, these operations assert on a GPU.
_ASSERTING = ("binary_cross_entropy", "multinomial", "normal", "bernoulli", "poisson")

_generators = [torch.Generator().manual_seed(index) for index in range(2)]
_random_lock = threading.RLock()


class DeviceAssert(BaseException):
    """On a real GPU, the process could do nothing more. So ampkit must not be able to catch it."""


def _index(device=None):
    index = device if isinstance(device, int) else torch.device(device or "cuda").index
    return _runtime.exchange_device(-1) if index is None else index


def _seed(seed, indices=(0, 1)):
    for index in indices:
        _generators[index].manual_seed((seed + 1 + index) % 2**63)  # Unlike the CPU's stream.


@contextmanager
def _drawing_from(generator):
    with _random_lock:
        host = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


def _check_placement(name, args, tensors):
    """Refuse tensors on different devices, as CUDA does, and count any wait for the device."""
    if name in _WAITING:
        syncs.append(name)
    if name == "copy_":
        non_blocking = len(args) > 2 and args[2]
        if args[0].is_cpu != args[1].is_cpu and not non_blocking:
            syncs.append(f"copy to {args[0].device.type}")
    elif name in _INDEXING:
        if any(x.is_cpu or x.dtype == torch.bool for x in args[1] if x is not None):
            syncs.append(name)
    elif not name.startswith("_foreach"):
        devices = {x.device for x in tensors if x.is_cuda or x.dim()}
        if len(devices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device in {name}: {devices}"
            )


def _to_tf32(x):
    """Round to ten bits of mantissa."""
    rounded = (x.view(torch.int32) + 2**12) >> 13 << 13
    return rounded.view(torch.float32).where(x.isfinite(), x)


def _compute(op, name, args, kwargs):
    """Run an operation on the CPU, with CUDA's arithmetic where that differs."""
    narrow = None
    if name in _FACTORS and "out" not in kwargs:
        dtype = args[0].dtype
        backend = torch.backends.cudnn.conv if "conv" in name else torch.backends.cuda.matmul
        if any(x.dtype != dtype for x in args if isinstance(x, Tensor)):
            raise RuntimeError(f"The arguments of {name} must have the same dtype.")
        if dtype in _HALF:  # Tensor cores add up in fp32, and round once.
            narrow, args = dtype, tree_map_only(Tensor, Tensor.float, args)
        elif dtype == torch.float32 and backend.fp32_precision == "tf32":
            args = [_to_tf32(x) if i in _FACTORS[name] else x for i, x in enumerate(args)]
    # Only CUDA's softmax takes half precision and gives fp32.
    elif name in ("_softmax", "_log_softmax") and args[2]:
        args = args[0].float(), args[1], False
    elif name.endswith("softmax_backward_data") and args[0].dtype != args[3]:
        narrow, args = args[3], (*args[:3], args[0].dtype)
    # A Python number that torch had wrapped in a tensor arrives bare, and needs another overload.
    declared = zip(op._schema.arguments, args, strict=False)
    bare = any(str(x.type) == "Tensor" and isinstance(value, int | float) for x, value in declared)
    try:
        result = (op.overloadpacket if bare else op)(*args, **kwargs)
    except RuntimeError as error:
        if name.startswith(_ASSERTING):
            raise DeviceAssert(name) from error
        raise
    return tree_map_only(Tensor, lambda x: x.to(narrow), result) if narrow else result


def _kernel(op, name, /, *args, **kwargs):
    if name in _VIEWS:
        return op.redispatch(_CPU_KEYS, *args, **kwargs)
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        _check_placement(name, args, tensors)
        place = kwargs.get("device") or next(x.device for x in tensors if x.is_cuda)
        device = torch.device("cuda", _index(place))
        on_host = {id(x): _alias_on(x, _CPU) if x.is_cuda else x for x in tensors}
        args, kwargs = tree_map_only(Tensor, lambda x: on_host[id(x)], (args, kwargs))
        kwargs |= {"device": _CPU} if "device" in kwargs else {}
        random = torch.Tag.nondeterministic_seeded in op.tags
        with _drawing_from(_generators[device.index]) if random else nullcontext():
            result = _compute(op, name, args, kwargs)
        for x in tensors:
            y = on_host[id(x)]
            if (x.shape, x.stride(), x.data_ptr()) != (y.shape, y.stride(), y.data_ptr()):
                # The operation has resized its output.
                layout = _alias_on(y, x.device).untyped_storage(), y.storage_offset(), y.shape
                reset = torch.ops.aten.set_.source_Storage_storage_offset
                reset.redispatch(_CPU_KEYS, x, *layout, y.stride())
        originals = {id(on_host[id(x)]): x for x in tensors}
        return tree_map_only(
            Tensor,
            lambda y: originals[id(y)] if id(y) in originals else _alias_on(y, device),
            result,
        )


class _Move(torch.autograd.Function):
    """A copy that is not counted as a host sync, in either pass."""

    @staticmethod
    def forward(ctx, x, device, dtype):
        ctx.source = x.device, x.dtype
        return x.to(device, dtype, non_blocking=True)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(*ctx.source, non_blocking=True), None, None


def _refuse_backward(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def _cudnn_rnn(op, x, hidden, weights, *settings):
    """Like cuDNN, use fp16 under any autocast, and have no backward pass in eval mode."""
    dtype = torch.float16 if torch.is_autocast_enabled("cuda") else x.dtype
    wide = torch.promote_types(dtype, torch.float32)
    inputs = tree_map_only(
        Tensor, lambda t: _Move.apply(t.to(dtype), _CPU, wide), (x, hidden, weights)
    )
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), torch._C._DisableAutocast():
        outputs = [_Move.apply(y, x.device, dtype) for y in op(*inputs, *settings)]
    if outputs[0].requires_grad and not settings[3]:
        outputs[0].register_hook(_refuse_backward)
    return tuple(outputs)


def _register_kernels():
    library, has = (
        torch.library.Library("aten", "IMPL"),
        torch._C._dispatch_has_kernel_for_dispatch_key,
    )
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::") or has(full_name, "CompositeImplicitAutograd"):
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        generic = name in ("copy_", "convolution", "convolution_backward")
        foreach = name.startswith("_foreach_") and not overload.endswith("out")
        if generic or foreach or has(full_name, "CPU") or has(full_name, "CUDA"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, functools.partial(_kernel, op, name), "CUDA")
    for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        library.impl(op, functools.partial(_cudnn_rnn, op), "AutogradCUDA")
    return library


def _patch_torch_cuda():
    card = SimpleNamespace(name="Simulated A100", major=8, minor=0, total_memory=2**34)
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        _lazy_init=lambda: None,
        empty_cache=lambda: None,
        synchronize=lambda device=None: syncs.append("synchronize"),
        device_count=lambda: len(_generators),
        current_device=_index,
        set_device=lambda device: _runtime.exchange_device(_index(device)),
        _exchange_device=_runtime.exchange_device,
        _maybe_exchange_device=_runtime.exchange_device,
        get_device_properties=lambda device=None: card,
        get_device_name=lambda device=None: card.name,
        get_device_capability=lambda device=None: (card.major, card.minor),
        manual_seed=lambda seed: _seed(seed, [_index()]),
        manual_seed_all=_seed,
        get_rng_state=lambda device=None: _generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: _generators[_index(device)].set_state(state),
    )
    for name in ("get_rng_state", "set_rng_state"):  # Transformers takes them from the submodule.
        setattr(torch.cuda.random, name, getattr(torch.cuda, name))
    torch.backends.cudnn.is_acceptable = lambda _: False  # So an RNN's weights are not flattened.
    torch.distributed.is_nccl_available = lambda: False

    def clone(storage):  # deepcopy calls this, and the original would ask the real allocator.
        copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device)
        return copy.untyped_storage().copy_(storage)

    torch.UntypedStorage.clone = clone


with warnings.catch_warnings(action="ignore"):
    _library = _register_kernels()
_patch_torch_cuda()
