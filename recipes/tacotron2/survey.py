"""A speech corpus as `ampkit-check` shows it."""

from collections import defaultdict

from ampkit.data.stats import CorpusReport
from ampkit.recipes.tacotron2.config import SpeechConfig
from ampkit.recipes.tacotron2.source import (
    analysis_of,
    load_corpus,
    split_clips,
    symbol_counts,
    text_rules,
)

_PITCHED_CLIPS = 100  # Training has no use for pitch, so it is taken from a sample alone.
_MOST_SPEAKERS = 8  # That are drawn apart.


def survey(config: SpeechConfig) -> CorpusReport:
    corpus = load_corpus(config, lambda _: None)
    split_clips(corpus, config, {})
    counts, rare = symbol_counts(corpus, text_rules(corpus, config.features))
    pace = analysis_of(config).preset.frames_per_second
    seconds = {name: clip.frames / pace for name, clip in corpus.clips.items()}
    clips = list(corpus.clips.values())
    few = len({clip.utterance.speaker for clip in clips}) <= _MOST_SPEAKERS
    pitches: dict[str, list[float]] = defaultdict(list)
    for clip in clips[:: len(clips) // _PITCHED_CLIPS + 1]:
        f0 = clip.pitch()
        pitches[clip.utterance.speaker if few else "All speakers"] += f0[f0 > 0].tolist()
    return CorpusReport(
        "clip", corpus.excluded, [*corpus.warnings, *rare], seconds, pitches, counts
    )
