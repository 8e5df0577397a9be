"""What a run learns from its corpus before training: questions, the split and statistics."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import MGC_SIZE
from ampkit.errors import UsageError
from ampkit.recipes.mdn_svs.config import SingingConfig
from ampkit.recipes.mdn_svs.source import LONGEST_PHRASE, given_questions, load_source, split_songs
from ampkit.singing.dataset import TIMING_MODELS, Phrase
from ampkit.singing.features.frames import POSITION_COLUMNS
from ampkit.singing.features.outputs import Array, Outputs
from ampkit.singing.features.questions import Question, default_questions, parse_questions
from ampkit.singing.score.lyrics import read_table
from ampkit.singing.score.melody import hz_to_midi

log = logging.getLogger(__name__)

_CONSTANT = 1e-6  # A column with a smaller spread is only shifted.


class _Moments:
    """Running sums in float64, which leaves digits to spare for columns like these."""

    def __init__(self) -> None:
        self.count = 0
        self._sum: Any = 0.0
        self._squares: Any = 0.0
        self.low: Any = np.inf
        self.high: Any = -np.inf

    def add(self, rows: NDArray[np.floating]) -> None:
        wide = rows.astype(np.float64)
        self.count += len(wide)
        self._sum += wide.sum(0)
        self._squares += (wide * wide).sum(0)
        self.low = np.minimum(self.low, wide.min(0, initial=np.inf))
        self.high = np.maximum(self.high, wide.max(0, initial=-np.inf))

    def mean(self) -> Array:
        return self._sum / self.count

    def scaler(self, scaled: Sequence[bool] | bool = True) -> dict[str, list[float]]:
        std = np.sqrt(np.maximum(self._squares / self.count - self.mean() ** 2, 0))
        return {
            "mean": np.where(scaled, self.mean(), 0.0).tolist(),
            "std": np.where(np.logical_and(scaled, std > _CONSTANT), std, 1.0).tolist(),
            "low": self.low.tolist(),
            "high": self.high.tolist(),
        }


def prepare(config: SingingConfig, parent: Mapping[str, Any]) -> dict[str, Any]:
    """A `parent` voice hands down its phonemes, and its rate, table and questions if unset."""
    features, encoding = config.features, config.data.encoding
    table = (
        read_table(Path(features.table), encoding) if features.table else parent.get("table", {})
    )
    text, questions = "", None
    if features.questions:  # A mistake in them must not wait for the analysis.
        text, questions, odd = given_questions(Path(features.questions), encoding)
        for problem in odd:
            log.warning("%s", problem)
    elif parent.get("questions") and not parent.get("default_questions"):
        text = parent["questions"]
        questions = parse_questions(text, Path("init_from"))
    source = load_source(
        config, features.sample_rate or parent.get("sample_rate"), questions, table
    )
    split = split_songs(source, config, {})
    own = {phoneme for name in split["train"] for phoneme in source.phonemes(name)}
    phonemes = sorted({*own, *parent.get("phonemes", ())})
    if by_default := questions is None:
        text = default_questions(phonemes)
    questions = questions or parse_questions(text, Path("default questions"))
    deltas = source.layout.windows > 1 if features.deltas is None else features.deltas
    layout = Outputs(
        source.layout.bands, 3 if deltas else 1, features.relative_f0, features.codec or "world"
    )
    phrases = [
        x for name in split["train"] for x in source.phrases(name, questions, LONGEST_PHRASE)
    ]
    return {
        "sample_rate": source.sample_rate,
        "layout": asdict(layout),
        "questions": text,
        "default_questions": by_default,
        "phonemes": phonemes,
        "table": table,
        "held_out": {name: side == "valid" for side in split for name in split[side]},
        "timing": _timing_statistics(phrases, questions),
        **_statistics(phrases, questions, layout, config.model.tie_voicing),
    }


def _statistics(
    phrases: Sequence[Phrase], questions: Sequence[Question], layout: Outputs, tie_voicing: bool
) -> dict[str, Any]:
    inputs, outputs, notes = _Moments(), _Moments(), _Moments()
    by_phoneme: dict[str, _Moments] = defaultdict(_Moments)
    for phrase in phrases:
        inputs.add(phrase.labels.inputs(phrase.frames))
        streams, phonemes = phrase.streams(), phrase.labels.phonemes(phrase.frames)
        # Rests would swamp the statistics of the singing with those of the room.
        sung = phrase.labels.in_note(phrase.frames) & ~streams.silent
        outputs.add(phrase.outputs(streams, layout)[sung])
        notes.add(hz_to_midi(np.exp(phrase.labels.written_log_f0(phrase.frames)[sung])))
        for phoneme in np.unique(phonemes[sung]):
            by_phoneme[str(phoneme)].add(streams.mgc[sung & (phonemes == phoneme)])
    if not outputs.count:
        raise UsageError("No training song has a sung note. Check the labels' /E: fields.")
    scaler = outputs.scaler()
    if tie_voicing:
        # The sigmoid's tangent at 0. A logit above 0 is then restored to a value above 0.5.
        scaler["mean"][layout.vuv], scaler["std"][layout.vuv] = 0.5, 0.25
    return {
        # Flags stay 0 and 1: scaled by its spread, a rare phoneme would shout.
        "inputs": inputs.scaler([q.numeric for q in questions] + [True] * POSITION_COLUMNS),
        "outputs": scaler,
        "notes": [round(float(notes.low)), round(float(notes.high))],
        "phoneme_mgc": {name: m.mean()[:MGC_SIZE].tolist() for name, m in by_phoneme.items()},
    }


def _timing_statistics(phrases: Sequence[Phrase], questions: Sequence[Question]) -> dict[str, Any]:
    found = {}
    for name in TIMING_MODELS:
        inputs, outputs = _Moments(), _Moments()
        for phrase in phrases:
            inputs.add(phrase.timing[name][:, :-1])
            outputs.add(phrase.timing[name][:, -1:])
        if not inputs.count:
            log.warning("The corpus has no %s data, so the voice can sing only timed labels.", name)
            return {}
        found[name] = {
            "inputs": inputs.scaler([question.numeric for question in questions]),
            "outputs": outputs.scaler(),
            "frames_per_row": sum(len(phrase.frames) for phrase in phrases) / inputs.count,
        }
    return found
