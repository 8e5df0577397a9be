"""Lists with one clip a line, in columns: LJSpeech, VITS, GPT-SoVITS, and any with a header."""

from collections import Counter

from ampkit.errors import BadFile
from ampkit.speech.corpus.layouts.columns import infer_roles
from ampkit.speech.corpus.layouts.records import add_records
from ampkit.speech.corpus.layouts.table import Table, looks_like_path, read_table
from ampkit.speech.corpus.manifest import Format, Manifest, Source

# The columns that each format may have.
_COLUMNS: dict[Format, list[tuple[str, ...]]] = {
    "ljspeech": [("audio", "text"), ("audio", "text", "normalized")],
    "path_text": [("audio", "text"), ("audio", "text", "ignored")],
    "path_speaker_text": [("audio", "speaker", "text")],
    "path_text_speaker": [("audio", "text", "speaker")],
    "gpt_sovits": [("audio", "speaker", "language", "text")],
}


def read(source: Source) -> Manifest:
    table = read_table(source)
    if "ph_seq" in table.rows[0][1]:
        cause = "is DiffSinger's list of phonemes and their durations"
        raise BadFile(source.path, cause, "For songs, set recipe=mdn_svs")
    if source.format == "coqui" or (table.header and not source.format):
        if not table.header:
            line = table.rows[0][0]
            raise BadFile(source.path, "has no header", "Begin it with audio_file|text", line)
        kind, columns = "coqui", table.header
        if source.format:  # This is how a Common Voice list is trained as one speaker.
            columns = tuple("ignored" if role == "client" else role for role in columns)
    elif source.format:
        kind, columns = source.format, _columns_of(source.format, table)
    else:
        kind, columns = _detect(table)
    records, problems = table.records(columns)
    description = f"{kind} ({'|'.join(columns)})"
    manifest = Manifest(description, problems=problems, foreign_paths=kind == "gpt_sovits")
    add_records(manifest, source.path, records)
    return manifest


def _usual_rows(table: Table) -> list[list[str]]:
    """Return the rows that have the most common number of columns."""
    widths = Counter(len(cells) for _, cells in table.rows if len(cells) > 1)
    if not widths:
        raise BadFile(table.source.path, "lists no clips", "Write one clip a line, as id|text")
    # In a tie use the smaller number: a stray | is likelier than a lost one.
    width = min(widths, key=lambda count: (-widths[count], count))
    return [cells for _, cells in table.rows if len(cells) == width]


def _columns_of(kind: Format, table: Table) -> tuple[str, ...]:
    """Return the columns of the format that the user chose, if the list has them."""
    widths = Counter(len(cells) for _, cells in table.rows)
    columns = max(_COLUMNS[kind], key=lambda roles: widths[len(roles)])
    rows = _usual_rows(table)
    fits = widths[len(columns)] and len(rows[0]) <= max(3, len(columns))
    if fits and "ignored" in columns:
        # Do not ignore what must be the text, and keep a name or a number in its place.
        texts = {row[1] for row in rows}
        fits = (len(texts) > 1 or len(rows) == 1) and any(map(str.isalpha, "".join(texts)))
    if not fits:
        cause = f"has {len(rows[0])} columns, which is not the {kind} format"
        raise BadFile(table.source.path, cause, "Set data.format to another, or leave it out")
    return columns


def _detect(table: Table) -> tuple[str, tuple[str, ...]]:
    """Return the format that the list is nearest to, and the role of each column."""
    rows = _usual_rows(table)
    if len(rows[0]) == 2:
        paths = sum(looks_like_path(row[0]) for row in rows)
        return "path_text" if 2 * paths > len(rows) else "ljspeech", ("audio", "text")
    columns = infer_roles(table.source.path, rows)
    exact = next((kind for kind, known in _COLUMNS.items() if columns in known), None)
    if exact or "speaker" not in columns:
        return exact or "path_text", columns
    speaker_first = columns.index("speaker") < columns.index("text")
    return "path_speaker_text" if speaker_first else "path_text_speaker", columns
