"""Reading a score of any format."""

from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.singing.score.melody import TOO_LONG, Note
from ampkit.singing.score.musicxml import read_musicxml
from ampkit.singing.score.ust import read_ust

SUFFIXES = (".musicxml", ".mxl", ".xml", ".ust")


def read_score(
    path: Path, encoding: str | None, part: str | None = None
) -> tuple[list[Note], list[Problem]]:
    """Return one part's notes, with their lyrics as written, and any warnings."""
    if path.suffix.lower() not in SUFFIXES:
        raise BadFile(path, "is not a kind of score that can be read", "Export MusicXML or UST")
    if path.suffix.lower() != ".ust":
        notes, problems = read_musicxml(path, encoding, part)
    elif part in (None, "1"):
        notes, problems = read_ust(path, encoding), []
    else:
        raise BadFile(path, f"has no part {part}, since a UST has only one", "Leave part out")
    if all(note.pitch is None for note in notes):
        raise BadFile(path, "has no notes", "Export the score again, with the sung part")
    limits.check_seconds(path, notes[-1].end, TOO_LONG)
    longest = max(len(note.lyric) for note in notes)
    limits.check_count(path, longest, limits.LYRIC_CHARACTERS, "characters in a lyric")
    return notes, problems
