"""Kaldi's data folders: wav.scp and text, and also utt2spk and segments if they are present."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from ampkit import limits
from ampkit.audio.io import Span
from ampkit.errors import BadFile, Problem
from ampkit.io import ALL_CODE_PAGES, content_lines, read_text, unquote
from ampkit.speech.corpus.audio_paths import visible_paths
from ampkit.speech.corpus.manifest import Entry, Manifest, Source

# wav.scp values that are not paths: a pipe, standard input, or an offset into an archive.
_NOT_A_FILE = re.compile(r"^\||\|$|^-$|\.ark:\d+$")


class _Row(NamedTuple):
    value: str
    line: int


def read(source: Source) -> Manifest:
    """Read the folder that holds `source`, which is any of its tables."""
    folder = source.path.parent
    problems: dict[str, Problem] = {}
    present = {path.name.lower(): path for path in visible_paths(folder)}

    def table(name: str, *, optional: bool = False) -> dict[str, _Row]:
        path, rows = present.get(name, folder / name), dict[str, _Row]()
        if optional and not path.exists():
            return rows
        content = read_text(path, source.encoding, ALL_CODE_PAGES, limits.LIST_BYTES)
        for line, text in content_lines(content):
            key, *rest = text.split(maxsplit=1)
            if key in rows:
                cause = f"repeats the {key} of line {rows[key].line}"
                problems[f"{key} ({name}:{line})"] = Problem(path, cause, "Remove one", line)
            rows.setdefault(key, _Row(unquote("".join(rest)), line))
        return rows

    audio, texts = table("wav.scp"), table("text")
    speakers, segments = table("utt2spk", optional=True), table("segments", optional=True)
    # When speakers are unknown, Kaldi's convention is to use each utterance's id as its speaker.
    named = any(row.value != name for name, row in speakers.items())
    entries = []
    for name, row in texts.items():
        try:
            recording, span = name, None
            if segments:
                recording, span = _segment(folder, name, segments, row.line)
            path = _audio(folder, recording, audio, row.line)
            speaker = _look_up(folder, "utt2spk", name, speakers, row.line).value if named else None
        except BadFile as error:
            problems[name] = error.problem
        else:
            entries.append(Entry(path, row.value, speaker, folder / "text", row.line, name, span))
    listed, file = (segments, "segments") if segments else (audio, "wav.scp")
    for name in listed.keys() - texts.keys():
        cause = f"{name} has no line in `text`"
        problems[name] = Problem(folder / file, cause, "Add one", listed[name].line)
    return Manifest("kaldi", entries, problems)


def _look_up(folder: Path, file: str, key: str, rows: dict[str, _Row], line: int) -> _Row:
    if key not in rows or not rows[key].value:
        raise BadFile(folder / "text", f"{key} has no line in {file}", "Add one", line)
    return rows[key]


def _audio(folder: Path, recording: str, audio: dict[str, _Row], line: int) -> str:
    row = _look_up(folder, "wav.scp", recording, audio, line)
    if _NOT_A_FILE.search(row.value):
        cause = "gives a shell command or an archive for its audio, and ampkit runs no commands"
        raise BadFile(folder / "wav.scp", cause, "Give the path of an audio file", row.line)
    return row.value


def _segment(folder: Path, name: str, segments: dict[str, _Row], line: int) -> tuple[str, Span]:
    row = _look_up(folder, "segments", name, segments, line)
    try:
        recording, *times = row.value.split()
        start, end = map(float, times)
    except ValueError:
        start = end = math.nan
    if not (0 <= start < math.inf and (start < end < math.inf or end == -1)):
        remedy = "Write utterance, recording, start and end, in seconds"
        raise BadFile(folder / "segments", "is not a span of a recording", remedy, row.line)
    return recording, (start, None if end == -1 else end)
