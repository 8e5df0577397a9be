"""Reading and writing audio files."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from ampkit import limits
from ampkit.errors import BadFile
from ampkit.files import open_file, write_bytes

SUFFIXES = (".wav", ".flac", ".aif", ".aiff", ".ogg", ".mp3")  # Lossless first.
Span = tuple[float, float | None]  # In seconds. None is the end of the file.
_BLOCK_SAMPLES = 2**22  # Over all channels.


@dataclass(frozen=True)
class AudioInfo:
    sample_rate: int
    channels: int
    seconds: float


def probe(path: Path) -> AudioInfo:
    """Read a file's header alone."""
    with _opened(path) as sound:
        return AudioInfo(sound.samplerate, sound.channels, sound.frames / sound.samplerate)


def read_blocks(
    path: Path, span: Span | None, *, multiple: int = 1
) -> Iterator[NDArray[np.float64]]:
    """Yield (samples, channels) as they are stored, in blocks of a `multiple` of samples."""
    with _opened(path) as sound:
        rate, (begin, end) = sound.samplerate, span or (0.0, None)
        start, stop = (
            round(min(time * rate, sound.frames)) for time in (begin, end or sound.frames)
        )
        limits.check_seconds(path, (stop - start) / rate, "Split it into shorter recordings")
        size = max(_BLOCK_SAMPLES // sound.channels // multiple, 1) * multiple
        if start:
            sound.seek(start)
        while len(block := sound.read(min(size, stop - start), always_2d=True)):
            if not (finite := np.isfinite(block).all(axis=1)).all():
                seconds = (start + finite.argmin()) / rate
                cause = f"holds NaN or infinite samples, first at {seconds:.2f} s"
                raise BadFile(path, cause, "Export the recording again")
            yield block
            start += len(block)


def read_audio(path: Path, sample_rate: int, span: Span | None = None) -> NDArray[np.float64]:
    """Return mono samples at `sample_rate`, of the whole file or of a `span`."""
    samples = np.concatenate([[], *(block.mean(axis=1) for block in read_blocks(path, span))])
    if (native_rate := probe(path).sample_rate) == sample_rate:
        return samples
    import librosa  # Takes seconds, and most corpora need no resampling.

    return librosa.resample(samples, orig_sr=native_rate, target_sr=sample_rate)


def encode_wav(samples: NDArray[np.float64], sample_rate: int) -> bytes:
    """Return a 16-bit mono WAV file, turned down if it would clip."""
    peak, buffer = max(1.0, np.abs(samples).max(initial=0.0)), io.BytesIO()
    soundfile.write(buffer, samples / peak, sample_rate, format="WAV", subtype="PCM_16")
    return buffer.getvalue()


def write_wav(path: Path, samples: NDArray[np.float64], sample_rate: int) -> None:
    """Write into the cache, or into the scratch folder that a preview is given."""
    write_bytes(path, encode_wav(samples, sample_rate))


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    open_file(path, limits.AUDIO_BYTES).close()
    # As bytes, since a name need not be valid Unicode. Some MP3 files are known only by theirs.
    name = str(path) if os.name == "nt" else os.fsencode(path)
    try:
        with soundfile.SoundFile(name) as sound:
            limits.check_count(path, sound.samplerate, limits.SAMPLE_RATE, "samples a second")
            yield sound
    except soundfile.LibsndfileError as error:
        cause = f"cannot be read as audio ({error.error_string.rstrip('.')})"
        raise BadFile(path, cause, "Export it again as WAV or FLAC") from error
