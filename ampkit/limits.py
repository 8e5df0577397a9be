"""Size limits on input files, so that no file can hang ampkit or exhaust its memory.

Each limit is far above what real files need. docs/files.md lists them.
"""

from pathlib import Path

from ampkit.errors import BadFile

MB = 10**6

LIST_BYTES = 100 * MB  # A transcript list or a Kaldi table: over half a million clips.
TEXT_BYTES = 20 * MB  # Any other text file, and a score once it is unpacked.
YAML_BYTES = MB  # The configs of an nnsvs model.
MIDI_BYTES = 2 * MB  # A song with a full band has about a tenth of a megabyte.
LINE_CHARACTERS = 100_000
LABEL_CHARACTERS = 2000  # An HTS full-context label has about 300.
LABELS = 100_000
QUESTIONS = 5000
# The most inner wildcards in a numeric (CQS) question. Each multiplies the matching time.
INNER_WILDCARDS = 2

AUDIO_BYTES = 4000 * MB
SECONDS = 3600  # The duration of a song, a score, or a clip of speech.
SAMPLE_RATE = 384_000

XML_DEPTH = 50  # MusicXML needs about 10.
XML_ELEMENTS = 1_000_000
YAML_DEPTH = 50  # A .ustx file needs 8.
YAML_VALUES = 2_000_000  # In a .ustx file, with its aliases expanded. A curve's point has two.
SCORE_SYMBOLS = 100_000  # Bars, notes and marks, in all parts.
BAR_SYMBOLS = 2000
NOTE_DETAILS = 200  # XML elements inside one note or mark.
PARTS = 200
BEATS, BEAT_UNIT = 64, 256  # The two numbers of a time signature.
LYRIC_CHARACTERS = 200
NOTES = 20_000  # Notes in one part, after expanding repeats.
BARS = 5000  # Bars in one part, after expanding repeats.
REPEATS = 100  # How many times one passage may be played.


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
