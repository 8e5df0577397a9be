"""From a diagnosis to a command that the user can paste."""

import os
import shlex
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ampkit.config.sections import RunConfig
from ampkit.engine.recipe import Recipe
from ampkit.errors import UsageError
from ampkit.guard.diagnosis import Diagnosis


def command(*words: str) -> str:
    """Quote a command so that it can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@dataclass(frozen=True)
class Commands:
    """Those of one run. Each names a user's recipe again, since no stored file may."""

    run: Path
    ranks: int
    kind: type[Recipe]

    def resume(self, *overrides: str) -> str:
        """A launch over several machines also needs each one's rank and the first's address."""
        local = int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks))
        nodes = [f"--nnodes={self.ranks // local}"] * (local < self.ranks)
        launch = ["torchrun", *nodes, f"--nproc-per-node={local}", "-m", "ampkit"]
        program = launch if self.ranks > 1 else ["ampkit-train"]
        return command(*program, f"run={short(self.run)}", *self._recipe, *overrides)

    def replay(self, incident: Path) -> str:
        return command("ampkit-replay", f"incident={short(incident)}", *self._recipe)

    @property
    def _recipe(self) -> list[str]:
        origin = self.kind._origin
        return [f"recipe={short(origin[0])}:{origin[1]}"] if origin else []


def precision_cure(diagnosis: Diagnosis, config: RunConfig) -> str | None:
    """Return the override for a fault of the fast path or of half precision, if it is one."""
    if diagnosis.blame.fast_path_only and not diagnosis.islands:
        return "debug=plain"
    if diagnosis.islands:
        return listing("guard.islands", [*config.guard.islands, *diagnosis.islands])
    return diagnosis.safe_precision and f"precision={diagnosis.safe_precision}"


def lower_rate(rate: float) -> str:
    return f"optimizer.lr={min(rate / 10, 1e-3):.3g}"


def out_of_memory_cure(config: RunConfig) -> str:
    half, twice = config.data.batch_frames // 2, 2 * config.train.accumulate
    return f"data.batch_frames={half} train.accumulate={twice}"


def out_of_memory(config: RunConfig, error: BaseException) -> UsageError:
    return UsageError.in_place_of(
        error,
        "The device ran out of memory. Choose a smaller model, or halve each batch with "
        f"{out_of_memory_cure(config)}.",
    )


def listing(key: str, names: Iterable[str]) -> str:
    quoted = (f'"{name}"' if "," in name else name for name in dict.fromkeys(names))
    value = ",".join(quoted)
    return f"{key}=[{value}]" if value[0] in "\"'[" else f"{key}={value}"
