"""Turning a song's labels into model inputs, with one row per frame or one per label."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import Array
from ampkit.singing.features.questions import Question, answer_all
from ampkit.singing.labels import Label
from ampkit.singing.phonemes import SILENCES
from ampkit.singing.score.melody import midi_to_log_hz

POSITION_COLUMNS = 4  # Three for a frame's position in its phoneme, and one for its length.


def label_inputs(
    answers: NDArray[np.float32], questions: Sequence[Question]
) -> NDArray[np.float32]:
    """Return a timing model's inputs: `answers`, with pitches in ln(Hz), filled in over rests."""
    inputs, rows = answers.copy(), np.arange(len(answers))
    for column, question in zip(inputs.T, questions, strict=True):
        if question.is_pitch:
            known = column > 0
            values = midi_to_log_hz(column[known].astype(np.float64))
            column[:] = np.interp(rows, rows[known], values) if known.any() else 0
    return inputs


class LabelFrames:
    """Per-frame features of a song. It stores a row per label, and expands frames on demand."""

    def __init__(self, labels: Sequence[Label], questions: Sequence[Question]) -> None:
        self.answers = answer_all(questions, (label.text for label in labels))
        self._kept = np.flatnonzero([label.end_frame > label.start_frame for label in labels])
        labels = [labels[index] for index in self._kept.tolist()]
        self._edges = np.array([*(label.start_frame for label in labels), labels[-1].end_frame])
        self._pitch_columns = [i for i, question in enumerate(questions) if question.is_pitch]
        self._pitches = np.array([label.pitch or 0 for label in labels])
        self._phonemes = np.array([label.phoneme for label in labels])
        self._in_note = (self._pitches > 0) & ~np.isin(self._phonemes, list(SILENCES))

    def inputs(self, frames: range) -> NDArray[np.float32]:
        """Return (T, questions + 4): the answers, the coarse coding and the phoneme's length.

        Pitch columns are in ln(Hz), interpolated across rests, as nnsvs makes them.
        """
        index = self._index(frames)
        answers = self.answers[self._kept[index]]
        for column in self._pitch_columns:
            answers[:, column] = self._log_hz(self.answers[self._kept, column], frames)
        length = np.diff(self._edges)[index]
        position = (200 / length * (_times(frames) - self._edges[index])).astype(int)
        return np.hstack([answers, _coarse_coding()[position], length[:, None]], dtype=np.float32)

    def written_log_f0(self, frames: range) -> Array:
        return self._log_hz(self._pitches, frames)

    def phonemes(self, frames: range) -> NDArray[np.str_]:
        return self._phonemes[self._index(frames)]

    def in_note(self, frames: range) -> NDArray[np.bool_]:
        return self._in_note[self._index(frames)]

    def _index(self, frames: range) -> NDArray[np.intp]:
        return np.searchsorted(self._edges, _times(frames), side="right") - 1

    def _log_hz(self, midi: NDArray[np.number], frames: range) -> Array:
        pitched = midi > 0
        if not pitched.any():
            return np.zeros(len(frames))
        ends = np.column_stack([self._edges[:-1], self._edges[1:] - 1])[pitched].ravel()
        values = midi_to_log_hz(midi[pitched].astype(np.float64)).repeat(2)
        return np.interp(_times(frames), ends, values)


@functools.cache
def _coarse_coding() -> Array:
    """nnmnkwii's coarse coding: three Gaussians over a phoneme, tabulated at 200 positions."""
    offsets = np.linspace(-1.5, 1.5, 600)
    density = np.exp(-0.5 * (offsets / 0.4) ** 2) / (0.4 * np.sqrt(2 * np.pi))
    return np.column_stack([density[start : start + 200] for start in (300, 200, 100)])


def _times(frames: range) -> NDArray[np.int_]:
    return np.arange(frames.start, frames.stop)  # Much faster than np.asarray(frames).
