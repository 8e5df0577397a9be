"""A tiny recipe with every part, and a batch for it."""

import torch

from ampkit.cli.hydra_app import compose
from ampkit.data.dataset import pad_collate
from ampkit.engine.registry import typed
from ampkit.recipes.tacotron2.recipe import SpeechRecipe
from tests.helpers import TINY_SPEECH

SIZES = [(126, 9), (9, 2), (40, 13)]  # Frames and symbols.


def make_recipe(*overrides, usual=(*TINY_SPEECH, "model.prosody_size=3")):
    prepared = {
        "text_rules": dict.fromkeys(("lowercase", "english", "phonemes", "dotless_i"), False),
        "symbols": list("abcdefgh"),
        "speakers": ["one", "two"],
        "frames_per_symbol": 5.0,
        "mel": {"mean": [-5.0] * 80, "std": 2.0},
    }
    return SpeechRecipe(typed(compose(["recipe=tacotron2", *usual, *overrides])), prepared)


def make_items(sizes=SIZES):
    return [
        {
            "mel": 2 * torch.randn(frames, 80) - 5,
            "text": torch.randint(8, (symbols,)),
            "speaker": torch.tensor(frames % 2),
        }
        for frames, symbols in sizes
    ]


def make_batch(device="cpu", items=None):
    return {key: x.to(device) for key, x in pad_collate(items or make_items()).items()}
