"""What a run learns from its corpus before training: questions, the split and statistics."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.audio.world import MGC_SIZE
from ampkit.data.stats import RunningMoments
from ampkit.errors import UsageError
from ampkit.singing.config import SingingRunConfig
from ampkit.singing.corpus.source import LONGEST_PHRASE, SongSource, load_source, split_songs
from ampkit.singing.dataset import TIMING_MODELS, Phrase
from ampkit.singing.features.frames import POSITION_COLUMNS
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import (
    Question,
    default_questions,
    parse_questions,
    read_questions,
)
from ampkit.singing.score.lyrics import read_table
from ampkit.singing.score.melody import hz_to_midi

log = logging.getLogger(__name__)


def prepare(
    config: SingingRunConfig, parent: Mapping[str, Any]
) -> tuple[SongSource, dict[str, Any]]:
    """Read the corpus. Return it, and the plain data that a checkpoint stores as `prepared`.

    `parent` is the prepared data of a voice that is being fine-tuned, and is otherwise empty. Its
    phonemes are kept, and so are its sample rate, table and questions unless `config` sets them.
    A voice that was imported from nnsvs has only some of these keys.
    """
    features, encoding = config.features, config.data.encoding
    table = parent.get("table", {})
    if features.table:
        table = read_table(Path(features.table), encoding)
    # Read the questions first, so that a mistake in them is reported before the slow analysis.
    text, questions, warnings = read_questions(features.questions, encoding)
    for problem in warnings:
        log.warning("%s", problem)
    if not questions and parent.get("questions") and not parent.get("default_questions"):
        text = parent["questions"]
        questions = parse_questions(text, Path("init_from"))
    rate = features.sample_rate or parent.get("sample_rate")
    source = load_source(config, rate, questions, table)
    split = split_songs(source, config, {})
    own = {phoneme for name in split["train"] for phoneme in source.phonemes(name)}
    phonemes = sorted({*own, *parent.get("phonemes", ())})
    by_default = not questions
    if by_default:
        text = default_questions(phonemes)
        questions = parse_questions(text, Path("default questions"))
    deltas = source.layout.windows > 1 if features.deltas is None else features.deltas
    windows = 3 if deltas else 1
    layout = Outputs(source.layout.bands, windows, features.relative_f0, features.codec or "world")
    phrases = [
        x for name in split["train"] for x in source.phrases(name, questions, LONGEST_PHRASE)
    ]
    return source, {
        "sample_rate": source.sample_rate,
        "layout": asdict(layout),
        "questions": text,
        "default_questions": by_default,
        "phonemes": phonemes,
        "table": table,
        "held_out": {name: side == "valid" for side in split for name in split[side]},
        "timing": _timing_statistics(phrases, questions),
        **_acoustic_statistics(phrases, questions, layout),
    }


def _acoustic_statistics(
    phrases: Sequence[Phrase], questions: Sequence[Question], layout: Outputs
) -> dict[str, Any]:
    inputs, outputs, notes = RunningMoments(), RunningMoments(), RunningMoments()
    by_phoneme: dict[str, RunningMoments] = defaultdict(RunningMoments)
    for phrase in phrases:
        inputs.add(phrase.labels.inputs(phrase.frames))
        streams, phonemes = phrase.streams(), phrase.labels.phonemes(phrase.frames)
        # Leave out rests, whose room noise would dominate the statistics.
        sung = phrase.labels.in_note(phrase.frames) & ~streams.silent
        outputs.add(phrase.outputs(streams, layout)[sung])
        notes.add(hz_to_midi(np.exp(phrase.labels.written_log_f0(phrase.frames)[sung])))
        for phoneme in np.unique(phonemes[sung]):
            by_phoneme[str(phoneme)].add(streams.mgc[sung & (phonemes == phoneme)])
    if not outputs.count:
        raise UsageError("No training song has a sung note. Check the labels' /E: fields.")
    return {
        # Binary columns stay 0 and 1. Standardising would give a rare phoneme a huge value.
        "inputs": inputs.statistics([q.numeric for q in questions] + [True] * POSITION_COLUMNS),
        "outputs": outputs.statistics(),
        "notes": [round(float(notes.low)), round(float(notes.high))],
        "phoneme_mgc": {name: m.mean()[:MGC_SIZE].tolist() for name, m in by_phoneme.items()},
    }


def _timing_statistics(phrases: Sequence[Phrase], questions: Sequence[Question]) -> dict[str, Any]:
    found = {}
    for name in TIMING_MODELS:
        inputs, outputs = RunningMoments(), RunningMoments()
        for phrase in phrases:
            inputs.add(phrase.timing[name][:, :-1])
            outputs.add(phrase.timing[name][:, -1:])
        if not inputs.count:
            log.warning("The corpus has no %s data, so the voice can sing only timed labels.", name)
            return {}
        found[name] = {
            "inputs": inputs.statistics([question.numeric for question in questions]),
            "outputs": outputs.statistics(),
            "frames_per_row": sum(len(phrase.frames) for phrase in phrases) / inputs.count,
        }
    return found
