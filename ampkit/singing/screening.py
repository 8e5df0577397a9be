"""Keeping damaged audio, and what is not labelled, out of training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ampkit.audio.io import AudioInfo
from ampkit.audio.world import FRAMES_PER_SECOND, Streams
from ampkit.errors import BadFile, Problem
from ampkit.singing.acoustics import Acoustics
from ampkit.singing.labels import Label
from ampkit.singing.pairing import SongFiles
from ampkit.singing.phonemes import UNDEFINED, is_vowel
from ampkit.singing.phrases import phrases_between_rests
from ampkit.singing.repairs import off_pitch

NARROW = 0.6  # A bandwidth under this share of the usual one means upsampled audio.
_MOST_REPAIRED = 0.1
_LEAST_VOICED = 0.3  # Of a phrase's vowels.
_LONGEST_SILENCE = FRAMES_PER_SECOND // 20  # Of digital silence within a phrase's vowels.


def check_recording(
    files: SongFiles, info: AudioInfo, acoustics: Acoustics, rate: int, usual_bandwidth: float
) -> list[Problem]:
    """Say what was done to a recording, or raise `BadFile` if it would harm the voice."""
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
    problems = [Problem(audio, cause, "They are filled in from their neighbours")] * bool(repaired)
    if info.sample_rate != rate:
        problems.append(Problem(audio, f"is at {info.sample_rate} Hz", f"Resampled to {rate} Hz"))
    if info.channels > 1:
        problems.append(Problem(audio, f"has {info.channels} channels", "Mixed down to one"))
    return problems + acoustics.levels.flaws(audio)


def usable_phrases(
    files: SongFiles, labels: Sequence[Label], streams: Streams
) -> tuple[list[range], list[Problem]]:
    """Cut a song at its rests, and leave out each phrase that is flawed."""
    vowel = np.zeros(len(streams.f0), dtype=bool)
    for label in labels:
        vowel[label.start_frame : label.end_frame] = is_vowel(label.phoneme)
    voiced, silent = streams.f0 > 0, streams.silent
    phrases, problems = [], []
    for phrase in phrases_between_rests(labels):
        frames = phrase.start + np.flatnonzero(vowel[phrase.start : phrase.stop])
        span = (
            f"{phrase.start / FRAMES_PER_SECOND:.1f} s to {phrase.stop / FRAMES_PER_SECOND:.1f} s"
        )
        remedy = f"The phrase from {span} is left out"
        inside = [label for label in labels if label.start_frame in phrase]
        if odd := next((label for label in inside if label.phoneme == UNDEFINED), None):
            cause = f"holds the undefined phoneme `{UNDEFINED}`"
            problems.append(Problem(files.labels, cause, remedy, odd.line))
        elif silent[frames].sum() > _LONGEST_SILENCE:
            cause = "has digital silence where vowels are labelled"
            problems.append(Problem(files.audio, cause, remedy))
        elif voiced[frames].sum() < _LEAST_VOICED * len(frames):
            problems.append(Problem(files.audio, "has no pitch where vowels are labelled", remedy))
        elif off_pitch(inside, streams.f0):
            problems.append(Problem(files.audio, "does not follow the labelled melody", remedy))
        else:
            phrases.append(phrase)
    if not phrases:
        remedy = "No phrase is left: check the audio against its labels"
        problems = problems or [Problem(files.labels, "has no phoneme as long as a frame", remedy)]
        raise BadFile.of(replace(problems[0], remedy=remedy), *problems[1:])
    return phrases, problems
