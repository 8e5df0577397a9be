"""The micro-batches of each training step, for this rank."""

import itertools
import logging
import shutil
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ampkit.config.sections import RunConfig
from ampkit.data.cache import usable_cores
from ampkit.data.dataset import SizedDataset
from ampkit.data.loader import Collate, NamedBatch, load_batches, training_plan
from ampkit.data.seeds import derive_seed
from ampkit.engine.distributed import Ranks
from ampkit.engine.state import TrainCounters
from ampkit.engine.turns import MicroBatches
from ampkit.guard.exceptions import summarise

log = logging.getLogger(__name__)

_GPU_LOADER_WORKERS = 4
# Workers hand over batches through shared memory, of which Docker gives 64 MB. A worker holds two
# batches, of 8 MB each at size=base, and as much again is left for longer ones.
_SHARED_MEMORY, _BYTES_PER_WORKER = Path("/dev/shm"), 32 * 2**20
_RESTARTS = 2

_Steps = Generator[tuple[list[NamedBatch], int], None, None]


class TrainLoader:
    """Loads the training batches. All ranks follow one plan, and each takes its share of it.

    So n ranks see what one process would if it accumulated n times as many batches.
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
        self._excluded: frozenset[str] = frozenset()
        self._steps: _Steps | None = None
        self._failures = 0  # How often the loader's workers have failed.

    def next_step(self, counters: TrainCounters) -> list[NamedBatch]:
        """Return the next step's batches, and move `counters` past them."""
        batches, counters.position = self.draw(counters.position, counters.quarantined)
        for batch in batches:
            real, padded = self.clips.frames(batch.indices)
            counters.batched_frames += padded
            counters.padding_frames += padded - real
        return batches

    def draw(self, position: int, excluded: Collection[str]) -> tuple[list[NamedBatch], int]:
        """Return the step at `position` without the `excluded` ids, and the position after it."""
        if self._steps is None or self._excluded != frozenset(excluded):
            self._excluded = frozenset(excluded)
            self.close()
            self._steps = self._loaded(position, self._workers())
        try:
            return next(self._steps)
        except (RuntimeError, OSError, EOFError) as error:
            if not self._workers():
                raise
            cause = summarise(error)
        self.close()
        # Load the step in this process. If the dataset is at fault and not a worker, this raises
        # the dataset's error with its own traceback.
        step = next(self._loaded(position, workers=0))
        self._failures += 1
        remedy = "The workers are restarted" if self._workers() else "Loading goes on without them"
        log.warning("Loading failed (%s). %s, and no batch is lost.", cause, remedy)
        return step

    def close(self) -> None:
        """End the workers. The next call to `draw` starts new ones."""
        if self._steps:
            self._steps.close()
        self._steps = None

    def load(self, indices: Sequence[int], seed: int = 0) -> NamedBatch:
        plan = [list(indices)]
        (batch,) = load_batches(self.clips, plan, self._collate, self._device, seeds=[seed])
        return batch

    def halve(self, whole: MicroBatches) -> MicroBatches:
        """Split each batch in two, so that a pass needs less memory."""
        halves = []
        for batch in whole.batches:
            middle = (len(batch.indices) + 1) // 2
            parts = batch.indices[:middle], batch.indices[middle:]
            halves += [self.load(part, batch.seed) for part in parts if part]
        whole.shared.clear()  # Free the graph of the whole batch.
        seeds = [derive_seed(whole.seeds[0], index) for index in range(len(halves))]
        return replace(whole, batches=halves, seeds=seeds)

    def _loaded(self, position: int, workers: int) -> _Steps:
        ahead, seeded, plan = itertools.tee(self._plan(position), 3)
        own = (indices for batches, _ in ahead for indices, _ in batches)
        seeds = (seed for batches, _ in seeded for _, seed in batches)
        loader = load_batches(self.clips, own, self._collate, self._device, workers, seeds)
        for batches, after in plan:
            yield list(itertools.islice(loader, len(batches))), after

    def _plan(self, position: int) -> Iterator[tuple[list[tuple[list[int], int]], int]]:
        """Yield each step's batches, as indices and a seed, with the position after the step."""
        config, count, batches = self._config, self._config.train.accumulate, []
        frames, size = config.data.batch_frames, config.data.batch_size
        for whole in training_plan(self.clips, frames, config.seed, position, size):
            position += len(whole)
            kept = [index for index in whole if self.clips.ids[index] not in self._excluded]
            if kept:
                batches.append((kept, derive_seed(config.seed, "items", position)))
            if len(batches) == count * self._ranks.size:
                yield batches[count * self._ranks.rank :][:count], position
                batches = []

    def _workers(self) -> int:
        if self._failures > _RESTARTS:
            return 0
        if self._config.data.workers is not None:
            return self._config.data.workers
        if self._device.type == "cpu":
            return 0  # The training step needs every core.
        most = min(_GPU_LOADER_WORKERS, usable_cores() - 1)
        if not _SHARED_MEMORY.is_dir():
            return most
        room = shutil.disk_usage(_SHARED_MEMORY).total // self._ranks.size
        return min(most, room // _BYTES_PER_WORKER)
