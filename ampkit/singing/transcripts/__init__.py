"""Reading a recording's phonemes, and any notes that come with them, from a file of any format.

To add a format, write a reader that returns a `Transcript`, and list it here.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ampkit.errors import BadFile
from ampkit.io import open_file
from ampkit.singing.labels import read_labels
from ampkit.singing.transcripts import audacity, diffsinger, opencpop, textgrid
from ampkit.singing.transcripts.transcript import Row, Transcript

_HEAD_BYTES = 8192  # A format is recognised by this much of the file's start.


@dataclass(frozen=True)
class SongFormat:
    """A format with one file for each recording."""

    name: str
    suffix: str
    read: Callable[[Path, str | None], Transcript]
    # What its first lines must hold, if files of other kinds share its suffix.
    signature: bytes = b""


@dataclass(frozen=True)
class ListFormat:
    """A format with one row for each recording."""

    name: str
    suffix: str
    read: Callable[[Path, str | None], Iterator[Row]]
    signature: bytes


def _read_hts(path: Path, encoding: str | None) -> Transcript:
    return Transcript(read_labels(path, encoding))


HTS = SongFormat("HTS labels", ".lab", _read_hts)
# Of several files for one recording, the first that works is used, in this order.
FORMATS = (
    HTS,
    ListFormat("DiffSinger's list", ".csv", diffsinger.read_rows, diffsinger.SIGNATURE),
    SongFormat("DiffSinger's .ds", ".ds", diffsinger.read_ds),
    ListFormat("Opencpop's list", ".txt", opencpop.read_rows, opencpop.SIGNATURE),
    SongFormat("TextGrid", ".textgrid", textgrid.read),
    SongFormat("Audacity's labels", ".txt", audacity.read, audacity.SIGNATURE),
)


def format_of(path: Path) -> SongFormat | ListFormat | None:
    """Recognise a file of labels. A readme, a file of lyrics or the like gives None."""
    for candidate in FORMATS:
        if path.suffix.lower() != candidate.suffix:
            continue
        # A list that has the usual name is read whatever it holds, so that its flaws are reported.
        is_named = isinstance(candidate, ListFormat) and path.stem.lower() == "transcriptions"
        if is_named or not candidate.signature or _has_signature(path, candidate.signature):
            return candidate
    return None


def _has_signature(path: Path, signature: bytes) -> bool:
    try:
        with open_file(path, None) as file:
            head = file.read(_HEAD_BYTES)
    except BadFile:
        return False
    # Signatures are ASCII, which every accepted encoding spells alike but for UTF-16's zeros.
    head = head.replace(b"\0", b"").replace(b"\r", b"\n")
    return re.search(signature, head, re.IGNORECASE | re.MULTILINE) is not None
