"""Validation: objective scores over the frames inside notes, and previews of one phrase."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ampkit.audio.io import write_wav
from ampkit.audio.world import FRAMES_PER_SECOND, Array, Streams, spectral_envelope, synthesise
from ampkit.singing.corpus.acoustics import Acoustics
from ampkit.singing.dataset import Phrase
from ampkit.singing.features.contour import held_vowels, vibrato_depths
from ampkit.singing.features.filters import sung_vowels
from ampkit.singing.phonemes import PhonemeClasses
from ampkit.singing.score.melody import hz_to_midi

if TYPE_CHECKING:
    from ampkit.report.tensorboard import TensorBoardLogger

METRICS = (
    "mcd_db",
    "mcd_heaviest_db",
    "mcd_baseline_db",
    "f0_rmse_cents",
    "f0_median_cents",
    "f0_baseline_cents",
    "vuv_error",
    "sung_mcd_db",
    "sung_f0_cents",
    "vibrato_cents",
    "vibrato_baseline_cents",
)

_TOP_HZ = 8000  # The top of the spectrogram figures. The formants lie below it.
_RANGE_DB = 80


class Prediction(NamedTuple):
    """The features that the model predicts for a phrase, decoded in three ways."""

    phrase: Phrase
    mean: Streams  # Decoded from the mixture mean.
    heaviest: Streams  # Decoded from the component with the largest weight, as nnsvs does.
    sung: Streams  # What users hear: with the pitch model and the post-filters.


def distortion(predicted: Array, real: Array) -> Array:
    """Return each frame's mel-cepstral distortion in dB, leaving out the loudness in c0."""
    return 10 * math.sqrt(2) / math.log(10) * np.linalg.norm((predicted - real)[:, 1:], axis=1)


def score(
    predictions: Iterable[Prediction],
    phoneme_mgc: Mapping[str, Sequence[float]],
    overall_mgc: Array,
    classes: PhonemeClasses,
) -> dict[str, float]:
    """Return `METRICS`. The baselines predict each phoneme's mean mgc and the written pitch."""
    parts = defaultdict(list)
    for phrase, mean, heaviest, sung in predictions:
        real, labels, frames = phrase.streams(), phrase.labels, phrase.frames
        in_note, phonemes = labels.in_note(frames), labels.phonemes(frames)
        written = labels.written_log_f0(frames)
        baseline = np.array([phoneme_mgc.get(p, overall_mgc) for p in phonemes])
        spectra = {"mean": mean.mgc, "heaviest": heaviest.mgc, "sung": sung.mgc}
        for name, mgc in (spectra | {"baseline": baseline}).items():
            parts[name].append(distortion(mgc, real.mgc)[in_note])
        parts["vuv"].append(((mean.f0 != 0) != (real.f0 != 0))[in_note])
        both = in_note & (mean.f0 != 0) & (real.f0 != 0)
        parts["cents"].append(_cents(np.log(mean.f0[both]), real.f0[both]))
        parts["written"].append(_cents(written[both], real.f0[both]))
        both = in_note & (sung.f0 != 0) & (real.f0 != 0)
        parts["sung cents"].append(_cents(np.log(sung.f0[both]), real.f0[both]))
        vowels = held_vowels(phonemes, written, in_note & sung_vowels(phonemes, classes))
        for name, f0 in (("vibrato", sung.f0), ("real vibrato", real.f0)):
            pitch = hz_to_midi(np.where(f0 > 0, f0, np.nan))
            parts[name].append(np.array(vibrato_depths(pitch, vowels)))
    # Report NaN, and not a perfect 0, as the pitch error of a model that voices no frame.
    joined = {name: np.concatenate(arrays) for name, arrays in parts.items()}
    every = {name: x if len(x) else np.array([np.nan]) for name, x in joined.items()}
    values = (
        every["mean"].mean(),
        every["heaviest"].mean(),
        every["baseline"].mean(),
        np.sqrt(np.mean(every["cents"] ** 2)),
        np.median(every["cents"]),
        np.median(every["written"]),
        every["vuv"].mean(),
        every["sung"].mean(),
        *(np.median(every[name]) for name in ("sung cents", "vibrato", "real vibrato")),
    )
    return dict(zip(METRICS, map(float, values), strict=True))


def preview(
    prediction: Prediction,
    sample_rate: int | None,
    log: "TensorBoardLogger",
    step: int,
    samples: Path,
) -> None:
    """Log figures and audio for a phrase. `sample_rate` is None if only F0 can be decoded."""
    # Imported late, so that synthesis loads neither matplotlib nor TensorBoard.
    from ampkit.report.figures import heatmaps, line_curves
    from ampkit.report.tensorboard import SOUND

    phrase, sung = prediction.phrase, prediction.sung
    real, frames = phrase.streams(), phrase.frames
    seconds = len(frames) / FRAMES_PER_SECOND

    written = np.exp(phrase.labels.written_log_f0(frames)) * phrase.labels.in_note(frames)
    curves = {"Score": written, "Recording": real.f0, "Predicted": sung.f0}
    log.figure(f"{SOUND}/f0", line_curves(curves, seconds, "F0, Hz", gap=0), step)
    if sample_rate is None:
        return

    panels = {}
    for title, streams in (("Recording", real), ("Predicted", sung)):
        power = spectral_envelope(streams.mgc, sample_rate)
        bins = power.shape[1] * 2 * _TOP_HZ // sample_rate
        panels[f"{title}, dB"] = 10 * np.log10(power[:, :bins].T)
    peak = panels["Recording, dB"].max()
    panels = {title: np.maximum(db, peak - _RANGE_DB) for title, db in panels.items()}
    extent = (0.0, seconds, 0.0, _TOP_HZ / 1000)
    figure = heatmaps(panels, xlabel="Seconds", ylabel="kHz", extent=extent)
    log.figure(f"{SOUND}/spectrogram", figure, step)

    if isinstance(phrase.acoustics, Acoustics):
        waves = {"recording": phrase.acoustics.excerpt(frames)}
    else:
        waves = {"recording": synthesise(real, sample_rate)}
    if np.isfinite(sung.packed()).all():  # WORLD needs finite features.
        waves["predicted"] = synthesise(sung, sample_rate)
    for name, wave in waves.items():
        log.audio(f"{SOUND}/{name}", wave, step, sample_rate)
        write_wav(samples / f"{name}.wav", wave, sample_rate)


def _cents(log_f0: Array, real_f0: Array) -> Array:
    return 1200 / math.log(2) * np.abs(log_f0 - np.log(real_f0))
