"""A small corpus of synthetic singing, written in the same formats as a real one."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.formants import SAMPLE_RATE, SILENCE, SOUNDS, smooth, voice
from ampkit.audio.io import write_wav
from ampkit.audio.world import FRAMES_PER_SECOND, Array, interpolate
from ampkit.io import write_text
from ampkit.singing.labels import TICKS_PER_FRAME, note_name
from ampkit.singing.phonemes import REST
from ampkit.singing.score.lyrics import lyric_phonemes
from ampkit.singing.score.melody import midi_to_log_hz

_FOLDER = "demo-songs-1"
_SONGS = 10
_TEMPO = 120
_EIGHTH = FRAMES_PER_SECOND * 30 // _TEMPO  # An eighth note's length in frames.
_CONSONANT = 14  # A consonant's length in frames. It is sung before the beat.
_SCALE = (57, 59, 61, 62, 64, 66, 68, 69)
_KANA = "あいうえおまみむめもなねのさすせそらりるれろ"
_RHYTHMS = ((2, 2, 2, 2), (1, 1, 2, 4), (3, 1, 2, 2), (2, 1, 1, 2, 2), (4, 2, 2))


class _Note(NamedTuple):
    pitch: int | None
    eighths: int
    lyric: str = ""


def demo_corpus(cache: Path) -> Path:
    """Return the demo corpus's folder, writing whatever is missing from it."""
    folder = cache / _FOLDER
    for number in range(1, _SONGS + 1):
        stem = folder / f"demo{number:02}"
        if not all(stem.with_suffix(s).is_file() for s in (".wav", ".lab", ".musicxml")):
            write_song(stem, seed=number)
    return folder


def example_score() -> str:
    """Return, as MusicXML, a score that the demo corpus does not have."""
    return _musicxml(_compose(np.random.default_rng(0), phrases=2))


def write_song(stem: Path, *, seed: int, phrases: int = 2) -> None:
    """Compose a song, and write its .wav, .lab and .musicxml. A phrase lasts four seconds."""
    bars = _compose(np.random.default_rng(seed), phrases)
    notes = [note for bar in bars for note in bar]
    starts, phonemes, pitches = _segments(notes)
    edges = [*starts, _EIGHTH * sum(note.eighths for note in notes)]
    lines = (
        f"{start * TICKS_PER_FRAME} {end * TICKS_PER_FRAME} {phoneme}\n"
        for start, end, phoneme in zip(edges, edges[1:], phonemes, strict=False)
    )
    write_text(stem.with_suffix(".lab"), "".join(lines))
    write_text(stem.with_suffix(".musicxml"), _musicxml(bars))
    write_wav(stem.with_suffix(".wav"), _sing(np.diff(edges), phonemes, pitches), SAMPLE_RATE)


def _compose(random: np.random.Generator, phrases: int) -> list[list[_Note]]:
    degree = int(random.integers(len(_SCALE)))

    def note(eighths: int) -> _Note:
        nonlocal degree
        degree = int(np.clip(degree + random.integers(-2, 3), 0, len(_SCALE) - 1))
        return _Note(_SCALE[degree], eighths, _KANA[random.integers(len(_KANA))])

    bars = []
    for _ in range(phrases):
        rhythm = _RHYTHMS[random.integers(len(_RHYTHMS))]
        bars.append([_Note(None, rhythm[0]), *map(note, rhythm[1:])])
        bars.append([note(2), note(1), note(4), _Note(None, 1)])
    return bars


def _segments(notes: list[_Note]) -> tuple[list[int], list[str], list[int]]:
    """Return each phoneme's first frame, its name and its pitch, which is 0 in a rest."""
    rows, beat = [], 0
    for note in notes:
        *consonants, vowel = lyric_phonemes(note.lyric, ()) or [REST]
        rows += [(beat - _CONSONANT, consonant, note.pitch or 0) for consonant in consonants]
        if vowel != REST or not rows or rows[-1][1] != REST:
            rows.append((beat, vowel, note.pitch or 0))
        beat += note.eighths * _EIGHTH
    return [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]


def _sing(lengths: NDArray[np.int_], phonemes: list[str], pitches: list[int]) -> Array:
    midi = np.repeat(pitches, lengths).astype(np.float64)
    glide = smooth(interpolate(midi[:, None], midi > 0), 21)[:, 0]
    since_onset = np.concatenate([np.arange(length) for length in lengths]) / FRAMES_PER_SECOND
    vibrato = 0.3 * np.clip(2 * since_onset - 0.4, 0, 1) * np.sin(2 * np.pi * 5.5 * since_onset)
    sounds = [SOUNDS.get(phoneme, SILENCE) for phoneme in phonemes]
    return voice(sounds, lengths, np.exp(midi_to_log_hz(glide + vibrato)))


def _musicxml(bars: list[list[_Note]]) -> str:
    opening = (
        "<attributes><divisions>2</divisions><key><fifths>3</fifths></key>"
        "<time><beats>4</beats><beat-type>4</beat-type></time></attributes>\n"
        "<direction><direction-type><words/></direction-type>"
        f'<sound tempo="{_TEMPO}"/></direction>\n'
    )
    measures = (
        f'<measure number="{number}">\n{opening if number == 1 else ""}'
        f"{''.join(map(_note_xml, bar))}</measure>\n"
        for number, bar in enumerate(bars, start=1)
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<score-partwise version="3.1">\n'
        '<part-list><score-part id="P1"><part-name>Voice</part-name></score-part></part-list>\n'
        f'<part id="P1">\n{"".join(measures)}</part>\n</score-partwise>\n'
    )


def _note_xml(note: _Note) -> str:
    duration = f"<duration>{note.eighths}</duration>"
    if note.pitch is None:
        return f"<note><rest/>{duration}</note>\n"
    sharp = "b" in note_name(note.pitch)
    step, octave = tuple(note_name(note.pitch - sharp))
    pitch = f"<pitch><step>{step}</step><alter>{sharp:d}</alter><octave>{octave}</octave></pitch>"
    return f"<note>{pitch}{duration}<lyric><text>{note.lyric}</text></lyric></note>\n"
