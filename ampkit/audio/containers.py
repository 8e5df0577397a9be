"""Checking the length in an audio file's header against the file.

libsndfile does not report a file that was cut short: it reads what is left. And it trusts a length
that is wrong, as a program that writes to a pipe leaves it, so it would read too little.
"""

import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from ampkit.errors import BadFile

COPY_AGAIN = "Copy or download it again, or export it again"

# Some writers count the header as audio, so a file may lack this many bytes.
_SLACK_BYTES = 256
# Bytes after the audio that are no chunk are taken for padding, up to this many.
_PADDING_BYTES = 8192
_MOST_CHUNKS = 1000
# What may follow the audio and a byte of padding: a tag, another file, or a chunk of under 16 MB.
_TAG_OR_CHUNK = re.compile(rb".?(ID3|TAG|APETAG|RIFF|[\w ]{4}(...\0|\0))", re.DOTALL)
_OGG_PAGE = b"OggS\0"
_LAST_OGG_PAGE = 4  # The flag of the page that ends a stream.

# The sample rates of each MPEG version, by the version's bits in a frame's header.
_MPEG_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MPEG_1 = 3
_SMALLEST_MP3_FRAME = 24
# A first frame that gives the number of frames, and then the number of bytes.
_XING_FRAME = re.compile(
    rb"\xff.{12,37}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL
)
# The start of an MP3 file, after any closing tag of the one before.
_NEXT_MP3 = re.compile(rb"(TAG.{125})?(ID3|\xff.{12,37}?(Xing|Info))", re.DOTALL)


@dataclass(frozen=True)
class _Chunks:
    """How a container lays out its chunks, each of which has a name, a size and contents."""

    first: int  # The offset of the first chunk.
    size_format: str
    alignment: int = 2
    name_bytes: int = 4
    overhead: int = 0  # The bytes of a chunk's own header that its size counts.


_CHUNKED = {
    b"RIFF": _Chunks(12, "<I"),
    b"RIFX": _Chunks(12, ">I"),
    b"RF64": _Chunks(12, "<I"),
    b"FORM": _Chunks(12, ">I"),
    b"caff": _Chunks(8, ">Q", alignment=1),
    b"riff": _Chunks(40, "<Q", alignment=8, name_bytes=16, overhead=24),
}
_AUDIO_CHUNKS = (b"data", b"SSND", b"BODY")


@dataclass(frozen=True)
class _Extent:
    """Where a header says that the audio lies, in bytes."""

    start: int
    size: int
    # The offset and the format of the size, if libsndfile relies on it.
    field: tuple[int, str] | None = None


def check_length(path: Path, content: mmap.mmap) -> bool:
    """Raise if a file's audio is not as long as its header says.

    A header that gives no length is completed in `content`, which is a private copy of the file.
    Returns whether it was. FLAC and MP3 count samples and not bytes, so only decoding checks them.
    """
    if content[:5] == _OGG_PAGE and not _ends_with_a_page(content):
        raise BadFile(path, "is cut short: it ends in the middle of its audio", COPY_AGAIN)
    if _is_chained_ogg(content) or _is_joined_mp3(content):
        cause = "is several files joined end to end, of which only the first can be read"
        raise BadFile(path, cause, "Convert it to WAV with ffmpeg")
    try:
        extent = _extent(content)
    except struct.error:
        cause = "cannot be read as audio: it is cut short within its header"
        raise BadFile(path, cause, COPY_AGAIN) from None
    if extent is None:
        return False
    present, end = max(len(content) - extent.start, 0), extent.start + extent.size
    if extent.size > present + _SLACK_BYTES and not _is_placeholder(extent.size):
        cause = f"is cut short: it has {present / extent.size:.0%} of the audio in its header"
        raise BadFile(path, cause, COPY_AGAIN)
    if extent.field is None or _TAG_OR_CHUNK.match(content, min(end, len(content))):
        return False
    if extent.size == 0 or extent.size > present:
        offset, size_format = extent.field
        # libsndfile would seek past the end for the byte that pads an odd size.
        struct.pack_into(size_format, content, offset, present - present % 2)
        return True
    beyond = content[end + _PADDING_BYTES : end + 2 * _PADDING_BYTES]
    if content[:4] == b"RIFF" and beyond.strip(b"\0"):
        cause = f"has a header that counts only {extent.size / present:.0%} of its audio"
        raise BadFile(path, cause, "Export it again, or convert it with `ffmpeg -ignore_length 1`")
    return False


def with_mp3_length(content: mmap.mmap, sample_rate: int) -> bytes | None:
    """Return an MP3 stream behind a new Xing frame, or None if it has its own.

    Only that frame gives an MP3's length. Without it, libsndfile estimates the length from the
    first frame's bit rate, and stops there. The new frame gives an upper bound.
    """
    version = next(bits for bits, rates in _MPEG_RATES.items() if sample_rate in rates)
    rate_bits = _MPEG_RATES[version].index(sample_rate) << 2
    sync = 0xE2 | version << 3
    thirds = bytes(x for x in range(0x10, 0xF0) if x & 0x0C == rate_bits)
    header = re.compile(b"\xff[%s][%s]." % (bytes([sync, sync | 1]), re.escape(thirds)), re.DOTALL)
    first = header.search(content, _id3_size(content))
    if first is None or re.search(b"Xing|Info", content[first.start() : first.start() + 48]):
        return None
    # Bit-rate index 9 is 128 kbit/s in MPEG-1, and 80 kbit/s with half the samples in the others.
    size = (144 * 128_000 if version == _MPEG_1 else 72 * 80_000) // sample_rate
    mono = first[0][3] >> 6 == 3
    side_information = ((17, 9), (32, 17))[version == _MPEG_1][mono]
    frame = bytes([0xFF, sync | 1, 0x90 | rate_bits, first[0][3]]) + bytes(side_information)
    frame += b"Xing" + struct.pack(">II", 1, len(content) // _SMALLEST_MP3_FRAME)
    return frame.ljust(size, b"\0") + content[first.start() :]


def _id3_size(content: mmap.mmap) -> int:
    if content[:3] != b"ID3":
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(content[6:10])))


def _is_placeholder(size: int) -> bool:
    """Tell whether a size stands for "unknown": about the largest number that its field holds."""
    return 0x7E00_0000 <= size <= 0x8000_1000 or size >= 0xFFFF_0000


def _extent(content: mmap.mmap) -> _Extent | None:
    magic = content[:4]
    if magic in _CHUNKED:
        return _audio_chunk(content, _CHUNKED[magic])
    if magic in (b".snd", b"dns."):
        return _Extent(*struct.unpack_from(">II" if magic == b".snd" else "<II", content, 4))
    if content[:8] == b"Creative":
        (start,) = struct.unpack_from("<H", content, 20)
        return _Extent(start + 4, struct.unpack_from("<I", content, start)[0] >> 8)
    if magic == b"NIST" and b"embedded" not in content[:1024]:  # Those are compressed.
        numbers = {x: int(y) for x, y in re.findall(rb"(\w+) -\w+ (\d+)\s", content[:1024])}
        sample = numbers.get(b"sample_n_bytes", 1) * numbers.get(b"channel_count", 1)
        return _Extent(1024, numbers.get(b"sample_count", 0) * sample)
    return None


def _audio_chunk(content: mmap.mmap, chunks: _Chunks) -> _Extent | None:
    offset = chunks.first
    for _ in range(_MOST_CHUNKS):
        field = offset + chunks.name_bytes
        (size,) = struct.unpack_from(chunks.size_format, content, field)
        start, size = field + struct.calcsize(chunks.size_format), max(size - chunks.overhead, 0)
        if content[offset : offset + 4] not in _AUDIO_CHUNKS:
            offset = start + size + -size % chunks.alignment
            if offset >= len(content):
                break
        elif content[:4] == b"RF64":  # Its sizes are in the ds64 chunk, which comes first.
            return _Extent(start, struct.unpack_from("<Q", content, 28)[0], (28, "<Q"))
        else:
            return _Extent(start, size, None if chunks.overhead else (field, chunks.size_format))
    return None  # The file is malformed, which libsndfile either tolerates or reports.


def _is_joined_mp3(content: mmap.mmap) -> bool:
    start = _id3_size(content)
    xing = _XING_FRAME.match(content, start)
    if xing is None:
        return False
    end = start + int.from_bytes(xing[1], "big")
    return start < end < len(content) - _PADDING_BYTES and bool(_NEXT_MP3.match(content, end))


def _is_chained_ogg(content: mmap.mmap) -> bool:
    """Tell whether the last page's serial number is of no stream that the first pages open."""
    if content[:5] != _OGG_PAGE:
        return False
    last = content.rfind(_OGG_PAGE)
    return content[last + 14 : last + 18] not in content[:1024]


def _ends_with_a_page(content: mmap.mmap) -> bool:
    """Tell whether an Ogg file's last page is whole. Recorders may leave its end flag out."""
    start = content.rfind(_OGG_PAGE)
    header = content[start : start + 27]
    if len(header) < 27:
        return False
    body = start + 27 + header[26]
    end = body + sum(content[start + 27 : body])
    return end == len(content) or (end < len(content) and bool(header[5] & _LAST_OGG_PAGE))
