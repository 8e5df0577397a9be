import re

import numpy as np
import pytest

from ampkit.errors import BadFile
from ampkit.singing.align import match_labels
from ampkit.singing.corpus.discovery import find_songs
from ampkit.singing.labels import Label
from ampkit.singing.score.melody import Bar, Note
from tests.singing.songs import JAPANESE, annotate, match, note

KA_MI_SO = [note(None) + note("C4", 1, "か") + note("D4", 1, "み") + note("E4", 1, "そ")]


def pitches(labels):
    return " ".join(f"{label.phoneme}{label.pitch or ''}" for label in labels)


def test_a_breath_that_the_score_lacks_is_aligned_without_complaint(tmp_path):
    timeline = "0 pau .4 k .5 a .8 br .9 m 1 i 1.4 s 1.5 o 2"
    labels, problems = match(tmp_path, KA_MI_SO, timeline)
    assert (pitches(labels), problems) == ("pau k60 a60 br60 m62 i62 s64 o64", [])


def test_a_real_mismatch_is_shown_with_its_time(tmp_path):
    timeline = "0 pau .4 k .5 a .9 n 1 i 1.4 s 1.5 o 2"
    labels, (problem,) = match(tmp_path, KA_MI_SO, timeline)
    assert pitches(labels) == "pau k60 a60 n62 i62 s64 o64"
    assert "x.lab:4: at 0.90 s the label has `n i`, but the lyric in bar 1 is `m i`" in str(problem)


def test_a_late_start_is_found(tmp_path):
    timeline = "0 pau 2.8 k 2.9 a 3.3 m 3.4 i 3.8 s 3.9 o 4.4"
    labels, (problem,) = match(tmp_path, KA_MI_SO, timeline)
    assert pitches(labels) == "pau k60 a60 m62 i62 s64 o64"
    assert problem.cause == "is sung 2.4 s later than its score"


def test_a_melisma_divides_its_vowel_at_the_notes(tmp_path):
    bars = [note(None) + note("C4", 1, "か") + note("D4", 1, "ー") + note("E4")]
    labels, problems = match(tmp_path, bars, "0 pau .4 k .5 a 2")
    assert (pitches(labels), problems) == ("pau k60 a60 a62 a64", [])
    assert [label.start for label in labels[2:]] == [5_000_000, 10_000_000, 15_000_000]


def test_an_extra_syllable_and_an_unwritten_pause(tmp_path):
    timeline = "0 pau .4 k .5 a .7 u .8 pau .9 m 1 i 1.4 s 1.5 o 2"
    labels, (problem,) = match(tmp_path, KA_MI_SO, timeline)
    assert pitches(labels) == "pau k60 a60 u60 pau m62 i62 s64 o64"
    assert "`k a u`" in problem.cause


def test_a_note_that_was_not_sung_is_reported(tmp_path):
    labels, (problem,) = match(tmp_path, KA_MI_SO, "0 pau .4 k .5 a .9 pau 1.4 s 1.5 o 2")
    assert pitches(labels) == "pau k60 a60 pau s64 o64"
    assert "at 1.00 s nothing is labelled for the note in bar 1" in problem.cause


def test_lyrics_written_as_phonemes_keep_their_closing_consonants(tmp_path):
    bars = [note(None, 2) + note("C4", 1, "k ae t") + note("D4", 1, "s ih t")]
    labels, problems = match(tmp_path, bars, "0 pau .9 k 1 ae 1.3 t 1.4 s 1.5 ih 1.9 t 2")
    assert (pitches(labels), problems) == ("pau k60 ae60 t60 s62 ih62 t62", [])


def test_lyrics_in_any_language_are_matched_by_time(tmp_path):
    bars = [note("C4", 1, "女") + note("D4", 2, "儿") + note("E4", 1, "好")]
    labels, problems = match(tmp_path, bars, "0 SP .9 n 1 v 1.5 er 2.4 h 2.5 ao 3")
    assert pitches(labels) == "SP n60 v60 er62 h64 ao64"
    assert "3 of 3 lyrics are neither kana" in problems[-1].cause


def test_a_flaw_in_one_chorus_does_not_move_it_to_the_next(tmp_path):
    def chorus(start, consonant):
        steps = [
            (0, "pau"),
            (0.4, "k"),
            (0.5, "a"),
            (0.9, consonant),
            (1, "i"),
            (1.4, "s"),
            (1.5, "o"),
        ]
        return " ".join(f"{start + time} {phoneme}" for time, phoneme in steps)

    bars = [KA_MI_SO[0], KA_MI_SO[0].replace("4</octave>", "5</octave>"), KA_MI_SO[0]]
    labels, _ = match(tmp_path, bars, f"{chorus(0, 'n')} {chorus(2, 'm')} {chorus(4, 'm')} 6")
    assert [x.pitch for x in labels if x.phoneme == "i"] == [62, 74, 62]


@pytest.mark.parametrize(("rest", "read_as"), [("SIL", "SIL"), ("rest", "rest"), ("R", "pau")])
def test_rests_by_other_names(tmp_path, rest, read_as):
    labels, _ = match(tmp_path, KA_MI_SO, f"0 {rest} .4 k .5 a .9 m 1 i 1.4 s 1.5 o 2 {rest} 3")
    assert pitches(labels) == f"{read_as} k60 a60 m62 i62 s64 o64 {read_as}"


def test_n_is_a_consonant_in_arpabet(tmp_path):
    bars = [note(None, 2) + note("C4", 1, "no") + note("D4", 1, "now")]
    labels, problems = match(tmp_path, bars, "0 SP .9 N 1 OW 1.4 N 1.5 AW 2")
    assert (pitches(labels), len(problems)) == ("SP N60 OW60 N62 AW62", 0)


def test_a_repeat_that_was_not_sung_matches_its_first_pass(tmp_path):
    _, (problem,) = match(tmp_path, KA_MI_SO * 2, "0 pau .4 k .5 a .9 m 1 i 1.4 s 1.5 o 2")
    assert problem.cause.startswith("at 2.50 s nothing is labelled")


def test_labels_of_another_song_are_refused(tmp_path):
    with pytest.raises(BadFile, match=r"100% of its vowels are not those of .* x\.musicxml"):
        match(tmp_path, KA_MI_SO, "0 pau .4 t .5 u .9 t 1 e 1.4 t 1.5 u 2")


def test_contexts(tmp_path):
    labels, _ = match(tmp_path, KA_MI_SO, "0 pau .4 k .5 a .9 m 1 i 1.4 s 1.5 o 2")
    assert labels[3].text.startswith(
        "c@k^a-m+i=s_00%00^00_00~00-1!2[xx$1]xx/A:2-1-1@JPN~0/B:2_1_1@JPN|0/C:2+1+1@JPN&0"
        "/D:C4!0#0$4/4%120|1&50;24-xx/E:D4]2^0=4/4~120!1@50#24+xx]3$2|10[10&48]48=50^50"
        "~2#2_5;10$24&48%33[67|0]0-n^"
    )
    assert "~m2+p2!xx^xx/F:E4#4#0-4/4$120$1+50%24;xx/G:xx_xx/H:3_3/I:xx_xx/J:" in labels[3].text


@pytest.mark.slow
def test_pjs_phonemes_get_the_notes_that_sinsy_gives_them(shared, cache):
    def notes(contexts):
        found = (re.search(r"-(\w+)\+.*/E:(\w+)]", text) for text in contexts)
        return [m.groups() for m in found if m[1] in ("a", "i", "u", "e", "o", "N")]

    differing = []
    for files in find_songs(shared / "corpora" / "pjs").songs:
        sinsy = (shared / "corpora" / "pjs-score-labels" / files.labels.name).read_text()
        ours = (label.text for label in annotate(files, 15.0, cache, None, {})[1])
        if notes(ours) != notes(sinsy.splitlines()):
            differing.append(files.name)
    assert differing == []


def test_a_very_long_song_that_drifts_is_matched_across_its_stretches(monkeypatch):
    random, bar = np.random.default_rng(0), Bar(1, 0, 4, "4/4", 0)
    vowels = random.choice(list("aiueo"), 500).tolist()
    notes = [Note(60, f"k {x}", n / 2, 0.5, n, 1, 120, bar) for n, x in enumerate(vowels)]
    sung = [n for n in range(500) if n % 70 != 69]
    labels = []
    for n in sung:
        start = round((3 + 0.51 * n) * 1e7)
        labels += [Label(start - 10**6, start, "k", n), Label(start, start + 10**6, vowels[n], n)]
    monkeypatch.setattr("ampkit.singing.align.warping._CHUNK", 100)
    assert [x.note.beat for x in match_labels(labels, notes, JAPANESE).notes] == sung


@pytest.mark.parametrize(
    ("lyric", "cause"),
    [
        ("", "bar 3 has a note with no lyric"),
        ("ー", "bar 3 has a note with only 'ー' for its lyric"),
        ("お－", "bar 3 has an odd mark in the lyric 'お－'"),
        ("を", "at 5.50 s the label has `o`, but the lyric in bar 3 is `w o` by Sinsy's table"),
    ],
)
def test_an_odd_lyric_among_plain_ones_is_pointed_out(tmp_path, lyric, cause):
    bars = [note("C4", 1, "お") * 4] * 2 + [note("C4", 1, "お") * 3 + note("D4", 1, lyric)]
    timeline = " o ".join(str(n / 2) for n in range(13))
    assert [problem.cause for problem in match(tmp_path, bars, timeline)[1]] == [cause]
