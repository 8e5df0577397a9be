"""Reading users' text files in any encoding, and writing files atomically."""

import io
import logging
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import chardet
import numpy as np
from numpy.typing import NDArray

from ampkit import limits
from ampkit.errors import BadFile, UsageError
from ampkit.flags import Flag

log = logging.getLogger(__name__)

# Within `with from_python():`, messages name a function's argument in place of a command's key.
from_python = Flag("from_python")
# `open_file` calls this first, which tells the cache's index what a result depends on.
before_opening = ContextVar[Callable[[Path], object]]("before_opening", default=lambda _: None)

TITLE_LINES = 5  # Readers look for a title or a header in this many lines at the top of a file.

_UNICODE = ("utf-8", "utf-8-sig", "utf-16")
# By default a file is read as Unicode or cp932. Labels, lyric tables and USTs are too short to tell
# more code pages apart: with cp1252 as another candidate, two thirds of Japanese files are misread.
_JAPANESE = ("cp932",)
# Transcripts are long enough for the full list of code pages, and need it: decoded as cp932, the
# cp1252 text "I’m" becomes "I知".
ALL_CODE_PAGES = (
    *(f"cp{page}" for page in (1252, 932, 1250, 1251, 1253, 1254, 1255, 1256, 874, 949)),
    *("gb18030", "big5"),
)
# Hidden files, Office's locks, and what Windows, macOS and network drives keep in folders.
_LITTER = re.compile(
    r"(\.|~\$).*|__MACOSX|Icon\r|\$RECYCLE\.BIN|System Volume Information|Thumbs\.db|desktop\.ini"
    r"|@eaDir|.*:Zone\.Identifier",
    re.IGNORECASE | re.DOTALL,
)
_BACKLOG_BYTES = 2**26  # An `Appender` drops new records once this much is waiting.
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


def full_path(text: str) -> Path:
    """Expand ~ in a path that the user typed, and make it absolute."""
    if "\0" in text:
        raise UsageError(f"{text!r} is not a path. Take the NUL out of it.")
    # Use os.path, since Path.expanduser raises for a name such as ~draft if draft is not a user.
    return Path(os.path.expanduser(text)).resolve()  # noqa: PTH111


def plain_name(name: str) -> str:
    """Normalise a file name: compose macOS's split accents, and escape non-Unicode bytes."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def is_litter(name: str) -> bool:
    """Tell whether a file or folder is one that an operating system left behind."""
    return _LITTER.fullmatch(name) is not None


def open_file(path: Path, most_bytes: int | None) -> io.BufferedReader:
    """Open a user's file for reading, unless it is too large or is not a regular file."""
    before_opening.get()(path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise BadFile(path, f"is {kind}, and not a file", "Check the path")
        if most_bytes is not None:
            limits.check_bytes(path, status.st_size, most_bytes)
        return path.open("rb")
    except OSError as error:
        raise BadFile(path, f"cannot be read ({error.strerror})", "Check the path") from error


def read_bytes(path: Path, most_bytes: int = limits.TEXT_BYTES) -> bytes:
    with open_file(path, most_bytes) as file:
        return file.read()


def read_text(
    path: Path,
    encoding: str | None = None,
    code_pages: Sequence[str] = _JAPANESE,
    most_bytes: int = limits.TEXT_BYTES,
) -> str:
    """Read and decode a line-based text file, enforcing the limits on size and line length."""
    text = decode(read_bytes(path, most_bytes), path, encoding, code_pages)
    long = re.search(f"^.{{{limits.LINE_CHARACTERS + 1}}}", text, re.MULTILINE)
    if long:
        cause = f"has a line that is over the limit of {limits.LINE_CHARACTERS:,} characters"
        line = text.count("\n", 0, long.start()) + 1
        raise BadFile(path, cause, "Check that it is the right file, or break the line", line)
    return text


def decode(
    raw: bytes,
    path: Path,
    encoding: str | None,
    code_pages: Sequence[str] = _JAPANESE,
    *,
    guess: bool = True,
) -> str:
    """Decode a user's file, detecting the encoding if none is given. Line ends become \\n.

    Without `guess`, any code page but the first is used only if the file declares it.
    """
    name = encoding
    if not name:
        found = chardet.detect(
            raw,
            include_encodings=[*_UNICODE, *code_pages],
            no_match_encoding=code_pages[0],
            max_bytes=len(raw) + 1,
            prefer_superset=not guess,
        )
        name = found["encoding"]
        declared = found["mime_type"] == "text/xml"
        if name and not (guess or declared or name.lower().startswith("utf")):
            name = code_pages[0]
    key = "the encoding argument" if from_python.is_on() else "data.encoding"
    remedy = f"Save it as UTF-8, or name its encoding with {key}"
    if name is None:
        raise BadFile(path, "is not text in a known encoding", remedy)
    try:
        text = raw.decode(name).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadFile(path, f"is not valid {name}", remedy, line) from error
    if not encoding and not name.lower().startswith("utf") and not text.isascii():
        sample = next(line for _, line in numbered_lines(text) if not line.isascii())[:80]
        log.warning("%s: read as %s. If this is garbled, set %s: %s", path, name, key, sample)
    return text.removeprefix("\ufeff")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, line) for each non-empty line.

    Only \\n ends a line, as in an editor. `splitlines` also splits at form feeds and the like.
    """
    number, start = 1, 0
    for line in re.finditer(".+", text):
        number, start = number + text.count("\n", start, line.start()), line.end()
        yield number, line[0]


def content_lines(text: str, keep: str = "") -> Iterator[tuple[int, str]]:
    """Yield (line number, stripped line), skipping blank lines and comments.

    `keep` is a whitespace delimiter, such as a tab. A line that contains it is stripped only of
    spaces, so that an empty first or last column is preserved.
    """
    for number, line in numbered_lines(text):
        # Strip a BOM from every line, since concatenating two files leaves one in the middle.
        text_line = line.lstrip("\ufeff")
        bare = text_line.strip()
        if bare and not bare.startswith(("#", "// ")):
            yield number, text_line.strip(" ") if keep and keep in bare else bare


def unquote(text: str) -> str:
    """Take off the quotes that a spreadsheet puts around a cell."""
    quoted = _QUOTED.fullmatch(text)
    return quoted[1].replace('""', '"') if quoted else text


def write_bytes(path: Path, raw: bytes | memoryview) -> None:
    """Write atomically: to a temporary file, which is synced to disk and then renamed to `path`.

    This replaces whatever is there. Outside the cache, write through `ampkit.outputs`.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(raw)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from error


def unwritable(path: Path, error: OSError) -> UsageError:
    """Return the error for a failed write.

    It is not a `BadFile`, because corpus readers catch that and skip the recording.
    """
    return UsageError(
        f"{path}: cannot be written ({error.strerror}). "
        "Check the folder, its permissions and free space."
    )


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def encode_array(array: NDArray[Any]) -> bytes:
    """Return the bytes of a .npy file."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def remove_partial_files(folder: Path) -> None:
    """Delete what `write_bytes` left in `folder` when its process was killed."""
    for path in folder.glob(".*.partial"):
        if re.fullmatch(r"\..+\.\d+\.partial", path.name):
            path.unlink()


class Appender:
    """Appends to a log file. If a write fails, the bytes stay in memory until the next append."""

    def __init__(self, path: Path) -> None:
        self.path, self._backlog = path, bytearray()

    def append(self, raw: bytes) -> None:
        """Write the backlog and then `raw`, which may be empty. Raise `OSError` if any is left."""
        if len(self._backlog) < _BACKLOG_BYTES:
            self._backlog += raw
        if self._backlog:
            with self.path.open("ab", buffering=0) as file:
                while self._backlog:  # A write can be partial. Drop only the bytes that it took.
                    del self._backlog[: file.write(self._backlog)]
