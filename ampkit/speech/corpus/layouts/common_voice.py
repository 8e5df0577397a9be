"""Mozilla's Common Voice: tab-separated lists with listeners' votes, beside clips/."""

import statistics

from ampkit.errors import BadFile, Problem
from ampkit.speech.corpus.layouts.records import Record, add_records, row_name
from ampkit.speech.corpus.layouts.table import read_table
from ampkit.speech.corpus.manifest import Manifest, Source

_HEADER_CHARACTERS = 1000  # The header is within this much of the top.


def recognises(source: Source) -> bool:
    top = source.text[:_HEADER_CHARACTERS]
    return "client_id" in top and "sentence" in top and "path" in top


def read(source: Source) -> Manifest:
    path, name = source.path, source.path.stem.lower()
    if name == "invalidated":
        cause = "lists the clips that listeners rejected"
        raise BadFile(path, cause, "Set data.root to validated.tsv")
    table = read_table(source)
    if "client" not in table.header:
        cause = "has no header with client_id, path and sentence"
        raise BadFile(path, cause, "Set data.format to another, or leave it out")
    records, problems = table.records(table.header)
    # clips/ also holds the clips of the release's other lists.
    manifest = Manifest("common_voice", problems=problems, exhaustive=False)
    widths = {line: len(cells) for line, cells in table.rows}
    widest = max(len(table.header), statistics.mode(widths.values()))
    usable = []
    for record in records:
        # The last column is usually empty, so a stray tab would otherwise cut a sentence short.
        if widths[record.line] > widest:
            problem = Problem(path, "has a tab inside a cell", "Remove it", record.line)
        elif _is_rejected(record):
            problem = Problem(path, "was voted down by listeners", "Remove the line", record.line)
        else:
            usable.append(record)
            continue
        manifest.problems[row_name(record.fields["audio"], record.line)] = problem
    add_records(manifest, path, usable)
    if name == "other":
        cause = "lists the clips that listeners have not yet confirmed"
        manifest.warnings.append(Problem(path, cause, "Prefer validated.tsv"))
    return manifest


def _is_rejected(record: Record) -> bool:
    """Go by the votes too, since a list may have been renamed, or joined to another."""
    try:
        up, down = (float(record.fields.get(x, "")) for x in ("up_votes", "down_votes"))
    except ValueError:
        return False
    return down >= max(up, 2)
