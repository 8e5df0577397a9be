"""A voice's symbols and speakers: their ids, and how they carry over to a fine-tuned voice."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ampkit.data.index import remembered
from ampkit.errors import UsageError, some_of
from ampkit.report.console import report_excluded
from ampkit.speech.corpus.clips import Clip, Corpus, require_clips
from ampkit.speech.text.fitting import fit_text
from ampkit.speech.text.symbols import HANGUL, TextRules, format_symbols, unknown_symbols

log = logging.getLogger(__name__)


class Vocabulary:
    """The text rules of a voice, and the ids of its symbols and speakers."""

    def __init__(self, prepared: Mapping[str, Any]) -> None:
        self.rules = TextRules(**rules_implied_by(prepared["symbols"]) | prepared["text_rules"])
        self.symbols = {symbol: index for index, symbol in enumerate(prepared["symbols"])}
        self.speakers = {speaker: index for index, speaker in enumerate(prepared["speakers"])}
        # The mean over the training set.
        self.frames_per_symbol: float = prepared["frames_per_symbol"]
        self._prepared = prepared

    def encode(self, symbols: Sequence[str], speaker: str | None) -> dict[str, Any]:
        """Return the ids of a text and of its speaker, as a model's input."""
        return {
            "text": torch.tensor([self.symbols[symbol] for symbol in symbols]),
            "speaker": torch.tensor(self.speakers[speaker] if len(self.speakers) > 1 else 0),
        }

    def tokenize(self, texts: Mapping[str, str]) -> dict[str, list[list[str]]]:
        """Split each of a user's texts into sentences of symbols, or raise for all the bad ones.

        The keys say where each text is from, for messages.
        """
        longest, sentences, errors = self._prepared["longest_text"], {}, []
        for key, text in texts.items():
            try:
                sentences[key] = fit_text(text, self.rules, self.symbols, key).sentences(longest)
            except UsageError as error:
                errors.append(str(error))
        if errors:
            raise UsageError("\n".join(errors))
        return sentences

    def normalize(self, text: str) -> str:
        """Return the words that `tokenize` would turn into symbols."""
        return str(fit_text(text, self.rules, self.symbols, "text"))

    def filter(self, corpus: Corpus, cache: Path) -> Corpus:
        """Exclude clips with an unknown symbol or speaker, such as ones added since training."""
        problems, remedy = {}, "To learn it, fine-tune a new run with init_from"
        speakers = {clip.utterance.speaker for clip in corpus.clips.values()}
        # A single-speaker voice accepts any speaker name if the corpus lacks its own, as after a
        # folder is renamed.
        any_speaker = len(self.speakers) == 1 and speakers.isdisjoint(self.speakers)
        unknown = self._unknown([clip.utterance.text for clip in corpus.clips.values()], cache)
        for name, clip in corpus.clips.items():
            line = clip.utterance
            if line.text in unknown:
                cause = f"has {format_symbols(unknown[line.text])}, new to this voice"
                problems[name] = line.problem(cause, remedy)
            elif line.speaker not in self.speakers and not any_speaker:
                cause = f"has the speaker `{line.speaker}`, not one of {some_of([*self.speakers])}"
                problems[name] = line.problem(cause, remedy)
        report_excluded(problems)
        clips = {name: clip for name, clip in corpus.clips.items() if name not in problems}
        require_clips(clips, problems)
        return Corpus(clips, corpus.excluded | problems)

    def _unknown(self, texts: Sequence[str], cache: Path) -> dict[str, list[str]]:
        """Return the texts that have unknown symbols. Normalising them all is slow."""

        def find() -> dict[str, list[str]]:
            found = {text: unknown_symbols(text, self.rules, self.symbols) for text in texts}
            return {text: symbols for text, symbols in found.items() if symbols}

        return remembered(cache, "", ["symbols", asdict(self.rules), self.symbols, texts], find)


def rules_implied_by(symbols: Sequence[str]) -> dict[str, bool]:
    """Return the text rules that suit a voice which has learned these symbols.

    A voice of the first release learned whole Hangul syllables, and braces as punctuation.
    """
    return {"jamo": not any(map(HANGUL.fullmatch, symbols)), "braces": "{" not in symbols}


def build_vocabulary(
    corpus: Corpus, train: Sequence[Clip], rules: TextRules, inherited_symbols: Iterable[str]
) -> dict[str, Any]:
    """Return the entries of `prepared` that name the symbols and speakers, and log a summary."""
    symbols = {x for clip in train for x in rules.symbols(clip.utterance.text, training=True)}
    # Fine-tuning keeps the old symbols, since a small corpus may lack a rare letter.
    symbols.update(inherited_symbols)
    for name, clip in corpus.clips.items():
        untrained = unknown_symbols(clip.utterance.text, rules, symbols)
        if untrained:
            symbols.update(untrained)
            cause = f"has {format_symbols(untrained)}, which no training clip has"
            log.warning("%s: %s", name, clip.utterance.problem(cause, "Add clips that have it"))
    log.info("Symbols: %d, read as %s.", len(symbols), _describe(rules))
    speakers = Counter(clip.utterance.speaker for clip in corpus.clips.values())
    if len(speakers) > 1:
        counts = [f"{speaker} ({count} clips)" for speaker, count in sorted(speakers.items())]
        log.info("Speakers: %s.", some_of(counts))
    for speaker in sorted(speakers.keys() - {clip.utterance.speaker for clip in train}):
        log.warning("Speaker %s has no clip in training. Add clips, or set data.valid.", speaker)
    return {"text_rules": asdict(rules), "symbols": sorted(symbols), "speakers": sorted(speakers)}


def transfer_weights(
    old: Mapping[str, Tensor],
    new: Mapping[str, Tensor],
    vocabularies: tuple[Vocabulary, Vocabulary],
    embeddings: tuple[str, str],
) -> None:
    """Copy every tensor that fits from state dict `old` into `new`, and log what was left out.

    Args:
        old: The pretrained model's state dict.
        new: The new model's state dict, which is changed in place.
        vocabularies: The old and the new model's vocabulary.
        embeddings: The keys of the symbol and the speaker embedding. Their rows are matched by
            name, and not by position.
    """
    before, after = vocabularies
    symbols, speakers = embeddings
    shared = (new.keys() & old.keys()) - set(embeddings)
    loaded = {name for name in shared if old[name].shape == new[name].shape}
    for name in loaded:
        new[name].copy_(old[name])
    if old[symbols].shape[1] == new[symbols].shape[1]:
        loaded.update(embeddings)
        # A new speaker starts from the mean of the old ones, which the decoder can already use.
        new[speakers][:] = old[speakers].mean(dim=0)
        for name in before.symbols.keys() & after.symbols.keys():
            new[symbols][after.symbols[name]] = old[symbols][before.symbols[name]]
        for name in before.speakers.keys() & after.speakers.keys():
            new[speakers][after.speakers[name]] = old[speakers][before.speakers[name]]
    dropped_speakers = [x for x in before.speakers if x not in after.speakers]
    not_loaded = {
        "new symbols": format_symbols(x for x in after.symbols if x not in before.symbols),
        "new speakers": ", ".join(x for x in after.speakers if x not in before.speakers),
        "speakers that this corpus lacks": ", ".join(dropped_speakers),
        "layers that are new or of another shape": _layer_names(new.keys() - loaded),
        "layers that this model lacks": _layer_names(old.keys() - new.keys()),
    }
    log.info("init_from: loaded %d of %d tensors.", len(loaded), len(new))
    for kind, names in not_loaded.items():
        if names:
            log.warning("Not loaded, %s: %s.", kind, names)


def _describe(rules: TextRules) -> str:
    if rules.espeak:
        return f"espeak-ng's phonemes for {rules.espeak}"
    if rules.phonemes:
        return "English phonemes (features.phonemes=false would keep the letters)"
    if rules.english:
        return "English, with numbers in words (features.english=false turns that off)"
    return "written (features.english=true would put numbers in English words)"


def _layer_names(keys: set[str]) -> str:
    return ", ".join(sorted({".".join(key.split(".")[:2]) for key in keys}))
