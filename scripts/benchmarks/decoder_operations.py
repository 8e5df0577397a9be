"""Count the operations that each extra frame adds to a Tacotron step, forward and backward.

    python scripts/benchmarks/decoder_operations.py

On a GPU each operation is at least one kernel launch, and launches limit the decoder's speed. Views
launch nothing and are not counted. The count does not depend on widths, so a small CPU model runs.
The plain path is the decoder before tuning: stock operations, one step at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import peers
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS

from ampkit import fp32_island
from ampkit.data.dataset import Batch
from ampkit.precision.emulation import emulated_half
from ampkit.precision.execution import on_plain_path, plain_path

_WORKLOAD = WORKLOADS["tacotron2"]
_FRAMES = 16
_SMALL = [f"model.{part}_width=8" for part in ("encoder", "decoder", "postnet")]

Loss = Callable[[], Tensor]


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        views = (torch.ops.aten._unsafe_view, torch.ops.aten.unsafe_split)
        self.count += not (func.is_view or func.overloadpacket in views)
        return func(*args, **kwargs or {})


def operations_per_frame(loss_on: Callable[[Batch], Loss], *, half: bool) -> float:
    counts, cpu = [], torch.device("cpu")
    text = {key: x for key, x in _WORKLOAD.batch((2, _FRAMES), cpu).items() if "text" in key}
    for frames in (_FRAMES, _FRAMES, 2 * _FRAMES):  # The first pass is a warm-up.
        loss = loss_on(_WORKLOAD.batch((2, frames), cpu) | text)
        with _Counter() as counter:
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                value = loss()
            value.backward()
        counts.append(counter.count)
    return (counts[2] - counts[1]) / _FRAMES


def ours(batch: Batch) -> Loss:
    recipe = _WORKLOAD.recipe(*_SMALL)
    if not on_plain_path():  # As on a GPU, where one call in fp32 runs the whole sequence.
        fp32_island(recipe.get_submodule("tacotron.decoder.lstm"))
    return lambda: torch.stack(list(recipe.loss(batch).terms.values())).sum()


def main() -> None:
    peers.fetch(peers.DEFAULT_FOLDER)
    print("| Decoder | fp32 | bf16 |\n|---|---|---|")
    for name, loss_on, plain in (
        ("torchaudio", lambda batch: peers.torchaudio(peers.DEFAULT_FOLDER, batch)[1], False),
        ("ampkit, plain path", ours, True),
        ("ampkit", ours, False),
    ):
        with plain_path(plain), emulated_half():
            counts = (operations_per_frame(loss_on, half=half) for half in (False, True))
            print(f"| {name} | {' | '.join(f'{count:.0f}' for count in counts)} |")


if __name__ == "__main__":
    main()
