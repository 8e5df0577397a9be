"""What the columns of a list without a header are taken for."""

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
