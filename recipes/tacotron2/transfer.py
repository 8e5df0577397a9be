"""Carrying a trained voice's weights over to a new one."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from ampkit.recipes.tacotron2.voice import Voice
from ampkit.speech.text.symbols import format_symbols

log = logging.getLogger(__name__)

_SYMBOLS, _SPEAKERS = "encoder.symbols.weight", "encoder.speakers.weight"


@torch.no_grad()
def transfer(source: Voice, target: Voice) -> None:
    """Copy what fits, embeddings by name, and tell the user what did not."""
    old, new = source.model.state_dict(), target.model.state_dict()
    was, now = source.vocabulary, target.vocabulary
    left = {name for name in new if name not in old or not _copy(name, old[name], new[name])}
    if old[_SYMBOLS].shape[1] == new[_SYMBOLS].shape[1]:
        left -= {_SYMBOLS, _SPEAKERS}
        # A new speaker starts from the old ones' mean, since the decoder knows nothing else.
        new[_SPEAKERS][:] = old[_SPEAKERS].mean(dim=0)
        _copy_rows(old[_SYMBOLS], was.symbols, new[_SYMBOLS], now.symbols)
        _copy_rows(old[_SPEAKERS], was.speakers, new[_SPEAKERS], now.speakers)
    notes = {
        "new symbols": format_symbols(x for x in now.symbols if x not in was.symbols),
        "new speakers": ", ".join(x for x in now.speakers if x not in was.speakers),
        "speakers that this corpus lacks": ", ".join(
            x for x in was.speakers if x not in now.speakers
        ),
        "layers that are new or of another shape": _layers(left),
        "layers that this model lacks": _layers(old.keys() - new.keys()),
    }
    log.info("init_from: loaded %d of %d tensors.", len(new) - len(left), len(new))
    for kind, names in notes.items():
        if names:
            log.warning("Not loaded, %s: %s.", kind, names)


def _copy(name: str, old: Tensor, new: Tensor) -> bool:
    if name in (_SYMBOLS, _SPEAKERS):
        return False
    if name.startswith(("decoder.projection.", "coarse.projection.")):
        old = old[: len(new)]  # A smaller r takes the first of a step's frames.
    if old.shape == new.shape:
        new.copy_(old)
    return old.shape == new.shape


def _copy_rows(
    old: Tensor, old_rows: Mapping[str, int], new: Tensor, new_rows: Mapping[str, int]
) -> None:
    for name in old_rows.keys() & new_rows.keys():
        new[new_rows[name]] = old[old_rows[name]]


def _layers(tensors: set[str]) -> str:
    return ", ".join(sorted({".".join(name.split(".")[:2]) for name in tensors}))
