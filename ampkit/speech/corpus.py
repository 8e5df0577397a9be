"""A speech corpus, from its lists to cached mels, with what had to be left out and why."""

import functools
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.io import AudioInfo, probe
from ampkit.data.cache import file_digest
from ampkit.data.parallel import run_jobs
from ampkit.data.split import check_names
from ampkit.errors import BadFile, Problem, UsageError
from ampkit.report.console import track
from ampkit.speech.listing import Listing, Utterance
from ampkit.speech.recordings import Analysis, cached_frames, read_mel
from ampkit.speech.text import is_spoken

log = logging.getLogger(__name__)

_FASTEST_SPEECH = 60  # Characters a second. English is read at about 15.
_CLIPS_FOR_A_WORKER = 300  # A worker takes as long to start as these do to analyse.
_LISTED = 50


@dataclass(frozen=True)
class Clip:
    utterance: Utterance
    entry: Path  # In the cache.
    frames: int

    def mel(self) -> NDArray[np.float32]:
        """Return the natural-log mel, (frames, mels)."""
        return read_mel(self.entry)


@dataclass(frozen=True)
class Corpus:
    clips: dict[str, Clip]
    excluded: dict[str, Problem]


def read_corpus(
    listing: Listing,
    analysis: Analysis,
    *,
    cache: Path,
    exclude: Collection[str],
    max_seconds: float,
    workers: int,
) -> Corpus:
    names = [utterance.name for utterance in listing.utterances]
    unwanted = check_names("data.exclude", exclude, [*names, *listing.problems])
    problems = {name: x for name, x in listing.problems.items() if name not in unwanted}
    usable: dict[str, Utterance] = {}
    entries, infos = {}, []
    # Kaldi's segments share their recordings.
    header, digest = functools.cache(probe), functools.cache(file_digest)
    for utterance in track(listing.utterances, "Checking", len(names)):
        if (name := utterance.name) in unwanted:
            problems[name] = utterance.problem("is in data.exclude", "Left out as asked")
            continue
        try:
            if problem := _screen(utterance, header(utterance.audio), max_seconds):
                problems[name] = problem
            else:
                entries[name], usable[name] = analysis.entry(cache, utterance, digest), utterance
                infos.append(header(utterance.audio))
        except BadFile as error:
            problems[name] = _at_its_line(utterance, error.problem)
    report_excluded({name: x for name, x in problems.items() if name not in unwanted})
    _report_conversions(infos, analysis.preset.sample_rate)

    frames = {name: cached_frames(entry) for name, entry in entries.items()}
    jobs = {name: analysis.job(usable[name], entries[name]) for name in usable if not frames[name]}
    results, late = run_jobs(jobs, min(workers, len(jobs) // _CLIPS_FOR_A_WORKER)), {}
    for name, result in track(results, "Analysing", len(jobs), warm_up=workers):
        if isinstance(result, Problem):
            late[name] = _at_its_line(usable[name], result)
        else:
            frames[name] = result
    report_excluded(late)
    clips = {name: Clip(x, entries[name], n) for name, x in usable.items() if (n := frames[name])}
    return Corpus(check_any(clips, problems | late), problems | late)


def report_excluded(problems: Mapping[str, Problem]) -> None:
    ordered = sorted(problems.items(), key=lambda item: (item[1].file, item[1].line or 0))
    for name, problem in ordered[:_LISTED]:
        log.warning("Excluded %s: %s", name, problem)
    if rest := ordered[_LISTED:]:
        log.warning(
            "Excluded %d more: %s.", len(rest), ", ".join(n for n, _ in rest[: _LISTED * 10])
        )


def check_any(clips: dict[str, Clip], problems: Mapping[str, Problem]) -> dict[str, Clip]:
    if clips:
        return clips
    if not problems:
        raise UsageError("The corpus lists no clips. Check data.root.")
    remedy = Counter(problem.remedy for problem in problems.values()).most_common(1)[0][0]
    example = next(problem for problem in problems.values() if problem.remedy == remedy)
    raise UsageError(f"None of the {len(problems)} clips can be used. For example, {example}")


def _screen(utterance: Utterance, info: AudioInfo, max_seconds: float) -> Problem | None:
    """Find what is wrong without decoding the audio, which may be hours long."""
    start, end = utterance.span or (0.0, None)
    seconds = min(end or info.seconds, info.seconds) - start
    if not any(map(is_spoken, utterance.text)):
        cause = "has only punctuation for its text" if utterance.text else "has no text"
        return utterance.problem(cause, "Write what is said, or remove the line")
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


def _at_its_line(utterance: Utterance, problem: Problem) -> Problem:
    return utterance.problem(f"{problem.file} {problem.cause}", problem.remedy)


def _report_conversions(infos: list[AudioInfo], sample_rate: int) -> None:
    rates = Counter(info.sample_rate for info in infos if info.sample_rate != sample_rate)
    if rates:
        counts = ", ".join(f"{count} from {rate} Hz" for rate, count in sorted(rates.items()))
        log.info("Clips resampled to %d Hz: %s.", sample_rate, counts)
    if stereo := sum(info.channels > 1 for info in infos):
        log.info("Clips mixed down to one channel: %d.", stereo)
