"""The corpus as items and batches."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ampkit.audio.world import FRAMES_PER_SECOND
from ampkit.data.cache import cache_root
from ampkit.data.clips import Batch, Item
from ampkit.data.parallel import usable_cores
from ampkit.data.split import check_names, drawn_for_validation, hold_out
from ampkit.errors import UsageError
from ampkit.recipes.mdn_svs.config import SingingConfig
from ampkit.recipes.mdn_svs.features import Phrase, Scaler
from ampkit.singing.corpus import Corpus, CorpusSettings, Song, read_corpus
from ampkit.singing.demo import demo_corpus

log = logging.getLogger(__name__)

LONGEST_PHRASE = 8 * FRAMES_PER_SECOND


def load_corpus(config: SingingConfig, sample_rate: int | None) -> Corpus:
    data, cache = config.data, cache_root(config.data.cache)
    settings = CorpusSettings(
        root=Path(data.root) if data.root else demo_corpus(cache),
        cache=cache,
        encoding=data.encoding,
        exclude=tuple(data.exclude),
        sample_rate=sample_rate,
        f0_floor=config.features.f0_floor,
        f0_ceil=config.features.f0_ceil,
        workers=data.prepare_workers or usable_cores(),
    )
    return read_corpus(settings)


def split_songs(
    corpus: Corpus, config: SingingConfig, held_out: Mapping[str, bool]
) -> dict[str, list[Song]]:
    """Divide the songs. Those that `held_out` knows, from the start of the run, keep their side."""
    songs = corpus.songs
    if name := min(corpus.excluded.keys() & config.data.valid, default=None):
        raise UsageError(f"data.valid: {name} cannot be used. {corpus.excluded[name]}")
    valid = check_names("data.valid", config.data.valid, songs)
    if not valid:
        valid = {name for name in songs if held_out.get(name, drawn_for_validation(name))}
        valid = valid or hold_out(songs.keys() - held_out.keys() or songs)
    seen = sorted(name for name in valid if held_out.get(name) is False)
    if len(songs) == 1:
        log.warning("There is only one song, so it is validated on itself and scores too well.")
    elif len(valid) == len(songs):
        raise UsageError("Every song is held out for validation. List fewer in data.valid.")
    elif seen:
        log.warning("%s was trained on, so validation scores too well.", ", ".join(seen))
    return {
        "train": [song for name, song in songs.items() if name not in valid or len(songs) == 1],
        "valid": [song for name, song in songs.items() if name in valid],
    }


@dataclass(frozen=True)
class PhraseItems:
    phrases: Sequence[Phrase]
    inputs: Scaler
    outputs: Scaler

    def __len__(self) -> int:
        return len(self.phrases)

    def __getitem__(self, index: int) -> Item:
        phrase = self.phrases[index]
        streams = phrase.streams()
        return {
            "id": f"{phrase.song}@{phrase.frames.start / FRAMES_PER_SECOND:.1f}s",
            "inputs": torch.from_numpy(self.inputs.normalise(phrase.labels.inputs(phrase.frames))),
            "targets": torch.from_numpy(self.outputs.normalise(phrase.outputs(streams))),
            "phrase": phrase,
        }


def pack(items: Sequence[Item]) -> Batch:
    """Lay the items' frames end to end, so that no step computes on padding."""
    lengths = [len(item["inputs"]) for item in items]
    return {
        "inputs": torch.cat([item["inputs"] for item in items]),
        "targets": torch.cat([item["targets"] for item in items]),
        "lengths": torch.tensor(lengths),
        "longest": max(lengths),
        "phrases": [item["phrase"] for item in items],
    }
