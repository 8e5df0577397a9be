"""Where the songs come from: recordings, or a dump of nnsvs."""

import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from ampkit.audio.world import FRAMES_PER_SECOND, bands_at
from ampkit.data.cache import cache_root, once_a_run, usable_cores
from ampkit.data.identity import Recording, voice_traits
from ampkit.data.split import HashSplit
from ampkit.errors import Problem, UsageError
from ampkit.io import read_text
from ampkit.recipes.mdn_svs.config import SingingConfig
from ampkit.singing.corpus.acoustics import Acoustics
from ampkit.singing.corpus.demo import demo_corpus
from ampkit.singing.corpus.nnsvs_dump import Dump, find_dump
from ampkit.singing.corpus.songs import Corpus, CorpusSettings, read_corpus
from ampkit.singing.dataset import Phrase, song_phrases
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import Question, parse_questions, question_warnings
from ampkit.singing.phonemes import UNDEFINED
from ampkit.singing.score.lyrics import Table

log = logging.getLogger(__name__)

LONGEST_PHRASE = 8 * FRAMES_PER_SECOND
_SPLIT = HashSplit(0.1)


class SongSource(Protocol):
    """Recordings to train on, by name."""

    names: list[str]
    recordings: dict[str, Recording]
    valid: list[str]  # Those that the corpus itself holds out.
    excluded: dict[str, Problem]
    warnings: list[Problem]
    sample_rate: int
    layout: Outputs  # Of its own features.

    @property
    def phoneme_counts(self) -> Mapping[str, int]: ...

    def phonemes(self, name: str) -> Collection[str]: ...

    def phrases(
        self, name: str, questions: Sequence[Question], most_frames: int
    ) -> list[Phrase]: ...


class _Songs:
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
        song = self._songs[name]
        return {
            label.phoneme
            for label in song.labels
            if any(label.start_frame < x.stop and x.start <= label.end_frame for x in song.phrases)
        } - {UNDEFINED}

    def phrases(self, name: str, questions: Sequence[Question], most_frames: int) -> list[Phrase]:
        """A new run asks twice: for its statistics, and for its dataset."""
        key = (name, most_frames, *(question.pattern for question in questions))
        if key not in self._phrases:
            self._phrases[key] = song_phrases(self._songs[name], questions, most_frames)
        return self._phrases[key]


def _traits(acoustics: Acoustics) -> list[float]:
    return voice_traits(acoustics.read(0, acoustics.frames).f0)


def given_questions(path: Path, encoding: str | None) -> tuple[str, list[Question], list[Problem]]:
    """Return a user's question file as text and as questions, and what is odd about it."""
    text = read_text(path, encoding)
    questions = parse_questions(text, path)
    return text, questions, list(question_warnings(path, text, questions))


@once_a_run
def load_source(
    config: SingingConfig, rate: int | None, questions: Sequence[Question] | None, table: Table
) -> SongSource:
    data, cache, codec = config.data, cache_root(config.data.cache), config.features.codec
    root = Path(data.root) if data.root else demo_corpus(cache)
    if folder := find_dump(root):
        # Not even a parent's rate and codec will do: wrong ones cannot be seen from the arrays.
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
    return _Songs(read_corpus(settings))


def split_songs(
    source: SongSource, config: SingingConfig, held_out: Mapping[str, bool]
) -> dict[str, list[str]]:
    """Divide the songs. Those that `held_out` knows, from the start of the run, keep their side."""
    listed = config.data.valid or source.valid
    return _SPLIT.divide(source.recordings, source.excluded, listed, held_out)
