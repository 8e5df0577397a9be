"""The `mdn_svs` recipe: its models, data, loss and metrics."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ampkit import outputs
from ampkit.audio.world import FRAMES_PER_SECOND, MGC_SIZE
from ampkit.data.dataset import Batch, SizedDataset
from ampkit.engine.recipe import Recipe
from ampkit.errors import UsageError
from ampkit.loss import Loss
from ampkit.recipes.mdn_svs.config import SingingConfig
from ampkit.recipes.mdn_svs.evaluation import METRICS, Prediction, preview, score
from ampkit.recipes.mdn_svs.fused.head import Costs
from ampkit.recipes.mdn_svs.losses import head_losses, tie_voicing
from ampkit.recipes.mdn_svs.model import Conv1dResnetMDN, TimingModel
from ampkit.recipes.mdn_svs.nnsvs import export_nnsvs
from ampkit.recipes.mdn_svs.one_singer import one_singer
from ampkit.recipes.mdn_svs.pitch import PitchModel
from ampkit.recipes.mdn_svs.transfer import transfer
from ampkit.recipes.mdn_svs.variance import VarianceFilter
from ampkit.recipes.mdn_svs.voice import Voice, moments
from ampkit.report.console import report_excluded, report_warnings
from ampkit.singing.config import SingingOptions
from ampkit.singing.corpus.demo import example_score
from ampkit.singing.dataset import TIMING_MODELS, FeatureSpec, pack, real_rows
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.prepare import check_corpus, load_source, load_split, prepare
from ampkit.singing.split import SongSource
from ampkit.singing.synthesis import Take, make_synthesiser, synthesise
from ampkit.singing.transfer import PretrainedVoice
from ampkit.synthesiser import Synthesiser, choose_speaker
from ampkit.vocoding import Example, Vocoder, WorldFeatures

if TYPE_CHECKING:
    from ampkit.report.tensorboard import TensorBoardLogger

__all__ = ["SingingRecipe", "check_corpus"]  # The parts that recipes/__init__.py names.

_EXAMPLE = "try-me.musicxml"
_VARIANCE_STRIDE = 16  # The variance filter sees one frame in this many.


class SingingRecipe(Recipe):
    """Trains an acoustic model, and beside it a time-lag, a duration and a pitch model."""

    config: SingingConfig
    error_weight: Tensor
    metric_names = (*METRICS, *(f"{name}_error_ms" for name in TIMING_MODELS))
    export_formats = ("nnsvs",)
    sample_files = ("recording.wav", "predicted.wav")
    synthesis_options = SingingOptions
    collate = staticmethod(pack)

    def __init__(self, config: SingingConfig, prepared: Mapping[str, Any]) -> None:
        super().__init__(config, prepared)
        self._source: SongSource | None = None
        self._spec = spec = FeatureSpec(prepared)
        inputs, outputs = spec.inputs["acoustic"], spec.outputs["acoustic"]
        self.acoustic = Conv1dResnetMDN(len(inputs.mean), len(outputs.mean), config.model)
        self._timing = {x: TimingModel(len(spec.inputs[x].mean)) for x in spec.timing_models}
        for name, model in self._timing.items():
            self.add_module(name, model)
        width = config.model.pitch_width
        self.pitch = PitchModel(len(inputs.mean), width) if width else None
        self.variance = VarianceFilter(spec, spec.speaker_count)
        self.voice = Voice(self.acoustic, self._timing, self.pitch, self.variance, spec)
        self._voicing = spec.layout.vuv if config.model.tie_voicing else None
        self._tie()
        self.register_buffer("error_weight", self._error_weight(), persistent=False)

    @classmethod
    def prepare(cls, config: SingingConfig) -> dict[str, Any]:
        return _prepare(config, {})[1]

    @classmethod
    def from_corpus(cls, config: SingingConfig, parent: Mapping[str, Any] | None = None) -> Self:
        """Build a new model that keeps the corpus. `parent` is a pretrained voice's `prepared`."""
        source, prepared = _prepare(config, parent or {})
        recipe = cls(config, prepared)
        recipe._source = _reported(source)
        return recipe

    def inherited_config(self) -> dict[str, Any]:
        layout = self._spec.layout
        features = {"deltas": layout.windows > 1, "relative_f0": layout.relative_f0}
        model = asdict(self.config.model)
        if self.pitch is None:
            del model["pitch_width"]  # The new run then adds a pitch model.
        return {"model": model, "features": features}

    def init_from(self, config: SingingConfig) -> Self:
        spec = self._spec
        columns = (spec.layout, spec.questions, spec.inputs, spec.outputs)
        pretrained = PretrainedVoice(self._weights(), self.prepared, *columns)
        return self.from_pretrained(pretrained, config, relu=self.config.model.relu)

    @classmethod
    def from_pretrained(
        cls, pretrained: PretrainedVoice, config: SingingConfig, *, relu: bool
    ) -> Self:
        """Build a model for `config` and its corpus, and load the weights that fit."""
        if config.model.relu != relu:
            raise UsageError(
                f"model.relu={not relu}: the model in init_from has {'a' if relu else 'no'} ReLU "
                "before its head, and would sing noise if that changed. Leave it out."
            )
        child = cls.from_corpus(config, pretrained.prepared)
        pretrained.check_source(child.source(), config.features.relative_f0)
        transfer(pretrained, child._weights(), child._spec)
        child._tie()
        return child

    def source(self) -> SongSource:
        """Return the corpus. A model that was built from a checkpoint reads it on first use."""
        if self._source is None:
            rate, table = self.prepared["sample_rate"], self.prepared["table"]
            source = load_source(self.config, rate, self._spec.questions, table, self.prepared)
            self._source = _reported(source)
        return self._source

    def dataset(self, split: str) -> SizedDataset:
        return load_split(self.source(), split, self.config, self._spec)

    @staticmethod
    def recording_of(item: str) -> str:
        return item.rpartition("@")[0]

    def objectives(self) -> dict[str, nn.Module]:
        return {**self._timing, **({"pitch": self.pitch} if self.pitch else {})}

    def loss(self, batch: Batch) -> Loss:
        weights, targets, frames = self.config.loss, batch["targets"], batch["lengths"].sum()
        costs = Costs(self.error_weight, self._voicing, weights.voicing)
        shares = real_rows(batch, "targets") / frames
        losses = head_losses(self.acoustic.head, self._hidden(batch), targets, shares, costs)
        terms = {"nll": losses.nll, "mean_error": losses.mean_error}
        if self._voicing is not None:
            terms["voicing"] = losses.voicing
        for name, model in self._timing.items():
            # Divide by the expected number of rows, since batches are weighted by frames.
            rows = frames / self.prepared["timing"][name]["frames_per_row"]
            row_shares = real_rows(batch, f"{name}_targets") / rows
            terms[name] = model.nll(batch[f"{name}_inputs"], batch[f"{name}_targets"], row_shares)
        if self.pitch is not None:
            contour, steps = batch["contour"], batch["pitch_steps"]
            terms["pitch"] = self.pitch.loss(contour, batch["inputs"], steps, shares)
        if self.training:
            some = slice(None, None, _VARIANCE_STRIDE)
            real, miss = targets[some, :MGC_SIZE], losses.miss[some, :MGC_SIZE]
            self.variance.observe(real + miss, real, batch["singing"][some])
        off = {name for name in terms if getattr(weights, name, None) == 0}
        return Loss({name: term for name, term in terms.items() if name not in off}, frames)

    def metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        errors: dict[str, list[float]] = {name: [] for name in TIMING_MODELS}

        def predictions() -> Iterator[Prediction]:
            for batch in batches:
                yield from self._sing(batch)
                for name, model in self._timing.items():
                    miss = model(batch[f"{name}_inputs"]).heaviest()[0] - batch[f"{name}_targets"]
                    miss = miss[real_rows(batch, f"{name}_targets") > 0]
                    unit = self._spec.outputs[name].std[0] * 1000 / FRAMES_PER_SECOND
                    errors[name] += (unit * miss.abs()).flatten().tolist()

        overall = self._spec.outputs["acoustic"].mean[:MGC_SIZE]
        classes = self._spec.repertoire.classes
        scores = score(predictions(), self.prepared["phoneme_mgc"], overall, classes)
        timing = {name: sum(x) / len(x) if x else math.nan for name, x in errors.items()}
        return scores | {f"{name}_error_ms": error for name, error in timing.items()}

    def preview(self, batch: Batch, log: "TensorBoardLogger", step: int, samples: Path) -> None:
        rate = self.prepared["sample_rate"] if self._spec.layout.codec == "world" else None
        preview(next(self._sing(batch)), rate, log, step, samples)

    def synthesis_example(self, samples: Path) -> dict[str, Path]:
        if self.config.data.root:
            return {}
        score = samples / _EXAMPLE
        # Keep an existing example score, whose notes the user may have edited.
        if not score.exists():
            outputs.write(score, example_score())
        return {"score": score}

    def make_synthesiser(self) -> Synthesiser:
        return make_synthesiser(self.voice)

    def synthesise(self, request: SingingOptions) -> None:
        synthesise(self.voice, request)

    def vocoder_features(self) -> WorldFeatures | None:
        is_world = self._spec.layout.codec == "world"
        return WorldFeatures(self.prepared["sample_rate"]) if is_world else None

    def vocoder_examples(self, batch: Batch) -> list[Example]:
        # The examples have the recording's pitch, so the pitch model need not draw one.
        predictions = self._sing(batch, expression=0.0)
        return [self.voice.vocoder_example(x.phrase, x.sung) for x in predictions]

    def use_vocoder(self, vocoder: Vocoder) -> None:
        self.voice.vocoder = vocoder

    def for_speaker(self, speaker: str | None) -> Self:
        name = choose_speaker(self._spec.speakers, speaker)
        if name is None or len(self._spec.speakers) == 1:
            return self
        state, prepared = one_singer(self.state_dict(), self._spec, name)
        recipe = type(self)(self.config, prepared)
        recipe.load_state_dict(state)
        return recipe

    def export(self, format: str, out: Path) -> None:
        export_nnsvs(self.voice, self.config.model, out)

    def _tie(self) -> None:
        if self._voicing is not None:
            tie_voicing(self.acoustic.head, self._voicing)

    def _weights(self) -> dict[str, Tensor]:
        """Return what fine-tuning copies. The variance filter's statistics are one corpus's."""
        return {name: x.detach() for name, x in self.named_parameters()}

    def _error_weight(self) -> Tensor:
        """Return the weights of each column's squared error, and of its absolute error."""
        settings, std, lf0 = (
            self.config.loss,
            self._spec.outputs["acoustic"].std,
            self._spec.layout.lf0,
        )
        squared, absolute = np.ones(len(std)), np.zeros(len(std))
        # Give the mgc back the variance that normalisation removed, so that they count as in MCD.
        squared[1:MGC_SIZE] = std[1:MGC_SIZE] ** 2 / np.mean(std[1:MGC_SIZE] ** 2)
        if settings.pitch_error == "squared":
            squared[lf0] = settings.pitch_emphasis
        else:
            # The pitch's squared error comes mostly from dips in consonants and from the tracker's
            # mistakes. They are nearly all downward, and would make the voice sing flat.
            averaged = len(std) - (self._voicing is not None)
            squared[lf0], absolute[lf0] = 0, settings.pitch_emphasis * averaged / len(std)
        return torch.tensor(
            settings.mean_error * np.stack([squared, absolute]), dtype=torch.float32
        )

    def _hidden(self, batch: Batch) -> Tensor:
        return self.acoustic(
            batch["inputs"], batch["lengths"], batch["longest"], batch.get("clips")
        )

    def _sing(self, batch: Batch, expression: float = 1.0) -> Iterator[Prediction]:
        lengths = [len(phrase.frames) for phrase in batch["phrases"]]
        mixture = self.acoustic.head(self._hidden(batch)[: sum(lengths)])
        mu, sigma = mixture.heaviest()
        parts = (x.cpu().split(lengths) for x in (*moments(mixture), mu, sigma**2))
        for phrase, *tensors in zip(batch["phrases"], *parts, strict=True):
            written, x = phrase.labels.written_log_f0(phrase.frames), [t.numpy() for t in tensors]
            mean, heaviest = (self.voice.decode(x[i], x[i + 1], written) for i in (0, 2))
            take = Take(phrase.speaker, expression=expression)
            sung = self.voice.finish(phrase.labels, phrase.frames, x[0], x[1], take)
            yield Prediction(phrase, mean, heaviest, sung)


def _prepare(config: SingingConfig, parent: Mapping[str, Any]) -> tuple[SongSource, dict[str, Any]]:
    source, prepared = prepare(config, parent)
    if config.model.tie_voicing:
        # Voicing is trained as a logit. Set its mean and std to the sigmoid's value and slope at 0,
        # so that a positive logit denormalises to above 0.5, which is decoded as voiced.
        vuv = Outputs(**prepared["layout"]).vuv
        prepared["outputs"]["mean"][vuv], prepared["outputs"]["std"][vuv] = 0.5, 0.25
    return source, prepared


def _reported(source: SongSource) -> SongSource:
    report_warnings(source.warnings)
    report_excluded(source.excluded)
    return source
