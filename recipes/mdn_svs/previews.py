"""Pictures and sound of one phrase, beside the recording."""

from pathlib import Path

import numpy as np

from ampkit.audio.io import read_audio, write_wav
from ampkit.audio.world import FRAMES_PER_SECOND, spectral_envelope, synthesise
from ampkit.recipes.mdn_svs.metrics import Rendition
from ampkit.report.board import SOUND
from ampkit.report.figures import heatmaps, line_curves
from ampkit.report.tensorboard import TensorBoardLogger

_TOP_HZ = 8000  # Of the pictures: the formants lie below.
_RANGE_DB = 80


def preview(
    rendition: Rendition, sample_rate: int | None, log: TensorBoardLogger, step: int, samples: Path
) -> None:
    """Without a `sample_rate`, the spectra are not WORLD's, and only the pitch is shown."""
    phrase, sung = rendition.phrase, rendition.mean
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
        panels[f"{title}, dB"] = 10 * np.log10(
            power[:, : power.shape[1] * 2 * _TOP_HZ // sample_rate].T
        )
    peak = panels["Recording, dB"].max()
    panels = {title: np.maximum(db, peak - _RANGE_DB) for title, db in panels.items()}
    extent = (0.0, seconds, 0.0, _TOP_HZ / 1000)
    figure = heatmaps(panels, xlabel="Seconds", ylabel="kHz", extent=extent)
    log.figure(f"{SOUND}/spectrogram", figure, step)

    start, stop = (
        frame * sample_rate // FRAMES_PER_SECOND for frame in (frames.start, frames.stop)
    )
    if phrase.audio:
        waves = {"recording": read_audio(phrase.audio, sample_rate)[start:stop]}
    else:
        waves = {"recording": synthesise(real, sample_rate)}
    if np.isfinite(sung.packed()).all():  # Otherwise the pictures show where it is not.
        waves["predicted"] = synthesise(sung, sample_rate)
    for name, wave in waves.items():
        log.audio(f"{SOUND}/{name}", wave, step, sample_rate)
        write_wav(samples / f"{name}.wav", wave, sample_rate)
