"""The quick analysis, against voices whose pitch is known and against Harvest's."""

import subprocess
import sys

import numpy as np
import pytest
import pyworld

from ampkit.audio.analysis import WorldSettings, analyse
from ampkit.audio.pitch import track_f0
from ampkit.audio.world import bands_at, spectral_envelope

TENOR, BASS, SOPRANO = (220, 262, 330), (62, 73, 98), (784, 1060, 880)
OPEN, CLOSED = (700, 1200, 2700), (300, 2300, 3000)
NOTE, REST = 60, 60  # In frames.


def sing(notes, rate=16_000, *, vibrato=(5.5, 0.4), formants=OPEN, fundamental=1.0, **flaws):
    """Return a sum of harmonics between two rests, and its F0 in each frame.

    The flaws `breath`, `noise` and `hum` are amplitudes, as shares of the voice's.
    """
    random = np.random.default_rng(0)
    octaves = np.convolve(np.pad(np.log2(np.repeat(notes, NOTE)), 3, "edge"), [1 / 7] * 7, "valid")
    frames = np.arange(len(octaves)) / 200
    f0 = 2 ** (octaves + vibrato[1] / 12 * np.sin(2 * np.pi * vibrato[0] * frames))
    hz = np.interp(np.arange(len(f0) * rate // 200) / rate, frames, f0)

    def tract(f):
        return np.prod(
            [1 / (1 - (f / x) ** 2 + 1j * f * (60 + x / 20) / x**2) for x in formants], 0
        )

    phase = 2 * np.pi * np.cumsum(hz) / rate
    voice = sum(
        (tract(k * hz) * np.exp(1j * k * phase)).real / k * (fundamental if k == 1 else 1.0)
        for k in range(1, int(7500 / f0.max()) + 1)
    )
    white = np.fft.rfft(random.standard_normal(len(hz)))
    breath = np.fft.irfft(white * tract(np.fft.rfftfreq(len(hz), 1 / rate)), len(hz))
    wave = voice / voice.std() + flaws.get("breath", 0.01) * breath / breath.std()
    wave = np.pad(wave, REST * rate // 200)
    wave += flaws.get("noise", 1e-3) * random.standard_normal(len(wave))
    mains = 2 * np.pi * 60 * np.arange(len(wave)) / rate
    wave += flaws.get("hum", 0.0) * sum(np.sin(k * mains) / k for k in (1, 2, 3))
    return wave / 20, np.pad(f0, (REST, REST + 1))


def quick(wave, rate=16_000):
    return analyse(wave, WorldSettings(rate, 60.0, 1100.0, "quick")).streams


def assert_follows(f0, truth, cents):
    sung = np.flatnonzero(truth)[3:-3]
    assert f0[sung].all()
    errors = 1200 * np.abs(np.log2(f0[sung] / truth[sung]))
    assert errors.max() < 300
    assert errors.mean() < cents
    assert not f0[: REST - 8].any()
    assert not f0[-REST + 8 :].any()


VOICES = {
    "soprano": (SOPRANO, {}, 5),
    "soprano on a closed vowel": (SOPRANO, {"formants": CLOSED}, 5),
    "a bright soprano": (SOPRANO, {"formants": (1100, 2100, 3150), "fundamental": 0.1}, 5),
    "bass": (BASS, {}, 15),
    "bass on a closed vowel": (BASS, {"formants": CLOSED}, 15),
    "fast and wide vibrato": (TENOR, {"vibrato": (8, 2)}, 10),
    "octave leaps": ((220, 440, 220), {}, 10),
    "breathy": (TENOR, {"breath": 0.5}, 15),
    "a formant on the second harmonic": ((350, 345, 355), {"fundamental": 0.3}, 5),
    "no fundamental": ((110, 131, 165), {"fundamental": 0.0}, 8),
    "noise": (TENOR, {"noise": 0.3}, 8),
    "hum": (TENOR, {"hum": 0.1}, 10),
    "digital silence": (TENOR, {"noise": 0.0}, 5),
}


@pytest.mark.parametrize(("notes", "options", "cents"), VOICES.values(), ids=VOICES)
def test_the_tracker_finds_a_known_pitch(notes, options, cents):
    wave, truth = sing(notes, **options)
    assert_follows(track_f0(wave, 16_000, 60.0, 1100.0), truth, cents)


@pytest.mark.parametrize("rate", [16_000, 22_050, 24_000, 44_100, 48_000])
def test_every_sample_rate_has_the_same_pitch_at_the_same_time(rate):
    wave, truth = sing(TENOR[:2], rate, vibrato=(7, 1))
    streams = quick(wave, rate)
    assert streams.packed().shape == (len(truth), 61 + bands_at(rate))
    assert_follows(streams.f0, truth, 6)


@pytest.mark.parametrize(("notes", "floor", "ceil"), [((36, 41), 30, 60), ((1500, 1900), 30, 2000)])
def test_the_ends_of_the_range_that_a_user_may_set(notes, floor, ceil):
    wave, truth = sing(notes, vibrato=(5, 0.1), formants=CLOSED)
    f0 = track_f0(wave, 16_000, floor, ceil)
    middles = [REST + NOTE // 2, REST + NOTE + NOTE // 2]
    np.testing.assert_allclose(f0[middles], truth[middles], rtol=0.01)


@pytest.mark.parametrize(("high", "ceil"), [(1175, 1100), (1397, 1100), (1760, 1100), (440, 385)])
@pytest.mark.parametrize("formants", [OPEN, CLOSED])
def test_a_note_above_the_ceiling_is_not_taken_for_a_lower_one(high, ceil, formants):
    wave, truth = sing((0.9 * ceil, high), formants=formants)
    f0 = track_f0(wave, 16_000, 60.0, ceil)
    low = slice(REST + 5, REST + NOTE - 5)
    np.testing.assert_allclose(f0[low], truth[low], rtol=0.02)
    assert not f0[REST + NOTE + 5 :].any()


def test_one_steady_note_with_no_rest_is_not_taken_for_hum():
    wave = np.sin(2 * np.pi * 120 * np.arange(32_000) / 16_000)
    wave += 0.01 * np.random.default_rng(0).standard_normal(len(wave))
    np.testing.assert_allclose(quick(wave).f0[5:-5], 120, rtol=0.01)


def test_neither_the_level_nor_a_soft_phrase_changes_the_pitch():
    wave, truth = sing(TENOR)
    f0 = track_f0(1e-3 * np.concatenate([wave, wave / 100]), 16_000, 60.0, 1100.0)
    assert_follows(f0[: len(truth)], truth, 5)
    assert_follows(f0[-len(truth) :], truth, 5)


@pytest.mark.parametrize("length", [1, 79, 80, 500, 16_000])
@pytest.mark.parametrize("level", [0.0, 0.1])
def test_silence_and_noise_of_any_length_are_unvoiced(length, level):
    streams = quick(level * np.random.default_rng(0).standard_normal(length))
    assert len(streams.f0) == length // 80 + 1
    assert np.isfinite(streams.packed()).all()
    assert not streams.f0.any()


def test_the_quick_analysis_has_harvests_features():
    wave, truth = sing(TENOR, 24_000, breath=0.05)
    fast, plain = quick(wave, 24_000), analyse(wave, WorldSettings(24_000, 60, 1100, "harvest"))
    sung = np.flatnonzero(truth)[5:-5]
    assert np.median(np.abs(fast.f0[sung] / plain.streams.f0[sung] - 1)) < 0.002
    assert np.abs(fast.mgc - plain.streams.mgc)[sung].mean() < 0.005
    # D4C scatters from frame to frame, and the frames that it skips are off by less than that.
    errors = (fast.bap - plain.streams.bap)[sung]
    assert abs(errors.mean()) < 0.5
    assert np.abs(errors).mean() < np.abs(np.diff(plain.streams.bap[sung], axis=0)).mean()


def test_the_envelope_of_steady_noise_is_steadier_than_with_harvest():
    noise = 0.01 * np.random.default_rng(0).standard_normal(4000)
    plain = analyse(noise, WorldSettings(16_000, 60.0, 1100.0, "harvest")).streams
    steps = [np.abs(np.diff(x.mgc[5:-5, :20], axis=0)).mean() for x in (quick(noise), plain)]
    assert steps[0] < 0.8 * steps[1]


def test_harvests_analysis_is_worlds_own_to_the_bit():
    wave = sing(TENOR[:1])[0]
    f0, times = pyworld.harvest(wave, 16_000, 60.0, 1100.0, 5.0)
    envelope = np.maximum(pyworld.cheaptrick(wave, f0, times, 16_000), 1e-11)
    aperiodicity = pyworld.d4c(wave, f0, times, 16_000, threshold=0.15)
    voiced = aperiodicity[:, 0] < 0.5
    streams = analyse(wave, WorldSettings(16_000, 60.0, 1100.0, "harvest")).streams
    assert np.array_equal(streams.f0, f0 * voiced)
    assert np.array_equal(streams.mgc, pyworld.code_spectral_envelope(envelope, 16_000, 60))
    bap = pyworld.code_aperiodicity(aperiodicity, 16_000)
    assert np.array_equal(streams.bap[voiced], bap[voiced])


def test_a_note_below_cheaptricks_floor_has_a_steady_envelope():
    # With the window for unvoiced frames, the level would swing by tens of dB in each period.
    streams = quick(sing((64, 64), 24_000, vibrato=(5, 0.1))[0], 24_000)
    power = spectral_envelope(streams.mgc[REST + 10 : -REST - 10], 24_000).sum(axis=1)
    assert np.std(10 * np.log10(power)) < 1


def test_a_worker_needs_neither_torch_nor_scipy_to_analyse():
    code = "import sys, ampkit.audio.analysis; sys.exit(bool({'torch', 'scipy'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)
