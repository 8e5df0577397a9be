"""Speech datasets: what is prepared from a corpus, its items and batches, and mel scaling."""

import functools
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ampkit.data.cache import cache_root
from ampkit.data.dataset import Batch, Item, SizedDataset, bucket, pad_collate
from ampkit.data.index import remembered
from ampkit.errors import some_of
from ampkit.report.console import report_warnings
from ampkit.speech.config import SpeechConfig
from ampkit.speech.corpus.clips import Clip, Corpus
from ampkit.speech.corpus.loading import load_corpus
from ampkit.speech.text.sentences import read_text_file
from ampkit.speech.vocabulary import Vocabulary, build_vocabulary, rules_implied_by

log = logging.getLogger(__name__)

_SYMBOL_BITS = 3  # Text gets coarser length buckets than mels, since its padding is cheaper.
_LOUDEST = 2.0  # About the largest log-mel value of speech at full scale.
_PREVIEW_SENTENCES = 3


class SpeechData:
    """The datasets of one run. The corpus is read on first use, so a checkpoint opens without it.

    A new run has already read its corpus for `prepare`, and sets `preloaded` to reuse it.
    """

    def __init__(self, config: SpeechConfig, prepared: Mapping[str, Any]) -> None:
        self.config, self.prepared = config, prepared
        self.vocabulary = Vocabulary(prepared)
        self.preloaded: Corpus | None = None

    @functools.cached_property
    def corpus(self) -> Corpus:
        """The clips whose symbols and speaker the vocabulary has."""
        corpus = self.preloaded or load_corpus(self.config.data, self.config.features)
        return self.vocabulary.filter(corpus, cache_root(self.config.data.cache))

    @functools.cached_property
    def splits(self) -> dict[str, list[str]]:
        """The clip names of "train" and "valid"."""
        return self.corpus.split(self.config.data, self.prepared["held_out"])

    @functools.cached_property
    def preview_sentences(self) -> list[tuple[list[str], str]]:
        """The symbols and a speaker for each of `data.sentences`, or for a few held-out texts."""
        data, vocabulary = self.config.data, self.vocabulary
        if data.sentences:
            lines = vocabulary.tokenize(read_text_file(Path(data.sentences), data.encoding))
            sentences = [sentence for line in lines.values() for sentence in line]
        else:
            clips = (self.corpus.clips[name] for name in self.splits["valid"][:_PREVIEW_SENTENCES])
            sentences = [vocabulary.rules.symbols(clip.utterance.text) for clip in clips]
        return list(zip(sentences, itertools.cycle(vocabulary.speakers)))

    def dataset(self, split: str) -> SizedDataset:
        """Return the items of "train", "valid" or "all"."""
        corpus = self.corpus
        names = list(corpus.clips if split == "all" else self.splits[split])
        clips = [corpus.clips[name] for name in names]
        lengths = [clip.frames for clip in clips]
        minutes = sum(clip.seconds for clip in clips) / 60
        log.info("Clips in %s: %d, with %.1f minutes of speech.", split, len(clips), minutes)
        repeats = None
        if split == "train":
            repeats = balancing_repeats(clips, self.config.data.speaker_repeats)
            # Read the preview sentences now, so that a mistake in them is reported before training.
            _ = self.preview_sentences
        items = ClipItems(clips, self.vocabulary, training=split == "train")
        recordings = {name: corpus.recordings[name] for name in names}
        return SizedDataset(
            items, names, lengths, recordings, len(corpus.excluded), bucketed=True, repeats=repeats
        )


@dataclass(frozen=True)
class ClipItems:
    """A map-style dataset of clips: symbol ids (L,), a speaker id and a log-mel (T, mels)."""

    clips: Sequence[Clip]
    vocabulary: Vocabulary
    training: bool

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Item:
        clip = self.clips[index]
        utterance = clip.utterance
        symbols = self.vocabulary.rules.symbols(utterance.text, training=self.training)
        return {
            "id": utterance.name,
            **self.vocabulary.encode(symbols, utterance.speaker),
            "mel": torch.from_numpy(clip.mel()),
            "utterance": utterance,
        }


class MelScaler(nn.Module):
    """Normalises log-mels with the training set's statistics, and converts them back."""

    mean: Tensor

    def __init__(self, statistics: dict[str, Any], floor: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(statistics["mean"]), persistent=False)
        self.std: float = statistics["std"]
        self._silence = math.log(floor)

    def normalise(self, mel: Tensor) -> Tensor:
        return (mel - self.mean) / self.std

    def restore(self, mel: Tensor) -> Tensor:
        return mel * self.std + self.mean

    def to_image(self) -> tuple[Tensor, float]:
        """Return the offset and scale that map normalised silence to 0, and full scale to 1."""
        span = _LOUDEST - self._silence
        return (self.mean - self._silence) / span, self.std / span


def prepare(
    config: SpeechConfig, corpus: Corpus, inherited: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Compute what a checkpoint stores about its corpus: vocabulary, split and statistics.

    When fine-tuning, `inherited` is the pretrained voice's `prepared`.
    """
    splits = corpus.split(config.data, {})
    clips, warnings = [x.stored() for x in corpus.clips.values()], list(map(str, corpus.warnings))
    key = ["prepared", clips, warnings, splits, asdict(config.features), inherited]
    compute = functools.partial(_prepare, config, corpus, splits, inherited)
    return remembered(cache_root(config.data.cache), "", key, compute)


def _prepare(
    config: SpeechConfig,
    corpus: Corpus,
    splits: Mapping[str, Sequence[str]],
    inherited: Mapping[str, Any] | None,
) -> dict[str, Any]:
    train = [corpus.clips[name] for name in splits["train"]]
    rules = corpus.text_rules(config.features)
    if inherited:
        rules = replace(rules, jamo=rules_implied_by(inherited["symbols"])["jamo"])
    if inherited and config.features.phonemes is None and rules.english and not rules.espeak:
        # English goes on in the symbols that were learned, however much of it the new corpus has.
        before = inherited["text_rules"]
        rules = replace(rules, phonemes=before["phonemes"]) if before["english"] else rules
    _, rare_symbols = corpus.symbol_counts(rules)
    report_warnings([*corpus.warnings, *rare_symbols])
    lengths = [len(rules.symbols(clip.utterance.text)) for clip in train]
    return {
        **build_vocabulary(corpus, train, rules, inherited["symbols"] if inherited else []),
        "held_out": {name: split == "valid" for split in splits for name in splits[split]},
        "frames_per_symbol": sum(clip.frames for clip in train) / sum(lengths),
        "longest_text": max(*lengths, inherited["longest_text"] if inherited else 0),
        "mel": inherited["mel"] if inherited else mel_statistics(clip.mel() for clip in train),
    }


def balancing_repeats(clips: Sequence[Clip], most: int) -> list[int]:
    """Say how often an epoch draws each clip, so that small speakers come near the largest."""
    frames = Counter[str]()
    for clip in clips:
        frames[clip.utterance.speaker] += clip.frames
    largest = max(frames.values(), default=0)
    repeats = {speaker: min(largest // own, most) for speaker, own in frames.items()}
    raised = [f"{speaker} ({count} times)" for speaker, count in repeats.items() if count > 1]
    if raised:
        log.info("Drawn more often in training (data.speaker_repeats): %s.", some_of(raised))
    return [repeats[clip.utterance.speaker] for clip in clips]


def pad_to_buckets(items: Sequence[Item]) -> Batch:
    """Collate, and round the lengths up: each new shape costs kernel selection and allocation."""
    batch = pad_collate(items)
    frames, symbols = batch["mel"].shape[1], batch["text"].shape[1]
    return batch | {
        "mel": functional.pad(batch["mel"], (0, 0, 0, bucket(frames) - frames)),
        "text": functional.pad(batch["text"], (0, bucket(symbols, _SYMBOL_BITS) - symbols)),
    }


def mel_statistics(mels: Iterable[NDArray[np.float32]]) -> dict[str, Any]:
    """Return each bin's mean, and one std for all bins, since an empty bin's own would be 0."""
    count, total, squares = 0, np.zeros(1), np.zeros(1)
    for mel in mels:
        wide = mel.astype(np.float64)
        count, total, squares = count + len(mel), total + wide.sum(0), squares + (wide**2).sum(0)
    mean = total / count
    variance = (squares / count - mean**2).mean()
    return {"mean": mean.tolist(), "std": math.sqrt(max(variance, 1e-4))}
