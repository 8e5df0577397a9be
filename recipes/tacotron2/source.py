"""The corpus that a config names, and the rules by which its text is read."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ampkit.audio.mel import PRESETS
from ampkit.data.cache import cache_root, once_a_run, usable_cores
from ampkit.data.split import HashSplit
from ampkit.data.stats import count_symbols
from ampkit.errors import Problem
from ampkit.recipes.tacotron2.config import FeatureConfig, SpeechConfig
from ampkit.report.console import report_excluded
from ampkit.speech.corpus.clips import Analysis, Corpus, read_corpus
from ampkit.speech.corpus.demo import demo_corpus
from ampkit.speech.corpus.discovery import list_corpus
from ampkit.speech.text.english import looks_english
from ampkit.speech.text.symbols import END, TextRules, format_symbols

# By the name without its folder, so that a sentence is held out for all who read it, or for none.
_SPLIT = HashSplit(0.04, ticket=lambda name: name.rpartition("/")[2])


def analysis_of(config: SpeechConfig) -> Analysis:
    return Analysis(PRESETS[config.features.mel], config.features.trim_db)


@once_a_run
def load_corpus(
    config: SpeechConfig, report: Callable[[Mapping[str, Problem]], None] = report_excluded
) -> Corpus:
    data, cache = config.data, cache_root(config.data.cache)
    listing = list_corpus(
        Path(data.root) if data.root else demo_corpus(cache),
        None if data.format == "auto" else data.format,
        data.encoding,
        Path(data.audio) if data.audio else None,
    )
    return read_corpus(
        listing,
        analysis_of(config),
        cache=cache,
        exclude=data.exclude,
        max_seconds=data.max_seconds,
        workers=data.prepare_workers or usable_cores(),
        report=report,
    )


def split_clips(
    corpus: Corpus, config: SpeechConfig, held_out: Mapping[str, bool]
) -> dict[str, list[str]]:
    """Divide the clips. Those that `held_out` knows, from the start of the run, keep their side."""
    data, recordings = config.data, corpus.recordings()
    # The demo corpus repeats some sentences, and the user can do nothing about that.
    return _SPLIT.divide(
        recordings, corpus.excluded, data.valid, held_out, name_copies=bool(data.root)
    )


def text_rules(corpus: Corpus, features: FeatureConfig) -> TextRules:
    texts = [clip.utterance.text for clip in corpus.clips.values()]
    rules = TextRules(features.lowercase, True, features.phonemes, dotless_i=False)
    if features.phonemes or (
        looks_english(texts) if features.english is None else features.english
    ):
        return rules
    # In Turkish, ı is half as common as i. A few names in another language do not count.
    whole = "".join(texts)
    return replace(rules, english=False, dotless_i=10 * whole.count("ı") > whole.count("i"))


def symbol_counts(corpus: Corpus, rules: TextRules) -> tuple[Counter[str], list[Problem]]:
    """Also return where the rare ones are."""
    said = (clip.utterance for clip in corpus.clips.values())
    uses = ((x.file, x.line, (s for s in rules.symbols(x.text) if s != END)) for x in said)
    return count_symbols(uses, format_symbols)
