"""The text file that Audacity exports from a label track."""

import itertools
from dataclasses import replace
from pathlib import Path

from ampkit.errors import BadFile, Problem
from ampkit.singing.labels import (
    SLACK,
    TICKS_PER_SECOND,
    Label,
    join_labels,
    parse_rows,
    split_rows,
)
from ampkit.singing.phonemes import REST
from ampkit.singing.transcripts.transcript import Transcript, with_rests

# A line that starts with two times, of which the second has decimals or is in units of 100 ns.
SIGNATURE = (
    rb'^\W{0,9}\d[\d.]*+(?:e[-+]\d++)?(?:,\d++)??[\t ;,"]++'
    rb'(?:\d++[.,]\d++(?:e[-+]\d++)?|\d{5,}+)(?![^\s;,"])'
)


def read(path: Path, encoding: str | None) -> Transcript:
    """Read regions as phonemes. With no regions, each point label starts a phoneme."""
    rows = split_rows(path, encoding)
    regions = [(line, fields) for line, fields in rows if not _is_point(fields)]
    labels = parse_rows(path, regions or rows, in_seconds=True)
    if labels[0].is_full_context:
        return Transcript(join_labels(path, labels))
    for previous, label in itertools.pairwise(labels):
        if label.start < previous.start:
            cause = "goes back in time, as an export of several label tracks does"
            raise BadFile(path, cause, "Export only the track of phonemes", label.line)
    if not regions:
        ends = [label.start for label in (*labels[1:], labels[-1])]
        labels = [replace(label, end=end) for label, end in zip(labels, ends, strict=True)]
        remarks = ["Each point label is the start of a phoneme"]
        return Transcript(with_rests(path, labels), open_ended=True, remarks=remarks)
    problems = []
    points = [line for line, fields in rows if _is_point(fields)]
    if points:
        cause = f"has {len(points)} point labels among its regions"
        problems.append(Problem(path, cause, "They are passed over as comments", points[0]))
    closing = Label(labels[-1].end, labels[-1].end, REST, labels[-1].line)
    remarks = []
    if any(0 < after.start - before.end <= SLACK for before, after in itertools.pairwise(labels)):
        remarks.append(f"Gaps of up to {1000 * SLACK // TICKS_PER_SECOND} ms are closed")
    labels = with_rests(path, [*labels, closing])
    return Transcript(labels, open_ended=True, problems=problems, remarks=remarks)


def _is_point(fields: list[str]) -> bool:
    return len(fields) > 1 and fields[0] == fields[1]
