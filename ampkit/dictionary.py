"""English pronunciations from CMUdict, for speech and for singing."""

import functools
import importlib.metadata
from collections import defaultdict
from pathlib import Path


def pronounce(word: str) -> list[str] | None:
    """Return a lower-case word's ARPAbet phonemes, with stress, if the dictionary has it."""
    return next(iter(entries().get(word, [])), None)


@functools.cache
def entries() -> dict[str, list[list[str]]]:
    """Return each word's pronunciations, the usual one first."""
    # The dictionary is under a BSD licence, and the code of the package that brings it is under the
    # GPL. So only its data file is read.
    path = importlib.metadata.distribution("cmudict").locate_file("cmudict/data/cmudict.dict")
    found = defaultdict(list)
    for line in Path(str(path)).read_text(encoding="utf-8").splitlines():
        word, *phonemes = line.partition(" #")[0].split()
        found[word.partition("(")[0]].append(phonemes)
    return dict(found)
