"""What the columns of a list without a header are taken for."""

import itertools
import unicodedata

import pytest

from ampkit.errors import BadFile
from tests.speech.corpora import SAID, clips, listed, put

HANZI = ["今天的天气非常好。", "请把窗户关上", "你好", "火车到了", "他喜欢看书。", "谢谢"]
NUMBERED = [
    *("jin1 tian1 de5 tian1 qi4 fei1 chang2 hao3", "qing3 ba3 chuang1 hu5 guan1 shang4"),
    *("ni3 hao3", "huo3 che1 dao4 le5", "ta1 xi3 huan1 kan4 shu1", "xie4 xie5"),
]
MARKED = [
    *("jīntiān de tiānqì fēicháng hǎo", "qǐng bǎ chuānghu guānshàng", "nǐhǎo"),
    *("huǒchē dào le", "tā xǐhuan kànshū", "xièxie"),
]
KANJI = ["今日は晴天です", "山に登る", "承知しました", "猫", "東京へ行く", "雨"]
KANA = [
    "きょうはせいてんです",
    "やまにのぼる",
    "しょうちしました",
    "ねこ",
    "とうきょうへいく",
    "あめ",
]
ROMAJI = [
    "kyou wa seiten desu",
    "yama ni noboru",
    "shouchi shimashita",
    "neko",
    "toukyou e iku",
    "ame",
]
SIZES = pytest.mark.parametrize("size", [1, 2, 3, 6])


def write(tmp_path, *columns):
    rows = ["|".join([f"c{n}", *cells]) for n, cells in enumerate(zip(*columns, strict=False))]
    audio = [f"wavs/c{n}.wav" for n in range(len(rows))]
    return put(tmp_path / "voice", {"metadata.csv": "\n".join(rows)}, audio)


@SIZES
@pytest.mark.parametrize(
    ("texts", "readings"), [(HANZI, NUMBERED), (HANZI, MARKED), (KANJI, KANA), (KANJI, ROMAJI)]
)
def test_a_reading_is_the_text_to_train_on(tmp_path, size, texts, readings):
    found = clips(write(tmp_path, texts[:size], readings))
    assert list(found.values()) == [("voice", reading) for reading in readings[:size]]


@SIZES
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize(
    "labels",
    [
        "en en en en en en",
        "EN zh-CN EN ja EN ja",
        "3.75 3 1,49 2.97 3.01 2.5",
        "2100 3750 1490 3300 2090 4200",
        "happy sad neutral happy wistful sad",
        "utt_01 utt_02 utt_03 utt_04 utt_05 utt_06",
        "1 2 3 4 5 6",
        "train train val train test train",
        "22050 44100 22050 22050 44100 22050",
    ],
)
def test_other_labels_are_not_speakers(tmp_path, size, before, labels):
    columns = [SAID[:size], labels.split()]
    found = clips(write(tmp_path, *(columns[::-1] if before else columns)))
    assert list(found.values()) == [("voice", text) for text in SAID[:size]]


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize(
    ("speakers", "texts"),
    [
        (["slt", "bdl"] * 3, SAID),
        (["0", "0", "1"], SAID),
        (["Mary Ann", "Dr. Who"] * 3, SAID),
        (["张三", "李四"] * 3, HANZI),
        (["spk1", "spk2"] * 3, KANJI),
        (["anna", "ben", "cleo"], [SAID[0]] * 3),
        (["p1", "p1", "p2", "p2"], ["yes", "no"] * 2),
        (["A calm woman, close to the microphone."] * 6, SAID),
    ],
)
def test_speakers_are_found_on_either_side(tmp_path, before, speakers, texts):
    root = write(tmp_path, *((speakers, texts) if before else (texts, speakers)))
    assert list(clips(root).values()) == list(zip(speakers, texts, strict=False))


def test_milliseconds_that_repeat_are_not_speakers(tmp_path):
    found = clips(write(tmp_path, SAID, ["2100", "3700", "1500", "3300", "2100", "4200"]))
    assert {speaker for speaker, _ in found.values()} == {"voice"}


def test_speakers_with_one_line_each_are_known_by_their_folders(tmp_path):
    audio = [f"p{n}/x{n}.wav" for n in range(6)]
    rows = [f"{path}|p{n}|{SAID[n]}" for n, path in enumerate(audio)]
    found = clips(put(tmp_path, {"list.txt": "\n".join(rows)}, audio))
    assert [speaker for speaker, _ in found.values()] == [f"p{n}" for n in range(6)]


@pytest.mark.parametrize("order", ["shp", "hps", "sep", "psd", "lsp", "sup"])
def test_four_columns(tmp_path, order):
    speakers = ["slt", "bdl"] * 3
    columns = {"s": speakers, "h": HANZI, "p": NUMBERED, "e": ["sad"] * 6, "d": ["1.5"] * 6}
    columns |= {"l": ["zh"] * 6, "u": ["WUU"] * 6}
    found = clips(write(tmp_path, *(columns[x] for x in order)))
    assert list(found.values()) == list(zip(speakers, NUMBERED, strict=True))


@pytest.mark.parametrize(
    ("labels", "texts"),
    [
        (["anna", "ben", "cleo", "dan", "eve", "finn"], SAID),
        (["anna", "anna", "ben", "ben"], ["yes", "no"] * 2),
        (["anna", "ben"], ["Hello", "Later"]),
        (["ta1", "ta1", "ma3", "ni3", "wo3", "hao3"], list("他她马你我好")),
    ],
)
def test_an_unclear_list_is_refused_and_data_format_settles_it(tmp_path, labels, texts):
    root = write(tmp_path, texts, labels)
    with pytest.raises(BadFile, match=r"unclear which is the text or a speaker.*data\.format"):
        listed(root)
    assert list(clips(root, "path_text_speaker").values()) == list(zip(labels, texts, strict=True))
    assert list(clips(root, "path_text").values()) == [("voice", text) for text in texts]


def test_several_languages_or_emotions_are_named_as_not_followed(tmp_path):
    assert listed(write(tmp_path, ["EN"] * 6, SAID)).warnings == []
    warnings = listed(write(tmp_path, ["EN", "ZH"] * 3, ["sad", "calm"] * 3, SAID)).warnings
    assert [x.cause for x in warnings] == [
        "gives each clip's language (en, zh), which is not followed",
        "gives each clip's emotion (calm, sad), which is not followed",
    ]


@pytest.mark.parametrize("form", ["p22{}", "spk{}"])
def test_speakers_with_one_line_each_are_known_by_their_codes(tmp_path, form):
    speakers = [form.format(n) for n in range(6)]
    assert [x for x, _ in clips(write(tmp_path, speakers, SAID)).values()] == speakers


@pytest.mark.parametrize("trait", ["F M", "0 1", "male male"])
def test_a_speakers_sex_or_number_is_passed_over(tmp_path, trait):
    speakers, traits = ["anna", "ben"] * 3, trait.split() * 3
    for columns in itertools.permutations([speakers, traits, SAID]):
        found = clips(write(tmp_path, *columns))
        assert list(found.values()) == list(zip(speakers, SAID, strict=True))


def test_a_translation_is_not_taken_for_the_reading(tmp_path):
    korean = [
        "그는 3시에 괜찮은 척하려고 애쓰는 것 같았다.",
        "용돈을 조금 더 아껴 써야 한다고 했다.",
    ]
    read = [text.replace("3", "세 ") for text in korean]
    english = ["He seemed to be trying to look fine at three.", "They said to save the money."]
    with pytest.raises(BadFile, match="unclear which is the text"):
        listed(write(tmp_path, korean, english))
    jamo = [unicodedata.normalize("NFD", text) for text in read]
    kss = write(tmp_path, korean, read, jamo, ["3.5", "2.9"], english)
    assert list(clips(kss).values()) == [("voice", text) for text in read]


def test_the_cleaned_list_of_bert_vits_is_read_by_its_text(tmp_path):
    root = write(tmp_path, ["pm"] * 6, ["ZH"] * 6, HANZI, NUMBERED, ["0 1 0"] * 6, ["1 2 1"] * 6)
    assert list(clips(root).values()) == [("pm", text) for text in HANZI]


def test_an_id_is_found_in_its_speakers_folder(tmp_path):
    rows = [f"c{n}|{speaker}|{SAID[n]}" for n, speaker in enumerate(["anna", "ben"] * 2)]
    audio = ["wavs/anna/c0.wav", "wavs/ben/c1.wav", "wavs/anna/c2.wav", "wavs/ben/c3.wav"]
    listing = listed(put(tmp_path, {"metadata.csv": "\n".join(rows)}, audio))
    assert [x.audio for x in listing.utterances] == [tmp_path / x for x in audio]


@pytest.mark.parametrize(("folders", "warnings"), [("anna ben", 1), ("day1 day2", 0)])
def test_speakers_folders_that_a_list_merges_are_named(tmp_path, folders, warnings):
    audio = [f"wavs/{folder}/c{n}.wav" for n, folder in enumerate(folders.split())]
    rows = [f"{path}|{SAID[0]}" for path in audio]
    found = listed(put(tmp_path, {"metadata.csv": "\n".join(rows)}, audio)).warnings
    cause = "names no speakers, so the folders anna, ben are trained on as one voice"
    assert [x.cause for x in found] == [cause] * warnings
