"""The `mdn_svs` recipe."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ampkit.data.clips import Batch, Clips
from ampkit.engine.recipe import Recipe
from ampkit.loss import Loss
from ampkit.recipes.mdn_svs.config import SingingConfig
from ampkit.recipes.mdn_svs.dataset import (
    LONGEST_PHRASE,
    PhraseItems,
    load_corpus,
    pack,
    split_songs,
)
from ampkit.recipes.mdn_svs.features import LF0, VUV, Scaler, song_phrases, to_streams
from ampkit.recipes.mdn_svs.metrics import METRICS, Rendition, score
from ampkit.recipes.mdn_svs.model import Conv1dResnetMDN
from ampkit.recipes.mdn_svs.notices import report_corpus, report_songs
from ampkit.recipes.mdn_svs.objective import mixture_losses, tie_voicing
from ampkit.recipes.mdn_svs.prepare import prepare
from ampkit.recipes.mdn_svs.previews import preview
from ampkit.report.tensorboard import TensorBoardLogger
from ampkit.singing.corpus import Corpus
from ampkit.singing.questions import parse_questions


class SingingRecipe(Recipe):
    config: SingingConfig
    error_weight: Tensor
    metric_names = METRICS
    collate = staticmethod(pack)

    def __init__(self, config: SingingConfig, prepared: Mapping[str, Any]) -> None:
        super().__init__(config, prepared)
        self._inputs, self._outputs = Scaler(prepared["inputs"]), Scaler(prepared["outputs"])
        sizes = len(self._inputs.mean), len(self._outputs.mean)
        self.acoustic = Conv1dResnetMDN(*sizes, config.model)
        if config.model.tie_voicing:
            tie_voicing(self.acoustic.head, VUV)
        # Normalization makes all coefficients equal, but the ear and MCD weigh them by size.
        weight, variance = np.ones(sizes[1]), self._outputs.std[1:LF0] ** 2
        weight[1:LF0] = variance / variance.mean()
        weight[LF0] = config.loss.pitch_emphasis
        scaled = torch.tensor(config.loss.mean_error * weight, dtype=torch.float32)
        self.register_buffer("error_weight", scaled, persistent=False)

    @classmethod
    def prepare(cls, config: SingingConfig) -> dict[str, Any]:
        return prepare(config)

    def dataset(self, split: str) -> Clips:
        corpus, config = self._corpus, self.config
        songs = (
            list(corpus.songs.values())
            if split == "all"
            else split_songs(corpus, config, self.prepared["held_out"])[split]
        )
        questions = parse_questions(self.prepared["questions"], Path("the stored questions"))
        report_songs(split, songs, questions, self.prepared["phonemes"])
        most = min(LONGEST_PHRASE, config.data.batch_frames)
        phrases = [phrase for song in songs for phrase in song_phrases(song, questions, most)]
        items = PhraseItems(phrases, self._inputs, self._outputs)
        lengths = [len(phrase.frames) for phrase in phrases]
        return Clips(
            items,
            [phrase.name for phrase in phrases],
            lengths,
            len(songs),
            len(corpus.excluded),
            padded=False,
        )

    @staticmethod
    def recording_of(item: str) -> str:
        return item.rpartition("@")[0]

    def loss(self, batch: Batch) -> Loss:
        voicing = VUV if self.config.model.tie_voicing else None
        hidden, head = self._hidden(batch), self.acoustic.head
        terms = mixture_losses(head, hidden, batch["targets"], self.error_weight, voicing)
        if voicing is not None:
            terms["voicing"] = self.config.loss.voicing * terms["voicing"]
        off = {name for name in terms if getattr(self.config.loss, name, None) == 0}
        return Loss({name: term for name, term in terms.items() if name not in off}, len(hidden))

    def metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        renditions = (rendition for batch in batches for rendition in self._sing(batch))
        return score(renditions, self.prepared["phoneme_mgc"], self._outputs.mean[:LF0])

    def preview(self, batch: Batch, log: TensorBoardLogger, step: int, samples: Path) -> None:
        preview(next(self._sing(batch)), self.prepared["sample_rate"], log, step, samples)

    @functools.cached_property
    def _corpus(self) -> Corpus:
        corpus = load_corpus(self.config, self.prepared["sample_rate"])
        report_corpus(corpus)
        return corpus

    def _hidden(self, batch: Batch) -> Tensor:
        return self.acoustic(batch["inputs"], batch["lengths"], batch["longest"])

    def _sing(self, batch: Batch) -> Iterator[Rendition]:
        mixture, lengths = self.acoustic.head(self._hidden(batch)), batch["lengths"].tolist()
        choices = (x.cpu().split(lengths) for x in (mixture.mean(), mixture.heaviest()[0]))
        for phrase, *outputs in zip(batch["phrases"], *choices, strict=True):
            written = phrase.labels.written_log_f0(phrase.frames)
            streams = (to_streams(self._outputs.restore(x.numpy()), written) for x in outputs)
            yield Rendition(phrase, *streams)
