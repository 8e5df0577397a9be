"""Turning rows with named fields into entries. Lists with a header and JSON share the names."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ampkit.audio.io import Span
from ampkit.errors import BadFile, Problem, some_of
from ampkit.speech.corpus.manifest import Entry, Manifest

# The names for each role. If a row has two for one role, the first listed here wins.
_HEADINGS = {
    "audio": (
        *("audio_file", "audio_path", "audio_filepath", "audio"),
        *("wav_file", "wav_filename", "wav_path", "wav"),
        *("file_name", "filename", "file_path", "filepath", "file", "path"),
        *("audio_file_name", "audio_filename", "audio_file_path", "id", "name"),
        *("ファイル名", "ファイル"),
    ),
    "text": (
        *("text", "transcript", "transcription", "sentence", "テキスト"),
        *("raw_text", "raw_transcription", "text_original", "original_text"),
        *("transcripts", "transcriptions", "sentences", "txt"),
    ),
    "normalized": (
        *("normalized", "normalized_text", "normalized_transcription"),
        *("text_normalized", "normalized_transcript", "normalised_text"),
    ),
    "speaker": (
        *("speaker_name", "speaker", "speaker_id", "speakerid", "spk", "spk_id", "spk_name"),
        *("speakername", "spkid", "voice_name", "voice_id", "voice", "narrator", "reader"),
        *("reader_id", "character", "character_name", "話者", "说话人", "화자"),
    ),
    "client": ("client_id",),
    "offset": ("offset",),
    "duration": ("duration",),
    "start": ("start", "start_time"),
    "end": ("end", "end_time"),
    "language": ("language", "lang", "locale"),
    "emotion": ("emotion", "emotion_name", "style"),
    "up_votes": ("up_votes",),
    "down_votes": ("down_votes",),
}
_UNFOLLOWED = ("language", "emotion")  # These change the sound, and the model is not given them.
_CLIENT_CHARACTERS = 16  # A longer client_id is a hash, which nobody would type.


class Record(NamedTuple):
    """One row's line number, and its fields by their roles."""

    line: int
    fields: Mapping[str, str]


def roles_of(headings: Sequence[str]) -> tuple[str, ...]:
    """Return the role of each heading, which is "ignored" if it has none."""
    names = [heading.lower().replace(" ", "_") for heading in headings]
    roles = {}
    for role, known in _HEADINGS.items():
        roles[next((name for name in known if name in names), None)] = role
    return tuple(roles.get(name, "ignored") for name in names)


def describes_clip(roles: Sequence[str]) -> bool:
    return "audio" in roles and ("text" in roles or "normalized" in roles)


def add_records(
    manifest: Manifest, path: Path, records: Sequence[Record], *, nemo_offsets: bool = False
) -> None:
    """Add an entry or a problem for each record, and warn of the fields that are not followed.

    Times cut a clip out of its audio only if other clips share the file. Otherwise they are taken
    to say where the file was cut from, except that with `nemo_offsets` an offset always cuts.
    """
    uses = Counter(fields["audio"] for _, fields in records)
    for record in records:
        line, fields = record
        audio = fields["audio"]
        is_cut = uses[audio] > 1 or (nemo_offsets and "offset" in fields)
        try:
            span = _span(path, record) if is_cut else None
        except BadFile as error:
            manifest.problems[row_name(audio, line)] = error.problem
            continue
        text = fields.get("normalized") or fields.get("text", "")
        speaker = fields.get("speaker") or _short_name(fields.get("client", ""))
        manifest.entries.append(Entry(audio, text, speaker or None, path, line, span=span))
    for role in _UNFOLLOWED:
        values = sorted({fields.get(role, "").lower() for _, fields in records} - {""})
        if len(values) > 1:
            cause = f"gives each clip's {role} ({some_of(values, 5)}), which is not followed"
            remedy = "To keep them apart, give each a speaker's name of its own"
            manifest.warnings.append(Problem(path, cause, remedy))


def row_name(start: str, line: int) -> str:
    """Name a row that is too broken to have a clip's name."""
    return f"{start[:40]} (line {line})"


def _short_name(client: str) -> str:
    """Shorten a client_id to its start and a hash, which tells apart ids that start alike.

    The name does not depend on the other ids, so it stays the same in every release of a corpus.
    """
    if len(client) <= _CLIENT_CHARACTERS:
        return client
    return f"{client[:8]}-{hashlib.sha256(client.encode()).hexdigest()[:6]}"


def _span(path: Path, record: Record) -> Span | None:
    """Return the part of its audio that a record means, or None for all of it."""
    line, fields = record
    if fields.get("start") and fields.get("end"):
        start, end = _number(fields["start"]), _number(fields["end"])
    elif fields.get("offset") or fields.get("duration"):
        start = _number(fields.get("offset") or "0")
        # NeMo reads to the end of the file if the duration is absent or 0.
        end = start + (_number(fields.get("duration") or "0") or math.inf)
    else:
        return None
    if not 0 <= start < end:
        remedy = "Give an offset and a duration, or a start and an end, in seconds"
        raise BadFile(path, "is not a span of a recording", remedy, line)
    return start, None if end == math.inf else end


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
