from typing import get_args

import librosa
import numpy as np
import pytest

from ampkit.audio.io import read_audio
from ampkit.audio.mel import PRESETS, PresetName, griffin_lim, log_mel

# Each vocoder's own settings: rate, mels, top, FFT, hop, and the family that sets the rest.
PUBLISHED = {
    "hifigan": (22050, 80, 8000, 1024, 256, "hifigan"),
    "waveglow": (22050, 80, 8000, 1024, 256, "waveglow"),
    "vocos": (24000, 100, 12000, 1024, 256, "vocos"),
    "bigvgan_22k": (22050, 80, 8000, 1024, 256, "hifigan"),
    "bigvgan_v2_22k": (22050, 80, 11025, 1024, 256, "hifigan"),
    "bigvgan_24k": (24000, 100, 12000, 1024, 256, "hifigan"),
    "bigvgan_v2_44k": (44100, 128, 22050, 1024, 256, "hifigan"),
    "bigvgan_v2_44k_512": (44100, 128, 22050, 2048, 512, "hifigan"),
}


def with_librosa(samples, rate, mels, top, fft, hop, family):
    if family == "hifigan":
        padded = np.pad(samples, (fft - hop) // 2, mode="reflect")
        power = np.abs(librosa.stft(padded, n_fft=fft, hop_length=hop, center=False)) ** 2 + 1e-9
    else:
        power = np.abs(librosa.stft(samples, n_fft=fft, hop_length=hop, pad_mode="reflect")) ** 2
    bank = {"htk": True, "norm": None} if family == "vocos" else {}
    mel = librosa.feature.melspectrogram(S=power**0.5, sr=rate, n_mels=mels, fmax=top, **bank)
    return np.log(np.maximum(mel, 1e-7 if family == "vocos" else 1e-5)).T


@pytest.mark.parametrize("name", get_args(PresetName))
def test_a_preset_equals_librosa(name):
    rate, mels, _, _, hop, family = PUBLISHED[name]
    # Loud, then near the floor, then below it.
    samples = np.random.default_rng(0).normal(size=12_345) * np.repeat([0.2, 1e-5, 0], 4115)
    mel = log_mel(samples, PRESETS[name])
    assert PRESETS[name].sample_rate == rate
    assert mel.shape == (len(samples) // hop + (family != "hifigan"), mels)
    np.testing.assert_allclose(mel, with_librosa(samples, *PUBLISHED[name]), atol=1e-5)


@pytest.mark.parametrize("name", ["hifigan", "vocos"])
def test_griffin_lim_gives_back_the_mel_in_time(sentences, name):
    preset = PRESETS[name]
    mel = log_mel(read_audio(sentences / "wavs" / "a.wav", preset.sample_rate), preset)
    samples = griffin_lim(mel, preset, seed=0)
    again = log_mel(samples, preset)[: len(mel)]
    assert len(samples) == len(mel) * preset.hop
    assert np.linalg.norm(np.exp(again) - np.exp(mel)) < 0.15 * np.linalg.norm(np.exp(mel))
