"""The half of nnsvs_check.py that runs in nnsvs's environment, where ampkit is not installed.

    python nnsvs_side.py sing VOICE SCORE.ust FOLDER
    python nnsvs_side.py remake VOICE CLASS

`sing` synthesises a UST as ENUNU does, and saves the labels, the audio and the models' outputs.
`remake` replaces a packed voice's acoustic model with a new nnsvs one, and perturbs its scalers.
"""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import soundfile
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf


def sing(voice: str, score: str, out: str) -> None:
    folder = Path(out)
    written, table = folder / "written.lab", next(Path(voice).glob("*.table"))
    import_module("utaupy.utils").ust2hts(score, str(written), str(table), strict_sinsy_style=False)
    engine, hts = import_module("nnsvs.svs").SPSVS(voice), import_module("nnmnkwii.io.hts")
    soundfile.write(folder / "song.wav", *engine.svs(hts.load(str(written))))
    timed = engine.predict_timing(hts.load(str(written)))
    (folder / "timed.lab").write_text(str(timed), "utf-8")
    lags = engine.predict_timelag(hts.load(str(written))) / 50_000
    durations = engine.predict_duration(hts.load(str(written)))[0]
    np.savez(
        folder / "outputs",
        acoustic=engine.predict_acoustic(timed),
        timelag=lags,
        duration=durations,
    )


def remake(voice: str, kind: str) -> None:
    folder, random = Path(voice), np.random.default_rng(0)
    described = OmegaConf.load(folder / "acoustic_model.yaml")
    described.netG.pop("use_mdn", None)
    own = {"_target_": f"nnsvs.model.{kind}", "hidden_dim": 48, "num_layers": 4, "num_gaussians": 3}
    described.netG.update(own | ({"use_mdn": True} if kind == "Conv1dResnet" else {}))
    OmegaConf.save(described, folder / "acoustic_model.yaml")
    torch.manual_seed(0)
    torch.save(
        {"state_dict": instantiate(described.netG).state_dict()}, folder / "acoustic_model.pth"
    )
    for name in ("in_acoustic_scaler_min", "in_acoustic_scaler_scale", "out_acoustic_scaler_mean"):
        values = np.load(folder / f"{name}.npy")
        np.save(folder / name, values * random.uniform(0.9, 1.1, len(values)))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
