"""Telling the user what was made of their corpus."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence

from ampkit.audio.world import FRAMES_PER_SECOND
from ampkit.singing.corpus import Corpus, Song
from ampkit.singing.phonemes import UNDEFINED
from ampkit.singing.questions import Question

log = logging.getLogger(__name__)

_NAMED = 12


def report_corpus(corpus: Corpus) -> None:
    for problem in corpus.repairs:
        log.info("Repaired: %s", problem)
    for name, problem in sorted(corpus.excluded.items()):
        log.warning("Excluded %s: %s", name, problem)


def report_songs(
    split: str, songs: Sequence[Song], questions: Sequence[Question], trained: Collection[str]
) -> None:
    """Give a split's size, and name the phonemes that the model has no way to sing."""
    minutes = sum(len(p) for song in songs for p in song.phrases) / FRAMES_PER_SECOND / 60
    names = [song.files.name for song in songs]
    listed = f": {', '.join(names)}" if len(names) <= _NAMED else ""
    log.info("Songs in %s: %d, with %.1f minutes of phrases%s.", split, len(songs), minutes, listed)
    holders = defaultdict(list)
    for song in songs:
        for phoneme in {label.phoneme for label in song.labels} - {UNDEFINED}:
            holders[phoneme].append(song.files.name)
    for phoneme, found in sorted(holders.items()):
        if phoneme not in trained:
            message = "Phoneme `%s` of %s was in no training song, so it will be sung badly."
            log.warning(message, phoneme, found[0])
        elif not any(q.answer(f"x@x^x-{phoneme}+x=x") for q in questions if not q.numeric):
            message = "No question asks about phoneme `%s`. Add one to features.questions."
            log.warning(message, phoneme)
