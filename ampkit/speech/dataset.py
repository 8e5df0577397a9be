"""Speech clips as items and batches, and the normalization of their mels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ampkit.data.dataset import Batch, Item, bucket, pad_collate
from ampkit.report.console import report_excluded
from ampkit.speech.corpus.clips import Clip, Corpus, require_clips
from ampkit.speech.text.symbols import TextRules, all_symbols, format_symbols, unknown_symbols

_SYMBOL_BITS = 3  # Of their buckets. A symbol costs less than a frame, so these are coarser.


_LOUDEST = 2.0  # About the largest log-mel of speech at full scale.


class Vocabulary:
    """The ids of a voice's symbols and speakers."""

    def __init__(self, prepared: Mapping[str, Any]) -> None:
        self.rules = TextRules(**prepared["text_rules"])
        self.symbols = {symbol: index for index, symbol in enumerate(prepared["symbols"])}
        self.speakers = {speaker: index for index, speaker in enumerate(prepared["speakers"])}

    def readable(self, corpus: Corpus) -> Corpus:
        """Leave out what the voice has no embedding for, as when clips were added to a corpus."""
        problems = {}
        theirs = {clip.utterance.speaker for clip in corpus.clips.values()}
        # A voice of one speaker takes a corpus of strangers, or a renamed folder, for its own.
        lone = len(self.speakers) == 1 and theirs.isdisjoint(self.speakers)
        for name, clip in corpus.clips.items():
            utterance, remedy = clip.utterance, "To learn it, fine-tune a new run with init_from"
            if unknown := unknown_symbols(all_symbols(utterance.text, self.rules), self.symbols):
                problems[name] = utterance.problem(
                    f"has {format_symbols(unknown)}, new to this voice", remedy
                )
            elif utterance.speaker not in self.speakers and not lone:
                cause = (
                    f"has the speaker `{utterance.speaker}`, not one of {', '.join(self.speakers)}"
                )
                problems[name] = utterance.problem(cause, remedy)
        report_excluded(problems)
        clips = {name: clip for name, clip in corpus.clips.items() if name not in problems}
        return Corpus(require_clips(clips, problems), corpus.excluded | problems)

    def item(self, symbols: Sequence[str], speaker: str) -> dict[str, Any]:
        return {
            "text": torch.tensor([self.symbols[symbol] for symbol in symbols]),
            "speaker": torch.tensor(self.speakers[speaker] if len(self.speakers) > 1 else 0),
        }


@dataclass(frozen=True)
class ClipItems:
    clips: Sequence[Clip]
    vocabulary: Vocabulary
    training: bool

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Item:
        clip, vocabulary = self.clips[index], self.vocabulary
        utterance = clip.utterance
        symbols = vocabulary.rules.symbols(utterance.text, training=self.training)
        return {
            "id": utterance.name,
            **vocabulary.item(symbols, utterance.speaker),
            "mel": torch.from_numpy(clip.mel()),
            "utterance": utterance,
        }


def pad_to_buckets(items: Sequence[Item]) -> Batch:
    """Give a corpus few shapes: kernels are chosen, and memory is laid out, anew for each one."""
    batch = pad_collate(items)
    frames, symbols = batch["mel"].shape[1], batch["text"].shape[1]
    return batch | {
        "mel": functional.pad(batch["mel"], (0, 0, 0, bucket(frames) - frames)),
        "text": functional.pad(batch["text"], (0, bucket(symbols, _SYMBOL_BITS) - symbols)),
    }


def mel_statistics(mels: Iterable[NDArray[np.float32]]) -> dict[str, Any]:
    """Return each bin's mean, and one spread for all: an empty top band would have none."""
    count, total, squares = 0, np.zeros(1), np.zeros(1)
    for mel in mels:
        wide = mel.astype(np.float64)
        count, total, squares = count + len(mel), total + wide.sum(0), squares + (wide**2).sum(0)
    mean = total / count
    variance = (squares / count - mean**2).mean()
    return {"mean": mean.tolist(), "std": math.sqrt(max(variance, 1e-4))}


class MelScaler(nn.Module):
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

    def as_image(self, mel: Tensor) -> Tensor:
        """Map a normalised mel to about 0 for silence and 1 for full scale."""
        span = _LOUDEST - self._silence
        return torch.add((self.mean - self._silence) / span, mel, alpha=self.std / span)
