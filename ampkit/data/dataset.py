"""A dataset together with what the trainer must know about it, and default collation."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

from ampkit.data.identity import Recording, item_digest
from ampkit.errors import UsageError, some_of

log = logging.getLogger(__name__)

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
class SizedDataset:
    items: Items
    ids: Sequence[str]
    lengths: Sequence[int]  # In frames.
    recordings: Mapping[str, Recording]  # By name. Each may have been cut into several items.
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

    def select(self, indices: Sequence[int]) -> "SizedDataset":
        """Return the items at `indices`, and the recordings that they may be part of."""
        ids, lengths = [self.ids[i] for i in indices], [self.lengths[i] for i in indices]
        gone = set(self.ids).difference(ids)
        recordings = {name: x for name, x in self.recordings.items() if name not in gone}
        items: Any = Subset(self.items, indices)  # type: ignore[arg-type]
        return replace(self, items=items, ids=ids, lengths=lengths, recordings=recordings)

    def without_copies_of(self, valid: "SizedDataset") -> "SizedDataset":
        """Leave out each item that `valid` has under another name, unless that leaves none."""
        held_out = {x.digest: name for name, x in valid.recordings.items() if x.digest}
        copies = {
            name: held_out[x.digest]
            for name, x in self.recordings.items()
            if x.digest in held_out and name not in valid.recordings
        }
        kept = [index for index, name in enumerate(self.ids) if name not in copies]
        if not kept or len(kept) == len(self):
            return self
        pairs = some_of([f"{name} = {original}" for name, original in copies.items()])
        log.warning("Copies of a validation clip are held out with it: %s.", pairs)
        return self.select(kept)

    @classmethod
    def of(cls, items: Items, exclude: Collection[str] = ()) -> "SizedDataset":
        """Describe a plain dataset, taking an item's longest tensor for its length."""
        if isinstance(items, SizedDataset):
            return items
        remedy = 'Return a list or a Dataset of dicts, such as {"id": "a", "x": tensor}.'
        if not isinstance(items, Sized):
            raise UsageError(f"The recipe's dataset is a {type(items).__name__}. {remedy}")
        kept, ids, lengths, recordings = [], [], [], {}
        for index in range(len(items)):
            if not (isinstance(item := items[index], Mapping) and "id" in item):
                raise UsageError(f"Item {index} of the recipe's dataset has no id. {remedy}")
            if str(item["id"]) not in exclude:
                sizes = (len(x) for x in item.values() if getattr(x, "ndim", 0))
                kept.append(index)
                ids.append(str(item["id"]))
                lengths.append(max(sizes, default=1))
                recordings[ids[-1]] = Recording(item_digest(item), lengths[-1:].copy)
        with torch.random.fork_rng(devices=[]):
            if kept and item_digest(items[kept[-1]]) != recordings[ids[-1]].digest:
                # Items that are cropped or augmented at random can be known only by their names.
                recordings = dict.fromkeys(recordings, Recording(""))
        chosen: Any = Subset(items, kept)  # type: ignore[arg-type]
        return cls(chosen, ids, lengths, recordings, len(items) - len(kept))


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
