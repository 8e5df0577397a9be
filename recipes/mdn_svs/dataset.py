"""Phrases as items and batches."""

from collections.abc import Sequence

import torch

from ampkit.data.dataset import Batch, Item
from ampkit.singing.features.phrases import Coding, Phrase

_KEPT_BYTES = 2**27  # About 20 minutes of singing.


class PhraseItems:
    """Making an item costs a twentieth of a CPU's step on it, so the first ones are kept."""

    def __init__(self, phrases: Sequence[Phrase], coding: Coding) -> None:
        self.phrases, self._coding = phrases, coding
        self._kept: dict[int, Item] = {}
        self._room = _KEPT_BYTES

    def __len__(self) -> int:
        return len(self.phrases)

    def __getitem__(self, index: int) -> Item:
        if index in self._kept:
            return self._kept[index]
        item = self._make(self.phrases[index])
        if (size := item["inputs"].nbytes + item["targets"].nbytes) <= self._room:
            self._kept[index], self._room = item, self._room - size
        return item

    def _make(self, phrase: Phrase) -> Item:
        coding = self._coding
        inputs = coding.inputs["acoustic"].normalise(phrase.labels.inputs(phrase.frames))
        outputs = phrase.outputs(phrase.streams(), coding.layout)
        item = {"inputs": inputs, "targets": coding.outputs["acoustic"].normalise(outputs)}
        for name in coding.timing_models:
            rows = phrase.timing[name]
            item[f"{name}_inputs"] = coding.inputs[name].normalise(rows[:, :-1])
            item[f"{name}_targets"] = coding.outputs[name].normalise(rows[:, -1:])
        tensors = {key: torch.from_numpy(x) for key, x in item.items()}
        return {"id": phrase.name, **tensors, "phrase": phrase}


def pack(items: Sequence[Item]) -> Batch:
    """Lay the items' rows end to end, so that no step computes on padding."""
    lengths = [len(item["inputs"]) for item in items]
    keys = [key for key, x in items[0].items() if torch.is_tensor(x)]
    return {
        **{key: torch.cat([item[key] for item in items]) for key in keys},
        "lengths": torch.tensor(lengths),
        "longest": max(lengths),
        "phrases": [item["phrase"] for item in items],
    }
