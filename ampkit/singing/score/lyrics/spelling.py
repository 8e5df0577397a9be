"""Rewriting a score's lyrics, word by word, as the kana or phonemes of each note."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ampkit import limits
from ampkit.errors import Problem, some_of
from ampkit.singing.score.lyrics.aliases import resolve_aliases
from ampkit.singing.score.lyrics.arpabet import base, is_arpabet, is_vowel
from ampkit.singing.score.lyrics.kana import is_kana, lyric_phonemes
from ampkit.singing.score.lyrics.lexicon import Lexicon
from ampkit.singing.score.lyrics.romaji import is_japanese
from ampkit.singing.score.lyrics.tables import Table, look_up
from ampkit.singing.score.lyrics.words import (
    AS_PHONEMES,
    Remark,
    gather_words,
    holds_vowel,
    join_at_hyphens,
)
from ampkit.singing.score.melody import ELISION, Note

_LONGEST_NAME = 40  # Characters of a word that a message shows.
_NUMBERED = "The number is not followed, and the note takes the next syllable"


def spell_lyrics(
    notes: Sequence[Note], table: Table, known: Collection[str], vowels: Collection[str], path: Path
) -> tuple[list[Note], list[Problem]]:
    """Rewrite the lyrics of the score at `path` so that `lyric_phonemes` reads each note alone.

    `known` is the phoneme set of the voice or the corpus, and `vowels` are its vowels. A note of a
    word that cannot be read gets the whole word for its lyric. CVVC's transitions are merged away.
    """
    # A corpus is first read with no vowels, in order to find them. ARPAbet's are known by name.
    vowels = vowels or set(filter(is_vowel, known))
    notes, remarks = resolve_aliases(notes, table, known, japanese=is_japanese(known, vowels))
    remarks += [Remark(_NUMBERED, x.lyric, x) for x in notes if re.fullmatch(r"\+\d+", x.lyric)]
    notes = join_at_hyphens(notes, table)
    words = gather_words(notes, partial(_split, table=table, known=known, vowels=vowels))
    lexicon = Lexicon(table, known, vowels, words)
    sounds: dict[int, list[str]] = defaultdict(list)
    unread: dict[int, str] = {}
    for word in words:
        spelling, name = lexicon.spell(word), word.name
        doubt, fits = spelling.doubt, len(name) <= limits.LYRIC_CHARACTERS
        for index, lyric in zip(word.notes + word.bare, spelling.lyrics, strict=False):
            if lyric is None:
                unread[index] = name if fits else f"-{notes[index].lyric}-"
            else:
                sounds[index].append(lyric)
        if doubt:
            remarks.append(Remark(doubt, name[:_LONGEST_NAME], notes[word.notes[0]]))
    spelled = []
    for index, note in enumerate(notes):
        lyric = unread.get(index) or _join(sounds[index]) or _held(note.lyric, table)
        spelled.append(replace(note, lyric=lyric))
    return spelled, list(_warnings(remarks, path))


def _split(lyric: str, table: Table, known: Collection[str], vowels: Collection[str]) -> list[str]:
    """Cut a lyric at its elisions, and at its spaces unless they are between phonemes."""
    if lyric in table or lyric.startswith(AS_PHONEMES):
        return [lyric]
    # In MuseScore the space bar moves on, so phonemes are typed with no-break spaces between them.
    names = lyric.split(ELISION)
    if all(name in known for name in names) and not all(name in vowels for name in names):
        return [" ".join(names)]
    texts = []
    for part in lyric.split(ELISION):
        tokens = part.split()
        if len(tokens) > 1 and _are_words(tokens, table, known, vowels):
            texts += tokens
        else:
            texts.append(part.strip())
    return [text for text in texts if not holds_vowel(text)] or [lyric]


def _are_words(
    tokens: Sequence[str], table: Table, known: Collection[str], vowels: Collection[str]
) -> bool:
    """Tell "of the" from "l ah v", and from "l ax v" for a voice that has no `ax`."""
    if is_arpabet(vowels):
        consonants = {base(name) for name in known if name not in vowels}
        has_consonant = any(base(token) in consonants for token in tokens)
        return not has_consonant and not all(x in known or is_vowel(x) for x in tokens)
    return not any(x in known for x in tokens) and all(look_up(table, x) for x in tokens)


def _join(lyrics: Sequence[str]) -> str:
    """Put the sounds of one note together. Kana stay kana unless they are among phonemes."""
    if all(map(is_kana, lyrics)):
        return "".join(lyrics)
    return " ".join(name for x in lyrics for name in lyric_phonemes(x, ()) or x.split())


def _held(lyric: str, table: Table) -> str:
    """Return the lyric of a note that got no syllable."""
    if lyric in table:
        return " ".join(table[lyric])
    return lyric if lyric_phonemes(lyric, ()) == [] else "-"


def _warnings(remarks: Sequence[Remark], path: Path) -> Iterator[Problem]:
    """Yield one warning for each kind of remark, with the lyrics that it is about."""
    kinds: dict[str, dict[str, Note]] = defaultdict(dict)
    for remark in remarks:
        kinds[remark.what].setdefault(remark.lyric, remark.note)
    for what, found in kinds.items():
        places = [f"{lyric!r} in bar {note.bar.number}" for lyric, note in found.items()]
        yield Problem(path, f"has {some_of(places)}", what, next(iter(found.values())).line)
