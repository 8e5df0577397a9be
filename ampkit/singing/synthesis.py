"""What a singing voice does with a score: read it, sing it, and write the files."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from ampkit import outputs
from ampkit.audio import world
from ampkit.audio.io import encode_wav
from ampkit.audio.world import FRAMES_PER_SECOND, Array, Streams
from ampkit.errors import UsageError
from ampkit.singing.config import SingingOptions
from ampkit.singing.dataset import FeatureSpec
from ampkit.singing.labels import TICKS_PER_SECOND, Label, by_note, label_text
from ampkit.singing.labels.from_score import labels_from_file, labels_from_score
from ampkit.singing.phonemes import SILENCES
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import read_table, spell_lyrics
from ampkit.synthesiser import SingRequest, Synthesiser
from ampkit.vocoding import Vocoder

log = logging.getLogger(__name__)

_FADE_SECONDS = 0.005  # This fade avoids a click where the score starts or ends on a note.


class Singer(Protocol):
    """What this module needs from a recipe's trained models."""

    spec: FeatureSpec
    vocoder: Vocoder | None  # Without one, WORLD makes the sound.

    def time(self, notes: Sequence[Sequence[Label]], span: range) -> list[Label]:
        """Predict the sung times of labels, which are grouped by note and have written times."""

    def sing(self, labels: Sequence[Label]) -> Streams:
        """Predict WORLD's features from the first label's start to the last one's end."""


class _Performance(NamedTuple):
    """A sung score."""

    samples: Array
    seconds: float
    written: list[Label]  # The phonemes at the score's times.
    sung: list[Label]
    f0: Array  # It starts at the first `sung` label.


def make_synthesiser(voice: Singer) -> Synthesiser:
    """Offer a singing model to `ampkit.load`."""
    rate = voice.spec.prepared["sample_rate"]
    return Synthesiser(sample_rate=rate, sing=functools.partial(_sing, voice))


def synthesise(voice: Singer, request: SingingOptions) -> None:
    """Sing `request.score`, and write the audio and any labels or figure that were asked for."""
    if request.score is None:
        raise UsageError("Name what to sing, as in score=song.musicxml.")
    outputs.claim(request.files())
    samples, seconds, written, sung, f0 = _perform(voice, Path(request.score), request)
    outputs.write(Path(request.out), encode_wav(samples, voice.spec.prepared["sample_rate"]))
    log.info("Wrote %s, %.1f s.", request.out, seconds)
    if request.labels:
        outputs.write(Path(request.labels), label_text(sung, round(seconds * TICKS_PER_SECOND)))
    if request.figure:
        # Imported late, since matplotlib is slow to load, and writes a cache of fonts.
        from ampkit.report.figures import encode_figure
        from ampkit.singing.figure import pitch_figure

        figure, target = pitch_figure(written, sung, f0, seconds), Path(request.figure)
        outputs.write(target, encode_figure(figure, target.suffix[1:].lower()))


def _sing(voice: Singer, request: SingRequest) -> Array:
    return _perform(voice, Path(request.score), request).samples


def _perform(voice: Singer, score: Path, request: SingRequest | SingingOptions) -> _Performance:
    if voice.spec.layout.codec != "world":
        raise UsageError(
            "This voice was trained with features.codec=sptk, and ampkit cannot decode SPTK's "
            "mel-cepstrum. Export it with ampkit-export format=nnsvs, and sing it there."
        )
    notes, seconds, timed = _read_notes(voice.spec, score, request)
    written = [label for note in notes for label in note]
    span = range(round(seconds * FRAMES_PER_SECOND))
    labels = written if timed else voice.time(notes, span)
    streams, rate = voice.sing(labels), voice.spec.prepared["sample_rate"]
    # Extend the audio if the last note is too short for its phonemes, and so ends a few frames
    # late.
    last = max(x.end for x in labels if x.phoneme not in SILENCES) / TICKS_PER_SECOND
    start, seconds = labels[0].start_frame / FRAMES_PER_SECOND, max(seconds, last)
    if voice.vocoder:
        samples = voice.vocoder.vocode(streams.packed(), request.seed)
    else:
        samples = world.synthesise(streams, rate)
    samples = _cut(samples, start, seconds, rate)
    return _Performance(samples, seconds, written, labels, streams.f0)


def _read_notes(
    spec: FeatureSpec, path: Path, request: SingRequest | SingingOptions
) -> tuple[Sequence[Sequence[Label]], float, bool]:
    """Return labels grouped by note, the length in seconds, and whether they have sung times."""
    if path.suffix.lower() == ".lab":
        if request.part or request.table:
            key = "part" if request.part else "table"
            raise UsageError(f"{key} is not for a file of labels. Leave it out.")
        notes, problems = labels_from_file(
            path, request.encoding, spec.repertoire, request.transpose
        )
        seconds, timed = notes[-1][-1].end / TICKS_PER_SECOND, max(map(len, notes)) == 1
    else:
        table = spec.prepared["table"]
        if request.table:
            table = table | read_table(Path(request.table), request.encoding)
        voice = spec.repertoire
        score, odd = read_score(path, request.encoding, request.part)
        score, unspelled = spell_lyrics(score, table, voice.phonemes, voice.vowels, path)
        # Warn at once, since a warning may explain why a lyric is then refused.
        for problem in odd + unspelled:
            log.warning("%s", problem)
        labels, problems = labels_from_score(score, voice, request.transpose, path)
        notes, seconds, timed = by_note(labels), score[-1].end, False
    for problem in problems:
        log.warning("%s", problem)
    return notes, seconds, timed


def _cut(samples: Array, start: float, seconds: float, rate: int) -> Array:
    """Cut or pad `samples`, which begin at `start` seconds, to run from 0 to `seconds`."""
    result, offset = np.zeros(round(seconds * rate)), round(start * rate)
    heard = result[max(offset, 0) :]
    samples = samples[max(-offset, 0) :][: len(heard)]
    heard[: len(samples)] = samples
    fade = np.linspace(0, 1, min(round(_FADE_SECONDS * rate), len(result)))
    result[: len(fade)] *= fade
    result[len(result) - len(fade) :] *= fade[::-1]
    return result
