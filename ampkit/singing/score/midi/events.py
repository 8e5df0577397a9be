"""Splitting a Standard MIDI File into tracks of events.

mido decodes the channel messages, but its file reader is not used. That drops the delta time of a
meta event that it does not know, so every later note is early. It also refuses a whole file for a
chunk of another kind, which the standard says to skip, or for a faulty key signature.
"""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from ampkit import limits
from ampkit.errors import BadFile
from ampkit.io import read_bytes

EXPORT_AGAIN = "Export it again from your editor"

_META, _SYSTEM_EXCLUSIVE = 0xFF, (0xF0, 0xF7)
_END_OF_TRACK = 0x2F
_ONE_DATA_BYTE = range(0xC0, 0xE0)  # Program changes and channel pressure. The others have two.


class Meta(IntEnum):
    """The types of meta event that are used."""

    TEXT = 0x01
    TRACK_NAME = 0x03
    LYRIC = 0x05
    TEMPO = 0x51
    TIME_SIGNATURE = 0x58
    KEY_SIGNATURE = 0x59


@dataclass
class Track:
    """A track's events, each with its position in quarter notes."""

    # mido's messages by their channel, which counts from 1 as it does in an editor.
    channels: dict[int, list[tuple[float, Any]]] = field(default_factory=lambda: defaultdict(list))
    # The data of the meta events, by their type.
    meta: dict[int, list[tuple[float, bytes]]] = field(default_factory=lambda: defaultdict(list))
    end: float = 0.0


def read_tracks(path: Path) -> list[Track]:
    raw = _unwrap(read_bytes(path, limits.MIDI_BYTES))
    if not raw.startswith(b"MThd"):
        raise BadFile(path, "is not a MIDI file, since it does not start with MThd", EXPORT_AGAIN)
    chunks = _chunks(raw)
    _, header, _ = next(chunks, (b"", b"", 0))
    if len(header) < 6:
        raise BadFile(path, "is cut short in its header", EXPORT_AGAIN)
    layout, count, resolution = struct.unpack_from(">HHh", header)
    limits.check_count(path, count, limits.PARTS, "tracks")
    if resolution <= 0:
        cause = "counts time in SMPTE frames" if resolution else "has 0 ticks to a beat"
        raise BadFile(path, f"{cause}, so it has no beats", "Export it with ticks to a beat (PPQ)")
    if layout == 2 and count > 1:
        cause = "is in MIDI format 2, whose tracks are separate pieces"
        raise BadFile(path, cause, "Export the song in format 0 or 1")

    tracks: list[Track] = []
    for name, data, size in chunks:
        if name != b"MTrk":
            continue
        number = len(tracks) + 1
        limits.check_count(path, number, limits.PARTS, "tracks")
        if len(data) < size:
            cause = f"is cut short: track {number} has {len(data):,} of its {size:,} bytes"
            raise BadFile(path, cause, "Copy or export it again")
        try:
            tracks.append(_read_track(io.BytesIO(data), size, resolution))
        except ValueError as error:
            raise BadFile(path, f"is damaged in track {number} ({error})", EXPORT_AGAIN) from error
    if len(tracks) < count:
        cause = f"is cut short: it has {len(tracks)} of its {count} tracks"
        raise BadFile(path, cause, "Copy or export it again")
    return tracks


def _unwrap(raw: bytes) -> bytes:
    """Take off the RIFF container in which Windows keeps a MIDI file."""
    if raw.startswith(b"RIFF") and raw[8:12] == b"RMID":
        return raw[max(raw.find(b"MThd"), 0) :]
    return raw


def _chunks(raw: bytes) -> Iterator[tuple[bytes, bytes, int]]:
    """Yield each chunk's name, its data, and the size that the data should have."""
    offset = 0
    while offset + 8 <= len(raw):
        name, size = struct.unpack_from(">4sI", raw, offset)
        offset += 8
        yield name, raw[offset : offset + size], size
        offset += size


def _read_track(stream: io.BytesIO, size: int, resolution: int) -> Track:
    """Read a track's events. Raise `ValueError` for one that is malformed."""
    from mido import Message

    track, ticks, running_status = Track(), 0, None
    while stream.tell() < size:
        ticks += _variable_number(stream)
        track.end = beat = ticks / resolution
        status = _take(stream, 1)[0]
        if status == _META:
            kind = _take(stream, 1)[0]
            if kind == _END_OF_TRACK:
                break
            track.meta[kind].append((beat, _take(stream, _variable_number(stream))))
        elif status in _SYSTEM_EXCLUSIVE:
            _take(stream, _variable_number(stream))
        else:
            if status < 0x80:  # This is already data, and the last status byte still applies.
                stream.seek(-1, io.SEEK_CUR)
            else:
                running_status = status
            if running_status is None or running_status >= 0xF0:
                raise ValueError(f"no event starts with the byte {status:#04x}")
            data = _take(stream, 1 if running_status in _ONE_DATA_BYTE else 2)
            # Some editors write a velocity or a volume above the largest one.
            message = Message.from_bytes([running_status, *data[:-1], min(data[-1], 127)])
            track.channels[message.channel + 1].append((beat, message))
    return track


def _take(stream: io.BytesIO, count: int) -> bytes:
    data = stream.read(count)
    if len(data) < count:
        raise ValueError("an event runs past the track's end")
    return data


def _variable_number(stream: io.BytesIO) -> int:
    """Read a number of up to four bytes. Each has seven bits, and a high bit if more follow."""
    number = 0
    for _ in range(4):
        byte = _take(stream, 1)[0]
        number = number << 7 | byte & 0x7F
        if byte < 0x80:
            return number
    raise ValueError("a time or a length has more than four bytes")
