"""Reading, analysing and checking every song of a corpus."""

import functools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ampkit import limits
from ampkit.audio.io import AudioInfo, probe
from ampkit.audio.levels import measure_levels
from ampkit.audio.world import MIN_SAMPLE_RATE, WorldSettings
from ampkit.data.cache import run_jobs
from ampkit.data.split import check_names
from ampkit.data.stats import Use, count_symbols
from ampkit.errors import BadFile, NothingUsable, Problem
from ampkit.io import plain_name
from ampkit.report.console import track
from ampkit.singing.corpus import acoustics, checks
from ampkit.singing.corpus.acoustics import Acoustics
from ampkit.singing.corpus.annotation import annotate
from ampkit.singing.corpus.discovery import SongFiles, find_prepared, find_songs
from ampkit.singing.labels import Label, read_labels
from ampkit.singing.phonemes import SILENCES, UNDEFINED
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import Table

_HIGHEST_DEFAULT_RATE = 48_000


@dataclass(frozen=True)
class CorpusSettings:
    """Where a corpus is, and how to read and analyse it."""

    root: Path
    cache: Path
    encoding: str | None
    exclude: tuple[str, ...]
    sample_rate: int | None  # None chooses the most common rate in the corpus.
    f0_floor: float
    f0_ceil: float
    workers: int
    table: Table = field(default_factory=dict)


@dataclass(frozen=True)
class Song:
    """A song that passed the checks, with its labels repaired."""

    files: SongFiles
    labels: list[Label]  # Full contexts, with sung times and the sung octave.
    acoustics: Acoustics
    phrases: list[range]  # The frames to train on.


class _LabelledSong(NamedTuple):
    """A song whose labels have been read, and whose audio is not yet analysed."""

    info: AudioInfo
    files: SongFiles
    labels: list[Label]
    repairs: list[Problem]


@dataclass
class Corpus:
    """The usable songs by name, and what was wrong with the others."""

    songs: dict[str, Song] = field(default_factory=dict)
    excluded: dict[str, Problem] = field(default_factory=dict)
    # Problems of the songs that are still used.
    warnings: list[Problem] = field(default_factory=list)
    phonemes: Counter[str] = field(default_factory=Counter)
    sample_rate: int = 0
    valid: list[str] = field(default_factory=list)  # Songs that the corpus itself holds out.


def read_corpus(settings: CorpusSettings) -> Corpus:
    """Read, analyse and check the songs. One that cannot be repaired is excluded by name."""
    pairing = find_prepared(settings.root, settings.encoding) or find_songs(settings.root)
    found, corpus = pairing.songs, Corpus(excluded=pairing.incomplete, valid=pairing.valid)
    names = [*(files.name for files in found), *pairing.incomplete]
    unwanted = check_names("data.exclude", settings.exclude, names)
    if pairing.spare:
        cause = f"is one of {len(pairing.spare)} spare audio files of songs that have another"
        corpus.warnings.append(Problem(pairing.spare[0], cause, "They are not used"))
    renamed = [x for x in found if plain_name(x.audio.stem) != plain_name(x.labels.stem)]
    if renamed:
        cause = f"is one of {len(renamed)} audio files whose names differ from their labels'"
        remedy = f"It is paired with {renamed[0].labels.name}, and the others likewise"
        corpus.warnings.append(Problem(renamed[0].audio, cause, remedy))
    labelled = []
    # Leave the first song out of the time estimate: it is slow, since it imports music21 and
    # librosa.
    for files in track(found, "Reading labels", len(found), warm_up=1):
        with _excluding(corpus, files.name):
            if files.name in unwanted:
                raise listed_in_exclude(files.audio)
            labelled.append(_read_song(files, settings))
    if labelled:
        corpus.sample_rate = settings.sample_rate or _commonest_rate(labelled, settings.root)
        _finish_songs(corpus, labelled, _analyse(corpus, labelled, settings), settings.root)
    if not corpus.songs:
        reasons = [f"  {problem}" for problem in corpus.excluded.values()]
        more = [f"  And {len(reasons) - 10} more."] if len(reasons) > 10 else []
        head = f"{settings.root}: holds no song that can be used."
        raise NothingUsable("\n".join([head, *reasons[:10], *more]), corpus.excluded)
    corpus.phonemes, rare = count_symbols(_phoneme_uses(corpus), lambda x: f"phoneme `{x[0]}`")
    corpus.warnings += rare
    return corpus


def listed_in_exclude(path: Path) -> BadFile:
    return BadFile(path, "is listed in data.exclude", "Remove it from that list to use it")


@contextmanager
def _excluding(corpus: Corpus, name: str, warnings: Sequence[Problem] = ()) -> Iterator[None]:
    """Exclude the song if the block raises `BadFile`, and report its `warnings` with the error."""
    try:
        yield
    except BadFile as error:
        others = (replace(x, remedy="Fix this too") for problem in warnings for x in problem.each())
        corpus.excluded[name] = Problem.joined(error.problem, *others)


def _read_song(files: SongFiles, settings: CorpusSettings) -> _LabelledSong:
    """Read a song's labels. On an error, read its other files too, and report every error."""
    try:
        info = probe(files.audio)
        limits.check_seconds(files.audio, info.seconds, "Split it into songs")
        annotated = annotate(files, info.seconds, settings.cache, settings.encoding, settings.table)
        return _LabelledSong(info, *annotated)
    except BadFile as error:
        flaws = [error.problem]
    for path in (files.audio, files.labels, files.score):
        if path and path != flaws[0].file:
            flaws += _file_problems(path, files, settings)
    raise BadFile.of(*flaws)


def _file_problems(path: Path, files: SongFiles, settings: CorpusSettings) -> list[Problem]:
    try:
        if path == files.audio:
            return measure_levels(path).flaws(path)
        if path == files.score:
            return read_score(path, settings.encoding)[1]
        read_labels(path, settings.encoding)
    except BadFile as error:
        return [error.problem]
    return []


def _phoneme_uses(corpus: Corpus) -> Iterator[Use]:
    for song in corpus.songs.values():
        # Count by line, so that a vowel that was split between notes counts once.
        for line, phoneme in {label.line: label.phoneme for label in song.labels}.items():
            if phoneme not in (UNDEFINED, *SILENCES):
                yield song.files.labels, line, [phoneme]


def _commonest_rate(labelled: list[_LabelledSong], root: Path) -> int:
    rate = max(statistics.multimode(song.info.sample_rate for song in labelled))
    if rate < MIN_SAMPLE_RATE:
        cause = f"is recorded at {rate} Hz, and WORLD needs {MIN_SAMPLE_RATE} Hz to judge voicing"
        raise BadFile(root, cause, f"To upsample it, set features.sample_rate={MIN_SAMPLE_RATE}")
    return min(rate, _HIGHEST_DEFAULT_RATE)


def _analyse(
    corpus: Corpus, labelled: list[_LabelledSong], settings: CorpusSettings
) -> dict[str, Acoustics]:
    world = WorldSettings(corpus.sample_rate, settings.f0_floor, settings.f0_ceil)
    loaders, jobs = {}, {}
    # Analyse the longest songs first, so that no core is left with a long one at the end.
    for song in sorted(labelled, key=lambda song: -song.info.seconds):
        name, audio = song.files.name, song.files.audio
        entry = acoustics.cache_entry(settings.cache, audio, world)
        loaders[name] = functools.partial(acoustics.load, entry, audio, world)
        if loaders[name]() is None:
            jobs[name] = functools.partial(acoustics.extract, entry, audio, world)
    for name, problem in track(run_jobs(jobs, settings.workers), "Analysing audio", len(jobs)):
        if problem:
            corpus.excluded[name] = problem
    return {name: found for name, load in loaders.items() if (found := load())}


def _finish_songs(
    corpus: Corpus, labelled: list[_LabelledSong], analysed: dict[str, Acoustics], root: Path
) -> None:
    if not analysed:
        return
    bandwidth = statistics.median_high(features.bandwidth for features in analysed.values())
    if bandwidth < checks.NARROW * corpus.sample_rate / 2:
        cause = f"has a bandwidth of {bandwidth / 1000:.1f} kHz, as if upsampled"
        corpus.warnings.append(Problem(root, cause, "A lower features.sample_rate would do"))
    for info, files, labels, repairs in labelled:
        features = analysed.get(files.name)
        if features is None:
            continue
        with _excluding(corpus, files.name, repairs):
            repairs += checks.check_recording(files, info, features, corpus.sample_rate, bandwidth)
            f0 = features.read(0, features.frames).f0
            labels, shifted = checks.fit_start(files, labels, f0)
            labels, trimmed = checks.fit_length(files, labels, info.seconds)
            labels, tuned = checks.fit_pitch(files, labels, f0)
            streams = features.read(0, labels[-1].end_frame)
            phrases, screened = checks.usable_phrases(files, labels, streams)
            corpus.songs[files.name] = Song(files, labels, features, phrases)
            corpus.warnings += repairs + shifted + trimmed + tuned + screened
