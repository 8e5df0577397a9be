"""A dataset together with what the trainer must know about it, and default collation."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

from ampkit.errors import UsageError

Item = Mapping[str, Any]
Batch = dict[str, Any]


class Items(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


def bucket(length: int, bits: int = 4) -> int:
    """Round up to `bits` significant bits. With 4, an octave has 8 lengths and 4% is padding."""
    unit = 1 << max(length.bit_length() - bits, 0)
    return length + -length % unit


@dataclass(frozen=True)
class Clips:
    items: Items
    ids: Sequence[str]
    lengths: Sequence[int]  # In frames.
    recordings: int  # A recording may have been cut into several items.
    excluded: int = 0  # Recordings of the whole corpus that could not be used.
    padded: bool = True  # Whether a batch costs its longest item times its size, or their sum.
    bucketed: bool = False  # Whether collation goes on to pad that longest item to its `bucket`.

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int, /) -> Item:
        return self.items[index]

    def frames(self, batch: Iterable[int]) -> tuple[int, int]:
        """Return a batch's real frames, and the frames that it is computed on."""
        lengths = [self.lengths[index] for index in batch]
        longest = bucket(max(lengths)) if self.bucketed else max(lengths)
        return sum(lengths), longest * len(lengths) if self.padded else sum(lengths)

    @classmethod
    def of(cls, items: Items, exclude: Collection[str] = ()) -> "Clips":
        """Describe a plain dataset, taking an item's longest tensor for its length."""
        if isinstance(items, Clips):
            return items
        remedy = 'Return a list or a Dataset of dicts, such as {"id": "a", "x": tensor}.'
        if not isinstance(items, Sized):
            raise UsageError(f"The recipe's dataset is a {type(items).__name__}. {remedy}")
        kept, ids, lengths = [], [], []
        for index in range(len(items)):
            if not (isinstance(item := items[index], Mapping) and "id" in item):
                raise UsageError(f"Item {index} of the recipe's dataset has no id. {remedy}")
            if str(item["id"]) not in exclude:
                sizes = (len(x) for x in item.values() if getattr(x, "ndim", 0))
                kept.append(index)
                ids.append(str(item["id"]))
                lengths.append(max(sizes, default=1))
        chosen: Any = Subset(items, kept)  # type: ignore[arg-type]
        return cls(chosen, ids, lengths, len(kept), len(items) - len(kept))


def pad_collate(items: Sequence[Item]) -> Batch:
    """Pad each tensor with zeros along its first dimension, and add `<key>_lengths`."""
    batch: Batch = {}
    for key, first in items[0].items():
        values = [item[key] for item in items]
        if isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
            values = [torch.tensor(value) for value in values]
        if not isinstance(first := values[0], Tensor):
            batch[key] = values
        elif odd := [n for n, x in enumerate(values) if x.shape[1:] != first.shape[1:]]:
            raise UsageError(
                f"`{key}` has the shape {tuple(first.shape)} in item {items[0].get('id')}, and "
                f"{tuple(values[odd[0]].shape)} in {items[odd[0]].get('id')}. Only the first "
                "dimension is padded: put time first, or write a collate method."
            )
        elif first.dim() == 0:
            batch[key] = torch.stack(values)
        else:
            batch[key] = pad_sequence(values, batch_first=True)
            batch[f"{key}_lengths"] = torch.tensor([len(value) for value in values])
    return batch
