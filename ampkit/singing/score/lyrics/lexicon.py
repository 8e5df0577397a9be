"""Finding a word's sound, in a table, as phonemes, in English, in kana or in romaji."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ampkit.singing.score.lyrics import arpabet
from ampkit.singing.score.lyrics.english import English, plain_word
from ampkit.singing.score.lyrics.kana import divide_kana, is_kana, lyric_phonemes
from ampkit.singing.score.lyrics.romaji import Romaji, is_japanese
from ampkit.singing.score.lyrics.syllables import count_syllables, divide
from ampkit.singing.score.lyrics.tables import Table, look_up
from ampkit.singing.score.lyrics.words import AS_PHONEMES, PAUSES, Word

# Among English words these are words too, although a voice may have phonemes of the same names.
_ALSO_WORDS = frozenset({"a", "i", "o", "ah", "aw", "ay", "eh", "er", "ow", "oy", "uh"})

_CROWDED = "Such a word has more syllables than notes, so a note sings several"
_STRETCHED = "Such a word has fewer syllables than are written, so a vowel is held"
_PIECED = "Such a word is not in the table, and is sung from its syllables' entries"


@dataclass(frozen=True)
class Spelling:
    """Kana or phonemes for a word's first notes. Its other notes hold the last vowel."""

    lyrics: list[str | None]  # None for a syllable that cannot be read.
    doubt: str = ""  # What to tell the user, if it may not be what was meant.


class Lexicon:
    """Reads the words of one score for one voice."""

    def __init__(
        self, table: Table, known: Collection[str], vowels: Collection[str], words: Sequence[Word]
    ) -> None:
        self._table, self._known, self._vowels = table, known, vowels
        self._notation = arpabet.Notation(known) if arpabet.is_arpabet(vowels) else None
        texts = ["".join(word.syllables) for word in words]
        texts = [x for x in texts if x not in PAUSES and not x.startswith(AS_PHONEMES)]
        self._romaji = Romaji.of(texts, known) if is_japanese(known, vowels) else None
        self._english = None
        # A voice of both languages sings a score in one of them.
        if self._notation and not (self._romaji and self._romaji.words):
            self._romaji = None
            if any(self._needs_dictionary(text) for word in words for text in word.syllables):
                self._english = English(table)

    def spell(self, word: Word) -> Spelling:
        if len(word.syllables) > 1:
            return self._spell_syllables(word)
        text, notes = word.syllables[0], len(word.notes)
        phonemes = self._entry(text) or self._phonemes(text)
        if phonemes:
            return Spelling(self._divide(phonemes, notes))
        return self._spell_english(word) or Spelling(self._spell_kana(text, notes))

    def _spell_syllables(self, word: Word) -> Spelling:
        """Read a word whole if possible, and otherwise syllable by syllable."""
        written, notes = len(word.syllables), len(word.notes)
        entry = self._entry("".join(word.syllables)) or self._entry(word.name)
        whole = self._divide(entry, notes) if entry else []
        # An entry with too few syllables may be another word: pinyin's "xi-an" is not "xian".
        if len(whole) >= written:
            return Spelling(whole)
        apart = [x for text in word.syllables[:-1] for x in self._spell_syllable(text, 1)]
        apart += self._spell_syllable(word.syllables[-1], notes - written + 1)
        guessed = any(self._is_table_word(text) for text in word.syllables)
        if all(apart) and not guessed:
            return Spelling(apart)
        if whole:
            return Spelling(whole, _STRETCHED)
        hinted = self._divide(self._phonemes(word.syllables[0]) or [], notes)
        if len(hinted) >= written:
            return Spelling(hinted)
        spelling = self._spell_english(word)
        if spelling:
            return spelling
        if all(apart):
            return Spelling(apart, _PIECED)
        joined = self._spell_kana("".join(word.syllables), notes)
        if all(joined):
            return Spelling(joined)
        # The rest of an unknown word must not pass for phonemes, romaji or other words.
        kept = [
            is_kana(text) or (self._entry(text) is not None and not guessed)
            for text in word.syllables
        ]
        return Spelling([x if keep else None for x, keep in zip(apart, kept, strict=False)])

    def _spell_syllable(self, text: str, notes: int) -> list[str | None]:
        phonemes = self._entry(text) or self._phonemes(text)
        return self._divide(phonemes, notes) if phonemes else self._spell_kana(text, notes)

    def _spell_english(self, word: Word) -> Spelling | None:
        if self._english is None or self._notation is None or word.name in PAUSES:
            return None
        syllables, notes = word.syllables, len(word.notes)
        reading = self._english.pronounce(syllables, notes)
        holds: list[int] = []
        if reading is None:
            syllables, holds = _without_drawn_vowels(syllables)
            notes -= len(holds)
            reading = self._english.pronounce(syllables, notes) if holds else None
        if reading is None:
            return None
        # A word that is not hyphenated may have been written under the first of its notes.
        notes += len(word.bare)
        lyrics = self._divide(self._notation.fit(reading.phonemes), notes)
        for index in holds:
            lyrics.insert(index, "-")
        if reading.syllables > notes:
            return Spelling(lyrics, _CROWDED)
        stretched = len(syllables) > max(reading.syllables, 1)
        return Spelling(lyrics, _STRETCHED if stretched else reading.doubt)

    def _spell_kana(self, text: str, notes: int) -> list[str | None]:
        kana = text if is_kana(text) else self._romaji and self._romaji.read(text)
        if not kana:
            return [None]
        parts = divide_kana(kana, notes)
        parts = parts if len(parts) > 1 else [kana]
        return [" ".join(look_up(self._table, part) or [part]) for part in parts]

    def _entry(self, text: str) -> Sequence[str] | None:
        """Return the table's phonemes, unless they are CMUdict's, which `English` reads."""
        entry = look_up(self._table, text)
        if not entry:
            return None
        if self._notation is None:
            # An entry may be a reading in kana, as in "桜 さくら".
            return lyric_phonemes(" ".join(entry), self._known) or entry
        is_word = _is_latin(text) and entry is self._table.get(plain_word(text))
        if is_word and arpabet.has_stress(entry) and self._table_has_words:
            return None
        return self._notation.fit(entry)

    def _phonemes(self, text: str) -> Sequence[str] | None:
        """Return a lyric's phonemes if it is written in them, even if the voice lacks some."""
        names = text.removeprefix(AS_PHONEMES).split()
        if text.startswith(AS_PHONEMES) or (len(names) > 1 and not is_kana(text)):
            return self._notation.fit(names) if self._notation else names
        if self._english and text.lower() in _ALSO_WORDS:
            return None
        if self._romaji and "l" in self._known and re.fullmatch("l[aiueo]", plain_word(text)):
            return list(plain_word(text))
        if self._romaji and (text == "n" or (self._romaji.words and text in tuple("AIUEO"))):
            return None
        return names if text in self._known else None

    def _needs_dictionary(self, text: str) -> bool:
        is_word = _is_latin(text) and text not in PAUSES
        return is_word and not self._entry(text) and not self._phonemes(text)

    def _is_table_word(self, text: str) -> bool:
        """Tell whether a syllable's entry may be for a word that is only spelled like it."""
        return not is_kana(text) and self._entry(text) is not None and self._table_has_words

    @functools.cached_property
    def _table_has_words(self) -> bool:
        """Whether the table is one of words, and not only of syllables."""
        return any(
            count_syllables(phonemes, self._vowels_in(phonemes)) > 1 and not is_kana(lyric)
            for lyric, phonemes in self._table.items()
        )

    def _vowels_in(self, phonemes: Sequence[str]) -> set[str]:
        english = self._notation is not None
        return {x for x in phonemes if x in self._vowels or (english and arpabet.is_vowel(x))}

    def _divide(self, phonemes: Sequence[str], notes: int) -> list[str | None]:
        return [" ".join(part) for part in divide(phonemes, self._vowels_in(phonemes), notes)]


def _is_latin(text: str) -> bool:
    return re.search("[a-z]", plain_word(text)) is not None


def _without_drawn_vowels(syllables: Sequence[str]) -> tuple[list[str], list[int]]:
    """Turn "glo-o-o-ri-a" into "glo-ri-a", and list the syllables that only repeated a letter."""
    kept, holds = [syllables[0]], []
    for index, text in enumerate(syllables[1:], start=1):
        if text[0].lower() in "aeiou" and kept[-1].lower().endswith(text[0].lower()):
            kept[-1] += text[1:]
            holds.append(index)
        else:
            kept.append(text)
    return kept, holds
