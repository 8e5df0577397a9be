"""Validation metrics, and previews of one clip for TensorBoard."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import librosa
import numpy as np
import torch
from scipy.fft import dct

from ampkit.audio.io import write_wav
from ampkit.audio.mel import griffin_lim
from ampkit.data.dataset import Batch
from ampkit.recipes.tacotron2.model import steps_for
from ampkit.recipes.tacotron2.voice import Voice
from ampkit.speech.synthesis import Mel

if TYPE_CHECKING:
    from ampkit.report.tensorboard import TensorBoardLogger

METRICS = ("mel_l1", "align_error", "mcd_dtw_db", "speech_error")

_CEPSTRA = slice(1, 14)
# `stop_rate` counts a sentence only if its length is within this fraction of the real one.
_LENGTH_TOLERANCE = 0.3
_SEED = 0  # The seed is fixed, so that previews differ only by what the model has learned.


def score(voice: Voice, batches: Iterable[Batch]) -> dict[str, float]:
    """Return the validation metrics, which docs/speech.md defines."""
    rows = [row for batch in batches for row in _measure(voice, batch)]
    frames, l1, steps, align_error, mcd, stopped, in_time = np.array(rows, dtype=np.float64).T
    return {
        "mel_l1": np.average(l1, weights=frames),
        "align_error": np.average(align_error, weights=steps),
        "mcd_dtw_db": np.average(mcd, weights=frames),
        "stop_rate": (stopped * in_time).mean(),
        # DTW hides trailing silence or noise, so a sentence that never stops counts double.
        "speech_error": np.average(mcd * (2 - stopped), weights=frames),
    }


def mcd_dtw(one: Mel, other: Mel) -> float:
    """Return the mel-cepstral distortion in dB, without c0, along the best warping path.

    The distance is averaged over the frames of each mel, and the larger average is returned.
    """
    if not np.isfinite(one).all():
        return math.nan
    # Scale the DCT so that the log magnitude is c0 + Σ c cos, which the MCD formula assumes.
    x, y = (dct(mel.astype(np.float64))[:, _CEPSTRA].T / mel.shape[1] for mel in (one, other))
    _, path = librosa.sequence.dtw(x, y)
    distances = np.linalg.norm(x[:, path[:, 0]] - y[:, path[:, 1]], axis=0)
    # Average per frame of each mel. A mean over the path would reward a long, constant sound that
    # matches one real frame.
    worse = max((np.bincount(side, distances) / np.bincount(side)).mean() for side in path.T)
    return 10 / math.log(10) * math.sqrt(2) * worse


def preview(
    voice: Voice,
    batch: Batch,
    sentences: Sequence[tuple[list[str], str]],
    log: "TensorBoardLogger",
    step: int,
    samples: Path,
) -> None:
    """Log figures and audio for one clip, and audio for each (symbols, speaker) in `sentences`."""
    # Imported late, so that synthesis loads neither matplotlib nor TensorBoard.
    from ampkit.report.figures import heatmaps, line_curves
    from ampkit.report.tensorboard import SOUND

    torch.manual_seed(_SEED)
    batch = batch | {key: batch[key][:, : batch[f"{key}_lengths"][0]] for key in ("mel", "text")}
    preset, out, (free,) = voice.preset, voice.teacher_force(batch), voice.infer_batch(batch)
    real, steps = batch["mel"][0], int(steps_for(batch["mel_lengths"][0], voice.model.r))
    seconds = len(real) / preset.frames_per_second

    alignments = {f"Decoder, r = {voice.model.r}": out.alignment[0, :steps].T}
    if out.coarse is not None:
        alignments[f"Coarse decoder, r = {voice.model.coarse_r}"] = out.coarse.alignment[0].T
    extent = (0.0, seconds, 0.0, float(batch["text"].shape[1]))
    figure = heatmaps(alignments, xlabel="Seconds", ylabel="Symbol", extent=extent)
    log.figure(f"{SOUND}/alignment", figure, step)
    by_frame = free.alignment.T.repeat_interleave(voice.model.r, 1)
    log.alignment(f"{SOUND}/alignment_free", by_frame, step)

    mels = {"Recording": real.T, "Teacher-forced": out.postnet[0].T, "Running free": free.mel.T}
    log.figure(f"{SOUND}/mel", heatmaps(mels, xlabel="Frame", ylabel="Mel band"), step)

    stop = out.stop[0].sigmoid()
    curves = {"Target": torch.arange(len(stop)) >= steps - 1, "Predicted": stop}
    span = len(stop) * voice.model.r / preset.frames_per_second
    log.figure(f"{SOUND}/stop", line_curves(curves, span, "Probability of stopping"), step)

    to_vocode: dict[str, Mel] = {
        # The recording goes through Griffin-Lim too, for a fair comparison.
        "recording": real.cpu().numpy(),
        "predicted": free.mel.cpu().numpy(),
    }
    for number, (symbols, speaker) in enumerate(sentences, start=1):
        to_vocode[f"sentence_{number}"] = voice.infer(symbols, speaker, _SEED)[0]
    for name, mel in to_vocode.items():
        if np.isfinite(mel).all():  # Skip the audio of a non-finite mel. The figures show its NaNs.
            wave = griffin_lim(mel, preset, _SEED)
            log.audio(f"{SOUND}/{name}", wave, step, preset.sample_rate)
            write_wav(samples / f"{name}.wav", wave, preset.sample_rate)


def _measure(voice: Voice, batch: Batch) -> Iterator[tuple[float, ...]]:
    out, lengths = voice.teacher_force(batch), batch["mel_lengths"]
    tensors = (batch["mel"], out.postnet, out.alignment, lengths, steps_for(lengths, voice.model.r))
    clips = zip(
        voice.infer_batch(batch), *(tensor.cpu().numpy() for tensor in tensors), strict=True
    )
    for free, real, forced, alignment, frames, steps in clips:
        yield (
            frames,
            np.abs(forced - real)[:frames].mean(),
            steps,
            1 - alignment[:steps].max(axis=1).mean(),
            mcd_dtw(free.mel.cpu().numpy(), real[:frames]),
            free.stopped,
            abs(len(free.mel) / frames - 1) <= _LENGTH_TOLERANCE,
        )
