"""A song's labels as the models' inputs: spread over frames, or one row for each."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ampkit.singing.features.questions import Question, answer_all
from ampkit.singing.labels import Label
from ampkit.singing.phonemes import SILENCES
from ampkit.singing.score.melody import midi_to_log_hz

POSITION_COLUMNS = 4


def _coarse_coding() -> NDArray[np.float64]:
    """nnmnkwii's coarse coding: three Gaussians over a phoneme, tabulated at 200 positions."""
    offsets = np.linspace(-1.5, 1.5, 600)
    density = np.exp(-0.5 * (offsets / 0.4) ** 2) / (0.4 * np.sqrt(2 * np.pi))
    return np.column_stack([density[start : start + 200] for start in (300, 200, 100)])


_COARSE_CODING = _coarse_coding()


def label_inputs(
    answers: NDArray[np.float32], questions: Sequence[Question]
) -> NDArray[np.float32]:
    """Return the timing models' input: as for frames, but with one row for each of `answers`."""
    inputs, rows = answers.copy(), np.arange(len(answers))
    for column, question in zip(inputs.T, questions, strict=True):
        if question.is_pitch:
            known = column > 0
            values = midi_to_log_hz(column[known].astype(np.float64))
            column[:] = np.interp(rows, rows[known], values) if known.any() else 0
    return inputs


class LabelFrames:
    """Holds one row for each label, and expands only the frames that are asked for."""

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
        """Return (T, questions + 4): the answers, three bumps and the phoneme's length.

        Pitch columns are in ln(Hz), interpolated across rests, as nnsvs makes them.
        """
        index = self._index(frames)
        answers = self.answers[self._kept[index]]
        for column in self._pitch_columns:
            answers[:, column] = self._log_hz(self.answers[self._kept, column], frames)
        length = np.diff(self._edges)[index]
        position = (200 / length * (_times(frames) - self._edges[index])).astype(int)
        return np.concatenate(
            [answers, _COARSE_CODING[position], length[:, None]], 1, dtype=np.float32
        )

    def written_log_f0(self, frames: range) -> NDArray[np.float64]:
        return self._log_hz(self._pitches, frames)

    def phonemes(self, frames: range) -> NDArray[np.str_]:
        return self._phonemes[self._index(frames)]

    def in_note(self, frames: range) -> NDArray[np.bool_]:
        return self._in_note[self._index(frames)]

    def _index(self, frames: range) -> NDArray[np.intp]:
        return np.searchsorted(self._edges, _times(frames), side="right") - 1

    def _log_hz(self, midi: NDArray[np.number], frames: range) -> NDArray[np.float64]:
        pitched = midi > 0
        if not pitched.any():
            return np.zeros(len(frames))
        ends = np.column_stack([self._edges[:-1], self._edges[1:] - 1])[pitched].ravel()
        values = midi_to_log_hz(midi[pitched].astype(np.float64)).repeat(2)
        return np.interp(_times(frames), ends, values)


def _times(frames: range) -> NDArray[np.int_]:
    return np.arange(frames.start, frames.stop)  # np.asarray would count through it in Python.
