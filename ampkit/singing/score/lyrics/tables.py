"""Lyric tables: ENUNU's, CMUdict's, DiffSinger's, Opencpop's and OpenUtau's."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from ampkit import limits
from ampkit.errors import BadFile
from ampkit.io import content_lines, open_file, read_text, unquote
from ampkit.singing.score.lyrics.arpabet import Notation, has_stress, is_arpabet
from ampkit.singing.score.lyrics.words import APOSTROPHES, PUNCTUATION

log = logging.getLogger(__name__)

# As in CMUdict, a word's further pronunciations are under "word(2)", "word(3)" and so on.
Table = Mapping[str, Sequence[str]]
Entry = tuple[int, str, list[str]]  # The line, the lyric and its phonemes.

_CMUDICT_COMMENT = ";;;"
# A header or title is recognised by a word of five letters or more, which no phoneme has.
_HEADING = re.compile(r"\S{5,}|\S+ (.* )?[^\W\d_ぁ-ー]{5,}( .*)?")
_BARRED = re.compile(r"\|?\s*+[^\s|]++\s*+\|(?!\\)")  # "|\" is a phoneme of X-SAMPA.
_RULE = re.compile(r"(sep=)?\|[-:| ]*")  # An empty row, or a line of Markdown's or of Excel's.
_YAML_DEPTH = 10  # A dictionary needs 4.


def read_table(path: Path, encoding: str | None) -> dict[str, list[str]]:
    """Read each lyric's phonemes. As in ENUNU, the last entry for a lyric counts."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    read_entries = _yaml_entries if is_yaml else _line_entries
    remedy = "Write it like " + ("{grapheme: la, phonemes: [l, a]}" if is_yaml else "`la l a`")
    table: dict[str, list[str]] = {}
    for number, lyric, phonemes in read_entries(_text(path, encoding), path):
        if not phonemes:
            raise BadFile(path, f"{lyric[:40]!r} has no phonemes", remedy, number)
        for name in phonemes:
            if re.search(r'[,;"=]|\w\|\w', name):
                raise BadFile(path, f"{name[:40]!r} is not a phoneme", remedy, number)
        table[lyric] = phonemes
    if not table:
        raise BadFile(path, "holds no lyrics", remedy)
    # CMUdict 0.7 is all in capitals. In other tables they matter: `A` is a devoiced `a`.
    if all(lyric == lyric.upper() for lyric in table) and any(map(has_stress, table.values())):
        return {lyric.lower(): phonemes for lyric, phonemes in table.items()}
    return table


def fit_table(
    table: Table, known: Collection[str], vowels: Collection[str]
) -> dict[str, list[str]]:
    """Write a table in a voice's own phonemes, for a program that takes each entry as it is."""
    if not is_arpabet(vowels):
        return {lyric: list(phonemes) for lyric, phonemes in table.items()}
    notation, usual = Notation(known), (x for x in table if not re.search(r".\(\d+\)$", x))
    return {lyric: notation.fit(table[lyric]) for lyric in usual}


def look_up(table: Table, lyric: str) -> Sequence[str] | None:
    """Return a lyric's phonemes, ignoring punctuation and capitals if need be."""
    bare = lyric.strip(PUNCTUATION)
    plain = bare.lower().translate(APOSTROPHES)
    forms = [lyric, bare, bare.lower(), plain, plain.strip(PUNCTUATION + "'")]
    # In a short entry, such as `A` or `AP`, the capitals matter.
    if len(plain) > 2:
        forms += [plain.upper(), plain.capitalize(), plain.replace("'", "’")]
    return next((table[form] for form in forms if form in table), None)


def variants(table: Table, word: str) -> list[Sequence[str]]:
    """Return a word's pronunciations, the usual one first."""
    if word not in table:
        return []
    keys = [word, *(f"{word}({number})" for number in range(1, 10))]
    return [table[key] for key in keys if key in table]


def _text(path: Path, encoding: str | None) -> str:
    with open_file(path, limits.TEXT_BYTES) as file:
        is_cmudict = file.read(len(_CMUDICT_COMMENT)) == _CMUDICT_COMMENT.encode()
    text = read_text(path, encoding, ["cp1252"]) if is_cmudict else read_text(path, encoding)
    return unicodedata.normalize("NFC", text)


def _line_entries(text: str, path: Path) -> Iterator[Entry]:
    at_top = True
    for number, line in content_lines(text):
        if line.startswith(_CMUDICT_COMMENT) or _RULE.fullmatch(line):
            continue
        lyric, *phonemes = _cells(line)
        if at_top and _HEADING.fullmatch(" ".join([lyric, *phonemes])):
            continue
        at_top = False
        yield number, lyric, phonemes


def _cells(line: str) -> list[str]:
    line = re.split(r"\s# ", unquote(line))[0]
    if _BARRED.match(line):
        line = line.replace("|", "\t")
    # Split at a comma only if no space follows, as in a spreadsheet's export. A lyric may itself
    # end in a comma, as in `la, l a`.
    cells = re.split(r"\t|(?<=.)[,;]+(?=\S|$)", line)
    return [unquote(word) for cell in cells for word in unquote(cell).split()] or [line]


def _yaml_entries(text: str, path: Path) -> Iterator[Entry]:
    """Yield the `entries` of an OpenUtau dictionary, such as dsdict.yaml."""
    number, lyric = 0, ""
    phonemes: list[str] = []
    replaces = False
    for keys, event in _yaml_events(text, path):
        replaces = replaces or keys[:2] == ["replacements", "-"]
        if keys == ["entries", "-"] and isinstance(event, yaml.MappingStartEvent):
            number, lyric, phonemes = _line(event), "", []
        elif keys == ["entries", "-"] and isinstance(event, yaml.MappingEndEvent):
            if not lyric:
                raise BadFile(path, "has an entry with no grapheme", "Give it its lyric", number)
            yield number, lyric, phonemes
        elif keys == ["entries", "-", "grapheme"] and isinstance(event, yaml.ScalarEvent):
            lyric = event.value
        elif keys[:3] == ["entries", "-", "phonemes"] and isinstance(event, yaml.ScalarEvent):
            phonemes += event.value.split()
    if replaces:
        log.warning("%s: its replacements are not followed. Only its entries are read.", path)


def _yaml_events(text: str, path: Path) -> Iterator[tuple[list[str | None], yaml.Event]]:
    """Yield the events of values, with the keys that lead to them. A list's key is "-".

    Unlike a loaded document, events take little memory, and keep the lyric `no` a string.
    """
    remedy = "Save it again from OpenUtau's dictionary editor, or correct that line"
    keys: list[str | None] = []  # None stands for a key that is still to come.
    in_list: list[bool] = []
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.AliasEvent) or len(keys) > _YAML_DEPTH:
                raise BadFile(path, "has an alias, or is nested too deeply", remedy, _line(event))
            if isinstance(event, yaml.ScalarEvent) and keys[-1:] == [None]:
                keys[-1] = event.value
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                del keys[-1], in_list[-1]
            yield keys, event
            if isinstance(event, yaml.CollectionStartEvent):
                in_list.append(isinstance(event, yaml.SequenceStartEvent))
                keys.append(None)
            if keys:
                keys[-1] = "-" if in_list[-1] else None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise BadFile(path, "is not valid YAML", remedy, mark and mark.line + 1) from error


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 0
