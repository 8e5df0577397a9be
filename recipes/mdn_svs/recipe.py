"""The `mdn_svs` recipe."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ampkit import outputs
from ampkit.audio.world import FRAMES_PER_SECOND, MGC_SIZE
from ampkit.config.sections import Synthesis
from ampkit.data.dataset import Batch, SizedDataset
from ampkit.engine.recipe import Recipe
from ampkit.errors import UsageError
from ampkit.loss import Loss
from ampkit.recipes.mdn_svs.config import SingingConfig
from ampkit.recipes.mdn_svs.evaluation import METRICS, Prediction, preview, score
from ampkit.recipes.mdn_svs.losses import mixture_losses, tie_voicing
from ampkit.recipes.mdn_svs.model import Conv1dResnetMDN, TimingModel, total_nll
from ampkit.recipes.mdn_svs.nnsvs_export import export_nnsvs
from ampkit.recipes.mdn_svs.notices import report_corpus, report_songs
from ampkit.recipes.mdn_svs.prepare import prepare
from ampkit.recipes.mdn_svs.source import LONGEST_PHRASE, SongSource, load_source, split_songs
from ampkit.recipes.mdn_svs.synthesis import synthesise
from ampkit.recipes.mdn_svs.transfer import PretrainedVoice, transfer
from ampkit.recipes.mdn_svs.voice import Voice, moments
from ampkit.report.tensorboard import TensorBoardLogger
from ampkit.singing.corpus.demo import example_score
from ampkit.singing.corpus.nnsvs_dump import Dump
from ampkit.singing.dataset import TIMING_MODELS, FeatureSpec, PhraseItems, pack

_EXAMPLE = "try-me.musicxml"


class SingingRecipe(Recipe):
    config: SingingConfig
    error_weight: Tensor
    metric_names = (*METRICS, *(f"{name}_error_ms" for name in TIMING_MODELS))
    export_formats = ("nnsvs",)
    sample_files = ("recording.wav", "predicted.wav")
    collate = staticmethod(pack)

    def __init__(self, config: SingingConfig, prepared: Mapping[str, Any]) -> None:
        super().__init__(config, prepared)
        self._spec = spec = FeatureSpec(prepared)
        inputs, outputs = spec.inputs["acoustic"], spec.outputs["acoustic"]
        self.acoustic = Conv1dResnetMDN(len(inputs.mean), len(outputs.mean), config.model)
        self._timing = {x: TimingModel(len(spec.inputs[x].mean)) for x in spec.timing_models}
        for name, model in self._timing.items():
            self.add_module(name, model)
        self.voice = Voice(self.acoustic, self._timing, spec, prepared)
        self._voicing = spec.layout.vuv if config.model.tie_voicing else None
        self._tie()
        # Normalization makes all coefficients equal, but the ear and MCD weigh them by size.
        weight, variance = np.ones(len(outputs.mean)), outputs.std[1:MGC_SIZE] ** 2
        weight[1:MGC_SIZE] = variance / variance.mean()
        weight[spec.layout.lf0] = config.loss.pitch_emphasis
        scaled = torch.tensor(config.loss.mean_error * weight, dtype=torch.float32)
        self.register_buffer("error_weight", scaled, persistent=False)

    @classmethod
    def prepare(cls, config: SingingConfig) -> dict[str, Any]:
        return prepare(config, {})

    def inherited_config(self) -> dict[str, Any]:
        layout = self._spec.layout
        features = {"deltas": layout.windows > 1, "relative_f0": layout.relative_f0}
        return {"model": asdict(self.config.model), "features": features}

    def init_from(self, config: SingingConfig) -> Self:
        spec = self._spec
        columns = (spec.layout, spec.questions, spec.inputs, spec.outputs)
        pretrained = PretrainedVoice(self.state_dict(), self.prepared, *columns)
        return self.from_pretrained(pretrained, config, relu=self.config.model.relu)

    @classmethod
    def from_pretrained(
        cls, pretrained: PretrainedVoice, config: SingingConfig, *, relu: bool
    ) -> Self:
        if config.model.relu != relu:
            raise UsageError(
                f"model.relu={not relu}: the model in init_from has {'a' if relu else 'no'} ReLU "
                "before its head, and would sing noise the other way. Leave it out."
            )
        child = cls(config, prepare(config, pretrained.prepared))
        source = child._source
        relative = source.layout.relative_f0
        of_this_dump = isinstance(source, Dump) and not pretrained.inputs
        if of_this_dump and relative != config.features.relative_f0:
            raise UsageError(
                f"The dump has {'relative' if relative else 'absolute'} F0, and so has a model "
                f"that was trained on it. Set features.relative_f0={str(relative).lower()}."
            )
        transfer(pretrained, child.state_dict(), child._spec)
        child._tie()
        return child

    def dataset(self, split: str) -> SizedDataset:
        source, config, questions = self._source, self.config, self._spec.questions
        sides = {"all": source.names}
        sides |= {} if split == "all" else split_songs(source, config, self.prepared["held_out"])
        most = min(LONGEST_PHRASE, config.data.batch_frames)
        phrases = [x for name in sides[split] for x in source.phrases(name, questions, most)]
        report_songs(split, source, phrases, self.voice)
        items, names = PhraseItems(phrases, self._spec), [phrase.name for phrase in phrases]
        lengths = [len(phrase.frames) for phrase in phrases]
        recordings = {name: source.recordings[name] for name in sides[split]}
        return SizedDataset(items, names, lengths, recordings, len(source.excluded), padded=False)

    @staticmethod
    def recording_of(item: str) -> str:
        return item.rpartition("@")[0]

    def objectives(self) -> dict[str, nn.Module]:
        return dict(self._timing)

    def loss(self, batch: Batch) -> Loss:
        hidden, head = self._hidden(batch), self.acoustic.head
        terms = mixture_losses(head, hidden, batch["targets"], self.error_weight, self._voicing)
        if self._voicing is not None:
            terms["voicing"] = self.config.loss.voicing * terms["voicing"]
        for name, model in self._timing.items():
            # About a mean over rows, but taken over the frames by which batches are weighted.
            rows = len(hidden) / self.prepared["timing"][name]["frames_per_row"]
            terms[name] = total_nll(model(batch[f"{name}_inputs"]), batch[f"{name}_targets"]) / rows
        off = {name for name in terms if getattr(self.config.loss, name, None) == 0}
        return Loss({name: term for name, term in terms.items() if name not in off}, len(hidden))

    def metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        errors: dict[str, list[float]] = {name: [] for name in TIMING_MODELS}

        def predictions() -> Iterator[Prediction]:
            for batch in batches:
                yield from self._sing(batch)
                for name, model in self._timing.items():
                    miss = model(batch[f"{name}_inputs"]).heaviest()[0] - batch[f"{name}_targets"]
                    unit = self._spec.outputs[name].std[0] * 1000 / FRAMES_PER_SECOND
                    errors[name] += (unit * miss.abs()).flatten().tolist()

        overall = self._spec.outputs["acoustic"].mean[:MGC_SIZE]
        scores = score(predictions(), self.prepared["phoneme_mgc"], overall)
        timing = {name: sum(x) / len(x) if x else math.nan for name, x in errors.items()}
        return scores | {f"{name}_error_ms": error for name, error in timing.items()}

    def preview(self, batch: Batch, log: TensorBoardLogger, step: int, samples: Path) -> None:
        rate = self.prepared["sample_rate"] if self._spec.layout.codec == "world" else None
        preview(next(self._sing(batch)), rate, log, step, samples)

    def synthesis_example(self, samples: Path) -> dict[str, Path]:
        if self.config.data.root:
            return {}
        score = samples / _EXAMPLE
        if not score.exists():  # The user may have changed its notes, to hear the result.
            outputs.write(score, example_score())
        return {"score": score}

    def synthesise(self, request: Synthesis) -> None:
        synthesise(self.voice, request)

    def export(self, format: str, out: Path) -> None:
        export_nnsvs(self.voice, self.config.model, out)

    @functools.cached_property
    def _source(self) -> SongSource:
        rate, table = self.prepared["sample_rate"], self.prepared["table"]
        source = load_source(self.config, rate, self._spec.questions, table)
        report_corpus(source)
        return source

    def _tie(self) -> None:
        if self._voicing is not None:
            tie_voicing(self.acoustic.head, self._voicing)

    def _hidden(self, batch: Batch) -> Tensor:
        return self.acoustic(batch["inputs"], batch["lengths"], batch["longest"])

    def _sing(self, batch: Batch) -> Iterator[Prediction]:
        mixture, lengths = self.acoustic.head(self._hidden(batch)), batch["lengths"].tolist()
        mu, sigma = mixture.heaviest()
        parts = (x.cpu().split(lengths) for x in (*moments(mixture), mu, sigma**2))
        for phrase, *tensors in zip(batch["phrases"], *parts, strict=True):
            written, x = phrase.labels.written_log_f0(phrase.frames), [t.numpy() for t in tensors]
            yield Prediction(phrase, *(self.voice.decode(x[i], x[i + 1], written) for i in (0, 2)))
