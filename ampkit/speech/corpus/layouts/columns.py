"""Working out what the columns of a list are, when it has no header to name them.

Columns of durations, languages and emotions are known by their values. Each of the others is a
text, its reading or a label, and a label is a speaker only if it behaves like one. A list that
leaves any doubt is refused, since a wrong guess would train on the wrong thing with no sign of it.
"""

import itertools
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher
from pathlib import Path

from ampkit.errors import BadFile
from ampkit.speech.corpus.layouts import tags

Column = Sequence[str]

_SAMPLED_ROWS = 200
_COMPARED_CHARACTERS = 200
_FEW_ROWS = 5  # In a shorter list, each speaker may well have only one line.
_NAME_WORDS, _NAME_LETTERS = 3, 24  # The most that a speaker's name has.
_ENOUGH_TO_CORRELATE = 5  # Distinct numbers.
_ENGLISH_SHARE = 0.1  # More English sentences than this have "the", and no pinyin or romaji does.
_BERT_VITS_COLUMNS = 6  # A speaker, a language, a text, its phonemes, their tones and their counts.

_SECONDS = re.compile(r"(\d+:)*\d+([.,]\d+)? ?s?")
_CODE = re.compile(r"(?=\D*\d)[\w.:-]+", re.ASCII)  # Such as 17, p225 or utt_0001.
_SPEAKER_CODE = re.compile(
    r"(spk|speaker|voice)[-_]?\d+|p[23]\d\d", re.IGNORECASE
)  # VCTK has p225.
_LANGUAGE_CODE = re.compile("[a-z]{2,3}|[A-Z]{2,3}|auto")
_HAN = re.compile("[\u3400-\u9fff]")
_TONE = re.compile(r"[a-zü][1-6](?!\d)", re.IGNORECASE)
_SENTENCE_MARKS = re.compile("[!?。，、！？]|[.,…]$")


def infer_roles(path: Path, rows: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return the role of each column. The rows have one length, of three or more."""
    audio, *columns = zip(*rows, strict=True)
    roles = [_evident_role(column) for column in columns]
    if len(columns) == 3 and roles[0] != "language" and _mostly(map(_is_name, columns[0])):
        # GPT-SoVITS and its forks fix this order, and use codes that no list of languages has.
        codes = all(map(_LANGUAGE_CODE.fullmatch, columns[1])) and not roles[1]
        if roles[1] == "language" or (codes and not roles[2]):
            return "audio", "speaker", "language", "text"
    if len(columns) == _BERT_VITS_COLUMNS and roles[1] == "language":
        return "audio", "speaker", "language", "text", "ignored", "ignored", "ignored"
    unknown = [index for index, role in enumerate(roles) if not role]
    for name, other in itertools.permutations(list(unknown), 2):
        if len(unknown) > 2 and other in unknown and _describes(columns[other], columns[name]):
            unknown.remove(other)
            roles[other] = "ignored"
    found = _roles_by_behaviour(audio, [columns[index] for index in unknown])
    if not found:
        raise _unclear(path, rows[0])
    for index, role in zip(unknown, found, strict=True):
        roles[index] = role
    return "audio", *roles


def _evident_role(column: Column) -> str:
    """Return the role that a column's values alone give away, or ""."""
    values = set(column) - {""}
    if all(map(_SECONDS.fullmatch, values)) and not all(map(str.isdecimal, values)):
        return "ignored"
    if values <= set(tags.SAMPLE_RATES):
        return "ignored"
    kinds: dict[str, Callable[[str], bool]] = {
        "ignored": tags.is_split,
        "language": tags.is_language,
        "emotion": tags.is_emotion,
    }
    # No list has every language or emotion, so two thirds of the values decide.
    for role, is_known in kinds.items():
        if 3 * sum(map(is_known, values)) >= 2 * len(values):
            return role
    return ""


def _describes(column: Column, speakers: Column) -> bool:
    """Tell whether a column only gives the sex or the number of each of `speakers`."""
    is_trait = all(map(tags.is_sex, column)) or all(map(str.isdecimal, column))
    pairs = set(zip(speakers, column, strict=True))
    is_fixed = len(pairs) == len(set(speakers)) < len(speakers)
    return is_trait and is_fixed and _mostly(map(_is_name, speakers))


def _roles_by_behaviour(audio: Column, columns: Sequence[Column]) -> tuple[str, ...]:
    """Return the roles of the columns that may be text or speakers, or () if they are unclear."""
    if len(columns) == 1:
        return ("text",)
    pairs = [_roles_of_pair(audio, *pair) for pair in itertools.pairwise(columns[:4])]
    if pairs == [("speaker", "text"), ("text", "normalized")]:
        return "speaker", "text", "normalized"
    if pairs == [("text", "normalized"), ("text", "speaker")]:
        return "text", "normalized", "speaker"
    # KSS has the text, its reading, that reading in jamo, and a translation.
    is_kss = len(columns) == 4 and _agree(*columns[:2]) and _agree(*columns[1:3])
    if is_kss and not _label_role(audio, columns[3], columns[0]):
        return "text", "normalized", "ignored", "ignored"
    return pairs[0] if len(pairs) == 1 else ()


def _roles_of_pair(audio: Column, first: Column, second: Column) -> tuple[str, ...]:
    """Return the roles of two columns, of which one at least is text, or () if that is unclear."""
    if _agree(first, second):
        return "text", "normalized"
    as_first, as_second = _label_role(audio, first, second), _label_role(audio, second, first)
    if "unclear" in (as_first, as_second):
        return ()
    if as_first and as_second:
        # This happens in a corpus of single words. Words have no digits, and codes do.
        if _are_codes(first) == _are_codes(second):
            return ()
        return (as_first, "text") if _are_codes(first) else ("text", as_second)
    if as_first or as_second:
        return as_first or "text", as_second or "text"
    # Two short words in one alphabet could be a word and a name, in either order.
    if all(_is_name(cell) and cell.isascii() for cell in (*first, *second)):
        return ()
    # Beside its translation, either text could be the one that is spoken.
    is_translation = _share_with_the(first) < _ENGLISH_SHARE <= _share_with_the(second)
    return () if is_translation else ("text", "normalized")


def _label_role(audio: Column, labels: Column, texts: Column) -> str:
    """Return "speaker", "ignored" or "unclear" if a column labels `texts`, and "" if it is text."""
    names, texts_are_names = _mostly(map(_is_name, labels)), _mostly(map(_is_name, texts))
    distinct, pairs = len(set(labels)), len(set(zip(labels, texts, strict=True)))
    if not (names or _are_codes(labels)):
        # A long label, such as the description of a voice, must repeat far more than the texts.
        repeats = 2 * distinct <= len(set(texts))
        return "speaker" if repeats and not (texts_are_names or _are_codes(texts)) else ""
    if _are_durations(labels, texts):
        return "ignored"
    if distinct <= 0.95 * pairs:  # One speaker says different things.
        # In a list of single words, a reading repeats too, but only for a few homophones.
        sayable = not _are_codes(labels) or all(map(_TONE.search, labels))
        homophones = texts_are_names and sayable and distinct**2 > 2 * pairs
        return "unclear" if homophones else "speaker"
    if _mostly(map(_names_folder, labels, audio)) and not texts_are_names:
        return "speaker"
    # The labels do not repeat, so they are ids, a reading, or the speakers of a tiny list.
    if _are_codes(labels):
        are_speakers = all(map(_SPEAKER_CODE.fullmatch, labels)) and not texts_are_names
        return "speaker" if are_speakers else "ignored"
    if _mostly(2 * _letters(x) < _letters(text) for x, text in zip(labels, texts, strict=True)):
        return "speaker" if len(labels) < _FEW_ROWS else "unclear"
    return ""


def _agree(first: Column, second: Column) -> bool:
    sample = list(zip(first, second, strict=True))[:: len(first) // _SAMPLED_ROWS + 1]
    return 2 * sum(_say_the_same(*pair) for pair in sample) >= len(sample)


def _say_the_same(one: str, other: str) -> bool:
    """Tell whether two cells are plainly one sentence, or one of them is left empty."""
    if not (one and other):
        return True
    for characters, reading in ((one, other), (other, one)):
        # Pinyin and Jyutping have a tone number for each character. A single one could be `spk1`.
        if 1 < len(_TONE.findall(reading)) == len(_HAN.findall(characters)):
            return True
    one, other = (unicodedata.normalize("NFC", x[:_COMPARED_CHARACTERS]) for x in (one, other))
    return SequenceMatcher(None, one.lower(), other.lower()).ratio() > 0.6


def _share_with_the(column: Column) -> float:
    return statistics.fmean(" the " in f" {cell.lower()} " for cell in column)


def _is_name(cell: str) -> bool:
    short = len(cell.split()) <= _NAME_WORDS and _letters(cell) <= _NAME_LETTERS
    return short and not _SENTENCE_MARKS.search(cell)


def _are_codes(column: Column) -> bool:
    return all(map(_CODE.fullmatch, column))


def _are_durations(labels: Column, texts: Column) -> bool:
    """Tell whether whole numbers grow with their texts, as milliseconds or frames do."""
    numbers = all(label.isdecimal() and len(label) < 10 for label in labels)
    lengths = list(map(len, texts))
    if not numbers or len(set(lengths)) == 1:
        return False
    values = list(map(int, labels))
    # A few small numbers are speakers' ids, which may well correlate by chance.
    varied = len(set(values)) >= _ENOUGH_TO_CORRELATE and (len(values) >= 20 or min(values) > 100)
    return varied and statistics.correlation(values, lengths) > 0.7


def _names_folder(label: str, audio: str) -> bool:
    """Tell whether a clip is filed under a label, as p225/001.wav and p225_001.wav are."""
    *folders, file = audio.replace("\\", "/").split("/")
    return label in folders or file.startswith((f"{label}_", f"{label}-"))


def _letters(cell: str) -> int:
    """Estimate how many letters a text would have in the Latin alphabet."""
    letters = [x for x in cell[:_COMPARED_CHARACTERS] if x.isalnum()]
    # A kana or a hangul syllable takes about two letters, and a Chinese character three.
    wide = sum(unicodedata.east_asian_width(x) == "W" for x in letters)
    return len(letters) + wide + len(_HAN.findall(cell[:_COMPARED_CHARACTERS]))


def _mostly(answers: Iterable[bool]) -> bool:
    return statistics.fmean(answers) > 0.5


def _unclear(path: Path, row: Sequence[str]) -> BadFile:
    example = "|".join(cell[:20] for cell in row[:6])
    cause = f"has {len(row)} columns, and it is unclear which is the text or a speaker: {example}"
    remedy = (
        "Set data.format to path_speaker_text, to path_text_speaker, to ljspeech if the last is "
        "the text and there is no speaker, or to path_text if the last is to be ignored"
    )
    if len(row) > 3:
        remedy = (
            "Name them in a first line, such as audio_file|speaker_name|other|text, or set "
            "data.format=gpt_sovits for path|speaker|language|text. For songs, set recipe=mdn_svs"
        )
    return BadFile(path, cause, remedy)
