"""The most that ampkit reads, so that no file can hang it or fill the memory.

Each is far above real use. docs/files.md lists them.
"""

from pathlib import Path

from ampkit.errors import BadFile

MB = 10**6

LIST_BYTES = 100 * MB  # A transcript list or a Kaldi table: over half a million clips.
TEXT_BYTES = 20 * MB  # Any other text file, and a score once it is unpacked.
YAML_BYTES = MB
LINE_CHARACTERS = 100_000
LABEL_CHARACTERS = 2000  # A full context has about 300.
LABELS = 100_000
QUESTIONS = 5000
INNER_WILDCARDS = 2  # In a numeric question, where each multiplies the time to match.

AUDIO_BYTES = 4000 * MB
SECONDS = 3600  # Of a song, a score, or a clip of speech.
SAMPLE_RATE = 384_000

XML_DEPTH = 50  # MusicXML needs about 10.
XML_ELEMENTS = 1_000_000
SCORE_SYMBOLS = 100_000  # Bars, notes and marks, in all parts.
BAR_SYMBOLS = 2000
NOTE_DETAILS = 200  # The elements in one note or mark.
PARTS = 200
LYRIC_CHARACTERS = 200
NOTES = 20_000  # In one part, with its repeats played out.
BARS = 5000  # Likewise.
REPEATS = 100  # The times that one passage is played.


def check_count(path: Path, count: int, limit: int, what: str, line: int | None = None) -> None:
    if count > limit:
        cause = f"is over the limit of {limit:,} {what}"
        raise BadFile(path, cause, "Check that it is the right file, or split it", line)


def check_bytes(path: Path, size: int, limit: int, verb: str = "has") -> None:
    if size > limit:
        cause = f"{verb} {size / MB:,.1f} MB, and the limit is {limit // MB:,} MB"
        raise BadFile(path, cause, "Check that it is the right file, or split it")


def check_seconds(path: Path, seconds: float, remedy: str, line: int | None = None) -> None:
    if seconds > SECONDS:
        cause = f"lasts {seconds / 60:,.1f} minutes, and the limit is {SECONDS // 60}"
        raise BadFile(path, cause, remedy, line)
