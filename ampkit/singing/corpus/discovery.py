"""Finding a corpus's files and pairing them by name, in any folder or in nnsvs's data/ layout."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ampkit.audio.io import SUFFIXES as AUDIO_SUFFIXES
from ampkit.data.files import files_under
from ampkit.data.index import watch_folder, watch_kind
from ampkit.errors import BadFile, Problem, some_of
from ampkit.io import content_lines, plain_name, read_text, unquote
from ampkit.singing.score import OTHER_SUFFIXES
from ampkit.singing.score import SUFFIXES as SCORE_SUFFIXES
from ampkit.singing.transcripts import FORMATS, HTS, ListFormat, SongFormat, format_of
from ampkit.singing.transcripts.transcript import Row, Transcript

_LAST_WORD = re.compile(r"[ _.\-][^ _.\-]*$")
_SUNG_WORDS = ("song", "vocal", "vocals", "voice")

TRAIN, HELD_OUT = "train_no_dev", ("dev", "eval")
_ALIGNED, _WRITTEN = "label_phone_align", "label_phone_score"
_SEGMENT_NUMBER = re.compile(r"[ _#-]\d+$|(?<=\b\d{4})\d{6}$")
_HELD_OUT_LIST = re.compile(r"(test|valid|dev|eval)(set)?\.txt", re.IGNORECASE)


@dataclass(frozen=True)
class SongFiles:
    """The files of one song."""

    name: str
    audio: Path
    labels: Path
    score: Path | None
    # The song with other label files that match equally well, as in labels/full and labels/mono.
    alternatives: tuple["SongFiles", ...] = ()
    # A label file with the same full contexts, but with the score's times.
    written: Path | None = None
    format: SongFormat | ListFormat = HTS
    row: Row | None = None  # The song's row, if `labels` is a list of many songs.

    @property
    def stem(self) -> str:
        """The name under which the labels know the song."""
        return _row_path(self.labels, self.row).stem

    def read(self, encoding: str | None) -> Transcript:
        if isinstance(self.format, SongFormat):
            return self.format.read(self.labels, encoding)
        assert self.row is not None
        return self.row.read()

    def located(self, problem: Problem) -> Problem:
        """Add the song's line to problems of a list, whose name does not tell the song."""
        line = self.row.line if self.row else None
        each = problem.each()
        return Problem.joined(
            *(replace(x, line=x.line or line) if x.file == self.labels else x for x in each)
        )


class _Source(NamedTuple):
    """Where one recording's labels are."""

    path: Path
    format: SongFormat | ListFormat
    row: Row | None = None

    @property
    def place(self) -> Path:
        return _row_path(self.path, self.row)

    def problem(self, cause: str, remedy: str) -> Problem:
        if self.row is None:
            return Problem(self.path, cause, remedy)
        return Problem(self.path, f"{self.row.name[:80]!r} {cause}", remedy, self.row.line)


@dataclass
class Pairing:
    """The songs that were found in a folder, and the files that were left over."""

    songs: list[SongFiles] = field(default_factory=list)
    # Why each incomplete song could not be paired, by its name.
    incomplete: dict[str, Problem] = field(default_factory=dict)
    spare: list[Path] = field(default_factory=list)  # Extra audio files of paired songs.
    valid: list[str] = field(default_factory=list)  # Songs that the corpus itself holds out.
    remarks: list[str] = field(default_factory=list)  # How the folder was understood.
    files: list[Path] = field(default_factory=list)  # Every file in the folder.


def find_songs(root: Path, encoding: str | None = None, skip_folder: str | None = None) -> Pairing:
    """Pair labels for `x` with `x.wav`, or else with audio of one more word, such as `x_song.wav`.

    Where a name is used in several folders, the nearest files go together. Folders that are called
    `skip_folder` are not read.
    """
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise BadFile(root, cause, "Set data.root to the folder that holds the recordings")
    files = sorted(path for path in files_under(root) if path.parent.name != skip_folder)
    # A score that cannot be read is paired too, so that its message can say how to convert it.
    scores = _by_name(files, (*SCORE_SUFFIXES, *OTHER_SUFFIXES))
    audio = _by_name(files, AUDIO_SUFFIXES)
    labels, broken = _find_labels(files, encoding)
    if not labels:
        raise BadFile.of(*broken) if broken else _no_labels(root, audio, scores)
    worded: dict[str, list[Path]] = defaultdict(list)
    for key in sorted(audio.keys() - labels.keys(), key=lambda k: (not k.endswith(_SUNG_WORDS), k)):
        stem = _LAST_WORD.sub("", key)
        if stem in labels and stem not in audio:
            worded[stem] += audio.pop(key)
    pairing = Pairing(incomplete={_name(x.file, root, unique=False): x for x in broken})
    pairing.files = files
    for key, sources in labels.items():
        _pair(pairing, root, sources, audio.pop(key, worded[key]), scores.get(key, []))
    for paths in audio.values():
        for path in paths:
            # The audio of a list that cannot be read is covered by that list's problem.
            if not any(path.is_relative_to(problem.file.parent) for problem in broken):
                remedy = f"Add {path.stem}.lab, or labels of another format, to train on it"
                name = _name(path, root, unique=len(paths) == 1)
                pairing.incomplete[name] = Problem(path, "has no labels", remedy)
    pairing.songs.sort(key=lambda song: song.name)
    _follow_lists(pairing)
    return pairing


def find_prepared(root: Path, encoding: str | None) -> Pairing | None:
    """Pair the files in an nnsvs recipe's data/ folder. Return None if `root` is not one.

    Only acoustic/ is read, since timelag/ and duration/ are made from it. list/ gives the split.
    """
    candidates = (root / "data" / "acoustic", root / "acoustic", root)
    for candidate in candidates:
        watch_kind(candidate / _ALIGNED)
        watch_kind(candidate / "wav")
    folder = next((x for x in candidates if (x / _ALIGNED).is_dir() and (x / "wav").is_dir()), None)
    if folder is None:
        return None
    pairing, lists = find_songs(folder, encoding, _WRITTEN), folder.parent / "list"
    watch_folder(lists)
    listed = {
        name: {plain_name(unquote(line)) for _, line in content_lines(read_text(path, encoding))}
        for name in (TRAIN, *HELD_OUT)
        if (path := lists / f"{name}.list").is_file()
    }
    songs, pairing.songs = pairing.songs, []
    for song in songs:
        written = folder / _WRITTEN / song.labels.name
        if TRAIN in listed and not any(song.name in names for names in listed.values()):
            cause, remedy = f"is in no list in {lists}", f"Add it to {TRAIN}.list to train on it"
            pairing.incomplete[song.name] = Problem(song.labels, cause, remedy)
            continue
        pairing.songs.append(replace(song, written=written if written.is_file() else None))
        if any(song.name in listed.get(name, ()) for name in HELD_OUT):
            pairing.valid.append(song.name)
    return pairing


def _find_labels(
    files: Sequence[Path], encoding: str | None
) -> tuple[dict[str, list[_Source]], list[Problem]]:
    """Return the labels for each name, the best first, and why any list cannot be read."""
    recognised = ((path, format_of(path)) for path in files)
    formats = {path: kind for path, kind in recognised if kind}
    labels, broken = defaultdict(list), []
    # Opencpop's train.txt and test.txt repeat the rows of its transcriptions.txt.
    order = sorted(formats, key=lambda x: (FORMATS.index(formats[x]), x.stem != "transcriptions"))
    for path in order:
        kind = formats[path]
        try:
            rows = list(kind.read(path, encoding)) if isinstance(kind, ListFormat) else [None]
            if not rows:
                raise BadFile(path, "has no rows", "Add a row for each recording")
        except BadFile as error:
            broken.append(error.problem)
            continue
        for row in rows:
            source = _Source(path, kind, row)
            labels[_key(source.place)].append(source)
    return dict(labels), broken


def _no_labels(root: Path, audio: dict[str, list[Path]], scores: dict[str, list[Path]]) -> BadFile:
    count = sum(map(len, audio.values()))
    remedy = (
        "Each song needs audio, notes, and its phonemes' times in a .lab file, a TextGrid, "
        "Audacity's .txt, or a row of DiffSinger's or Opencpop's transcriptions"
    )
    if not count:
        return BadFile(root, "holds no songs", remedy)
    if scores:
        return BadFile(root, f"holds {count} audio files and scores, but no phoneme labels", remedy)
    cause = f"holds {count} audio files and no phoneme labels"
    return BadFile(root, cause, f"{remedy}. For speech, set recipe=tacotron2")


def _pair(
    pairing: Pairing, root: Path, labels: list[_Source], takes: list[Path], scores: list[Path]
) -> None:
    """Pair the files of one name."""
    claims, failed = defaultdict(list), dict[Path, Problem]()
    take_near, score_near = _Candidates(takes).nearest, _Candidates(scores).nearest
    # Labels compete for audio only within a format, since an aligner's words lie beside the audio
    # as x.lab, while its phonemes are in another folder.
    rivals = {kind: _Candidates([x.place for x in labels if x.format == kind]) for kind in FORMATS}
    for source in labels:
        place = source.place
        near = [take for take in take_near(place) if place in rivals[source.format].nearest(take)]
        if len({take.parent for take in near}) > 1:
            cause = f"could go with {near[0]} or with {near[1]}"
            failed.setdefault(place, source.problem(cause, "Move one of them out of data.root"))
        elif near:
            claims[near[0]].append(source)
        else:
            remedy = f"Add {place.stem}.wav, or remove it"
            failed.setdefault(place, source.problem("has no audio", remedy))
    unique = len(claims) + len(failed) == 1
    for take, sources in claims.items():
        score = next(iter(score_near(sources[0].place)), None)
        name = _name(sources[0].place, root, unique=unique)
        first, *others = (
            SongFiles(name, take, x.path, score, format=x.format, row=x.row) for x in sources
        )
        pairing.songs.append(replace(first, alternatives=tuple(others)))
    for place, problem in failed.items():
        pairing.incomplete[_name(place, root, unique=unique)] = problem
    pairing.spare += [take for take in takes if claims and take not in claims]


def _follow_lists(pairing: Pairing) -> None:
    """Hold out the rows of a test.txt, and drop whole songs that a list gives as segments too."""
    for song in pairing.songs:
        if any(
            x.row and _HELD_OUT_LIST.fullmatch(x.labels.name) for x in (song, *song.alternatives)
        ):
            pairing.valid.append(song.name)
    if pairing.valid:
        pairing.remarks.append(f"{len(pairing.valid)} rows of its test list are held out")
    divided = {song_of(song.name) for song in pairing.songs if song.row}
    whole = {song.name for song in pairing.songs if not song.row and song.name in divided}
    if whole:
        pairing.songs = [song for song in pairing.songs if song.name not in whole]
        pairing.remarks.append(
            f"Whole songs are not used beside their segments: {some_of(sorted(whole))}"
        )


def song_of(segment: str) -> str:
    """Name the song that a segment is cut from: 2001 for 2001000001, or `a` for a_03."""
    return _SEGMENT_NUMBER.sub("", segment)


def _row_path(path: Path, row: Row | None) -> Path:
    """Return where a row's labels would be as a file of their own, which is how they are paired."""
    if row is None:
        return path
    name = PurePosixPath(row.name.replace("\\", "/"))
    stem = name.stem if name.suffix.lower() in AUDIO_SUFFIXES else name.name
    folders = [] if name.is_absolute() else [x for x in name.parent.parts if x != ".."]
    return path.parent.joinpath(*folders, f"{stem or f'line {row.line}'}.lab")


def _key(path: Path) -> str:
    return plain_name(path.stem).casefold()


def _by_name(files: list[Path], suffixes: Sequence[str]) -> dict[str, list[Path]]:
    """Group the files with these suffixes by stem, the earlier suffixes first."""
    found = defaultdict(list)
    for suffix in suffixes:
        for path in files:
            if path.suffix.lower() == suffix:
                found[_key(path)].append(path)
    return dict(found)


def _name(path: Path, root: Path, *, unique: bool) -> str:
    name = path.stem if unique else path.relative_to(root).with_suffix("").as_posix()
    return plain_name(name)


class _Candidates:
    """Files of one name, indexed by every folder that they are in."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._under: dict[Path, list[tuple[Path, set[str]]]] = defaultdict(list)
        for path in paths:
            for folder in path.parents:
                self._under[folder].append((path, set(path.parent.parts)))

    def nearest(self, path: Path) -> list[Path]:
        """Return the files with the deepest common folder with `path`, then most shared names."""
        near = next((self._under[x] for x in path.parents if x in self._under), [])
        own = set(path.parent.parts)
        best = max((len(own & names) for _, names in near), default=0)
        return [other for other, names in near if len(own & names) == best]
