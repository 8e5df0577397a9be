"""Corpora with a text file for each clip, and the speakers that their folders name."""

import pytest

from ampkit.errors import BadFile
from tests.speech.corpora import clips, listed, put


@pytest.fixture
def root(tmp_path):
    return tmp_path / "voice"


def beside(root, *stems, ending=".txt"):
    return put(root, {x + ending: f"Say {x}." for x in stems}, [f"{x}.wav" for x in stems])


@pytest.mark.parametrize("ending", [".txt", ".lab", ".TXT", ".wav.txt"])
@pytest.mark.parametrize("stems", [["a"], ["a", "b.1"]])
def test_a_text_beside_each_clip(root, stems, ending):
    put(beside(root, *stems, ending=ending), {"README.txt": "Hello"})
    assert clips(root) == {x: ("voice", f"Say {x}.") for x in stems}


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("Yes,sir\n", "Yes,sir"),
        ("One | two\n\n three\tfour\n", "One | two three four"),
        ("#1 in the charts\n", "#1 in the charts"),
        ("0 46797 She had your suit.\n", "She had your suit."),
        ("", ""),
    ],
)
def test_the_whole_file_is_the_text(root, written, text):
    assert clips(put(root, {"yes.txt": written}, ["yes.wav"])) == {"yes": ("voice", text)}


@pytest.mark.parametrize(
    ("folders", "speakers"),
    [
        ("anna ben", "anna ben"),
        ("anna/wavs ben/wavs", "anna ben"),
        ("corpus/wav_22k/anna corpus/wav_22k/ben", "anna ben"),
        ("train/anna test/anna dev-clean/ben", "anna anna ben"),
        ("anna/emma anna/persuasion ben/emma", "anna anna ben"),
        ("female/anna female/cleo male/ben", "anna cleo ben"),
        ("female male", "female male"),
        ("0011/Angry 0011/Sad 0012/Sad", "0011 0011 0012"),
        ("charles partridge seth", "charles partridge seth"),
        ("wavs", "voice"),
        ("train val", "voice voice"),
        ("chapter_01 Chapter_II part3 2024-05-01", "voice voice voice voice"),
        ("anna/session1 anna/session2", "anna anna"),
    ],
)
def test_which_folders_are_speakers(root, folders, speakers):
    stems = [f"{folder}/x" for folder in folders.split()]
    found = {text: speaker for speaker, text in clips(beside(root, *stems)).values()}
    assert [found[f"Say {stem}."] for stem in stems] == speakers.split()


def test_numbered_folders_need_data_format(root):
    beside(root, "01/a", "02/b")
    with pytest.raises(BadFile, match=r"speakers or chapters.*data\.format"):
        listed(root)
    assert list(clips(root, "speaker_text_files")) == ["01/a", "02/b"]
    assert clips(root, "text_files") == {"a": ("voice", "Say 01/a."), "b": ("voice", "Say 02/b.")}


def test_folders_of_emotions_are_named_as_not_followed(root):
    (warning,) = listed(beside(root, "happy/a", "sad/b")).warnings
    assert "emotion (happy, sad), which is not followed" in warning.cause


@pytest.mark.parametrize(
    ("folder", "endings"),
    [("wav48", [".wav"]), ("wav48_silence_trimmed", ["_mic1.flac", "_mic2.flac"])],
)
def test_vctk(root, folder, endings):
    texts = {f"txt/{x}/{x}_001.txt": "Please call Stella.\n" for x in ("p225", "p226")}
    texts |= {
        "speaker-info.txt": "ID  AGE\np225  23\n",
        "update.txt": "Notes",
        f"{folder}/log.txt": "x",
    }
    audio = [f"{folder}/{x}/{x}_001{end}" for x in ("p225", "p226", "p315") for end in endings]
    listing = listed(put(root, texts, audio))
    assert clips(root) == {f"{x}/{x}_001": (x, "Please call Stella.") for x in ("p225", "p226")}
    assert listing.utterances[0].audio == root / audio[0]
    assert [(x.file.name, x.cause) for x in listing.warnings] == [
        ("p315", f"has audio with no text: p315_001{endings[0]}")
    ]
    alone = clips(root / "txt" / "p225", audio=root / folder / "p225")
    assert alone == {"p225_001": ("p225", "Please call Stella.")}


@pytest.mark.parametrize("kept", ["clips", "chapters", "both"])
def test_libritts_from_any_of_its_folders(root, kept):
    put(root, {"SPEAKERS.txt": "19 | F | train | 25.1 | A", "eval_sentences10.tsv": "19_1_0_0\tx"})
    for subset, reader, chapter in [
        ("train-clean-100", 19, 1),
        ("train-clean-100", 19, 2),
        ("dev-clean", 84, 3),
    ]:
        stem = f"{reader}_{chapter}"
        own = {f"{stem}_0_0.original.txt": "Mr. X", f"{stem}_0_0.normalized.txt": "mister X"}
        shared = {f"{stem}.{x}.tsv": f"{stem}_0_0\tMr. X\tmister X\n" for x in ("trans", "book")}
        files = {"clips": own, "chapters": shared, "both": own | shared}[kept]
        put(root / subset / str(reader) / str(chapter), files, [f"{stem}_0_0.wav"])
    assert clips(root) == {
        "19/19_1_0_0": ("19", "mister X"),
        "19/19_2_0_0": ("19", "mister X"),
        "84/84_3_0_0": ("84", "mister X"),
    }
    for below in ("", "19", "19/1"):
        assert set(clips(root / "train-clean-100" / below).values()) == {("19", "mister X")}


def test_librispeech(root):
    text = "19-198-0000 NORTHANGER ABBEY\n19-198-0001 LOST\n"
    listing = listed(put(root, {"19/198/19-198.trans.txt": text}, ["19/198/19-198-0000.flac"]))
    assert [(x.speaker, x.text) for x in listing.utterances] == [("19", "NORTHANGER ABBEY")]
    assert [(x.line, x.cause) for x in listing.problems.values()] == [
        (2, "has no audio named 19-198-0001")
    ]


@pytest.mark.parametrize(
    ("audio", "text"),
    [("wav/{}", "txt/{}"), ("{}/wav", "{}/txt"), ("{}", "prompts/{}"), ("{}", "{}")],
)
def test_a_clip_never_gets_another_speakers_text(root, audio, text):
    texts = {f"{text.format(x)}/1.txt": f"I am {x}." for x in ("anna", "ben")}
    put(root, texts, [f"{audio.format(x)}/1.wav" for x in ("anna", "ben", "cleo")])
    assert clips(root) == {f"{x}/1": (x, f"I am {x}.") for x in ("anna", "ben")}


def test_each_flawed_clip_is_named_and_the_rest_is_kept(root):
    texts = {f"txt/{x}.txt": "Hello." for x in "abcd"} | {"old/b.txt": "Goodbye."}
    texts |= {"txt/e.lab": "0 5 pau\n5 9 a\n", "txt/a.lab": "0 5 pau\n5 9 a\n"}
    listing = listed(put(root, texts, [*(f"wav/{x}.wav" for x in "abce"), "wav16/c.wav"]))
    assert [x.name for x in listing.utterances] == ["a", "wav/c"]
    causes = {"b": "differs from", "e": "timed labels", "wav16/c": "both", "txt/d": "no audio"}
    assert listing.problems.keys() == causes.keys()
    assert all(cause in listing.problems[name].cause for name, cause in causes.items())


@pytest.mark.parametrize("name", ["metadata.csv", "list.txt", "manifest.json"])
def test_a_list_wins_over_the_clips_own_texts(root, name):
    row = '{"path": "a", "text": "Listed."}' if name.endswith("json") else "a|Listed."
    assert clips(put(beside(root, "a", "b"), {name: row})) == {"a": ("voice", "Listed.")}


def test_speakers_may_share_one_folder_of_texts(root):
    put(root, {"text/1.txt": "Hello."}, ["wav/anna/1.wav", "wav/ben/1.wav"])
    assert clips(root) == {"anna/1": ("anna", "Hello."), "ben/1": ("ben", "Hello.")}


def test_lists_that_lie_too_deep_are_named(root):
    for folder in ("female/mary/book", "male/tom/book"):
        put(root / folder, {"metadata.csv": "a|Hello."}, ["wavs/a.wav"])
    with pytest.raises(BadFile, match="has lists only in deeper folders"):
        listed(root)
