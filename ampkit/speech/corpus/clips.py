"""A corpus's clips: trimmed, analysed and cached, with what had to be left out and why."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import librosa
import numpy as np
from numpy.typing import NDArray

from ampkit.audio.io import AudioInfo, Levels, measure_levels, probe, read_audio
from ampkit.audio.mel import MelPreset, log_mel
from ampkit.audio.world import MIN_SAMPLE_RATE, rough_pitch
from ampkit.data.cache import (
    entry_path,
    file_digest,
    load_array_entry,
    read_array,
    run_jobs,
    store_array_entry,
)
from ampkit.data.identity import Recording, voice_traits
from ampkit.data.split import check_names
from ampkit.errors import BadFile, NothingUsable, Problem, UsageError
from ampkit.report.console import report_excluded, track
from ampkit.speech.corpus.discovery import Listing, Utterance
from ampkit.speech.corpus.loading import _ClipStats, _reason_to_exclude, _unlisted_audio, _warnings

_KIND = "mel-3"
_MARGIN_SECONDS = 0.05  # Kept on each side, since a soft consonant is below the threshold.
_SILENT = 1e-4  # A peak of three steps of 16-bit audio.
_SHORTEST_SECONDS = 0.1


log = logging.getLogger(__name__)

_CLIPS_FOR_A_WORKER = 300  # A worker takes as long to start as these do to analyse.


@dataclass(frozen=True)
class Measurements:
    frames: int  # Once trimmed.
    levels: Levels
    digest: str  # Of the mel.


@dataclass(frozen=True)
class Analysis:
    preset: MelPreset
    trim_db: float | None

    def samples(self, utterance: Utterance) -> NDArray[np.float64]:
        """Return the audio that the mel is taken from: a whole number of hops."""
        preset, path = self.preset, utterance.audio
        samples = read_audio(path, preset.sample_rate, utterance.span)
        if np.abs(samples).max(initial=0.0) < _SILENT:
            mixed = " once its channels are mixed" * (probe(path).channels > 1)
            raise BadFile(path, f"is silent{mixed}", "Record it again, or remove the line")
        if self.trim_db:
            _, (start, stop) = librosa.effects.trim(
                samples - samples.mean(),
                top_db=self.trim_db,
                frame_length=preset.fft,
                hop_length=preset.hop,
            )
            margin = round(_MARGIN_SECONDS * preset.sample_rate)
            samples = samples[max(start - margin, 0) : stop + margin]
        if len(samples) < _SHORTEST_SECONDS * preset.sample_rate:
            cause = f"holds only {len(samples) / preset.sample_rate:.2f} s of sound"
            raise BadFile(path, cause, "Record it again, or remove the line")
        samples = samples[: len(samples) - len(samples) % preset.hop]
        peak = max(np.abs(samples).max(), _SILENT)
        return samples * (preset.peak or min(peak, 1.0)) / peak

    def entry(self, cache: Path, utterance: Utterance, digest: Callable[[Path], str]) -> Path:
        settings = asdict(self) | {"span": utterance.span, "audio": digest(utterance.audio)}
        return entry_path(cache, _KIND, settings, [])

    def job(self, utterance: Utterance, entry: Path) -> Callable[[], Problem | None]:
        """Return picklable work that fills `entry`, or else returns what is wrong."""
        return functools.partial(_analyse, self, utterance, entry)

    def read_mel(self, utterance: Utterance, entry: Path) -> NDArray[np.float32]:
        locate = functools.partial(self.entry, utterance=utterance, digest=file_digest)
        return np.array(read_array(entry, utterance.audio, locate, self.job(utterance, entry)))


def load_measured(entry: Path) -> Measurements | None:
    record = load_array_entry(entry)
    if record is None:
        return None
    return Measurements(record["frames"], Levels(**record["levels"]), record["digest"])


def _analyse(analysis: Analysis, utterance: Utterance, entry: Path) -> Problem | None:
    try:
        mel = log_mel(analysis.samples(utterance), analysis.preset)
        levels = measure_levels(utterance.audio, utterance.span)
    except BadFile as error:
        return error.problem
    store_array_entry(entry, mel, {"frames": len(mel), "levels": asdict(levels)})
    return None


@dataclass(frozen=True)
class Clip:
    utterance: Utterance
    analysis: Analysis
    entry: Path  # In the cache.
    frames: int
    digest: str  # Of the mel.

    def mel(self) -> NDArray[np.float32]:
        """Return the natural-log mel, (frames, mels)."""
        return self.analysis.read_mel(self.utterance, self.entry)

    def pitch(self) -> NDArray[np.float64]:
        """Return a rough F0 in Hz, which is 0 where the clip is unvoiced."""
        samples = read_audio(self.utterance.audio, MIN_SAMPLE_RATE, self.utterance.span)
        return rough_pitch(samples, MIN_SAMPLE_RATE)

    def traits(self) -> list[float]:
        return voice_traits(self.pitch())


@dataclass(frozen=True)
class Corpus:
    clips: dict[str, Clip]
    excluded: dict[str, Problem]
    warnings: Sequence[Problem] = ()

    def recordings(self) -> dict[str, Recording]:
        return {name: Recording(x.digest, x.traits) for name, x in self.clips.items()}


def read_corpus(
    listing: Listing,
    analysis: Analysis,
    *,
    cache: Path,
    exclude: Collection[str],
    max_seconds: float,
    workers: int,
    report: Callable[[Mapping[str, Problem]], None] = report_excluded,
) -> Corpus:
    """`report` hears of most exclusions before the analysis, which may take minutes."""
    names = [utterance.name for utterance in listing.utterances]
    unwanted = check_names("data.exclude", exclude, [*names, *listing.problems])
    problems = {name: x for name, x in listing.problems.items() if name not in unwanted}
    usable: dict[str, Utterance] = {}
    entries = {}
    # Kaldi's segments share their recordings.
    header, digest = functools.cache(probe), functools.cache(file_digest)
    for utterance in track(listing.utterances, "Checking", len(names)):
        if (name := utterance.name) in unwanted:
            problems[name] = utterance.problem("is in data.exclude", "Left out as asked")
            continue
        try:
            if problem := _reason_to_exclude(utterance, header(utterance.audio), max_seconds):
                problems[name] = problem
            else:
                entries[name], usable[name] = analysis.entry(cache, utterance, digest), utterance
        except BadFile as error:
            problems[name] = utterance.audio_problem(error.problem)
    report({name: x for name, x in problems.items() if name not in unwanted})
    _report_conversions([header(x.audio) for x in usable.values()], analysis.preset.sample_rate)

    found = {name: load_measured(entry) for name, entry in entries.items()}
    jobs = {name: analysis.job(usable[name], entries[name]) for name in usable if not found[name]}
    results, late = run_jobs(jobs, min(workers, len(jobs) // _CLIPS_FOR_A_WORKER)), {}
    for name, problem in track(results, "Analysing", len(jobs), warm_up=workers):
        if problem:
            late[name] = usable[name].audio_problem(problem)
        else:
            found[name] = load_measured(entries[name])
    report(late)
    clips, stats = {}, []
    for name, utterance in usable.items():
        if measured := found[name]:
            clips[name] = Clip(utterance, analysis, entries[name], measured.frames, measured.digest)
            seconds = measured.frames / analysis.preset.frames_per_second
            stats.append(_ClipStats(utterance, header(utterance.audio), measured.levels, seconds))
    return Corpus(
        require_clips(clips, problems | late),
        problems | late,
        [*_warnings(stats), *_unlisted_audio(listing)],
    )


def require_clips(clips: dict[str, Clip], problems: Mapping[str, Problem]) -> dict[str, Clip]:
    if clips:
        return clips
    if not problems:
        raise UsageError("The corpus lists no clips. Check data.root.")
    remedy = Counter(problem.remedy for problem in problems.values()).most_common(1)[0][0]
    example = next(problem for problem in problems.values() if problem.remedy == remedy)
    message = f"None of the {len(problems)} clips can be used. For example, {example}"
    raise NothingUsable(message, problems)


def _report_conversions(infos: list[AudioInfo], sample_rate: int) -> None:
    rates = Counter(info.sample_rate for info in infos if info.sample_rate != sample_rate)
    if rates:
        counts = ", ".join(f"{count} from {rate} Hz" for rate, count in sorted(rates.items()))
        log.info("Clips resampled to %d Hz: %s.", sample_rate, counts)
    if stereo := sum(info.channels > 1 for info in infos):
        log.info("Clips mixed down to one channel: %d.", stereo)
