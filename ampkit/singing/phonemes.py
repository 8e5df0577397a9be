"""Classifying phonemes by their names, in any language."""

from collections.abc import Collection, Sequence

UNDEFINED = "xx"
REST = "pau"
SILENCES = frozenset(
    spell(name) for name in (REST, "sil", "sp", "rest") for spell in (str, str.upper, str.title)
)
# Breaths and closures: singers and labellers add them freely, and they end a syllable.
BREAKS = frozenset({"br", "AP", "cl"})
DEVOICED = frozenset("AIUEO")
_VOWEL_LETTERS = frozenset("aeiouàáâãäåæèéêëìíîïòóôõöøùúûüœɐɑɒɔəɚɛɜɝɤɨɪɯʉʊʌʏ")


def is_vowel(phoneme: str) -> bool:
    """Tell whether a phoneme can carry a note. Japanese `N` can."""
    if phoneme in BREAKS:
        return False
    return phoneme == "N" or phoneme[0].lower() in _VOWEL_LETTERS


def vowels_among(phonemes: Collection[str]) -> set[str]:
    """Return the vowels of a phoneme set.

    A set with vowels such as `AA` or `eo` is not Japanese, so its `N` is a consonant.
    """
    vowels = set(filter(is_vowel, phonemes))
    return vowels - {"N"} if sum(len(vowel) > 1 for vowel in vowels) > 1 else vowels


def phoneme_class(phoneme: str) -> str:
    """Return the class letter of a full-context label."""
    if phoneme in SILENCES:
        return "s" if phoneme == "sil" else "p"
    if phoneme in BREAKS:
        return "b"
    return "v" if is_vowel(phoneme) else "c"


def split_syllables(phonemes: Sequence[str], nuclei: Collection[int]) -> list[range]:
    """Group indices around each nucleus. A consonant opens the next syllable, if there is one."""
    starts = [0]
    for index in sorted(nuclei)[:-1]:
        start = index + 1
        while phonemes[start] in BREAKS:
            start += 1
        starts.append(start)
    return [range(a, b) for a, b in zip(starts, [*starts[1:], len(phonemes)], strict=True)]
