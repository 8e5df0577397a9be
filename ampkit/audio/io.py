"""Reading and writing audio files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from ampkit.errors import BadFile
from ampkit.files import atomic_write

SUFFIXES = (".wav", ".flac", ".aif", ".aiff", ".ogg", ".mp3")  # Lossless first.


@dataclass(frozen=True)
class AudioInfo:
    sample_rate: int
    channels: int
    seconds: float


def probe(path: Path) -> AudioInfo:
    """Read a file's header alone."""
    try:
        info = soundfile.info(path)
    except soundfile.LibsndfileError as error:
        raise _unreadable(path, error) from error
    return AudioInfo(info.samplerate, info.channels, info.duration)


def read_audio(
    path: Path, sample_rate: int, span: tuple[float, float | None] | None = None
) -> NDArray[np.float64]:
    """Return mono samples at `sample_rate`, of the whole file or of a `span` in seconds."""
    start = stop = None
    if span:
        start, stop = (x and round(x * probe(path).sample_rate) for x in span)
    try:
        channels, native_rate = soundfile.read(
            path, start=int(start or 0), stop=stop, always_2d=True
        )
    except soundfile.LibsndfileError as error:
        raise _unreadable(path, error) from error
    samples = channels.mean(axis=1)
    if not (finite := np.isfinite(samples)).all():
        cause = f"holds NaN or infinite samples, first at {finite.argmin() / native_rate:.2f} s"
        raise BadFile(path, cause, "Export the recording again")
    if native_rate == sample_rate:
        return samples
    import librosa  # Takes seconds, and most corpora need no resampling.

    return librosa.resample(samples, orig_sr=native_rate, target_sr=sample_rate)


def write_wav(path: Path, samples: NDArray[np.float64], sample_rate: int) -> None:
    """Write 16-bit mono, turned down if it would clip."""
    peak = max(1.0, np.abs(samples).max(initial=0.0))
    with atomic_write(path) as file:
        soundfile.write(file, samples / peak, sample_rate, format="WAV", subtype="PCM_16")


def _unreadable(path: Path, error: soundfile.LibsndfileError) -> BadFile:
    cause = f"cannot be read as audio ({error.error_string.rstrip('.')})"
    return BadFile(path, cause, "Export it again as WAV or FLAC")
