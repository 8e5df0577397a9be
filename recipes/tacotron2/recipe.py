"""The `tacotron2` recipe."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from ampkit.audio.mel import PRESETS, MelPreset
from ampkit.data.dataset import Batch, SizedDataset
from ampkit.engine.recipe import Recipe
from ampkit.errors import UsageError
from ampkit.loss import Loss
from ampkit.recipes.tacotron2.config import Tacotron2Config
from ampkit.recipes.tacotron2.evaluation import METRICS, preview, score
from ampkit.recipes.tacotron2.losses import align_error, loss_terms
from ampkit.recipes.tacotron2.model import Tacotron2, steps_for
from ampkit.recipes.tacotron2.voice import Voice
from ampkit.speech.config import SpeechOptions
from ampkit.speech.corpus.loading import corpus_report, load_corpus
from ampkit.speech.dataset import MelScaler, SpeechData, pad_to_buckets, prepare
from ampkit.speech.synthesis import export_mels, make_synthesiser, synthesise, vocoder_examples
from ampkit.synthesiser import Synthesiser
from ampkit.vocoding import Example, Vocoder

if TYPE_CHECKING:
    from ampkit.report.tensorboard import TensorBoardLogger

__all__ = ["SpeechRecipe", "corpus_report"]  # The parts that recipes/__init__.py names.

_SCHEDULED = ("ddc_attention", "prosody_kl")  # The terms whose weights depend on the step.


class SpeechRecipe(Recipe):
    """Trains Tacotron 2 on a corpus of audio and transcripts."""

    config: Tacotron2Config
    scheduled_weights: Tensor
    metric_names = METRICS
    export_formats = ("mels",)
    sample_files = ("recording.wav", "predicted.wav", "sentence_*.wav")
    synthesis_options = SpeechOptions
    collate = staticmethod(pad_to_buckets)

    def __init__(self, config: Tacotron2Config, prepared: Mapping[str, Any]) -> None:
        super().__init__(config, prepared)
        self.data = SpeechData(config, prepared)
        vocabulary, preset = self.data.vocabulary, PRESETS[config.features.mel]
        sizes = len(vocabulary.symbols), len(vocabulary.speakers), preset.mels
        self.tacotron = Tacotron2(*sizes, config.model)
        self.scaler = MelScaler(prepared["mel"], preset.floor)
        self.voice = Voice(self.tacotron, self.scaler, vocabulary, preset)
        # These are in a tensor, since a CUDA graph would keep the first value of a Python number.
        self.register_buffer("scheduled_weights", torch.zeros(len(_SCHEDULED)), persistent=False)
        self.set_step(0)

    @classmethod
    def prepare(cls, config: Tacotron2Config) -> dict[str, Any]:
        return prepare(config, load_corpus(config.data, config.features))

    @classmethod
    def from_corpus(
        cls, config: Tacotron2Config, inherited: Mapping[str, Any] | None = None
    ) -> Self:
        """Read the corpus once, for both `prepare` and the datasets."""
        corpus = load_corpus(config.data, config.features)
        recipe = cls(config, prepare(config, corpus, inherited))
        recipe.data.preloaded = corpus
        return recipe

    def inherited_config(self) -> dict[str, Any]:
        model = asdict(self.config.model) | {"r": [self.tacotron.r]}
        return {"model": model, "features": asdict(self.config.features)}

    def init_from(self, config: Tacotron2Config) -> Self:
        if PRESETS[config.features.mel] != self.voice.preset:
            raise UsageError(
                f"features.mel={config.features.mel}: the voice in init_from was trained on "
                f"{self.config.features.mel} mels, which cannot change. Leave it out."
            )
        child = self.from_corpus(config, self.prepared)
        child.voice.load_pretrained(self.voice)
        return child

    def dataset(self, split: str) -> SizedDataset:
        return self.data.dataset(split)

    def objectives(self) -> dict[str, nn.Module]:
        return {"stop": self.tacotron.stop}

    def set_step(self, applied: int) -> None:
        model, loss, (ddc, kl) = self.tacotron, self.config.loss, self.scheduled_weights
        model.r = self.config.model.r_at(applied)
        if model.coarse is not None:
            # Turn the DDC term off after `ddc_steps`: it helps the main decoder to align early on,
            # but later blurs its attention.
            ddc.fill_(loss.ddc_attention if applied < loss.ddc_steps else 0.0)
        if model.prosody is not None:
            kl.fill_(loss.prosody_kl * min((applied + 1) / loss.kl_warmup, 1.0))

    def loss(self, batch: Batch) -> Loss:
        model, settings, frames = self.tacotron, self.config.loss, batch["mel_lengths"]
        target = self.scaler.normalise(batch["mel"])
        out = model(batch, target)
        terms = loss_terms(model, out, batch | {"mel": target}, self.scaler, settings)
        weights = vars(settings) | dict(zip(_SCHEDULED, self.scheduled_weights, strict=True))
        terms = {name: weights[name] * term for name, term in terms.items()}
        error = align_error(out.alignment.detach(), steps_for(frames, model.r))
        return Loss(terms, frames.sum(), {"curves": {"align_error": error, "r": model.r}})

    def metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        return score(self.voice, batches)

    def preview(self, batch: Batch, log: "TensorBoardLogger", step: int, samples: Path) -> None:
        preview(self.voice, batch, self.data.preview_sentences, log, step, samples)

    def make_synthesiser(self) -> Synthesiser:
        return make_synthesiser(self.voice)

    def synthesise(self, request: SpeechOptions) -> None:
        synthesise(self.voice, request)

    def vocoder_features(self) -> MelPreset:
        return self.voice.preset

    def vocoder_examples(self, batch: Batch) -> list[Example]:
        return vocoder_examples(self.voice, self.data, batch)

    def use_vocoder(self, vocoder: Vocoder) -> None:
        self.voice.vocoder = vocoder

    def export(self, format: str, out: Path) -> None:
        # Imported late, since it loads TensorBoard, which synthesis does not need.
        from ampkit.engine.validation import batches_of

        batches = batches_of(self, self.dataset("all"), self.config.data.batch_frames)
        export_mels(self.voice, self.data, batches, out)
