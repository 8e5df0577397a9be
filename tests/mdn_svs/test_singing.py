"""From a score to a song, through the command."""

import shlex

import numpy as np
import pytest
import pyworld
import soundfile
import torch

from ampkit.audio import world
from ampkit.cli import synthesise
from ampkit.inference import open_run
from ampkit.recipes.mdn_svs import voice
from ampkit.singing.features.outputs import Outputs, mlpg
from ampkit.singing.labels import by_note, read_labels
from ampkit.singing.score import read_score
from ampkit.singing.score.melody import hz_to_midi
from ampkit.singing.synthesis import Take
from tests.helpers import logged
from tests.singing.songs import musicxml, note, song_labels, tempo, ust

BARS = [
    note("B3", 1, "も"),
    note("D4", 2, "ろ") + note("E4", 2),
    tempo(60) + note(None, 3) + note("A3", 1, "お"),
]
SAME = [("も", 59, 1), ("ろ", 62, 2), ("+", 64, 2), ("R", 60, 3, "Tempo=60"), ("お", 57, 1)]


@pytest.fixture
def sing(call, singer, tmp_path):
    (tmp_path / "x.musicxml").write_text(musicxml(BARS), "utf-8")
    usual = [f"run={singer}", "score=x.musicxml", "out=x.wav", "device=cpu"]
    return lambda *arguments: call(synthesise, *arguments, usual=usual)


def pitches(path, seconds):
    samples, rate = soundfile.read(path)
    f0, _ = pyworld.dio(samples, rate)
    frames = [f0[round(200 * time) - 10 :][:20] for time in seconds]
    return [np.median(hz_to_midi(x[x > 0])) for x in frames]


def written(recipe, path):
    notes, _ = read_score(path, None)
    return song_labels(notes, recipe.voice.spec.repertoire, 0, path)[0]


def test_the_timing_models_learn_in_the_same_run(singer):
    for name in ("timelag", "duration"):
        losses = list(logged(singer, f"train/{name}").values())
        assert losses[-1] < losses[0] - 0.5


def test_a_pickup_a_melisma_and_a_tempo_change_are_sung_in_tune_and_in_time(sing, tmp_path):
    assert sing("figure=x.png", "labels=x.lab")[0] == 0
    samples, rate = soundfile.read(tmp_path / "x.wav")
    assert len(samples) == 6.5 * rate
    assert pitches(tmp_path / "x.wav", [0.25, 1, 2, 6]) == pytest.approx([59, 62, 64, 57], abs=0.7)
    assert not samples[round(3.1 * rate) : round(4.9 * rate)].any()
    vowels = [x.start / 1e7 for x in read_labels(tmp_path / "x.lab") if x.phoneme == "o"]
    assert vowels == pytest.approx([0, 0.5, 1.5, 5.5], abs=0.05)
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")
    sing("transpose=+5")
    assert pitches(tmp_path / "x.wav", [1, 6]) == pytest.approx([67, 62], abs=0.7)


def test_a_ust_a_table_a_part_and_labels_give_the_same_song(sing, singer, tmp_path):
    (tmp_path / "a.ust").write_bytes(ust(SAME).encode("cp932"))
    (tmp_path / "b.ust").write_text(ust(SAME).replace("も", "Mow").replace("ろ", "r o"), "utf-8")
    (tmp_path / "b.table").write_text("mow m o")
    upper = [bar.replace("<octave>4", "<octave>5") for bar in BARS]
    (tmp_path / "c.xml").write_text(musicxml(upper, BARS), "utf-8")
    sing()
    for options in (["score=a.ust"], ["score=b.ust", "table=b.table"], ["score=c.xml", "part=2"]):
        assert sing("out=y.wav", *options)[0] == 0
        assert (tmp_path / "y.wav").read_bytes() == (tmp_path / "x.wav").read_bytes()

    labels = written(open_run({"run": str(singer)}), tmp_path / "x.musicxml")
    rows = (f"{x.start + 5_000_000} {x.end + 5_000_000} {x.text}\n" for x in labels)
    (tmp_path / "d.lab").write_text("".join(rows).replace("pau", "sil"))
    assert sing("score=d.lab")[0] == 0
    assert pitches(tmp_path / "x.wav", [0.75, 1.5, 6.5]) == pytest.approx([59, 62, 57], abs=0.7)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("score=chord.xml", "bar 2 has a chord"),
        ("score=none.ust", "none.ust: cannot be read"),
        ("score=x.mscz", "Export it from there as MusicXML"),
        ("part=alto", "has no part alto. Choose from 1"),
        ("transpose=36", "Set transpose=0"),
        ("transpose=up", "transpose must be a whole number"),
        ("out=x.mp3", "must end in .wav"),
        ("text=hello", "text is not for recipe mdn_svs"),
    ],
)
def test_a_mistake_gets_its_remedy_and_writes_nothing(sing, tmp_path, option, message):
    chord = note("D4", 4, "お") + note("A4", 4).replace("<pitch>", "<chord/><pitch>")
    (tmp_path / "chord.xml").write_text(musicxml([note(None, 4), chord]), "utf-8")
    status, output = sing(option)
    assert (status, message in output, (tmp_path / "x.wav").exists()) == (2, True, False)


@pytest.mark.usefixtures("no_previews")
@pytest.mark.slow
def test_the_demo_prints_a_command_that_sings_its_score(train, call, tmp_path):
    output = train("data.root=null", "train.max_steps=1", f"data.cache={tmp_path}")[1]
    _, *arguments = shlex.split(output.partition("Try:")[2].partition("\n")[0])
    assert call(synthesise, *arguments)[0] == 0
    assert soundfile.info(tmp_path / "run" / "try-me.wav").duration == 8


@torch.no_grad()
def test_a_song_in_blocks_is_the_song_in_one_piece(singer, tmp_path, monkeypatch):
    (tmp_path / "x.ust").write_text(ust(SAME), "utf-8")
    recipe = open_run({"run": str(singer), "device": "cpu"}).eval()
    labels = recipe.voice.time(by_note(written(recipe, tmp_path / "x.ust")), range(1300))
    whole, rate = recipe.voice.sing(labels, Take()), recipe.prepared["sample_rate"]
    wave = world.synthesise(whole, rate)
    monkeypatch.setattr(voice, "_BLOCK", 150)
    monkeypatch.setattr(world, "_BLOCK_SECONDS", 1)
    np.testing.assert_allclose(
        recipe.voice.sing(labels, Take()).packed(), whole.packed(), atol=2e-3
    )
    loudness = [
        np.sqrt((x.reshape(-1, rate // 20) ** 2).mean(1))
        for x in (wave, world.synthesise(whole, rate))
    ]
    np.testing.assert_allclose(*loudness, atol=0.15 * loudness[0].max())


@pytest.mark.parametrize("frames", [1, 2, 3, 9])
def test_mlpg_solves_its_least_squares_problem(frames):
    means, variances = np.random.default_rng(0).uniform(0.1, 2, (2, frames, 6))
    eye = np.eye(frames)
    slope, curve = (eye[2:] - eye[:-2]) / 2, eye[2:] - 2 * eye[1:-1] + eye[:-2]
    for column in range(2):
        mean, sigma = (
            np.concatenate([x[:, column], x[1:-1, 2 + column], x[1:-1, 4 + column]])
            for x in (means, variances**0.5)
        )
        best = np.linalg.lstsq(np.vstack([eye, slope, curve]) / sigma[:, None], mean / sigma)[0]
        np.testing.assert_allclose(mlpg(means, variances, 3)[:, column], best)


@pytest.mark.parametrize("relative", [True, False])
def test_streams_come_back_through_their_deltas(relative):
    layout, random = Outputs(2, 3, relative), np.random.default_rng(0)
    streams = world.Streams(
        random.normal(size=(9, 60)), random.uniform(200, 300, 9), random.normal(size=(9, 2))
    )
    values = layout.encode(streams, pitch := np.full(9, 5.5), np.full(9, True))
    assert values.shape == (9, len(layout.names)) == (9, 190)
    assert values[4, 60] == pytest.approx((streams.mgc[5, 0] - streams.mgc[3, 0]) / 2)
    back = layout.decode(values, pitch, random.uniform(1, 2, values.shape))
    np.testing.assert_allclose(back.packed(), streams.packed(), atol=1e-4)
