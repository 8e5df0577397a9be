"""Judging clips: before their audio is decoded, and then against the rest of the corpus."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ampkit.audio.io import SUFFIXES, AudioInfo, Levels
from ampkit.errors import Problem, some_of
from ampkit.speech.corpus.discovery import AudioFinder, Listing, Utterance, visible_paths
from ampkit.speech.text.symbols import is_spoken

_FASTEST_SPEECH = 60  # Characters a second. English is read at about 15.
_ODD_PACE = 2.0  # Times a speaker's usual, or a part of it.
_SPARE_SECONDS = 1.0  # By which a clip must also miss: one word may be utterance at any pace.
_LONG_SILENCE = 2.0  # Seconds.


class _ClipStats(NamedTuple):
    utterance: Utterance
    info: AudioInfo
    levels: Levels
    seconds: float  # Once trimmed.


def _reason_to_exclude(utterance: Utterance, info: AudioInfo, max_seconds: float) -> Problem | None:
    """Find what is wrong without decoding the audio, which may be hours long."""
    start, end = utterance.span or (0.0, None)
    seconds = min(end or info.seconds, info.seconds) - start
    if not any(map(is_spoken, utterance.text)):
        cause = "has only punctuation for its text" if utterance.text else "has no text"
        return utterance.problem(cause, "Write what is utterance, or remove the line")
    if utterance.span and (seconds <= 0 or (end or 0) > info.seconds + 0.5):
        cause = f"runs past the end of {utterance.audio.name}, at {info.seconds:.1f} s"
        return utterance.problem(cause, "Correct its line in `segments`")
    if seconds > max_seconds:
        cause = f"lasts {seconds:.1f} s, which is over data.max_seconds={max_seconds:g}"
        return utterance.problem(cause, "Split it into sentences, or raise the limit")
    if len(utterance.text) > _FASTEST_SPEECH * seconds:
        cause = f"has {len(utterance.text)} characters for {seconds:.1f} s of audio"
        return utterance.problem(cause, "Check that the text and the audio belong together")
    return None


def _warnings(clips: Sequence[_ClipStats]) -> Iterator[Problem]:
    """Say what is odd about clips that are trained on all the same."""
    rate = Counter(clip.info.sample_rate for clip in clips).most_common(1)[0][0]
    channels = Counter(clip.info.channels for clip in clips).most_common(1)[0][0]
    paces = defaultdict(list)
    for clip in clips:
        paces[clip.utterance.speaker].append(clip.seconds / _length(clip.utterance.text))
    usual = {speaker: statistics.median(each) for speaker, each in paces.items()}
    for utterance, info, levels, seconds in clips:
        flaws = [*levels.flaws(utterance.audio), *_silences(utterance, levels)]
        if info.sample_rate != rate:
            cause = f"is at {info.sample_rate} Hz, and most clips are at {rate} Hz"
            flaws.append(
                Problem(utterance.audio, cause, "It is resampled, but may sound unlike them")
            )
        if info.channels > channels:
            flaws.append(
                Problem(utterance.audio, f"has {info.channels} channels", "Mixed down to one")
            )
        yield from map(utterance.audio_problem, flaws)
        expected = usual[utterance.speaker] * _length(utterance.text)
        low, high = sorted((seconds, expected))
        if high > max(_ODD_PACE * low, low + _SPARE_SECONDS):
            cause = (
                f"has a text that is too {'long' if expected > seconds else 'short'} for "
                f"{seconds:.1f} s of speech: at this speaker's pace it takes {expected:.1f} s"
            )
            yield utterance.problem(cause, "Check that the text and the audio belong together")


def _unlisted_audio(listing: Listing) -> Iterator[Problem]:
    """Point out the audio files that lie among the clips, and that no line names."""
    named = {x.audio.with_suffix("") for x in listing.utterances}
    broken = {AudioFinder.stem(name.partition(" (line")[0]) for name in listing.problems}
    for folder in sorted({path.parent for path in named}):
        audio = (path for path in visible_paths(folder) if path.suffix.lower() in SUFFIXES)
        if spare := [
            x.name for x in audio if x.with_suffix("") not in named and x.stem not in broken
        ]:
            cause = f"has audio that no line lists: {some_of(spare, 5)}"
            yield Problem(folder, cause, "Add lines for it, if it is to be trained on")


def _length(text: str) -> int:
    return len(text) + 4 * sum(map(str.isdigit, text))  # A digit is utterance as a word.


def _silences(utterance: Utterance, levels: Levels) -> Iterator[Problem]:
    if levels.pause > _LONG_SILENCE:
        cause = f"has {levels.pause:.1f} s of silence from {levels.pause_at:.1f} s"
        yield Problem(
            utterance.audio, cause, "Split it there: attention loses its place in a pause"
        )
    if levels.edges > 2 * _LONG_SILENCE:
        cause = f"has {levels.edges:.1f} s of silence at its ends"
        yield Problem(utterance.audio, cause, "It is trimmed, unless features.trim_db is null")
