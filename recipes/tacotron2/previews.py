"""Pictures and sound of one validation clip, and the sound of some test sentences."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ampkit.audio.io import write_wav
from ampkit.audio.mel import griffin_lim
from ampkit.data.clips import Batch
from ampkit.recipes.tacotron2.model import steps_for
from ampkit.recipes.tacotron2.voice import Voice
from ampkit.report.board import SOUND
from ampkit.report.figures import heatmaps, line_curves
from ampkit.report.tensorboard import TensorBoardLogger

_SEED = 0  # The same at every step, so that only the training is heard to change.


def preview(
    voice: Voice,
    batch: Batch,
    sentences: Sequence[tuple[list[str], str]],
    log: TensorBoardLogger,
    step: int,
    samples: Path,
) -> None:
    """`sentences` holds the symbols and the speaker of each."""
    torch.manual_seed(_SEED)
    batch = batch | {key: batch[key][:, : batch[f"{key}_lengths"][0]] for key in ("mel", "text")}
    preset, out, (free,) = voice.preset, voice.force(batch), voice.speak(batch)
    real, steps = batch["mel"][0], int(steps_for(batch["mel_lengths"][0], voice.model.r))
    seconds = len(real) / preset.frames_per_second

    alignments = {f"Decoder, r = {voice.model.r}": out.alignment[0, :steps].T}
    if out.coarse is not None:
        alignments[f"Coarse decoder, r = {voice.model.coarse_r}"] = out.coarse.alignment[0].T
    extent = (0.0, seconds, 0.0, float(batch["text"].shape[1]))
    figure = heatmaps(alignments, xlabel="Seconds", ylabel="Symbol", extent=extent)
    log.figure(f"{SOUND}/alignment", figure, step)
    log.alignment(
        f"{SOUND}/alignment_free", free.alignment.T.repeat_interleave(voice.model.r, 1), step
    )

    mels = {"Recording": real.T, "Teacher-forced": out.postnet[0].T, "Running free": free.mel.T}
    log.figure(f"{SOUND}/mel", heatmaps(mels, xlabel="Frame", ylabel="Mel band"), step)

    stop = out.stop[0].sigmoid()
    curves = {"Target": torch.arange(len(stop)) >= steps - 1, "Predicted": stop}
    span = len(stop) * voice.model.r / preset.frames_per_second
    log.figure(f"{SOUND}/stop", line_curves(curves, span, "Probability of stopping"), step)

    heard: dict[str, NDArray[np.float32]] = {
        "recording": real.cpu().numpy(),  # Through Griffin-Lim too, so that the two compare.
        "predicted": free.mel.cpu().numpy(),
    }
    for number, (symbols, speaker) in enumerate(sentences, start=1):
        heard[f"sentence_{number}"] = voice.say(symbols, speaker, _SEED)[0]
    for name, mel in heard.items():
        if np.isfinite(mel).all():  # Otherwise the pictures show where it is not.
            wave = griffin_lim(mel, preset, _SEED)
            log.audio(f"{SOUND}/{name}", wave, step, preset.sample_rate)
            write_wav(samples / f"{name}.wav", wave, preset.sample_rate)
