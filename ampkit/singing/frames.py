"""Spreading a song's labels over frames: the acoustic model's input."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ampkit.singing.labels import Label
from ampkit.singing.phonemes import SILENCES
from ampkit.singing.pitch import midi_to_log_hz
from ampkit.singing.questions import Question, answer_all

POSITION_COLUMNS = 4


def _bumps() -> NDArray[np.float64]:
    """nnmnkwii's coarse coding: three Gaussians over a phoneme, tabulated at 200 positions."""
    offsets = np.linspace(-1.5, 1.5, 600)
    density = np.exp(-0.5 * (offsets / 0.4) ** 2) / (0.4 * np.sqrt(2 * np.pi))
    return np.column_stack([density[start : start + 200] for start in (300, 200, 100)])


_BUMPS = _bumps()


class LabelFrames:
    """Holds one row for each label, and expands only the frames that are asked for."""

    def __init__(self, labels: Sequence[Label], questions: Sequence[Question]) -> None:
        labels = [label for label in labels if label.end_frame > label.start_frame]
        self._edges = np.array([*(label.start_frame for label in labels), labels[-1].end_frame])
        self._answers = answer_all(questions, (label.text for label in labels))
        self._pitch_columns = [i for i, question in enumerate(questions) if question.is_pitch]
        self._pitches = np.array([label.pitch or 0 for label in labels])
        self._phonemes = np.array([label.phoneme for label in labels])
        self._in_note = (self._pitches > 0) & ~np.isin(self._phonemes, list(SILENCES))

    def inputs(self, frames: range) -> NDArray[np.float32]:
        """Return (T, questions + 4): the answers, three bumps and the phoneme's length.

        Pitch columns are in ln(Hz), interpolated across rests, as nnsvs makes them.
        """
        index = self._index(frames)
        answers = self._answers[index]
        for column in self._pitch_columns:
            answers[:, column] = self._log_hz(self._answers[:, column], frames)
        length = np.diff(self._edges)[index]
        position = (200 / length * (np.asarray(frames) - self._edges[index])).astype(int)
        return np.column_stack([answers, _BUMPS[position], length]).astype(np.float32)

    def written_log_f0(self, frames: range) -> NDArray[np.float64]:
        return self._log_hz(self._pitches, frames)

    def phonemes(self, frames: range) -> NDArray[np.str_]:
        return self._phonemes[self._index(frames)]

    def in_note(self, frames: range) -> NDArray[np.bool_]:
        return self._in_note[self._index(frames)]

    def _index(self, frames: range) -> NDArray[np.intp]:
        return np.searchsorted(self._edges, np.asarray(frames), side="right") - 1

    def _log_hz(self, midi: NDArray[np.number], frames: range) -> NDArray[np.float64]:
        pitched = midi > 0
        if not pitched.any():
            return np.zeros(len(frames))
        ends = np.column_stack([self._edges[:-1], self._edges[1:] - 1])[pitched].ravel()
        values = midi_to_log_hz(midi[pitched].astype(np.float64)).repeat(2)
        return np.interp(np.asarray(frames), ends, values)
