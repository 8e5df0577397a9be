"""Dividing what a voice is to say: a file into lines, sentences, and parts of long ones."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ampkit.errors import BadFile
from ampkit.io import ALL_CODE_PAGES, numbered_lines, read_text
from ampkit.speech.text.english.tables import NUMBER_WORDS, words

# Phonemes that the user spelled out, as in `{HH AH0 L OW1}`. A text is never split inside them.
BRACES = re.compile(r"\{([^{}]*)\}")

_END = re.compile(r"[.!?][\"')»]?\s+|[。！？।॥؟۔։።]++[」』]?\s*")
# Titles, initials and ordinals, as in `Dr. Lee`, `z. B.` and `3. Mai`.
_SHORT_WORD = re.compile(r"\b(\w|\d\d|[^\W\d]{2,4})$")
# Abbreviations in lower case that a name or a German noun follows.
_LEADING = words("av avv bzgl bzw ca dott dr evtl ggf inkl np prof sig sog ul vgl zzgl им проф ул")
# Where to split a long sentence, in order of preference: punctuation, a space, anywhere.
_BREAKS = (re.compile(r"[.,;:—、，；،]\s*"), re.compile(r"\s+"), re.compile(r"\B|\b"))


def read_text_file(path: Path, encoding: str | None) -> dict[str, str]:
    """Return a file's non-blank lines, keyed by `path:number`."""
    lines = numbered_lines(read_text(path, encoding, ALL_CODE_PAGES))
    texts = {f"{path}:{number}": line for number, line in lines if line.strip()}
    if not texts:
        raise BadFile(path, "is empty", "Write one sentence a line")
    return texts


def split_sentences(text: str, *, abbreviated: bool) -> list[str]:
    """Split a text after each sentence.

    If it may still be `abbreviated`, a full stop that could be an abbreviation's is passed over.
    Two sentences that are spoken as one sound far better than one that is spoken as two.
    """
    masked, has_capitals = _mask_braces(text), text != text.lower()
    cuts = [
        end.end()
        for end in _END.finditer(masked)
        if not ((has_capitals and _goes_on(end)) or (abbreviated and _may_abbreviate(end)))
    ]
    parts = (text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True))
    return [part.strip() for part in parts if part.strip()]


def split_long(sentence: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """Split near the middle until each part fits: attention fails on unusually long texts."""
    cut = None if fits(sentence) else _cut_near_middle(sentence)
    if cut is None:
        yield sentence.strip()
    else:
        yield from split_long(sentence[:cut], fits)
        yield from split_long(sentence[cut:], fits)


def _goes_on(end: re.Match[str]) -> bool:
    """Tell whether lower case follows. A number that opens a sentence is spelled out in it too."""
    following = re.match(r"\w+", end.string[end.end() : end.end() + 10])
    if following is None or end[0][0] not in ".!?":
        return False
    return following[0].islower() and following[0] not in NUMBER_WORDS


def _may_abbreviate(end: re.Match[str]) -> bool:
    if end[0][0] != "." or not end[0][1].isspace():
        return False
    if end.string[end.end() : end.end() + 1].isdigit():
        return True
    short = _SHORT_WORD.search(end.string[max(end.start() - 5, 0) : end.start()])
    word = short[1] if short else ""
    is_initial = len(word) == 1 and word.upper() != word.lower()
    return is_initial or word.istitle() or word.isdigit() or word in _LEADING


def _cut_near_middle(sentence: str) -> int | None:
    size = len(sentence)
    inside = {i for span in BRACES.finditer(sentence) for i in range(span.start() + 1, span.end())}
    for kind in _BREAKS:
        ends = {match.end() for match in kind.finditer(sentence)} - inside
        cuts = [cut for cut in sorted(ends) if size / 5 <= cut <= size * 0.8]
        if cuts:
            return min(cuts, key=lambda cut: abs(cut - size / 2))
    return None


def _mask_braces(text: str) -> str:
    return BRACES.sub(lambda span: "_" * len(span[0]), text)
