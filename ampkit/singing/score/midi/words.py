"""A MIDI file's lyrics: decoding them, finding their words, and putting them on notes.

The marks are those of the MIDI Association's RP-017 and RP-026, and of Soft Karaoke's .kar files.
"""

import re
import statistics
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ampkit.errors import BadFile
from ampkit.io import decode

Events = list[tuple[float, bytes]]

_CODE_PAGES = ("cp932", "gb18030", "cp1252", "cp949")
# A karaoke header such as @Ttitle, a chord name such as %Am, or a tag such as {#Artist=name}.
_NOT_SUNG = re.compile(rb"@[A-Z]|%[A-G]|\{#")
_LANGUAGE_TAG = re.compile(rb"\{@\w+\}")
# A backslash and a letter is an escape only at the end: in a .kar file, "\never" starts a verse.
_LINE_END = re.compile(r"\\[rn]\Z")
_BOUNDARIES = " \u3000/\\"
# Spaces are taken to mark the words if that makes this many words for each syllable, or more.
_SPACED_SHARE = 0.2
_REACH = 0.5  # How far a syllable may be from the start of its note, in quarter notes.


@dataclass(frozen=True)
class Syllable:
    """The text of one lyric event, without the marks of words and lines."""

    beat: float
    text: str
    continues_word: bool


def sung_events(events: Events) -> Events:
    """Drop the events that are only for a karaoke player's screen."""
    untagged = [(beat, _LANGUAGE_TAG.sub(b"", data)) for beat, data in events]
    return [(beat, data) for beat, data in untagged if not _NOT_SUNG.match(data)]


def decode_texts(texts: Sequence[bytes], path: Path, encoding: str | None) -> list[str]:
    """Decode texts together, since one syllable is too short to tell its encoding.

    A line break becomes a slash, which means the same in a lyric.
    """
    controls = bytes.maketrans(b"\t\r\n", b" //")
    raw = b"\t".join(text.translate(controls, delete=b"\0") for text in texts)
    try:
        text = decode(raw, path, "ascii" if raw.isascii() else encoding, _CODE_PAGES)
    except BadFile as error:
        cause = f"has text that {error.problem.cause}"
        remedy = error.problem.remedy.replace("Save it", "Export it")
        raise BadFile(path, cause, remedy) from error
    decoded = text.replace("\ufeff", "").split("\t")
    if texts and len(decoded) != len(texts):
        raise BadFile(path, f"has text that is not {encoding}", "Name its true encoding")
    return decoded[: len(texts)]


def syllables(events: Sequence[tuple[float, str]]) -> list[Syllable]:
    """Read one track's lyric events.

    Where spaces mark the words, the lack of one joins two syllables, as in "man" "y ". Hyphens
    stay in the text, since they mean the same in every format.
    """
    found: list[tuple[float, str, bool]] = []  # The last item says if a boundary comes before.
    boundary, has_spaces = True, False
    for beat, written in events:
        marked = _LINE_END.sub("/", written)
        text = marked.strip(_BOUNDARIES).removeprefix("<")  # Yamaha's mark for a new page.
        has_spaces = has_spaces or marked != marked.strip()
        boundary = boundary or not marked.startswith(text)
        if text:
            found.append((beat, text, boundary))
            boundary = not marked.endswith(text)
        elif marked:
            boundary = True
    words = sum(boundary for _, _, boundary in found)
    spaced = has_spaces and words >= _SPACED_SHARE * len(found)

    result = []
    apart = True
    for beat, text, boundary in found:
        apart = apart or boundary
        if not any(character.isalnum() for character in text):
            # A mark that holds the vowel, such as - or +, does not end the word around it.
            result.append(Syllable(beat, text, continues_word=False))
            continue
        joined = spaced and not apart and not _is_syllabic(text)
        result.append(Syllable(beat, text, joined))
        apart = False
    return result


def assign(lyrics: Sequence[Syllable], onsets: Sequence[float]) -> dict[int, int]:
    """Return the index of the syllable for each note that has one, by the note's index."""
    beats = _without_lead(lyrics, onsets)
    assigned: dict[int, int] = {}
    for index, beat in enumerate(beats):
        note = _nearest(onsets, beat)
        if note in assigned:
            # Of two syllables at one note, the later moves on if it can, or else the nearer stays.
            rival = beats[assigned[note]]
            following = _nearest(onsets, beats[index + 1]) if index + 1 < len(beats) else None
            is_free = note + 1 < len(onsets) and following != note + 1
            if beat > rival and is_free and onsets[note + 1] - beat <= _REACH:
                note += 1
            elif abs(beat - onsets[note]) >= abs(rival - onsets[note]):
                continue
        if abs(beat - onsets[note]) <= _REACH:
            assigned[note] = index
    return assigned


def closeness(lyrics: Sequence[Syllable], onsets: Sequence[float]) -> float:
    """Count the syllables that get a note. Each counts for less, the further it is from it."""
    beats = _without_lead(lyrics, onsets)
    pairs = assign(lyrics, onsets).items()
    return sum(1 - abs(onsets[note] - beats[index]) / _REACH for note, index in pairs)


def _without_lead(lyrics: Sequence[Syllable], onsets: Sequence[float]) -> list[float]:
    """Return the syllables' positions, less any time by which they all come before their notes."""
    leads = [onsets[_nearest(onsets, syllable.beat)] - syllable.beat for syllable in lyrics]
    lead = statistics.median([lead for lead in leads if abs(lead) <= _REACH] or [0])
    return [syllable.beat + lead for syllable in lyrics]


def _nearest(onsets: Sequence[float], beat: float) -> int:
    after = bisect_left(onsets, beat)
    if after == len(onsets) or (after and beat - onsets[after - 1] < onsets[after] - beat):
        return after - 1
    return after


def _is_syllabic(text: str) -> bool:
    """Tell whether a text has kana, hanzi or Hangul, which are read without their word."""
    return any(unicodedata.east_asian_width(character) in ("W", "H") for character in text)
