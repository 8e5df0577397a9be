"""From the id or path in a list to the audio file, whatever system the list was written on."""

import functools
import itertools
import os
from collections import defaultdict
from pathlib import Path, PurePosixPath

from ampkit.audio.io import SUFFIXES
from ampkit.errors import BadFile
from ampkit.io import is_litter, plain_name
from ampkit.speech.corpus.manifest import Entry

_AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips")
_KALDI_DEPTH = 2  # Paths in data/train/wav.scp start from the folder that holds data.


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_litter(path.name))


class AudioFinder:
    """Looks beside the list in `folder`, or only in `audio` if that is given.

    A list that is one `speaker`'s among several looks in that speaker's folder of `audio`.
    """

    def __init__(self, folder: Path, audio: Path | None, speaker: str) -> None:
        self._folder, self._audio = folder, audio and audio / speaker
        self._own_audio = bool(speaker)
        self._contents = functools.cache(_contents)

    @staticmethod
    def stem(written: str) -> str:
        path = PurePosixPath(written)
        return path.stem if path.suffix.lower() in SUFFIXES else path.name

    def find(self, entry: Entry) -> Path:
        if not PurePosixPath(entry.audio).name:
            raise BadFile(entry.file, "names no audio", "Begin the line with its id", entry.line)
        parts = Path(entry.audio).parts
        if self._audio:
            # The longest end of the path that is there, so that speakers' folders still count.
            places = [(self._audio, parts[skipped:]) for skipped in range(len(parts))]
        else:
            places = [(self._folder, (name, *parts)) for name in _AUDIO_FOLDERS]
            places.insert(0, (self._folder, parts))
            if len(parts) > 1:  # Lists are often kept in a folder of their own.
                places += [(above, parts) for above in self._folder.parents[:_KALDI_DEPTH]]
        for base, rest in places:
            if found := self._descend(base, rest):
                return found
        raise BadFile(entry.file, f"{entry.audio} is missing", self._remedy(entry), entry.line)

    def _descend(self, base: Path, parts: tuple[str, ...]) -> Path | None:
        *folders, name = parts
        for part in folders:
            base = self._child(base, part) or base / part
        names = [name] if self.stem(name) != name else [name + suffix for suffix in SUFFIXES]
        return next(filter(None, (self._child(base, each) for each in names)), None)

    def _child(self, folder: Path, name: str) -> Path | None:
        alike = self._contents(folder).get(_folded(name), [])
        return next((path for path in alike if path.name == name), alike[0] if alike else None)

    def _remedy(self, entry: Entry) -> str:
        written = PurePosixPath(entry.audio)
        if not (alike := self._nearby.get(_folded(self.stem(entry.audio)))):
            return "Add the file, or set data.audio to the folder that holds the clips"
        found = max(alike, key=lambda path: _shared_folders(path, written))
        if self._own_audio or not found.name.lower().endswith(written.suffix.lower()):
            return f"There is {found}: write its path in the list"
        folder = found.parents[_shared_folders(found, written)]
        return f"It is in {folder}: set data.audio to that folder"

    @functools.cached_property
    def _nearby(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for folder, _, names in os.walk(self._folder):
            for name in names:
                if name.lower().endswith(SUFFIXES):
                    found[_folded(self.stem(name))].append(Path(folder, name))
        return found


def _shared_folders(found: Path, written: PurePosixPath) -> int:
    """Count the innermost folders that the two have in common, such as a speaker's."""
    pairs = zip(found.parent.parts[:0:-1], written.parent.parts[::-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _contents(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in visible(folder) if os.path.isdir(folder) else []:  # noqa: PTH112
        found[_folded(path.name)].append(path)
    return found


def _folded(name: str) -> str:
    return plain_name(name).casefold()  # Windows ignores case.
