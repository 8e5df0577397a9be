"""Choosing a device, and the fastest precision that is safe on it."""

import logging
import os
import re
import shutil
from dataclasses import dataclass

import torch

from ampkit.errors import UsageError, suggest
from ampkit.precision.memory import keep_heap
from ampkit.torch_private import onednn_supports

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_FLAGS = {"bf16": ("avx512_bf16", "amx_bf16"), "fp16": ("avx512_fp16", "amx_fp16")}
_AMPERE = (8, 0)
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16|\bT\d{3,4}\b|\bMX ?(450|550)")
_AMD, _AMD_WITH_MATRIX_CORES = re.compile("AMD|Radeon"), re.compile(r"\bMI\d{3}")
_BUILDS = "https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class Precision:
    """The precision that a run computes in, and why it was chosen."""

    name: str  # A key of DTYPES.
    reason: str
    emulated: bool = False


def set_up(device: str, precision: str, *, tf32: bool = False) -> tuple[torch.device, Precision]:
    """Choose the device and the precision, and set what torch keeps for the whole process."""
    chosen = choose_device(device)
    allow_tf32(chosen, tf32)
    keep_heap()
    return chosen, choose_precision(precision, chosen)


def choose_device(requested: str) -> torch.device:
    """Resolve `auto` to a CUDA GPU that works, if any, and check that any other choice does."""
    if requested == "auto":
        if torch.cuda.is_available():
            problem = _problem_with_gpu(torch.device("cuda"))
            if not problem:
                return torch.device("cuda")
            log.warning("%s Until then, the CPU is used.", problem)
        elif shutil.which("nvidia-smi"):
            log.warning(
                "This machine has NVIDIA's driver, but torch %s cannot use a GPU, so the CPU is "
                "used. Install a CUDA build of torch: %s",
                torch.__version__,
                _BUILDS,
            )
        return torch.device("cpu")
    known = devices()
    if requested not in known:
        raise UsageError(
            f"device={requested}: torch {torch.__version__} finds no such device here. "
            f"Choose from {', '.join(known)}."
        )
    device = torch.device(requested)
    if device.type == "cuda" and (problem := _problem_with_gpu(device)):
        raise UsageError(f"device={requested}: {problem}")
    return device


def devices() -> list[str]:
    """Return the values that `device` may have on this machine."""
    known = ["auto", "cpu"]
    if torch.cuda.is_available():
        known += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        known.append("mps")
    return known


def choose_precision(requested: str, device: torch.device) -> Precision:
    """Resolve `auto`, and say whether the result has to be emulated."""
    if requested == "auto":
        return _fastest(device)
    if requested not in DTYPES:
        raise ValueError(
            f"Unknown precision {requested!r}. {suggest(requested, ['auto', *DTYPES])}"
        )
    if requested != "fp32" and device.type == "cpu" and not _cpu_has(requested):
        reason = (
            f"emulated, because this CPU has no {requested} hardware: tensors are real "
            f"{requested} and overflow as such, but matmuls and convolutions go through fp32"
        )
        return Precision(requested, reason, emulated=True)
    if requested == "bf16" and device.type == "cuda" and not _gpu_has_bf16(device):
        return Precision(requested, "as requested, but this GPU lacks bf16 and is faster in fp16")
    return Precision(requested, "as requested")


def runs_bf16(device: torch.device) -> bool:
    """Tell whether bf16 may be advised in place of fp16. On a CPU, it always may."""
    return device.type == "cpu" or (device.type == "cuda" and _gpu_has_bf16(device))


def has_onednn(dtype: torch.dtype) -> bool:
    """Tell whether oneDNN has fast kernels for `dtype` on this CPU. Only x86 has been tried."""
    if dtype != torch.float32:
        return any(dtype == DTYPES[name] and _cpu_has(name) for name in _CPU_FLAGS)
    return torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


def allow_tf32(device: torch.device, allowed: bool) -> None:
    """Set TF32 for the whole process. An island cannot, since its backward pass runs later."""
    if device.type != "cuda":
        return
    # Use the older `allow_tf32` switches: torch raises if they are mixed with `fp32_precision`.
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def _fastest(device: torch.device) -> Precision:
    if device.type == "cpu":
        if _cpu_has("bf16"):
            return Precision("bf16", "this CPU has bf16 hardware")
        return Precision("fp32", "this CPU has no bf16 hardware, so half precision is slower")
    if device.type != "cuda":
        return Precision("fp32", f"half precision is untested on {device.type}")
    name = torch.cuda.get_device_name(device)
    if _gpu_has_bf16(device):
        return Precision("bf16", f"{name} has bf16 tensor cores, which need no loss scale")
    if _has_tensor_cores(device):
        return Precision("fp16", f"{name} has tensor cores for fp16 but not for bf16")
    return Precision("fp32", f"{name} has no tensor cores, so half precision gains little")


def _problem_with_gpu(device: torch.device) -> str | None:
    """Run a kernel, since torch also lists GPUs that it has none for. Say what went wrong."""
    # Under torchrun, try only this rank's GPU: a context on another would take memory there.
    rank = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
    index = rank if device.index is None else device.index
    try:
        torch.ones(1, device=torch.device("cuda", index)).exp().item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if "no kernel image" in cause or "invalid device function" in cause:
            remedy = f"Install a build of torch that supports this GPU ({_BUILDS})"
        else:
            remedy = "Check the driver, and what else is using the GPU, with nvidia-smi"
        return f"torch {torch.__version__} cannot run on GPU {index} ({cause}). {remedy}."
    return None


def _has_tensor_cores(device: torch.device) -> bool:
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if torch.version.hip or _AMD.search(name):
        # Here the capability is AMD's own number. Radeons have matrix cores from gfx11 (RDNA 3) on.
        return capability >= (11, 0) or bool(_AMD_WITH_MATRIX_CORES.search(name))
    return capability >= (7, 0) and not _TURING_WITHOUT_TENSOR_CORES.search(name)


def _gpu_has_bf16(device: torch.device) -> bool:
    # torch.cuda.is_bf16_supported() is no use here: it is also true on a T4, which emulates bf16.
    return _has_tensor_cores(device) and torch.cuda.get_device_capability(device) >= _AMPERE


def _cpu_has(name: str) -> bool:
    flags = torch.cpu.get_capabilities()
    if not any(flags.get(flag) for flag in _CPU_FLAGS[name]):
        return False
    # The fast kernels are oneDNN's, which may be missing or held back by ONEDNN_MAX_CPU_ISA.
    return torch.backends.mkldnn.is_available() and onednn_supports(name)
