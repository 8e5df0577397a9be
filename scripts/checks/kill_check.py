"""Kill a CPU run again and again, and compare its last checkpoint with an undisturbed run's.

    python scripts/checks/kill_check.py [--kills 20] [overrides for ampkit-train]

The run uses `debug=faults`, so the quarantine list has to survive the kills too. It saves at every
step, so many of the kills land in the middle of a save.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_WIDTHS = ("encoder", "prenet", "decoder", "attention", "postnet", "coarse")
_USUAL = [
    "recipe=tacotron2",
    "debug=faults",
    "device=cpu",
    *(f"model.{x}_width=8" for x in _WIDTHS),
    "model.r=16",
    "data.batch_frames=500",
    "train.checkpoint_every=1",
    "train.validate_every=25",
]
_STEPS_A_KILL = 10
_LATEST = 0.2  # The longest random delay before a kill, in seconds: a few steps and saves.


def check(
    folder: Path, kills: int, overrides: Sequence[str], seed: int = 0
) -> tuple[list[int], bool]:
    """Return the step of last.pt after each kill, and whether the runs end with equal bits."""
    command = [sys.executable, "-m", "ampkit", *_USUAL, f"train.max_steps={kills * _STEPS_A_KILL}"]
    calm, killed = ([*command, *overrides, f"run={folder / name}"] for name in ("calm", "killed"))
    subprocess.run(calm, check=True, stdout=subprocess.DEVNULL)
    chance, reached = random.Random(seed), []
    for number, step in enumerate(
        sorted(chance.sample(range(1, kills * _STEPS_A_KILL - 5), kills))
    ):
        with subprocess.Popen(killed, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout or () if line.startswith("Clips in train"))
            # Every fifth kill comes during setup, and the others soon after a random step.
            while number % 5 != 4 and _newest(folder / "killed") < step and process.poll() is None:
                time.sleep(0.01)
            time.sleep(chance.uniform(0, _LATEST))
            process.kill()
        saved = (folder / "killed" / "checkpoints" / "last.pt").exists()
        reached.append(_last(folder / "killed")["steps_attempted"] if saved else 0)
    subprocess.run(killed, check=True, stdout=subprocess.DEVNULL)
    one, other = (_state(_last(folder / name)) for name in ("calm", "killed"))
    pairs = zip(one, other, strict=True)
    return reached, all(torch.equal(x, y) if torch.is_tensor(x) else x == y for x, y in pairs)


def _newest(run: Path) -> int:
    steps = (int(path.stem.removeprefix("step-")) for path in run.glob("checkpoints/step-*.pt"))
    return max(steps, default=0)


def _last(run: Path) -> dict[str, Any]:
    return torch.load(run / "checkpoints" / "last.pt", weights_only=True)


def _state(checkpoint: dict[str, Any]) -> list[Any]:
    progress = {k: x for k, x in checkpoint["progress"].items() if not k.endswith("seconds")}
    return tree_leaves(
        [progress, *(checkpoint[k] for k in ("model", "ema", "optimizers", "guard"))]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        reached, same = check(Path(folder), options.kills, overrides, options.seed)
    print(f"Killed with last.pt at steps {', '.join(map(str, reached))}.")
    print("Both runs ended with the same bits." if same else "The runs differ.")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
