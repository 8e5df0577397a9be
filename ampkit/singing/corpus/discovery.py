"""Finding a corpus's files and pairing them by name, in any folder or in nnsvs's data/ layout."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ampkit.audio.io import SUFFIXES as AUDIO_SUFFIXES
from ampkit.errors import BadFile, Problem
from ampkit.io import content_lines, is_litter, plain_name, read_text, unquote
from ampkit.singing.score import SUFFIXES as SCORE_SUFFIXES

_LAST_WORD = re.compile(r"[ _.\-][^ _.\-]*$")
_SUNG_WORDS = ("song", "vocal", "vocals", "voice")

TRAIN, HELD_OUT = "train_no_dev", ("dev", "eval")
_ALIGNED, _WRITTEN = "label_phone_align", "label_phone_score"


@dataclass(frozen=True)
class SongFiles:
    """The files of one song."""

    name: str
    audio: Path
    labels: Path
    score: Path | None
    # Other label files that match equally well, as in labels/full and labels/mono.
    other_labels: tuple[Path, ...] = ()
    # A label file with the same full contexts, but with the score's times.
    written: Path | None = None


@dataclass
class Pairing:
    """The songs that were found in a folder, and the files that were left over."""

    songs: list[SongFiles] = field(default_factory=list)
    # Why each incomplete song could not be paired, by its name.
    incomplete: dict[str, Problem] = field(default_factory=dict)
    spare: list[Path] = field(default_factory=list)  # Extra audio files of paired songs.
    valid: list[str] = field(default_factory=list)  # Songs that the corpus itself holds out.


def find_songs(root: Path, skip_folder: str | None = None) -> Pairing:
    """Pair `x.lab` with `x.wav`, or else with audio of one more word, such as `x_song.wav`.

    Where a name is used in several folders, the nearest files go together. Folders that are called
    `skip_folder` are not read.
    """
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise BadFile(root, cause, "Set data.root to the folder that holds the recordings")
    files = sorted(path for path in _walk(root) if path.parent.name != skip_folder)
    labels, audio = _by_name(files, [".lab"]), _by_name(files, AUDIO_SUFFIXES)
    scores = _by_name(files, SCORE_SUFFIXES)
    if not labels:
        count = sum(map(len, audio.values()))
        remedy = "Each song needs audio, a .lab file and a score of one name"
        if not count:
            raise BadFile(root, "holds no songs", remedy)
        cause = f"holds {count} audio files and no .lab files"
        raise BadFile(root, cause, f"{remedy}. For speech, set recipe=tacotron2")
    worded: dict[str, list[Path]] = defaultdict(list)
    for key in sorted(audio.keys() - labels.keys(), key=lambda k: (not k.endswith(_SUNG_WORDS), k)):
        stem = _LAST_WORD.sub("", key)
        if stem in labels and stem not in audio:
            worded[stem] += audio.pop(key)
    pairing = Pairing()
    for key, paths in labels.items():
        _pair(pairing, root, paths, audio.pop(key, worded[key]), scores.get(key, []))
    for paths in audio.values():
        for path in paths:
            problem = Problem(path, "has no labels", f"Add {path.stem}.lab to train on it")
            pairing.incomplete[_name(path, root, unique=len(paths) == 1)] = problem
    pairing.songs.sort(key=lambda song: song.name)
    return pairing


def find_prepared(root: Path, encoding: str | None) -> Pairing | None:
    """Pair the files in an nnsvs recipe's data/ folder. Return None if `root` is not one.

    Only acoustic/ is read, since timelag/ and duration/ are made from it. list/ gives the split.
    """
    candidates = (root / "data" / "acoustic", root / "acoustic", root)
    folder = next((x for x in candidates if (x / _ALIGNED).is_dir() and (x / "wav").is_dir()), None)
    if folder is None:
        return None
    pairing, lists = find_songs(folder, _WRITTEN), folder.parent / "list"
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


def _pair(
    pairing: Pairing, root: Path, labels: list[Path], takes: list[Path], scores: list[Path]
) -> None:
    """Pair the files of one name."""
    claims, failed = defaultdict(list), {}
    label_near, take_near, score_near = (_Candidates(x).nearest for x in (labels, takes, scores))
    for path in labels:
        near = [take for take in take_near(path) if path in label_near(take)]
        if len({take.parent for take in near}) > 1:
            cause = f"could go with {near[0]} or with {near[1]}"
            failed[path] = Problem(path, cause, "Move one of them out of data.root")
        elif near:
            claims[near[0]].append(path)
        else:
            failed[path] = Problem(path, "has no audio", f"Add {path.stem}.wav, or remove it")
    unique = len(claims) + len(failed) == 1
    for take, (first, *others) in claims.items():
        score = next(iter(score_near(first)), None)
        name = _name(first, root, unique=unique)
        pairing.songs.append(SongFiles(name, take, first, score, tuple(others)))
    for path, problem in failed.items():
        pairing.incomplete[_name(path, root, unique=unique)] = problem
    pairing.spare += [take for take in takes if claims and take not in claims]


def _walk(root: Path) -> Iterator[Path]:
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        visited.add(Path(folder).resolve())
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not is_litter(name)
            and Path(folder, name).resolve() not in visited
            and not Path(folder, name, "checkpoints", "last.pt").exists()  # Skip run folders.
        ]
        yield from (Path(folder, name) for name in names if not is_litter(name))


def _by_name(files: list[Path], suffixes: Sequence[str]) -> dict[str, list[Path]]:
    """Group the files with these suffixes by stem, the earlier suffixes first."""
    found = defaultdict(list)
    for suffix in suffixes:
        for path in files:
            if path.suffix.lower() == suffix:
                found[plain_name(path.stem).casefold()].append(path)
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
