"""The micro-batches of each step, for this rank."""

import itertools
import logging
from collections.abc import Collection, Generator, Iterator, Sequence

import torch

from ampkit.config.sections import RunConfig
from ampkit.data.cache import usable_cores
from ampkit.data.dataset import SizedDataset
from ampkit.data.loader import Collate, NamedBatch, load_batches, training_plan
from ampkit.engine.distributed import Ranks
from ampkit.guard.exceptions import summarise

log = logging.getLogger(__name__)

_GPU_LOADER_WORKERS = 4
_RESTARTS = 2

_Steps = Generator[tuple[list[NamedBatch], int], None, None]


class TrainLoader:
    """Every rank follows one plan, and takes its turn of the batches in it.

    So n ranks see what one process would if it accumulated n times as many.
    """

    def __init__(
        self,
        clips: SizedDataset,
        collate: Collate,
        device: torch.device,
        config: RunConfig,
        ranks: Ranks,
    ) -> None:
        self.clips, self._collate, self._device = clips, collate, device
        self._config, self._ranks = config, ranks
        self._barred: frozenset[str] = frozenset()
        self._steps: _Steps | None = None
        self._failures = 0  # Of the workers.

    def draw(self, position: int, barred: Collection[str]) -> tuple[list[NamedBatch], int]:
        """Return the step at `position` without the `barred` ids, and the position after it."""
        if self._steps is None or self._barred != frozenset(barred):
            self._barred = frozenset(barred)
            self.close()
            self._steps = self._loaded(position, self._workers())
        try:
            return next(self._steps)
        except (RuntimeError, OSError, EOFError) as error:
            if not self._workers():
                raise
            cause = summarise(error)
        self.close()
        # If the dataset is at fault and not a worker, this raises its error with a true traceback.
        step = next(self._loaded(position, workers=0))
        self._failures += 1
        remedy = "The workers are restarted" if self._workers() else "Loading goes on without them"
        log.warning("Loading failed (%s). %s, and no batch is lost.", cause, remedy)
        return step

    def close(self) -> None:
        """End the workers. The next draw starts others."""
        if self._steps:
            self._steps.close()
        self._steps = None

    def load(self, indices: Sequence[int]) -> NamedBatch:
        (batch,) = load_batches(self.clips, [list(indices)], self._collate, self._device)
        return batch

    def halve(self, batch: NamedBatch) -> list[NamedBatch]:
        middle = (len(batch.indices) + 1) // 2
        return [
            self.load(half) for half in (batch.indices[:middle], batch.indices[middle:]) if half
        ]

    def _loaded(self, position: int, workers: int) -> _Steps:
        ahead, plan = itertools.tee(self._plan(position))
        own = (batch for batches, _ in ahead for batch in batches)
        loader = load_batches(self.clips, own, self._collate, self._device, workers)
        for batches, after in plan:
            yield list(itertools.islice(loader, len(batches))), after

    def _plan(self, position: int) -> Iterator[tuple[list[list[int]], int]]:
        config, count, batches = self._config, self._config.train.accumulate, []
        for whole in training_plan(self.clips, config.data.batch_frames, config.seed, position):
            position += len(whole)
            if kept := [index for index in whole if self.clips.ids[index] not in self._barred]:
                batches.append(kept)
            if len(batches) == count * self._ranks.size:
                yield batches[count * self._ranks.rank :][:count], position
                batches = []

    def _workers(self) -> int:
        if self._failures > _RESTARTS:
            return 0
        if self._config.data.workers is not None:
            return self._config.data.workers
        # On a CPU, the step itself has use for every core.
        return 0 if self._device.type == "cpu" else min(_GPU_LOADER_WORKERS, usable_cores() - 1)
