"""A voice's questions and lyric table, rewritten for the labels that ENUNU makes with utaupy.

utaupy classes phonemes by fixed lists of Japanese names, and takes any other for a consonant.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ampkit.singing.features.frames import POSITION_COLUMNS
from ampkit.singing.features.questions import Question, parse_questions
from ampkit.singing.labels.contexts import fields_between
from ampkit.singing.labels.from_score import Repertoire
from ampkit.singing.phonemes import CLOSURES, DEVOICED, REST, SILENCES
from ampkit.singing.score.lyrics import fit_table, kana_table

BREATH, CLOSURE = "br", "cl"

_UTAUPY_LETTERS = {
    **dict.fromkeys([*"aiueoAIUEON", "ae", "AE"], "v"),
    **{REST: "p", "sil": "s", BREATH: "b", CLOSURE: "b"},
}
_BREATH_LYRICS = ("息", "吸", BREATH, "AP")
# The separators on each side of the five phonemes of a context.
_SIDES = ("@^", "^-", "-+", "+=", "=_")
_PHONEME = re.compile("|".join(rf"(?<=\{x[0]})\w+(?=\{x[1]})" for x in _SIDES))
_CLASS_LETTER = re.compile(r"([vcpsb])@\*")
_NUMBER = re.compile(r"(\W|_)\(.+\)(\W|_)")
# The fields that grow with a note's or a phrase's length.
_LENGTHS = {"d7", "d8", "e7", "e8", "f7", "f8", "e20", "e21", "e22", "e23"}
# OpenUtau makes a note of each phoneme, so every one is both first (p12) and last (p13) in its
# syllable. These flags find a consonant that is alone, and the phoneme after it, to correct that.
_SPLIT = {"p12": "L-Lone_consonant", "p13": "C-Lone_consonant"}
# nnsvs applies its variance filter to the frames in which its first /E question has an answer.
_FILTER_OFF = r'CQS "variance_filter_off" {/E/never:(\NOTE)]}'
_NEVER = "*/never:*"  # A question needs at least one pattern.


class Dialect:
    """Translates one voice's phonemes to those of nnsvs and utaupy."""

    def __init__(self, voice: Repertoire) -> None:
        self._voice, known = voice, voice.phonemes
        breaths = [name for name in [voice.breath(BREATH)] if name]
        closures = [x for x in CLOSURES if x in voice.classes.noises and x in known]
        candidates = {REST: [voice.rest], "sil": [voice.rest], BREATH: breaths, CLOSURE: closures}
        # The voice's own phoneme, for each standard name that it lacks.
        lacking = candidates.keys() - {*known, voice.rest}
        self._own = {name: x[0] for name, x in candidates.items() if x and name in lacking}
        self._names = sorted({*known, voice.rest, *self._own})
        # `sil` only stands in for the voice's rest in labels that other programs make.
        self._standard = {own: name for name, own in self._own.items() if name != "sil"}
        self._standard |= dict.fromkeys(SILENCES - {"sil"}, REST)

    def questions(self, questions: Sequence[Question]) -> list[Question]:
        """Return questions that answer ENUNU's labels as `questions` answer the voice's own."""
        lines = (x if x.numeric else replace(x, patterns=self._patterns(x)) for x in questions)
        return parse_questions("\n".join(map(str, lines)), questions[0].source)

    def added_questions(self) -> list[Question]:
        """Return what goes between the voice's QS and CQS lines. Rests and vowels come first."""
        classes = self._voice.classes
        voiceless = [x for x in self._names if classes.is_voiceless(self._own.get(x, x))]
        flags = {
            "C-Silence": self._named("rests"),
            "C-VUV_Voiced": [x for x in self._named("vowels") if x not in DEVOICED],
            "C-VUV_Unvoiced": self._named("rests") + voiceless,
        }
        patterns = {name: ",".join(f"*-{x}+*" for x in names) for name, names in flags.items()}
        consonants = self._named("consonants")
        patterns[_SPLIT["p12"]] = ",".join(f"*^{x}-*/A:1-*/B:1_*" for x in consonants)
        patterns[_SPLIT["p13"]] = ",".join(f"*-{x}+*/B:1_*" for x in consonants)
        lines = [f'QS "{name}" {{{text or _NEVER}}}' for name, text in patterns.items()]
        return parse_questions("\n".join([*lines, _FILTER_OFF]), Path("export"))

    def table(self, own: Mapping[str, Sequence[str]]) -> tuple[dict[str, list[str]], list[str]]:
        """Return the lyric table, and the lyrics of `own` that it cannot hold.

        The table must be complete, since ENUNU takes any other lyric for a phoneme.
        """
        known, breaths = set(self._names), self._named("breaths")
        breath = BREATH if BREATH in breaths else REST
        table = {lyric: names for lyric, names in kana_table().items() if known.issuperset(names)}
        table |= {lyric: [breath] for lyric in _BREATH_LYRICS if lyric not in known}
        table |= {name: [name] for name in sorted({*SILENCES, *self._standard})}
        table |= fit_table(own, self._voice.phonemes, self._voice.vowels)
        table = {lyric: [self._standard.get(x, x) for x in names] for lyric, names in table.items()}
        table["R"] = [REST]
        # OpenUtau sends the phonemes back as lyrics, and they go through the table a second time.
        used = {name for names in table.values() for name in names}
        clashes = sorted(name for name in used - {"R"} if table.get(name, [name]) != [name])
        return table | {name: [name] for name in clashes}, clashes

    def misread(self, questions: Sequence[Question]) -> list[str]:
        """Name the questions about the distance to a vowel, if utaupy miscounts it."""
        if all(self._letter(x) == _UTAUPY_LETTERS.get(x, "c") for x in self._sung()):
            return []
        return [x.name for x in questions if _field(x) in ("p14", "p15")]

    def _named(self, kind: str) -> list[str]:
        """List the phonemes of one class, such as "rests", under all their names."""
        kind_of = self._voice.classes.kind
        return [name for name in self._names if kind_of(self._own.get(name, name)) == kind]

    def _sung(self) -> list[str]:
        return self._named("vowels") + self._named("consonants")

    def _letter(self, name: str) -> str:
        return self._voice.classes.letter(self._own.get(name, name))

    def _patterns(self, question: Question) -> tuple[str, ...]:
        patterns = (x for pattern in question.patterns for x in self._translate(pattern))
        return tuple(dict.fromkeys(patterns)) or (_NEVER,)

    def _translate(self, pattern: str) -> Iterator[str]:
        letter = _CLASS_LETTER.fullmatch(pattern)
        if letter:
            yield from (f"*-{x}+*" for x in self._names if self._letter(x) == letter[1])
            return
        forms = [pattern]
        # Work from the right, so that the places of the earlier phonemes stay valid.
        for found in reversed(list(_PHONEME.finditer(pattern))):
            # A name that the voice lacks was never true in training, so its weights mean nothing.
            names = [] if found[0] in self._own else [found[0]]
            names += [name for name, own in self._own.items() if own == found[0]]
            forms = [x[: found.start()] + n + x[found.end() :] for x in forms for n in names]
        yield from forms


def length_columns(questions: Sequence[Question]) -> list[int]:
    """Return the acoustic model's inputs that are lengths. The last is the phoneme's."""
    asked = [i for i, question in enumerate(questions) if _field(question) in _LENGTHS]
    return [*asked, len(questions) + POSITION_COLUMNS - 1]


def note_length_column(questions: Sequence[Question]) -> int | None:
    return next((i for i, question in enumerate(questions) if _field(question) == "e7"), None)


def increments(questions: Sequence[Question]) -> dict[int, int]:
    """Map the column of each added flag that corrects a position, to that position's column."""
    flags = {x.name: i for i, x in enumerate(questions)}
    fields = {_field(x): i for i, x in enumerate(questions)}
    return {flags[name]: fields[field] for field, name in _SPLIT.items() if field in fields}


def _field(question: Question) -> str | None:
    """Name the field that a CQS reads, such as e7."""
    found = _NUMBER.search(question.patterns[0]) if question.numeric else None
    return next(iter(fields_between(found[1], found[2])), None) if found else None
