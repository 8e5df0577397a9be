"""Scores and corpora that are modelled on public bug reports, from their files to their labels."""

import pytest

from ampkit.audio.io import probe
from ampkit.singing.corpus.discovery import find_songs
from ampkit.singing.labels import TICKS_PER_SECOND, by_note
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import read_table
from tests.singing.lyrics import JAPANESE, labelled, phonemes_by_note
from tests.singing.songs import annotate

RA, MA = "r a", "m a"
HALVES = [n / 2 for n in range(12)]


@pytest.mark.parametrize(
    ("name", "sung", "starts"),
    [
        ("tempo-text/circa.musicxml", [RA] * 8, range(8)),
        ("tempo-text/range.musicxml", [RA] * 8, range(8)),
        ("tempo-text/words.musicxml", [RA] * 8, range(8)),
        ("tempo-text/control-bare-sound.musicxml", [RA] * 8, [*HALVES[:7], 4]),
        ("tempo-text/control-half.musicxml", [RA] * 8, range(8)),
        ("cue-notes/intro.musicxml", [RA] * 4, HALVES[4:8]),
        ("cue-notes/interlude.musicxml", [RA] * 8, HALVES[:4] + HALVES[8:]),
        ("verse-names/control.musicxml", [RA] * 4 + [MA] * 4, HALVES[:8]),
        ("verse-names/named.musicxml", [RA] * 4 + [MA] * 4, HALVES[:8]),
        ("verse-names/numbered.musicxml", [RA] * 4 + [MA] * 4, HALVES[:8]),
        ("verse-names/control-uneven.musicxml", [RA, "a", RA, RA, MA, "n a", MA, MA], HALVES[:8]),
        ("verse-names/named-uneven.musicxml", [RA, "a", RA, RA, MA, "n a", MA, MA], HALVES[:8]),
        ("swing/swing.musicxml", [RA] * 8, [x + y for x in HALVES[:4] for y in (0, 1 / 3)]),
        ("syllabic.musicxml", ["m e", "n i", "w i", "m i N"], HALVES[:4]),
        ("elision.musicxml", ["s a i", RA], [0, 1]),
        ("plus.ust", ["s a", "k u", RA], HALVES[1:4]),
        ("ust-bang/bang.ust", [RA] * 4, HALVES[:4]),
        ("cvvc.ust", ["s a", "k u", RA, "N", "d a"], HALVES[1:6]),
        ("romaji_n.ust", ["a", "N", "i"], [0.5, 1, 2]),
        ("../songs/lab_ustx/s.ustx", [RA] * 3, HALVES[1:4]),
        ("../songs/lab_midi/s.mid", ["a"] * 3, HALVES[1:4]),
    ],
)
def test_a_score_is_sung_as_it_was_meant(shared, name, sung, starts):
    path = shared / "inputs" / "scores" / name
    table = path.with_suffix(".table")
    table = read_table(table, None) if table.exists() else {}
    labels = labelled(read_score(path, None)[0], JAPANESE, table, path)
    assert phonemes_by_note(labels).split("|") == sung
    times = [note[0].start / TICKS_PER_SECOND for note in by_note(labels) if note[0].pitch]
    assert times == pytest.approx(list(starts), abs=1e-6)


@pytest.mark.parametrize(
    ("name", "count", "sung", "pitches", "classes"),
    [
        ("pinyin", 1, "n v|h ai|x ve|l e", [57, 64, 55, 62], {"vowels": ["ai", "e", "v", "ve"]}),
        (
            "exhale",
            1,
            "l aa EP|Edge iy EP",
            [57, 60],
            {"vowels": ["aa", "iy"], "breaths": ["EP"], "noises": ["Edge"]},
        ),
        ("diffsinger", 3, "r a|r a|r a", [57, 59, 60], {"vowels": ["a"]}),
        ("opencpop", 3, "l a|l a|l a", [57, 59, 60], {"vowels": ["a"]}),
        ("textgrid", 1, "r a|r a|r a", [57, 59, 60], {"vowels": ["a"]}),
        ("lab_ustx", 1, "r a|r a|r a", [57, 59, 60], {"vowels": ["a"]}),
        ("lab_midi", 1, "r a|r a|r a", [57, 59, 60], {"vowels": ["a"]}),
    ],
)
def test_a_corpus_is_read_as_it_was_meant(shared, tmp_path, name, count, sung, pitches, classes):
    root = shared / "inputs" / "songs" / name
    table = root.with_suffix(".table")
    table = read_table(table, None) if table.exists() else {}
    pairing = find_songs(root)
    assert (len(pairing.songs), pairing.incomplete) == (count, {})
    files = pairing.songs[0]
    found, labels, problems = annotate(files, probe(files.audio).seconds, tmp_path, None, table)
    assert (phonemes_by_note(labels), problems) == (sung, [])
    assert [note[0].pitch for note in by_note(labels) if note[0].pitch] == pitches
    assert {kind: x for kind, x in found.by_kind().items() if x and kind != "consonants"} == classes
