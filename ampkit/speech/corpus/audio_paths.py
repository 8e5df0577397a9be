"""Finding the audio that an id or a path in a list stands for."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

from ampkit.audio.io import READABLE, SUFFIXES
from ampkit.data.files import files_under
from ampkit.data.index import watch_folder
from ampkit.errors import BadFile
from ampkit.io import is_litter, plain_name
from ampkit.speech.corpus.manifest import Entry, Manifest

_AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips")
_KALDI_DEPTH = 2  # Paths in data/train/wav.scp are relative to the folder two levels up.
_RANKS = {suffix: rank for rank, suffix in enumerate(SUFFIXES)}

_Place = tuple[Path, tuple[str, ...]]  # A folder, and a path to try from there.


class AudioFinder:
    """Finds the audio files of a manifest, even one that was written on another system.

    It searches near `folder`, which holds the list, or only under `audio` if that is given. If
    several folders have lists, `group` names the subfolder of `audio` to search.
    """

    def __init__(self, manifest: Manifest, folder: Path, audio: Path | None, group: str) -> None:
        self._manifest, self._folder, self._audio = manifest, folder, audio and audio / group
        self._grouped = bool(group)
        self._subfolders = functools.cache(_subfolders)
        self._audio_in = functools.cache(lambda path: _by_stem(visible_paths(path)))

    def find(self, entry: Entry) -> Path:
        if isinstance(entry.audio, Path):
            return entry.audio
        written = written_path(entry)
        if not written.name:
            raise BadFile(entry.file, "names no audio", "Begin the line with its id", entry.line)
        # A path from another machine, or from another working folder, is right only at its end.
        foreign = self._manifest.foreign_paths or bool(PureWindowsPath(written).anchor)
        found_folder = False
        places = self._places(written)
        if entry.speaker and len(written.parts) == 1:  # It may be in its speaker's folder.
            places += [(base, (entry.speaker, *parts)) for base, parts in places]
        for base, parts in places:
            folder = self._descend(base, parts[:-1])
            found = self._file_in(folder, parts[-1])
            if found:
                return found
            found_folder = found_folder or (len(parts) > 1 and bool(self._audio_in(folder)))
        # If the clip's folder is here, a file of its name in another folder is some other clip.
        may_have_moved = foreign and not (self._audio or found_folder)
        found = self._moved(written) if may_have_moved else None
        if not found:
            raise BadFile(entry.file, f"{written} is missing", self._remedy(written), entry.line)
        return found

    def _places(self, written: PurePosixPath) -> list[_Place]:
        parts = Path(written).parts
        if self._audio:
            # Try the longest end of the path first, so that speakers' folders are respected.
            return [(self._audio, parts[skipped:]) for skipped in range(len(parts))]
        places = [(self._folder, parts), *((self._folder / x, parts) for x in self._usual_folders)]
        # Also search the parent folders, since lists are often kept in a folder of their own.
        if len(parts) > 1:
            places += [(above, parts) for above in self._folder.parents[:_KALDI_DEPTH]]
        return places

    def _moved(self, written: PurePosixPath) -> Path | None:
        """Find a clip by the last folders of its path, or by its name if no other clip has it."""
        bases = [self._folder, *(self._folder / name for name in self._usual_folders)]
        bases += self._folder.parents[:_KALDI_DEPTH]
        folders = written.parent.parts
        for skipped, base in itertools.product(range(1, len(folders)), bases):
            folder = self._descend(base, folders[skipped:])
            if self._audio_in(folder):
                return self._file_in(folder, written.name)
        stems, listed_folders = self._listed
        stem = folded(stem_of(written))
        alike = self._nearby.get(stem, [])
        if len(alike) != 1 or stems[stem] != 1:
            return None
        folder_name = alike[0].parent.name
        is_anothers = folder_name in listed_folders and folder_name != written.parent.name
        return None if is_anothers else alike[0]

    def _descend(self, base: Path, folders: tuple[str, ...]) -> Path:
        for name in folders:
            alike = self._subfolders(base).get(folded(name), [])
            base = alike[0] if len(alike) == 1 else base / name
        return base

    def _file_in(self, folder: Path, name: str) -> Path | None:
        audio, stem = self._audio_in(folder), stem_of(PurePosixPath(name))
        # An id may itself end like audio, as talk.mp4 does for talk.mp4.wav.
        files = [*audio.get(folded(stem), []), *audio.get(folded(name), [])]

        def preference(path: Path) -> tuple[bool, bool, bool, int]:
            # A file that cannot be read gives way to its converted copy.
            unreadable = path.suffix.lower() not in READABLE
            return unreadable, folded(path.name) != folded(name), path.stem != stem, _rank(path)

        return min(files, key=preference, default=None)

    def _remedy(self, written: PurePosixPath) -> str:
        stem = folded(stem_of(written))
        if stem not in self._nearby:
            return "Add the file, or set data.audio to the folder that holds the clips"
        in_folder = self._nearby_by_folder.get((written.parent.name, stem))
        found = max(in_folder or self._nearby[stem][:1], key=lambda x: _shared_folders(x, written))
        if self._grouped:
            return f"There is {found}: write its path in the list"
        folder = found.parents[_shared_folders(found, written)]
        return f"It is in {folder}: set data.audio to that folder"

    @functools.cached_property
    def _usual_folders(self) -> list[str]:
        """The names of the folders beside the list in which audio is usually kept."""
        present = self._subfolders(self._folder)
        return [path.name for name in _AUDIO_FOLDERS for path in present.get(name, [])]

    @functools.cached_property
    def _listed(self) -> tuple[Counter[str], set[str]]:
        """How many of the manifest's paths have each stem, and the names of their folders."""
        paths = set(map(written_path, self._manifest.entries))
        return Counter(folded(stem_of(x)) for x in paths), {x.parent.name for x in paths}

    @functools.cached_property
    def _nearby(self) -> dict[str, list[Path]]:
        return _by_stem(best_audio(files_under(self._folder)))

    @functools.cached_property
    def _nearby_by_folder(self) -> dict[tuple[str, str], list[Path]]:
        found = defaultdict(list)
        for stem, paths in self._nearby.items():
            for path in paths:
                found[path.parent.name, stem].append(path)
        return found


def written_path(entry: Entry) -> PurePosixPath:
    return PurePosixPath(plain_name(str(entry.audio).replace("\\", "/")))


def stem_of(written: PurePosixPath) -> str:
    """Return a path's name without its audio suffix. An id keeps any other dots that it has."""
    return written.stem if is_audio(written) else written.name


def is_audio(path: Path | PurePosixPath) -> bool:
    return path.suffix.lower() in _RANKS


def best_audio(files: Iterable[Path]) -> list[Path]:
    """Return the audio among `files`. Of one that is in several formats, keep the preferred."""
    formats = defaultdict(list)
    for path in filter(is_audio, files):
        formats[path.with_suffix("")].append(path)
    return [min(paths, key=_rank) for paths in formats.values()]


def visible_paths(folder: Path) -> list[Path]:
    """Return what a folder holds, in order, or nothing if there is no such folder to open."""
    watch_folder(folder)
    try:
        return sorted(path for path in folder.iterdir() if not is_litter(path.name))
    except (OSError, ValueError):  # A list may name any path, even one with a NUL in it.
        return []


def folded(name: str) -> str:
    # Ignore case, since a list written on Windows may not match the files' case.
    return plain_name(name).casefold()


def _rank(audio: Path) -> int:
    return _RANKS[audio.suffix.lower()]


def _by_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in filter(is_audio, files):
        found[folded(path.stem)].append(path)
    return found


def _subfolders(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in visible_paths(folder):
        if not is_audio(path) or path.is_dir():
            found[folded(path.name)].append(path)
    return found


def _shared_folders(found: Path, written: PurePosixPath) -> int:
    """Count the trailing folders that the two paths share, such as a speaker's folder."""
    pairs = zip(found.parent.parts[:0:-1], written.parent.parts[::-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
