"""Which phonemes are vowels, breaths and noises."""

import random

import pytest

from ampkit.errors import UsageError
from ampkit.singing.config import FeatureConfig
from ampkit.singing.corpus.annotation import Annotator
from ampkit.singing.corpus.classify import GivenClasses, classify
from ampkit.singing.corpus.discovery import SongFiles
from ampkit.singing.corpus.evidence import from_contexts
from ampkit.singing.labels import Label, by_note
from ampkit.singing.phonemes import PhonemeClasses
from tests.singing.songs import annotate, label_text, ust

# Each language's onsets, vowels and codas.
LANGUAGES = {
    "pinyin": ("x n l y w sh zh q", "v van ve er i0 ir E En ai", ""),
    "ARPAbet": ("S SH N T Y F", "AA1 AH0 ER0 OY2 IY1", "N T S NG"),
    "X-SAMPA": ("S T j r\\ 4 ?", "{ @ V 3: E aI }", "N t S"),
    "IPA": ("ʃ θ j ʔ m", "y ʏ n̩ aɪ ə", "ŋ t"),
    "Korean": ("g ss j y w", "a eo eu i u", "N NG K L"),
    "made up": ("a1 e2 i3 o4", "k9 zz Q t7", "u5 A6"),
}


def write(folder, notes, timeline):
    files = SongFiles("x", folder / "x.wav", folder / "x.lab", folder / "x.ust")
    files.labels.write_text(label_text(timeline), "utf-8")
    files.score.write_text(ust(notes), "utf-8")
    return files, float(timeline.split()[-1])


def compose(language, *, fast, lyrics, late=0.0):
    """Return 40 notes and their labels. In a fast song, a third of the onsets outlast vowels."""
    onsets, vowels, codas = (x.split() for x in LANGUAGES[language])
    rng, time = random.Random(0), 1.0 + late
    notes, rows = [("R", 60, 2)], [(0.0, "SP")]
    for n in range(40):
        seconds = 0.22 if fast else rng.choice([0.25, 0.25, 0.5, 1.0])
        onset, vowel = rng.choice([*onsets, None]), vowels[n % len(vowels)]
        coda = rng.choice(codas) if codas and rng.random() < 0.3 and not fast else None
        jitter = rng.uniform(-0.015, 0.015)
        rows += [(time - (0.13 if onset in onsets[:2] else 0.05), onset), (time + jitter, vowel)]
        rows += [(time + seconds - 0.19, coda)]
        lyric = " ".join(filter(None, (onset, vowel, coda)))
        notes.append((lyric if lyrics else "歌", 60 + n % 5, 2 * seconds))
        time += seconds
        if n % 10 == 9:
            notes.append(("R", 60, 2))
            rows += [(time, "SP"), (time + 0.3, "in"), (time + 0.7, "SP")]
            time += 1
    return notes, " ".join(f"{t} {name}" for t, name in rows if name) + f" {time}"


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize(
    ("fast", "lyrics", "late"),
    [(False, True, 0), (False, False, 2.4), (True, True, 2.4), (True, False, 0)],
)
def test_one_song_shows_its_classes_in_any_alphabet(tmp_path, language, fast, lyrics, late):
    files, seconds = write(tmp_path, *compose(language, fast=fast, lyrics=lyrics, late=late))
    found, labels, _ = annotate(files, seconds, tmp_path, None, {})
    kinds = found.by_kind()
    assert kinds["vowels"] == sorted(LANGUAGES[language][1].split())
    assert (kinds["breaths"], kinds["noises"]) == (["in"], [])
    assert [x.pitch for x in labels if x.text[0] == "v"] == [60 + n % 5 for n in range(40)]


def test_pinyins_v_is_a_vowel(tmp_path):
    table = {"nv": ["n", "v"], "hai": ["h", "ai"], "xue": ["x", "ve"], "le": ["l", "e"]}
    notes = [("R", 55, 1), ("nv", 57, 0.5), ("hai", 64, 0.5), ("xue", 55, 0.5), ("le", 62, 1.5)]
    timeline = "0 SP .45 n .5 v .7 h .75 ai .95 x 1 ve 1.2 l 1.25 e 2 SP 2.5"
    found, labels, problems = annotate(*write(tmp_path, notes, timeline), tmp_path, None, table)
    assert (found.by_kind()["vowels"], problems) == (["ai", "e", "v", "ve"], [])
    assert [note[0].pitch for note in by_note(labels)] == [None, 57, 64, 55, 62, None]


def test_an_unstressed_vowel_is_found_although_its_words_have_another(tmp_path):
    words = {"many": "M EH1 N IY0", "any": "EH1 N IY0", "amy": "EY1 M IY0", "may": "M EY1"}
    table = {word: phonemes.split() for word, phonemes in words.items()}
    notes = [("R", 60, 1), ("many", 60, 1), ("+", 62, 1), ("may", 64, 1)]
    timeline = "0 sil .4 M .5 EH1 .9 N 1 IY0 1.3 M 1.5 EY1 2 sil 3"
    found = annotate(*write(tmp_path, notes, timeline), tmp_path, None, table)[0]
    assert found.by_kind()["vowels"] == ["EH1", "EY1", "IY0"]


@pytest.mark.parametrize(("breath", "noise"), [("EP", "Edge"), ("out", "atk")])
def test_an_exhalation_and_a_hard_attack_are_no_vowels(tmp_path, breath, noise):
    notes = [("R", 55, 1), ("l aa", 57, 1), ("R", 55, 1), ("iy", 60, 1), ("R", 55, 1)]
    timeline = f"0 SP .45 l .5 aa 1 {breath} 1.15 SP 1.35 {noise} 1.5 iy 2 {breath} 2.2 SP 2.5"
    found, _, problems = annotate(*write(tmp_path, notes, timeline), tmp_path, None, {})
    expected = {"vowels": ["aa", "iy"], "consonants": ["l"], "breaths": [breath], "noises": [noise]}
    assert (found.by_kind(), problems) == (expected, [])


def test_kana_show_devoiced_vowels_and_the_moraic_nasal(tmp_path):
    notes = [("R", 60, 1), ("す", 60, 0.5), ("きん", 62, 2)]
    timeline = "0 pau .35 s .6 U .63 k .75 i 1.6 N 1.75 pau 2"
    found = annotate(*write(tmp_path, notes, timeline), tmp_path, None, {})[0]
    assert found.by_kind()["vowels"] == ["N", "U", "i"]


@pytest.mark.parametrize("lyrics", [("a", "k a"), ("歌", "歌")])
def test_a_vowel_at_both_ends_is_not_taken_for_a_rest(tmp_path, lyrics):
    files = write(tmp_path, [(lyric, 60, 1) for lyric in lyrics], "0 a .4 k .5 a 1")
    assert [x.phoneme for x in annotate(*files, tmp_path, None, {})[1]] == ["a", "k", "a"]


def test_the_setting_comes_first_and_then_a_resumed_voice(tmp_path):
    notes = [("R", 60, 1), ("k a", 60, 1), ("m", 62, 1), ("s o", 64, 1)]
    files = write(tmp_path, notes, "0 pau .2 br .4 k .5 a 1 m 1.4 s 1.5 o 2")
    evidence = [Annotator(tmp_path, None, {}).read(*files).evidence]

    def kinds(**given):
        return classify(["br", *"kamso"], evidence, {}, GivenClasses(**given)).by_kind()

    assert kinds()["vowels"] == ["a", "m", "o"]
    assert kinds(voice={"m": "consonants", "a": "vowels"})["vowels"] == ["a", "o"]
    listed = kinds(listed={"vowels": ["a", "e"], "noises": ["br"]})
    assert (listed["vowels"], listed["breaths"], listed["noises"]) == (["a"], [], ["br"])
    with pytest.raises(UsageError, match="none of the corpus's phonemes, which are a br k m o s"):
        kinds(listed={"vowels": ["A"]})


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (
            {"vowels": ["a"], "noises": ["a"]},
            "features.noises has `a`, which is in features.vowels",
        ),
        ({"breaths": ["SP"]}, "features.breaths has `SP`, which is a rest"),
        ({"vowels": []}, "features.vowels is empty"),
    ],
)
def test_contradictory_settings_are_refused(classes, message):
    with pytest.raises(UsageError, match=message):
        FeatureConfig(None, None, 60.0, 1100.0, **classes)


def test_full_contexts_keep_their_marks_and_gain_the_vowels_that_enunu_misses():
    rows = [
        ("c", "s", 1, 3),
        ("v", "i", 2, 1),
        ("c", "h", 1, 1),
        ("c", "ai", 2, 4),
        ("b", "q", 3, 1),
    ]
    labels = [
        Label(0, tenths * 10**6, f"{mark}@x^x-{name}+x=x-{place}!1[/E:C4]", 1)
        for mark, name, place, tenths in rows
    ]
    kinds = classify([x[1] for x in rows], [from_contexts(labels)], {}, GivenClasses()).by_kind()
    assert (kinds["vowels"], kinds["noises"]) == (["ai", "i"], ["q"])


def test_a_voice_keeps_its_classes_and_an_older_one_its_guess():
    classes = PhonemeClasses(frozenset({"v"}), frozenset({"in"}), frozenset())
    assert PhonemeClasses.of_voice({"phoneme_classes": classes.stored()}) == classes
    older = PhonemeClasses.of_voice({"phonemes": ["AA", "EP", "N", "v", "AP", "SP"]})
    assert older.vowels == {"AA", "EP"}
    assert [older.letter(x) for x in ("N", "v", "AP", "EP", "SP")] == ["v", "c", "b", "v", "p"]
