"""What a run learns from its corpus before training: the vocabulary, the split and statistics."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ampkit.recipes.tacotron2.config import SpeechConfig
from ampkit.recipes.tacotron2.source import load_corpus, split_clips, symbol_counts, text_rules
from ampkit.report.console import report_warnings
from ampkit.speech.corpus.clips import Clip
from ampkit.speech.dataset import mel_statistics
from ampkit.speech.text.english import pronounce
from ampkit.speech.text.symbols import TextRules, all_symbols, format_symbols, unknown_symbols

log = logging.getLogger(__name__)


def prepare(config: SpeechConfig, inherited: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """`inherited` is what was prepared for a voice that this run fine-tunes."""
    if config.features.phonemes:
        pronounce("")  # A missing dictionary should not wait for the analysis.
    corpus = load_corpus(config)
    clips = corpus.clips
    sides = split_clips(corpus, config, {})
    train = [clips[name] for name in sides["train"]]
    rules = text_rules(corpus, config.features)
    report_warnings([*corpus.warnings, *symbol_counts(corpus, rules)[1]])
    trained = {x for clip in train for x in rules.symbols(clip.utterance.text, training=True)}
    # Fine-tuning keeps the old symbols: a small corpus may well lack a rare letter.
    trained.update(inherited["symbols"] if inherited else [])
    symbols = trained | _untrained(clips, rules, trained)
    speakers = Counter(clip.utterance.speaker for clip in clips.values())
    log.info("Symbols: %d, read as %s.", len(symbols), _describe(rules))
    if len(speakers) > 1:
        log.info(
            "Speakers: %s.", ", ".join(f"{x} ({n} clips)" for x, n in sorted(speakers.items()))
        )
    for speaker in sorted(speakers.keys() - {clip.utterance.speaker for clip in train}):
        log.warning("Speaker %s has no clip in training. Add clips, or set data.valid.", speaker)
    lengths = [len(rules.symbols(clip.utterance.text)) for clip in train]
    return {
        "text_rules": asdict(rules),
        "symbols": sorted(symbols),
        "speakers": sorted(speakers),
        "held_out": {name: side == "valid" for side in sides for name in sides[side]},
        "frames_per_symbol": sum(clip.frames for clip in train) / sum(lengths),
        "longest_text": max(*lengths, inherited["longest_text"] if inherited else 0),
        "mel": inherited["mel"] if inherited else mel_statistics(clip.mel() for clip in train),
    }


def _describe(rules: TextRules) -> str:
    if rules.phonemes:
        return "English phonemes"
    if rules.english:
        return "English, with numbers in words (features.english=false turns that off)"
    return "written (features.english=true would put numbers in English words)"


def _untrained(clips: Mapping[str, Clip], rules: TextRules, trained: set[str]) -> set[str]:
    found: set[str] = set()
    for name, clip in clips.items():
        if unknown := unknown_symbols(all_symbols(clip.utterance.text, rules), trained | found):
            found.update(unknown)
            cause = f"has {format_symbols(unknown)}, which no training clip has"
            log.warning("%s: %s", name, clip.utterance.problem(cause, "Add clips that have it"))
    return found
