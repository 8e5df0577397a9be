"""Reading text, and writing files so that a crash never leaves half of one."""

import io
import logging
import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import chardet
import numpy as np
from numpy.typing import NDArray

from ampkit import limits
from ampkit.errors import BadFile, UsageError

log = logging.getLogger(__name__)

TITLE_LINES = 5  # A title or a header is looked for in these.

_UNICODE = ("utf-8", "utf-8-sig", "utf-16")
# The code pages that detection may choose from, the usual one first. A label, a table or a UST has
# too little text to choose by: given cp1252 too, two thirds of the Japanese ones are misread.
_JAPANESE = ("cp932",)
# A transcript has enough. Without these, I’m in cp1252 reads as I知.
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
_BACKLOG_BYTES = 2**26
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


def full_path(text: str) -> Path:
    if "\0" in text:
        raise UsageError(f"{text!r} is not a path. Take the NUL out of it.")
    # Path.expanduser raises for a name such as ~draft, which is no user's home.
    return Path(os.path.expanduser(text)).resolve()  # noqa: PTH111


def plain_name(name: str) -> str:
    """Spell a file's name one way: macOS decomposes accents, and a zip may leave stray bytes."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def is_litter(name: str) -> bool:
    """Tell whether a file or folder is one that an operating system left behind."""
    return _LITTER.fullmatch(name) is not None


def open_file(path: Path, most_bytes: int | None) -> io.BufferedReader:
    """Open a user's file for reading, unless it is too large or might never end."""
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
    """Read a file that is made of lines."""
    text = decode(read_bytes(path, most_bytes), path, encoding, code_pages)
    if long := re.search(f"^.{{{limits.LINE_CHARACTERS + 1}}}", text, re.MULTILINE):
        cause = f"has a line that is over the limit of {limits.LINE_CHARACTERS:,} characters"
        line = text.count("\n", 0, long.start()) + 1
        raise BadFile(path, cause, "Check that it is the right file, or break the line", line)
    return text


def decode(
    raw: bytes, path: Path, encoding: str | None, code_pages: Sequence[str] = _JAPANESE
) -> str:
    """Return a user's text, with \\n for every line end. This is the only decoder."""
    name = (
        encoding
        or chardet.detect(
            raw,
            include_encodings=[*_UNICODE, *code_pages],
            no_match_encoding=code_pages[0],
            max_bytes=len(raw) + 1,
        )["encoding"]
    )
    remedy = "Save it as UTF-8, or name its encoding with data.encoding"
    if name is None:
        raise BadFile(path, "is not text in a known encoding", remedy)
    try:
        text = raw.decode(name).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadFile(path, f"is not valid {name}", remedy, line) from error
    if not encoding and not name.lower().startswith("utf") and not text.isascii():
        sample = next(line for _, line in numbered_lines(text) if not line.isascii())[:80]
        log.warning("%s: read as %s. If this is garbled, set data.encoding: %s", path, name, sample)
    return text.removeprefix("\ufeff")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not empty, numbered as an editor does and `splitlines` does not."""
    number, start = 1, 0
    for line in re.finditer(".+", text):
        number, start = number + text.count("\n", start, line.start()), line.end()
        yield number, line[0]


def content_lines(text: str, keep: str = "") -> Iterator[tuple[int, str]]:
    """Yield (line number, stripped line), passing over blank lines and comments.

    A line that has the blank `keep` in it is stripped only of spaces.
    """
    for number, line in numbered_lines(text):
        # Joining two files leaves the second one's BOM at the start of a line.
        if (bare := line.lstrip("\ufeff").strip()) and not bare.startswith(("#", "// ")):
            yield number, line.lstrip("\ufeff").strip(" ") if keep and keep in bare else bare


def unquote(text: str) -> str:
    """Take off the quotes that a spreadsheet puts around a cell."""
    return quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(text)) else text


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole and on disk.

    This replaces whatever is there. Outside the cache, write through `ampkit.outputs`.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from error


def unwritable(path: Path, error: OSError) -> UsageError:
    # Not a BadFile: readers take that for a flaw in one recording, and carry on without it.
    return UsageError(
        f"{path}: cannot be written ({error.strerror}). "
        "Check the folder, its permissions and free space."
    )


def write_bytes(path: Path, raw: bytes | memoryview) -> None:
    with atomic_write(path) as file:
        file.write(raw)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def encode_array(array: NDArray[Any]) -> bytes:
    """Return the bytes of a .npy file."""
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def remove_partial_files(folder: Path) -> None:
    """Delete what `atomic_write` left in `folder` when its process was killed."""
    for path in folder.glob(".*.partial"):
        if re.fullmatch(r"\..+\.\d+\.partial", path.name):
            path.unlink()


class Appender:
    """Appends to a log. What a full disk refuses is kept, and written once there is room."""

    def __init__(self, path: Path) -> None:
        self.path, self._backlog = path, bytearray()

    def append(self, raw: bytes) -> None:
        """Raises `OSError` if some of it has to wait. With no bytes, it only tries again."""
        if len(self._backlog) < _BACKLOG_BYTES:
            self._backlog += raw
        if self._backlog:
            with self.path.open("ab", buffering=0) as file:
                while self._backlog:  # A write may take only a part, so no record is ever torn.
                    del self._backlog[: file.write(self._backlog)]
