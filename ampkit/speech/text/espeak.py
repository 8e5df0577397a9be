"""Phonemes in any language, from espeak-ng. It is an extra, since its licence is the GPL."""

import functools
import itertools
import logging
import re
import unicodedata
from typing import Any

from ampkit.errors import UsageError, suggest

log = logging.getLogger(__name__)

# Stress and tone are symbols of their own, so that a vowel is learned from all of its uses.
_PHONEME = re.compile(r"[ˈˌ]|\d+|[^ˈˌ\d_]+")
# espeak-ng says the name of a character that it cannot read, such as "Chinese letter". That takes
# at least this many phonemes, which no letter or syllable does.
_PHONEMES_IN_A_NAME = 7
_KNOWN_FAULTS = {
    "cmn": "gives Mandarin's first and fourth tones the same symbol. Pinyin keeps them apart",
    "ja": "cannot read kanji, and misreads some kana such as きょ. Plain kana train better",
}


def check_language(language: str) -> None:
    """Raise if espeak-ng is not installed or lacks a language, and warn of its known faults."""
    _backend(language)
    fault = _KNOWN_FAULTS.get(language.partition("-")[0])
    if fault:
        log.warning("features.espeak=%s: espeak-ng %s, without this setting.", language, fault)


def readable_parts(text: str, language: str) -> list[tuple[str, bool]]:
    """Divide a text into parts, each with whether espeak-ng can read it in this language."""
    runs = ("".join(run) for _, run in itertools.groupby(text, _script))
    parts = itertools.groupby(runs, lambda run: _can_read(run, language))
    return [("".join(part), readable) for readable, part in parts]


@functools.lru_cache(maxsize=2**16)
def phonemize(text: str, language: str) -> tuple[tuple[str, ...], ...]:
    """Return the IPA phonemes of each word of a clause."""
    from phonemizer.separator import Separator

    (line,) = _backend(language).phonemize([text], Separator(phone="_", word=" "), strip=True)
    words = (tuple(split_phonemes(word)) for word in line.split())
    return tuple(word for word in words if word)


def split_phonemes(phonemes: str) -> list[str]:
    """Take stress marks and tone numbers off phonemes, which underscores separate."""
    return _PHONEME.findall(unicodedata.normalize("NFC", phonemes))


def _script(character: str) -> str:
    """Name the script of a letter or a mark, or return "" for Latin and for anything else."""
    if unicodedata.category(character)[0] not in "LM":
        return ""
    script = unicodedata.name(character, "UNNAMED").split()[0]
    return "" if script == "LATIN" else script


def _can_read(run: str, language: str) -> bool:
    if not _script(run[0]):
        return True
    sounds = [x for word in phonemize(run, language) for x in word if x not in "ˈˌ"]
    return len(sounds) < _PHONEMES_IN_A_NAME * len(run)


@functools.cache
def _backend(language: str) -> Any:
    try:
        import espeakng_loader
        from phonemizer.backend import EspeakBackend
        from phonemizer.backend.espeak.wrapper import EspeakWrapper
    except ImportError:
        raise UsageError(
            "features.espeak needs espeak-ng. "
            "Install it with: pip install phonemizer espeakng-loader"
        ) from None
    EspeakWrapper.set_library(espeakng_loader.get_library_path())
    EspeakWrapper.set_data_path(espeakng_loader.get_data_path())
    languages = EspeakBackend.supported_languages()
    if language not in languages:
        base = re.split("[-_]", language.lower())[0].replace("zh", "cmn")
        dialects = sorted(name for name in languages if name.partition("-")[0] == base)
        choices = (
            f"Choose from {', '.join(dialects)}." if dialects else suggest(language, languages)
        )
        raise UsageError(f"features.espeak={language} is not a language of espeak-ng. {choices}")
    return EspeakBackend(
        language,
        # phonemizer removes these before espeak-ng sees them, which would garble 3,50 and z. B.
        punctuation_marks="\0",
        with_stress=True,
        language_switch="remove-flags",  # A loanword keeps the phonemes of its own language.
        logger=logging.Logger("phonemizer", logging.ERROR),
    )
