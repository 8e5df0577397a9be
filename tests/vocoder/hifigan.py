"""Small HiFi-GAN checkpoints, with weights that follow from their names and shapes.

hifigan.npz holds every 16th sample of what the `Generator` of jik876/hifi-gan makes of `mel()`,
once it has loaded each of these checkpoints.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch

from ampkit.recipes.vocoder.hifigan import HifiGan, Settings

REFERENCE = Path(__file__).with_suffix(".npz")
_MELS = {"num_mels": 80, "n_fft": 1024, "hop_size": 256, "win_size": 1024, "sampling_rate": 22_050}
_SHARED = _MELS | {"fmin": 0, "fmax": 8000, "upsample_initial_channel": 32}
CONFIGS = {
    "v1": _SHARED | {
        "resblock": "1",
        "upsample_rates": [8, 8, 2, 2],
        "upsample_kernel_sizes": [16, 16, 4, 4],
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    },
    "v3": _SHARED | {
        "resblock": "2",
        "upsample_rates": [8, 8, 4],
        "upsample_kernel_sizes": [16, 16, 8],
        "resblock_kernel_sizes": [3, 5, 7],
        "resblock_dilation_sizes": [[1, 2], [2, 6], [3, 12]],
    },
}  # fmt: skip


def drawn(name, *shape):
    return np.random.RandomState(zlib.crc32(name.encode())).randn(*shape).astype(np.float32)


def mel():
    return drawn("mel", 50, 80)


def write_hifigan(folder, version):
    weights = {}
    for name, x in HifiGan(Settings(**CONFIGS[version])).state_dict().items():
        if name.endswith("bias"):
            weights[name] = torch.tensor(drawn(name, *x.shape) / 10)
        else:
            weights[f"{name}_v"] = torch.tensor(drawn(name, *x.shape))
            weights[f"{name}_g"] = torch.tensor(0.8 + drawn(f"{name}_g", len(x), 1, 1) / 10)
    (folder / "config.json").write_text(json.dumps(CONFIGS[version] | {"batch_size": 16}))
    # The published generators are in torch's older format.
    torch.save({"generator": weights}, folder / "g_00000009", _use_new_zipfile_serialization=False)
    return folder / "g_00000009"
