"""Preparing a run's data: loading and splitting its songs, and computing their statistics."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ampkit.audio.world import FRAMES_PER_SECOND, MGC_SIZE
from ampkit.data.cache import cache_root, usable_cores
from ampkit.data.dataset import SizedDataset
from ampkit.data.index import remembered
from ampkit.data.stats import CorpusReport, RunningMoments
from ampkit.errors import UsageError, some_of
from ampkit.io import plain_name
from ampkit.singing.config import SingingRunConfig
from ampkit.singing.corpus.classify import GivenClasses
from ampkit.singing.corpus.demo import demo_corpus
from ampkit.singing.corpus.nnsvs_dump import Dump, find_dump
from ampkit.singing.corpus.recorded import open_recordings
from ampkit.singing.corpus.songs import CorpusSettings
from ampkit.singing.dataset import TIMING_MODELS, FeatureSpec, Phrase, PhraseItems
from ampkit.singing.features.frames import POSITION_COLUMNS
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import (
    Question,
    default_questions,
    needing_a_score,
    parse_questions,
    read_questions,
    with_speakers,
)
from ampkit.singing.phonemes import PhonemeClasses
from ampkit.singing.score.lyrics import Table, read_table
from ampkit.singing.score.melody import log_hz_to_midi
from ampkit.singing.split import SongSource, split_songs, style_ticks
from ampkit.singing.styles import default_style, is_asked

log = logging.getLogger(__name__)

LONGEST_PHRASE = 8 * FRAMES_PER_SECOND
_MOST_SONGS_LISTED = 12
_CHECK_PITCHES = "Check the labels' /E: fields."
_MOST_REPEATS = 8  # How often an epoch may have the phrases of a singer with few songs.
_PITCH_STRIDE = 4  # The report's histogram of pitches takes every fourth frame.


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
    split = split_songs(source, config.data.valid, {})
    train = split["train"]
    own = {phoneme for name in train for phoneme in source.phonemes(name)}
    phonemes = sorted({*own, *parent.get("phonemes", ())})
    classes = _voice_classes(source, parent)
    by_default = not questions
    styles = style_ticks(source, train)
    if by_default:
        text = default_questions(phonemes, classes.vowels, styles, default_style(styles))
        questions = parse_questions(text, Path("default questions"))
    elif not source.has_scores():
        text, questions = _without_score_questions(text, questions)
    learned = _learned_styles(styles, questions, by_default=by_default)
    questions = with_speakers(questions, list(source.singers.songs))
    deltas = source.layout.windows > 1 if features.deltas is None else features.deltas
    windows = 3 if deltas else 1
    layout = Outputs(source.layout.bands, windows, features.relative_f0, features.codec or "world")

    def statistics() -> dict[str, Any]:
        phrases = [x for name in train for x in source.phrases(name, questions, LONGEST_PHRASE)]
        return {
            "timing": _timing_statistics(phrases, questions),
            **_acoustic_statistics(phrases, questions, layout),
            "speakers": _singer_statistics(source, phrases),
        }

    key = ["song statistics", source.stored, train, text, asdict(layout)]
    return source, {
        "sample_rate": source.sample_rate,
        "layout": asdict(layout),
        "questions": text,
        "default_questions": by_default,
        "phonemes": phonemes,
        "phoneme_classes": classes.stored(),
        "table": table,
        **learned,
        "notes_from_pitch": True,
        "held_out": {name: side == "valid" for side in split for name in split[side]},
        **remembered(cache_root(config.data.cache), config.data.root or "", key, statistics),
    }


def load_split(
    source: SongSource, split: str, config: SingingRunConfig, spec: FeatureSpec
) -> SizedDataset:
    """Return the phrases of "train", "valid" or "all" as a dataset, and log what it holds."""
    held_out, listed = spec.prepared["held_out"], config.data.valid
    names = source.names if split == "all" else split_songs(source, listed, held_out)[split]
    most = min(LONGEST_PHRASE, config.data.batch_frames)
    phrases = [x for name in names for x in source.phrases(name, spec.questions, most)]
    minutes = sum(len(phrase.frames) for phrase in phrases) / FRAMES_PER_SECOND / 60
    shown = f": {', '.join(names)}" if len(names) <= _MOST_SONGS_LISTED else ""
    log.info("Songs in %s: %d, with %.1f minutes of phrases%s.", split, len(names), minutes, shown)
    _warn_of_unknown_phonemes(source, names, spec)
    if split == "train":
        phrases = _balanced(phrases, spec.speakers)
    lengths = [len(phrase.frames) for phrase in phrases]
    items, ids = PhraseItems(phrases, spec), [phrase.name for phrase in phrases]
    recordings = {name: source.recordings[name] for name in names}
    return SizedDataset(items, ids, lengths, recordings, len(source.excluded), padded=False)


def check_corpus(config: SingingRunConfig) -> CorpusReport:
    """Read the corpus as training would, and describe it for `ampkit-check`."""
    features = config.features
    table = read_table(Path(features.table), config.data.encoding) if features.table else {}
    _, questions, warnings = read_questions(features.questions, config.data.encoding)
    source = load_source(config, features.sample_rate, questions, table, {})
    split_songs(source, config.data.valid, {})  # Called to raise for a mistake in data.valid.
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
    styles = style_ticks(source, source.names)
    return CorpusReport(
        "song",
        source.excluded,
        warnings,
        seconds,
        pitches,
        source.phoneme_counts,
        speakers={singer: len(songs) for singer, songs in source.singers.songs.items()},
        understood={
            "Songs": source.reading,
            "Singers": [source.singers.describe()],
            "Styles": _style_shares(styles) if any(styles) else [],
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

    `voice` is the prepared data of a run that has started, which keeps its singers, and the
    classes of its phonemes.
    """
    # A voice that stored no classes was aligned by each song's timings too, so find them afresh.
    has_classes = "phoneme_classes" in voice
    kinds = PhonemeClasses.of_voice(voice).kinds(voice["phonemes"]) if has_classes else {}
    classes = GivenClasses(config.features.phoneme_classes, kinds)
    data, cache, codec = config.data, cache_root(config.data.cache), config.features.codec
    root = Path(data.root) if data.root else demo_corpus(cache)
    name = plain_name(root.name) if data.root else "demo"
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
        if len(voice.get("speakers", ())) > 1:
            raise UsageError(
                f"{folder}: is a dump, which does not say who sings, and this voice has several "
                "singers. Set data.root to their recordings."
            )
        dump = Dump(folder, questions, rate, data.exclude, classes, name, cache)
        kind = "relative" if dump.layout.relative_f0 else "absolute"
        log.info("%s: read as a dump at %d Hz, with %s mgc and %s F0.", folder, rate, codec, kind)
        return dump
    if codec == "sptk":
        raise UsageError(
            "features.codec=sptk is only for a dump that nnsvs made: recordings are analysed with "
            "WORLD's codec. Set data.root to the dump, or set features.codec=world."
        )
    features, workers = config.features, data.prepare_workers or usable_cores()
    analysis = (rate, features.f0_floor, features.f0_ceil, features.analysis, workers)
    # A run that began by excluding songs with no notes resumes on the songs that it began with.
    from_pitch = not voice or voice.get("notes_from_pitch", False)
    settings = CorpusSettings(
        root, cache, data.encoding, tuple(data.exclude), *analysis, table, classes, from_pitch
    )
    return open_recordings(settings, features.speakers, voice, name)


def _balanced(phrases: list[Phrase], speakers: Sequence[str]) -> list[Phrase]:
    """Repeat the phrases of singers who have few, so that their timbre is learned too.

    A singer's share of an epoch follows the square root of the length of their songs. Equal shares
    would spend half of a run on memorising a single song.
    """
    frames = Counter[int]()
    for phrase in phrases:
        frames[phrase.speaker] += len(phrase.frames)
    most = max(frames.values(), default=0)
    repeats = {x: min(round(math.sqrt(most / own)), _MOST_REPEATS) for x, own in frames.items()}
    repeated = [f"{speakers[x]} {count} times" for x, count in repeats.items() if count > 1]
    if repeated:
        log.info("An epoch has the phrases of %s, to balance the singers.", some_of(repeated))
    return [phrase for phrase in phrases for _ in range(repeats[phrase.speaker])]


def _singer_statistics(source: SongSource, phrases: Sequence[Phrase]) -> dict[str, Any]:
    """Return each singer's range and phonemes in training, and the names of all their songs."""
    log.info("%s.", source.singers.describe())
    found = {}
    for index, (singer, songs) in enumerate(source.singers.songs.items()):
        own = [phrase for phrase in phrases if phrase.speaker == index]
        written = [x.labels.written_log_f0(x.frames)[x.labels.in_note(x.frames)] for x in own]
        notes = log_hz_to_midi(np.concatenate(written))
        if not len(notes):
            raise UsageError(f"No training song of {singer} has a sung note. {_CHECK_PITCHES}")
        phonemes = set().union(*map(source.phonemes, {phrase.song for phrase in own}))
        found[singer] = {
            "notes": [round(float(notes.min())), round(float(notes.max()))],
            "phonemes": sorted(phonemes),
            "songs": list(songs),
        }
    return found


def _learned_styles(
    ticks: Counter[str], questions: Sequence[Question], *, by_default: bool
) -> dict[str, Any]:
    """Return the styles that the questions tell apart, and the one for a note with no flag."""
    if len(ticks) > 1 and not by_default:
        unasked = sorted(style for style in ticks if style and not is_asked(style, questions))
        if unasked:
            message = "No question asks about the flags %s. To learn one, add QS {*^%s_*}."
            log.warning(message, some_of(unasked), unasked[0])
        # Their notes have the inputs of a note with no flag.
        ticks = ticks + Counter({"": sum(ticks[style] for style in unasked)})
        ticks = Counter({style: x for style, x in ticks.items() if style not in unasked})
    default = default_style(ticks)
    if any(ticks):
        note = f" A note with no flag is sung as {default}." if default else ""
        log.info("Styles: %s.%s", some_of(_style_shares(ticks)), note)
    return {"styles": sorted(filter(None, ticks)), "default_style": default}


def _style_shares(ticks: Counter[str]) -> list[str]:
    total = max(ticks.total(), 1)
    return [f"{style or 'no flag'} ({x / total:.0%})" for style, x in ticks.most_common()]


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
        notes.add(log_hz_to_midi(phrase.labels.written_log_f0(phrase.frames)[sung]))
        for phoneme in np.unique(phonemes[sung]):
            by_phoneme[str(phoneme)].add(streams.mgc[sung & (phonemes == phoneme)])
    if not outputs.count:
        raise UsageError(f"No training song has a sung note. {_CHECK_PITCHES}")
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
