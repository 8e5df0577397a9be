import pytest

from ampkit.errors import UsageError
from ampkit.singing.score.lyrics import spell_lyrics
from tests.singing.lyrics import ENGLISH, JAPANESE, PATH, melody, sing, spell, voice


@pytest.mark.parametrize(
    ("line", "plain"),
    [
        ("shi|chi|tsu|fu|ja|kyo|wo|we|dzu", "し|ち|つ|ふ|じゃ|きょ|を|うぇ|づ"),
        ("si|ti|tu|hu|zya|sya|tyo", "し|ち|つ|ふ|じゃ|しゃ|ちょ"),
        ("chi|ti|tu|di", "ち|てぃ|とぅ|でぃ"),
        ("a|n|i|nn|N|n'", "あ|ん|い|ん|ん|ん"),
        ("la|Li|lu|to-|kyo-", "ら|り|る|と|きょ"),
        ("- k|か|R|- sh|shi|- n|na", "R|か|R|し|ん|な"),
        ("Sa|KU|ra,|A", "さ|く|ら|あ"),
        ("kanna|kon'ya|matcha|shimbun|tō", "かんな|こんや|まっちゃ|しんぶん|と"),
        ("sakura|+|+|kit|=te|kon|=ya", "さ|く|ら|きっ|て|こん|や"),
        ("- ka|a i|i n|n na|a n|n a|a R", "か|い|ん|な|ん|あ|R"),
        ("- か|* あ|a あ_D4|a ー|a -|R", "か|あ|あ|ー|R"),
        ("ka_D4|kiC#4|a2|a ku↑", "か|き|あ|く"),
        ("!ら|?ら|!a ら|?a ら|.ra|[a ら]|!n", "ら|ら|ら|ら|ら|ら|ん"),
    ],
)
def test_romaji_and_aliases_are_sung_as_plain_kana(line, plain):
    assert spell(line, JAPANESE) == spell(plain, JAPANESE)


@pytest.mark.parametrize(
    "line",
    [
        "- さ|a k|く|u t|ち|i n|ん|n d|だ",
        "- sa|a k|ku|u ch|chi|i n|n|n d|da",
        "さC4|a kC4|く|u t_C4|ち|i n|ん|N d|だ",
    ],
)
def test_a_transition_gives_its_time_back_to_the_note_before(line):
    notes, problems = spell_lyrics(melody(line), {}, *JAPANESE, PATH)
    assert [(x.lyric, x.start, x.seconds, x.quarters) for x in notes] == [
        *((lyric, 2 * n, 2, 2) for n, lyric in enumerate("さくちん")),
        ("だ", 8, 1, 1),
    ]
    assert problems == []


@pytest.mark.parametrize(
    ("line", "sung"),
    [
        ("k a|a k|k u|u a|a i|n a", "k a|a k|k u|u a|a i|n a"),
        ("か|a i|ん|n a", "k a|a i|N|n a"),
        ("か|a s|と|o t|R", "k a|a s|t o|o t|R"),
    ],
)
def test_phonemes_are_not_taken_for_aliases(line, sung):
    assert spell(line, JAPANESE) == (sung, "")


def test_a_voicebanks_own_suffix_is_taken_off_and_named():
    sung, said = spell("- あ楽|a k楽|こ楽|お前", JAPANESE)
    assert sung == "a|k o|?お前"
    assert "'- あ楽' in bar 1" in said


def test_romaji_are_read_only_for_a_japanese_voice_and_score():
    assert spell("no|me", ENGLISH)[0] == "n ow|m iy"
    assert spell("ti|hu", voice("a i u e o", "t ch f h l rr"))[0] == "?ti|?hu"
    assert spell("take|me|to|the|old|ball|park", JAPANESE)[0].startswith("?take|?me|?to|")
    assert spell("さ|く|time|ra", JAPANESE)[0] == "s a|k u|?time|r a"


def test_romaji_follow_the_table_of_kana():
    assert spell("wo|ka", JAPANESE, {"を": "w o", "ka": "g a"})[0] == "w o|g a"


def test_la_has_an_l_if_the_voice_has_one():
    assert spell("La|lu", voice("a u N", "l r")) == ("l a|l u", "")


def test_a_refusal_says_that_romaji_were_tried():
    with pytest.raises(UsageError, match=r"'love', which is not kana .* not taken for romaji"):
        sing(melody("ら|love"), JAPANESE)
