"""Train on a corpus and on ten copies of it, and compare preparation, start-up and memory.

    python scripts/checks/scaling.py RECIPE CORPUS [--same-audio] [--steps 50]

Each copy's audio gets a different gain, so that the copies do not share cached features. With
--same-audio they do share them, which is much faster but leaves preparation unmeasured. Linux only.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import soundfile

_COPIES = 10
_AUDIO = (".wav", ".flac")


class Cost(NamedTuple):
    """The start-up time and peak memory of one training run."""

    first_step: float  # Seconds from the launch to the end of the first step.
    peak_mb: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--same-audio", action="store_true")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    print("| Copies | Seconds to prepare | Seconds to the first step's end, warm | Peak MB |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for copies in (1, _COPIES):
            folder = Path(scratch, str(copies))
            for number in range(copies):
                gain = None if options.same_audio else 1 - (number + 1) / 100
                copy_corpus(options.corpus, folder / "corpus" / f"copy{number}", gain)
            usual = [f"recipe={options.recipe}", f"data.root={folder / 'corpus'}"]
            usual += [] if options.same_audio else [f"data.cache={folder / 'cache'}"]
            cold = train(folder / "cold", usual, None)
            warm = train(folder / "warm", usual, options.steps)
            prepared = "" if options.same_audio else f"{cold.first_step - warm.first_step:.0f}"
            print(f"| {copies} | {prepared} | {warm.first_step:.1f} | {warm.peak_mb:,.0f} |")


def copy_corpus(source: Path, target: Path, gain: float | None) -> None:
    def copy(old: str, new: str) -> None:
        if gain and Path(old).suffix.lower() in _AUDIO:
            samples, rate = soundfile.read(old)
            soundfile.write(new, gain * samples, rate)
        else:
            shutil.copyfile(old, new)

    shutil.copytree(source, target, copy_function=copy)


def train(run: Path, overrides: list[str], steps: int | None) -> Cost:
    """Train for `steps` and validate. If `steps` is None, kill the run after its first step."""
    command = [sys.executable, "-m", "ampkit", *overrides, f"run={run}", "train.log_every=1"]
    metrics, log, start = run / "metrics.jsonl", run.with_suffix(".log"), time.monotonic()
    with log.open("wb") as file:
        process = subprocess.Popen(
            [*command, f"train.max_steps={steps or 2}"], stdout=file, stderr=file
        )
    while not (metrics.exists() and metrics.stat().st_size):
        if process.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.05)
    first_step = time.monotonic() - start
    if not steps:
        process.kill()
    _, status, usage = os.wait4(process.pid, 0)
    if status and steps:
        sys.exit(log.read_text())
    return Cost(first_step, usage.ru_maxrss * 1024 / 1e6)


if __name__ == "__main__":
    main()
