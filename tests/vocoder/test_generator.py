import numpy as np
import pytest
import pyworld
import torch

from ampkit.audio import world
from ampkit.audio.mel import PRESETS, log_mel
from ampkit.recipes.vocoder import synthesis
from ampkit.recipes.vocoder.config import ModelConfig
from ampkit.recipes.vocoder.inputs import inputs_for
from ampkit.recipes.vocoder.losses import Spectra, texture_error
from ampkit.recipes.vocoder.model import Generator
from ampkit.recipes.vocoder.pitch import track_pitch
from ampkit.vocoding import WorldFeatures, load_features, mismatch, store_features
from tests.helpers import autocast, relative_error


def make_vocoder(features, device="cpu"):
    inputs = inputs_for(features)
    ones = [1.0] * inputs.columns
    statistics = {"mean": ones, "std": ones, "log_f0_range": np.log([150, 250]).tolist()}
    generator = Generator(inputs, statistics, ModelConfig(8, 2, 8, 1, 4, 8000.0))
    return synthesis.SourceFilterVocoder(generator.to(device), features)


def vowel(rate, f0):
    mgc = np.zeros((len(f0), world.MGC_SIZE))
    mgc[:, :4] = [-10.0, 2.0, 0.5, -0.5]
    return world.Streams(mgc, f0, np.full((len(f0), world.bands_at(rate)), -20.0))


def decibels(ours, theirs):
    return 20 * np.log10(np.std(ours) / np.std(theirs))


@pytest.mark.parametrize(
    ("rate", "hz"), [(16_000, 70), (22_050, 220), (44_100, 440), (48_000, 900)]
)
def test_a_sung_pitch_is_kept_in_and_out_of_the_trained_range_at_worlds_level(rate, hz):
    f0 = hz * 2 ** (np.sin(np.arange(120) / 6) / 24)
    streams = vowel(rate, f0)
    sound = make_vocoder(WorldFeatures(rate)).vocode(streams.packed(), 0)
    assert len(sound) == 120 * rate // 200
    found = pyworld.stonemask(sound, f0 * 1.02, np.arange(120) / 200, rate)
    cents = np.abs(1200 * np.log2(found / f0)[10:-10])
    assert cents.max() < 20
    assert np.median(cents) < 3
    assert abs(decibels(sound, world.synthesise(streams, rate))) < 2


@pytest.mark.parametrize("name", ["hifigan", "vocos", "bigvgan_v2_44k_512"])
def test_an_untrained_generator_already_has_a_mels_level(name):
    preset = PRESETS[name]
    noise = np.random.default_rng(0).normal(0, 0.01, 40 * preset.hop)
    mel = log_mel(noise, preset)
    sound = make_vocoder(preset).vocode(mel, 0)
    assert len(sound) == len(mel) * preset.hop
    assert abs(decibels(sound, noise)) < 4


def test_sound_comes_when_its_frames_do():
    preset, noise = PRESETS["hifigan"], np.random.default_rng(0).normal(0, 1e-4, 40 * 256)
    noise[4000:6000] *= 1000
    power = make_vocoder(preset).vocode(log_mel(noise, preset), 0) ** 2
    assert np.average(np.arange(len(power)), weights=power) == pytest.approx(5000, abs=128)


@pytest.mark.parametrize(
    "features", [PRESETS["hifigan"], WorldFeatures(22_050)], ids=["mel", "sung"]
)
def test_blocks_leave_no_seam_and_only_the_seed_changes_the_sound(features, monkeypatch, device):
    streams = vowel(22_050, np.linspace(100, 300, 200))
    frames = streams.packed()
    if features == PRESETS["hifigan"]:
        frames = log_mel(world.synthesise(streams, 22_050), features)
    vocoder = make_vocoder(features, device)
    whole = vocoder.vocode(frames, 0)
    monkeypatch.setattr(synthesis, "BLOCK_FRAMES", 17)
    assert np.abs(vocoder.vocode(frames, 0) - whole).max() < 2e-3 * np.abs(whole).max()
    assert np.abs(vocoder.vocode(frames, 1) - whole).max() > 1e-2 * np.abs(whole).max()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_leaves_the_phase_and_the_spectra_in_fp32(dtype, device):
    generator = make_vocoder(PRESETS["hifigan"], device).generator
    rows = torch.randn(2, 16, 80, device=device) - 4
    log_f0, noise = torch.full((2, 16, 2), 5.3, device=device), torch.randn(2, 4096, device=device)
    spectra = Spectra(generator.inputs).to(device)
    exact = generator(rows, log_f0, generator.cycles_of(log_f0), noise)
    with autocast(device, dtype):
        sound = generator(rows, log_f0, generator.cycles_of(log_f0), noise)
        errors = spectra.errors(spectra(sound), spectra(exact))
    assert {x.dtype for x in (sound, *errors.values())} == {torch.float32}
    assert relative_error(sound, exact) < 0.01


def test_texture_tells_a_buzz_from_another_take_where_the_spectral_error_cannot():
    spectra, time = Spectra(inputs_for(PRESETS["hifigan"])), torch.arange(22_050) / 22_050
    buzz = sum(torch.cos(2 * torch.pi * 100 * k * time) for k in range(1, 110))[None] / 100
    real, take = (spectra(buzz.std() * torch.randn_like(buzz)) for _ in range(2))
    assert texture_error(spectra(buzz), real) > 4 * texture_error(take, real)


def test_the_pitch_target_is_on_time():
    f0 = np.geomspace(120, 240, 200)
    found = track_pitch(world.synthesise(vowel(22_050, f0), 22_050), 22_050, 256).ravel()
    true = np.interp((np.arange(len(found)) + 0.5) * 128 / 22_050, np.arange(200) / 200, f0)
    assert abs(np.median(1200 * np.log2(found / true)[10:-10])) < 3


def test_a_mismatch_names_the_setting():
    hifigan, sung = PRESETS["hifigan"], WorldFeatures(48_000)
    for features in (hifigan, sung):
        assert mismatch(features, load_features(store_features(features))) is None
    assert "top_hz is 11025 where the voice has 8000" in mismatch(
        hifigan, PRESETS["bigvgan_v2_22k"]
    )
    assert "sample_rate is 44100 where" in mismatch(sung, WorldFeatures(44_100))
    assert "the voice makes a singing voice's features" in mismatch(sung, hifigan)
