"""Clips and corpora: trimmed audio, cached mels, and what is derived from a whole corpus."""

import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import librosa
import numpy as np
from numpy.typing import NDArray

from ampkit.audio.io import read_audio
from ampkit.audio.levels import Levels, read_with_levels
from ampkit.audio.mel import MelPreset, at_training_level, log_mel
from ampkit.audio.world import MIN_SAMPLE_RATE, rough_pitch
from ampkit.data.cache import (
    entry_path,
    file_digest,
    load_array_entry,
    load_entry,
    read_array,
    store_array_entry,
    store_entry,
)
from ampkit.data.identity import Recording, voice_traits
from ampkit.data.split import HashSplit
from ampkit.data.stats import count_symbols
from ampkit.errors import BadFile, NothingUsable, Problem, UsageError
from ampkit.speech.config import FeatureConfig, SpeechDataConfig
from ampkit.speech.corpus.discovery import Utterance
from ampkit.speech.text.english import looks_english
from ampkit.speech.text.symbols import TextRules, format_symbols, suits_phonemes

log = logging.getLogger(__name__)

_KIND = "mel-4"  # Names the cache's entries. Raise the number when their contents change.
_TRAITS_KIND = "traits-1"
# The margin kept at each end, so that trimming does not cut off soft consonants.
_MARGIN_SECONDS = 0.05
_SILENT = 1e-4  # Audio with a lower peak is silent. This is 3 steps of a 16-bit sample.
_SHORTEST_SECONDS = 0.1
# Hash the name without the speaker's folder, so that a sentence is held out for all of its
# speakers or for none.
_SPLIT = HashSplit(0.04, ticket=lambda name: name.rpartition("/")[2])


@dataclass(frozen=True)
class Analysis:
    """The settings that turn a clip's audio into a mel, and the cache of those mels."""

    preset: MelPreset
    trim_db: float | None

    def samples(self, utterance: Utterance) -> NDArray[np.float64]:
        """Return the mel's audio: resampled, trimmed, scaled, and a whole number of hops long."""
        path = utterance.audio
        return self._trimmed(read_audio(path, self.preset.sample_rate, utterance.span), path)

    def _trimmed(self, samples: NDArray[np.float64], path: Path) -> NDArray[np.float64]:
        preset = self.preset
        if np.abs(samples).max(initial=0.0) < _SILENT:
            raise BadFile(path, "is silent", "Record it again, or remove the line")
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
        return at_training_level(samples, preset)

    def entry(self, cache: Path, utterance: Utterance) -> Path:
        """Return the path in the cache for a clip's mel, by its audio and these settings."""
        settings = asdict(self) | {"span": utterance.span, "audio": file_digest(utterance.audio)}
        return entry_path(cache, _KIND, settings, [])

    def store(self, utterance: Utterance, entry: Path) -> Problem | None:
        """Compute a clip's mel and write it to `entry`, or return what is wrong with the audio."""
        path = utterance.audio
        try:
            samples, levels = read_with_levels(path, self.preset.sample_rate, utterance.span)
            mel = log_mel(self._trimmed(samples, path), self.preset)
        except BadFile as error:
            return error.problem
        store_array_entry(entry, mel, {"frames": len(mel), "levels": asdict(levels)})
        return None

    def load(self, utterance: Utterance, entry: Path) -> "tuple[Clip, Levels] | None":
        """Return the clip that is cached at `entry` and its audio's levels, if there is one."""
        record = load_array_entry(entry)
        if record is None:
            return None
        clip = Clip(utterance, self, entry.parent, entry.name, record["frames"], record["digest"])
        return clip, Levels(**record["levels"])

    def restore(self, cache: Path, rows: Sequence[Sequence[Any]]) -> "dict[str, Clip]":
        """Make clips of what `Clip.stored` returned."""
        clips, folder, path = {}, cache / _KIND, functools.cache(Path)
        for name, speaker, text, audio, span, file, line, held_out, entry, frames, digest in rows:
            place = path(audio), span and tuple(span), path(file), line
            utterance = Utterance(name, speaker, text, *place, held_out)
            clips[name] = Clip(utterance, self, folder, entry, frames, digest)
        return clips


@dataclass(frozen=True)
class Clip:
    """A usable utterance whose mel is in the cache."""

    utterance: Utterance
    analysis: Analysis
    folder: Path
    entry_name: str
    frames: int  # The mel's length, after trimming silence.
    digest: str  # A hash of the mel.

    @property
    def entry(self) -> Path:
        """The mel's path in the cache."""
        return self.folder / self.entry_name

    @property
    def seconds(self) -> float:
        return self.frames / self.analysis.preset.frames_per_second

    def mel(self) -> NDArray[np.float32]:
        """Return the natural-log mel, (frames, mels)."""
        locate = functools.partial(self.analysis.entry, utterance=self.utterance)
        recompute = functools.partial(self.analysis.store, self.utterance, self.entry)
        return np.array(read_array(self.entry, self.utterance.audio, locate, recompute))

    def pitch(self) -> NDArray[np.float64]:
        """Return a rough F0 in Hz, which is 0 where the clip is unvoiced."""
        samples = read_audio(self.utterance.audio, MIN_SAMPLE_RATE, self.utterance.span)
        return rough_pitch(samples, MIN_SAMPLE_RATE)

    def traits(self) -> list[float]:
        """Return `voice_traits`. They are cached, since only the audio can give them."""
        entry = self.folder.with_name(_TRAITS_KIND) / self.entry_name
        traits = load_entry(entry)
        if traits is None:
            traits = voice_traits(self.pitch())
            with suppress(UsageError):  # A cache that has every mel may be read-only.
                store_entry(entry, traits)
        return traits

    def stored(self) -> list[Any]:
        """Return the clip as JSON."""
        x = self.utterance
        place = str(x.audio), x.span, str(x.file), x.line
        mel = self.entry_name, self.frames, self.digest
        return [x.name, x.speaker, x.text, *place, x.held_out, *mel]


@dataclass(frozen=True)
class Corpus:
    """The usable clips by name, the reason for each exclusion, and warnings about the rest."""

    clips: dict[str, Clip]
    excluded: dict[str, Problem]
    warnings: Sequence[Problem] = ()

    @functools.cached_property
    def recordings(self) -> dict[str, Recording]:
        return {
            name: Recording(x.digest, x.traits, f"{x.utterance.speaker}: {x.utterance.text}")
            for name, x in self.clips.items()
        }

    def split(self, data: SpeechDataConfig, held_out: Mapping[str, bool]) -> dict[str, list[str]]:
        """Return the clip names of "train" and "valid". Clips in `held_out` keep their split."""
        listed = data.valid or [name for name, x in self.clips.items() if x.utterance.held_out]
        # Do not warn about the demo corpus's duplicates, which the user cannot remove.
        return _SPLIT.divide(
            self.recordings, self.excluded, listed, held_out, name_copies=bool(data.root)
        )

    def symbol_counts(self, rules: TextRules) -> tuple[Counter[str], list[Problem]]:
        """Count each symbol, and return a warning for each line that introduces a rare one."""
        lines = (clip.utterance for clip in self.clips.values())
        uses = ((x.file, x.line, rules.symbols(x.text, training=True)[:-1]) for x in lines)
        return count_symbols(uses, format_symbols)

    def text_rules(self, features: FeatureConfig) -> TextRules:
        """Choose the text rules from the settings and from the language of the transcripts."""
        texts = [clip.utterance.text for clip in self.clips.values()]
        phonemes = bool(features.phonemes) and not features.espeak
        if features.english is not None:
            english = features.english
        elif features.espeak:
            english = features.espeak.startswith("en-")
        else:
            english = looks_english(texts)
            if phonemes and not english:
                log.warning(
                    "features.phonemes reads English, and the transcripts do not look English. "
                    "For another language, set features.espeak to its code, such as de."
                )
        english = english or phonemes
        if features.phonemes is None and english and not features.espeak:
            phonemes = suits_phonemes(texts)
        # Detect Turkish, where ı is half as common as i. The threshold ignores a few Turkish names
        # in other text.
        whole = "".join(texts)
        dotless_i = not english and 10 * whole.count("ı") > whole.count("i")
        return TextRules(features.lowercase, english, phonemes, dotless_i, features.espeak)


def require_clips(clips: Mapping[str, Clip], problems: Mapping[str, Problem]) -> None:
    """Raise if no clip is usable, with an example of the most common problem."""
    if clips:
        return
    if not problems:
        raise UsageError("The corpus lists no clips. Check data.root.")
    remedy = Counter(problem.remedy for problem in problems.values()).most_common(1)[0][0]
    example = next(problem for problem in problems.values() if problem.remedy == remedy)
    message = f"None of the {len(problems)} clips can be used. For example, {example}"
    raise NothingUsable(message, problems)
