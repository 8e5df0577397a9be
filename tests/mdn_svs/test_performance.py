"""How a voice sings: its pitch, its phrases, the user's tuning and its breaths."""

import shutil

import librosa
import numpy as np
import pytest
import soundfile
import torch
from scipy.integrate import trapezoid
from scipy.signal import welch

import ampkit
from ampkit.audio import world
from ampkit.cli import synthesise
from ampkit.errors import UsageError
from ampkit.inference import open_run
from ampkit.precision.execution import plain_path
from ampkit.recipes.mdn_svs.fused.head import Costs
from ampkit.recipes.mdn_svs.losses import head_losses
from ampkit.recipes.mdn_svs.pitch import PitchModel
from ampkit.singing.features.contour import vibrato_depths
from ampkit.singing.labels import read_labels
from ampkit.singing.score.melody import hz_to_midi
from ampkit.voice import Voice
from tests.helpers import last_checkpoint, logged
from tests.singing.songs import musicxml, note, ust

RATE = 16_000
REST = ("R", 60, 1)
PHRASE = [("も", 59, 1), ("そ", 62, 2)]
OTHER = [("ろ", 64, 0.5), ("お", 57, 0.5)] * 3
LONG = [REST, ("お", 60, 4), REST]


@pytest.fixture(scope="module")
def voice(singer):
    return ampkit.load(singer, device="cpu")


@pytest.fixture
def sing(voice, tmp_path):
    def sing(notes, tempo=120, **options):
        (tmp_path / "x.ust").write_text(ust(notes, tempo), "utf-8")
        return voice.sing(tmp_path / "x.ust", **options)

    return sing


@pytest.fixture
def streams(monkeypatch):
    """The features of each phrase that is sung. A phrase's first note starts at frame 100."""
    seen, stock = [], world.synthesise
    monkeypatch.setattr(world, "synthesise", lambda x, rate: seen.append(x) or stock(x, rate))
    return seen


def pitch(samples):
    """MIDI numbers every 5 ms, by a tracker that training does not use."""
    f0 = librosa.yin(samples, fmin=150, fmax=600, sr=RATE, frame_length=400, hop_length=80)
    return hz_to_midi(f0)


@pytest.mark.parametrize(
    "before", [[], [*OTHER, ("R", 60, 0.5)], [("R", 60, 0.0125), *OTHER, ("R", 60, 9)]]
)
def test_a_phrase_has_the_same_samples_in_any_song(sing, before):
    alone = sing([REST, *PHRASE, REST])
    song = sing([REST, *before, *PHRASE, ("R", 60, 0.5), *OTHER, REST])
    later = round(sum(quarters for _, _, quarters in before) * RATE / 2)
    own = alone[RATE // 2 : 2 * RATE]
    assert own.std() > 1e-3
    np.testing.assert_array_equal(song[RATE // 2 + later :][: len(own)], own)


def test_a_seed_is_a_take_and_expression_scales_it(sing, streams):
    for options in ({}, {}, {"seed": 1}, {"expression": 0.5}, {"expression": 0}):
        sing(LONG, **options)
    first, again, other, half, bare = (hz_to_midi(x.f0[110:490]) - 60 for x in streams)
    assert np.array_equal(first, again)
    assert np.std(first - other) > 0.02
    assert half == pytest.approx(first / 2)
    assert bare == pytest.approx(0, abs=1e-9)
    with pytest.raises(UsageError, match="expression must be from 0 to 1"):
        sing(LONG, expression=2)


def test_a_scale_is_in_tune_and_its_long_notes_move(sing):
    scale = [x for k in range(57, 66, 2) for x in (REST, ("お", k, 3))]
    found, bare = pitch(sing(scale)), pitch(sing(scale, expression=0))
    notes = [slice(100 + 400 * k, 400 + 400 * k) for k in range(5)]
    assert [np.median(found[x]) for x in notes] == pytest.approx(range(57, 66, 2), abs=0.1)
    assert np.median(vibrato_depths(found, notes)) > 10 * np.median(vibrato_depths(bare, notes))


def test_the_pitch_model_learns_a_vibrato_whose_phase_it_cannot_know():
    model = PitchModel(1, 24)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    inputs, steps, seconds = torch.zeros(960, 1), torch.zeros(960), torch.arange(960) / 200
    for _ in range(150):
        optimizer.zero_grad()
        contour = 2**0.5 * torch.sin(2 * torch.pi * (6 * seconds + torch.rand(())))
        model.loss(contour, inputs, steps, torch.ones_like(steps) / len(steps)).backward()
        optimizer.step()
    with torch.no_grad():
        take = model.sample(inputs, steps, seed=0).numpy()
    power = np.abs(np.fft.rfft(take)) ** 2
    assert 0.5 < take.std() < 1.5
    # White noise would have a twenty-fifth of its power there.
    assert power[np.abs(np.fft.rfftfreq(960, 1 / 200) - 6) < 2].sum() > 0.5 * power.sum()


def test_the_pitch_model_trains_in_the_same_run(singer):
    losses = list(logged(singer, "train/pitch").values())
    assert losses[-1] < losses[0]
    assert last_checkpoint(singer)["optimizers"]["pitch"]["state"][0]["step"] == 80


@pytest.mark.parametrize("dim_wise", [True, False])
def test_dips_do_not_pull_the_acoustic_models_pitch_flat(dim_wise):
    head, hidden = ampkit.numerics.MDNHead(1, 3, 2, dim_wise=dim_wise), torch.zeros(100, 1)
    target = torch.zeros(100, 3)
    target[:20, 1] = -5
    costs = Costs(torch.tensor([[0.0, 0, 0], [0, 3, 0]]))
    optimizer = torch.optim.SGD(head.parameters(), 0.03)
    for _ in range(150):
        optimizer.zero_grad()
        with plain_path():  # Where a term has a gradient of its own.
            head_losses(head, hidden, target, torch.full((100,), 0.01), costs).mean_error.backward()
        optimizer.step()
    assert head(hidden).mean()[0, 1].item() == pytest.approx(0, abs=0.05)


def test_a_tuned_note_is_sung_on_its_curve_and_at_its_intensity(sing):
    tuning = ("PBS=0;-20", "PBW=400", "PBM=s", "VBR=50,200,60,0,0,0,0,0", "Intensity=30")
    plain, tuned = sing(LONG, expression=0), sing([REST, ("お", 60, 4, *tuning), REST])
    seconds = np.arange(10, 390) / 200
    scoop = np.minimum(seconds / 0.2 - 2, 0)
    vibrato = 0.6 * np.sin(2 * np.pi * (seconds - 1) / 0.2) * (seconds >= 1)
    assert np.abs(pitch(tuned)[110:490] - 60 - scoop - vibrato).max() < 0.15
    middle = slice(RATE, 3 * RATE // 2)
    assert tuned[middle].std() / plain[middle].std() == pytest.approx(0.3, rel=0.05)


def test_a_bend_beyond_any_voice_is_kept_in_range(sing, streams):
    samples = sing([REST, ("お", 60, 2, "PBS=0;-600", "PBW=300,300", "PBY=600"), REST])
    f0 = streams[0].f0
    assert np.isfinite(samples).all()
    assert (f0[f0 > 0].min(), f0.max()) == pytest.approx((30, 2000))


def test_fast_notes_are_in_tune_and_their_fricatives_unvoiced(sing, streams):
    pitches = [57, 59, 62, 64] * 2
    sing([REST, *(("そ", k, 0.25) for k in pitches), REST], tempo=200)
    notes = streams[0].f0[100:220].reshape(8, 15)
    assert hz_to_midi(np.median(notes[:, 2:8], axis=1)) == pytest.approx(pitches, abs=0.5)
    assert not notes[:-1, -2:].any()


@torch.no_grad()
def test_the_variance_filter_restores_what_training_saw_for_each_speaker(singer):
    recipe = open_run({"run": str(singer), "device": "cpu"})
    assert recipe.variance.moments[0, 0, 0] > 1  # Training has given it statistics.
    variance = type(recipe.variance)(recipe.voice.spec, 2)
    real = torch.randn(300, 60)
    speakers = torch.eye(3)[:, :2].repeat_interleave(100, 0)
    shrink = torch.tensor([1 / 1.5, 0.01, 99]).repeat_interleave(100)[:, None]
    variance.observe(real * shrink, real, speakers)
    mean = [variance._statistics(speaker)[0] for speaker in (0, 1)]
    step, strength = np.full((20, 60), 1e-4), np.repeat([1.0, 0.0], 10)
    for speaker, gain in ((0, 1.5), (1, 3)):
        change = variance.sharpen(mean[speaker] + step, strength, speaker) - mean[speaker]
        assert change[0, 1:] / 1e-4 == pytest.approx([1, *[gain] * 58], rel=1e-3)
        assert change[-5:] == pytest.approx(step[-5:])


def test_the_variance_filter_keeps_a_frames_power_and_raises_no_formant_far(singer):
    recipe = open_run({"run": str(singer), "device": "cpu"})
    phrase = recipe.dataset("valid").items.phrases[0]
    mgc = phrase.streams().mgc[phrase.labels.in_note(phrase.frames)]
    sharpened = recipe.variance.sharpen(mgc, np.ones(len(mgc)), 0)
    before, after = (world.spectral_envelope(x, RATE) for x in (mgc, sharpened))
    assert after.sum(1) == pytest.approx(before.sum(1), rel=0.05)
    assert 3 < np.ptp(10 * np.log10(after / before), axis=1).max() < 14


@pytest.mark.parametrize(("hz", "db"), [(0, 0), (3, 1.2), (6, 3.4), (25, 6)])
def test_quick_movements_of_the_spectrum_are_raised_and_its_power_is_not(singer, hz, db):
    variance = open_run({"run": str(singer), "device": "cpu"}).variance
    mgc = np.zeros((400, 60))
    mgc[:, [0, 5]] = 0.1 * np.cos(2 * np.pi * hz * np.arange(400) / 200)[:, None]
    quickened = variance.quicken(mgc)
    gain = np.linalg.norm(quickened[100:300, 5]) / np.linalg.norm(mgc[100:300, 5])
    assert 20 * np.log10(gain) == pytest.approx(db, abs=0.1)
    before, after = (world.spectral_envelope(x, RATE).sum(1) for x in (mgc, quickened))
    assert after == pytest.approx(before, rel=0.01)


def test_a_take_has_a_singers_jitter(sing, streams):
    sing(LONG)
    cents = 100 * hz_to_midi(streams[0].f0[110:490])
    frequencies, power = welch(cents, 200, nperseg=64)
    assert 3 < np.sqrt(trapezoid(power[frequencies > 30], frequencies[frequencies > 30])) < 8


@pytest.mark.parametrize("name", ["acoustic.first.bias", "pitch.last.bias", "variance.moments"])
@torch.no_grad()
def test_nan_in_any_model_is_refused_in_a_song_and_reported_in_validation(singer, tmp_path, name):
    recipe = open_run({"run": str(singer), "device": "cpu"})
    recipe.state_dict()[name].fill_(torch.nan)
    (tmp_path / "x.ust").write_text(ust(PHRASE), "utf-8")
    with pytest.raises(UsageError, match="gives NaN for this score"):
        Voice(recipe).sing(tmp_path / "x.ust")
    metrics = recipe.metrics([recipe.collate([recipe.dataset("valid").items[0]])])
    assert np.isnan(metrics["sung_f0_cents" if name.startswith("pitch") else "sung_mcd_db"])


def test_a_note_that_would_clip_turns_no_other_down(sing, monkeypatch):
    stock = world.synthesise
    quiet = sing([REST, *PHRASE, REST])
    # Only the long phrase is made too loud.
    monkeypatch.setattr(world, "synthesise", lambda x, r: stock(x, r) * (len(x.f0) // 600 * 99 + 1))
    song = sing([REST, *PHRASE, *LONG])
    assert np.abs(song).max() == pytest.approx(0.95, abs=0.01)
    np.testing.assert_array_equal(song[: 2 * RATE], quiet[: 2 * RATE])


@pytest.mark.usefixtures("no_previews")
def test_a_voice_without_a_pitch_model_says_how_to_add_one(train, call, tmp_path):
    (tmp_path / "x.ust").write_text(ust(LONG), "utf-8")
    keys = ["score=x.ust", "out=x.wav", "device=cpu"]
    assert train("model.pitch_width=0", "train.max_steps=1")[0] == 0
    status, output = call(synthesise, "run=run", *keys)
    assert (status, "no pitch model" in output, "init_from=" in output) == (0, True, True)
    assert train("init_from=run", "run=child", "train.max_steps=1")[0] == 0
    status, output = call(synthesise, "run=child", *keys)
    assert (status, "pitch model" in output) == (0, False)


@pytest.mark.usefixtures("no_previews")
def test_breaths_are_sung_by_a_voice_that_has_them(train, call, corpus, singer, tmp_path):
    for path in corpus.glob("*.lab"):
        first, *others = path.read_text().splitlines()
        end = int(first.split()[1])
        path.write_text("\n".join([f"0 {end // 2} pau", f"{end // 2} {end} br", *others]))
    assert train(f"data.root={corpus}", "train.max_steps=1")[0] == 0
    rows = [x for breath in ("br", "AP", "息") for x in (("お", 60, 1), (breath, 60, 1))]
    (tmp_path / "x.ust").write_text(ust([*rows, ("お", 60, 1)]), "utf-8")
    mark = "<notations><articulations><breath-mark/></articulations></notations>"
    (tmp_path / "x.xml").write_text(musicxml([note("C4", 2, "お", mark) * 2]), "utf-8")
    shutil.copytree(singer, tmp_path / "breathless")
    for score, starts in (("x.ust", [0.5, 1.5, 2.5]), ("x.xml", [0.75, 1.75])):
        for run in ("run", "breathless"):
            keys = [f"run={run}", f"score={score}", "out=x.wav", "labels=x.lab", "device=cpu"]
            status, output = call(synthesise, *keys)
            assert (status, "this voice has learned none" in output) == (0, run == "breathless")
            breaths = [x for x in read_labels(tmp_path / "x.lab") if x.phoneme == "br"]
            wanted = starts if run == "run" else []
            assert [x.start / 1e7 for x in breaths] == pytest.approx(wanted, abs=0.1)
            samples, _ = soundfile.read(tmp_path / "x.wav")
            assert all(samples[x.start_frame * 80 + 400 : x.end_frame * 80].any() for x in breaths)
