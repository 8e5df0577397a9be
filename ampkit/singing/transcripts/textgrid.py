"""Praat's TextGrid, with a tier of phonemes and perhaps one of notes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.io import read_text
from ampkit.singing.align.groups import group_by_time
from ampkit.singing.labels import TICKS_PER_SECOND, checked_label
from ampkit.singing.phonemes import REST, SILENCES, UNDEFINED
from ampkit.singing.score.melody import Note
from ampkit.singing.transcripts.transcript import (
    Transcript,
    is_pitch,
    read_pitch,
    timed_note,
    with_lyrics,
    with_rests,
    without_brackets,
)

# The Montreal Forced Aligner may put a speaker's name first, as in "anna - phones".
_PHONES = re.compile(r"(.* - )?(ph|phons?|phones?|phonemes?|mau|音素)", re.IGNORECASE)
_WORDS = re.compile(r"(.* - )?(words?|syllables?|lyrics?|sentences?|音节|汉字|句子)", re.IGNORECASE)
_NOTES = re.compile(r"notes?|midi|音高", re.IGNORECASE)
_UNKNOWN = ("spn", "unk")  # What aligners write for a word that is not in their dictionary.
_BLANK = ("", "silence", "eps")

# Both forms of the file hold the same texts and numbers. The long form's keys are only comments.
_TOKEN = re.compile(r'"((?:[^"]|"")*+)"|(?<![^\s=])([-+.\d][-+.,\deE]*+)(?!\S)|!.*')
_SAVE_AGAIN = "Open it in Praat, and save it as a text file"


class _Interval(NamedTuple):
    start: float
    end: float
    text: str
    line: int


class _Tier(NamedTuple):
    name: str
    intervals: list[_Interval] | None  # None for a tier of points.
    line: int

    def texts(self) -> list[str]:
        """Return the texts that are not rests."""
        texts = (interval.text for interval in self.intervals or [])
        return [text for text in texts if text not in SILENCES and text not in _BLANK]


def read(path: Path, encoding: str | None) -> Transcript:
    tiers = _parse(path, read_text(path, encoding))
    melody = next(filter(_holds_notes, tiers), None)
    phones = _phones_tier(path, [tier for tier in tiers if tier is not melody])
    rows, problems = [], []
    for start, end, text, line in phones.intervals or []:
        name = REST if text in _BLANK else UNDEFINED if text in _UNKNOWN else text
        ticks = (max(start, 0) * TICKS_PER_SECOND, max(end, 0) * TICKS_PER_SECOND)
        rows.append(checked_label(path, line, *ticks, name))
        if text in _UNKNOWN:
            cause = f"has `{text}`, where the aligner did not know a word"
            problems.append(Problem(path, cause, f"It is read as `{UNDEFINED}`", line))
    labels, remarks = with_rests(path, rows), [f"Phonemes are from the tier {phones.name!r}"]
    if melody is None:
        return Transcript(labels, problems=problems, remarks=remarks)
    notes = _notes(path, melody.intervals or [])
    groups = group_by_time(labels, notes)
    # Where a tier of syllables has the notes' times, each note's phonemes are a whole syllable.
    if any(_WORDS.fullmatch(x.name) and _starts(x) == _starts(melody) for x in tiers):
        notes = with_lyrics(notes, labels, groups)
    remarks.append(f"Notes are from the tier {melody.name!r}")
    return Transcript(labels, notes, groups, problems=problems, remarks=remarks)


def _holds_notes(tier: _Tier) -> bool:
    texts, is_named = tier.texts(), _NOTES.fullmatch(tier.name)
    notes = [text for text in texts if is_pitch(text) or (is_named and text.isdecimal())]
    return len(notes) > len(texts) / 2 and not _PHONES.fullmatch(tier.name)


def _phones_tier(path: Path, tiers: Sequence[_Tier]) -> _Tier:
    """Choose the tier that is named for phonemes, or else the one that is most finely divided."""
    named = [tier for tier in tiers if _PHONES.fullmatch(tier.name)]
    filled = [tier for tier in named if tier.texts()]
    if len(filled) > 1:
        cause = f"has the tiers {filled[0].name!r} and {filled[1].name!r}, which both hold phonemes"
        raise BadFile(path, cause, "Remove or rename one", filled[1].line)
    if filled:
        return filled[0]
    if named:
        flaw = "points, which have no length" if named[0].intervals is None else "only rests"
        remedy = "Label each phoneme as an interval"
        raise BadFile(path, f"has {flaw} in the tier {named[0].name!r}", remedy, named[0].line)
    others = [
        tier
        for tier in tiers
        if not _WORDS.fullmatch(tier.name) and any(re.search(r"[^\d.]", x) for x in tier.texts())
    ]
    if not others:
        cause = f"has no tier of phonemes among {[tier.name for tier in tiers[:10]]}"
        raise BadFile(path, cause, "Add an interval tier, and name it phones")
    # Of two equal tiers the later one wins, since words are usually above their phonemes.
    return max(reversed(others), key=lambda tier: len(tier.texts()))


def _notes(path: Path, intervals: Sequence[_Interval]) -> list[Note]:
    notes, done = [], 0.0
    for start, end, text, line in intervals:
        if start > done:
            notes.append(timed_note(None, done, start - done))
        pitch = None if text in _BLANK else read_pitch(path, line, text)
        notes.append(timed_note(pitch, start, end - start))
        done = end
    return notes


def _starts(tier: _Tier) -> list[float]:
    return [round(interval.start, 3) for interval in tier.intervals or []]


def _parse(path: Path, text: str) -> list[_Tier]:
    """Read the long or the short form.

    praatio is not used, since it gives no line numbers, and silently misreads a tier with a typo.
    """
    if not all(mark in text[:1000] for mark in ('"ooTextFile', '"TextGrid"')):
        raise BadFile(path, "is not a TextGrid in Praat's long or short text form", _SAVE_AGAIN)
    tokens = _Tokens(path, text)
    while tokens.text() != "TextGrid":
        continue
    tokens.span()
    tiers = []
    for _ in range(tokens.count()):
        kind, name, line = tokens.text(), tokens.text(), tokens.line
        if kind not in ("IntervalTier", "TextTier"):
            raise BadFile(path, f"has a tier of the unknown class {kind[:40]!r}", _SAVE_AGAIN, line)
        tokens.span()
        intervals = []
        for _ in range(tokens.count()):
            start, end = tokens.span() if kind == "IntervalTier" else (tokens.number(), 0.0)
            intervals.append(_Interval(start, end, without_brackets(tokens.text()), tokens.line))
        tiers.append(_Tier(name, intervals if kind == "IntervalTier" else None, line))
    tokens.finish()
    return tiers


class _Tokens:
    """The texts and numbers of a TextGrid, in order. `line` is where the last one was."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self.line = path, 1
        self._tokens = self._scan(text)

    def text(self) -> str:
        token = self._next()
        if token[1] is None:
            raise self._unexpected(token, "a text in quotes")
        return token[1].replace('""', '"').strip()

    def number(self) -> float:
        token = self._next()
        try:
            return float((token[2] or "").replace(",", "."))
        except ValueError:
            raise self._unexpected(token, "a number") from None

    def span(self) -> tuple[float, float]:
        start, end = self.number(), self.number()
        limits.check_seconds(
            self._path, max(abs(start), abs(end)), "Give times in seconds", self.line
        )
        return start, end

    def count(self) -> int:
        count = abs(self.number())
        if count > limits.LABELS:
            limits.check_count(self._path, limits.LABELS + 1, limits.LABELS, "labels", self.line)
        return int(count)

    def finish(self) -> None:
        if next(self._tokens, None):
            cause = "has more tiers or intervals than its sizes say"
            raise BadFile(self._path, cause, "Correct the size above this line", self.line)

    def _scan(self, text: str) -> Iterator[re.Match[str]]:
        done = 0
        for token in _TOKEN.finditer(text):
            self.line += text.count("\n", done, token.start())
            done = token.start()
            if token.lastindex:
                yield token

    def _next(self) -> re.Match[str]:
        token = next(self._tokens, None)
        if token is None:
            cause = "ends before all of its tiers and intervals have been given"
            raise BadFile(
                self._path, cause, "It may be cut short: copy or save it again", self.line
            )
        return token

    def _unexpected(self, token: re.Match[str], wanted: str) -> BadFile:
        cause = f"has {token[0][:40]} where {wanted} should be"
        return BadFile(self._path, cause, "Check this line and the one before", self.line)
