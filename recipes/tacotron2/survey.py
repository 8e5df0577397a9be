"""A speech corpus as `ampkit-check` shows it."""

from collections import defaultdict

from ampkit.audio.io import read_audio
from ampkit.audio.world import MIN_SAMPLE_RATE, rough_pitch
from ampkit.data.survey import Survey
from ampkit.recipes.tacotron2.config import SpeechConfig
from ampkit.recipes.tacotron2.source import (
    LOTTERY,
    analysis_of,
    load_corpus,
    symbol_counts,
    text_rules,
)

_PITCHED_CLIPS = 100  # Training has no use for pitch, so it is taken from a sample alone.
_MOST_SPEAKERS = 8  # That are drawn apart.


def survey(config: SpeechConfig) -> Survey:
    corpus = load_corpus(config, lambda _: None)
    LOTTERY.divide(corpus.clips, corpus.excluded, config.data.valid, {})
    counts, rare = symbol_counts(corpus, text_rules(corpus, config.features))
    pace = analysis_of(config).preset.frames_per_second
    seconds = {name: clip.frames / pace for name, clip in corpus.clips.items()}
    spoken = [clip.utterance for clip in corpus.clips.values()]
    few = len({x.speaker for x in spoken}) <= _MOST_SPEAKERS
    pitches: dict[str, list[float]] = defaultdict(list)
    for said in spoken[:: len(spoken) // _PITCHED_CLIPS + 1]:
        f0 = rough_pitch(read_audio(said.audio, MIN_SAMPLE_RATE, said.span), MIN_SAMPLE_RATE)
        pitches[said.speaker if few else "All speakers"] += f0[f0 > 0].tolist()
    return Survey("clip", corpus.excluded, [*corpus.warnings, *rare], seconds, pitches, counts)
