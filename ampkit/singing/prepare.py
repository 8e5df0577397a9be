"""Preparing a run's data: loading and splitting its songs, and computing their statistics."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.audio.world import FRAMES_PER_SECOND, MGC_SIZE
from ampkit.data.cache import cache_root, usable_cores
from ampkit.data.dataset import SizedDataset
from ampkit.data.split import HashSplit
from ampkit.data.stats import CorpusReport, RunningMoments
from ampkit.errors import UsageError, some_of
from ampkit.singing.config import SingingRunConfig
from ampkit.singing.corpus.classify import GivenClasses
from ampkit.singing.corpus.demo import demo_corpus
from ampkit.singing.corpus.nnsvs_dump import Dump, find_dump
from ampkit.singing.corpus.recorded import RecordedSongs
from ampkit.singing.corpus.songs import CorpusSettings, read_corpus
from ampkit.singing.dataset import TIMING_MODELS, FeatureSpec, Phrase, PhraseItems
from ampkit.singing.features.frames import POSITION_COLUMNS
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import (
    Question,
    default_questions,
    needing_a_score,
    parse_questions,
    read_questions,
)
from ampkit.singing.phonemes import PhonemeClasses
from ampkit.singing.score.lyrics import Table, read_table
from ampkit.singing.score.melody import hz_to_midi

log = logging.getLogger(__name__)

LONGEST_PHRASE = 8 * FRAMES_PER_SECOND
_VALID_SHARE = 0.1
_MOST_SONGS_LISTED = 12
_PITCH_STRIDE = 4  # The report's histogram of pitches takes every fourth frame.

SongSource = RecordedSongs | Dump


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
    source = load_source(config, rate, questions, table, {})
    split = split_songs(source, config, {})
    train = split["train"]
    own = {phoneme for name in train for phoneme in source.phonemes(name)}
    phonemes = sorted({*own, *parent.get("phonemes", ())})
    classes = _voice_classes(source, parent)
    by_default = not questions
    if by_default:
        text = default_questions(phonemes, classes.vowels)
        questions = parse_questions(text, Path("default questions"))
    elif not source.has_scores():
        text, questions = _without_score_questions(text, questions)
    deltas = source.layout.windows > 1 if features.deltas is None else features.deltas
    windows = 3 if deltas else 1
    layout = Outputs(source.layout.bands, windows, features.relative_f0, features.codec or "world")
    phrases = [x for name in train for x in source.phrases(name, questions, LONGEST_PHRASE)]
    return source, {
        "sample_rate": source.sample_rate,
        "layout": asdict(layout),
        "questions": text,
        "default_questions": by_default,
        "phonemes": phonemes,
        "phoneme_classes": classes.stored(),
        "table": table,
        "held_out": {name: side == "valid" for side in split for name in split[side]},
        "timing": _timing_statistics(phrases, questions),
        **_acoustic_statistics(phrases, questions, layout),
    }


def load_split(
    source: SongSource, split: str, config: SingingRunConfig, spec: FeatureSpec
) -> SizedDataset:
    """Return the phrases of "train", "valid" or "all" as a dataset, and log what it holds."""
    held_out = spec.prepared["held_out"]
    names = source.names if split == "all" else split_songs(source, config, held_out)[split]
    most = min(LONGEST_PHRASE, config.data.batch_frames)
    phrases = [x for name in names for x in source.phrases(name, spec.questions, most)]
    lengths = [len(phrase.frames) for phrase in phrases]
    minutes = sum(lengths) / FRAMES_PER_SECOND / 60
    listed = f": {', '.join(names)}" if len(names) <= _MOST_SONGS_LISTED else ""
    log.info("Songs in %s: %d, with %.1f minutes of phrases%s.", split, len(names), minutes, listed)
    _warn_of_unknown_phonemes(source, names, spec)
    items, ids = PhraseItems(phrases, spec), [phrase.name for phrase in phrases]
    recordings = {name: source.recordings[name] for name in names}
    return SizedDataset(items, ids, lengths, recordings, len(source.excluded), padded=False)


def check_corpus(config: SingingRunConfig) -> CorpusReport:
    """Read the corpus as training would, and describe it for `ampkit-check`."""
    features = config.features
    table = read_table(Path(features.table), config.data.encoding) if features.table else {}
    _, questions, warnings = read_questions(features.questions, config.data.encoding)
    source = load_source(config, features.sample_rate, questions, table, {})
    split_songs(source, config, {})  # Called only to raise for a mistake in data.valid.
    questions = questions or parse_questions(default_questions([], []), Path("default questions"))
    seconds, sung, written = dict.fromkeys(source.names, 0.0), [], []
    for name in source.names:
        for phrase in source.phrases(name, questions, LONGEST_PHRASE):
            seconds[name] += len(phrase.frames) / FRAMES_PER_SECOND
            f0, labels = phrase.streams().f0, phrase.labels
            voiced = np.flatnonzero(labels.in_note(phrase.frames) & (f0 > 0))[::_PITCH_STRIDE]
            sung += f0[voiced].tolist()
            written += np.exp(labels.written_log_f0(phrase.frames)[voiced]).tolist()
    pitches = {"Sung": sung, "Written, once repaired": written}
    warnings += source.warnings
    singer = Path(config.data.root).name if config.data.root else "demo"
    return CorpusReport(
        "song",
        source.excluded,
        warnings,
        seconds,
        pitches,
        source.phoneme_counts,
        speakers={singer: len(source.names)},
        understood={
            "Songs": source.reading,
            "How the phonemes were classed": source.classification.explanation(),
        },
        phoneme_classes=source.classification.by_kind(),
    )


def load_source(
    config: SingingRunConfig,
    rate: int | None,
    questions: Sequence[Question],
    table: Table,
    voice: Mapping[str, Any],
) -> SongSource:
    """Read `data.root`, or else the demo corpus. Only a dump needs `rate` and `questions`.

    `voice` is the prepared data of a run that has started, whose phonemes keep their classes.
    """
    # A voice that stored no classes was aligned by each song's timings too, so find them afresh.
    has_classes = "phoneme_classes" in voice
    kinds = PhonemeClasses.of_voice(voice).kinds(voice["phonemes"]) if has_classes else {}
    classes = GivenClasses(config.features.phoneme_classes, kinds)
    data, cache, codec = config.data, cache_root(config.data.cache), config.features.codec
    root = Path(data.root) if data.root else demo_corpus(cache)
    folder = find_dump(root)
    if folder:
        # Require these settings from the user, and not from the voice in init_from, since a dump's
        # arrays cannot reveal a wrong value.
        if not (rate and config.features.sample_rate and questions and codec):
            raise UsageError(
                f"{folder}: is a dump, which does not record how it was made. From its recipe, set "
                "features.questions, features.sample_rate, and features.codec to world if "
                "use_world_codec is true or else to sptk."
            )
        dump = Dump(folder, questions, rate, data.exclude, classes)
        kind = "relative" if dump.layout.relative_f0 else "absolute"
        log.info("%s: read as a dump at %d Hz, with %s mgc and %s F0.", folder, rate, codec, kind)
        return dump
    if codec == "sptk":
        raise UsageError(
            "features.codec=sptk is only for a dump that nnsvs made: recordings are analysed with "
            "WORLD's codec. Set data.root to the dump, or set features.codec=world."
        )
    features, workers = config.features, data.prepare_workers or usable_cores()
    analysis = (rate, features.f0_floor, features.f0_ceil, workers)
    settings = CorpusSettings(
        root, cache, data.encoding, tuple(data.exclude), *analysis, table, classes
    )
    return RecordedSongs(read_corpus(settings))


def split_songs(
    source: SongSource, config: SingingRunConfig, held_out: Mapping[str, bool]
) -> dict[str, list[str]]:
    """Return the names under "train" and "valid". Songs in `held_out` keep their earlier side."""
    listed = config.data.valid or source.valid
    split = HashSplit(_VALID_SHARE, source.ticket)
    return split.divide(source.recordings, source.excluded, listed, held_out)


def _voice_classes(source: SongSource, parent: Mapping[str, Any]) -> PhonemeClasses:
    """Return the corpus's classes, and a pretrained voice's for the phonemes that only it has."""
    found = source.classification
    kinds = found.classes.kinds(found.decisions)
    if "phonemes" in parent:
        inherited = PhonemeClasses.of_voice(parent).kinds(parent["phonemes"])
        changed = sorted(x for x in found.decisions if inherited.get(x, kinds[x]) != kinds[x])
        if changed:
            log.warning(
                "This corpus classes these phonemes differently from the voice in init_from: %s. "
                "ampkit-check shows why, and features.vowels overrides it.",
                some_of(changed),
            )
        kinds = inherited | kinds
    return PhonemeClasses.of_kinds(kinds)


def _without_score_questions(
    text: str, questions: Sequence[Question]
) -> tuple[str, list[Question]]:
    """Remove questions that no song answers. Their untrained weights would spoil any real score."""
    unanswered = needing_a_score(questions)
    if not unanswered:
        return text, list(questions)
    log.warning(
        "The corpus's notes have no tempo, metre or key, so these questions are left out: %s.",
        some_of([question.name for question in unanswered]),
    )
    kept = [question for question in questions if question not in unanswered]
    return "".join(f"{question}\n" for question in kept), kept


def _warn_of_unknown_phonemes(source: SongSource, names: Sequence[str], spec: FeatureSpec) -> None:
    first_songs = {phoneme: name for name in reversed(names) for phoneme in source.phonemes(name)}
    flags = [question for question in spec.questions if not question.numeric]
    for phoneme, name in sorted(first_songs.items()):
        if phoneme not in spec.repertoire.phonemes:
            message = "Phoneme `%s` of %s was in no training song, so it will be sung badly."
            log.warning(message, phoneme, name)
        elif not any(question.answer(f"x@x^x-{phoneme}+x=x") for question in flags):
            message = "No question asks about phoneme `%s`. Add one to features.questions."
            log.warning(message, phoneme)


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
