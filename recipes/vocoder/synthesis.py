"""Running a generator over sound of any length, a block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ampkit.recipes.vocoder.inputs import continuous_log_f0
from ampkit.recipes.vocoder.model import Generator
from ampkit.vocoding import Features

BLOCK_FRAMES = 400  # Small enough to stay in the CPU's cache.
_FILTER_REACH = 4  # The frames on each side that a frame's filters ring into.


@dataclass(frozen=True)
class SourceFilterVocoder:
    """A trained generator as an `ampkit.vocoding.Vocoder`."""

    generator: Generator
    features: Features

    @torch.no_grad()
    def vocode(self, frames: NDArray[np.float32], seed: int) -> NDArray[np.float64]:
        inputs, device = self.generator.inputs, self.generator.mean.device
        rows, pitch = torch.tensor(inputs.rows(frames), device=device), inputs.pitch(frames)
        log_f0 = None if pitch is None else torch.tensor(continuous_log_f0(pitch), device=device)
        return self.generate(rows, log_f0, seed)[: inputs.samples_in(frames)]

    def generate(self, rows: Tensor, log_f0: Tensor | None, seed: int) -> NDArray[np.float64]:
        """Return the samples of (T, columns). Blocks overlap, so that they leave no seam."""
        generator, hop = self.generator, self.generator.inputs.hop
        if log_f0 is None:
            log_f0 = self._find_pitch(rows)
        # The result starts as the noise source, and each block replaces what no later one reads.
        samples = np.random.default_rng(seed).standard_normal(len(rows) * hop)
        finished, phase = (slice(0), samples[:0]), 0.0
        for seen, kept in blocks(len(rows), generator.filters.reach + _FILTER_REACH):
            noise = torch.tensor(samples[_in_samples(seen, hop)], dtype=torch.float32)
            samples[finished[0]] = finished[1]
            own = _in_samples(slice(kept.start - seen.start, kept.stop - seen.start), hop)
            cycles = generator.cycles_of(log_f0[None, seen])
            if own.start:  # Go on from the phase at which the last block ended.
                cycles += phase - cycles[0, own.start - 1].item()
            phase = cycles[0, own.stop - 1].item() % 1
            sound = generator(rows[None, seen], log_f0[None, seen], cycles, noise.to(rows)[None])
            finished = _in_samples(kept, hop), sound[0, own].cpu().numpy()
        samples[finished[0]] = finished[1]
        return samples

    def _find_pitch(self, rows: Tensor) -> Tensor:
        assert self.generator.pitch is not None
        parts = [
            self.generator.find_pitch(rows[None, seen])[0, kept.start - seen.start :][:BLOCK_FRAMES]
            for seen, kept in blocks(len(rows), self.generator.pitch.reach + 1)
        ]
        return torch.cat(parts)


def blocks(frames: int, reach: int) -> Iterator[tuple[slice, slice]]:
    """Yield the frames that each block is computed from, and those of them that it keeps."""
    for start in range(0, frames, BLOCK_FRAMES):
        stop = min(start + BLOCK_FRAMES, frames)
        yield slice(max(start - reach, 0), min(stop + reach, frames)), slice(start, stop)


def _in_samples(frames: slice, hop: int) -> slice:
    return slice(frames.start * hop, frames.stop * hop)
