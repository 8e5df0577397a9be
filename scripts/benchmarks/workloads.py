"""The benchmark's models and batches, and a full training step for ampkit and for a peer."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ampkit import Recipe
from ampkit.audio.mel import PRESETS
from ampkit.audio.world import MGC_SIZE
from ampkit.cli.hydra_app import compose
from ampkit.data.dataset import Batch
from ampkit.data.loader import NamedBatch
from ampkit.engine.registry import recipe_class, typed
from ampkit.engine.state import TrainingState
from ampkit.engine.trainer import take_turn, train_step
from ampkit.engine.turns import turn_loss, with_shared
from ampkit.guard.optimizers import MAIN
from ampkit.precision.execution import plain_path
from ampkit.precision.hardware import DTYPES
from ampkit.precision.memory import keep_heap
from ampkit.singing.dataset import TIMING_MODELS
from ampkit.vocoding import store_features

Step = Callable[[], None]

_INPUTS, _OUTPUTS, _MELS = 86, 199, 80
_FRAMES_PER_SYMBOL = 4
_FRAMES_PER_ROW = 25  # Of the timing models' inputs.
_HIFIGAN = PRESETS["hifigan"]


@dataclass(frozen=True)
class Workload:
    """A recipe, the peer that it is compared with, and the synthetic batch that both train on."""

    peer: str
    package: str  # The one on PyPI that holds the peer.
    load_peer: Callable[[Path, Batch], peers.Peer]
    overrides: Sequence[str]
    prepared: Mapping[str, Any]
    make_batch: Callable[[int, int], Batch]
    cpu_size: tuple[int, int]  # (clips per batch, frames per clip)
    gpu_size: tuple[int, int]

    def size(self, device: torch.device) -> tuple[int, int]:
        return self.cpu_size if device.type == "cpu" else self.gpu_size

    def batch(self, size: tuple[int, int], device: torch.device) -> Batch:
        torch.manual_seed(0)
        made = self.make_batch(*size).items()
        return {key: x.to(device) if torch.is_tensor(x) else x for key, x in made}

    def recipe(self, *overrides: str) -> Recipe:
        config = typed(compose([*self.overrides, "train.ema_decay=null", *overrides]))
        return recipe_class(config.recipe)(config, self.prepared)

    def flops(self, size: tuple[int, int]) -> int:
        """Count the FLOPs of the plain path's matmuls and convolutions, forward and backward."""
        meta = torch.device("meta")
        recipe, batch = self.recipe().to(meta), self.batch(size, meta)
        with plain_path(), FlopCounterMode(display=False) as counter:
            batch = with_shared(recipe, batch)
            for turn in (*recipe.turns(), MAIN):
                torch.stack(list(turn_loss(recipe, turn, batch).terms.values())).sum().backward()
        return counter.get_total_flops()


def our_step(recipe: Recipe, batch: Batch, precision: str, scale: float | None = None) -> Step:
    """The trainer's own step, with the guard and every default loss term. `scale` is for fp16."""
    state, named = TrainingState(recipe, recipe.config, precision), NamedBatch([], batch, [])
    for guard in state.guards.values() if scale else ():
        guard.load_state_dict(guard.state_dict() | {"scale": scale})
    keep_heap()  # As a run does when it sets up its device.

    def step() -> None:
        result = train_step(state, [named], partial(take_turn, state))
        if not result.applied:
            raise RuntimeError(f"A step was skipped, so its time is void: {result.reason}.")

    return step


def peer_step(peer: peers.Peer, precision: str) -> Step:
    """torch's recipe for AMP. The peer is given our fused AdamW, which is faster than its own."""
    device = next(peer.model.parameters()).device.type
    optimizers = [torch.optim.AdamW(x.module.parameters(), 1e-5, fused=True) for x in peer.turns]
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    half = None if precision == "fp32" else DTYPES[precision]

    def step() -> None:
        for turn, optimizer in zip(peer.turns, optimizers, strict=True):
            optimizer.zero_grad()
            with torch.autocast(device, half, enabled=half is not None):
                value = turn.loss()
            scaler.scale(value).backward()
            if peer.clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(turn.module.parameters(), 1.0)
            scaler.step(optimizer)
        scaler.update()

    return step


def seconds_of(step: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    step()
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start


def _singing_batch(clips: int, frames: int) -> Batch:
    return {
        "inputs": torch.rand(clips * frames, _INPUTS),
        "targets": torch.randn(clips * frames, _OUTPUTS),
        "lengths": torch.full((clips,), frames),
        "longest": frames,
        "singing": torch.ones(clips * frames, 1),
    }


def _whole_singing_batch(clips: int, frames: int) -> Batch:
    batch, count = _singing_batch(clips, frames), clips * frames
    for name in TIMING_MODELS:
        batch[f"{name}_inputs"] = torch.rand(count // _FRAMES_PER_ROW, _INPUTS)
        batch[f"{name}_targets"] = torch.randn(count // _FRAMES_PER_ROW, 1)
    return batch | {"contour": torch.randn(count), "pitch_steps": torch.randn(count)}


def _speech_batch(clips: int, frames: int) -> Batch:
    symbols = frames // _FRAMES_PER_SYMBOL
    return {
        "text": torch.randint(peers.SYMBOLS, (clips, symbols)),
        "text_lengths": torch.full((clips,), symbols),
        "speaker": torch.zeros(clips, dtype=torch.long),
        "mel": torch.randn(clips, frames, _MELS),
        "mel_lengths": torch.full((clips,), frames),
    }


def _sound_batch(clips: int, frames: int) -> Batch:
    return {
        "samples": 0.1 * torch.randn(clips, frames * _HIFIGAN.hop),
        "rows": torch.randn(clips, frames, _MELS) - 5,
        "log_f0": math.log(200) + 0.1 * torch.randn(clips, frames, 2),
        "voiced": torch.rand(clips, frames, 2) < 0.8,
    }


def _unit(size: int) -> dict[str, list[float]]:
    return {"mean": [0.0] * size, "std": [1.0] * size}


_SINGER = {
    "inputs": _unit(_INPUTS),
    "outputs": _unit(_OUTPUTS),
    "layout": {"bands": _OUTPUTS - MGC_SIZE - 2},
    "timing": {},
}
_SPEAKER = {
    "text_rules": dict.fromkeys(("lowercase", "english", "phonemes", "dotless_i"), False),
    "symbols": list(map(str, range(peers.SYMBOLS))),
    "speakers": ["one"],
    "frames_per_symbol": _FRAMES_PER_SYMBOL,
    "mel": _unit(_MELS) | {"std": 1.0},
}
_TIMING = {"inputs": _unit(_INPUTS), "outputs": _unit(1), "frames_per_row": _FRAMES_PER_ROW}
_SOUND = {
    "features": store_features(_HIFIGAN),
    "statistics": _unit(_MELS) | {"mean": [-5.0] * _MELS, "log_f0_range": [4.5, 6.0]},
}
_BASE = ("recipe=tacotron2", "size=base")
_DDC = (*_BASE, "model.r=[2]", "model.ddc=true", "model.coarse_r=6")

# On a GPU: the 20,000 frames of nnsvs's recipes, and 32 clips of LJSpeech's mean length. The
# vocoder's is HiFi-GAN's own batch, 16 crops of 8,192 samples.
WORKLOADS = {
    "mdn_svs": Workload(
        "nnsvs",
        "nnsvs",
        peers.nnsvs,
        ["recipe=mdn_svs", "model.pitch_width=0"],
        _SINGER,
        _singing_batch,
        (8, 1000),
        (20, 1000),
    ),
    "tacotron2": Workload(
        "torchaudio",
        "torchaudio",
        peers.torchaudio,
        [*_BASE, "model.r=[1]"],
        _SPEAKER,
        _speech_batch,
        (16, 120),
        (32, 564),
    ),
    "tacotron2_ddc": Workload(
        "coqui-tts", "coqui-tts", peers.coqui, _DDC, _SPEAKER, _speech_batch, (16, 120), (32, 564)
    ),
    "vocoder": Workload(
        "HiFi-GAN",
        "coqui-tts",
        peers.hifigan,
        ["recipe=vocoder", "size=base", "loss.adversarial_from=0"],
        _SOUND,
        _sound_batch,
        (4, 32),
        (16, 32),
    ),
}
# The singing recipe with its timing and pitch models, which the peer's step lacks.
WHOLE_SINGING = replace(
    WORKLOADS["mdn_svs"],
    overrides=["recipe=mdn_svs"],
    prepared=_SINGER | {"timing": dict.fromkeys(TIMING_MODELS, _TIMING)},
    make_batch=_whole_singing_batch,
)
