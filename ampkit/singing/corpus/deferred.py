"""Phrases whose inputs are made when one is first used, so that a start need not wait for all."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import Array
from ampkit.singing.dataset import TIMING_MODELS, Phrase


class Deferred:
    """A song's phrases, which `make` returns. It is called once, and may be sent to a worker."""

    def __init__(self, make: Callable[[], Sequence[Phrase]]) -> None:
        self._made: Callable[[], Sequence[Phrase]] | Sequence[Phrase] = make

    def __getitem__(self, index: int) -> Phrase:
        if callable(self._made):
            self._made = self._made()
        return self._made[index]


class DeferredLabels:
    """The `labels` of one deferred phrase."""

    def __init__(self, phrases: Deferred, index: int) -> None:
        self._phrases, self._index = phrases, index

    def inputs(self, frames: range) -> NDArray[np.float32]:
        return self._phrases[self._index].labels.inputs(frames)

    def written_log_f0(self, frames: range) -> Array:
        return self._phrases[self._index].labels.written_log_f0(frames)

    def phonemes(self, frames: range) -> NDArray[np.str_]:
        return self._phrases[self._index].labels.phonemes(frames)

    def in_note(self, frames: range) -> NDArray[np.bool_]:
        return self._phrases[self._index].labels.in_note(frames)


class DeferredTiming(Mapping[str, NDArray[np.float32]]):
    """The `timing` of one deferred phrase."""

    def __init__(self, phrases: Deferred, index: int) -> None:
        self._phrases, self._index = phrases, index

    def __getitem__(self, model: str) -> NDArray[np.float32]:
        return self._phrases[self._index].timing[model]

    def __iter__(self) -> Iterator[str]:
        return iter(TIMING_MODELS)

    def __len__(self) -> int:
        return len(TIMING_MODELS)
