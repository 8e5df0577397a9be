"""How near a voice comes to its recordings, with a teacher and running free."""

import math
from collections.abc import Iterable, Iterator

import librosa
import numpy as np
from numpy.typing import NDArray
from scipy.fft import dct

from ampkit.data.clips import Batch
from ampkit.recipes.tacotron2.model import steps_for
from ampkit.recipes.tacotron2.voice import Voice

METRICS = ("mel_l1", "align_error", "mcd_dtw_db", "speech_error")

Array = NDArray[np.float32]

_CEPSTRA = slice(1, 14)
_LENGTH_TOLERANCE = 0.3


def score(voice: Voice, batches: Iterable[Batch]) -> dict[str, float]:
    rows = [row for batch in batches for row in _measure(voice, batch)]
    frames, l1, steps, blur, mcd, stopped, in_time = np.array(rows, dtype=np.float64).T
    return {
        "mel_l1": np.average(l1, weights=frames),
        "align_error": np.average(blur, weights=steps),
        "mcd_dtw_db": np.average(mcd, weights=frames),
        "stop_rate": (stopped * in_time).mean(),
        # Warping hides a tail of silence or droning, so a sentence that never stops counts double.
        "speech_error": np.average(mcd * (2 - stopped), weights=frames),
    }


def _measure(voice: Voice, batch: Batch) -> Iterator[tuple[float, ...]]:
    out, lengths = voice.force(batch), batch["mel_lengths"]
    tensors = (batch["mel"], out.postnet, out.alignment, lengths, steps_for(lengths, voice.model.r))
    clips = zip(voice.speak(batch), *(tensor.cpu().numpy() for tensor in tensors), strict=True)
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


def mcd_dtw(one: Array, other: Array) -> float:
    """Return the mel-cepstral distortion in dB, without c0, along the best warping path.

    It is averaged over the frames of each mel in turn, and the worse mean counts.
    """
    if not np.isfinite(one).all():
        return math.nan
    # Scaled so that the log magnitude is c0 + Σ c cos, as the formula for MCD takes it to be.
    x, y = (dct(mel.astype(np.float64))[:, _CEPSTRA].T / mel.shape[1] for mel in (one, other))
    _, path = librosa.sequence.dtw(x, y)
    distances = np.linalg.norm(x[:, path[:, 0]] - y[:, path[:, 1]], axis=0)
    # A mean over the path would reward a voice that drones on, near some one real frame.
    worse = max((np.bincount(side, distances) / np.bincount(side)).mean() for side in path.T)
    return 10 / math.log(10) * math.sqrt(2) * worse
