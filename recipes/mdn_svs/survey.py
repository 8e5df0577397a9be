"""A singing corpus as `ampkit-check` shows it."""

from pathlib import Path

import numpy as np

from ampkit.audio.world import FRAMES_PER_SECOND
from ampkit.data.stats import CorpusReport
from ampkit.recipes.mdn_svs.config import SingingConfig
from ampkit.recipes.mdn_svs.source import LONGEST_PHRASE, given_questions, load_source, split_songs
from ampkit.singing.features.questions import default_questions, parse_questions
from ampkit.singing.score.lyrics import read_table

_EVERY = 4  # Frames, of which one is drawn.


def survey(config: SingingConfig) -> CorpusReport:
    features, encoding = config.features, config.data.encoding
    table = read_table(Path(features.table), encoding) if features.table else {}
    _, questions, odd = (
        given_questions(Path(features.questions), encoding) if features.questions else ("", [], [])
    )
    source = load_source(config, features.sample_rate, questions, table)
    split_songs(source, config, {})
    questions = questions or parse_questions(default_questions([]), Path("default questions"))
    seconds, sung, written = dict.fromkeys(source.names, 0.0), [], []
    for name in source.names:
        for phrase in source.phrases(name, questions, LONGEST_PHRASE):
            seconds[name] += len(phrase.frames) / FRAMES_PER_SECOND
            f0, labels = phrase.streams().f0, phrase.labels
            voiced = np.flatnonzero(labels.in_note(phrase.frames) & (f0 > 0))[::_EVERY]
            sung += f0[voiced].tolist()
            written += np.exp(labels.written_log_f0(phrase.frames)[voiced]).tolist()
    pitches = {"Sung": sung, "Written, once repaired": written}
    warnings = [*odd, *source.warnings]
    return CorpusReport("song", source.excluded, warnings, seconds, pitches, source.phoneme_counts)
