"""Listing a corpus: each clip's name, speaker, text and audio file, whatever its layout."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from ampkit.audio.io import Span
from ampkit.data.files import files_under
from ampkit.data.index import watch_kind
from ampkit.errors import BadFile, Problem, some_of
from ampkit.io import plain_name
from ampkit.speech.corpus.audio_paths import (
    AudioFinder,
    folded,
    is_audio,
    stem_of,
    visible_paths,
    written_path,
)
from ampkit.speech.corpus.layouts import read_manifest
from ampkit.speech.corpus.layouts.folders import unnamed_speakers
from ampkit.speech.corpus.manifest import Entry, Format, Manifest, Source
from ampkit.speech.corpus.sources import Part, find_parts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Utterance:
    """A transcript and the audio file that it belongs to."""

    name: str
    speaker: str
    text: str
    audio: Path
    span: Span | None  # Where the clip is in a longer recording.
    file: Path  # The file that has the transcript.
    line: int
    held_out: bool = False  # Whether the corpus's own split keeps it out of training.

    def problem(self, cause: str, remedy: str) -> Problem:
        return Problem(self.file, cause, remedy, self.line)

    def audio_problem(self, problem: Problem) -> Problem:
        """Restate a problem with the audio file as one with the line that lists it."""
        return self.problem(f"{problem.file} {problem.cause}", problem.remedy)


@dataclass
class Listing:
    """The utterances whose audio was found, the lines that cannot be used, and warnings."""

    utterances: list[Utterance] = field(default_factory=list)
    problems: dict[str, Problem] = field(default_factory=dict)  # By clip name.
    warnings: list[Problem] = field(default_factory=list)


def list_corpus(
    root: Path, chosen: Format | None, encoding: str | None, audio: Path | None
) -> Listing:
    """Read the corpus at `root` in the `chosen` format, or detect the format if that is None."""
    watch_kind(root)
    watch_kind(audio or root)
    if audio and not audio.is_dir():
        raise BadFile(audio, "is not a folder", "Set data.audio to the one that holds the clips")
    manifests, unread = _read(find_parts(Source(root, chosen, encoding, audio)))
    builder = _Builder(manifests)
    for part, manifest in manifests.items():
        builder.add(part, manifest)
    listing = builder.listing
    listing.warnings += unread
    _keep_speakers_in_training(root, listing)
    if all(manifest.exhaustive for manifest in manifests.values()):
        listing.warnings += _unlisted_audio(listing)
    if root.is_dir() and all(part.source.path.parent.parent == root for part in manifests):
        listing.warnings += _unlisted_folders(root, manifests, listing)
    return listing


def _read(parts: Iterable[Part]) -> tuple[dict[Part, Manifest], list[Problem]]:
    """Return each part's manifest, and the problem of each held-out split that cannot be read."""
    manifests, unread = {}, []
    # The training list comes first, so that it keeps a clip that another split repeats.
    for part in sorted(parts, key=lambda part: part.held_out):
        try:
            manifests[part] = read_manifest(part.source)
        except BadFile as error:
            if not part.held_out:
                raise
            unread.append(error.problem)
            continue
        how = "" if part.source.format else "; data.format overrides this"
        log.info("%s: read as %s%s.", part.source.path, manifests[part].description, how)
    return manifests, unread


class _Builder:
    """Names the entries of a corpus's manifests, and finds their audio."""

    def __init__(self, manifests: Mapping[Part, Manifest]) -> None:
        self.listing = Listing()
        paths = {
            (part.group, written_path(entry))
            for part, manifest in manifests.items()
            for entry in manifest.entries
        }
        self._stems = Counter((group, stem_of(path)) for group, path in paths)
        self._by_name: dict[str, Entry] = {}
        self._by_audio: dict[tuple[str, Path, Span | None], Entry] = {}

    def add(self, part: Part, manifest: Manifest) -> None:
        prefix = f"{part.group}/" if part.group else ""
        self.listing.warnings += manifest.warnings
        for name, problem in manifest.problems.items():
            self._exclude(prefix + name, problem)
        source = part.source
        if source.audio:
            watch_kind(source.audio / part.group)
        # Under data.audio a speaker must have a folder, and a split may have one.
        has_folder = part.group == part.speaker or (
            source.audio and (source.audio / part.group).is_dir()
        )
        finder = AudioFinder(
            manifest, source.path.parent, source.audio, part.group if has_folder else ""
        )
        first_added = len(self.listing.utterances)
        for entry in manifest.entries:
            try:
                audio: Path | Problem = finder.find(entry)
            except BadFile as error:
                audio = error.problem
            name = prefix + self._name(part.group, entry, audio)
            first = self._by_name.setdefault(name, entry)
            if first is not entry:
                cause = f"repeats the clip of {_place(first, entry)}"
                problem = Problem(entry.file, cause, "Remove one", entry.line)
                self._exclude(f"{name} (line {entry.line})", problem)
            elif isinstance(audio, Problem):
                self._exclude(name, audio)
            else:
                self._include(name, part, entry, audio)
        if not any(entry.speaker for entry in manifest.entries):
            folders = {x.audio.parent for x in self.listing.utterances[first_added:]}
            self.listing.warnings += unnamed_speakers(source.path, folders)

    def _include(self, name: str, part: Part, entry: Entry, audio: Path) -> None:
        first = self._by_audio.setdefault((part.group, audio, entry.span), entry)
        if first is not entry:
            cause = f"leads to {audio}, as {_place(first, entry)} does"
            remedy = "Remove one, or set data.audio to the folder above the speakers' folders"
            raise BadFile(entry.file, cause, remedy, entry.line)
        speaker = plain_name(entry.speaker or part.speaker)
        place = entry.file, entry.line
        utterance = Utterance(name, speaker, entry.text, audio, entry.span, *place, part.held_out)
        self.listing.utterances.append(utterance)

    def _exclude(self, name: str, problem: Problem) -> None:
        if name in self.listing.problems:  # Two splits may be broken at the same line.
            name = f"{name} in {problem.file.name}"
        self.listing.problems[name] = problem

    def _name(self, group: str, entry: Entry, audio: Path | Problem) -> str:
        """Name a clip after its file, and include the folders if that name is not unique."""
        if entry.name:
            return plain_name(entry.name)
        written = written_path(entry)
        name = stem_of(written)
        unique = self._stems[group, name] == 1
        if isinstance(audio, Path) and folded(audio.stem) == folded(written.name):
            name = written.name  # What looked like a suffix is part of the id.
        if not unique:
            name = str(written.parent / name).lstrip("./")
        milliseconds = 1000 * entry.span[0] if entry.span else 0
        return f"{name}_{milliseconds:.0f}" if milliseconds else name


def _place(first: Entry, later: Entry) -> str:
    return f"line {first.line}" if first.file == later.file else f"{first.file.name}:{first.line}"


def _keep_speakers_in_training(root: Path, listing: Listing) -> None:
    """Train on a speaker whom only a held-out split has, or the voice could not validate on it."""
    trained = {x.speaker for x in listing.utterances if not x.held_out}
    others = sorted({x.speaker for x in listing.utterances} - trained)
    if others:
        listing.utterances = [
            x if x.speaker in trained else replace(x, held_out=False) for x in listing.utterances
        ]
        cause = f"has speakers that its training split lacks: {some_of(others, 5)}"
        remedy = "They are trained on too. To leave them out, set data.root to the training split"
        listing.warnings.append(Problem(root, cause, remedy))


def _unlisted_audio(listing: Listing) -> Iterator[Problem]:
    """Warn about audio files in the clips' folders that no line of a list names."""
    named = {x.audio.with_suffix("") for x in listing.utterances}
    broken = {stem_of(PurePosixPath(name.partition(" (line")[0])) for name in listing.problems}
    for folder in sorted({path.parent for path in named}):
        audio = filter(is_audio, visible_paths(folder))
        spare = [x.name for x in audio if x.with_suffix("") not in named and x.stem not in broken]
        if spare:
            cause = f"has audio that no line lists: {some_of(spare, 5)}"
            yield Problem(folder, cause, "Add lines for it, if it is to be trained on")


def _unlisted_folders(root: Path, parts: Iterable[Part], listing: Listing) -> Iterator[Problem]:
    """Warn about a folder that has audio and no list, beside folders that have lists."""
    folders = {x.audio.parent for x in listing.utterances} | {x.source.path.parent for x in parts}
    used = folders.union(*(folder.parents for folder in folders))
    for folder in visible_paths(root):
        if folder not in used and any(map(is_audio, files_under(folder))):
            yield Problem(folder, "has audio, and no list", "Add one, if it is to be trained on")
