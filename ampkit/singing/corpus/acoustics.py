"""Cached WORLD features of whole recordings. Worker processes import this, so it avoids torch."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from ampkit.audio.analysis import WorldSettings, analyse
from ampkit.audio.io import read_audio
from ampkit.audio.levels import Levels, read_with_levels
from ampkit.audio.world import FRAMES_PER_SECOND, Array, Streams
from ampkit.data.cache import entry_path, load_array_entry, read_array, store_array_entry
from ampkit.data.identity import voice_traits
from ampkit.errors import BadFile, Problem, UsageError

_KINDS = {"harvest": "world-4", "quick": "world-quick-2"}
_EXCERPT_KIND = "excerpt-1"


@dataclass(frozen=True)
class Acoustics:
    """A recording's features, which stay on disk until frames are asked for."""

    entry: Path  # The features' path in the cache.
    audio: Path
    settings: WorldSettings
    digest: str  # A hash of the features.
    frames: int
    repaired_frames: int
    bandwidth: float
    levels: Levels
    tuning: float = 0.0  # The semitones by which the recording is above its notes at A440.

    def read(self, start: int, end: int) -> Streams:
        """Return frames [start, end) in tune with A440, which is how a voice should sing."""
        streams = self.as_recorded(start, end)
        return replace(streams, f0=streams.f0 * 2 ** (-self.tuning / 12))

    def as_recorded(self, start: int, end: int) -> Streams:
        """Return frames [start, end). Past the end of the audio, the last frame is repeated."""
        rows = np.minimum(np.arange(start, end), self.frames - 1)
        table = read_array(
            self.entry,
            self.audio,
            lambda cache: cache_entry(cache, self.audio, self.settings),
            lambda: extract(self.entry, self.audio, self.settings),
        )
        return Streams.unpack(table.take(rows, axis=0))

    def traits(self) -> list[float]:
        """Summarise the pitch, so that a resumed run can recognise a re-encoded recording."""
        return voice_traits(self.as_recorded(0, self.frames).f0)

    def excerpt(self, frames: range) -> Array:
        """Return the sound of some frames. It is cached, since every preview plays the same."""
        start, stop = (
            frame * self.settings.sample_rate // FRAMES_PER_SECOND
            for frame in (frames.start, frames.stop)
        )
        key = {"features": self.entry.name, "samples": (start, stop)}
        entry = entry_path(self.entry.parents[1], _EXCERPT_KIND, key, [])
        if load_array_entry(entry):
            return np.load(entry.with_suffix(".npy"))
        samples = read_audio(self.audio, self.settings.sample_rate)[start:stop]
        # Keep it only if the file is still the one that these features are of.
        if cache_entry(self.entry.parents[1], self.audio, self.settings) == self.entry:
            with suppress(UsageError):  # A cache that has all the features may be read-only.
                store_array_entry(entry, samples, {})
        return samples


def cache_entry(cache: Path, audio: Path, settings: WorldSettings) -> Path:
    named = asdict(settings)
    kind = _KINDS[named.pop("method")]
    return entry_path(cache, kind, named, [audio])


def load(entry: Path, audio: Path, settings: WorldSettings) -> Acoustics | None:
    """Return the features stored under `entry`, or None if they are absent or damaged."""
    record = load_array_entry(entry)
    if record is None:
        return None
    levels = Levels(**record.pop("levels"))
    return Acoustics(entry, audio, settings, **record, levels=levels)


def extract(entry: Path, audio: Path, settings: WorldSettings) -> Problem | None:
    """Analyse `audio` into the cache, or return what is wrong with it."""
    try:
        samples, levels = read_with_levels(audio, settings.sample_rate)
    except BadFile as error:
        return error.problem
    if not samples.any():
        return Problem(audio, "is digital silence throughout", "Export the recording again")
    analysis = analyse(samples, settings)
    record = {
        "frames": len(analysis.streams.f0),
        "repaired_frames": analysis.repaired_frames,
        "bandwidth": analysis.bandwidth,
        "levels": asdict(levels),
    }
    store_array_entry(entry, analysis.streams.packed(), record)
    return None
