"""Telling the user what was made of their corpus."""

import logging
from collections.abc import Sequence

from ampkit.audio.world import FRAMES_PER_SECOND
from ampkit.recipes.mdn_svs.source import SongSource
from ampkit.recipes.mdn_svs.voice import Voice
from ampkit.report.console import report_excluded, report_warnings
from ampkit.singing.dataset import Phrase

log = logging.getLogger(__name__)

_NAMED = 12


def report_corpus(corpus: SongSource) -> None:
    report_warnings(corpus.warnings)
    report_excluded(corpus.excluded)


def report_songs(split: str, source: SongSource, phrases: Sequence[Phrase], voice: Voice) -> None:
    """Give a split's size, and name the phonemes that the model has no way to sing."""
    minutes = sum(len(phrase.frames) for phrase in phrases) / FRAMES_PER_SECOND / 60
    names = list(dict.fromkeys(phrase.song for phrase in phrases))
    listed = f": {', '.join(names)}" if len(names) <= _NAMED else ""
    log.info("Songs in %s: %d, with %.1f minutes of phrases%s.", split, len(names), minutes, listed)
    holders = {phoneme: name for name in reversed(names) for phoneme in source.phonemes(name)}
    flags = [question for question in voice.spec.questions if not question.numeric]
    for phoneme, name in sorted(holders.items()):
        if phoneme not in voice.repertoire.phonemes:
            message = "Phoneme `%s` of %s was in no training song, so it will be sung badly."
            log.warning(message, phoneme, name)
        elif not any(question.answer(f"x@x^x-{phoneme}+x=x") for question in flags):
            message = "No question asks about phoneme `%s`. Add one to features.questions."
            log.warning(message, phoneme)
