"""Finding a corpus's files, and pairing them by name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ampkit.audio.io import SUFFIXES as AUDIO_SUFFIXES
from ampkit.errors import BadFile, Problem
from ampkit.singing.score import SUFFIXES as SCORE_SUFFIXES

_LITTER = ("__MACOSX", "$RECYCLE.BIN")
_LAST_WORD = re.compile(r"[ _.\-][^ _.\-]*$")


@dataclass(frozen=True)
class SongFiles:
    name: str
    audio: Path
    labels: Path
    score: Path | None


def find_songs(root: Path) -> tuple[list[SongFiles], dict[str, Problem]]:
    """Return the songs under `root`, and by name those that lack a file.

    `x.lab` goes with `x.wav`, or else with audio named `x` and one more word, such as
    `x_song.wav`. Where a name is used in several folders, the nearest files go together.
    """
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise BadFile(root, cause, "Set data.root to the folder that holds the recordings")
    files = sorted(_walk(root))
    labels, audio = _by_name(files, {".lab"}), _by_name(files, AUDIO_SUFFIXES)
    scores = _by_name(files, SCORE_SUFFIXES)
    if not labels:
        count = sum(map(len, audio.values()))
        cause = f"holds {count} audio files and no .lab files" if count else "holds no songs"
        raise BadFile(root, cause, "Each song needs audio, a .lab file and MusicXML of one name")
    for key in [key for key in audio if key not in labels]:
        # PJS has x_song.wav and x_speech.wav side by side; the second is not for us.
        stem = _LAST_WORD.sub("", key)
        if stem in labels and stem not in audio and not key.endswith("speech"):
            audio[f"{stem}/"] += audio.pop(key)
    songs, problems, used = [], {}, set()
    for key, paths in labels.items():
        takes = audio.get(key) or audio.get(f"{key}/", [])
        for path in paths:
            name = _name(path, root, unique=len(paths) == 1)
            try:
                take = _nearest(path, takes)
                used.update([take] if take else [])
                if take is None:
                    raise BadFile(path, "has no audio", f"Add {path.stem}.wav, or remove it")
                if _nearest(take, paths) != path:
                    raise BadFile(path, f"is a second label for {take}", "Remove one of them")
                songs.append(SongFiles(name, take, path, _nearest(path, scores.get(key, []))))
            except BadFile as error:
                problems[name] = error.problem
                used.update(takes if len(paths) == 1 else [])
    unlabelled = [path for paths in audio.values() for path in paths if path not in used]
    taken = Counter([*map(_key, unlabelled), *labels])
    for path in unlabelled:
        remedy = f"Add {path.stem}.lab to train on it"
        name = _name(path, root, unique=taken[_key(path)] == 1)
        problems[name] = Problem(path, "has no labels", remedy)
    return sorted(songs, key=lambda song: song.name), problems


def _walk(root: Path) -> Iterator[Path]:
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        visited.add(Path(folder).resolve())
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if _wanted(name) and Path(folder, name).resolve() not in visited
        ]
        yield from (Path(folder, name) for name in names if _wanted(name))


def _wanted(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def _key(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem).casefold()


def _by_name(files: list[Path], suffixes: Collection[str]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in files:
        if path.suffix.lower() in suffixes:
            found[_key(path)].append(path)
    return found


def _name(path: Path, root: Path, *, unique: bool) -> str:
    name = path.stem if unique else path.relative_to(root).with_suffix("").as_posix()
    return unicodedata.normalize("NFC", name)


def _nearest(path: Path, candidates: list[Path]) -> Path | None:
    """Pick the candidate that shares most folders with `path`, from the top or by name."""

    def closeness(other: Path) -> tuple[int, int]:
        shared = len(Path(os.path.commonpath([path, other])).parts)
        return shared, len(set(path.parent.parts) & set(other.parent.parts))

    ranked = sorted(candidates, key=closeness, reverse=True)
    if len(ranked) > 1 and closeness(ranked[0]) == closeness(ranked[1]):
        raise BadFile(path, f"could go with {ranked[0]} or with {ranked[1]}", "Remove one of them")
    return ranked[0] if ranked else None
