import json

import numpy as np
import pytest
import torch

from ampkit.audio.mel import PRESETS
from ampkit.errors import BadFile
from ampkit.precision.cuda import true_fp32
from ampkit.recipes.vocoder import synthesis
from ampkit.recipes.vocoder.hifigan import open_hifigan
from tests.vocoder.hifigan import CONFIGS, REFERENCE, mel, write_hifigan


@pytest.mark.parametrize("version", CONFIGS)
def test_it_makes_the_sound_that_hifigans_own_code_made(tmp_path, monkeypatch, version, device):
    vocoder = open_hifigan(write_hifigan(tmp_path, version), device)
    assert vocoder.features == PRESETS["hifigan"]
    monkeypatch.setattr(synthesis, "BLOCK_FRAMES", 7)
    expected = np.load(REFERENCE)[version]
    with true_fp32(device):  # As in synthesis.
        sound = vocoder.vocode(mel(), 0)
    assert np.abs(sound[::16] - expected).max() < 1e-5 < expected.std()


def test_a_training_folder_gives_its_newest_generator(tmp_path):
    path = write_hifigan(tmp_path, "v3")
    (tmp_path / "g_00000001").write_bytes(b"older")
    (tmp_path / "do_00000009").write_bytes(b"the discriminators")
    sounds = [open_hifigan(x, torch.device("cpu")).vocode(mel(), 0) for x in (path, tmp_path)]
    assert np.array_equal(*sounds)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fmin": 40}, "fmin is 40"),
        ({"win_size": 800}, "win_size is 800"),
        ({"hop_size": 300}, "do not multiply"),
        ({"upsample_initial_channel": 2**20}, "is not the HiFi-GAN generator"),
        ({"resblock": 1}, "is not the HiFi-GAN generator"),
        ({"num_mels": "many"}, "num_mels must be"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, change, message):
    path = write_hifigan(tmp_path, "v3")
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["v3"] | change), "utf-8-sig")
    with pytest.raises(BadFile, match=message):
        open_hifigan(path, torch.device("cpu"))


def test_nothing_is_unpickled(tmp_path):
    path = write_hifigan(tmp_path, "v3")
    torch.save({"generator": torch.nn.Linear(1, 1)}, path)
    with pytest.raises(BadFile, match="could run code"):
        open_hifigan(path, torch.device("cpu"))
