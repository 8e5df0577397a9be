"""However an ordinary file was saved, it gives what the clean one gives."""

import os
import re
import shutil
import unicodedata
from dataclasses import replace

import pytest

from ampkit.errors import BadFile
from ampkit.io import read_text
from ampkit.singing.features.questions import parse_questions
from ampkit.singing.labels import read_labels
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import read_table
from ampkit.speech.corpus.discovery import list_corpus
from tests.helpers import summary
from tests.singing.sequences import clip, ustx, ustx_note
from tests.singing.songs import musicxml, note, read, ust

LIST = "a|彼は言った、こんにちは。\nb|今日は晴れです。\nc|ありがとうございます。\n"
WESTERN = "a|I’m at the café, she said.\nb|It’s a naïve “idea”.\nc|That’s all – for now.\n"
SCORE = musicxml([note("C4", 2, "きょ") + note("D4", 2, "う"), note("E4", 4, "は")])
DECLARED = '<?xml version="1.0" encoding="{}"?>\n'


def clips(path, encoding=None):
    listing = list_corpus(path, None, encoding, None)
    assert listing.problems == {}
    return [(x.name, x.text, x.audio.name) for x in listing.utterances]


def melody(path, encoding=None):
    return [replace(x, line=None) for x in read_score(path, encoding)[0]]


def labels(path, encoding=None):
    return [replace(x, line=0) for x in read_labels(path, encoding)]


def questions(path, encoding=None):
    return list(map(str, parse_questions(read_text(path, encoding), path)))


def table(path, encoding=None):
    return read_table(path, encoding)


# By file: its reader, and a clean text.
FORMATS = {
    "x.lab": (labels, "0 4000000 pau\n4000000 5250000 きょ\n5250000 9000000 a\n"),
    "x.hed": (questions, 'QS "母音" {*-a+*,*-i+*}\nCQS "e1" {/E:(\\NOTE)]}\n'),
    "x.table": (table, "か k a\nきょ ky o\nん N\n"),
    "x.ust": (melody, ust([("R", 60, 1), ("きょ", 60, 1), ("う", 62, 2)]).replace("\r", "")),
    "x.ustx": (melody, ustx(clip(ustx_note(1, 1, 60, "きょ"), ustx_note(2, 2, 62, "う")))),
    "x.musicxml": (melody, DECLARED.format("UTF-8") + SCORE),
    "x.csv": (clips, LIST),
    "text": (lambda path: clips(path.parent), LIST.replace("|", " ")),
}


def lines(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def cells(bar, change, joint):
    return lines(lambda line: joint.join(map(change, line.split(bar))))


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def seconds(mark):
    return lambda cell: f"{int(cell) / 1e7:.4f}".replace(".", mark) if cell.isdigit() else cell


EVERYWHERE = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16 LE": lambda text: f"\ufeff{text}".encode("utf-16-le"),
    "UTF-16 BE": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "cp932": lambda text: text.encode("cp932"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "blank lines": lambda text: "\n \t\n" + text.replace("\n", "\n\n"),
    "stray blanks": lines(lambda line: f" {line} \t"),
}
IN_LINES = {
    "comments": lambda text: "# 注\n" + text.replace("\n", "\n// A note.\n"),
    "joined with a BOM": lambda text: text.replace("\n", "\n\ufeff"),
}
TITLE = {"title": lambda text: f"My first corpus\n{text}"}
WHOLE = {"quoted lines": lines(quoted)}
TABS = {"tabs": lambda text: text.replace(" ", "\t")}
OWN = {
    "x.lab": IN_LINES | TITLE | WHOLE | TABS | {
        "header": lambda text: f"start end phoneme\n{text}",
        "quotes": cells(" ", quoted, " "),
        "commas": lambda text: "start,end,label\n" + text.replace(" ", ",") + ",,\n",
        "semicolons": cells(" ", seconds(","), ";"),
        "seconds": cells(" ", seconds("."), "\t"),
        "decimal commas": cells(" ", seconds(","), "\t"),
        "spectral selections": lines(lambda line: f"{line}\n\\\t100.0\t900.0"),
    },
    "x.hed": IN_LINES | TITLE | WHOLE | TABS | {"single quotes": lambda x: x.replace('"', "'")},
    "x.table": IN_LINES | TITLE | WHOLE | TABS | {
        "header": lambda text: f"lyric phonemes\n{text}",
        "quotes": lines(lambda line: "\t".join(map(quoted, line.split(" ", 1)))),
        "commas": lines(lambda line: line.replace(" ", ",", 1) + ",,"),
        "quoted commas": lines(lambda line: ",".join(map(quoted, line.split(" ", 1)))),
        "trailing comments": lines(lambda line: f"{line} # comment"),
        "decomposed": lambda text: unicodedata.normalize("NFD", text),
    },
    "x.ust": TITLE | {
        "comments": IN_LINES["comments"],
        "tabs": lambda text: text.replace("=", "\t=\t"),
        "quotes": lambda text: re.sub("=(.*)", r'="\1"', text),
    },
    "x.ustx": {
        "comments": lambda text: "# 注\n" + text.replace("\n", " # A note.\n"),
        "quotes": lambda text: re.sub(": ([^'\n]+)", r': "\1"', text),
        "tabs": lambda text: text.replace(": ", ":\t"),
    },
    "x.musicxml": {
        "comments": lambda text: text.replace("<note>", "<!-- 注 --><note>"),
        "tabs": lambda text: text.replace("><", ">\n\t<"),
        "single quotes": lambda text: text.replace('"', "'"),
        "declared Shift_JIS": lambda text: text.replace("UTF-8", "Shift_JIS").encode("cp932"),
        "stale declaration": lambda text: text.replace("UTF-8", "ISO-8859-1"),
    },
    "x.csv": IN_LINES | TITLE | WHOLE | {
        "tabs": lambda text: text.replace("|", "\t"),
        "header": lambda text: f"id|text\n{text}",
        "a spreadsheet's title": lambda text: f"sep=|\nMy corpus|\n|\n{text}",
        "empty cells at the ends": lambda text: "\tpath\tsentence\tsegment\n" + "".join(
            f"{n}\t{line[0]}\t{line[2:]}\t\n" for n, line in enumerate(text.splitlines())
        ),
        "durations": lines(lambda line: f"{line}|{len(line) / 9:.2f}"),
        "a Japanese header": lambda text: f"ファイル名|テキスト\n{text}",
        "title and header": lambda text: f"My corpus\nFile name|Transcript\n{text}",
        "quotes": cells("|", quoted, "|"),
        "commas": cells("|", quoted, ","),
        "semicolons": lambda text: text.replace("|", ";"),
    },
    "text": IN_LINES | TABS | {"quotes": lines(lambda line: f"{line[0]} {quoted(line[2:])}")},
}  # fmt: skip
VARIANTS = [(file, name) for file in FORMATS for name in EVERYWHERE | OWN[file]]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "私の 声").mkdir()
    for name in "abc":
        (folder / f"{name}.wav").touch()
    (folder / "wav.scp").write_text("a a.wav\nb b.wav\nc c.wav\n")
    return folder


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(("file", "variant"), VARIANTS)
def test_a_variant_reads_as_the_clean_file(folder, file, variant):
    reader, clean = FORMATS[file]
    expected = reader(saved(folder / file, clean))
    assert len(expected) >= 2
    assert reader(saved(folder / file, (EVERYWHERE | OWN[file])[variant](clean))) == expected


@pytest.mark.parametrize("file", FORMATS)
def test_a_name_in_capitals(folder, file):
    reader, clean = FORMATS[file]
    expected = reader(saved(folder / file, clean))
    assert reader((folder / file).rename(folder / file.upper())) == expected


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("x.csv", WESTERN),
        ("text", WESTERN.replace("|", " ")),
        ("x.musicxml", DECLARED.format("windows-1252") + musicxml([note("C4", 4, "été")])),
    ],
)
def test_cp1252_is_read_where_the_file_can_tell(folder, file, text):
    expected = FORMATS[file][0](saved(folder / file, text))
    assert FORMATS[file][0](saved(folder / file, text.encode("cp1252"))) == expected


@pytest.mark.parametrize("file", ["x.lab", "x.hed", "x.table", "x.ust", "x.ustx"])
@pytest.mark.parametrize("word", ["é", "schön"])
def test_cp1252_is_elsewhere_named_as_the_cause(folder, caplog, file, word):
    reader, clean = FORMATS[file]
    text = re.sub("[^\0-~]+", word, clean)
    expected = reader(saved(folder / file, text))
    try:
        reader(saved(folder / file, text.encode("cp1252")))
        said = caplog.text
    except BadFile as error:
        said = str(error)
    assert "data.encoding" in said
    assert reader(folder / file, "cp1252") == expected


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("x.lab", "O 4000000 pau\n4000000 9000000 a\n", "x.lab:1: "),
        ("x.lab", "0 4000000 pau\nVerse two\n4000000 9000000 a\n", "x.lab:2: "),
        ("x.hed", 'Q "a" {*-a+*}\nQS "b" {*-b+*}\n', "x.hed:1: "),
        ("x.table", "か\nん N\n", "x.table:1: "),
        ("x.csv", "a,Hello, world\nb,No, thanks\n", "has no line with columns"),
    ],
)
def test_a_mistake_is_not_taken_for_a_variant(folder, file, text, message):
    with pytest.raises(BadFile, match=message):
        FORMATS[file][0](saved(folder / file, text))


def test_a_line_break_in_a_quoted_cell_is_a_space_and_a_lone_quote_is_text(folder):
    path = saved(folder / "x.csv", 'a|"One\ntwo."\nb|"Three\nc|four."\n')
    assert [text for _, text, _ in clips(path)] == ["One two.", '"Three', 'four."']


def test_a_sentence_with_the_words_of_a_header_is_a_sentence(folder):
    assert len(clips(saved(folder / "x.csv", "a|One.\nb|Send video, audio, text, or so.\n"))) == 2


def test_a_list_that_a_spreadsheet_split_at_its_commas_is_joined_again(folder):
    path = saved(folder / "x.csv", 'a|One.,,\nb|So," he said ""no""", twice.\n')
    assert [text for _, text, _ in clips(path)] == ["One.", 'So, he said "no", twice.']


def test_one_short_text_does_not_make_speakers_into_texts(folder):
    path = saved(
        folder / "x.csv", "a|Hello there my friend|anna\nb|What a day it is|bob\nc|Yes|carol"
    )
    assert clips(path)[2][1] == "Yes"


def test_a_line_separator_in_a_sentence_ends_no_line(folder):
    path = saved(folder / "x.csv", "a|One\u2028two.\nb|Three\x85four.\n")
    assert [x.line for x in list_corpus(path, None, None, None).utterances] == [1, 2]


def strew(folder):
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "._a.lab", "._a.wav", "~$metadata.csv"):
        (folder / name).write_bytes(b"\0\5\26\7")
    (folder / "__MACOSX").mkdir()
    (folder / "__MACOSX" / "z.lab").write_bytes(b"\0")


def test_songs_with_any_names_among_litter_give_the_same_features(songs, cache, tmp_path):
    (root := tmp_path / "私の 歌 (1)").mkdir()
    for suffix, form in ((".wav", "NFD"), (".lab", "NFC"), (".musicxml", "NFD")):
        name = unicodedata.normalize(form, f"がっき é{suffix.upper()}")
        shutil.copy(songs / f"a{suffix}", root / name)
    strew(root)
    clean, found = read(songs, cache).songs["a"], read(root, cache)
    assert (list(found.songs), found.excluded) == (["がっき é"], {})
    song = found.songs["がっき é"]
    assert (song.labels, song.phrases) == (clean.labels, clean.phrases)
    assert song.acoustics.digest == clean.acoustics.digest


def test_clips_with_any_names_among_litter_train(train_speech, speech, tmp_path, no_previews):
    name = "がっき é"
    (speech / "wavs" / "a.wav").rename(
        speech / "wavs" / unicodedata.normalize("NFD", f"{name}.WAV")
    )
    text = (speech / "metadata.csv").read_text().replace("a|", f"{name}|")
    (speech / "metadata.csv").unlink()
    saved(speech / "LIST.TXT", text)
    strew(speech)
    root = speech.rename(tmp_path / "私の 声, [2]")
    assert train_speech(f"data.root={root}")[0] == 0
    assert summary(tmp_path / "run")["clips_excluded"] == 0


@pytest.mark.skipif(os.name != "posix" or os.uname().sysname != "Linux", reason="needs raw names")
def test_names_that_an_archive_left_in_cp932_train(train, corpus, tmp_path, no_previews):
    for path in corpus.glob("a.*"):
        path.rename(path.with_stem(os.fsdecode("歌".encode("cp932"))))
    status, output = train(f"data.root={corpus}", "train.max_steps=1")
    assert status == 0, output
    assert summary(tmp_path / "run")["clips_excluded"] == 0
