"""Finding a corpus's transcript lists, and the audio file that each line names."""

import functools
import itertools
import logging
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from ampkit.audio.io import SUFFIXES
from ampkit.errors import BadFile, Problem
from ampkit.io import is_litter, plain_name
from ampkit.speech.corpus.manifest import Entry, Format, Transcript, read_kaldi, read_transcript

log = logging.getLogger(__name__)

_LIST_SUFFIXES = (".csv", ".txt", ".tsv", ".list", ".psv")
# The standard list file names for each data.format.
_USUAL_NAMES = {None: ("metadata.csv", "wav.scp"), "kaldi": ("wav.scp",)}
_SPLITS = {"train", "dev", "val", "valid", "validation", "eval", "test"}
_NOT_LISTS = ("readme", "license", "licence", "copying")
_AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips")
_KALDI_DEPTH = 2  # Paths in data/train/wav.scp are relative to the folder two levels up.


@dataclass(frozen=True)
class Utterance:
    """A transcript and the audio file that it belongs to."""

    name: str
    speaker: str
    text: str
    audio: Path
    span: tuple[float, float | None] | None  # Start and end in seconds, for a Kaldi segment.
    file: Path  # The transcript list that names this utterance.
    line: int

    def problem(self, cause: str, remedy: str) -> Problem:
        return Problem(self.file, cause, remedy, self.line)

    def audio_problem(self, problem: Problem) -> Problem:
        """Restate a problem with the audio file as one with the line that lists it."""
        return self.problem(f"{problem.file} {problem.cause}", problem.remedy)


@dataclass
class Listing:
    """The utterances whose audio was found, and the lines that cannot be used."""

    utterances: list[Utterance] = field(default_factory=list)
    problems: dict[str, Problem] = field(default_factory=dict)  # By clip name.


class AudioFinder:
    """Finds the audio file for an id or path in a list, even one written on another system.

    It searches near `folder`, which holds the list, or only under `audio` if that is given. If
    each speaker has a list, `speaker` names the subfolder of `audio` to search.
    """

    def __init__(self, folder: Path, audio: Path | None, speaker: str) -> None:
        self._folder, self._audio = folder, audio and audio / speaker
        self._per_speaker = bool(speaker)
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
            # Try the longest suffix of the path first, so that speaker folders are respected.
            places = [(self._audio, parts[skipped:]) for skipped in range(len(parts))]
        else:
            places = [(self._folder, (name, *parts)) for name in _AUDIO_FOLDERS]
            places.insert(0, (self._folder, parts))
            # Also search the parent folders, since lists are often kept in a folder of their own.
            if len(parts) > 1:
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
        alike = self._nearby.get(_folded(self.stem(entry.audio)))
        if not alike:
            return "Add the file, or set data.audio to the folder that holds the clips"
        found = max(alike, key=lambda path: _shared_folders(path, written))
        if self._per_speaker or not found.name.lower().endswith(written.suffix.lower()):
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


def list_corpus(
    root: Path, chosen: Format | None, encoding: str | None, audio: Path | None
) -> Listing:
    """Read a list, a folder that holds one, or a folder of such folders, one for each speaker."""
    if audio and not audio.is_dir():
        raise BadFile(audio, "is not a folder", "Set data.audio to the one that holds the clips")
    listing = Listing()
    for group, path in _find_lists(root, chosen).items():
        kaldi = chosen == "kaldi" or (not chosen and path.name.lower() == "wav.scp")
        if kaldi:
            transcript = read_kaldi(path.parent, encoding)
        else:
            transcript = read_transcript(path, chosen, encoding)
        how = "" if chosen else "; data.format overrides this"
        log.info("%s: read as %s%s.", path, transcript.description, how)
        _add(listing, transcript, AudioFinder(path.parent, audio, group), group)
    return listing


def visible_paths(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_litter(path.name))


def _find_lists(root: Path, chosen: Format | None) -> dict[str, Path]:
    """Return each list by its speaker's folder, which is "" for a corpus with a single list."""
    remedy = "Set data.root to a folder with metadata.csv, a Kaldi folder, or a file list"
    if root.is_file():
        return {"": root}
    if not root.is_dir():
        raise BadFile(root, "does not exist", remedy)
    own = _usual_list_in(root, chosen)
    if own:
        return {"": own}
    folders = [path for path in visible_paths(root) if path.is_dir()]
    # Prefer speaker folders with a metadata.csv or wav.scp to a stray text file beside them.
    own = None if any(_usual_list_in(x, chosen) for x in folders) else _list_in(root, chosen)
    if own:
        return {"": own}
    found = {plain_name(x.name): path for x in folders if (path := _list_in(x, chosen))}
    if len(found) > 1 and "train" in found and found.keys() & _SPLITS - {"train"}:
        cause = f"holds {', '.join(found)}, which are splits and not speakers"
        raise BadFile(root, cause, f"Set data.root={root / 'train'}")
    if not found and _usual_list_in(root.parent, chosen):
        cause = "holds no list, but the folder above does"
        raise BadFile(root, cause, f"Set data.root={root.parent}")
    if not found:
        cause = "holds no list of transcripts"
        raise BadFile(root, cause, f"{remedy}. For songs, set recipe=mdn_svs")
    return found if len(found) > 1 else {"": found.popitem()[1]}


def _usual_list_in(folder: Path, chosen: Format | None) -> Path | None:
    """Find a list that has the standard name for its format."""
    names = _USUAL_NAMES.get(chosen, ("metadata.csv",))
    files = {path.name.lower(): path for path in visible_paths(folder)}
    return next((files[name] for name in names if name in files), None)


def _list_in(folder: Path, chosen: Format | None) -> Path | None:
    usual = _usual_list_in(folder, chosen)
    if usual or chosen == "kaldi":
        return usual
    others = [
        path
        for path in visible_paths(folder)
        if path.suffix.lower() in _LIST_SUFFIXES and not path.name.lower().startswith(_NOT_LISTS)
    ]
    if len(others) > 1:
        names = ", ".join(path.name for path in others[:5])
        remedy = "Set data.root to the list to train on, or join the lists into metadata.csv"
        cause = f"has no metadata.csv, and several files that may be lists: {names}"
        raise BadFile(folder, cause, remedy)
    return others[0] if others else None


def _add(listing: Listing, transcript: Transcript, finder: AudioFinder, group: str) -> None:
    prefix = f"{group}/" if group else ""
    listing.problems |= {prefix + name: problem for name, problem in transcript.problems.items()}
    entries = [replace(x, audio=plain_name(x.audio.replace("\\", "/"))) for x in transcript.entries]
    stems = Counter(AudioFinder.stem(path) for path in {entry.audio for entry in entries})
    lines: dict[object, int] = {}  # The first line that has each clip name, and each audio span.
    for entry in entries:
        name = prefix + _name(entry, stems)
        if name in lines:
            cause = f"repeats the clip of line {lines[name]}"
            problem = Problem(entry.file, cause, "Remove one", entry.line)
            listing.problems[f"{name} (line {entry.line})"] = problem
            continue
        lines[name] = entry.line
        try:
            audio = finder.find(entry)
        except BadFile as error:
            listing.problems[name] = error.problem
            continue
        other = lines.setdefault((audio, entry.span), entry.line)
        if other != entry.line:
            cause = f"leads to {audio}, as line {other} does"
            remedy = "Remove one, or set data.audio to the folder above the speakers' folders"
            raise BadFile(entry.file, cause, remedy, entry.line)
        speaker = plain_name(entry.speaker or group or entry.file.parent.name)
        utterance = Utterance(name, speaker, entry.text, audio, entry.span, entry.file, entry.line)
        listing.utterances.append(utterance)


def _name(entry: Entry, stems: Counter[str]) -> str:
    """Name a clip after its file, and include the folders if that name is not unique."""
    stem = AudioFinder.stem(entry.audio)
    whole = str(PurePosixPath(entry.audio).parent / stem).lstrip("./")
    return plain_name(entry.name or (stem if stems[stem] == 1 else whole))


def _shared_folders(found: Path, written: PurePosixPath) -> int:
    """Count the trailing folders that the two paths share, such as a speaker's folder."""
    pairs = zip(found.parent.parts[:0:-1], written.parent.parts[::-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _contents(folder: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    for path in visible_paths(folder) if os.path.isdir(folder) else []:  # noqa: PTH112
        found[_folded(path.name)].append(path)
    return found


def _folded(name: str) -> str:
    # Ignore case, since a list written on Windows may not match the files' case.
    return plain_name(name).casefold()
