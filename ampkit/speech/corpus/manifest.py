"""The interface of the readers in layouts/: each is given a `Source` and returns a `Manifest`."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ampkit import limits
from ampkit.audio.io import Span
from ampkit.errors import Problem
from ampkit.io import ALL_CODE_PAGES, decode, read_bytes

Format = Literal[
    "ljspeech",
    "path_text",
    "path_speaker_text",
    "path_text_speaker",
    "gpt_sovits",
    "coqui",
    "common_voice",
    "jsonl",
    "kaldi",
    "text_files",
    "speaker_text_files",
]


@dataclass(frozen=True)
class Source:
    """A list of clips, or a folder with a text file for each clip, and how to read it."""

    path: Path
    format: Format | None = None  # None has it detected.
    encoding: str | None = None
    audio: Path | None = None  # The folder that holds the clips, if the user named one.

    @functools.cached_property
    def text(self) -> str:
        """The list's text. Its lines may be of any length, since a JSON array is often one line."""
        raw = read_bytes(self.path, limits.LIST_BYTES)
        return decode(raw, self.path, self.encoding, ALL_CODE_PAGES)


@dataclass(frozen=True)
class Entry:
    """One clip as its corpus describes it, before its audio has been looked up."""

    audio: str | Path  # The id or the path as it is written, or else the file itself.
    text: str
    speaker: str | None
    file: Path
    line: int
    name: str | None = None  # Without one, a clip is named after its audio.
    span: Span | None = None  # Where the clip is in a longer recording.


@dataclass
class Manifest:
    """What a reader found in its source."""

    description: str  # The format and its columns, for the log.
    entries: list[Entry] = field(default_factory=list)
    problems: dict[str, Problem] = field(default_factory=dict)  # Unusable clips, by name.
    warnings: list[Problem] = field(default_factory=list)
    # Whether relative paths start from wherever the tool that wrote them was run.
    foreign_paths: bool = False
    # Whether every audio file should have an entry, so that any other deserves a warning.
    exhaustive: bool = True
