"""What `ampkit-synth` does with a singing voice: read a score, sing it, and write the files."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ampkit import outputs
from ampkit.audio import world
from ampkit.audio.io import encode_wav
from ampkit.audio.world import FRAMES_PER_SECOND, Array, Streams
from ampkit.errors import UsageError
from ampkit.report.figures import encode_figure, lettering
from ampkit.singing.config import SingingOptions
from ampkit.singing.dataset import FeatureSpec
from ampkit.singing.labels import TICKS_PER_SECOND, Label, by_note, label_text, note_name
from ampkit.singing.labels.from_score import labels_from_file, labels_from_score
from ampkit.singing.phonemes import SILENCES
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import read_table
from ampkit.singing.score.melody import hz_to_midi

log = logging.getLogger(__name__)

_FADE_SECONDS = 0.005  # This fade avoids a click where the score starts or ends on a note.
_ROW_SECONDS, _MOST_ROWS = 12, 30  # The layout of the pitch figure.


class Singer(Protocol):
    """What `synthesise` needs from a recipe's trained models."""

    spec: FeatureSpec

    def time(self, notes: Sequence[Sequence[Label]], span: range) -> list[Label]:
        """Predict the sung times of labels, which are grouped by note and have written times."""

    def sing(self, labels: Sequence[Label]) -> Streams:
        """Predict WORLD's features from the first label's start to the last one's end."""


def synthesise(voice: Singer, request: SingingOptions) -> None:
    """Sing `request.score`, and write the audio and any labels or figure that were asked for."""
    if request.score is None:
        raise UsageError("Name what to sing, as in score=song.musicxml.")
    if voice.spec.layout.codec != "world":
        raise UsageError(
            "This voice was trained with features.codec=sptk, and ampkit-synth cannot decode "
            "SPTK's mel-cepstrum. Export it with format=nnsvs, and sing it there."
        )
    outputs.claim(request.files())
    notes, seconds, timed = _read_notes(voice.spec, Path(request.score), request)
    written = [label for note in notes for label in note]
    span = range(round(seconds * FRAMES_PER_SECOND))
    labels = written if timed else voice.time(notes, span)
    streams, rate = voice.sing(labels), voice.spec.prepared["sample_rate"]
    # Extend the audio if the last note is too short for its phonemes, and so ends a few frames
    # late.
    last = max(x.end for x in labels if x.phoneme not in SILENCES) / TICKS_PER_SECOND
    start, seconds = labels[0].start_frame / FRAMES_PER_SECOND, max(seconds, last)
    samples = _cut(world.synthesise(streams, rate), start, seconds, rate)
    outputs.write(Path(request.out), encode_wav(samples, rate))
    log.info("Wrote %s, %.1f s.", request.out, seconds)
    if request.labels:
        outputs.write(Path(request.labels), label_text(labels, round(seconds * TICKS_PER_SECOND)))
    if request.figure:
        figure, target = _pitch_figure(written, labels, streams.f0, seconds), Path(request.figure)
        outputs.write(target, encode_figure(figure, target.suffix[1:].lower()))


def _read_notes(
    spec: FeatureSpec, path: Path, request: SingingOptions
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
        score, odd = read_score(path, request.encoding, table, request.part)
        labels, problems = labels_from_score(score, spec.repertoire, request.transpose, path)
        notes, seconds, timed, problems = by_note(labels), score[-1].end, False, odd + problems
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


def _pitch_figure(
    written: Sequence[Label], sung: Sequence[Label], f0: Array, seconds: float
) -> Figure:
    """Draw the sung pitch over the written notes. `f0` starts at the first `sung` label."""
    rows = min(math.ceil(seconds / _ROW_SECONDS), _MOST_ROWS)
    figure = Figure(figsize=(13, 0.7 + 2.6 * rows), layout="constrained")
    times = (sung[0].start_frame + np.arange(len(f0))) / FRAMES_PER_SECOND
    midi = hz_to_midi(np.where(f0 > 0, f0, np.nan))
    notes = [
        (x[0].start / TICKS_PER_SECOND, x[-1].end / TICKS_PER_SECOND, x[0].pitch, x)
        for x in by_note(written)
        if x[0].pitch and x[0].phoneme not in SILENCES
    ]
    low, high = min(note[2] for note in notes), max(note[2] for note in notes)
    for row, axis in enumerate(figure.subplots(rows, squeeze=False)[:, 0]):
        left, right = seconds * row / rows, seconds * (row + 1) / rows
        shown = [note for note in notes if note[1] > left and note[0] < right]
        starts, ends, pitches = (np.array([note[i] for note in shown]) for i in range(3))
        axis.barh(pitches, ends - starts, 1, starts, color="#d9e4f1", edgecolor="#8fa8c8")
        for start, _, pitch, labels in shown:
            text = axis.text(max(start, left), pitch + 0.7, "", size=8, clip_on=True)
            text.set(**lettering(" ".join(label.phoneme for label in labels)))
        inside = (left <= times) & (times <= right)
        axis.plot(times[inside], midi[inside], color="#c0392b", linewidth=1.1)
        axis.set(xlim=(left, right), ylim=(low - 2.5, high + 2.5))
        axis.yaxis.set_major_locator(MaxNLocator(8, integer=True))
        axis.yaxis.set_major_formatter(FuncFormatter(lambda pitch, _: note_name(round(pitch))))
    axis.set_xlabel("Seconds")
    figure.suptitle("The sung pitch over the written notes")
    return figure
