"""Telling the folders that are speakers from those that only sort their clips."""

import itertools
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ampkit.errors import BadFile, Problem, some_of
from ampkit.speech.corpus.layouts import tags

_STORAGE = re.compile(
    r"(wav|wave|flac|mp3|ogg|opus|audio|clip|recording|sound|segment|sample|data|dataset|raw)s?"
    r"([-_ ]?(\d++|k|hz|bit|files?|data|silence|trimmed|mono|norm|normalized|resampled)){0,6}"
    r"|\d+ ?(k|khz|hz)",
    re.IGNORECASE,
)
_PART = re.compile(
    r"(chapter|chap|ch|part|pt|section|book|volume|vol|disc|disk|cd|session|sess|take|batch|day"
    r"|episode|ep|set|shard|chunk|lesson|track|scene|story|kapitel|chapitre|cap[ií]tulo|teil)"
    r"[-_ .]*(\d+|(?<=[-_ .])([ivx]+|[a-z]|one|two|three|four|five|six|seven|eight|nine|ten)\b).*"
    r"|第.+[章話话回部集]|\d{4}-\d\d-\d\d.*|prologue|epilogue|preface|intro|introduction",
    re.IGNORECASE,
)
_REGION = re.compile(r"dr\d", re.IGNORECASE)  # TIMIT has DR1 to DR8.


def find_speakers(root: Path, clips: Mapping[Path, str], *, certain: bool) -> dict[Path, str]:
    """Return the speaker of each folder: the outermost name that tells its clips from others'.

    Args:
        root: The folder that holds all the others.
        clips: The name of one clip in each folder.
        certain: Whether the user said that the folders are speakers, whatever they are called.
    """
    readers = {folder: _librivox_reader(folder, clip) for folder, clip in clips.items()}
    names = {x: _possible_speakers(x.relative_to(root), certain) for x in clips if not readers[x]}
    levels = zip(*names.values(), strict=False)
    shared = [level[0] for level in itertools.takewhile(lambda x: len(set(x)) == 1, levels)]
    alone = shared[-1] if shared else corpus_name(root)
    speakers = {folder: next(iter(x[len(shared) :]), alone) for folder, x in names.items()}
    found = sorted(set(speakers.values()))
    if not certain and _count_up(found):
        cause = f"has the folders {some_of(found, 5)}, which may be speakers or chapters"
        remedy = "Set data.format=speaker_text_files for speakers, or text_files for one speaker"
        raise BadFile(root, cause, remedy)
    return {folder: readers[folder] or speakers[folder] for folder in clips}


def unfollowed_folders(root: Path, speakers: Mapping[Path, str]) -> list[Problem]:
    """Warn if folders of emotions are trained on as one voice, since they differ in sound."""
    names = {name for folder in speakers for name in folder.relative_to(root).parts}
    emotions = sorted(filter(tags.is_emotion, names - set(speakers.values())))
    if len(emotions) < 2:
        return []
    cause = f"sorts its clips by emotion ({some_of(emotions, 5)}), which is not followed"
    return [Problem(root, cause, "To keep them apart, give each a speaker's folder of its own")]


def unnamed_speakers(file: Path, folders: Collection[Path]) -> list[Problem]:
    """Warn if a list that names no speakers has its clips in folders that look like speakers'."""
    if len(folders) < 2:
        return []
    parts = [folder.parts for folder in folders]
    shared = len(list(itertools.takewhile(lambda x: len(set(x)) == 1, zip(*parts, strict=False))))
    below = (_possible_speakers(Path(*x[shared:]), certain=False) for x in parts)
    found = sorted({names[0] for names in below if names})
    if len(found) < 2:
        return []
    cause = f"names no speakers, so the folders {some_of(found, 5)} are trained on as one voice"
    return [Problem(file, cause, "If they are different people, give each line its speaker")]


def corpus_name(root: Path) -> str:
    """Name a corpus's only speaker after its folder, or the one above if that is wavs/ or such."""
    named = (x.name for x in (root, *root.parents) if x.name and not _holds_files(x.name))
    return next(named, root.name)


def _librivox_reader(folder: Path, clip: str) -> str:
    """Return the reader if a clip is filed as in LibriSpeech, reader/chapter/reader-chapter-n."""
    reader, chapter = folder.parent.name, folder.name
    return reader if clip.startswith((f"{reader}_{chapter}_", f"{reader}-{chapter}-")) else ""


def _possible_speakers(folder: Path, certain: bool) -> list[str]:
    names = [name for name in folder.parts if not _holds_files(name)]
    if certain:
        return names
    names = [name for name in names if not (_PART.fullmatch(name) or tags.is_emotion(name))]
    # A sex or a language names a speaker only if there is no folder below it to do so.
    groups = {
        x for x in names[:-1] if tags.is_sex(x) or tags.is_language(x) or _REGION.fullmatch(x)
    }
    return [name for name in names if name not in groups]


def _holds_files(name: str) -> bool:
    return bool(_STORAGE.fullmatch(name)) or name in tags.SAMPLE_RATES or tags.is_split(name)


def _count_up(names: list[str]) -> bool:
    """Tell whether names are 1, 2, 3 and so on, or start likewise from 0."""
    if len(names) < 2 or not all(map(str.isdecimal, names)):
        return False
    numbers = sorted(map(int, names))
    return numbers[0] <= 1 and numbers[-1] - numbers[0] < len(numbers)
