"""Two simulated CUDA devices, whose tensors live in the host's memory.

    python -m pytest -p tests.cuda.simulator -k "cuda and not compiled"

Each CUDA kernel is replaced by a call to the CPU's. So CUDA's autocast table, the optimizers' fused
paths and autograd's device threads are torch's own, and the values are real. Operations and host
syncs are counted. TF32, cuDNN's RNNs, the fused LSTM cell and device-side asserts are imitated.
Operations can be recorded and replayed, as by a CUDA graph.
Speed, memory limits, streams, NCCL and torch.compile are not simulated.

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
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple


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
from torch.utils._pytree import (  # noqa: E402
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

_runtime.install()

syncs = []  # The name of each operation that has made the host wait for the device.
# How often each ATen operation has run on the device. Views and allocations launch nothing. An RNN
# of cuDNN's counts once, and once more for each time step, since it launches kernels for each.
launches = Counter()
_recordings = []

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
_ALLOCATING = {"empty", "empty_strided", "resize_", "record_stream"}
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


class Launch(NamedTuple):
    """An operation as a CUDA graph would hold it: on fixed memory, with its host values frozen."""

    name: str
    arguments: Any
    results: Any
    run: Callable  # Computes the results again.

    def replay(self):
        with torch.no_grad():
            for old, new in zip(tree_leaves(self.results), tree_leaves(self.run()), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@contextmanager
def recording():
    """Yield a list that gains each `Launch`, and keeps its tensors as a graph's pool would."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _launched(name, run, *arguments):
    """Call `run` as one operation. Whatever it is given is read anew at each replay."""
    results = run(*arguments)
    if _recordings and name not in _ALLOCATING:
        # Hold aliases, since autograd copies a gradient that something else refers to.
        arguments, held = tree_map_only(Tensor, _frozen, (arguments, results))
        _recordings[-1].append(Launch(name, arguments, held, functools.partial(run, *arguments)))
    return results


def _frozen(x):
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        return _alias_on(x, x.device) if x.is_cuda else x.clone()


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


def _lstm_cell(input_gates, hidden_gates, cell, *biases):
    """Return the new state and cell, and the activated gates, which backward needs."""
    terms = [x for x in (input_gates, hidden_gates, *biases) if x is not None]
    i, f, g, o = sum(map(_widen, terms)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new = f * cell + i * g
    return tuple(x.to(cell.dtype) for x in (o * new.tanh(), new, torch.cat([i, f, g, o], 1)))


def _lstm_cell_backward(of_state, of_cell, cell, new, gates, has_bias):
    """Return the gradients of the gates, of the old cell and of the bias."""
    of_state, of_cell = (0 if x is None else _widen(x) for x in (of_state, of_cell))
    (i, f, g, o), squashed = _widen(gates).chunk(4, 1), _widen(new).tanh()
    total = of_state * o * (1 - squashed**2) + of_cell
    parts = [total * g * i * (1 - i), total * cell * f * (1 - f), total * i * (1 - g**2)]
    of_gates = torch.cat([*parts, of_state * squashed * o * (1 - o)], 1).to(cell.dtype)
    return of_gates, (total * f).to(cell.dtype), of_gates.sum(0) if has_bias else None


def _widen(x):
    return x.float() if x.dtype in _HALF else x


# The CPU has no kernels for these.
_IMITATED = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
}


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
        result = _IMITATED.get(name, op.overloadpacket if bare else op)(*args, **kwargs)
    except RuntimeError as error:
        if name.startswith(_ASSERTING):
            raise DeviceAssert(name) from error
        raise
    return tree_map_only(Tensor, lambda x: x.to(narrow), result) if narrow else result


def _kernel(op, name, /, *args, **kwargs):
    if name in _VIEWS:
        return op.redispatch(_CPU_KEYS, *args, **kwargs)
    return _launched(name, functools.partial(_run_on_host, op, name), args, kwargs)


def _run_on_host(op, name, args, kwargs):
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        _check_placement(name, args, tensors)
        if name not in _ALLOCATING:
            launches[name] += 1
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


class _CudnnRnn(torch.autograd.Function):
    """One call each way. Like cuDNN's, it has no backward pass in eval mode."""

    @staticmethod
    def forward(ctx, run, steps, train, *tensors):
        launches.update({"cudnn_rnn": 1, "(cudnn time steps)": steps})
        ctx.steps, ctx.train, like = steps, train, tensors[0].detach()
        graph = SimpleNamespace()

        def forward(*tensors):
            with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
                copies = (_widen(_alias_on(x.detach(), _CPU)).clone() for x in tensors)
                graph.inputs = [x.requires_grad_() for x in copies]
                without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
                with torch.enable_grad(), without_onednn:
                    graph.outputs = run(*graph.inputs)
                return _placed_like(like, graph.outputs)

        def backward(*gradients):
            with torch._C._DisableTorchDispatch():
                wide = [_widen(_alias_on(x, _CPU)) for x in gradients]
                found = torch.autograd.grad(graph.outputs, graph.inputs, wide, retain_graph=True)
                return _placed_like(like, found)

        ctx.run_backward = backward
        return _launched("cudnn_rnn", forward, *tensors)

    @staticmethod
    def backward(ctx, *gradients):
        if not ctx.train:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        launches.update({"cudnn_rnn_backward": 1, "(cudnn time steps)": ctx.steps})
        return None, None, None, *_launched("cudnn_rnn_backward", ctx.run_backward, *gradients)


def _placed_like(model, tensors):
    return tuple(_alias_on(x.detach().to(model.dtype, copy=True), model.device) for x in tensors)


def _cudnn_rnn(op, x, *arguments):
    """Like cuDNN, use fp16 under any autocast. A packed input has its batch sizes after it."""
    packed = op._overloadname == "data"
    sizes, (hidden, weights, *settings) = arguments[:packed], arguments[packed:]
    dtype = torch.float16 if torch.is_autocast_enabled("cuda") else x.dtype
    tensors, layout = tree_flatten((x, hidden, weights))

    def run(*on_host):
        x, hidden, weights = tree_unflatten(on_host, layout)
        return op(x, *sizes, hidden, weights, *settings)

    steps = len(sizes[0]) if packed else x.shape[1 if settings[5] else 0]
    return _CudnnRnn.apply(run, steps, settings[3], *(t.to(dtype) for t in tensors))


def _register_kernels():
    library, has = (
        torch.library.Library("aten", "IMPL"),
        torch._C._dispatch_has_kernel_for_dispatch_key,
    )
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::") or has(full_name, "CompositeImplicitAutograd"):
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        generic = name in ("copy_", "convolution", "convolution_backward", *_IMITATED)
        foreach = name.startswith("_foreach_") and not overload.endswith("out")
        if generic or foreach or has(full_name, "CPU") or has(full_name, "CUDA"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, functools.partial(_kernel, op, name), "CUDA")
    for rnn in (torch.ops.aten.lstm, torch.ops.aten.gru):
        for op in (rnn.input, rnn.data):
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
