"""Check a singing run's export, and the import of nnsvs's models, against stock nnsvs.

    python scripts/checks/nnsvs_check.py RUN SCORE.ust [--out DIR] [--environment DIR]

nnsvs and utaupy are installed from PyPI, once, in an environment of their own. That needs a C++
compiler and Python 3.12 or older, as nnsvs does. The run's corpus must not have moved.
"""

import argparse
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from typing import cast

import numpy as np
import soundfile
import torch

from ampkit.cli import export, train
from ampkit.data.cache import cache_root
from ampkit.inference import open_run
from ampkit.recipes.mdn_svs.recipe import SingingRecipe
from ampkit.singing.dataset import timing_rows
from ampkit.singing.features.frames import LabelFrames, label_inputs
from ampkit.singing.features.outputs import mlpg
from ampkit.singing.features.questions import answer_all
from ampkit.singing.labels import by_note, read_labels

# nnsvs needs pkg_resources and h5py without saying so, and crashes on numpy 2.
_PACKAGES = ("nnsvs==0.1.1", "utaupy", "h5py", "numpy<2", "setuptools<81")
_TOLERANCE = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run")
    parser.add_argument("score", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/nnsvs-check"))
    parser.add_argument("--environment", type=Path, default=cache_root(None) / "nnsvs")
    options = parser.parse_args()
    side, exported = Path(__file__).with_name("nnsvs_side.py"), options.out / "exported"
    nnsvs = [str(install(options.environment)), "-Wignore", str(side)]
    if options.out.exists():
        sys.exit(f"{options.out} exists. Remove it, or name another with --out.")
    if export.main([f"run={options.run}", "format=nnsvs", f"out={exported}"]):
        sys.exit(1)
    runs, data = {exported: options.run}, open_run({"run": options.run}).config.data
    for kind in ("Conv1dResnetMDN", "Conv1dResnet"):
        voice = Path(shutil.copytree(exported, options.out / kind))
        subprocess.run([*nnsvs, "remake", voice, kind], check=True)
        runs[voice] = f"{voice}-run"
        unmoved = ["train.max_steps=1", "optimizer.lr=1e-30", f"data.root={data.root or 'null'}"]
        if train.main([f"init_from={voice}", f"run={runs[voice]}", *unmoved]):
            sys.exit(1)
    worst = 0.0
    for voice, run in runs.items():
        subprocess.run([*nnsvs, "sing", voice, options.score, voice], check=True)
        differences = compare(
            cast(SingingRecipe, open_run({"run": run, "device": "cpu"})),
            voice,
            timing=voice == exported,
        )
        listed = ", ".join(f"{name} {x:.1e}" for name, x in differences.items())
        seconds = soundfile.info(voice / "song.wav").duration
        print(f"{voice / 'song.wav'}: {seconds:.1f} s. Largest differences from ours: {listed}.")
        worst = np.max([worst, *differences.values()])
    sys.exit(0 if worst <= _TOLERANCE else f"That is over {_TOLERANCE}.")


def install(folder: Path) -> Path:
    """Create nnsvs's virtual environment if it is missing, and return its interpreter."""
    python = folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    stamp = folder / "installed"
    if not stamp.exists():
        print(f"Installing nnsvs into {folder}. This takes some minutes, once.", flush=True)
        venv.create(folder, with_pip=True)
        wanted = [f"torch=={torch.__version__.partition('+')[0]}", *_PACKAGES]
        if subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted]).returncode:
            sys.exit(
                "pip could not install nnsvs. It needs a C++ compiler, and Python 3.12 or older."
            )
        stamp.touch()
    return python


@torch.no_grad()
def compare(recipe: SingingRecipe, folder: Path, *, timing: bool) -> dict[str, float]:
    """Return each model's largest difference from nnsvs's output, in unnormalised units.

    Both sides use nnsvs's labels, and the mixture's heaviest component.
    """
    voice, theirs = recipe.eval().voice, np.load(folder / "outputs.npz")
    spec, labels = voice.spec, read_labels(folder / "timed.lab")
    frames, layout = range(labels[0].start_frame, labels[-1].end_frame), spec.layout
    x = spec.inputs["acoustic"].normalise(LabelFrames(labels, spec.questions).inputs(frames))
    mixture = voice.acoustic.head(
        voice.acoustic(torch.from_numpy(x), torch.tensor([len(x)]), len(x))
    )
    mu, sigma = (tensor.numpy() for tensor in mixture.heaviest())
    ours = spec.outputs["acoustic"].restore(mu)
    if layout.windows > 1:
        variances = (sigma * spec.outputs["acoustic"].std) ** 2
        streams = zip(
            *(np.split(x, np.cumsum(layout.sizes)[:-1], 1) for x in (ours, variances)), strict=True
        )
        ours = np.hstack([mlpg(m, v, layout.windows) if m.shape[1] > 1 else m for m, v in streams])
    differences = {"acoustic": np.abs(ours - theirs["acoustic"]).max()}
    answers = answer_all(spec.questions, (label.text for label in labels))
    for name, rows in timing_rows(by_note(labels)).items() if timing else ():
        x = spec.inputs[name].normalise(label_inputs(answers[rows], spec.questions))
        ours = spec.outputs[name].restore(
            voice.timing[name](torch.from_numpy(x)).heaviest()[0].numpy()
        )
        differences[name] = np.abs(
            (ours.round() if name == "timelag" else ours) - theirs[name]
        ).max()
    return differences


if __name__ == "__main__":
    main()
