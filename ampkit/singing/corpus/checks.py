"""Checking a song's labels against its recording, and choosing its usable phrases."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.io import AudioInfo
from ampkit.audio.world import FRAMES_PER_SECOND, Array, Streams
from ampkit.errors import BadFile, Problem
from ampkit.singing.corpus.acoustics import Acoustics
from ampkit.singing.corpus.discovery import SongFiles
from ampkit.singing.labels import (
    TICKS_PER_FRAME,
    TICKS_PER_SECOND,
    Checked,
    Label,
    note_name,
    ticks,
    transpose,
)
from ampkit.singing.phonemes import SILENCES, UNDEFINED, PhonemeClasses
from ampkit.singing.score.melody import hz_to_midi

# Frames kept at each end of a long rest. Training on its middle would only cost time.
KEPT_REST = FRAMES_PER_SECOND * 2 // 5
_SHORT = 2 * FRAMES_PER_SECOND  # A phrase shorter than this is joined to the next, if adjacent.

_MOST_PADDING = TICKS_PER_SECOND // 10
_NOTABLE_OVERHANG = TICKS_PER_SECOND // 10
_FEWEST_VOICED_FRAMES = 10  # A phoneme needs this many voiced frames for its pitch to be measured.
_FEWEST_NOTES = 4  # A phrase needs this many notes for its pitch or octave to be judged.
_IN_TUNE = 1.5  # A pitch within this many semitones of the score is in tune.
# Labels are shifted only if that raises their correlation with the sung pitch by this much.
# On the PJS corpus, correctly placed labels gain at most 0.06 from any shift.
_CONVINCING_GAIN = 0.25

NARROW = 0.6  # A bandwidth under this share of the usual one means upsampled audio.
_MOST_REPAIRED = 0.1  # The share of a song's frames for which WORLD may give NaN.
LEAST_VOICED = 0.3  # The share of a phrase's vowel frames that must be voiced.
# The most frames of digital silence allowed in a phrase's vowels.
_LONGEST_SILENCE = FRAMES_PER_SECOND // 20


def divide(phrase: range, most_frames: int) -> list[range]:
    """Cut a phrase that is too long, having no rest in it, into equal parts."""
    parts = -(-len(phrase) // most_frames)
    edges = [phrase.start + len(phrase) * k // parts for k in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def fit_start(files: SongFiles, labels: list[Label], f0: Array, vowels: Collection[str]) -> Checked:
    """Shift labels whose melody is heard at another time, as after trimming the audio."""

    def phasor(midi: Array | float) -> NDArray[np.complex128]:
        # A period of six semitones ignores octave errors. Taking the magnitude ignores the key.
        return np.exp(2j * np.pi * np.asarray(midi) / 6)

    size = len(f0) + labels[-1].end_frame
    heard = np.where(f0 > 0, phasor(hz_to_midi(np.maximum(f0, 1.0))), 0)
    written = np.zeros(size, dtype=complex)
    sung = [label for label in labels if label.pitch and label.phoneme in vowels]
    for label in sung:
        written[label.start_frame : label.end_frame] = phasor(label.pitch or 0)
    spectrum = np.fft.fft(heard, size) * np.fft.fft(written).conj()
    agreement = np.abs(np.fft.ifft(spectrum)) / max(np.count_nonzero(written), 1)
    best = int(agreement.argmax())
    shift = (best if best < len(f0) else best - size) * TICKS_PER_FRAME
    if agreement[best] < max(0.6, agreement[0] + _CONVINCING_GAIN) or sung[0].start + shift < 0:
        return labels, []
    return shifted(files, labels, shift, "the melody")


def shifted(files: SongFiles, labels: list[Label], shift: int, what: str) -> Checked:
    """Delay labels by `shift` ticks, with a warning that says `what` was heard at another time."""
    moved = [
        replace(label, start=max(label.start + shift, 0), end=label.end + shift)
        for label in labels
        if label.end + shift > 0
    ]
    when = f"{abs(shift) / TICKS_PER_SECOND:.2f} s {'earlier' if shift > 0 else 'later'}"
    cause = f"has {what} {when} than it is heard in {files.audio.name}"
    return moved, [Problem(files.labels, cause, "The labels are shifted to match")]


def fit_length(
    files: SongFiles, labels: list[Label], seconds: float, classes: PhonemeClasses
) -> Checked:
    """Trim a final rest that outlasts the audio, and allow a little more to be padded."""
    audio_end = ticks(seconds)

    def mismatch(label: Label, remedy: str) -> Problem:
        cause = (
            f"ends at {label.end / TICKS_PER_SECOND:.2f} s, "
            f"but {files.audio.name} lasts {seconds:.2f} s"
        )
        return Problem(files.labels, cause, remedy, label.line)

    last_sung = next(x for x in reversed(labels) if classes.is_sung(x.phoneme))
    if last_sung.end > audio_end + _MOST_PADDING:
        raise BadFile.of(mismatch(last_sung, "Check that both come from one take"))
    end = max(audio_end, last_sung.end)
    kept = [replace(label, end=min(label.end, end)) for label in labels if label.start < end]
    if last_sung.end > audio_end:
        return kept, [mismatch(last_sung, "The audio is padded")]
    if labels[-1].end > audio_end + _NOTABLE_OVERHANG:
        return kept, [mismatch(labels[-1], "The final rest is trimmed")]
    if labels[-1].end < audio_end - _NOTABLE_OVERHANG:
        return kept, [mismatch(labels[-1], "The unlabelled end is left out")]
    return kept, []


def fit_pitch(files: SongFiles, labels: list[Label], f0: Array) -> Checked:
    """Move the score to the key in which the song was sung, and each phrase to its octave."""
    source = files.labels if files.score is None else files.score
    phrases = [list(run) for _, run in itertools.groupby(labels, lambda x: x.pitch is None)]
    errors = [_pitch_errors(phrase, f0) for phrase in phrases]
    if not any(map(len, errors)):
        raise no_pitch(files.audio)
    overall = float(np.median(np.concatenate(errors)))
    # Singers may be half a semitone flat, so only a larger offset counts as another key.
    key = round(overall) if abs(overall) > 0.75 else 0
    shifts = [key + _octaves_off(error - key) for error in errors]
    left = np.concatenate([error - shift for error, shift in zip(errors, shifts, strict=True)])
    in_tune = np.mean(np.abs(left) < _IN_TUNE)
    if in_tune < 0.6:
        cause = f"only {in_tune:.0%} of its notes are sung near their pitch in {files.audio.name}"
        raise BadFile(source, cause, "Check that audio, labels and score are of one take")
    moved, problems = [], []
    pairs = zip(phrases, shifts, strict=True)
    for shift, group in itertools.groupby(pairs, lambda pair: pair[1]):
        stretch = [label for phrase, _ in group for label in phrase]
        moved += [transpose(label, shift) for label in stretch]
        if shift and any(label.pitch for label in stretch):
            start, end = stretch[0].start / TICKS_PER_SECOND, stretch[-1].end / TICKS_PER_SECOND
            where = "" if len(stretch) == len(labels) else f" from {start:.1f} s to {end:.1f} s"
            amount = "an octave" if abs(shift) == 12 else f"{abs(shift)} semitones"
            cause = f"is sung {amount} {'above' if shift > 0 else 'below'} its score{where}"
            problems.append(Problem(source, cause, "The score is transposed to match"))
    return moved, problems


def check_ceiling(files: SongFiles, labels: Sequence[Label], f0_ceil: float) -> list[Problem]:
    """Warn of notes that are too high for the analysis to find their pitch."""
    highest = max((label.pitch for label in labels if label.pitch), default=0)
    if highest <= hz_to_midi(np.array(f0_ceil)):
        return []
    cause = f"has notes up to {note_name(highest)}, which is above features.f0_ceil={f0_ceil:g} Hz"
    return [Problem(files.audio, cause, "Raise it, or those notes are learned as unvoiced")]


def no_pitch(audio: Path) -> BadFile:
    cause = "has no pitch where its notes are labelled"
    return BadFile(audio, cause, "Check the recording, and features.f0_floor and f0_ceil")


def check_recording(
    files: SongFiles, info: AudioInfo, acoustics: Acoustics, rate: int, usual_bandwidth: float
) -> list[Problem]:
    """Return warnings about a recording, or raise `BadFile` if it is too poor to train on."""
    audio, repaired = files.audio, acoustics.repaired_frames
    if acoustics.bandwidth < NARROW * usual_bandwidth:
        cause = (
            f"has a bandwidth of {acoustics.bandwidth / 1000:.1f} kHz, as if upsampled, where "
            f"the other songs have {usual_bandwidth / 1000:.1f} kHz"
        )
        raise BadFile(audio, cause, "Use the original recording, or lower features.sample_rate")
    cause = f"WORLD gave NaN for {repaired} of its {acoustics.frames} frames"
    if repaired > _MOST_REPAIRED * acoustics.frames:
        raise BadFile(audio, cause, "Use the original recording")
    problems = []
    if repaired:
        problems.append(Problem(audio, cause, "They are filled in from their neighbours"))
    if info.sample_rate != rate:
        problems.append(Problem(audio, f"is at {info.sample_rate} Hz", f"Resampled to {rate} Hz"))
    if info.channels > 1 and acoustics.levels.only_channel is None:
        problems.append(Problem(audio, f"has {info.channels} channels", "Mixed down to one"))
    return problems + acoustics.levels.flaws(audio)


def usable_phrases(
    files: SongFiles, labels: Sequence[Label], streams: Streams, vowels: Collection[str]
) -> tuple[list[range], list[Problem]]:
    """Cut a song at its rests, and leave out each phrase that is flawed."""
    vowel = np.zeros(len(streams.f0), dtype=bool)
    for label in labels:
        vowel[label.start_frame : label.end_frame] = label.phoneme in vowels
    voiced, silent = streams.f0 > 0, streams.silent
    phrases, problems = [], []
    for phrase in _phrases_between_rests(labels):
        frames = phrase.start + np.flatnonzero(vowel[phrase.start : phrase.stop])
        start, stop = phrase.start / FRAMES_PER_SECOND, phrase.stop / FRAMES_PER_SECOND
        remedy = f"The phrase from {start:.1f} s to {stop:.1f} s is left out"
        inside = [label for label in labels if label.start_frame in phrase]
        undefined = [label for label in inside if label.phoneme == UNDEFINED]
        if undefined:
            cause = f"holds the undefined phoneme `{UNDEFINED}`"
            problems.append(Problem(files.labels, cause, remedy, undefined[0].line))
        elif silent[frames].sum() > _LONGEST_SILENCE:
            cause = "has digital silence where vowels are labelled"
            problems.append(Problem(files.audio, cause, remedy))
        elif voiced[frames].sum() < LEAST_VOICED * len(frames):
            problems.append(Problem(files.audio, "has no pitch where vowels are labelled", remedy))
        elif _off_pitch([label for label in inside if label.phoneme in vowels], streams.f0):
            problems.append(Problem(files.audio, "does not follow the labelled melody", remedy))
        else:
            phrases.append(phrase)
    if not phrases:
        remedy = "No phrase is left: check the audio against its labels"
        problems = problems or [Problem(files.labels, "has no phoneme as long as a frame", remedy)]
        raise BadFile.of(replace(problems[0], remedy=remedy), *problems[1:])
    return phrases, problems


def _phrases_between_rests(labels: Sequence[Label]) -> list[range]:
    """Return the frames of each stretch of singing, with some of the rest on either side."""
    runs = [list(run) for _, run in itertools.groupby(labels, _is_silence)]
    sung = [range(r[0].start_frame, r[-1].end_frame) for r in runs if not _is_silence(r[0])]
    middles = [(a.stop + b.start) // 2 for a, b in itertools.pairwise(sung)]
    limits = itertools.pairwise([labels[0].start_frame, *middles, labels[-1].end_frame])
    phrases: list[range] = []
    for span, (low, high) in zip(sung, limits, strict=True):
        start, stop = max(low, span.start - KEPT_REST), min(high, span.stop + KEPT_REST)
        if phrases and phrases[-1].stop == start and len(phrases[-1]) < _SHORT:
            start = phrases.pop().start
        phrases.append(range(start, stop))
    return [phrase for phrase in phrases if phrase]


def _is_silence(label: Label) -> bool:
    return label.phoneme in SILENCES


def _off_pitch(vowels: Sequence[Label], f0: Array) -> bool:
    """Tell whether a phrase's vowels spend most of their time away from the written pitch."""
    near = [
        np.abs(hz_to_midi(np.maximum(f0[x.start_frame : x.end_frame], 1.0)) - x.pitch) < _IN_TUNE
        for x in vowels
        if x.pitch is not None and x.end_frame > x.start_frame
    ]
    return len(near) >= _FEWEST_NOTES and bool(np.concatenate(near).mean() < 0.5)


def _pitch_errors(labels: Sequence[Label], f0: Array) -> Array:
    """Return sung minus written pitch, in semitones, for each phoneme with a clear pitch."""
    errors = []
    for label in labels:
        frames = f0[label.start_frame : label.end_frame]
        voiced = frames[frames > 0]
        if label.pitch is not None and len(voiced) >= _FEWEST_VOICED_FRAMES:
            errors.append(np.median(hz_to_midi(voiced)) - label.pitch)
    return np.array(errors)


def _octaves_off(errors: Array) -> int:
    """Return the whole octaves, in semitones, by which most of a phrase is off its score."""
    if len(errors) < _FEWEST_NOTES:
        return 0
    shift = 12 * round(np.median(errors) / 12)
    return shift if np.mean(np.abs(errors - shift) < _IN_TUNE) >= 0.6 else 0
