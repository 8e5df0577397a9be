"""Reading, analysing and checking every song of a corpus."""

import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ampkit import limits
from ampkit.audio.analysis import Method, WorldSettings
from ampkit.audio.io import AudioInfo
from ampkit.audio.levels import Levels, measure_levels
from ampkit.audio.world import MIN_SAMPLE_RATE
from ampkit.data import index
from ampkit.data.cache import audio_info, gone_from_cache, run_jobs
from ampkit.data.split import check_names
from ampkit.data.stats import Use, count_symbols
from ampkit.errors import BadFile, NothingUsable, Problem
from ampkit.io import plain_name
from ampkit.report.console import track
from ampkit.singing.corpus import acoustics, checks, unscored
from ampkit.singing.corpus.acoustics import Acoustics
from ampkit.singing.corpus.annotation import Annotator, Draft
from ampkit.singing.corpus.classify import Classification, GivenClasses, classify
from ampkit.singing.corpus.discovery import Pairing, SongFiles, find_prepared, find_songs
from ampkit.singing.corpus.folders import singer_folders
from ampkit.singing.corpus.strays import check_strays
from ampkit.singing.labels import Label
from ampkit.singing.phonemes import SILENCES, UNDEFINED, PhonemeClasses
from ampkit.singing.score import read_recorded_score
from ampkit.singing.score.lyrics import Table
from ampkit.singing.transcripts.transcript import Transcript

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
    analysis: Method
    workers: int
    table: Table = field(default_factory=dict)
    classes: GivenClasses = field(default_factory=GivenClasses)
    notes_from_pitch: bool = True  # If not, a song with no notes is excluded.


@dataclass(frozen=True)
class Song:
    """A song that passed the checks, with its labels repaired."""

    files: SongFiles
    labels: list[Label]  # Full contexts, with sung times and the sung octave.
    acoustics: Acoustics
    phrases: list[range]  # The frames to train on.
    classes: PhonemeClasses  # Those of its corpus.
    transcript: Transcript  # Its labels as they were read, with any notes that no score gave.
    transcribed: bool  # Whether its notes were taken from its pitch.


class _ReadSong(NamedTuple):
    """A song whose labels have been read."""

    files: SongFiles  # As they were found. The draft has the label file that was chosen.
    info: AudioInfo
    draft: Draft
    heard: Acoustics | None = None  # Only a song with no notes is analysed before it is aligned.


class _LabelledSong(NamedTuple):
    """A song whose labels have been aligned with its notes."""

    song: _ReadSong
    labels: list[Label]
    repairs: list[Problem]


@dataclass
class Corpus:
    """The usable songs by name, and what was wrong with the others."""

    classification: Classification
    songs: dict[str, Song] = field(default_factory=dict)
    excluded: dict[str, Problem] = field(default_factory=dict)
    # Problems of the songs that are still used.
    warnings: list[Problem] = field(default_factory=list)
    phonemes: Counter[str] = field(default_factory=Counter)
    sample_rate: int = 0
    valid: list[str] = field(default_factory=list)  # Songs that the corpus itself holds out.
    remarks: list[str] = field(default_factory=list)  # How the folder was understood.


def read_corpus(settings: CorpusSettings) -> Corpus:
    """Read, analyse and check the songs. One that cannot be repaired is excluded by name."""
    root, encoding = settings.root, settings.encoding
    pairing = find_prepared(root, encoding) or find_songs(root, encoding)
    corpus, labelled = _label_songs(pairing, settings)
    if labelled:
        waiting = [x.song for x in labelled if not x.song.heard]
        analysed = _analyse(waiting, corpus.sample_rate, settings, corpus.excluded)
        analysed |= {x.song.files.name: x.song.heard for x in labelled if x.song.heard}
        _finish_songs(corpus, labelled, analysed, settings.root)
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


def _label_songs(pairing: Pairing, settings: CorpusSettings) -> tuple[Corpus, list[_LabelledSong]]:
    """Read every song's labels, class their phonemes, and then align each song with its notes."""
    annotator = Annotator(settings.cache, settings.encoding, settings.table)
    songs = _read_songs(pairing, annotator, settings)
    refused, strays = _refuse_unscored(songs, pairing, settings)
    excluded = pairing.incomplete | refused
    songs = [song for song in songs if song.files.name not in refused]
    rate = (settings.sample_rate or _commonest_rate(songs, settings.root)) if songs else 0
    songs = list(_hear_unscored(songs, rate, settings, excluded))
    phonemes = (label.phoneme for song in songs for label in song.draft.transcript.labels)
    evidence = [song.draft.evidence for song in songs]
    classification = classify(phonemes, evidence, settings.table, settings.classes)
    corpus = Corpus(classification, excluded=excluded, valid=pairing.valid, remarks=pairing.remarks)
    corpus.sample_rate, corpus.warnings = rate, [*_pairing_warnings(pairing), *strays]
    labelled = []
    for song in track(songs, "Aligning", len(songs), warm_up=1):
        files, info, draft, heard = song
        with _excluding(excluded, draft.files), _with_other_flaws(draft.files, settings):
            if heard:
                draft, heard = unscored.with_notes(draft, heard, classification.classes)
            used, labels, repairs = annotator.annotate(draft, classification.classes)
            repairs = [*_choice(files, used.files), *repairs]
            labelled.append(_LabelledSong(_ReadSong(files, info, used, heard), labels, repairs))
    return corpus, labelled


def _read_songs(
    pairing: Pairing, annotator: Annotator, settings: CorpusSettings
) -> list[_ReadSong]:
    found, excluded, songs = pairing.songs, pairing.incomplete, []
    names = [*(files.name for files in found), *excluded]
    unwanted = check_names("data.exclude", settings.exclude, names)
    # Leave the first song out of each time estimate: it is slow, since it imports libraries.
    for files in track(found, "Reading labels", len(found), warm_up=1):
        with _excluding(excluded, files):
            if files.name in unwanted:
                raise listed_in_exclude(files.audio)
            with _with_other_flaws(files, settings):
                info = audio_info(files.audio)
                limits.check_seconds(files.audio, info.seconds, "Split it into songs")
                songs.append(_ReadSong(files, info, annotator.read(files, info.seconds)))
    return songs


def _refuse_unscored(
    songs: Sequence[_ReadSong], pairing: Pairing, settings: CorpusSettings
) -> tuple[dict[str, Problem], list[Problem]]:
    """Return why some songs with no notes may not take them from their pitch, and warnings."""
    bare = [song.draft.files for song in songs if not song.draft.has_notes]
    if settings.notes_from_pitch:
        return check_strays(pairing, bare)
    cause = "has phonemes but no notes or score, and this run began without such songs"
    remedy = "To take their notes from their pitch, start another run with init_from"
    return {x.name: x.located(Problem(x.labels, cause, remedy)) for x in bare}, []


def _hear_unscored(
    songs: Sequence[_ReadSong], rate: int, settings: CorpusSettings, excluded: dict[str, Problem]
) -> Iterator[_ReadSong]:
    """Analyse the songs that have no notes, since only their sound can class their phonemes."""
    analysed = _analyse([x for x in songs if not x.draft.has_notes], rate, settings, excluded)
    for song in songs:
        draft, heard = song.draft, analysed.get(song.files.name)
        if heard:
            with _excluding(excluded, draft.files, draft.transcript.problems):
                yield song._replace(draft=unscored.with_evidence(draft, heard), heard=heard)
        elif draft.has_notes:
            yield song


def _pairing_warnings(pairing: Pairing) -> Iterator[Problem]:
    if pairing.spare:
        cause = f"is one of {len(pairing.spare)} spare audio files of songs that have another"
        yield Problem(pairing.spare[0], cause, "They are not used")
    renamed = [x for x in pairing.songs if plain_name(x.audio.stem) != plain_name(x.stem)]
    if renamed:
        first = renamed[0]
        cause = f"is one of {len(renamed)} audio files whose names differ from their labels'"
        labels = f"the row {first.stem}" if first.row else first.labels.name
        yield Problem(first.audio, cause, f"It is paired with {labels}, and the others likewise")


def _choice(found: SongFiles, used: SongFiles) -> Iterator[Problem]:
    """Say which labels were used, if there were several. A list's other copies are no surprise."""
    rivals = [x for x in (found, *found.alternatives) if not used.row or x.labels == used.labels]
    if len(rivals) > 1:
        cause = (
            f"is one of {len(rivals)} {'rows' if used.row else 'label files'} for {used.audio.name}"
        )
        yield Problem(used.labels, cause, "This one is used")


@contextmanager
def _excluding(
    excluded: dict[str, Problem], files: SongFiles, warnings: Sequence[Problem] = ()
) -> Iterator[None]:
    """Exclude the song if the block raises `BadFile`, and report its `warnings` with the error."""
    try:
        yield
    except BadFile as error:
        others = (replace(x, remedy="Fix this too") for problem in warnings for x in problem.each())
        excluded[files.name] = files.located(Problem.joined(error.problem, *others))


@contextmanager
def _with_other_flaws(files: SongFiles, settings: CorpusSettings) -> Iterator[None]:
    """If one of a song's files is flawed, read the others too, and report every error."""
    try:
        yield
    except BadFile as error:
        flaws = [error.problem]
        for path in (files.audio, files.labels, files.score):
            if path and path != error.problem.file:
                flaws += _file_problems(path, files, settings)
        raise BadFile.of(*flaws) from error


def _file_problems(path: Path, files: SongFiles, settings: CorpusSettings) -> list[Problem]:
    try:
        if path == files.audio:
            levels = index.fact(path, "whole levels", lambda: astuple(measure_levels(path)))
            return Levels(*levels).flaws(path)
        if path == files.score:
            return read_recorded_score(path, settings.encoding)[1]
        files.read(settings.encoding)
    except BadFile as error:
        return [error.problem]
    return []


def _phoneme_uses(corpus: Corpus) -> Iterator[Use]:
    for song in corpus.songs.values():
        for label in song.transcript.labels:
            if label.phoneme != UNDEFINED and label.phoneme not in SILENCES:
                yield song.files.labels, label.line, [label.phoneme]


def _commonest_rate(songs: Sequence[_ReadSong], root: Path) -> int:
    rate = max(statistics.multimode(song.info.sample_rate for song in songs))
    if rate < MIN_SAMPLE_RATE:
        cause = f"is recorded at {rate} Hz, and WORLD needs {MIN_SAMPLE_RATE} Hz to judge voicing"
        raise BadFile(root, cause, f"To upsample it, set features.sample_rate={MIN_SAMPLE_RATE}")
    return min(rate, _HIGHEST_DEFAULT_RATE)


def _analyse(
    songs: Sequence[_ReadSong], rate: int, settings: CorpusSettings, excluded: dict[str, Problem]
) -> dict[str, Acoustics]:
    world = WorldSettings(rate, settings.f0_floor, settings.f0_ceil, settings.analysis)
    places, jobs = {}, {}
    # Analyse the longest songs first, so that no core is left with a long one at the end.
    for song in sorted(songs, key=lambda song: -song.info.seconds):
        name, audio = song.draft.files.name, song.draft.files.audio
        entry = acoustics.cache_entry(settings.cache, audio, world)
        problem = index.recall_flaw(audio, entry.name)
        if problem:
            excluded[name] = problem
            continue
        places[name] = entry, audio
        if acoustics.load(entry, audio, world) is None:
            jobs[name] = functools.partial(acoustics.extract, entry, audio, world)
    for name, problem in track(run_jobs(jobs, settings.workers), "Analysing audio", len(jobs)):
        if problem:
            entry, audio = places.pop(name)
            index.learn_flaw(audio, entry.name, problem)
            excluded[name] = problem
    loaded = {}
    for name, (entry, audio) in places.items():
        features = acoustics.load(entry, audio, world)
        if features is None:
            raise gone_from_cache(entry)
        loaded[name] = features
    return loaded


def _finish_songs(
    corpus: Corpus, labelled: list[_LabelledSong], analysed: dict[str, Acoustics], root: Path
) -> None:
    if not analysed:
        return
    bandwidth = statistics.median_high(features.bandwidth for features in analysed.values())
    if bandwidth < checks.NARROW * corpus.sample_rate / 2:
        cause = f"has a bandwidth of {bandwidth / 1000:.1f} kHz, as if upsampled"
        corpus.warnings.append(Problem(root, cause, "A lower features.sample_rate would do"))
    # A folder may be a singer who was recorded at a lower rate. singers.py judges that later.
    files_of = {song.draft.files.name: song.draft.files for song, _, _ in labelled}
    in_folder = defaultdict(list)
    for name, each in analysed.items():
        in_folder[tuple(singer_folders(files_of[name], root))].append(each.bandwidth)
    classes = corpus.classification.classes
    for song in labelled:
        (_, info, draft, heard), labels, repairs = song
        files, transcribed = draft.files, heard is not None
        features = analysed.get(files.name)
        if features is None:
            continue
        with _excluding(corpus.excluded, files, repairs):
            peers = in_folder[tuple(singer_folders(files, root))]
            usual = min(bandwidth, statistics.median_high(peers))
            repairs += checks.check_recording(files, info, features, corpus.sample_rate, usual)
            f0 = features.read(0, features.frames).f0
            # Notes that are taken from the pitch are at its time and in its key already.
            labels, shifted = (
                (labels, []) if transcribed else checks.fit_start(files, labels, f0, classes.vowels)
            )
            labels, trimmed = checks.fit_length(files, labels, info.seconds, classes)
            labels, tuned = (labels, []) if transcribed else checks.fit_pitch(files, labels, f0)
            tuned += checks.check_ceiling(files, labels, features.settings.f0_ceil)
            streams = features.read(0, labels[-1].end_frame)
            phrases, screened = checks.usable_phrases(files, labels, streams, classes.vowels)
            corpus.songs[files.name] = Song(
                files, labels, features, phrases, classes, draft.transcript, transcribed
            )
            corpus.warnings += map(files.located, repairs + shifted + trimmed + tuned + screened)
