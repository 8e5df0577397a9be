import pytest

from ampkit.errors import UsageError
from tests.singing.lyrics import CONSONANTS, ENGLISH, JAPANESE, VOWELS, melody, sing, spell, voice

WORDS = {"many": "m e n i", "women": "w i m i N", "man": "m a N", "y": "w a i", "wo": "w o u"}
PINYIN = voice("a i ao an ian v", "n h x l")


@pytest.mark.parametrize(
    ("line", "sung"),
    [
        ("man|=y|Wo|=men,", "m e|n i|w i|m i N"),
        ("many|+|women|+", "m e|n i|w i|m i N"),
        ("many|+~|+*|-|+|+", "m e||||n i|"),
        ("man||R|=y|", "m e||R|n i|"),
        ("man-|y|wo|-men|man -|R|y", "m e|n i|w i|m i N|m e|R|n i"),
        ("‘man|=y’|「many」|＋", "m e|n i|m e|n i"),
        ("(さ)|『く|ら』|ら♪|ら—|─", "s a|k u|r a|r a|r a|"),
        ("man|+|=y", "m e||n i"),
        ("many||man|+", "m e n i||m a N|"),
        ("さくら|+|+", "s a|k u|r a"),
        ("さくら|+", "s a|k u r a"),
        ("きょう|+|+", "ky o|u|"),
        ("きっと|+", "k i cl|t o"),
        ("さんぽ|+|+", "s a|N|p o"),
        ("かん|+|ら|+", "k a N||r a|"),
        ("さ|=く|=ー|=ら", "s a|k u||r a"),
        ("さ‿い|ら", "s a i|r a"),
        ("n‿a|a‿i", "n a|a i"),
        ("さ‿man|=y", "s a m e|n i"),
        ("さ|=桜|=ら", "s a|?さ-桜-ら|r a"),
    ],
)
def test_a_word_is_sung_a_syllable_to_a_note(line, sung):
    assert spell(line, JAPANESE, WORDS) == (sung, "")


def test_an_entry_may_be_in_capitals_or_give_kana():
    table = {"MANY": "m e n i", "Ken": "k e N", "don’t": "d o N", "桜": "さくら", "A": "e i"}
    sung = "m e|n i|k e N|d o N|s a|k u|r a|a"
    assert spell("man|=y|ken|don't|桜|+|+|a", JAPANESE, table) == (sung, "")


def test_a_word_is_not_divided_out_of_order():
    assert spell("beautiful||+", ENGLISH)[0] == "b y uw||t ah f ah l"


def test_a_hyphen_that_is_in_the_table_or_before_a_pause_joins_nothing():
    assert spell("man-|y", JAPANESE, WORDS | {"man-": "m a"})[0] == "m a|w a i"
    assert spell("ka-|AP|ki", JAPANESE)[0] == "k a|?AP|k i"


def test_a_diphthong_stays_on_one_note_if_notes_are_short():
    assert spell("ti|=ny", JAPANESE, {"tiny": "t a i n i"}) == ("t a i|n i", "")


def test_a_table_of_syllables_is_read_syllable_by_syllable():
    table = {"xi": "x i", "an": "an", "xian": "x ian", "你": "n i", "好": "h ao"}
    assert spell("xi|=an|xian|你|=好|xi|=nv", PINYIN, table) == (
        "x i|an|x ian|n i|h ao|x i|?xi-nv",
        "",
    )


def test_a_word_that_is_pieced_together_from_other_words_is_named():
    sung, said = spell("wo|=man", JAPANESE, WORDS)
    assert sung == "w o u|m a N"
    assert "'wo-man' in bar 1. Such a word is not in the table" in said


@pytest.mark.parametrize(
    ("line", "sung"),
    [
        ("Man|=y|wo|=men!", "m eh|n iy|w ih|m ah n"),
        ("beautiful|+|+~|+", "b y uw|t ah||f ah l"),
        ("ex|=tra|sing|=ing|at|=las", "eh k|s t r ah|s ih ng|ih ng|ae t|l ah s"),
        ("ev|=’ry|ev|=ery|ev|=er|=y", "eh v|r iy|eh v|r iy|eh|v er|iy"),
        ("heav'n|heav'n|=ly|pow'r", "hh eh v n|hh eh v n|l iy|p aw r"),
        ("mem|='ry|glo|=rious", "m eh m|r iy|g l ao r|y ah s"),
        ("fire|fi|=re|fire|+", "f ay r|f ay|er|f ay|er"),
        ("blessed|bless|=èd|be|=lov|=ed", "b l eh s t|b l eh|s ih d|b ih|l ah|v ah d"),
        ("lov'd|sing|=in'|o'er|'Tis|‘love’", "l ah v d|s ih ng|ih n|ao r|t ih z|l ah v"),
        ("the‿old|of the|man|=y‿a", "dh ah ow l d|ah v dh ah|m eh|n iy ah"),
        ("well|=known|sky-blue|+", "w eh l|n ow n|s k ay|b l uw"),
        ("la|=la|=la|Ooo|Ahhh|'n'|’", "l aa|l aa|l aa|uw|aa|ah n|"),
        ("Glo|=o|=o|=ri|=a", "g l ao|||r iy|ah"),
        ("man-y|+", "m eh|n iy"),
        ("the|l‿ah‿v", "dh ah|l ah v"),
        ("hello||", "hh ah|l ow|"),
        ("read[r iy d]|reading[r eh d ih ng]|+", "r iy d|r eh|d ih ng"),
        ("read[r eh d ih ng]|=ing", "r eh|d ih ng"),
        ("no|a|I|rest|ah|!ah|[ay]|iy|l ah v", "n ow|ah|ay|r eh s t|aa|ah|ay|iy|l ah v"),
        ("the|yao[ya ao]|[Chorus]", "dh ah|?ya ao|?chorus"),
        ("l aa|ah|ay|ow", "l aa|ah|ay|ow"),
        ("love|L AH1 V|l ax v", "l ah v|l ah v|l ah v"),
    ],
)
def test_english_needs_no_table(line, sung):
    assert spell(line, ENGLISH) == (sung, "")


@pytest.mark.parametrize(
    ("line", "sung", "warning"),
    [
        ("heaven", "hh eh v ah n", "'heaven' in bar 1. Such a word has more syllables"),
        ("star-span|=gled", "s t aa r|s p ae ng g ah l d", "has more syllables than notes"),
        ("chi|=ld", "ch ay l d|", "'chi-ld' in bar 1. Such a word has fewer syllables"),
        ("reign|=eth|hop|=eth", "r ey|n ih th|hh ow|p ih th", "'hop-eth' in bar 3. Such a word is"),
        ("dream|=song", "d r iy m|s ao ng", "sung from its parts"),
        ("wind", "w ay n d", "two readings"),
        ("hello|+3", "hh ah|l ow", "'+3' in bar 2. The number is not followed"),
    ],
)
def test_what_is_approximated_is_named(line, sung, warning):
    result, said = spell(line, ENGLISH)
    assert result == sung
    assert warning in said


def test_a_coda_waits_for_the_end_of_its_melisma():
    assert sing(melody("win||=ter|love|+"), ENGLISH) == "w ih|ih n|t er|l ah|ah v"


def test_no_syllable_of_an_unknown_word_is_sung_as_a_word_or_a_phoneme():
    assert spell("man|=zq|=er|=y", ENGLISH)[0] == "|".join(4 * ["?man-zq-er-y"])
    with pytest.raises(UsageError, match=r"bar 2 has the lyric 'man-zq-er'.* or CMUdict"):
        sing(melody("the|man|=zq|=er"), ENGLISH)


@pytest.mark.parametrize(
    ("singer", "sung"),
    [
        (voice(f"{VOWELS} ax", CONSONANTS), "ax|b ah v"),
        (voice(VOWELS.upper(), CONSONANTS.upper()), "AH|B AH V"),
        (voice("AH0 AH1 IY1", "B V"), "AH0|B AH1 V"),
    ],
)
def test_entries_are_written_as_the_voice_writes_phonemes(singer, sung):
    assert spell("a|=bove", singer) == (sung, "")


def test_a_voice_of_two_languages_sings_a_score_in_the_one_that_it_is_written_in():
    singer = voice(f"{VOWELS} a i u e o N", CONSONANTS)
    assert spell("no|one|knows|a|thing", singer)[0] == "n ow|w ah n|n ow z|ah|th ih ng"
    assert spell("no|ka|n|a", singer)[0] == "n o|k a|N|a"


def test_a_users_table_wins_over_cmudict():
    table = {"wind": "w ih n d", "loved": "l uh v d", "to": "t ow", "day": "d ay"}
    assert spell("wind|lov'd|to|=day|the", ENGLISH, table) == (
        "w ih n d|l uh v d|t ow|d ay|dh ah",
        "",
    )


def test_a_table_may_be_in_cmudicts_own_form():
    table = {"every": "EH1 V ER0 IY0", "every(2)": "EH1 V R IY0", "man": "M AE1 N", "y": "W AY1"}
    assert spell("ev|='ry|man", ENGLISH, table) == ("eh v|r iy|m ae n", "")
    assert spell("man|=y", ENGLISH, table) == ("m eh|n iy", "")
