import logging
import unicodedata

import pytest

from ampkit.errors import BadFile
from ampkit.speech.corpus.discovery import list_corpus

TEXTS = {"a": 'He said "hi', "b": "In 1 day", "c": "Not now"}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "anna" / "wavs").mkdir(parents=True)
    for name in TEXTS:
        (tmp_path / "anna" / "wavs" / f"{name}.wav").touch()
    return tmp_path / "anna"


def write(path, row, head="", encoding="utf-8", texts=TEXTS):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (row.format(name, text, n % 2) + "\n" for n, (name, text) in enumerate(texts.items()))
    path.write_bytes((head + "".join(lines)).encode(encoding))
    return path


def read(root, chosen=None, audio=None):
    return list_corpus(root, chosen, None, audio)


def texts_of(listing):
    return {x.name: x.text for x in listing.utterances}


@pytest.mark.parametrize(
    ("row", "head", "kind", "speakers"),
    [
        ("{0}|{1}", "", "ljspeech", {"anna"}),
        ("{0}|{1}.|{1}", "", "ljspeech", {"anna"}),
        ("{0}|{1}|", "", "ljspeech", {"anna"}),
        ("wavs/{0}.wav|{1}", "", "path_text", {"anna"}),
        ("wavs\\{0}.WAV\t{1}", "# A comment\n\n", "path_text", {"anna"}),
        ("wavs/{0}.wav|{2}|{1}", "", "path_speaker_text", {"0", "1"}),
        ("wavs/{0}.wav|{1}|{2}", "", "path_text_speaker", {"0", "1"}),
        ("x|{0}|{1}|{2}", "id|audio_path|text|speaker\n", "coqui", {"0", "1"}),
        ("{0}|p{2}|{1}", "", "path_speaker_text", {"p0", "p1"}),
        ("wavs/{0}.wav|s{2}|EN|{1}", "", "gpt_sovits", {"s0", "s1"}),
        (
            "wavs/{0}.wav|{1}|s{2}|sad",
            "audio_file|text|speaker_name|emotion\n",
            "coqui",
            {"s0", "s1"},
        ),
        ('{1} | "{0}"', "My corpus\nText|ID\n", "coqui", {"anna"}),
        ("{0}|{1}|{1}|", "|||\n", "ljspeech", {"anna"}),
    ],
)
def test_each_format_is_detected_and_named(root, caplog, row, head, kind, speakers):
    caplog.set_level(logging.INFO)
    write(root / "metadata.csv", row, head)
    listing = read(root)
    assert (texts_of(listing), listing.problems) == (TEXTS, {})
    assert {x.speaker for x in listing.utterances} == speakers
    assert [x.audio for x in listing.utterances] == sorted((root / "wavs").iterdir())
    assert f"read as {kind}" in caplog.text


@pytest.mark.parametrize("mark", ",;")
def test_a_spreadsheet_with_a_header_loads(root, mark):
    text = 'Title,\nfile_name,transcription\nwavs/a.wav,"One, ""two"""\n,\n'.replace(",", mark)
    (root / "metadata.csv").write_text(text)
    assert texts_of(read(root)) == {"a": f'One{mark} "two"'}


def test_the_format_can_be_overridden(root):
    write(root / "metadata.csv", "{0}|Ann|{1}")
    assert {x.speaker for x in read(root).utterances} == {"Ann"}
    assert {x.speaker for x in read(root, "ljspeech").utterances} == {"anna"}
    with pytest.raises(BadFile, match="has 3 columns, which is not the path_text format"):
        read(root, "path_text")


def test_a_text_beside_its_reading_is_not_taken_for_a_speaker(root):
    rows = {"a": "今日は晴天です|きょうはせいてんです", "b": "山に登る|やまにのぼる"}
    write(root / "metadata.csv", "{0}|{1}", texts=rows)
    assert texts_of(read(root)) == {name: row.split("|")[1] for name, row in rows.items()}


def test_a_stray_bar_is_reported_by_line_and_the_rest_loads(root):
    (root / "metadata.csv").write_text("a|One\nb|Two | three\nc|Four\n\n")
    listing = read(root)
    assert texts_of(listing) == {"a": "One", "c": "Four"}
    (problem,) = listing.problems.values()
    assert "metadata.csv:2: has 3 columns" in str(problem)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-8-sig", "Bu gün hava çox gözəldir"),
        ("utf-16", "Bu gün hava çox gözəldir"),
        ("cp1252", "I’m sure that the café is closed"),
        ("cp1251", "Сегодня очень хорошая погода"),
        ("cp1253", "Καλημέρα, ο καιρός είναι πολύ καλός σήμερα"),
        ("cp1256", "الطقس جميل جدا اليوم في المدينة"),
        ("big5", "今天的天氣非常好，我們去公園散步"),
        ("cp1250", "Dzisiaj jest bardzo ładna pogoda, więc idę"),
        ("cp1254", "Bugün hava çok güzel, dışarı çıkalım"),
        ("cp932", "今日はとても良い天気ですね"),
    ],
)
def test_a_bom_crlf_and_older_encodings_load(root, encoding, text):
    texts = dict.fromkeys(TEXTS, text)
    write(root / "metadata.csv", "{0}|{1}\r", encoding=encoding, texts=texts)
    assert texts_of(read(root)) == texts


def test_missing_files_are_listed_with_the_remedy_which_works(root):
    path = write(root / "train.txt", "DUMMY/{0}.wav|{1}")
    problems = read(path).problems
    assert problems.keys() == TEXTS.keys()
    assert f"train.txt:2: DUMMY/b.wav is missing. It is in {root / 'wavs'}" in str(problems["b"])
    assert "data.audio" in problems["b"].remedy
    assert texts_of(read(path, audio=root / "wavs")) == TEXTS


def test_the_remedy_keeps_speakers_folders_apart(root):
    for speaker in ("p1", "p2"):
        (root / "wavs" / speaker).mkdir()
        (root / "wavs" / speaker / "x.wav").touch()
    path = write(
        root / "all.txt", "DUMMY/{0}/x.wav|{0}|{1}", texts={"p1": "Hello", "p2": "Goodbye"}
    )
    remedies = {problem.remedy for problem in read(path).problems.values()}
    assert remedies == {f"It is in {root / 'wavs'}: set data.audio to that folder"}
    assert [x.audio.parent.name for x in read(path, audio=root / "wavs").utterances] == ["p1", "p2"]
    with pytest.raises(BadFile, match="as line 1 does"):
        read(path, audio=root / "wavs" / "p1")


def test_ljspeech_rows_may_lack_their_third_column(root):
    (root / "metadata.csv").write_text("a|In 1 day|In one day\nb|Now\nc|Then|Then\n")
    assert texts_of(read(root)) == {"a": "In one day", "b": "Now", "c": "Then"}


def test_paths_may_be_absolute_or_start_above_the_list_in_any_unicode_form(root):
    name = "é.1"
    (root / "wavs" / unicodedata.normalize("NFD", f"{name}.FLAC")).touch()
    path = root / "filelists" / "all.txt"
    write(path, "{0}|{1}", texts={f"wavs/{name}.flac": "One", root / "wavs" / "a.wav": "Two"})
    assert texts_of(read(path)) == {name: "One", "a": "Two"}


def test_a_repeated_clip_is_reported(root):
    (root / "metadata.csv").write_text("a|One\nb|Two\na|Three\n")
    listing = read(root)
    assert texts_of(listing) == {"a": "One", "b": "Two"}
    assert "repeats the clip of line 1" in str(listing.problems["a (line 3)"])


def test_folders_of_corpora_are_speakers_and_clips_of_one_name_stay_apart(root):
    other = root.with_name("ben")
    write(root / "metadata.csv", "{0}|{1}")
    write(other / "metadata.csv", "../anna/wavs/{0}.wav|{1}", texts={"a": "Mine"})
    (root.parent / "notes.txt").write_text("To do")
    assert not read(root.parent, audio=root / "wavs").utterances
    listing = read(root.parent)
    assert {x.name: x.speaker for x in listing.utterances}["ben/a"] == "ben"
    assert texts_of(listing).keys() == {"anna/a", "anna/b", "anna/c", "ben/a"}
    (other / "a.wav").touch()
    path = write(
        root.parent / "both.txt", "{0}|{2}|{1}", texts={"anna/wavs/a": "One", "ben/a": "Two"}
    )
    assert texts_of(read(path)) == {"anna/wavs/a": "One", "ben/a": "Two"}


def test_a_kaldi_folder_loads_and_its_commands_are_refused(root):
    data, witness = root / "data" / "train", root / "ran"
    write(data / "text", "u{0} {1}")
    write(data / "utt2spk", "u{0}\ts{2}")
    (data / "wav.scp").write_text(
        f"ua wavs/a.wav\nub touch {witness} |\nuc {root}/wavs/c.wav\nud x\n"
    )
    listing = read(data)
    assert [(x.name, x.speaker) for x in listing.utterances] == [("ua", "s0"), ("uc", "s0")]
    assert "wav.scp:2: gives a shell command" in str(listing.problems["ub"])
    assert "wav.scp:4: ud has no line in `text`" in str(listing.problems["ud"])
    assert not witness.exists()


def test_kaldi_segments_are_spans_of_a_recording(root):
    write(root / "text", "u{0} {1}")
    (root / "wav.scp").write_text("tape wavs/a.wav\n")
    (root / "segments").write_text("ua tape 0 1.5\nub tape 2 -1\nuc tape 3 2\n")
    listing = read(root)
    assert [x.span for x in listing.utterances] == [(0, 1.5), (2, None)]
    assert "segments:3: is not a span" in str(listing.problems["uc"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no list of transcripts"),
        ({"metadata.csv": ""}, "lists no clips"),
        ({"metadata.csv": "a One\n"}, "has no line with columns"),
        ({"metadata.csv": "a|b|c|d\n"}, "has 4 columns"),
        ({"old.txt": "a|One", "new.txt": "b|Two"}, "several files that may be lists"),
        ({f"{x}/wav.scp": "" for x in ("train", "train_sp", "test")}, "splits and not speakers"),
        ({"wav.scp": "a wavs/a.wav"}, "text: cannot be read"),
    ],
)
def test_a_corpus_that_cannot_be_read_says_why(root, files, message):
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content)
    with pytest.raises(BadFile, match=message):
        read(root)
