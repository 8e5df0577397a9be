"""Clips as items and batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from ampkit.data.clips import Batch, Item, bucket, pad_collate
from ampkit.report.problems import report_excluded
from ampkit.speech.corpus import Clip, Corpus, check_any
from ampkit.speech.text import TextRules, all_symbols, show, unknown_symbols

_SYMBOL_BITS = 3  # Of their buckets. A symbol costs less than a frame, so these are coarser.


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
            said, remedy = clip.utterance, "To learn it, fine-tune a new run with init_from"
            if unknown := unknown_symbols(all_symbols(said.text, self.rules), self.symbols):
                problems[name] = said.problem(f"has {show(unknown)}, new to this voice", remedy)
            elif said.speaker not in self.speakers and not lone:
                cause = f"has the speaker `{said.speaker}`, not one of {', '.join(self.speakers)}"
                problems[name] = said.problem(cause, remedy)
        report_excluded(problems)
        clips = {name: clip for name, clip in corpus.clips.items() if name not in problems}
        return Corpus(check_any(clips, problems), corpus.excluded | problems)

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
        said = clip.utterance
        symbols = vocabulary.rules.symbols(said.text, training=self.training)
        return {
            "id": said.name,
            **vocabulary.item(symbols, said.speaker),
            "mel": torch.from_numpy(clip.mel()),
            "utterance": said,
        }


def pad_to_buckets(items: Sequence[Item]) -> Batch:
    """Give a corpus few shapes: kernels are chosen, and memory is laid out, anew for each one."""
    batch = pad_collate(items)
    frames, symbols = batch["mel"].shape[1], batch["text"].shape[1]
    return batch | {
        "mel": functional.pad(batch["mel"], (0, 0, 0, bucket(frames) - frames)),
        "text": functional.pad(batch["text"], (0, bucket(symbols, _SYMBOL_BITS) - symbols)),
    }
