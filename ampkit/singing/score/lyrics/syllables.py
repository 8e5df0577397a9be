"""Dividing a word's phonemes between notes."""

import itertools
from collections.abc import Collection, Sequence

from ampkit.singing.score.lyrics.arpabet import base

# Clusters that can open a syllable, written as the consonants that may precede each last one.
_BEFORE = {
    "R": "P,B,T,D,K,G,F,TH,SH,S P,S T,S K",
    "L": "P,B,K,G,F,S,S P",
    "W": "T,D,K,G,S,S K",
    "Y": "P,B,K,G,F,V,M,HH,S P,S K",
    "P": "S",
    "T": "S",
    "K": "S",
}
_CLUSTERS = {f"{first} {last}" for last, firsts in _BEFORE.items() for first in firsts.split(",")}
_NEVER_FIRST = ("NG", "CL")  # These close a syllable even before a vowel, as in "sing-er".


def divide(phonemes: Sequence[str], vowels: Collection[str], notes: int) -> list[list[str]]:
    """Give each of at most `notes` notes a syllable. The last takes any that are left over."""
    nuclei = _nuclei(phonemes, vowels, notes)
    starts = [0]
    for before, nucleus in itertools.pairwise(nuclei[:notes]):
        starts.append(nucleus - _onset_length(phonemes[before + 1 : nucleus], vowels))
    ends = [*starts[1:], len(phonemes)]
    return [list(phonemes[start:end]) for start, end in zip(starts, ends, strict=True)]


def count_syllables(phonemes: Sequence[str], vowels: Collection[str]) -> int:
    """Count the fewest syllables that phonemes can make: a run of vowels may be a diphthong."""
    return len(_nuclei(phonemes, vowels, notes=1))


def _nuclei(phonemes: Sequence[str], vowels: Collection[str], notes: int) -> list[int]:
    """Find the vowels that open a note. If notes are short, `N` and then diphthongs get none."""
    nuclei = [i for i, name in enumerate(phonemes) if name in vowels]
    oral = [i for i in nuclei if phonemes[i] != "N"]
    if len(nuclei) > notes or len(oral) == 1:  # "m a N" is one syllable, however many notes it has.
        nuclei = oral
    glides = [i for i in reversed(nuclei[1:]) if phonemes[i - 1] in vowels]
    dropped = set(glides[: max(len(nuclei) - notes, 0)])
    return [i for i in nuclei if i not in dropped]


def _onset_length(between: Sequence[str], vowels: Collection[str]) -> int:
    """Count the phonemes between two nuclei that open the second syllable: as many as can."""
    if not between or between[-1] in vowels or base(between[-1]) in _NEVER_FIRST:
        return 0
    for length in (3, 2):
        if len(between) >= length and " ".join(map(base, between[-length:])) in _CLUSTERS:
            return length
    return 1
