"""The `tacotron2` recipe."""

import functools
import itertools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from torch import nn

from ampkit.audio.mel import PRESETS
from ampkit.config.sections import Synthesis
from ampkit.data.dataset import Batch, SizedDataset
from ampkit.engine.recipe import Recipe
from ampkit.engine.validation import batches_of
from ampkit.errors import UsageError
from ampkit.loss import Loss
from ampkit.recipes.tacotron2.config import SpeechConfig
from ampkit.recipes.tacotron2.evaluation import METRICS, preview, score
from ampkit.recipes.tacotron2.export import export_mels
from ampkit.recipes.tacotron2.losses import align_error, loss_terms
from ampkit.recipes.tacotron2.model import Tacotron2, steps_for
from ampkit.recipes.tacotron2.prepare import prepare
from ampkit.recipes.tacotron2.source import analysis_of, load_corpus, split_clips
from ampkit.recipes.tacotron2.synthesis import read_lines, synthesise, texts_in
from ampkit.recipes.tacotron2.transfer import transfer
from ampkit.recipes.tacotron2.voice import Voice
from ampkit.report.tensorboard import TensorBoardLogger
from ampkit.speech.corpus.clips import Corpus
from ampkit.speech.dataset import ClipItems, MelScaler, Vocabulary, pad_to_buckets

log = logging.getLogger(__name__)

_TEST_SENTENCES = 3


class SpeechRecipe(Recipe):
    config: SpeechConfig
    metric_names = METRICS
    export_formats = ("mels",)
    sample_files = ("recording.wav", "predicted.wav", "sentence_*.wav")
    collate = staticmethod(pad_to_buckets)

    def __init__(self, config: SpeechConfig, prepared: Mapping[str, Any]) -> None:
        super().__init__(config, prepared)
        vocabulary, preset = Vocabulary(prepared), PRESETS[config.features.mel]
        sizes = len(vocabulary.symbols), len(vocabulary.speakers), preset.mels
        self.tacotron = Tacotron2(*sizes, config.model)
        self.scaler = MelScaler(prepared["mel"], preset.floor)
        self.voice = Voice(self.tacotron, self.scaler, vocabulary, preset, prepared)
        self.set_step(0)

    @classmethod
    def prepare(cls, config: SpeechConfig) -> dict[str, Any]:
        return prepare(config)

    def inherited_config(self) -> dict[str, Any]:
        model = asdict(self.config.model) | {"r": [self.tacotron.r]}
        return {"model": model, "features": asdict(self.config.features)}

    def init_from(self, config: SpeechConfig) -> Self:
        if PRESETS[config.features.mel] != self.voice.preset:
            raise UsageError(
                f"features.mel={config.features.mel}: the voice in init_from was trained on "
                f"{self.config.features.mel} mels, which cannot change. Leave it out."
            )
        child = type(self)(config, prepare(config, self.prepared))
        transfer(self.voice, child.voice)
        return child

    def dataset(self, split: str) -> SizedDataset:
        corpus = self._corpus
        names = corpus.clips if split == "all" else self._sides[split]
        clips = [corpus.clips[name] for name in names]
        lengths = [clip.frames for clip in clips]
        minutes = sum(lengths) / self.voice.preset.frames_per_second / 60
        log.info("Clips in %s: %d, with %.1f minutes of speech.", split, len(clips), minutes)
        if split == "train":
            _ = self._sentences  # A mistake in them should not wait for the first preview.
        items = ClipItems(clips, self.voice.vocabulary, training=split == "train")
        everything = corpus.recordings()
        recordings = {name: everything[name] for name in names}
        return SizedDataset(
            items, list(names), lengths, recordings, len(corpus.excluded), bucketed=True
        )

    def objectives(self) -> dict[str, nn.Module]:
        return {"stop": self.tacotron.stop}

    def set_step(self, applied: int) -> None:
        self.tacotron.r = self.config.model.r_at(applied)
        # The coarse decoder helps the other to align, but in the end it only blurs its attention.
        self._term_factors = {
            "ddc_attention": float(applied < self.config.loss.ddc_steps),
            "prosody_kl": min((applied + 1) / self.config.loss.kl_warmup, 1.0),
        }

    def loss(self, batch: Batch) -> Loss:
        model, weights, frames = self.tacotron, self.config.loss, batch["mel_lengths"]
        target = self.scaler.normalise(batch["mel"])
        out = model(batch, target)
        terms = loss_terms(model, out, batch | {"mel": target}, self.scaler, weights)
        terms = {name: getattr(weights, name) * term for name, term in terms.items()}
        terms |= {
            name: factor * terms[name]
            for name, factor in self._term_factors.items()
            if name in terms
        }
        error = align_error(out.alignment.detach(), steps_for(frames, model.r))
        return Loss(terms, frames.sum(), {"curves": {"align_error": error, "r": model.r}})

    def metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        return score(self.voice, batches)

    def preview(self, batch: Batch, log: TensorBoardLogger, step: int, samples: Path) -> None:
        preview(self.voice, batch, self._sentences, log, step, samples)

    def synthesise(self, request: Synthesis) -> None:
        synthesise(self.voice, request)

    def export(self, format: str, out: Path) -> None:
        batches = batches_of(self, self.dataset("all"), self.config.data.batch_frames)
        export_mels(self.voice, analysis_of(self.config), batches, self._sides, out)

    @functools.cached_property
    def _corpus(self) -> Corpus:
        return self.voice.vocabulary.readable(load_corpus(self.config))

    @functools.cached_property
    def _sides(self) -> dict[str, list[str]]:
        return split_clips(self._corpus, self.config, self.prepared["held_out"])

    @functools.cached_property
    def _sentences(self) -> list[tuple[list[str], str]]:
        """The user's test sentences or some held-out ones, with the speakers taking turns."""
        data, vocabulary = self.config.data, self.voice.vocabulary
        if data.sentences:
            lines = read_lines(self.voice, texts_in(Path(data.sentences), data.encoding))
            pieces = [piece for line in lines.values() for piece in line]
        else:
            clips = (self._corpus.clips[name] for name in self._sides["valid"][:_TEST_SENTENCES])
            pieces = [vocabulary.rules.symbols(clip.utterance.text) for clip in clips]
        return list(zip(pieces, itertools.cycle(vocabulary.speakers)))
