"""NeMo, Hugging Face, Common Voice and GPT-SoVITS, and the audio that their paths lead to."""

import json

import pytest

from ampkit.errors import BadFile
from tests.speech.corpora import SAID, clips, json_lines, listed, put

ROWS = [{"audio_filepath": f"wavs/{x}.wav", "text": f"Say {x}.", "duration": 1.5} for x in "ab"]
AUDIO = ["wavs/a.wav", "wavs/b.wav"]
EXPECTED = {"a": ("voice", "Say a."), "b": ("voice", "Say b.")}
VOTES = "client_id\tpath\tsentence\tup_votes\tdown_votes\tage\tlocale\n"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "voice"


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("manifest.json", json_lines(*ROWS), [1, 2]),
        ("my clips.jsonl", "\n" + json_lines(*ROWS), [2, 3]),
        ("list.txt", json_lines(*ROWS), [1, 2]),
        ("data.json", json.dumps(ROWS), [1, 1]),
        ("data.json", json.dumps(ROWS, indent=2), [2, 7]),
        ("data.json", json.dumps(ROWS).replace("}, ", "}," + " " * 200_000), [1, 1]),
        ("manifest.json", "\n".join(json.dumps(row, indent=2) for row in ROWS), [1, 6]),
    ],
    ids=["lines", "any name", "txt", "array", "indented", "one long line", "indented objects"],
)
def test_json_in_any_shape_among_other_files(root, name, text, lines):
    others = {
        "config.json": '{"name": "voice"}',
        "notes.txt": "To do",
        "people.csv": "id,age\n7,30",
    }
    put(root, {name: text} | others, AUDIO)
    assert clips(root) == clips(root / name, "jsonl") == EXPECTED
    assert [x.line for x in listed(root).utterances] == lines


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"audio_filepath": "a.wav", "text": "1", "normalized_text": "One", "speaker": 0}, "0"),
        ({"file_name": "a.wav", "transcription": " One\n", "speaker_id": None}, "voice"),
        ({"audio": {"path": "a.wav", "bytes": None}, "sentence": "One", "id": 7}, "voice"),
        ({"audio": None, "path": "a", "text": "One", "normalized_text": "", "spk": "jo"}, "jo"),
    ],
)
def test_the_keys_of_nemo_and_hugging_face(root, row, expected):
    put(root, {"metadata.jsonl": json_lines(row)}, ["a.wav"])
    assert clips(root) == {"a": (expected, "One")}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"audio_filepath": "c.wav", "text": "Cut', "is not JSON (Unterminated string"),
        ('{"audio_filepath": "c.wav", "label": "dog"}', "gives no text: its keys are"),
        ('{"text": "Lost"}', "gives no audio file"),
        ('{"path": "c.wav", "text": "x", "offset": -1}', "is not a span"),
        ('{"path": "c.wav", "text": "\\ud83d"}', "has half of a character"),
        ('{"a":' * 9000 + "}", "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_broken_line_costs_only_its_own_clip(root, line, cause):
    listing = listed(put(root, {"manifest.json": json_lines(*ROWS) + line}, AUDIO))
    (problem,) = listing.problems.values()
    assert (len(listing.utterances), problem.line) == (2, 3)
    assert cause in problem.cause


def test_offsets_cut_clips_from_a_recording_and_times_of_origin_do_not(root):
    rows = [
        {"path": "tape.wav", "text": "One", "duration": 2},
        {"path": "tape.wav", "text": "Two", "offset": 2.5, "duration": 1},
        {"path": "tape.wav", "text": "Three", "offset": 4},
        {"path": "tape.wav", "text": "Four", "start": 5, "end": 6},
        {"path": "cut.wav", "text": "Five", "start": 60, "end": 62, "duration": 2},
    ]
    listing = listed(put(root, {"manifest.json": json_lines(*rows)}, ["tape.wav", "cut.wav"]))
    assert {x.name: x.span for x in listing.utterances} == {
        "tape": (0, 2),
        "tape_2500": (2.5, 3.5),
        "tape_4000": (4, None),
        "tape_5000": (5, 6),
        "cut": None,
    }


@pytest.mark.parametrize(
    "files",
    [
        {"train_manifest.json": json_lines(ROWS[0]), "val_manifest.json": json_lines(ROWS[1])},
        {"ljs_train.txt": "a|Say a.", "ljs_test.txt": "b|Say b."},
    ],
)
def test_splits_side_by_side_are_one_corpus(root, files):
    listing = listed(put(root, files, AUDIO))
    assert clips(root) == EXPECTED
    assert ([x.held_out for x in listing.utterances], listing.warnings) == ([False, True], [])


@pytest.mark.parametrize("top", ["", "data/"])
def test_split_folders_are_not_speakers(root, top):
    files = {
        f"{top}{x}/metadata.csv": f'file_name,text\n1.wav,"So, {x}"' for x in ("train", "test")
    }
    put(root, files, [f"{top}train/1.wav", f"{top}test/1.wav"])
    assert clips(root) == {"train/1": ("voice", "So, train"), "test/1": ("voice", "So, test")}
    assert [x.held_out for x in listed(root).utterances] == [False, True]


def test_a_broken_split_is_named_and_stops_the_run_only_if_it_is_for_training(root):
    broken = json.dumps(ROWS[1:])[:-5]
    listing = listed(put(root, {"train.json": json_lines(ROWS[0]), "val.json": broken}, AUDIO))
    assert [x.name for x in listing.utterances] == ["a"]
    assert "val.json:1: is not JSON" in str(listing.warnings[0])
    with pytest.raises(BadFile, match=r"train\.json:1: is not JSON"):
        listed(put(root, {"val.json": json_lines(ROWS[0]), "train.json": broken}))


def test_a_speaker_whom_only_the_test_split_has_is_trained_on(root):
    files = {
        f"{x}.jsonl": json_lines(row | {"speaker": x})
        for x, row in zip(("train", "test"), ROWS, strict=True)
    }
    listing = listed(put(root, files, AUDIO))
    assert [x.held_out for x in listing.utterances] == [False, False]
    assert "speakers that its training split lacks: test" in listing.warnings[0].cause


@pytest.fixture
def release(root):
    """A release of Common Voice, whose speakers' ids differ only at the end."""
    one, two = "a" * 127 + "1", "a" * 127 + "2"
    rows = [
        f'{one}\t1.mp3\t"Stop, he said.\t2\t0\t\ten\n',
        f'{two}\t2.mp3\tA 5" nail | no more"\t3\t1\t\ten\n',
        f"{two}\t3.mp3\tMisread.\t0\t2\t\ten\n",
        f"{two}\t4.mp3\tUnheard.\t0\t0\t\ten\n",
    ]
    lists = {"validated": rows[:2], "train": rows[:1], "dev": rows[1:2]}
    lists |= {"invalidated": rows[2:3], "other": rows[3:]}
    files = {f"{name}.tsv": VOTES + "".join(lines) for name, lines in lists.items()}
    files["clip_durations.tsv"] = "clip\tduration[ms]\n1.mp3\t900\n"
    return put(root / "en", files, [f"clips/{n}.mp3" for n in range(1, 5)])


def test_common_voice_keeps_its_speakers_apart_and_its_quotes(release):
    found = clips(release.parent)
    assert [text for _, text in found.values()] == ['"Stop, he said.', 'A 5" nail | no more"']
    assert len({speaker for speaker, _ in found.values()}) == 2
    assert all(len(speaker) < 20 for speaker, _ in found.values())
    assert listed(release).warnings == []
    assert {speaker for speaker, _ in clips(release / "validated.tsv", "coqui").values()} == {"en"}
    assert clips(release / "train.tsv")["1"] == found["1"]
    (release / "validated.tsv").unlink()
    assert clips(release) == found


def test_a_tab_does_not_cut_a_sentence_short(root):
    text = "client_id\tpath\tsentence\tsegment\nx\ta\tOne.\t\nx\tb\tTwo\tthree.\t\n"
    listing = listed(put(root, {"validated.tsv": text}, AUDIO))
    assert [x.text for x in listing.utterances] == ["One."]
    assert [(x.line, x.cause) for x in listing.problems.values()] == [
        (3, "has a tab inside a cell")
    ]


def test_rejected_clips_are_never_trained_on(release):
    with pytest.raises(BadFile, match="listeners rejected"):
        listed(release / "invalidated.tsv")
    listing = listed((release / "invalidated.tsv").rename(release / "mine.tsv"))
    assert not listing.utterances
    assert [x.cause for x in listing.problems.values()] == ["was voted down by listeners"]
    assert "not yet confirmed" in listed(release / "other.tsv").warnings[0].cause


@pytest.mark.parametrize(
    ("written", "list_at", "audio_at"),
    [
        ("D:\\GPT-SoVITS\\output\\slicer_opt\\", "", "slicer_opt/"),
        ("D:\\GPT-SoVITS\\output\\slicer_opt\\", "", "renamed/"),
        ("/content/output/slicer_opt/", "asr_opt/", "slicer_opt/"),
        ("output/slicer_opt/", "", ""),
        ("", "", "raw/"),
    ],
)
def test_a_gpt_sovits_list_from_another_machine(root, written, list_at, audio_at):
    names = ["talk.m4a_0_9", "talk.m4a_9_20"]
    text = "".join(f"{written}{x}.wav|mei|ZH|你好{n}\n" for n, x in enumerate(names))
    put(root, {f"{list_at}mei.list": text}, [f"{audio_at}{x}.wav" for x in names])
    assert clips(root) == {x: ("mei", f"你好{n}") for n, x in enumerate(names)}
    assert listed(root).warnings == []


@pytest.mark.parametrize("others", [[], ["ben/9.wav"]])
def test_a_missing_clip_is_not_replaced_by_another_speakers(root, others):
    rows = [{"path": f"/mnt/{x}.wav", "text": SAID[0]} for x in ("anna/1", "ben/2")]
    listing = listed(
        put(root, {"a.jsonl": json_lines(*rows)}, ["anna/1.wav", "anna/2.wav", *others])
    )
    assert ([x.name for x in listing.utterances], list(listing.problems)) == (["1"], ["2"])


@pytest.mark.parametrize(
    ("written", "present", "name", "found"),
    [
        ("x", ["x.opus"], "x", "x.opus"),
        ("x", ["x.m4a"], "x", "x.m4a"),
        ("x", ["x.mp3", "x.flac", "x.m4a"], "x", "x.flac"),
        ("x.wav", ["x.m4a"], "x", "x.m4a"),
        ("x.m4a", ["x.m4a", "x.wav"], "x", "x.wav"),
        ("x.mp3", ["x.mp3", "x.wav"], "x", "x.mp3"),
        ("x.mp4", ["x.mp4.wav"], "x.mp4", "x.mp4.wav"),
    ],
)
def test_audio_is_found_under_any_suffix(root, written, present, name, found):
    listing = listed(put(root, {"metadata.csv": f"{written}|Hello."}, present))
    assert [(x.name, x.audio.name) for x in listing.utterances] == [(name, found)]
    assert listing.warnings == []


def test_a_folder_with_audio_and_no_list_is_named(root):
    put(root, {"anna/metadata.csv": "a|One"}, ["anna/a.wav", "ben/a.wav"])
    assert [(x.file.name, x.cause) for x in listed(root).warnings] == [
        ("ben", "has audio, and no list")
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data/train-00000-of-00001.parquet": "", "README.md": ""}, "Hugging Face table"),
        ({"train/data-00000-of-00001.arrow": "", "train/state.json": "{}"}, "Hugging Face table"),
        ({"cuts.jsonl.gz": "", "a.wav": ""}, "lhotse kaldi export"),
        ({"x.jsonl": json_lines({"id": "a", "recording_id": "a", "text": "Hi"})}, "lhotse's"),
        ({"a.wav": "", "a.lab": "0 50 pau\n50 90 a\n"}, "timed labels.*recipe=mdn_svs"),
        ({"a_song.wav": "", "a.musicxml": ""}, "is a score.*recipe=mdn_svs"),
        ({"a.wav": "", "transcriptions.csv": "name,ph_seq,ph_dur\na,SP a,0.1 0.2"}, "mdn_svs"),
        ({"a.wav": "", "a.TextGrid": ""}, "timed transcript"),
        ({"a.wav": "", "README.txt": "Hello"}, "its audio has no text files"),
        ({"a.txt": "One.", "b.txt": "Two."}, "no audio.*data.audio"),
        ({"corpus.tar.gz": ""}, "is an archive"),
        ({"manifest.json": '[{"path": "a.wav",\n"text": oops}]'}, "json:2: is not JSON"),
        ({"manifest.json": json_lines({"path": "a.wav", "words": "Hi"})}, "'path', 'words'"),
        ({"manifest.json": ""}, "lists no clips"),
    ],
)
def test_a_corpus_that_cannot_be_read_gets_its_real_cause(root, files, message):
    with pytest.raises(BadFile, match=message):
        listed(put(root, files))
