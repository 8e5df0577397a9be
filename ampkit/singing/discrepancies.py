"""Telling where a song's labels and its score disagree, once the two are matched."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ampkit.errors import Problem
from ampkit.singing.labels import TICKS_PER_SECOND
from ampkit.singing.lyrics import lyric_phonemes, stray_marks
from ampkit.singing.matching import Match
from ampkit.singing.melody import Note
from ampkit.singing.syllables import plain

_NOTABLE_LAG = 0.25  # Seconds. Singers stay well inside this.
_SELDOM = 0.1  # In a score with more notes than this that have no syllable, they are melismas.


def discrepancies(
    match: Match, notes: Sequence[Note], known: set[str], path: Path, score: Path
) -> Iterator[Problem]:
    """`path` is the label file, and `known` its phonemes."""
    if np.abs(match.lags).max() > _NOTABLE_LAG:
        yield Problem(path, _describe_lag(match), "Matched to the notes anyway")
    if differences := _differences(match, known):
        each = (Problem(path, text, "The labels are followed", n) for _, n, text in differences)
        yield Problem.joined(*each)
    yield from _odd_lyrics([note for note in notes if note.pitch is not None], known, score)


def _odd_lyrics(notes: Sequence[Note], known: set[str], score: Path) -> Iterator[Problem]:
    read = [(note, lyric_phonemes(note.lyric, known)) for note in notes]
    if unread := [note for note, phonemes in read if phonemes is None]:
        cause = (
            f"{len(unread)} of {len(notes)} lyrics are neither kana nor the labels' phonemes, "
            f"such as {unread[0].lyric[:40]!r} in bar {unread[0].bar.number}"
        )
        yield Problem(score, cause, "Those notes are matched by their timing", unread[0].line)
    held = [note for note, phonemes in read if phonemes == []]
    for note in held if len(held) < _SELDOM * len(notes) else ():
        lyric = f"only {note.lyric[:40]!r} for its lyric" if note.lyric else "no lyric"
        cause = f"bar {note.bar.number} has a note with {lyric}"
        yield Problem(
            score, cause, "It holds the vowel before, unless labelled otherwise", note.line
        )
    if marked := [note for note, phonemes in read if phonemes and stray_marks(note.lyric)]:
        cause = f"bar {marked[0].bar.number} has an odd mark in the lyric {marked[0].lyric[:40]!r}"
        yield Problem(score, cause, "Such marks are passed over", marked[0].line)


def _describe_lag(match: Match) -> str:
    low, high = match.lags.min(), match.lags.max()
    if high - low > _NOTABLE_LAG:
        return f"drifts from its score: it is sung from {low:+.1f} s to {high:+.1f} s late"
    lag = np.median(match.lags)
    return f"is sung {abs(lag):.1f} s {'later' if lag > 0 else 'earlier'} than its score"


def _differences(match: Match, known: set[str]) -> list[tuple[float, int | None, str]]:
    """List (time, line, description) wherever the labels and the lyrics disagree."""
    found: list[tuple[float, int | None, str]] = [
        (time, None, f"at {time:.2f} s nothing is labelled for the note in bar {note.bar.number}")
        for time, note in match.unsung
    ]
    for sung in match.notes:
        labels = [label for syllable in sung.syllables for label in syllable]
        written = _without_repeats(lyric_phonemes(sung.note.lyric, known) or [])
        heard = _without_repeats([label.phoneme for label in labels])
        # Singers drop the w of を, as ampkit does, but Sinsy's table keeps it.
        if wo := sung.note.lyric.rstrip("ー") in ("を", "ヲ"):
            written = ["w", "o"]
        if written and heard != written and not (sung.slurred and heard[:1] == written):
            time = labels[0].start / TICKS_PER_SECOND
            text = (
                f"at {time:.2f} s the label has `{' '.join(heard)}`, but the lyric in bar "
                f"{sung.note.bar.number} is `{' '.join(written)}`" + " by Sinsy's table" * wo
            )
            found.append((time, labels[0].line, text))
    return sorted(found, key=lambda difference: difference[0])


def _without_repeats(phonemes: Sequence[str]) -> list[str]:
    return [phoneme for phoneme, _ in itertools.groupby(plain(phonemes))]
