"""A whole recipe: it predicts the next frame of a spectrogram. Copy it to start your own."""

import os
from pathlib import Path
from typing import Any, ClassVar

import librosa
import torch

from ampkit import Loss, Recipe
from ampkit.numerics import MDNHead, mdn_nll


class Minimal(Recipe):
    defaults: ClassVar = {"model.width": 64, "train.max_steps": 200, "scheduler.steps": 200}

    def __init__(self, config: Any, prepared: dict[str, Any]) -> None:
        super().__init__(config, prepared)
        width = config.model.width
        self.body = torch.nn.Sequential(torch.nn.Linear(65, width), torch.nn.GELU())
        self.head = MDNHead(width, 65, components=2)

    def dataset(self, split: str) -> list[dict[str, Any]]:
        """The audio files under data.root, or else some tones. Every eighth is for validation."""
        if root := self.config.data.root:
            paths = {os.path.relpath(x, root): x for x in librosa.util.find_files(root)}
            waves = {n: torch.from_numpy(librosa.load(x, sr=16_000)[0]) for n, x in paths.items()}
        else:
            time = torch.arange(8000) / 16_000
            waves = {f"tone{n}": (900 * (n + 9 * time) * time).sin() for n in range(32)}
        return [
            {"id": name, "frames": spectrogram(wave)}
            for n, (name, wave) in enumerate(waves.items())
            if split in ("all", "train" if n % 8 else "valid")
        ]

    def loss(self, batch: dict[str, Any]) -> Loss:
        frames, lengths = batch["frames"], batch["frames_lengths"]  # (B, T, 65), padded; (B,).
        logit_pi, log_sigma, mu = self.head(self.body(frames[:, :-1]))
        nll = mdn_nll(logit_pi, log_sigma, mu, frames[:, 1:])
        real = torch.arange(1, frames.shape[1], device=nll.device) < lengths[:, None]
        return Loss({"nll": (nll * real).sum() / real.sum() / 65}, frames=real.sum())

    def preview(self, batch: dict[str, Any], log: Any, step: int, samples: Path) -> None:
        log.spectrogram("predicted", self.head(self.body(batch["frames"])).mean()[0].T, step)


def spectrogram(wave: torch.Tensor) -> torch.Tensor:
    bins = torch.stft(wave, 128, 128, window=torch.hann_window(128), return_complex=True)
    return (bins.abs().T + 1e-3).log()
