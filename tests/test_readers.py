"""Whatever is done to a file, its reader gives a result or a `BadFile`, and nothing else."""

import math
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ampkit.errors import BadFile
from ampkit.singing.features.questions import parse_questions
from ampkit.singing.labels import read_labels
from ampkit.singing.score import read_score
from ampkit.speech.corpus.layouts import read_manifest
from ampkit.speech.corpus.manifest import Source
from tests.singing.songs import ust
from tests.test_variants import FORMATS

READERS = {name: x for name, x in FORMATS.items() if name not in ("x.csv", "text")}
READERS["x.csv"] = (lambda path: read_manifest(Source(path)), "id,text\na,b\nc|d|e\n")
PIECES = [*"\n\t \"'|,;=-+*.#<>/{}[]()\\0x", "9" * 5000, "1e999", "nan", "/E:", "é", "²", "\0", ""]
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(PIECES)), max_size=4)
WORDS = st.text("abcé歌", min_size=1, max_size=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@pytest.mark.parametrize("name", READERS)
@settings(max_examples=200)
@given(edits=EDITS, tail=st.just(b"") | st.binary(max_size=4))
def test_an_edited_file_is_read_or_refused(folder, name, edits, tail):
    reader, text = READERS[name]
    for place, cut, piece in edits:
        text = text[: round(place * len(text))] + piece + text[round(place * len(text)) + cut :]
    (path := folder / name).write_bytes(text.encode() + tail)
    refusal = None
    try:
        reader(path)
    except BadFile as error:
        refusal = error.problem
    assert refusal is None or (refusal.file == path and len(str(refusal)) < 500)


@given(st.lists(st.tuples(st.integers(10**5, 10**8), WORDS), min_size=1, max_size=8))
def test_labels_come_back_as_written(folder, rows):
    expected, start = [], 0
    for length, phoneme in rows:
        expected.append((start, start := start + length, phoneme))
    text = "".join(f"{start} {end} {phoneme}\n" for start, end, phoneme in expected)
    (folder / "y.lab").write_text(text, "utf-8")
    assert [(x.start, x.end, x.text) for x in read_labels(folder / "y.lab")] == expected


@given(
    st.lists(st.tuples(st.just("ら"), st.integers(1, 127), st.integers(1, 8)), min_size=1),
    st.integers(30, 300),
)
def test_a_usts_notes_follow_one_another(folder, rows, tempo):
    (folder / "y.ust").write_text(ust(rows, tempo), "utf-8")
    notes, _ = read_score(folder / "y.ust", None)
    assert [(x.lyric, x.pitch, x.quarters) for x in notes] == rows
    assert math.isclose(notes[-1].end, sum(row[2] for row in rows) * 60 / tempo)


@given(st.lists(st.text("ab ,;\"'é歌", max_size=8).map("x{}.".format), min_size=1, max_size=6))
def test_a_lists_texts_come_back_as_written(folder, texts):
    (folder / "y.csv").write_text("".join(f"c{n}|{x}\n" for n, x in enumerate(texts)), "utf-8")
    assert [x.text for x in read_manifest(Source(folder / "y.csv")).entries] == texts


@settings(max_examples=300)
@given(
    st.text("ab-*", min_size=1, max_size=7).filter(lambda x: "*" in x), st.text("ab-", max_size=7)
)
def test_a_question_matches_as_a_shells_wildcards_do(pattern, context):
    (question,) = parse_questions(f'QS "q" {{{pattern}}}', Path("q.hed"))
    assert question.answer(context) == fnmatchcase(context, pattern)
