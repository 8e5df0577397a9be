import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import pyworld
import soundfile
from scipy.signal import resample_poly

from ampkit.audio.analysis import WorldSettings, analyse
from ampkit.errors import UsageError
from ampkit.singing.corpus import acoustics
from ampkit.singing.corpus.demo import SAMPLE_RATE, write_song
from ampkit.singing.corpus.discovery import find_songs
from ampkit.singing.labels import note_name
from tests.singing.songs import label_text, musicxml, note, read


def edit_audio(path, change, rate=SAMPLE_RATE, **options):
    soundfile.write(path, change(soundfile.read(path)[0]), rate, **options)


def repairs(corpus):
    return "\n".join(map(str, corpus.warnings))


def vowel_song(folder, name, seconds):
    """Two seconds of A3, with labels that end in the vowel after `seconds`."""
    time = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    wave = sum(np.sin(2 * np.pi * 220 * k * time) / k for k in range(1, 36)) * (time > 0.5) / 4
    soundfile.write(folder / f"{name}.wav", wave, SAMPLE_RATE)
    (folder / f"{name}.lab").write_text(label_text(f"0 pau 0.5 a {seconds}"))
    (folder / f"{name}.musicxml").write_text(musicxml([note(None) + note("A3", 3, "a")]))


def test_a_sound_corpus_needs_no_repair(songs, cache):
    corpus = read(songs, cache)
    assert (list(corpus.songs), corpus.excluded) == (["a", "b", "c"], {})
    assert all("has the rare phoneme" in problem.cause for problem in corpus.warnings)
    assert corpus.sample_rate == SAMPLE_RATE


@pytest.mark.parametrize("analysis", ["quick", "harvest"])
def test_frames_for_which_world_gives_nan_are_repaired(corpus, tmp_path, monkeypatch, analysis):
    def flawed(*args, stock=pyworld.d4c, **options):
        aperiodicity = stock(*args, **options)
        aperiodicity[len(aperiodicity) // 2] = np.nan
        return aperiodicity

    monkeypatch.setattr(pyworld, "d4c", flawed)
    result = read(corpus, tmp_path / "cache", exclude=("b", "c"), analysis=analysis)
    assert "a.wav: WORLD gave NaN for 1 of its 801 frames" in repairs(result)
    assert np.isfinite(result.songs["a"].acoustics.read(0, 801).packed()).all()


def test_digital_silence(corpus, cache):
    edit_audio(corpus / "a.wav", lambda x: 0 * x)
    edit_audio(corpus / "b.wav", lambda x: x * (abs(np.arange(len(x)) / SAMPLE_RATE - 3.2) > 0.2))
    result = read(corpus, cache)
    assert list(result.songs) == ["c"]
    assert result.excluded["a"].cause == "is digital silence throughout"
    assert result.excluded["b"].cause == "has digital silence where vowels are labelled"


def test_upsampled_audio_is_excluded_among_full_band_songs(corpus, cache):
    edit_audio(corpus / "b.wav", lambda x: resample_poly(resample_poly(x, 1, 4), 4, 1))
    result = read(corpus, cache)
    assert list(result.songs) == ["a", "c"]
    assert "as if upsampled" in result.excluded["b"].cause


def test_a_little_is_padded_and_a_lot_is_excluded(tmp_path, cache):
    vowel_song(tmp_path, "near", 2.01)
    vowel_song(tmp_path, "far", 2.5)
    corpus = read(tmp_path, cache)
    assert "ends at 2.01 s, but near.wav lasts 2.00 s. The audio is padded" in repairs(corpus)
    assert corpus.songs["near"].phrases[-1].stop == 402
    assert len(corpus.songs["near"].acoustics.read(0, 402).f0) == 402
    assert "far.lab:2: ends at 2.50 s, but far.wav lasts 2.00 s" in str(corpus.excluded["far"])


def test_files_pair_by_name_and_a_final_rest_is_trimmed(corpus, cache):
    (corpus / "b.wav").unlink()
    labels = corpus / "c.lab"
    labels.write_text(labels.read_text().replace("40000000 pau", "90000000 pau"))
    result = read(corpus, cache)
    assert {name: song.files.audio.name for name, song in result.songs.items()} == {
        "a": "a.wav",
        "c": "c.wav",
    }
    assert {name: problem.cause for name, problem in result.excluded.items()} == {
        "b": "has no audio"
    }
    assert result.songs["c"].labels[-1].end == 40_000_000


@pytest.mark.parametrize(("octave", "cause"), [(-1, "an octave above"), (2, "24 semitones below")])
def test_a_score_in_another_octave_is_transposed(corpus, cache, octave, cause):
    expected = read(corpus, cache).songs["a"].labels
    score = corpus / "a.musicxml"
    text = re.sub(r"(?<=<octave>)\d", lambda m: str(int(m[0]) + octave), score.read_text("utf-8"))
    score.write_text(text, "utf-8")
    result = read(corpus, cache)
    assert f"a.musicxml: is sung {cause} its score" in repairs(result)
    assert result.songs["a"].labels == expected


def test_notes_above_the_ceiling_are_named_and_the_score_keeps_its_octave(corpus, cache):
    expected = read(corpus, cache).songs["a"].labels
    highest = max(label.pitch or 0 for label in expected)
    result = read(corpus, cache, f0_ceil=440 * 2 ** ((highest - 69.7) / 12))
    assert f"a.wav: has notes up to {note_name(highest)}, which is above" in repairs(result)
    assert result.songs["a"].labels == expected


def test_labels_that_are_early_against_the_audio_are_shifted(corpus, cache):
    expected = read(corpus, cache).songs["a"].labels[1].start + 10_000_000
    edit_audio(corpus / "a.wav", lambda x: np.pad(x, (SAMPLE_RATE, 0)))
    result = read(corpus, cache)
    assert re.search(r"a.lab: has the melody (0.99|1.0\d) s earlier", repairs(result))
    assert result.songs["a"].labels[1].start == pytest.approx(expected, abs=200_000)


def test_the_recording_of_another_song_is_excluded(corpus, cache):
    shutil.copy(corpus / "b.wav", corpus / "a.wav")
    assert "sung near their pitch" in read(corpus, cache).excluded["a"].cause


def test_only_the_flawed_phrases_of_a_song_are_left_out(tmp_path, cache):
    write_song(tmp_path / "x", seed=3, phrases=3)
    labels = (tmp_path / "x.lab").read_text().splitlines()
    labels[1] = f"{labels[1].rsplit(maxsplit=1)[0]} xx"
    (tmp_path / "x.lab").write_text("\n".join(labels))
    *good, last = (tmp_path / "x.musicxml").read_text("utf-8").partition('<measure number="5">')
    last = re.sub(r"(?<=<step>).", lambda m: "EFGABCD"["ABCDEFG".index(m[0])], last)
    (tmp_path / "x.musicxml").write_text("".join([*good, last]), "utf-8")
    corpus = read(tmp_path, cache)
    assert [round(phrase.start / 200) for phrase in corpus.songs["x"].phrases] == [4]
    assert "x.lab:2: holds the undefined phoneme" in repairs(corpus)
    assert "x.wav: does not follow the labelled melody. The phrase from" in repairs(corpus)


def test_other_rates_depths_and_stereo_are_converted_with_a_notice(corpus, cache):
    edit_audio(corpus / "a.wav", lambda x: resample_poly(np.c_[x, x], 441, 160), 44_100)
    edit_audio(corpus / "b.wav", lambda x: resample_poly(x, 3, 1), 48_000, subtype="PCM_24")
    found = read(corpus, cache, sample_rate=SAMPLE_RATE)
    assert (sorted(found.songs), found.sample_rate) == (["a", "b", "c"], SAMPLE_RATE)
    for notice in ("a.wav: is at 44100 Hz", "a.wav: has 2 channels", "b.wav: is at 48000 Hz"):
        assert notice in repairs(found)
    assert len({song.acoustics.frames for song in found.songs.values()}) == 1


def test_a_corpus_at_8_khz_is_refused_with_the_reason(corpus, cache):
    for path in corpus.glob("*.wav"):
        edit_audio(path, lambda x: resample_poly(x, 1, 2), 8000)
    with pytest.raises(UsageError, match="8000 Hz, and WORLD needs 16000 Hz to judge voicing"):
        read(corpus, cache)


def test_full_context_labels_need_no_score(corpus, cache):
    expected = read(corpus, cache).songs["a"].labels
    (corpus / "a.lab").write_text("".join(f"{x.start} {x.end} {x.text}\n" for x in expected))
    (corpus / "a.musicxml").unlink()
    result = read(corpus, cache)
    assert result.songs["a"].labels == [replace(x, written=None) for x in expected]
    assert not result.songs["a"].transcribed


def test_when_nothing_is_left_every_reason_is_given(corpus, cache):
    (corpus / "a.wav").write_bytes(b"not audio")
    (corpus / "b.lab").write_text("0 1 a\noops")
    edit_audio(corpus / "c.wav", lambda x: x * np.nan, subtype="FLOAT")
    reasons = r"(?s)a.wav: cannot be read as audio.*b.lab:2: 'oops'.*c.wav: holds NaN"
    with pytest.raises(UsageError, match=reasons):
        read(corpus, cache)


def test_the_cache_goes_by_content_and_interrupted_work_resumes(corpus, tmp_path, monkeypatch):
    calls, cache = [], tmp_path / "cache"

    def counted(*args):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return analyse(*args)

    monkeypatch.setattr(acoustics, "analyse", counted)
    with pytest.raises(KeyboardInterrupt):
        read(corpus, cache)
    read(corpus, cache)
    assert len(calls) == 4
    table = (
        read(corpus.rename(tmp_path / "moved"), cache)
        .songs["a"]
        .acoustics.entry.with_suffix(".npy")
    )
    assert len(calls) == 4
    table.write_bytes(table.read_bytes()[:999])
    edit_audio(tmp_path / "moved" / "b.wav", lambda x: x / 2)
    assert len(read(tmp_path / "moved", cache).songs) == 3
    assert len(calls) == 6


def test_spawned_workers_extract_the_same_features(songs, cache, tmp_path):
    tables = [
        [
            song.acoustics.entry.with_suffix(".npy").read_bytes()
            for song in read(songs, folder, workers=n).songs.values()
        ]
        for folder, n in ((cache, 1), (tmp_path, 2))
    ]
    assert tables[0] == tables[1]


@pytest.mark.parametrize("method", ["quick", "harvest"])
def test_analysis_in_blocks_has_no_seams(songs, monkeypatch, method):
    wave = soundfile.read(songs / "a.wav")[0]
    settings = WorldSettings(SAMPLE_RATE, 60.0, 1100.0, method)
    whole = analyse(wave, settings).streams
    monkeypatch.setattr("ampkit.audio.analysis._BLOCK_SECONDS", 2)
    blocks = analyse(wave, settings).streams
    assert len(blocks.f0) == 800
    np.testing.assert_allclose(blocks.f0[390:410], whole.f0[390:410], rtol=1e-3)
    np.testing.assert_allclose(blocks.mgc[390:410], whole.mgc[390:410], atol=0.05)


def test_pairing_in_the_layouts_that_corpora_have(tmp_path):
    names = [
        *("p1/p1.lab", "p1/p1_song.flac", "p1/p1_inst.wav", "p1/._p1.lab"),
        *("lab/か\u3099 2.LAB", "wav/が 2.WAV"),
        *("x/take.lab", "x/take.wav", "y/take.lab", "y/take.wav"),
        *("s1.lab", "s1_2.lab", "s1_2.wav", "s10.wav"),
        *("twin.lab", "twin.wav", "twin.mp3"),
        *("z/take.lab", "torn.lab", "x/torn.wav", "y/torn.wav"),
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    pairing = find_songs(tmp_path)
    assert {song.name: song.audio.relative_to(tmp_path).as_posix() for song in pairing.songs} == {
        "p1": "p1/p1_song.flac",
        "が 2": "wav/が 2.WAV",
        "x/take": "x/take.wav",
        "y/take": "y/take.wav",
        "s1_2": "s1_2.wav",
        "twin": "twin.wav",
    }
    assert {name: problem.cause[:13] for name, problem in pairing.incomplete.items()} == {
        "s1": "has no audio",
        "z/take": "has no audio",
        "s10": "has no labels",
        "torn": "could go with",
    }
    assert sorted(path.name for path in pairing.spare) == ["p1_inst.wav", "twin.mp3"]


def test_of_two_label_folders_the_aligned_one_is_used(corpus, cache):
    for folder in ("by_score", "sung"):
        (corpus / folder).mkdir()
    (corpus / "a.lab").rename(corpus / "sung" / "a.lab")
    (corpus / "by_score" / "a.lab").write_text("0 40000000 k\n0 40000000 a")
    result = read(corpus, cache)
    assert result.songs["a"].files.labels.parent.name == "sung"
    assert "is one of 2 label files for a.wav" in repairs(result)


def test_times_in_another_unit_are_named_as_such(corpus, cache):
    (corpus / "a.lab").write_text("0 500 pau\n500 4000 a")
    assert "Give times in units of 100 ns" in str(read(corpus, cache).excluded["a"])
