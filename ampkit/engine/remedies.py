"""From a diagnosis to a command that the user can paste."""

import os
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path

from ampkit.engine.config import RunConfig
from ampkit.errors import UsageError
from ampkit.guard.doctor import Diagnosis


def command(*words: str) -> str:
    """Quote a command so that it can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def resume_command(run: Path, ranks: int, *overrides: str) -> str:
    """A launch over several machines also needs each one's rank and the first one's address."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    nodes = [f"--nnodes={ranks // local}"] * (local < ranks)
    launch = ["torchrun", *nodes, f"--nproc-per-node={local}", "-m", "ampkit"]
    return command(*(launch if ranks > 1 else ["ampkit-train"]), f"run={short(run)}", *overrides)


def precision_cure(diagnosis: Diagnosis, config: RunConfig) -> str | None:
    """Return the override for a fault of the fast path or of half precision, if it is one."""
    if diagnosis.blame.fast_path_only and not diagnosis.islands:
        return "debug=plain"
    if diagnosis.islands:
        return listing("guard.islands", [*config.guard.islands, *diagnosis.islands])
    return diagnosis.safe_precision and f"precision={diagnosis.safe_precision}"


def lower_rate(config: RunConfig) -> str:
    return f"optimizer.lr={min(config.optimizer.lr / 10, 1e-3):.3g}"


def out_of_memory_cure(config: RunConfig) -> str:
    half, twice = config.data.batch_frames // 2, 2 * config.train.accumulate
    return f"data.batch_frames={half} train.accumulate={twice}"


def out_of_memory(config: RunConfig) -> UsageError:
    return UsageError(
        "The device ran out of memory. Choose a smaller model, or halve each batch with "
        f"{out_of_memory_cure(config)}."
    )


def listing(key: str, names: Iterable[str]) -> str:
    quoted = (f'"{name}"' if "," in name else name for name in dict.fromkeys(names))
    value = ",".join(quoted)
    return f"{key}=[{value}]" if value[0] in "\"'[" else f"{key}={value}"
