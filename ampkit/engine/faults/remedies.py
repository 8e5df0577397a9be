"""From a diagnosis to a command that the user can paste."""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from pathlib import Path

from ampkit.config.sections import RunConfig
from ampkit.engine.recipe import Recipe
from ampkit.engine.registry import source_file
from ampkit.engine.run_dir import RunDir
from ampkit.errors import in_place_of
from ampkit.guard.exceptions import is_out_of_memory
from ampkit.guard.faults.diagnosis import Diagnosis


def command(*words: str) -> str:
    """Quote a command so that it can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def short(path: Path) -> Path:
    """Return `path` relative to the working directory, if it is inside it."""
    # hydra.job.chdir moves the process into the run's folder, but not the user's shell.
    is_near = path.is_relative_to(Path.cwd()) and not RunDir(Path.cwd()).last.exists()
    return path.relative_to(Path.cwd()) if is_near else path


@dataclass(frozen=True)
class Commands:
    """The commands for one run. Each names a user's recipe file, which no stored file records."""

    run: Path
    ranks: int
    kind: type[Recipe]

    def resume(self, *overrides: str) -> str:
        """Return the resume command. On several machines, the user adds ranks and address."""
        local = int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks))
        nodes = [f"--nnodes={self.ranks // local}"] if local < self.ranks else []
        launch = ["torchrun", *nodes, f"--nproc-per-node={local}", "-m", "ampkit"]
        program = launch if self.ranks > 1 else ["ampkit-train"]
        return command(*program, f"run={short(self.run)}", *self._recipe, *overrides)

    def replay(self, incident: Path) -> str:
        return command("ampkit-replay", f"incident={short(incident)}", *self._recipe)

    @property
    def _recipe(self) -> list[str]:
        origin = source_file(self.kind)
        return [f"recipe={short(origin[0])}:{origin[1]}"] if origin else []


def suggest_override(
    diagnosis: Diagnosis,
    recipe: Recipe,
    passes_without: Callable[[str], bool] = lambda term: False,
) -> str | None:
    """Word a diagnosis's fix as an override, if a setting can make it.

    `passes_without` tells whether the step succeeds with a loss term left out.
    """
    config, cause = recipe.config, diagnosis.cause
    if cause is None:
        return None
    match diagnosis.fix:
        case "islands":
            return listing("guard.islands", [*config.guard.islands, *cause.islands])
        case "plain_path":
            return "debug=plain"
        case "precision":
            return f"precision={cause.safe_precision}"
        case "clips":
            recordings = map(recipe.recording_of, diagnosis.clips or ())
            return listing("data.exclude", [*config.data.exclude, *recordings])
        case "model" if len(cause.terms) == 1:
            # If one loss term is at fault and has a weight in the config, suggest setting that to
            # 0.
            term, weights = cause.terms[0], getattr(config, "loss", None)
            if is_dataclass(weights) and vars(weights).get(term) and passes_without(term):
                return f"loss.{term}=0"
    return None


def lower_rate(rate: float) -> str:
    return f"optimizer.lr={min(rate / 10, 1e-3):.3g}"


def smaller_batches(config: RunConfig) -> str:
    key = "batch_size" if config.data.batch_size else "batch_frames"
    half, twice = max(getattr(config.data, key) // 2, 1), 2 * config.train.accumulate
    return f"data.{key}={half} train.accumulate={twice}"


@contextmanager
def explaining_out_of_memory(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        message = "The device ran out of memory. Choose a smaller model, or halve each batch with "
        raise in_place_of(error, f"{message}{smaller_batches(config)}.") from error


def listing(key: str, names: Iterable[str]) -> str:
    """Write an override whose value is a list."""
    quoted = (f'"{name}"' if "," in name else name for name in dict.fromkeys(names))
    value = ",".join(quoted)
    return f"{key}=[{value}]" if value[0] in "\"'[" else f"{key}={value}"
