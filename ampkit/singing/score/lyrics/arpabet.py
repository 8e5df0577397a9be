"""ARPAbet, as CMUdict writes it and as a voice may: in lower case, with no stress, with `ax`."""

from collections.abc import Collection, Sequence

_VOWELS = frozenset(
    {"AA", "AE", "AH", "AO", "AW", "AY", "EH", "ER", "EY", "IH", "IY", "OW", "OY", "UH", "UW"}
)
_REDUCED = {"AH0": "AX", "ER0": "AXR"}  # Names that many voices have for unstressed vowels.
_UNREDUCED = {name: vowel for vowel, name in _REDUCED.items()}
_SHARED = frozenset({"AE", "AO", "ER"})  # Pinyin or romanised Korean has these too.


def base(phoneme: str) -> str:
    """Return a phoneme in capitals and without its stress."""
    return phoneme.upper().rstrip("012")


def is_vowel(phoneme: str) -> bool:
    return base(phoneme) in _VOWELS or base(phoneme) in _UNREDUCED


def has_stress(phonemes: Sequence[str]) -> bool:
    """Tell whether phonemes are written as CMUdict writes them."""
    return any(name[:-1] in _VOWELS and name[-1] in "012" for name in phonemes)


def is_arpabet(vowels: Collection[str]) -> bool:
    """Tell whether a voice with these vowels sings English in ARPAbet."""
    english = [name for name in vowels if is_vowel(name)]
    return 2 * len(english) >= len(vowels) and not _SHARED.issuperset(map(base, english))


def cmudict_form(phonemes: Sequence[str]) -> list[str]:
    return [_UNREDUCED.get(name.upper(), name.upper()) for name in phonemes]


class Notation:
    """The way that one voice writes ARPAbet."""

    def __init__(self, known: Collection[str]) -> None:
        self._known = known
        self._capitals = any(name.isupper() for name in known if is_vowel(name))

    def fit(self, phonemes: Sequence[str]) -> list[str]:
        """Write phonemes as the voice does. One that it lacks only loses its stress."""
        if all(name in self._known for name in phonemes):
            return list(phonemes)
        return [self._fit(name) for name in cmudict_form(phonemes)]

    def _fit(self, phoneme: str) -> str:
        bare = base(phoneme)
        forms = [bare, phoneme, _REDUCED.get(phoneme, bare), *(bare + x for x in ("", *"120"))]
        bare, *forms = forms if self._capitals else [form.lower() for form in forms]
        return next((form for form in forms if form in self._known), bare)
