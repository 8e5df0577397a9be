"""However a manifest or a clip's text file was saved, it gives what the clean one gives."""

import json

import pytest
from hypothesis import given, settings

from ampkit import limits
from ampkit.errors import BadFile
from tests.speech.corpora import clips, listed, put
from tests.test_readers import EDITS
from tests.test_variants import EVERYWHERE, IN_LINES, TITLE, WHOLE, saved

TEXTS = {"a": "彼は言った、こんにちは。", "b": "今日は晴れです。"}
OBJECTS = [json.dumps({"path": x, "text": y}, ensure_ascii=False) for x, y in TEXTS.items()]
# By file: a clean text, and the variants that suit only some formats.
FILES = {
    "x.jsonl": ("\n".join(OBJECTS) + "\n", IN_LINES | TITLE),
    "x.json": ("[\n" + ",\n".join(OBJECTS) + "\n]\n", {}),
    "x.list": (
        "".join(f"{x}.wav|花子|JA|{y}\n" for x, y in TEXTS.items()),
        IN_LINES | TITLE | WHOLE,
    ),
    "validated.tsv": (
        "client_id\tpath\tsentence\tup_votes\n"
        + "".join(f"f00\t{x}\t{y}\t2\n" for x, y in TEXTS.items()),
        IN_LINES | TITLE,
    ),
    "a.txt": (TEXTS["a"] + "\n", IN_LINES | WHOLE),
}


@pytest.mark.parametrize("file", FILES)
def test_a_variant_reads_as_the_clean_file(tmp_path, file):
    clean, own = FILES[file]
    expected = clips(put(tmp_path, {file: clean}, ["a.wav", "b.wav"]))
    assert expected["a"][1] == TEXTS["a"]
    for name, change in (EVERYWHERE | own).items():
        saved(tmp_path / file, change(clean))
        assert clips(tmp_path) == expected, name


@pytest.mark.parametrize("file", FILES)
def test_an_oversized_file_is_refused(tmp_path, file):
    with (put(tmp_path, audio=["a.wav"]) / file).open("wb") as big:
        big.truncate(limits.LIST_BYTES + 1)
    with pytest.raises(BadFile, match="the limit is"):
        listed(tmp_path)


@pytest.mark.parametrize("file", FILES)
@settings(max_examples=40)
@given(edits=EDITS)
def test_an_edited_file_is_read_or_refused(tmp_path_factory, file, edits):
    text = FILES[file][0]
    for place, cut, piece in edits:
        text = text[: round(place * len(text))] + piece + text[round(place * len(text)) + cut :]
    root = put(tmp_path_factory.getbasetemp() / f"edited-{file}", {file: text}, ["a.wav", "b.wav"])
    try:
        places = [x.file for x in listed(root).utterances]
    except BadFile as error:
        places = [error.problem.file]
    assert set(places) <= {root, root / file}
