"""Using a generator that HiFi-GAN's own code has trained, from its checkpoint and config.json."""

import json
import math
import pickle
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ampkit.audio.mel import MelPreset
from ampkit.config.schema import Count, NotNegative, Positive, build
from ampkit.errors import BadFile, UsageError
from ampkit.io import open_file, read_text
from ampkit.recipes.vocoder.synthesis import blocks

_CONFIG = "config.json"
_SLOPE = 0.1
_OUTER_KERNEL = 7  # That of the first and the last convolution.


@dataclass(frozen=True)
class Settings:
    """The keys of config.json that describe the generator and its mels."""

    resblock: Literal["1", "2"]
    upsample_rates: list[Count]
    upsample_kernel_sizes: list[Count]
    upsample_initial_channel: Count
    resblock_kernel_sizes: list[Count]
    resblock_dilation_sizes: list[list[Count]]
    num_mels: Count
    n_fft: Count
    hop_size: Count
    win_size: Count
    sampling_rate: Count
    fmin: NotNegative
    fmax: Positive | None

    def __post_init__(self) -> None:
        if self.fmin:
            raise UsageError(f"fmin is {self.fmin:g}, and a voice's mels start at 0 Hz")
        if self.win_size != self.n_fft:
            raise UsageError(f"win_size is {self.win_size}, and a voice's is n_fft, {self.n_fft}")
        if math.prod(self.upsample_rates) != self.hop_size:
            raise UsageError(f"upsample_rates do not multiply to hop_size, {self.hop_size}")


class ResidualStack(nn.Module):
    """Dilated convolutions with skip connections. The attributes are the checkpoint's names."""

    def __init__(self, width: int, kernel: int, dilations: list[int], *, paired: bool) -> None:
        super().__init__()
        # HiFi-GAN's code takes this many of the dilations, however many the config lists.
        dilations = dilations[: 3 if paired else 2]
        dilated = nn.ModuleList(_conv(width, width, kernel, x) for x in dilations)
        if paired:
            plain = nn.ModuleList(_conv(width, width, kernel) for _ in dilations)
            self.convs1, self.convs2 = dilated, plain
        else:
            self.convs = dilated
        self.reach = (kernel // 2) * (sum(dilations) + (len(dilations) if paired else 0))

    def forward(self, x: Tensor) -> Tensor:
        lists: list[Any] = list(self.children())
        for branch in zip(*lists, strict=True):
            change = x
            for conv in branch:
                change = conv(functional.leaky_relu(change, _SLOPE))
            x = x + change
        return x


class HifiGan(nn.Module):
    """HiFi-GAN's generator, with its weight norm folded in, as an `ampkit.vocoding.Vocoder`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        rate, width = settings.sampling_rate, settings.upsample_initial_channel
        top = settings.fmax or rate / 2
        self.features = MelPreset(rate, settings.num_mels, top, settings.n_fft, settings.hop_size)
        self.conv_pre = _conv(settings.num_mels, width, _OUTER_KERNEL)
        self.ups, self.resblocks = nn.ModuleList(), nn.ModuleList()
        shapes = list(
            zip(settings.resblock_kernel_sizes, settings.resblock_dilation_sizes, strict=True)
        )
        reach, samples = float(_OUTER_KERNEL), 1
        for factor, kernel in zip(
            settings.upsample_rates, settings.upsample_kernel_sizes, strict=True
        ):
            padding, width, samples = (kernel - factor) // 2, width // 2, samples * factor
            self.ups.append(nn.ConvTranspose1d(2 * width, width, kernel, factor, padding))
            stacks = [ResidualStack(width, *x, paired=settings.resblock == "1") for x in shapes]
            self.resblocks.extend(stacks)
            reach += (kernel + max(stack.reach for stack in stacks)) / samples
        self.conv_post = _conv(width, 1, _OUTER_KERNEL)
        self._reach, self._stacks = math.ceil(reach), len(shapes)

    def forward(self, mel: Tensor) -> Tensor:
        """Map (B, mels, T) to (B, 1, T × hop)."""
        x, stacks = self.conv_pre(mel), list(self.resblocks)
        for stage, upsample in enumerate(self.ups):
            x = upsample(functional.leaky_relu(x, _SLOPE))
            x = torch.stack([f(x) for f in stacks[stage * self._stacks :][: self._stacks]]).mean(0)
        # This activation alone has torch's default slope, in the published weights too.
        return self.conv_post(functional.leaky_relu(x)).tanh()

    @torch.no_grad()
    def vocode(self, frames: NDArray[np.float32], seed: int) -> NDArray[np.float64]:
        mel, hop = torch.tensor(frames.T, device=self.conv_pre.weight.device), self.features.hop
        samples = np.zeros((len(frames), hop))
        for seen, kept in blocks(len(frames), self._reach):
            sound = self(mel[None, :, seen]).reshape(-1, hop).cpu().numpy()
            samples[kept] = sound[kept.start - seen.start : kept.stop - seen.start]
        return samples.ravel()


def open_hifigan(path: Path, device: torch.device) -> HifiGan | None:
    """Load a generator from its file or its folder. Return None if it has no config.json."""
    config = (path if path.is_dir() else path.parent) / _CONFIG
    if not config.is_file() or "upsample_rates" not in read_text(config, None):
        return None
    settings = _read_settings(config)
    if path.is_dir():
        # Training writes g_00005000 and so on. The published ones are named generator_v1.
        found = sorted(path.glob("generator*")) or sorted(path.glob("g_*"))
        if not found:
            raise BadFile(path, "has a config.json, but no generator", "Name the generator's file")
        path = found[-1]
    weights = _read_weights(path)
    try:
        with torch.device("meta"):  # Nothing is allocated for a config that the weights do not fit.
            model = HifiGan(settings)
        model.load_state_dict(_without_weight_norm(weights), assign=True)
    except (RuntimeError, ValueError, KeyError) as error:
        reason = str(error).partition("\n")[2].strip()[:120] or str(error)
        cause = f"is not the HiFi-GAN generator that {config} describes ({reason})"
        raise BadFile(path, cause, "Name a generator, with its own config.json") from error
    return model.to(device, torch.float32).eval()


def _read_settings(path: Path) -> Settings:
    remedy = "Use the config.json that the generator was trained with"
    try:
        values = json.loads(read_text(path, None))
    except json.JSONDecodeError as error:
        raise BadFile(path, f"is not JSON ({error.msg})", remedy, error.lineno) from error
    if not isinstance(values, dict):
        raise BadFile(path, "is not a HiFi-GAN's config", remedy)
    values["resblock"] = str(values.get("resblock"))
    try:
        return build(
            Settings, {x.name: values[x.name] for x in fields(Settings) if x.name in values}
        )
    except UsageError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise BadFile(
            path, cause, "Use a generator that was trained on the voice's mels"
        ) from error


def _read_weights(path: Path) -> dict[str, Tensor]:
    remedy = "Name the generator's checkpoint, such as g_02500000"
    with open_file(path, None) as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            cause = "holds more than weights, and loading it could run code"
            raise BadFile(path, cause, remedy) from error
        except Exception as error:  # The zip reader and the unpickler raise many exception types.
            raise BadFile(path, "is damaged, or is no checkpoint", remedy) from error
    weights = stored.get("generator", stored) if isinstance(stored, dict) else None
    if not (isinstance(weights, dict) and all(map(torch.is_tensor, weights.values()))):
        raise BadFile(path, "holds no generator", remedy)
    return weights


def _without_weight_norm(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fold each weight's length and direction together, under torch's old names or its new."""
    folded = {}
    for name, tensor in weights.items():
        if name.endswith(("weight_v", "weight.original1")):
            length = weights[name.replace("weight_v", "weight_g").replace("original1", "original0")]
            layer = name.rpartition(".weight")[0].removesuffix(".parametrizations")
            direction = functional.normalize(tensor.float(), dim=(1, 2))  # type: ignore[arg-type]
            folded[f"{layer}.weight"] = length * direction
        elif not name.endswith(("weight_g", "weight.original0")):
            folded[name] = tensor
    return folded


def _conv(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Conv1d:
    return nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding=dilation * (kernel // 2))
