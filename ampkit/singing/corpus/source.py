"""Loading a run's songs, from recordings or from an nnsvs dump, and splitting them."""

import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from ampkit.audio.world import FRAMES_PER_SECOND, bands_at
from ampkit.data.cache import cache_root, usable_cores
from ampkit.data.dataset import SizedDataset
from ampkit.data.identity import Recording, voice_traits
from ampkit.data.split import HashSplit
from ampkit.data.stats import CorpusReport
from ampkit.errors import UsageError
from ampkit.singing.config import SingingRunConfig
from ampkit.singing.corpus.acoustics import Acoustics
from ampkit.singing.corpus.demo import demo_corpus
from ampkit.singing.corpus.nnsvs_dump import Dump, find_dump
from ampkit.singing.corpus.songs import Corpus, CorpusSettings, read_corpus
from ampkit.singing.dataset import FeatureSpec, Phrase, PhraseItems, song_phrases
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import (
    Question,
    default_questions,
    parse_questions,
    read_questions,
)
from ampkit.singing.phonemes import UNDEFINED
from ampkit.singing.score.lyrics import Table, read_table

log = logging.getLogger(__name__)

LONGEST_PHRASE = 8 * FRAMES_PER_SECOND
_SPLIT = HashSplit(0.1)
_MOST_SONGS_LISTED = 12
_PITCH_STRIDE = 4  # The report's histogram of pitches takes every fourth frame.


class RecordedSongs:
    """A corpus of recordings, with the same attributes and methods as an nnsvs `Dump`.

    `valid` names the songs that the corpus itself holds out, and `layout` describes its features.
    """

    def __init__(self, corpus: Corpus) -> None:
        self._songs, self.names = corpus.songs, list(corpus.songs)
        self.recordings = {
            name: Recording(song.acoustics.digest, functools.partial(_traits, song.acoustics))
            for name, song in corpus.songs.items()
        }
        self.valid = [name for name in corpus.valid if name in corpus.songs]
        self.excluded, self.warnings = corpus.excluded, corpus.warnings
        self.sample_rate, self.layout = corpus.sample_rate, Outputs(bands_at(corpus.sample_rate))
        self.phoneme_counts: Mapping[str, int] = corpus.phonemes
        self._phrases: dict[tuple[object, ...], list[Phrase]] = {}

    def phonemes(self, name: str) -> Collection[str]:
        """Return the phonemes in the usable phrases of a song."""
        song = self._songs[name]
        return {
            label.phoneme
            for label in song.labels
            if any(label.start_frame < x.stop and x.start <= label.end_frame for x in song.phrases)
        } - {UNDEFINED}

    def phrases(self, name: str, questions: Sequence[Question], most_frames: int) -> list[Phrase]:
        """Cut a song into phrases. They are cached, since statistics and dataset both ask."""
        key = (name, most_frames, *(question.pattern for question in questions))
        if key not in self._phrases:
            self._phrases[key] = song_phrases(self._songs[name], questions, most_frames)
        return self._phrases[key]


SongSource = RecordedSongs | Dump


def load_source(
    config: SingingRunConfig, rate: int | None, questions: Sequence[Question], table: Table
) -> SongSource:
    """Read `data.root`, or else the demo corpus. Only a dump needs `rate` and `questions`."""
    data, cache, codec = config.data, cache_root(config.data.cache), config.features.codec
    root = Path(data.root) if data.root else demo_corpus(cache)
    folder = find_dump(root)
    if folder:
        # Do not inherit these from init_from, since the arrays cannot show that they are wrong.
        if not (rate and config.features.sample_rate and questions and codec):
            raise UsageError(
                f"{folder}: is a dump, which does not record how it was made. From its recipe, set "
                "features.questions, features.sample_rate, and features.codec to world if "
                "use_world_codec is true or else to sptk."
            )
        dump = Dump(folder, questions, rate, data.exclude)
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
    settings = CorpusSettings(root, cache, data.encoding, tuple(data.exclude), *analysis, table)
    return RecordedSongs(read_corpus(settings))


def split_songs(
    source: SongSource, config: SingingRunConfig, held_out: Mapping[str, bool]
) -> dict[str, list[str]]:
    """Return the names under "train" and "valid". Songs in `held_out` keep their earlier side."""
    listed = config.data.valid or source.valid
    return _SPLIT.divide(source.recordings, source.excluded, listed, held_out)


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
    source = load_source(config, features.sample_rate, questions, table)
    split_songs(source, config, {})  # Raises for a mistake in data.valid.
    questions = questions or parse_questions(default_questions([]), Path("default questions"))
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
    return CorpusReport("song", source.excluded, warnings, seconds, pitches, source.phoneme_counts)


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


def _traits(acoustics: Acoustics) -> list[float]:
    return voice_traits(acoustics.read(0, acoustics.frames).f0)
