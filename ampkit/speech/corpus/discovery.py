"""Finding a corpus's lists, and the audio that each line means."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from ampkit.errors import BadFile, Problem
from ampkit.io import plain_name
from ampkit.speech.corpus.audio_paths import AudioFinder, visible
from ampkit.speech.corpus.manifest import Entry, Format, Transcript, read_kaldi, read_transcript

log = logging.getLogger(__name__)

_LIST_SUFFIXES = (".csv", ".txt", ".tsv", ".list", ".psv")
_SPLITS = {"train", "dev", "val", "valid", "validation", "eval", "test"}
_NOT_LISTS = ("readme", "license", "licence", "copying")


@dataclass(frozen=True)
class Utterance:
    name: str
    speaker: str
    text: str
    audio: Path
    span: tuple[float, float | None] | None
    file: Path  # Where it is listed.
    line: int

    def problem(self, cause: str, remedy: str) -> Problem:
        return Problem(self.file, cause, remedy, self.line)

    def about_audio(self, problem: Problem) -> Problem:
        """Place a flaw of the audio at the line that lists it."""
        return self.problem(f"{problem.file} {problem.cause}", problem.remedy)


@dataclass
class Listing:
    utterances: list[Utterance] = field(default_factory=list)
    problems: dict[str, Problem] = field(default_factory=dict)  # By name.


def list_corpus(
    root: Path, chosen: Format | None, encoding: str | None, audio: Path | None
) -> Listing:
    """Read a list, a folder that holds one, or a folder of such folders, one for each speaker."""
    if audio and not audio.is_dir():
        raise BadFile(audio, "is not a folder", "Set data.audio to the one that holds the clips")
    listing = Listing()
    for group, path in _find_lists(root, chosen).items():
        kaldi = chosen == "kaldi" or (not chosen and path.name.lower() == "wav.scp")
        transcript = (
            read_kaldi(path.parent, encoding) if kaldi else read_transcript(path, chosen, encoding)
        )
        how = "" if chosen else "; data.format overrides this"
        log.info("%s: read as %s%s.", path, transcript.description, how)
        _add(listing, transcript, AudioFinder(path.parent, audio, group), group)
    return listing


def _find_lists(root: Path, chosen: Format | None) -> dict[str, Path]:
    """Return each list by its speaker's folder, which is "" for a corpus with a single list."""
    remedy = "Set data.root to a folder with metadata.csv, a Kaldi folder, or a file list"
    if root.is_file():
        return {"": root}
    if not root.is_dir():
        raise BadFile(root, "does not exist", remedy)
    if own := _usual_list_in(root, chosen):
        return {"": own}
    folders = [path for path in visible(root) if path.is_dir()]
    # A stray text file must not hide the speakers' folders beside it.
    if not any(_usual_list_in(x, chosen) for x in folders) and (own := _list_in(root, chosen)):
        return {"": own}
    found = {plain_name(x.name): path for x in folders if (path := _list_in(x, chosen))}
    if len(found) > 1 and "train" in found and found.keys() & _SPLITS - {"train"}:
        cause = f"holds {', '.join(found)}, which are splits and not speakers"
        raise BadFile(root, cause, f"Set data.root={root / 'train'}")
    if not found and _usual_list_in(root.parent, chosen):
        raise BadFile(
            root, "holds no list, but the folder above does", f"Set data.root={root.parent}"
        )
    if not found:
        raise BadFile(
            root, "holds no list of transcripts", f"{remedy}. For songs, set recipe=mdn_svs"
        )
    return found if len(found) > 1 else {"": found.popitem()[1]}


def _usual_list_in(folder: Path, chosen: Format | None) -> Path | None:
    names = ["wav.scp"] if chosen == "kaldi" else ["metadata.csv", *["wav.scp"] * (not chosen)]
    files = {path.name.lower(): path for path in visible(folder)}
    return next((files[name] for name in names if name in files), None)


def _list_in(folder: Path, chosen: Format | None) -> Path | None:
    if (usual := _usual_list_in(folder, chosen)) or chosen == "kaldi":
        return usual
    others = [
        path
        for path in visible(folder)
        if path.suffix.lower() in _LIST_SUFFIXES and not path.name.lower().startswith(_NOT_LISTS)
    ]
    if len(others) > 1:
        names = ", ".join(path.name for path in others[:5])
        remedy = "Set data.root to the list to train on, or join the lists into metadata.csv"
        raise BadFile(
            folder, f"has no metadata.csv, and several files that may be lists: {names}", remedy
        )
    return others[0] if others else None


def _add(listing: Listing, transcript: Transcript, finder: AudioFinder, group: str) -> None:
    prefix = f"{group}/" if group else ""
    listing.problems |= {prefix + name: problem for name, problem in transcript.problems.items()}
    entries = [replace(x, audio=plain_name(x.audio.replace("\\", "/"))) for x in transcript.entries]
    stems = Counter(AudioFinder.stem(path) for path in {entry.audio for entry in entries})
    lines: dict[object, int] = {}  # By name, and by audio.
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
        if (other := lines.setdefault((audio, entry.span), entry.line)) != entry.line:
            cause = f"leads to {audio}, as line {other} does"
            remedy = "Remove one, or set data.audio to the folder above the speakers' folders"
            raise BadFile(entry.file, cause, remedy, entry.line)
        speaker = plain_name(entry.speaker or group or entry.file.parent.name)
        listing.utterances.append(
            Utterance(name, speaker, entry.text, audio, entry.span, entry.file, entry.line)
        )


def _name(entry: Entry, stems: Counter[str]) -> str:
    """Name a clip by its file, and by its folders too if another's file has the same name."""
    stem = AudioFinder.stem(entry.audio)
    whole = str(PurePosixPath(entry.audio).parent / stem).lstrip("./")
    return plain_name(entry.name or (stem if stems[stem] == 1 else whole))
