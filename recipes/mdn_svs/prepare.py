"""What a run learns from its corpus before training: questions, the split and statistics."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ampkit.errors import UsageError
from ampkit.files import read_text
from ampkit.recipes.mdn_svs.config import SingingConfig
from ampkit.recipes.mdn_svs.dataset import LONGEST_PHRASE, load_corpus, split_songs
from ampkit.recipes.mdn_svs.features import LF0, VUV, Array, Phrase, song_phrases
from ampkit.singing.frames import POSITION_COLUMNS
from ampkit.singing.questions import Question, default_questions, parse_questions

_CONSTANT = 1e-6  # A column with a smaller spread is only shifted.


class _Moments:
    """Running sums in float64, which leaves digits to spare for columns like these."""

    def __init__(self) -> None:
        self.count = 0
        self._sum: Any = 0.0
        self._squares: Any = 0.0

    def add(self, rows: NDArray[np.floating]) -> None:
        wide = rows.astype(np.float64)
        self.count += len(wide)
        self._sum += wide.sum(0)
        self._squares += (wide * wide).sum(0)

    def mean(self) -> Array:
        return self._sum / self.count

    def std(self) -> Array:
        std = np.sqrt(np.maximum(self._squares / self.count - self.mean() ** 2, 0))
        return np.where(std > _CONSTANT, std, 1.0)


def prepare(config: SingingConfig) -> dict[str, Any]:
    source, text = Path(config.features.questions or "default questions"), None
    if config.features.questions:  # First: a mistake in it should not wait for the analysis.
        text = read_text(source, config.data.encoding)
        parse_questions(text, source)
    corpus = load_corpus(config, config.features.sample_rate)
    split = split_songs(corpus, config, {})
    songs = split["train"]
    phonemes = sorted({label.phoneme for song in songs for label in song.labels})
    text = text or default_questions(phonemes)
    questions = parse_questions(text, source)
    phrases = [p for song in songs for p in song_phrases(song, questions, LONGEST_PHRASE)]
    return {
        "sample_rate": corpus.sample_rate,
        "questions": text,
        "phonemes": phonemes,
        "held_out": {song.files.name: side == "valid" for side in split for song in split[side]},
        **_statistics(phrases, questions, config.model.tie_voicing),
    }


def _statistics(
    phrases: Sequence[Phrase], questions: Sequence[Question], tie_voicing: bool
) -> dict[str, Any]:
    inputs, outputs = _Moments(), _Moments()
    by_phoneme: dict[str, _Moments] = defaultdict(_Moments)
    for phrase in phrases:
        inputs.add(phrase.labels.inputs(phrase.frames))
        streams, phonemes = phrase.streams(), phrase.labels.phonemes(phrase.frames)
        # Rests would swamp the statistics of the singing with those of the room.
        sung = phrase.labels.in_note(phrase.frames) & ~streams.silent
        outputs.add(phrase.outputs(streams)[sung])
        for phoneme in np.unique(phonemes[sung]):
            by_phoneme[str(phoneme)].add(streams.mgc[sung & (phonemes == phoneme)])
    if not outputs.count:
        raise UsageError("No training song has a sung note. Check the labels' /E: fields.")
    # Flags stay 0 and 1: scaled by its spread, a rare phoneme would shout.
    numeric = np.array([q.numeric for q in questions] + [True] * POSITION_COLUMNS)
    mean, std = outputs.mean(), outputs.std()
    if tie_voicing:
        # The sigmoid's tangent at 0. A logit above 0 is then restored to a value above 0.5.
        mean[VUV], std[VUV] = 0.5, 0.25
    return {
        "inputs": {
            "mean": np.where(numeric, inputs.mean(), 0.0).tolist(),
            "std": np.where(numeric, inputs.std(), 1.0).tolist(),
        },
        "outputs": {"mean": mean.tolist(), "std": std.tolist()},
        "phoneme_mgc": {name: m.mean()[:LF0].tolist() for name, m in by_phoneme.items()},
    }
