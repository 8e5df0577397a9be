"""The vocoder's validation metrics, and previews of one recording for TensorBoard."""

import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ampkit.audio.io import write_wav
from ampkit.data.dataset import Batch
from ampkit.recipes.vocoder.dataset import Track
from ampkit.recipes.vocoder.losses import Spectra, texture_error
from ampkit.recipes.vocoder.model import Generator
from ampkit.recipes.vocoder.synthesis import SourceFilterVocoder

if TYPE_CHECKING:
    from ampkit.report.tensorboard import TensorBoardLogger

METRICS = ("spectral_error", "texture_error", "vocoder_error")

_TEXTURE_WEIGHT = 4.0
_GROSS_CENTS = 50
_PREVIEW_FRAMES = 500
_RANGE_DB = 90
_SEED = 0  # The seed is fixed, so that previews differ only by what the model has learned.


def score(
    generator: Generator, spectra: Spectra, batches: Iterable[Batch], *, has_voice: bool
) -> dict[str, float]:
    """Return the metrics that docs/vocoder.md defines. A mel's pitch is found, as in synthesis."""
    sums, count = defaultdict[str, float](float), 0
    for batch in batches:
        real, size = spectra(batch["samples"]), len(batch["id"])
        for prefix, key in {"": "rows", **({"voice_": "predicted"} if has_voice else {})}.items():
            rows = batch[key]
            log_f0 = batch["log_f0"] if generator.pitch is None else generator.find_pitch(rows)
            noise = torch.randn_like(batch["samples"])
            generated = spectra(generator(rows, log_f0, generator.cycles_of(log_f0), noise))
            sums[f"{prefix}spectral_error"] += size * spectra.errors(generated, real)["mel"].item()
            sums[f"{prefix}texture_error"] += size * texture_error(generated, real).item()
            if generator.pitch is not None and not prefix:
                sums["pitch_error"] += size * _gross_share(log_f0, batch)
        count += size
    scores = {name: total / count for name, total in sums.items()}
    overall = scores["spectral_error"] + _TEXTURE_WEIGHT * scores["texture_error"]
    return scores | {"vocoder_error": overall}


def preview(
    vocoder: SourceFilterVocoder,
    track: Track,
    log: "TensorBoardLogger",
    step: int,
    samples: Path,
    *,
    has_voice: bool,
) -> None:
    """Log a recording, and what the vocoder makes of its frames and of the voice's prediction."""
    # Imported late, so that synthesis loads neither matplotlib nor TensorBoard.
    from ampkit.report.figures import heatmaps
    from ampkit.report.tensorboard import SOUND

    inputs, device = vocoder.generator.inputs, vocoder.generator.mean.device
    crop = {key: x.to(device) for key, x in track.crop(0, min(len(track), _PREVIEW_FRAMES)).items()}
    log_f0 = crop["log_f0"] if inputs.has_pitch else None
    sounds = {
        "recording": crop["samples"].cpu().double().numpy(),
        "vocoded": vocoder.generate(crop["rows"], log_f0, _SEED),
    }
    if has_voice:
        sounds["voice"] = vocoder.generate(crop["predicted"], log_f0, _SEED)
    images = {name.title(): _decibels(torch.tensor(x), inputs.hop) for name, x in sounds.items()}
    floor = images["Recording"].max() - _RANGE_DB
    extent = (0.0, len(crop["samples"]) / inputs.sample_rate, 0.0, inputs.sample_rate / 2000)
    panels = {name: image.clamp(min=floor) for name, image in images.items()}
    figure = heatmaps(panels, xlabel="Seconds", ylabel="kHz", extent=extent)
    log.figure(f"{SOUND}/spectrogram", figure, step)
    for name, sound in sounds.items():
        if np.isfinite(sound).all():  # The figure shows any NaNs.
            log.audio(f"{SOUND}/{name}", sound, step, inputs.sample_rate)
            write_wav(samples / f"{name}.wav", sound, inputs.sample_rate)


def _gross_share(log_f0: Tensor, batch: Batch) -> float:
    wrong = (log_f0 - batch["log_f0"]).abs() > _GROSS_CENTS * math.log(2) / 1200
    return ((wrong & batch["voiced"]).sum() / batch["voiced"].sum().clamp(min=1)).item()


def _decibels(samples: Tensor, hop: int) -> Tensor:
    window = torch.hann_window(4 * hop, dtype=samples.dtype)
    spectrum = torch.stft(
        samples, 4 * hop, hop, window=window, pad_mode="constant", return_complex=True
    )
    return 20 * (spectrum.abs() + 1e-7).log10()
