"""Loading a speech corpus: check each clip, compute its mel, and report what is wrong."""

import functools
import logging
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ampkit.audio.io import AudioInfo
from ampkit.audio.levels import Levels
from ampkit.audio.mel import PRESETS
from ampkit.data import index
from ampkit.data.cache import audio_info, cache_root, gone_from_cache, run_jobs, usable_cores
from ampkit.data.split import check_names
from ampkit.data.stats import CorpusReport
from ampkit.errors import BadFile, Problem
from ampkit.report.console import report_excluded, track
from ampkit.speech.config import FeatureConfig, SpeechConfig, SpeechDataConfig
from ampkit.speech.corpus.clips import Analysis, Clip, Corpus, require_clips
from ampkit.speech.corpus.demo import demo_corpus
from ampkit.speech.corpus.discovery import Utterance, list_corpus
from ampkit.speech.text.espeak import check_language
from ampkit.speech.text.symbols import is_spoken

log = logging.getLogger(__name__)

_CLIPS_FOR_A_WORKER = 300  # Starting a worker takes as long as analysing this many clips.
# The fastest plausible speech, in characters a second. English is read at about 15.
_FASTEST_SPEECH = 60
# Warn if a clip's duration differs from what its text predicts by both this factor and this many
# seconds. The second condition spares short clips, since one word may be said at any pace.
_ODD_PACE = 2.0
_SPARE_SECONDS = 1.0
_LONG_SILENCE = 2.0  # Seconds.
_PITCHED_CLIPS = 100  # Only the report needs F0, so it is estimated from this many clips at most.
_MAX_PLOTTED_SPEAKERS = 8  # More speakers than this share one pitch histogram.
_SHOWN_CLIPS = 5


def load_corpus(data: SpeechDataConfig, features: FeatureConfig, *, report: bool = True) -> Corpus:
    """Read the corpus at `data.root`, or the demo corpus, and `report` the excluded clips."""
    if features.espeak:
        check_language(features.espeak)  # Fail before the slow analysis.
    cache, analysis = cache_root(data.cache), Analysis(PRESETS[features.mel], features.trim_db)
    root = Path(data.root) if data.root else demo_corpus(cache)

    def read() -> dict[str, Any]:
        corpus = _read(root, data, analysis, report_excluded if report else lambda _: None)
        return {
            "clips": [clip.stored() for clip in corpus.clips.values()],
            "excluded": {name: index.store_problem(x) for name, x in corpus.excluded.items()},
            "warnings": list(map(index.store_problem, corpus.warnings)),
        }

    settings = [data.format, data.encoding, data.audio, data.exclude, data.max_seconds]
    stored = index.remembered(cache, root, ["speech", settings, asdict(analysis), report], read)
    return Corpus(
        analysis.restore(cache, stored["clips"]),
        {name: index.load_problem(x) for name, x in stored["excluded"].items()},
        list(map(index.load_problem, stored["warnings"])),
    )


def corpus_report(config: SpeechConfig) -> CorpusReport:
    """Make the checks that training makes, and return what `ampkit-check` shows."""
    corpus = load_corpus(config.data, config.features, report=False)
    corpus.split(config.data, {})  # Called only for its warnings and errors.
    counts, rare = corpus.symbol_counts(corpus.text_rules(config.features))
    seconds = {name: clip.seconds for name, clip in corpus.clips.items()}
    clips = list(corpus.clips.values())
    speakers = Counter(clip.utterance.speaker for clip in clips)
    few = len(speakers) <= _MAX_PLOTTED_SPEAKERS
    pitches: dict[str, list[float]] = defaultdict(list)
    for clip in clips[:: len(clips) // _PITCHED_CLIPS + 1]:
        f0 = clip.pitch()
        pitches[clip.utterance.speaker if few else "All speakers"] += f0[f0 > 0].tolist()
    return CorpusReport(
        "clip",
        corpus.excluded,
        [*corpus.warnings, *rare],
        seconds,
        pitches,
        counts,
        speakers,
        understood={"The first clips": [_describe(x.utterance) for x in clips[:_SHOWN_CLIPS]]},
    )


def _read(
    root: Path,
    data: SpeechDataConfig,
    analysis: Analysis,
    report: Callable[[Mapping[str, Problem]], None],
) -> Corpus:
    """List, check and analyse the clips.

    `report` is called with the excluded clips twice: before the mels are computed, which may take
    minutes, and afterwards with the clips that failed only then.
    """
    chosen, cache = None if data.format == "auto" else data.format, cache_root(data.cache)
    listing = list_corpus(root, chosen, data.encoding, Path(data.audio) if data.audio else None)
    names = [utterance.name for utterance in listing.utterances]
    unwanted = check_names("data.exclude", data.exclude, [*names, *listing.problems])
    problems = {name: x for name, x in listing.problems.items() if name not in unwanted}
    # Each utterance, with its mel's path in the cache.
    usable: dict[str, tuple[Utterance, Path]] = {}
    for utterance in track(listing.utterances, "Checking", len(names)):
        name = utterance.name
        if name in unwanted:
            problems[name] = utterance.problem("is in data.exclude", "Left out as asked")
            continue
        try:
            problem = _reason_to_exclude(utterance, audio_info(utterance.audio), data.max_seconds)
            if problem:
                problems[name] = problem
            else:
                usable[name] = utterance, analysis.entry(cache, utterance)
        except BadFile as error:
            problems[name] = utterance.audio_problem(error.problem)
    report({name: x for name, x in problems.items() if name not in unwanted})
    infos = {name: audio_info(utterance.audio) for name, (utterance, _) in usable.items()}
    _report_conversions(infos.values(), analysis.preset.sample_rate)

    found, failed = _analyse(analysis, usable, data.prepare_workers or usable_cores())
    report(failed)
    problems |= failed
    clips = {name: clip for name, (clip, _) in found.items()}
    require_clips(clips, problems)
    levels = {name: each for name, (_, each) in found.items()}
    return Corpus(clips, problems, [*_warnings(clips, infos, levels), *listing.warnings])


def _analyse(
    analysis: Analysis, usable: Mapping[str, tuple[Utterance, Path]], workers: int
) -> tuple[dict[str, tuple[Clip, Levels]], dict[str, Problem]]:
    """Compute the mels that the cache lacks. Return the clips, and the failures."""
    jobs, failed = {}, {}
    for name, (utterance, entry) in usable.items():
        problem = index.recall_flaw(utterance.audio, entry.name)
        if problem:
            failed[name] = utterance.audio_problem(problem)
        elif not analysis.load(utterance, entry):
            jobs[name] = functools.partial(analysis.store, utterance, entry)
    results = run_jobs(jobs, min(workers, len(jobs) // _CLIPS_FOR_A_WORKER))
    for name, problem in track(results, "Analysing", len(jobs), warm_up=workers):
        utterance, entry = usable[name]
        if problem:
            index.learn_flaw(utterance.audio, entry.name, problem)
            failed[name] = utterance.audio_problem(problem)
    found = {}
    for name, (utterance, entry) in usable.items():
        if name not in failed:
            clip = analysis.load(utterance, entry)
            if clip is None:
                raise gone_from_cache(entry)
            found[name] = clip
    return found, failed


def _report_conversions(infos: Collection[AudioInfo], sample_rate: int) -> None:
    rates = Counter(info.sample_rate for info in infos if info.sample_rate != sample_rate)
    if rates:
        counts = ", ".join(f"{count} from {rate} Hz" for rate, count in sorted(rates.items()))
        log.info("Clips resampled to %d Hz: %s.", sample_rate, counts)
    stereo = sum(info.channels > 1 for info in infos)
    if stereo:
        log.info("Clips mixed down to one channel: %d.", stereo)


def _reason_to_exclude(utterance: Utterance, info: AudioInfo, max_seconds: float) -> Problem | None:
    """Check a clip from its text and audio header alone, since the audio may be hours long."""
    start, end = utterance.span or (0.0, None)
    seconds = min(end or info.seconds, info.seconds) - start
    if not any(map(is_spoken, utterance.text)):
        cause = "has only punctuation for its text" if utterance.text else "has no text"
        return utterance.problem(cause, "Write what is said, or remove the line")
    if utterance.span and (seconds <= 0 or (end or 0) > info.seconds + 0.5):
        cause = f"runs past the end of {utterance.audio.name}, at {info.seconds:.1f} s"
        return utterance.problem(cause, "Correct its times, which are in seconds")
    if seconds > max_seconds:
        cause = f"lasts {seconds:.1f} s, which is over data.max_seconds={max_seconds:g}"
        return utterance.problem(cause, "Split it into sentences, or raise the limit")
    if len(utterance.text) > _FASTEST_SPEECH * seconds:
        cause = f"has {len(utterance.text)} characters for {seconds:.1f} s of audio"
        return utterance.problem(cause, "Check that the text and the audio belong together")
    return None


def _warnings(
    clips: Mapping[str, Clip], infos: Mapping[str, AudioInfo], levels: Mapping[str, Levels]
) -> Iterator[Problem]:
    """Yield warnings about clips that are unusual, but are still trained on."""
    rate = statistics.mode(infos[name].sample_rate for name in clips)
    channels = statistics.mode(infos[name].channels for name in clips)
    paces = defaultdict(list)
    for clip in clips.values():
        paces[clip.utterance.speaker].append(clip.seconds / _length(clip.utterance.text))
    usual_pace = {speaker: statistics.median(each) for speaker, each in paces.items()}
    for name, clip in clips.items():
        utterance, seconds = clip.utterance, clip.seconds
        flaws = _audio_flaws(utterance.audio, levels[name], infos[name], rate, channels)
        yield from map(utterance.audio_problem, flaws)
        expected = usual_pace[utterance.speaker] * _length(utterance.text)
        low, high = sorted((seconds, expected))
        if high > max(_ODD_PACE * low, low + _SPARE_SECONDS):
            cause = (
                f"has a text that is too {'long' if expected > seconds else 'short'} for "
                f"{seconds:.1f} s of speech: at this speaker's pace it takes {expected:.1f} s"
            )
            yield utterance.problem(cause, "Check that the text and the audio belong together")


def _audio_flaws(
    path: Path, levels: Levels, info: AudioInfo, rate: int, channels: int
) -> Iterator[Problem]:
    """Yield warnings about a clip's audio. `rate` and `channels` are the corpus's usual ones."""
    yield from levels.flaws(path)
    if levels.pause > _LONG_SILENCE:
        cause = f"has {levels.pause:.1f} s of silence from {levels.pause_at:.1f} s"
        yield Problem(path, cause, "Split it there: attention loses its place in a pause")
    if levels.edges > 2 * _LONG_SILENCE:
        cause = f"has {levels.edges:.1f} s of silence at its ends"
        yield Problem(path, cause, "It is trimmed, unless features.trim_db is null")
    if info.sample_rate != rate:
        cause = f"is at {info.sample_rate} Hz, and most clips are at {rate} Hz"
        yield Problem(path, cause, "It is resampled, but may sound different")
    if info.channels > channels:
        yield Problem(path, f"has {info.channels} channels", "Mixed down to one")


def _describe(utterance: Utterance) -> str:
    """Show how a line was understood, so that the user can see a column in the wrong role."""
    audio = str(utterance.audio)
    if utterance.span:
        start, end = utterance.span
        audio += f" from {start:g} s" if end is None else f" from {start:g} to {end:g} s"
    return (
        f"{utterance.file}:{utterance.line}: clip {utterance.name}, speaker {utterance.speaker}, "
        f"text `{utterance.text}`, audio {audio}"
    )


def _length(text: str) -> int:
    return len(text) + 4 * sum(map(str.isdigit, text))  # Count each digit as a word of 5 letters.
