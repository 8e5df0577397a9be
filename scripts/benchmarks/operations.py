"""Count each contender's CUDA operations and host syncs in one training step, on the simulator.

    python scripts/benchmarks/operations.py [--only mdn_svs] [--precision bf16] [--names]

On a GPU each operation is at least one kernel launch, and launches limit the speed of models this
small. tests/cuda/simulator.py says what counts as one. It needs Linux and g++, but no GPU.

Tacotron's count is a fixed part, for a text of 30 symbols, and a part for each frame.
"""

import argparse
import importlib
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[2]))
simulator = importlib.import_module("tests.cuda.simulator")  # It must be loaded before torch.

import peers  # noqa: E402
import torch  # noqa: E402
from workloads import WHOLE_SINGING, WORKLOADS, Step, Workload, our_step, peer_step  # noqa: E402

from ampkit.data.dataset import Batch  # noqa: E402

CUDA = torch.device("cuda")
_PRECISIONS = ("fp32", "bf16", "fp16")
_AVERAGE = "train.ema_decay=0.999"
_FRAMES = 24  # Tacotron is counted with this many frames, and with twice as many.

MakeStep = Callable[[Batch], Step]


class Count(NamedTuple):
    """What a step does on the device. Both counters hold operations by their names."""

    fixed: Counter[str]
    per_frame: Counter[str]  # For `_FRAMES` frames.
    syncs: int

    @property
    def a_frame(self) -> float:
        return self.per_frame.total() / _FRAMES

    def __str__(self) -> str:
        frames = f" + {self.a_frame:.3g} a frame" if self.per_frame else ""
        return f"{self.fixed.total():,}{frames}; {self.syncs}"


def count_step(step: Step) -> Count:
    """Count a step after the first, which also makes the optimizer's state."""
    step()
    simulator.launches.clear()
    simulator.syncs.clear()
    step()
    return Count(simulator.launches.copy(), Counter(), len(simulator.syncs))


def count_frames(workload: Workload, make_step: MakeStep) -> Count:
    """Count a Tacotron's step at two lengths. The number of clips makes no difference."""
    whole = workload.batch((2, workload.cpu_size[1]), CUDA)
    text = {key: x for key, x in whole.items() if "text" in key}
    short, long = (
        count_step(make_step(workload.batch((2, frames), CUDA) | text))
        for frames in (_FRAMES, 2 * _FRAMES)
    )
    per_frame, fixed = long.fixed.copy(), short.fixed.copy()
    per_frame.subtract(short.fixed)
    fixed.subtract(per_frame)
    return Count(fixed, per_frame, long.syncs)


def ours(workload: Workload, precision: str, *overrides: str) -> MakeStep:
    # At its first scale fp16 may overflow, and the count would be that of a retry.
    def make(batch: Batch) -> Step:
        return our_step(workload.recipe(*overrides).to(CUDA), batch, precision, scale=1.0)

    return make


def theirs(workload: Workload, precision: str, folder: Path) -> MakeStep:
    def make(batch: Batch) -> Step:
        peer = workload.load_peer(folder, batch)
        peer.model.to(CUDA)
        return peer_step(peer, precision)

    return make


def _rows(name: str, precision: str, folder: Path) -> Iterator[tuple[str, Count]]:
    workload = WORKLOADS[name]

    def count(workload: Workload, make_step: MakeStep) -> Count:
        if name.startswith("tacotron2"):
            return count_frames(workload, make_step)
        return count_step(make_step(workload.batch((1, workload.gpu_size[1]), CUDA)))

    yield workload.peer, count(workload, theirs(workload, precision, folder))
    yield "ampkit", count(workload, ours(workload, precision))
    if name == "mdn_svs":
        whole = partial(ours, WHOLE_SINGING, precision)
        yield "ampkit, with the timing and pitch models", count(WHOLE_SINGING, whole())
        yield "and with the weight average, as by default", count(WHOLE_SINGING, whole(_AVERAGE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precision", nargs="+", choices=_PRECISIONS, default=_PRECISIONS)
    parser.add_argument("--names", action="store_true", help="also count each operation by name")
    parser.add_argument("--peers", type=Path, metavar="DIR", default=peers.DEFAULT_FOLDER)
    options = parser.parse_args()
    peers.fetch(options.peers)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("Each cell gives the operations in a step, and then its host syncs.\n")
    print(f"| Workload | Contender | {' | '.join(options.precision)} |")
    print("|---" * (2 + len(options.precision)) + "|")
    details = []
    for name in options.only:
        columns = {x: dict(_rows(name, x, options.peers)) for x in options.precision}
        for who in columns[options.precision[0]]:
            cells = " | ".join(str(column[who]) for column in columns.values())
            print(f"| `{name}` | {who} | {cells} |", flush=True)
            details += [_by_name(f"{name}, {who}, {x}", y[who]) for x, y in columns.items()]
    if options.names:
        print("", *details, sep="\n")


def _by_name(title: str, count: Count) -> str:
    parts = [f"{name} {n}" for name, n in count.fixed.most_common() if n]
    parts += [f"{name} {n / _FRAMES:.3g} a frame" for name, n in count.per_frame.most_common() if n]
    return f"{title}: {', '.join(parts)}."


if __name__ == "__main__":
    main()
