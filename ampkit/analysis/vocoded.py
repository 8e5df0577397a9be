"""Scoring the sound that a voice makes through a vocoder, for `ampkit-eval`."""

from collections import defaultdict

import numpy as np
import torch

from ampkit.engine.recipe import Recipe, load_split
from ampkit.engine.validation import batches_of, evaluating
from ampkit.errors import UsageError
from ampkit.recipes.vocoder.inputs import inputs_for
from ampkit.recipes.vocoder.losses import Spectra, texture_error
from ampkit.vocoding import Vocoder

_SEED = 0


def score_vocoded(voice: Recipe, vocoder: Vocoder, split: str) -> dict[str, float]:
    """Compare each recording with its own frames, and with the voice's, through the vocoder."""
    inputs = inputs_for(vocoder.features)
    spectra, scores, lengths = Spectra(inputs), defaultdict(list), []
    with evaluating(voice):
        for batch in batches_of(voice, load_split(voice, split), voice.config.data.batch_frames):
            for example in voice.vocoder_examples(batch):
                # Pad the shortest clips to the length of the longest FFT.
                length = max(len(example.samples), 8 * inputs.hop)
                lengths.append(length)
                real = spectra(_fitted(example.samples, length))
                for name, frames in (("vocoded", example.frames), ("voice", example.predicted)):
                    generated = spectra(_fitted(vocoder.vocode(frames, _SEED), length))
                    scores[f"{name}_spectral_error"].append(spectra.errors(generated, real)["mel"])
                    scores[f"{name}_texture_error"].append(texture_error(generated, real))
    if not lengths:
        raise UsageError(
            f"{type(voice).__name__} has no vocoder_examples to score. Add that method."
        )
    return {name: float(np.average(x, weights=lengths)) for name, x in scores.items()}


def _fitted(samples: np.ndarray, length: int) -> torch.Tensor:
    padded = np.pad(samples[:length], (0, max(length - len(samples), 0)))
    return torch.tensor(padded, dtype=torch.float32)[None]
