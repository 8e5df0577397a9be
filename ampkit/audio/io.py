"""Reading and writing audio files, and measuring their levels."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.io import open_file, write_bytes

# The suffixes of what libsndfile reads, lossless formats first.
READABLE = (
    *(".wav", ".flac", ".aif", ".aiff", ".aifc", ".wave", ".bwf", ".w64", ".rf64", ".caf"),
    *(".sph", ".nist", ".au", ".snd", ".voc", ".paf", ".svx", ".8svx", ".ircam", ".sf"),
    *(".ogg", ".mp3", ".opus", ".oga", ".mp2"),
)
# Files of these formats are found too, so that a message can say how to convert them.
_TO_CONVERT = (
    *(".m4a", ".m4b", ".aac", ".wma", ".webm", ".weba", ".mka", ".amr", ".spx", ".ac3", ".ra"),
    *(".alac", ".ape", ".wv", ".tta", ".tak", ".shn", ".dsf", ".mp4", ".mkv", ".mov", ".3gp"),
)
SUFFIXES = (*READABLE, *_TO_CONVERT)
# Start and end in seconds. An end of None is the end of the file.
Span = tuple[float, float | None]
_BLOCK_SAMPLES = 2**22  # Samples read at once, over all channels.

_FRAME_SECONDS = 0.05
_FULL_SCALE = 0.999
_FLAT_TOP = 0.98  # Clipping is sought above this share of the peak, in case the gain was lowered.
# A flat top counts as clipped if, _CORNER samples earlier, the wave is lower by the fraction
# _STEEP.
_CORNER, _STEEP = 3, 0.005
# Warn from this many clipped samples on. Peak normalisation alone puts one or two at full scale.
_LEAST_CLIPPED = 10
_QUIET = 0.006  # An RMS below this (-44 dB) counts as nearly silent.
_SILENCE = 0.01  # A frame under this share of the loudest frame's level is silent.


@dataclass(frozen=True)
class AudioInfo:
    """What an audio file's header says."""

    sample_rate: int
    channels: int
    seconds: float


@dataclass(frozen=True)
class Levels:
    """A recording's loudness, clipping and silences."""

    loudest: float  # The RMS of the loudest frame, without any DC offset.
    clipped: int  # Samples at full scale, or at the start of a flat top.
    clipped_at: float  # The time of the first clipped sample, in seconds.
    pause: float  # The longest silence between two sounds, in seconds.
    pause_at: float
    edges: float  # The total silence at the start and the end, in seconds.

    def flaws(self, audio: Path) -> list[Problem]:
        """Return warnings if the recording is clipped or nearly silent."""
        problems = []
        if self.clipped >= _LEAST_CLIPPED:
            cause = f"is clipped, first at {self.clipped_at:.2f} s"
            problems.append(Problem(audio, cause, "Record it with less gain, or exclude it"))
        if self.loudest < _QUIET:
            decibels = 20 * math.log10(max(self.loudest, 1e-6))
            cause = f"is nearly silent, at {decibels:.0f} dB where it is loudest"
            problems.append(Problem(audio, cause, "Check the microphone's gain"))
        return problems


def probe(path: Path) -> AudioInfo:
    """Read only the file's header."""
    with _opened(path) as sound:
        return AudioInfo(sound.samplerate, sound.channels, sound.frames / sound.samplerate)


def read_blocks(
    path: Path, span: Span | None, *, multiple: int = 1
) -> Iterator[NDArray[np.float64]]:
    """Yield (samples, channels) blocks at the file's rate, sized in units of `multiple`."""
    with _opened(path) as sound:
        rate, (begin, end) = sound.samplerate, span or (0.0, None)
        start = round(min(begin * rate, sound.frames))
        stop = round(min((end or math.inf) * rate, sound.frames))
        limits.check_seconds(path, (stop - start) / rate, "Split it into shorter recordings")
        size = max(_BLOCK_SAMPLES // sound.channels // multiple, 1) * multiple
        if start:
            sound.seek(start)
        while len(block := sound.read(min(size, stop - start), always_2d=True)):
            finite = np.isfinite(block).all(axis=1)
            if not finite.all():
                seconds = (start + finite.argmin()) / rate
                cause = f"holds NaN or infinite samples, first at {seconds:.2f} s"
                raise BadFile(path, cause, "Export the recording again")
            yield block
            start += len(block)


def read_audio(path: Path, sample_rate: int, span: Span | None = None) -> NDArray[np.float64]:
    """Return mono samples at `sample_rate`, of the whole file or of a `span`."""
    samples = np.concatenate([[], *(block.mean(axis=1) for block in read_blocks(path, span))])
    native_rate = probe(path).sample_rate
    if native_rate == sample_rate:
        return samples
    import librosa  # Imported late: loading it takes seconds, and most corpora need no resampling.

    return librosa.resample(samples, orig_sr=native_rate, target_sr=sample_rate)


def without_clipping(samples: NDArray[np.floating]) -> NDArray[np.floating]:
    """Turn the samples down if their peak is over full scale."""
    return samples / max(1.0, np.abs(samples).max(initial=0.0))


def encode_wav(samples: NDArray[np.floating], sample_rate: int) -> bytes:
    """Return a 16-bit mono WAV file, turned down if it would clip."""
    buffer = io.BytesIO()
    soundfile.write(buffer, without_clipping(samples), sample_rate, format="WAV", subtype="PCM_16")
    return buffer.getvalue()


def write_wav(path: Path, samples: NDArray[np.float64], sample_rate: int) -> None:
    """Write into the cache, or into the scratch folder that a preview is given."""
    write_bytes(path, encode_wav(samples, sample_rate))


def measure_levels(path: Path, span: Span | None = None) -> Levels:
    """Measure the channels as they are stored, since mixing or resampling would hide clipping."""
    rate = probe(path).sample_rate
    size = max(round(_FRAME_SECONDS * rate), 1)
    peak, done, powers, tops, places = 0.0, 0, [np.zeros(0)], [np.zeros(0)], [np.zeros(0)]
    for block in read_blocks(path, span, multiple=size):
        level = np.abs(block)
        peak = max(peak, float(level.max()))
        # Any sample at full scale is suspect, flat or not: lossy codecs turn flat tops into
        # overshoot.
        suspect = level >= _FULL_SCALE
        flat = (block[:-2] == block[1:-1]) & (block[1:-1] == block[2:])
        # Require a sharp corner, since quantisation also flattens a quiet, smooth crest.
        corner = level[1:-1] - np.roll(level, _CORNER, axis=0)[1:-1] > _STEEP * level[1:-1]
        suspect[1:-1] |= flat & corner
        rows, channels = np.nonzero(suspect & (level >= max(_top(peak), _QUIET)))
        tops.append(level[rows, channels])
        places.append((done + rows) / rate)
        frames = block[: len(block) // size * size].reshape(-1, size, block.shape[1])
        powers.append(frames.var(axis=1).max(axis=1))
        done += len(block)
    clipped = np.concatenate(places)[np.concatenate(tops) >= _top(peak)]
    power = np.concatenate(powers)
    loud = np.flatnonzero(power >= _SILENCE**2 * power.max(initial=0.0)) * size / rate
    gaps = np.diff(loud, append=loud[-1:])
    return Levels(
        math.sqrt(power.max(initial=0.0)),
        len(clipped),
        float(clipped[0]) if len(clipped) else 0.0,
        *((float(gaps.max()), float(loud[gaps.argmax()])) if len(loud) else (0.0, 0.0)),
        edges=done / rate - float(gaps.sum()),
    )


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    open_file(path, limits.AUDIO_BYTES).close()
    # Open by name, since libsndfile recognises some MP3 files only by their extension. Pass it as
    # bytes, since it need not be valid Unicode.
    name = str(path) if os.name == "nt" else os.fsencode(path)
    try:
        with soundfile.SoundFile(name) as sound:
            limits.check_count(path, sound.samplerate, limits.SAMPLE_RATE, "samples a second")
            yield sound
    except soundfile.LibsndfileError as error:
        cause = f"cannot be read as audio ({error.error_string.rstrip('.')})"
        raise BadFile(path, cause, "Export it again as WAV or FLAC") from error


def _top(peak: float) -> float:
    return min(_FLAT_TOP * peak, _FULL_SCALE)
