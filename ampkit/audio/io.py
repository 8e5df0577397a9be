"""Reading and writing audio files."""

import functools
import io
import math
import mmap
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import soundfile
from numpy.typing import NDArray

from ampkit import limits
from ampkit.audio.containers import COPY_AGAIN, check_length, with_mp3_length
from ampkit.errors import BadFile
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
# How the commonest of those begin. Downloaders and browsers often name them .wav or .mp3.
_SIGNATURES = {".m4a": b"ftyp", ".webm": b"\x1aE\xdf\xa3", ".wma": b"0&\xb2u", ".amr": b"#!AMR"}

# Start and end in seconds. An end of None is the end of the file.
Span = tuple[float, float | None]
Block = NDArray[np.float64]  # (samples, channels)
T = TypeVar("T")
_BLOCK_SAMPLES = 2**22  # Samples read at once, over all channels.
_UNKNOWN_FRAMES = 2**63 - 1  # libsndfile's length for a FLAC file that was written to a pipe.
_SYSTEM_ERROR = 2  # libsndfile's code for a read that failed, which says nothing of the content.
_SLACK_SECONDS = 0.1  # An MP3's header may count the encoder's padding.
_TOO_LONG = "Split it into shorter recordings"
# Channels cancel if their mix has under this share of the power that unrelated ones would give.
_CANCELLING = 0.5


@dataclass(frozen=True)
class AudioInfo:
    """An audio file's format and length."""

    sample_rate: int
    channels: int
    seconds: float
    floating: bool = False  # Whether its samples are stored as floating-point numbers.


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    """An audio file that is read from front to back."""

    has_length = True  # Whether `frames` is the length in the header, and not an upper bound.

    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read. That garbles the next frames of an MP3, and
        # fails at the end of a FLAC file of unknown length.
        return False


def probe(path: Path) -> AudioInfo:
    """Read the file's header. It is decoded only if the header does not give its length."""
    with _opened(path) as sound:
        rate, frames = sound.samplerate, sound.frames
        if not sound.has_length:
            status = path.stat()
            frames = _count_frames(path, (status.st_size, status.st_mtime_ns))
        if not frames:
            raise BadFile(path, "has a header, but no audio", COPY_AGAIN)
        return AudioInfo(rate, sound.channels, frames / rate, sound.subtype in ("FLOAT", "DOUBLE"))


def read_blocks(
    path: Path, info: AudioInfo, span: Span | None, multiple: int = 1
) -> Iterator[Block]:
    """Yield blocks at the file's rate, sized in units of `multiple`."""
    begin, end = span or (0.0, None)
    rate = info.sample_rate
    start, stop = (round(min(time, info.seconds) * rate) for time in (begin, end or math.inf))
    limits.check_seconds(path, (stop - start) / rate, _TOO_LONG)
    size = max(_BLOCK_SAMPLES // info.channels // multiple, 1) * multiple
    cut_short = f"is cut short or damaged: its header says {info.seconds:.2f} s, but "
    with _opened(path) as sound:
        if 0 < start < stop:
            sound.seek(start)
        while start < stop:
            try:
                block = sound.read(min(size, stop - start), always_2d=True)
            except soundfile.LibsndfileError as error:
                if error.code == _SYSTEM_ERROR:
                    raise
                raise BadFile(path, f"{cut_short}not all can be decoded", COPY_AGAIN) from error
            if not len(block):
                break
            finite = np.isfinite(block).all(axis=1)
            if not finite.all():
                seconds = (start + finite.argmin()) / rate
                cause = f"holds NaN or infinite samples, first at {seconds:.2f} s"
                raise BadFile(path, cause, "Export the recording again")
            yield block
            start += len(block)
    if stop - start > _SLACK_SECONDS * rate:
        raise BadFile(path, f"{cut_short}it ends at {start / rate:.2f} s", COPY_AGAIN)


def listen(
    read: Callable[[], Iterable[Block]], listener: Callable[[Iterable[Block]], T]
) -> tuple[T, int | None]:
    """Give `listener` the blocks that `read` decodes. Return its result, and `None` or a channel.

    If the channels turn out to cancel, as when one has inverted polarity, the blocks are read a
    second time, and the result is for the loudest channel alone.
    """
    powers, mixed = [], []

    def weighed() -> Iterator[Block]:
        for block in read():
            if block.shape[1] > 1:
                powers.append(block.var(axis=0) * len(block))
                mixed.append(block.sum(axis=1).var() * len(block))
            yield block

    result = listener(weighed())
    if sum(mixed) >= _CANCELLING * np.sum(powers):
        return result, None
    channel = int(np.sum(powers, axis=0).argmax())
    return listener(block[:, [channel]] for block in read()), channel


def read_audio(path: Path, sample_rate: int, span: Span | None = None) -> NDArray[np.float64]:
    """Return mono samples at `sample_rate`, of the whole file or of a `span`.

    Channels are averaged, unless they cancel. Audio that is over full scale is turned down.
    """
    info = probe(path)
    read = functools.partial(read_blocks, path, info, span)
    mixes, _ = listen(read, lambda blocks: [block.mean(axis=1) for block in blocks])
    return joined(mixes, info.sample_rate, sample_rate)


def joined(
    mixes: Iterable[NDArray[np.float64]], native_rate: int, sample_rate: int
) -> NDArray[np.float64]:
    """Join mono blocks, turn them down if they are over full scale, and resample them."""
    samples = np.asarray(without_clipping(np.concatenate([[], *mixes])), dtype=np.float64)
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


@functools.lru_cache(maxsize=1024)
def _count_frames(path: Path, _version: tuple[int, int]) -> int:
    """Decode a file to find its length, once for all the clips that are cut from it."""
    with _opened(path) as sound:
        frames, size = 0, _BLOCK_SAMPLES // sound.channels
        for count in iter(lambda: len(sound.read(size, dtype="int16")), 0):
            frames += count
            limits.check_seconds(path, frames / sound.samplerate, _TOO_LONG)
        return frames


@contextmanager
def _opened(path: Path) -> Iterator[_Sound]:
    with ExitStack() as stack:
        file = stack.enter_context(open_file(path, limits.AUDIO_BYTES))
        start = file.read(64)
        if not start:
            raise BadFile(path, "is empty", COPY_AGAIN)
        # Open by name, since libsndfile recognises some MP3 files only by their extension. Pass it
        # as bytes, since it need not be valid Unicode.
        name = str(path) if os.name == "nt" else os.fsencode(path)
        try:
            content = stack.enter_context(_mapped(file, path, name))
            sound = stack.enter_context(_Sound(content if check_length(path, content) else name))
            limits.check_count(path, sound.samplerate, limits.SAMPLE_RATE, "samples a second")
            sound.has_length = sound.frames != _UNKNOWN_FRAMES
            is_mp3 = sound.subtype == "MPEG_LAYER_III"
            stream = with_mp3_length(content, sound.samplerate) if is_mp3 else None
            if stream:
                sound = stack.enter_context(_Sound(io.BytesIO(stream)))
                sound.has_length = False
            yield sound
        except soundfile.LibsndfileError as error:
            if error.code == _SYSTEM_ERROR:
                remedy = "Check the drive that it is on"
                raise BadFile(path, "cannot be read (a system error)", remedy) from error
            raise _unreadable(path, start, error.error_string.rstrip(".")) from error


def _mapped(file: io.BufferedReader, path: Path, name: str | bytes) -> mmap.mmap:
    """Map a private copy of a file, which takes address space and almost no memory."""
    try:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        # A file that is too large to map is usually over a limit, which is the better message.
        info = soundfile.info(name)
        limits.check_count(path, info.samplerate, limits.SAMPLE_RATE, "samples a second")
        limits.check_seconds(path, info.duration, _TOO_LONG)
        raise BadFile(
            path, f"cannot be mapped into memory ({error.strerror})", _TOO_LONG
        ) from error


def _unreadable(path: Path, start: bytes, reason: str) -> BadFile:
    """Say why libsndfile refused a file that begins with `start`, and how to convert it."""
    if start.startswith(b"version https://git-lfs"):
        return BadFile(path, "is a Git LFS pointer, and not the audio", "Run `git lfs pull`")
    found = (suffix for suffix, signature in _SIGNATURES.items() if signature in start[:8])
    suffix = path.suffix.lower() if path.suffix.lower() in _TO_CONVERT else next(found, None)
    if suffix is None:
        cause = f"cannot be read as audio ({reason})"
        command = shlex.join(["ffmpeg", "-i", str(path), "converted.wav"])
        return BadFile(path, cause, f"Export it again as WAV or FLAC, or try `{command}`")
    source = path if suffix == path.suffix.lower() else path.with_suffix(suffix)
    command = shlex.join(["ffmpeg", "-i", str(source), str(path.with_suffix(".wav"))])
    convert = "Convert it" if source == path else f"Rename it to {source.name}, and convert it"
    cause = f"is in the {suffix} format, which ampkit does not read"
    return BadFile(path, cause, f"{convert} with `{command}`")
