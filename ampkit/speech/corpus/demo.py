"""A small corpus of synthetic speech, in LJSpeech's format. Each letter has one sound."""

from pathlib import Path

import numpy as np

from ampkit.audio.formants import SAMPLE_RATE, SILENCE, SOUNDS, Sound, voice
from ampkit.audio.io import write_wav
from ampkit.io import write_text

_FOLDER = "demo-speech-1"
_SENTENCES = 80
# A sentence is a subject, a verb and an ending. They cover every letter and common punctuation.
_PARTS = (
    ("The fox", "Her dog", "A queen", "Zoe's owl", "That man", "Well, you", "My x-ray", "No, she"),
    ("jumps", "hums", "waves", "is back", "sang", "left", "can go", "ran"),
    (".", ".", "?", "!", " now.", " too.", " again.", " up?"),
)
_VOICED, _UNVOICED = "bdgjlvwyz", "cfhkpqtx"
_LETTERS = (
    SOUNDS
    | {x: Sound((300, 700 + 200 * n, 3400 - 90 * n), -10) for n, x in enumerate(_VOICED)}
    | {x: Sound((1500 + 400 * n, 5200, 7000), -20, False) for n, x in enumerate(_UNVOICED)}
)
_VOWEL, _CONSONANT = 20, 14  # Durations, in WORLD's 5 ms frames.


def demo_corpus(cache: Path) -> Path:
    """Return the demo corpus's folder, writing whatever is missing from it."""
    folder, random = cache / _FOLDER, np.random.default_rng(0)
    columns = (random.permutation(np.resize(part, _SENTENCES)) for part in _PARTS)
    texts = {
        f"demo{number:02}": f"{subject} {verb}{end}"
        for number, (subject, verb, end) in enumerate(zip(*columns, strict=True), start=1)
    }
    for name, text in texts.items():
        path = folder / "wavs" / f"{name}.wav"
        if not path.is_file():
            write_sentence(path, text)
    metadata, lines = folder / "metadata.csv", "".join(f"{x}|{y}\n" for x, y in texts.items())
    if not metadata.is_file() or metadata.read_bytes() != lines.encode():
        write_text(metadata, lines)
    return folder


def write_sentence(path: Path, text: str, *, pitch: float = 190.0) -> None:
    """Synthesise `text` near `pitch` Hz. The pitch rises in a question, and otherwise falls."""
    letters = f" {text.lower()} "
    lengths = np.array([_VOWEL if letter in "aeiou" else _CONSONANT for letter in letters])
    f0 = pitch * np.geomspace(1.1, 1.25 if text.endswith("?") else 0.85, lengths.sum())
    samples = voice([_LETTERS.get(letter, SILENCE) for letter in letters], lengths, f0)
    write_wav(path, samples, SAMPLE_RATE)
