"""Warnings about the places where a song's labels, notes and lyrics disagree."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ampkit.errors import Problem
from ampkit.singing.align import Match
from ampkit.singing.align.syllables import lyric_form
from ampkit.singing.labels import TICKS_PER_SECOND
from ampkit.singing.phonemes import PhonemeClasses
from ampkit.singing.score.lyrics import lyric_phonemes, stray_marks
from ampkit.singing.score.melody import Note

_NOTABLE_LAG = 0.25  # An offset from the score of more than this many seconds is reported.
_MELISMA_SHARE = 0.1  # If at least this share of notes lack a lyric, they are taken as melismas.


def from_score(
    match: Match, known: set[str], classes: PhonemeClasses, path: Path
) -> Iterator[Problem]:
    """Warn where the labels in `path`, whose phonemes are `known`, differ from the score."""
    if np.abs(match.lags).max() > _NOTABLE_LAG:
        yield Problem(path, _describe_lag(match), "Matched to the notes anyway")
    differences = _differences(match, known, classes)
    if differences:
        each = (Problem(path, text, "The labels are followed", n) for _, n, text in differences)
        yield Problem.joined(*each)


def from_own_notes(match: Match, classes: PhonemeClasses, path: Path) -> Iterator[Problem]:
    """Warn where the phonemes in `path` do not fit the notes in the same file."""
    line = match.notes[0].syllables[0][0].line
    if match.unsung:
        cause = f"has no vowel for the note at {match.unsung[0][0]:.2f} s"
        if len(match.unsung) > 1:
            cause += f", or for {len(match.unsung) - 1} more"
        yield Problem(path, cause, "The phonemes are followed", line)
    rests = (sung for sung in match.notes if sung.note.pitch is None)
    labels = (label for rest in rests for syllable in rest.syllables for label in syllable)
    vowel = next((label for label in labels if label.phoneme in classes.vowels), None)
    if vowel:
        cause = (
            f"has a rest for the vowel `{vowel.phoneme}` at {vowel.start / TICKS_PER_SECOND:.2f} s"
        )
        yield Problem(path, cause, "It is trained on with no note", vowel.line)


def odd_lyrics(notes: Sequence[Note], known: set[str], score: Path) -> Iterator[Problem]:
    read = [(note, lyric_phonemes(note.lyric, known)) for note in notes]
    unread = [note for note, phonemes in read if phonemes is None]
    if unread:
        cause = (
            f"{len(unread)} of {len(notes)} lyrics are neither kana nor the labels' phonemes, "
            f"such as {unread[0].lyric[:40]!r} in bar {unread[0].bar.number}"
        )
        yield Problem(score, cause, "Those notes are matched by their timing", unread[0].line)
    held = [note for note, phonemes in read if phonemes == []]
    for note in held if len(held) < _MELISMA_SHARE * len(notes) else ():
        lyric = f"only {note.lyric[:40]!r} for its lyric" if note.lyric else "no lyric"
        cause = f"bar {note.bar.number} has a note with {lyric}"
        remedy = "It holds the vowel before, unless labelled otherwise"
        yield Problem(score, cause, remedy, note.line)
    marked = [note for note, phonemes in read if phonemes and stray_marks(note.lyric)]
    if marked:
        cause = f"bar {marked[0].bar.number} has an odd mark in the lyric {marked[0].lyric[:40]!r}"
        yield Problem(score, cause, "Such marks are passed over", marked[0].line)


def _describe_lag(match: Match) -> str:
    low, high = match.lags.min(), match.lags.max()
    if high - low > _NOTABLE_LAG:
        return f"drifts from its score: it is sung from {low:+.1f} s to {high:+.1f} s late"
    lag = np.median(match.lags)
    return f"is sung {abs(lag):.1f} s {'later' if lag > 0 else 'earlier'} than its score"


def _differences(
    match: Match, known: set[str], classes: PhonemeClasses
) -> list[tuple[float, int | None, str]]:
    """List (time, line, description) wherever the labels and the lyrics disagree."""
    found: list[tuple[float, int | None, str]] = [
        (time, None, f"at {time:.2f} s nothing is labelled for the note in bar {note.bar.number}")
        for time, note in match.unsung
    ]
    for sung in match.notes:
        labels = [label for syllable in sung.syllables for label in syllable]
        written = _without_repeats(lyric_phonemes(sung.note.lyric, known) or [], classes)
        heard = _without_repeats([label.phoneme for label in labels], classes)
        # Expect "w o" for を, as Sinsy's table has it, although singers and ampkit drop the w.
        origin = ""
        if sung.note.lyric.rstrip("ー") in ("を", "ヲ"):
            written, origin = ["w", "o"], " by Sinsy's table"
        if written and heard != written and not (sung.slurred and heard[:1] == written):
            time = labels[0].start / TICKS_PER_SECOND
            text = (
                f"at {time:.2f} s the label has `{' '.join(heard)}`, but the lyric in bar "
                f"{sung.note.bar.number} is `{' '.join(written)}`{origin}"
            )
            found.append((time, labels[0].line, text))
    return sorted(found, key=lambda difference: difference[0])


def _without_repeats(phonemes: Sequence[str], classes: PhonemeClasses) -> list[str]:
    return [phoneme for phoneme, _ in itertools.groupby(lyric_form(phonemes, classes))]
