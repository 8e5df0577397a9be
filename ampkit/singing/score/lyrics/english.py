"""Pronouncing English words as songs write them, with as many syllables as they have notes."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ampkit import dictionary
from ampkit.singing.score.lyrics.arpabet import base, cmudict_form, is_vowel
from ampkit.singing.score.lyrics.tables import Table, variants
from ampkit.singing.score.lyrics.words import APOSTROPHES, PUNCTUATION

_LONGEST_WORD = 60  # In characters. It bounds the search for a word's parts.
_SHORTEST_PART = 3  # CMUdict has most pairs of letters, as names or abbreviations.
# Contractions of verse that CMUdict lacks, and that no rule gives.
_POETIC = {
    "o'er": "AO1 R",
    "e'er": "EH1 R",
    "e'en": "IY1 N",
    "ta'en": "T EY1 N",
    "th'": "DH",
    "howe'er": "HH AW2 EH1 R",
    "whate'er": "W AH2 T EH1 R",
    "whene'er": "W EH2 N EH1 R",
    "where'er": "W EH2 R EH1 R",
}
_CALLS = {"ooh": "oo+h*", "oh": "oh+", "ah": "a+h+", "mm": "mm+"}  # Written at any length.
_ENDINGS = {
    "s": "Z",
    "'s": "Z",
    "es": "Z",
    "ed": "D",
    "'d": "D",
    "'ll": "L",
    "eth": "IH0 TH",
    "est": "IH0 S T",
    "'st": "S T",
    "ing": "IH0 NG",
    "er": "ER0",
    "ly": "L IY0",
    "ful": "F AH0 L",
    "less": "L AH0 S",
    "ness": "N AH0 S",
}
_SIBILANTS = ("S", "Z", "SH", "ZH", "CH", "JH")
_VOICELESS = ("P", "T", "K", "F", "TH", "S", "SH", "CH")
# Common words with two readings, between which only the meaning decides.
_HETERONYMS = re.compile("(bass|bow|close|dove|lead|live|read|sow|tear|use|wind|wound)s?")

_BUILT = "Such a word is not in the dictionary, and is sung from its parts. A table can correct it"
_AMBIGUOUS = "Such a word has two readings, and the first is sung. Choose one like live[l ih v]"


@dataclass(frozen=True)
class Reading:
    """One way to pronounce a word, in CMUdict's notation."""

    phonemes: list[str]
    doubt: str = ""  # What to tell the user, if the reading may be wrong.
    contracted: bool = False  # Whether an apostrophe stands for one of its vowels.

    @property
    def syllables(self) -> int:
        return sum(map(is_vowel, self.phonemes))


def plain_word(text: str) -> str:
    """Write a word as the dictionary would: in lower case, with no accents or punctuation."""
    letters = unicodedata.normalize("NFKD", text.translate(APOSTROPHES).lower())
    return "".join(x for x in letters if not unicodedata.combining(x)).strip(PUNCTUATION)


class English:
    """The words of a user's table, and then those of CMUdict."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def pronounce(self, syllables: Sequence[str], notes: int) -> Reading | None:
        """Read a word that is written in `syllables`, and has `notes` notes for them."""
        if sum(map(len, syllables)) > _LONGEST_WORD:
            return None
        parts = [plain_word(syllable) for syllable in syllables]
        reading = self._word(parts, notes) or self._compound(parts)
        if reading and _HETERONYMS.fullmatch("".join(parts)) and "".join(parts) not in self._table:
            return replace(reading, doubt=_AMBIGUOUS)
        return reading

    def _word(self, parts: Sequence[str], notes: int) -> Reading | None:
        word = "".join(parts)
        if word not in self._table:
            word = next((name for name, form in _CALLS.items() if re.fullmatch(form, word)), word)
        readings = self._spelled(word) or self._spelled("-".join(parts))
        readings = readings or self._spelled(word.replace("-", "")) or self._inflected(word)
        if not readings:
            return None
        reading = min(readings, key=lambda x: (x.syllables != notes, x.syllables != len(parts)))
        phonemes = reading.phonemes
        if reading.syllables < len(parts) and word.endswith("ed"):
            phonemes = _sound_ed(phonemes)
        if reading.contracted or len(parts) > 1:
            phonemes = _shorten(phonemes, notes)
        return replace(reading, phonemes=phonemes)

    def _compound(self, parts: Sequence[str]) -> Reading | None:
        """Read "la-la-la" or "day-star" as the words that it is made of."""
        # A hyphen inside a syllable, as in "star-span" "gled", is between two words.
        words = [word.split("|") for word in re.split("[-–—]+", "|".join(parts))]
        if len(words) > 1:
            return self._joined(words, "")
        if len(parts) > 1 and len(set(parts)) == 1:
            return self._joined([[part] for part in parts], "")
        for cut in range(1, len(parts)):
            halves = [parts[:cut], parts[cut:]]
            if all(len("".join(half)) >= _SHORTEST_PART for half in halves):
                reading = self._joined(halves, _BUILT)
                if reading and reading.syllables == len(parts):
                    return reading
        return None

    def _joined(self, words: Sequence[Sequence[str]], doubt: str) -> Reading | None:
        phonemes = []
        for word in words:
            reading = self._word(word, len(word))
            if reading is None:
                return None
            phonemes += reading.phonemes
            doubt = doubt or reading.doubt
        return Reading(phonemes, doubt)

    def _spelled(self, word: str) -> list[Reading]:
        """Look a word up, allowing for quotation marks and for letters left out."""
        found = self._entries(word)
        if not found and word.endswith("in'"):
            found = [[*x[:-1], "N"] for x in self._entries(word[:-1] + "g") if x[-1] == "NG"]
        for form in (word.rstrip("'"), word.strip("'")):
            found = found or self._entries(form.strip(PUNCTUATION))
        if found or "'" not in word or word.endswith("'s") or len(word) <= _SHORTEST_PART:
            return [Reading(phonemes) for phonemes in found]
        for letter in "eoiau":
            found = found or self._entries(word.replace("'", letter, 1).replace("'", "e"))
        return [Reading(phonemes, contracted=True) for phonemes in found]

    def _inflected(self, word: str) -> list[Reading]:
        """Read a word such as "reigneth" as a stem and a regular ending."""
        word = re.sub("in'$", "ing", word)
        for ending, sounds in _ENDINGS.items():
            if not word.endswith(ending) or len(word) - len(ending) < _SHORTEST_PART:
                continue
            for stem in _stems(word.removesuffix(ending), ending):
                readings = self._spelled(stem)
                if readings:
                    return [
                        replace(x, phonemes=_inflect(x.phonemes, sounds.split()), doubt=_BUILT)
                        for x in readings
                    ]
        return []

    def _entries(self, word: str) -> list[list[str]]:
        found = variants(self._table, word)
        if not found and word in _POETIC:
            return [_POETIC[word].split()]
        if not found:
            return dictionary.entries().get(word, [])
        return [cmudict_form(phonemes) for phonemes in found]


def _stems(start: str, ending: str) -> Iterator[str]:
    """Yield the spellings that `start` may have without its ending, the likeliest first."""
    if ending[0] in "ei'" and ending != "'s":
        # A single consonant after a single vowel has lost an e, or it would have been doubled.
        if re.search("(?<![aeiou])[aeiou][^aeiouwxy]$", start):
            yield start + "e"
        if re.search(r"([^aeioulsf])\1$", start):
            yield start[:-1]
        yield from (start, start + "e")
    else:
        yield start
    if start.endswith("i"):
        yield start[:-1] + "y"


def _inflect(stem: list[str], ending: list[str]) -> list[str]:
    last = stem[-1]
    if (ending == ["Z"] and last in _SIBILANTS) or (ending == ["D"] and last in ("T", "D")):
        return [*stem, "IH0", *ending]
    if last in _VOICELESS and ending in (["Z"], ["D"]):
        return [*stem, "S" if ending == ["Z"] else "T"]
    return stem + ending


def _sound_ed(phonemes: list[str]) -> list[str]:
    """Give "-ed" a syllable of its own, as in "bless-ed"."""
    if len(phonemes) > 1 and phonemes[-1] in ("T", "D") and phonemes[-2] not in ("IH0", "AH0"):
        return [*phonemes[:-1], "IH0", "D"]
    return phonemes


def _shorten(phonemes: list[str], syllables: int) -> list[str]:
    """Drop unstressed vowels as singers do, in "mem-'ry" or "glo-rious", down to `syllables`."""
    result = list(phonemes)
    for i in range(1, len(result)):
        if sum(map(is_vowel, result)) <= syllables:
            break
        before, after = result[i - 1], "".join(result[i + 1 : i + 2])
        if result[i] == "ER0" and (is_vowel(before) or is_vowel(after)):
            result[i] = "R"
        elif result[i] == "IY0" and is_vowel(after):
            result[i] = "Y"
        elif result[i] in ("AH0", "IH0") and base(after) in ("L", "N", "R"):
            result[i] = "" if any(map(is_vowel, result[:i])) else result[i]
    return [name for name in result if name]
