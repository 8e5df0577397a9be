"""Train on a corpus and on one ten times its size, and compare preparation, start-up and memory.

    python scripts/checks/scaling.py RECIPE [CORPUS] [--steps 1] [--repeats 3] [--folder DIR]

The larger corpus has ten copies of CORPUS, each with a different gain, so that they do not share
cached features. Without CORPUS, the two have 1,000 and 10,000 synthetic clips of half a second.
Times are the CPU seconds from the launch to the end of the first step, on one thread. Linux only.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

_COPIES = 10
_AUDIO = (".wav", ".flac")
_RATE = 16_000
_WORDS = ("we", "saw", "her", "old", "red", "fox", "jump", "by", "a", "quiet", "lake", "in", "May")
_NOTES = {"A3": 220.0, "B3": 246.9, "C4": 261.6, "D4": 293.7, "E4": 329.6}
# This runs ampkit-train, and reports on it after the first step, and again at its exit.
_TRAIN = """
import atexit, json, os, resource, sys, time
report, corpus, stop, *overrides = sys.argv[1:]
opened, found = set(), {}
def watch(event, arguments):
    if event == "open" and str(arguments[0]).startswith(corpus):
        opened.add(str(arguments[0]))
sys.addaudithook(watch)
def write():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    with open(report, "w") as file:
        json.dump(found | {"opened": sorted(opened), "peak_mb": peak}, file)
atexit.register(write)
from ampkit.cli.train import main
from ampkit.engine.trainer import Trainer
step = Trainer._step
def timed(*arguments):
    step(*arguments)
    found.setdefault("seconds", time.process_time())
    if stop:
        write()
        os._exit(0)
Trainer._step = timed
sys.exit(main(overrides))
"""


class Cost(NamedTuple):
    """What one training run took."""

    seconds: float
    audio_files: int  # How many of the corpus's it opened.
    peak_mb: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recipe")
    parser.add_argument("corpus", type=Path, nargs="?")
    parser.add_argument("--clips", type=int, default=1000, help="of the smaller synthetic corpus")
    parser.add_argument("--steps", type=int, default=1, help="before the resume")
    parser.add_argument("--repeats", type=int, default=3, help="of the resume, for its median")
    parser.add_argument("--folder", type=Path, help="keeps the corpora and the cache for next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows, runs = (options.folder or Path(scratch)).resolve(), {}, {}
        for copies in (1, _COPIES):
            corpus, run = folder / f"corpus{copies}", Path(scratch, f"run{copies}")
            if options.corpus and not corpus.exists():
                for number in range(copies):
                    copy_corpus(options.corpus, corpus / f"copy{number}", 1 - (number + 1) / 100)
            elif not corpus.exists():
                write_clips(corpus, copies * options.clips, sung=options.recipe == "mdn_svs")
            usual = [f"recipe={options.recipe}", f"data.root={corpus}", "data.prepare_workers=1"]
            usual += [f"data.cache={folder / f'cache{copies}'}", f"train.max_steps={options.steps}"]
            first = train(run, corpus, usual, stop=False)
            rows[copies] = first, train(run.with_name(f"new{copies}"), corpus, usual, stop=True)
            runs[copies] = run, corpus, [f"train.max_steps={options.steps + 1}"]
        # Alternate the two, so that a change in the machine's load affects both.
        resumes = [
            {copies: train(*run, stop=True) for copies, run in runs.items()}
            for _ in range(options.repeats)
        ]
    print("| Copies | First run | New run, warm | Resume | Audio files opened | Peak MB |")
    print("|---|---|---|---|---|---|")
    for copies, (first, new) in rows.items():
        own = [each[copies] for each in resumes]
        seconds = first.seconds, new.seconds, statistics.median(x.seconds for x in own)
        opened = first.audio_files, new.audio_files, max(x.audio_files for x in own)
        cells = [copies, *(f"{x:.1f}" for x in seconds), ", ".join(map(str, opened))]
        print("|", " | ".join(map(str, cells)), f"| {first.peak_mb:,.0f} |")
    ratios = sorted(each[_COPIES].seconds / each[1].seconds for each in resumes)
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"The larger resume takes {statistics.median(ratios):.2f} times as long ({spread}).")


def copy_corpus(source: Path, target: Path, gain: float) -> None:
    def copy(old: str, new: str) -> None:
        if Path(old).suffix.lower() in _AUDIO:
            samples, rate = soundfile.read(old)
            soundfile.write(new, gain * samples, rate)
        else:
            shutil.copyfile(old, new)

    shutil.copytree(source, target, copy_function=copy)


def write_clips(folder: Path, count: int, *, sung: bool) -> None:
    """Write noisy tones, no two alike, in LJSpeech's layout or in DiffSinger's."""
    (folder / "wavs").mkdir(parents=True)
    random, time = np.random.default_rng(0), np.arange(_RATE // 2) / _RATE
    lines = ["name,ph_seq,ph_dur,ph_num,note_seq,note_dur"] if sung else []
    for number in range(count):
        name, note = f"clip{number:05}x", str(random.choice(list(_NOTES)))
        tone = sum(np.sin(2 * np.pi * k * _NOTES[note] * time) / k for k in range(1, 9))
        samples = 0.2 * tone * (time > 0.05) + random.normal(0, 0.002, len(time))
        soundfile.write(folder / "wavs" / f"{name}.wav", samples, _RATE)
        if sung:
            phonemes = f"SP {random.choice(list('mnr'))} {random.choice(list('aiueo'))}"
            lines.append(f"{name},{phonemes},0.05 0.05 0.4,2 1,rest {note},0.1 0.4")
        else:
            lines.append(f"{name}|{' '.join(random.choice(_WORDS, 4)).capitalize()}.")
    (folder / ("transcriptions.csv" if sung else "metadata.csv")).write_text("\n".join(lines))


def train(run: Path, corpus: Path, overrides: list[str], *, stop: bool) -> Cost:
    """Train to the end, or `stop` after the first step with nothing saved."""
    report = run.with_suffix(".json")
    arguments = [str(report), f"{corpus}{os.sep}", "yes" if stop else "", *overrides, f"run={run}"]
    process = subprocess.run(
        [sys.executable, "-c", _TRAIN, *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    found = json.loads(report.read_text())
    audio = sum(name.lower().endswith(_AUDIO) for name in found["opened"])
    return Cost(found["seconds"], audio, found["peak_mb"])


if __name__ == "__main__":
    main()
