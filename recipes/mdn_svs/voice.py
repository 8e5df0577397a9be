"""Inference with the time-lag, duration and acoustic models, from labels to WORLD's features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ampkit.audio.world import MGC_SIZE, Array, Streams
from ampkit.errors import UsageError
from ampkit.numerics.mdn import Mixture
from ampkit.recipes.mdn_svs.model import Conv1dResnetMDN
from ampkit.singing.dataset import FeatureSpec, Phrase, timing_rows
from ampkit.singing.features.frames import POSITION_COLUMNS, LabelFrames, label_inputs
from ampkit.singing.features.outputs import fade_rests, restore_variance, smooth_pitch, within
from ampkit.singing.features.questions import answer_all
from ampkit.singing.labels import Label
from ampkit.singing.labels.timing import fit_times
from ampkit.singing.phonemes import DEVOICED, SILENCES
from ampkit.vocoding import Example, Vocoder

_BLOCK = 4000  # Frames that go through the acoustic model at once.
_VOICING_MARGIN = 20  # Frames at each end of a vowel or a rest in which the model decides voicing.


@dataclass
class Voice:
    """Runs the trained models for synthesis. It implements `ampkit.singing.synthesis.Singer`."""

    acoustic: Conv1dResnetMDN
    timing: Mapping[str, nn.Module]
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
        return fit_times(notes, wanted[0], wanted[1], span, self.spec.repertoire.vowels)

    def sing(self, labels: Sequence[Label]) -> Streams:
        """Return the frames from the first label's start to the last one's end."""
        score = LabelFrames(labels, self.spec.questions)
        frames = range(labels[0].start_frame, labels[-1].end_frame)
        parts = [self._predict(score, frames, start) for start in range(0, len(frames), _BLOCK)]
        means, variances = map(np.concatenate, zip(*parts, strict=True))
        phonemes, scaler = score.phonemes(frames), self.spec.outputs["acoustic"]
        held = np.isin(phonemes, list(self.spec.repertoire.vowels - DEVOICED))
        resting, vuv = np.isin(phonemes, list(SILENCES)), self.spec.layout.vuv
        # Force the middle of a vowel to be voiced, and the middle of a rest to be unvoiced.
        for inside, voiced in ((held, 1), (resting, 0)):
            value = (voiced - scaler.mean[vuv]) / scaler.std[vuv]
            means[within(inside, _VOICING_MARGIN), vuv] = value
        streams = self.decode(means, variances, score.written_log_f0(frames))
        real = scaler.std[:MGC_SIZE]
        mgc = fade_rests(restore_variance(streams.mgc, real, score.in_note(frames)), resting)
        return Streams(mgc, smooth_pitch(streams.f0), streams.bap)

    def vocoder_example(self, phrase: Phrase, predicted: Streams) -> Example:
        """Pair a phrase's sound with its features, and with the spectra that `sing` would give."""
        real, in_note = phrase.streams(), phrase.labels.in_note(phrase.frames)
        mgc = restore_variance(predicted.mgc, self.spec.outputs["acoustic"].std[:MGC_SIZE], in_note)
        samples = phrase.samples(self.spec.prepared["sample_rate"])
        sung = Streams(mgc, real.f0, predicted.bap)
        return Example(phrase.name, samples, real.packed(), sung.packed())

    def decode(self, means: NDArray[np.floating], variances: Array, written: Array) -> Streams:
        """Turn normalised (T, outputs) Gaussians into streams."""
        scaler = self.spec.outputs["acoustic"]
        return self.spec.layout.decode(scaler.restore(means), written, variances * scaler.std**2)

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
        raise UsageError("This voice gives NaN for this score. Try another checkpoint.")
    return x.cpu().numpy()
