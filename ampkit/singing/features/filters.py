"""Post-filters for predicted frames: which are voiced, the pitch's roughness, and long rests."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import Array
from ampkit.singing.corpus.checks import KEPT_REST
from ampkit.singing.phonemes import DEVOICED, SILENCES, PhonemeClasses

Mask = NDArray[np.bool_]

_PITCH_BLUR = np.hanning(9) / np.hanning(9).sum()  # A low-pass filter at about 20 Hz.
# A tracker averages over several periods, so no model learns how one differs from the next. This
# much noise, in semitones, gives about the jitter that Praat finds in a healthy singer's vowels.
_JITTER, _JITTER_BLUR = 0.1, np.array([0.36, 1.0, 0.36])
_FADE, _SILENT = 20, 40.0  # A long rest fades over `_FADE` frames, by `_SILENT` in log power.
_STEADY_VOWEL = (100, 280)  # Between these lengths in frames, the variance filter fades out.
_EDGE = np.ones(9) / 9
_REST_MARGIN = 20  # Frames at each end of a rest in which the model decides voicing.
_VOWEL_MARGIN = 2
_VOICING_TAIL = 3  # Frames for which the voice may ring on into a voiceless consonant.


def sung_vowels(phonemes: NDArray[np.str_], classes: PhonemeClasses) -> Mask:
    return np.isin(phonemes, list(classes.vowels - DEVOICED))


def voiceless(phonemes: NDArray[np.str_], classes: PhonemeClasses) -> Mask:
    return np.isin(phonemes, [x for x in np.unique(phonemes).tolist() if classes.is_voiceless(x)])


def correct_voicing(predicted: Mask, phonemes: NDArray[np.str_], classes: PhonemeClasses) -> Mask:
    """Voice the vowels, and unvoice rests, breaths and voiceless consonants.

    A tracker finds a pitch in many stops and fricatives, so a model learns to voice them all.
    """
    silent = voiceless(phonemes, classes)
    edges = np.flatnonzero(np.diff(silent, prepend=False, append=False)).tolist()
    for start, stop in itertools.islice(itertools.pairwise(edges), 0, None, 2):
        if start and phonemes[start - 1] not in SILENCES:
            silent[start : start + min(_VOICING_TAIL, (stop - start) // 4)] = False
    # A note's voice may reach into a rest's margin. A breath has none to reach there.
    silent |= within(np.isin(phonemes, list(SILENCES | classes.breaths)), _REST_MARGIN)
    return (predicted | within(sung_vowels(phonemes, classes), _VOWEL_MARGIN)) & ~silent


def smoothed_frames(in_note: Mask, vowels: Sequence[slice]) -> Array:
    """Return how much each frame needs a variance filter, from 0 to 1.

    A rest needs none. Nor does a long vowel, whose spectrum is steady and so is predicted sharply.
    """
    need = in_note.astype(np.float64)
    for vowel in vowels:
        need[vowel] = np.interp(vowel.stop - vowel.start, _STEADY_VOWEL, [1, 0])
    return blur(need, _EDGE)


def fade_rests(mgc: Array, phonemes: NDArray[np.str_]) -> Array:
    """Fade out the middle of long rests, on which the model was never trained."""
    deep = within(np.isin(phonemes, list(SILENCES)), KEPT_REST - _FADE // 2)
    depth = blur(deep, np.ones(_FADE + 1)) / (_FADE + 1)
    return np.column_stack([mgc[:, 0] - _SILENT * depth, mgc[:, 1:]])


def smooth_pitch(pitch: Array) -> Array:
    return blur(pitch, _PITCH_BLUR)


def jitter(frames: int, seed: int) -> Array:
    """Return the quick, random changes of a voice's pitch, in semitones."""
    noise = np.random.default_rng(seed).standard_normal(frames)
    return _JITTER * blur(noise, _JITTER_BLUR / np.linalg.norm(_JITTER_BLUR))


def blur(x: NDArray[np.bool_ | np.float64], window: Array) -> Array:
    """Convolve with a window of odd length, and keep the length of `x`."""
    return np.convolve(np.pad(x, len(window) // 2, "edge"), window, "valid")


def within(mask: Mask, frames: int) -> Mask:
    """Keep what is more than `frames` from any frame outside the mask."""
    return blur(~mask, np.ones(2 * frames + 1)) == 0
