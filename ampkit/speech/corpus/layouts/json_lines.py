"""JSON manifests, as NeMo and Hugging Face write them: one object a line, or an array of them."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile, Problem, some_of
from ampkit.io import TITLE_LINES, content_lines
from ampkit.speech.corpus.layouts.records import (
    Record,
    add_records,
    describes_clip,
    roles_of,
    row_name,
)
from ampkit.speech.corpus.manifest import Manifest, Source

SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest")

_START = re.compile(r'\s*+\[?\s*+\{\s*+"')
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LHOTSE_KEYS = {"supervisions", "recording_id", "sources"}
_REMEDY = 'Write one clip a line, as {"audio_filepath": "a.wav", "text": "Hello."}'
# Numbers stay as they are written, as in any other list. A text may hold a raw tab.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)

_roles_of = functools.lru_cache(roles_of)  # Nearly every line has the same keys.


def recognises(source: Source) -> bool:
    return source.path.suffix.lower() in SUFFIXES or _START.match(source.text) is not None


def read(source: Source) -> Manifest:
    path, records, problems = source.path, [], {}
    for line, value in _values(source):
        try:
            records.append(_record(path, line, value))
        except BadFile as error:
            problems[row_name(path.name, line)] = error.problem
    if not records:
        raise BadFile.of(next(iter(problems.values()), Problem(path, "lists no clips", _REMEDY)))
    manifest = Manifest("jsonl", problems=problems, foreign_paths=True)
    add_records(manifest, path, records, nemo_offsets=True)
    return manifest


def _values(source: Source) -> Iterator[tuple[int, object]]:
    """Yield each value with its line. A line that is not JSON gives its `BadFile` instead."""
    lines = list(content_lines(source.text))
    objects = sum(text.startswith("{") and text.endswith(("}", "},")) for _, text in lines)
    if 2 * objects < len(lines) or source.text.lstrip().startswith("["):
        yield from _document(source)
        return
    # Parse each line alone, so that a broken one costs only its own clip.
    for line, text in lines:
        if line <= TITLE_LINES and not any(mark in text for mark in '{}"'):
            continue
        try:
            limits.check_count(source.path, len(text), limits.LINE_CHARACTERS, "characters", line)
            yield line, _DECODER.decode(text.removesuffix(","))
        except (json.JSONDecodeError, RecursionError) as error:
            yield line, _not_json(source.path, error, line)
        except BadFile as error:
            yield line, error


def _document(source: Source) -> Iterator[tuple[int, object]]:
    """Yield the objects of an array, or objects that are each spread over several lines."""
    text, line, start, end = source.text, 1, 0, 0
    while True:
        gap = _BETWEEN_OBJECTS.match(text, end)
        assert gap  # The pattern also matches nothing.
        line += text.count("\n", start, gap.end())
        start = gap.end()
        if start == len(text):
            return
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise _not_json(source.path, error, getattr(error, "lineno", line)) from error
        yield line, value


def _not_json(path: Path, error: Exception, line: int) -> BadFile:
    reason = "it is nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return BadFile(path, f"is not JSON ({reason})", _REMEDY, line)


def _record(path: Path, line: int, value: object) -> Record:
    if isinstance(value, BadFile):
        raise value
    if not isinstance(value, dict):
        raise BadFile(path, "has a value that is not a JSON object", _REMEDY, line)
    if not _LHOTSE_KEYS.isdisjoint(value) and "audio_filepath" not in value and "id" in value:
        cause = "is one of lhotse's manifests, which are not read"
        raise BadFile(path, cause, "Convert them with `lhotse kaldi export`", line)
    # Hugging Face nests an audio file's path, as {"audio": {"path": ...}}.
    flat = {key: x.get("path") if isinstance(x, dict) else x for key, x in value.items()}
    cells = {key: x.strip() for key, x in flat.items() if isinstance(x, str)}
    roles = _roles_of(tuple(cells))
    if not describes_clip(roles):
        keys = some_of([ascii(key[:20]) for key in value], 8) or "none"
        cause = f"gives no {'text' if 'audio' in roles else 'audio file'}: its keys are {keys}"
        raise BadFile(path, cause, _REMEDY, line)
    fields = dict(zip(roles, cells.values(), strict=True))
    fields.pop("ignored", None)
    for role in fields.keys() & {"text", "normalized"}:
        fields[role] = " ".join(fields[role].split())
    if any(_SURROGATE.search(x) for role, x in fields.items() if role != "audio"):
        raise BadFile(path, "has half of a character, as a \\u escape", "Remove it", line)
    return Record(line, fields)
