"""A song's full-context labels, read as they are or made from phoneme labels and a score."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

from ampkit import limits
from ampkit.data.cache import entry_path, load_entry, store_entry
from ampkit.errors import BadFile, Problem
from ampkit.io import open_file, read_bytes
from ampkit.singing.align import Match, lyric_form, match_labels, sung_syllables
from ampkit.singing.corpus.discovery import SongFiles
from ampkit.singing.labels import TICKS_PER_SECOND, UNITS, Checked, Label, read_labels, read_rows
from ampkit.singing.labels.contexts import full_context_labels
from ampkit.singing.phonemes import REST, phoneme_class, vowels_among
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import Table, lyric_phonemes, spell_lyrics, stray_marks
from ampkit.singing.score.melody import Note

_NOTABLE_LAG = 0.25  # An offset from the score of more than this many seconds is reported.
_MELISMA_SHARE = 0.1  # If at least this share of notes lack a lyric, they are taken as melismas.

_KIND = "contexts-5"  # The cache key. Raise its number when the labels or their warnings change.
_MOST_WRONG_VOWELS = 0.35
_ODD_PITCH = re.compile(rb"/[DEF]:((?:[A-G]#|[CF]b)\d)")
_OTHER_UNIT = 100  # If labels and audio differ in length by this factor, the time unit is wrong.


def annotate(
    files: SongFiles, seconds: float, cache: Path, encoding: str | None, table: Table
) -> tuple[SongFiles, list[Label], list[Problem]]:
    """Return the files used, labels with sung times and full contexts, and their repairs.

    `seconds` is the length of the audio. Of several label files, the first that works is used.
    """
    errors = []
    for path in (files.labels, *files.other_labels):
        chosen = replace(files, labels=path, other_labels=())
        try:
            labels, problems = _annotate(chosen, seconds, cache, encoding, table)
        except BadFile as error:
            errors.append(error)
            continue
        if files.other_labels:
            cause = f"is one of {1 + len(files.other_labels)} label files for {files.audio.name}"
            problems.insert(0, Problem(path, cause, "This one is used"))
        return chosen, labels, problems
    raise errors[0]


def _discrepancies(match: Match, known: set[str], path: Path) -> Iterator[Problem]:
    """Warn where the labels in `path`, whose phonemes are `known`, differ from the score."""
    if np.abs(match.lags).max() > _NOTABLE_LAG:
        yield Problem(path, _describe_lag(match), "Matched to the notes anyway")
    differences = _differences(match, known)
    if differences:
        each = (Problem(path, text, "The labels are followed", n) for _, n, text in differences)
        yield Problem.joined(*each)


def _odd_lyrics(notes: Sequence[Note], known: set[str], score: Path) -> Iterator[Problem]:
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


def _without_repeats(phonemes: Sequence[str]) -> list[str]:
    return [phoneme for phoneme, _ in itertools.groupby(lyric_form(phonemes))]


def _annotate(
    files: SongFiles, seconds: float, cache: Path, encoding: str | None, table: Table
) -> Checked:
    labels = read_labels(files.labels, encoding)
    end = labels[-1].end / TICKS_PER_SECOND
    if not seconds / _OTHER_UNIT <= end <= seconds * _OTHER_UNIT:
        cause = f"ends at {end:.4g} s, but {files.audio.name} lasts {seconds:.2f} s"
        raise BadFile(files.labels, cause, UNITS, labels[-1].line)
    if not sung_syllables(labels):
        raise BadFile(files.labels, "has nothing but rests", "Label the sung phonemes")
    if labels[0].is_full_context:
        if all(label.pitch is None for label in labels):
            cause = "has no pitch in any /E: field"
            raise BadFile(files.labels, cause, "Use labels made for singing, not for speech")
        labels, problems = _with_written_times(labels, files.written, encoding)
        odd = _ODD_PITCH.search(read_bytes(files.labels))
        if odd:
            cause = f"has the pitch {odd[1].decode()}, a spelling that nnsvs cannot read"
            problems.append(Problem(files.labels, cause, "It is read as meant"))
        return labels, problems
    if files.score is None:
        stem = files.labels.stem
        remedy = f"Put {stem}.musicxml or {stem}.ust beside it, or use full-context labels"
        raise BadFile(files.labels, "has plain phonemes but no score", remedy)
    open_file(files.score, limits.TEXT_BYTES).close()  # Check its size before hashing it.
    sources = [files.labels, files.score]
    entry = entry_path(cache, _KIND, {"encoding": encoding, "table": table}, sources)
    record = load_entry(entry)
    if record is None:
        labels, problems = _from_score(labels, files.labels, files.score, encoding, table)
        record = {
            "labels": [astuple(label) for label in labels],
            # Store each problem's file as an index, since the same content may turn up under
            # another path.
            "problems": [
                [(sources.index(x.file), x.cause, x.remedy, x.line) for x in problem.each()]
                for problem in problems
            ],
        }
        store_entry(entry, record)
    problems = [
        Problem.joined(*(Problem(sources[index], *rest) for index, *rest in each))
        for each in record["problems"]
    ]
    return [Label(*row) for row in record["labels"]], problems


def _with_written_times(labels: list[Label], path: Path | None, encoding: str | None) -> Checked:
    if path is None:
        return labels, []
    rows = read_rows(path, encoding)
    if len(rows) != len(labels):
        cause = f"has {len(rows)} labels, but the aligned file has {len(labels)}"
        return labels, [Problem(path, cause, "The written times are taken from the contexts")]
    return [replace(x, written=row.start) for x, row in zip(labels, rows, strict=True)], []


def _from_score(
    labels: Sequence[Label], path: Path, score: Path, encoding: str | None, table: Table
) -> Checked:
    notes, problems = read_score(score, encoding)
    ends = _rest_by_another_name(labels)
    if ends:
        labels = [replace(x, text=REST) if x.phoneme == ends else x for x in labels]
        problems.append(Problem(path, f"opens and closes with `{ends}`", "It is read as a rest"))
    known = {label.phoneme for label in labels}
    notes, unspelled = spell_lyrics(notes, table, known, vowels_among(known), score)
    problems += unspelled
    match = match_labels(labels, notes)
    wrong = match.wrong_vowels
    if wrong > _MOST_WRONG_VOWELS:
        cause = f"{wrong:.0%} of its vowels are not those of the lyrics in {score.name}"
        raise BadFile(path, cause, "Check that both are of one song")
    problems += _discrepancies(match, known, path)
    problems += _odd_lyrics([note for note in notes if note.pitch is not None], known, score)
    return full_context_labels(match.notes), problems


def _rest_by_another_name(labels: Sequence[Label]) -> str | None:
    """Find an unusual name for rests, such as UTAU's R, as the song's first and last label."""
    first, name = labels[0], labels[0].phoneme
    if name != labels[-1].phoneme or phoneme_class(name) != "c":
        return None
    if first.start != 0 or first.end <= TICKS_PER_SECOND // 5:
        return None
    return name if sung_syllables([label for label in labels if label.phoneme != name]) else None
