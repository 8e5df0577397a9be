"""Inference with a voice's models and post-filters, from labels to WORLD's features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ampkit.audio.world import F0_RANGE, Array, Streams
from ampkit.errors import UsageError
from ampkit.numerics.mdn import Mixture
from ampkit.recipes.mdn_svs.model import Conv1dResnetMDN
from ampkit.recipes.mdn_svs.pitch import PitchModel
from ampkit.recipes.mdn_svs.variance import VarianceFilter
from ampkit.singing.dataset import FeatureSpec, Phrase, ScoreFrames, timing_rows
from ampkit.singing.features import contour
from ampkit.singing.features.filters import (
    correct_voicing,
    fade_rests,
    jitter,
    smooth_pitch,
    smoothed_frames,
    sung_vowels,
)
from ampkit.singing.features.frames import POSITION_COLUMNS, LabelFrames, label_inputs
from ampkit.singing.features.questions import answer_all
from ampkit.singing.labels import Label
from ampkit.singing.labels.timing import fit_times
from ampkit.singing.score.melody import hz_to_midi, log_hz_to_midi, midi_to_log_hz
from ampkit.singing.synthesis import Take
from ampkit.vocoding import Example, Vocoder

_BLOCK = 4000  # Frames that go through the acoustic model at once.
_GIVES_NAN = "This voice gives NaN for this score. Try another checkpoint."


@dataclass
class Voice:
    """Runs the trained models for synthesis. It implements `ampkit.singing.synthesis.Singer`."""

    acoustic: Conv1dResnetMDN
    timing: Mapping[str, nn.Module]
    pitch: PitchModel | None
    variance: VarianceFilter
    spec: FeatureSpec
    vocoder: Vocoder | None = None

    def require_timing(self) -> None:
        if not self.timing:
            raise UsageError(
                "This voice has no time-lag and duration models. Start a run from it with "
                "init_from, on recordings or on a dump that has their features."
            )

    def time(self, notes: Sequence[Sequence[Label]], span: range) -> list[Label]:
        """Give labels, which are grouped by note and have written times, their sung times."""
        self.require_timing()
        questions = self.spec.questions
        answers = answer_all(questions, (label.text for note in notes for label in note))
        wanted = []
        for name, rows in timing_rows(notes).items():
            x = self._model_input(name, label_inputs(answers[rows], questions))
            # Use the likeliest component, not the mixture mean, which a rare long component would
            # inflate for every consonant.
            mu, _ = self.timing[name](x).heaviest()
            wanted.append(self.spec.outputs[name].restore(_checked(mu))[:, 0])
        return fit_times(notes, wanted[0], wanted[1], span, self.spec.repertoire.classes)

    def sing(self, labels: Sequence[Label], take: Take) -> Streams:
        """Return the frames from the first label's start to the last one's end."""
        score = LabelFrames(labels, self.spec.questions)
        frames = range(labels[0].start_frame, labels[-1].end_frame)
        parts = [self._predict(score, frames, start) for start in range(0, len(frames), _BLOCK)]
        means, variances = map(np.concatenate, zip(*parts, strict=True))
        streams = self.finish(score, frames, means, variances, take)
        # WORLD would sing a pitch of NaN as a whisper. Validation only reports it, in its metrics.
        if not np.isfinite(streams.packed()).all():
            raise UsageError(_GIVES_NAN)
        return streams

    def finish(
        self, score: ScoreFrames, frames: range, means: Array, variances: Array, take: Take
    ) -> Streams:
        """Give the acoustic model's normalised Gaussians their pitch and their post-filters."""
        phonemes, written = score.phonemes(frames), score.written_log_f0(frames)
        scaler, vuv = self.spec.outputs["acoustic"], self.spec.layout.vuv
        predicted = means[:, vuv] * scaler.std[vuv] + scaler.mean[vuv] >= 0.5
        classes = self.spec.repertoire.classes
        voiced = correct_voicing(predicted, phonemes, classes)
        # Decode every frame as voiced, so that there is a pitch wherever one may be needed.
        means = means.copy()
        means[:, vuv] = (1 - scaler.mean[vuv]) / scaler.std[vuv]
        streams = self.decode(means, variances, written)
        in_note = score.in_note(frames)
        vowels = contour.held_vowels(phonemes, written, in_note & sung_vowels(phonemes, classes))
        pitch = self._pitch(score, frames, streams.f0, vowels, take)
        f0 = np.exp(midi_to_log_hz(pitch)).clip(*F0_RANGE)
        mgc = self.variance.sharpen(streams.mgc, smoothed_frames(in_note, vowels), take.speaker)
        mgc = self.variance.quicken(mgc)
        return Streams(fade_rests(mgc, phonemes), np.where(voiced, f0, 0.0), streams.bap)

    def vocoder_example(self, phrase: Phrase, sung: Streams) -> Example:
        """Pair a phrase's sound with its features, and with the voice's at the recorded pitch."""
        real, samples = phrase.recorded_streams(), phrase.samples(self.spec.prepared["sample_rate"])
        predicted = Streams(sung.mgc, np.where(sung.f0 > 0, real.f0, 0.0), sung.bap)
        return Example(phrase.name, samples, real.packed(), predicted.packed())

    def decode(self, means: NDArray[np.floating], variances: Array, written: Array) -> Streams:
        """Turn normalised (T, outputs) Gaussians into streams."""
        scaler = self.spec.outputs["acoustic"]
        return self.spec.layout.decode(scaler.restore(means), written, variances * scaler.std**2)

    def _pitch(
        self, score: ScoreFrames, frames: range, mean_f0: Array, vowels: Sequence[slice], take: Take
    ) -> Array:
        """Return each frame's pitch as a MIDI number. `mean_f0` is the acoustic model's own."""
        written = log_hz_to_midi(score.written_log_f0(frames))
        if not take.expression:
            return written if take.drawn is None else take.drawn
        sung = hz_to_midi(mean_f0)
        if self.pitch is not None:
            inputs = self._model_input("acoustic", score.inputs(frames))
            steps = torch.from_numpy(contour.pitch_steps(written)).to(inputs)
            drawn = self.pitch.sample(inputs, steps, take.seed).cpu().double().numpy()
            sung = contour.decode_contour(drawn, written)
        sung = smooth_pitch(contour.centre_on_notes(sung, written, vowels))
        sung += jitter(len(sung), take.seed)
        if take.drawn is None:
            return written + take.expression * (sung - written)
        return take.drawn + take.expression * (sung - contour.glide(written))

    def _predict(self, score: LabelFrames, frames: range, start: int) -> list[Array]:
        reach = self.acoustic.reach
        first = max(start - reach, 0)
        x = self._model_input("acoustic", score.inputs(frames[first : start + _BLOCK + reach]))
        hidden = self.acoustic(x, torch.tensor([len(x)], device=x.device), len(x))
        return list(map(_checked, moments(self.acoustic.head(hidden[start - first :][:_BLOCK]))))

    def _model_input(self, model: str, inputs: NDArray[np.float32]) -> Tensor:
        """Normalise inputs, clamping lengths (of a long rest, say) to their training range."""
        scaler = self.spec.inputs[model]
        held = [q.numeric and not q.is_pitch for q in self.spec.questions]
        if model == "acoustic":
            held += [True] * POSITION_COLUMNS
        inputs = np.where(held, np.fmax(np.fmin(inputs, scaler.high), scaler.low), inputs)
        return torch.from_numpy(scaler.normalise(inputs)).to(self.acoustic.first.bias.device)


def moments(mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Return a mixture's mean and variance."""
    mean = mixture.mean()
    spread = (2 * mixture.log_sigma).exp() + (mixture.mu - mean.unsqueeze(-2)) ** 2
    return mean, mixture._replace(mu=spread).mean()


def _checked(x: Tensor) -> Array:
    if x.isnan().any():
        raise UsageError(_GIVES_NAN)
    return x.cpu().numpy()
