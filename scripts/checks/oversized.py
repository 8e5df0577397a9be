"""An input that exceeds each limit, with the text that its error message must contain."""

import io
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ampkit import limits

NOTE = (
    "<note><pitch><step>C</step><octave>4</octave></pitch><duration>1</duration>"
    "<lyric><text>あ</text></lyric></note>"
)
OPEN = '<barline location="left"><repeat direction="forward"/></barline>'


class Case(NamedTuple):
    """One oversized input, and the function that writes it."""

    file: str  # The file's name, in a corpus of one song or one clip.
    refusal: str  # Part of the expected error message.
    write: Callable[[Path], object]


def score(bars: list[str], head: str = "", divisions: int = 1) -> str:
    first = f"<attributes><divisions>{divisions}</divisions></attributes>"
    body = "".join(
        f'<measure number="{n + 1}">{first if n == 0 else ""}{bar}</measure>\n'
        for n, bar in enumerate(bars)
    )
    parts = '<part-list><score-part id="P1"><part-name/></score-part></part-list>'
    return f'{head}<score-partwise>{parts}<part id="P1">{body}</part></score-partwise>'


def close(times: int) -> str:
    return f'<barline location="right"><repeat direction="backward" times="{times}"/></barline>'


def ust(notes: int, ticks: int = 120) -> str:
    return "".join(f"[#{n:04}]\nLength={ticks}\nLyric=あ\nNoteNum=60\n" for n in range(notes))


def ustx(notes: int, ticks: int = 120) -> str:
    """Return a project whose pitch curve has 20 points for each note."""
    rows = (
        f"  - {{position: {n * ticks}, duration: {ticks}, tone: 60, lyric: あ}}\n"
        for n in range(notes)
    )
    points = "".join(f"    - {n}\n" for n in range(20 * notes))
    curve = f"  curves:\n  - abbr: pitd\n    xs:\n{points}    ys:\n{points}"
    return f"bpm: 240\nvoice_parts:\n- notes:\n{''.join(rows)}{curve}"


def midi(notes: int, lyric: bytes = b"la", tracks: int = 1) -> bytes:
    """Return a file of sixteenth notes, each with the lyric unless that is empty."""
    text = b"\0\xff\x05" + bytes([len(lyric)]) + lyric if lyric else b""
    events = (text + b"\0\x90\x3c\x40\x01\x3c\0") * notes
    track = b"MTrk" + struct.pack(">I", len(events)) + events
    return b"MThd" + struct.pack(">IHHH", 6, 1, tracks, 4) + track * tracks


def _binary(make: Callable[[], bytes]) -> Callable[[Path], object]:
    return lambda path: path.write_bytes(make())


def _text(make: Callable[[], str]) -> Callable[[Path], object]:
    return lambda path: path.write_text(make(), "utf-8")


def _sparse(size: int, head: bytes = b"") -> Callable[[Path], object]:
    def write(path: Path) -> None:
        with path.open("wb") as file:
            file.write(head)
            file.truncate(size)

    return write


def _silence(seconds: int, rate: int) -> Callable[[Path], object]:
    size = 2 * rate * seconds
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    head = b"RIFF" + struct.pack("<I", size + 36) + b"WAVEfmt " + layout
    return _sparse(size + 44, head + b"data" + struct.pack("<I", size))


def _archive(size: int, *, claimed: int | None = None) -> Callable[[Path], object]:
    def write(path: Path) -> None:
        raw = io.BytesIO()
        with zipfile.ZipFile(raw, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("META-INF/container.xml", '<rootfile full-path="score.xml"/>')
            archive.writestr("score.xml", b" " * size)
            archive.getinfo("score.xml").file_size = claimed or size
        path.write_bytes(raw.getvalue())

    return write


def _laughs() -> str:
    """Return a score with nested entities that expand to gigabytes ("billion laughs")."""
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    return score([NOTE.replace("あ", "&e9;")], f'<!DOCTYPE s [<!ENTITY e0 "ha">{entities}]>')


def _external() -> str:
    return score([NOTE.replace("あ", "&e;")], '<!DOCTYPE s [<!ENTITY e SYSTEM "song.lab">]>')


def _aliases() -> str:
    """Return YAML whose aliases expand to a billion values."""
    lists = (f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
    return f"a0: &a0 ha\n{''.join(lists)}"


def _crowded() -> str:
    note = "&n {position: 0, duration: 10, tone: 60}"
    return f"voice_parts: [notes: [{note}{', *n' * limits.NOTES}]]"


_XML, _LONG = "song.musicxml", "the limit is 60"
_METRE = "<attributes><time><beats>99999</beats><beat-type>4</beat-type></time></attributes>"
CASES = {
    "list size": Case("metadata.csv", "limit is 100 MB", _sparse(3000 * limits.MB)),
    "line length": Case("metadata.csv", "100,000 characters", _text(lambda: "a|" + "b" * 10**7)),
    "clip length": Case("clip.wav", "over data.max_seconds", _silence(36_000, 16_000)),
    "label size": Case("song.lab", "limit is 20 MB", _sparse(3000 * limits.MB)),
    "labels": Case("song.lab", "100,000 labels", _text(lambda: "0 0 a\n" * 3_000_000)),
    "label length": Case("song.lab", "2,000 characters", _text(lambda: "0 1 " + "a" * 90_000)),
    "label time": Case("song.lab", _LONG, _text(lambda: f"0 {10**17} a")),
    "audio size": Case("song.wav", "limit is 4,000 MB", _sparse(5000 * limits.MB)),
    "song length": Case("song.wav", _LONG, _silence(36_000, 48_000)),
    "sample rate": Case("song.wav", "384,000 samples a second", _silence(1, 10**9)),
    "score size": Case(_XML, "limit is 20 MB", _sparse(3000 * limits.MB)),
    "XML depth": Case(_XML, "50 nested elements", _text(lambda: "<a>" * 10**6)),
    "XML elements": Case(_XML, "1,000,000 elements", _text(lambda: score(["<a/>" * 4 * 10**6]))),
    "XML entities": Case(_XML, "declares an XML entity", _text(_laughs)),
    "external entity": Case(_XML, "declares an XML entity", _text(_external)),
    "symbols": Case(_XML, "100,000 bars, notes", _text(lambda: score([NOTE * 40] * 3000))),
    "notes": Case(_XML, "20,000 notes", _text(lambda: score([NOTE * 8] * 3000, divisions=8))),
    "notes in a bar": Case(_XML, "2,000 elements", _text(lambda: score([NOTE * 9000]))),
    "bars": Case(_XML, "5,000 bars", _text(lambda: score([NOTE] * 9000))),
    "repeats": Case(_XML, "100 repeats", _text(lambda: score([NOTE + close(10**9)]))),
    "nested repeats": Case(
        _XML, "5,000 bars", _text(lambda: score([OPEN + NOTE] * 40 + [NOTE + close(2)] * 40))
    ),
    "score length": Case(_XML, _LONG, _text(lambda: score([NOTE * 4] * 4900))),
    "parts": Case(
        _XML, "200 <part>", _text(lambda: f"<score-partwise>{'<part/>' * 10**5}</score-partwise>")
    ),
    "lyric": Case(_XML, "200 characters", _text(lambda: score([NOTE.replace("あ", "[" * 10**6)]))),
    "metre": Case(_XML, "the limit is 64", _text(lambda: score([_METRE + NOTE]))),
    "unpacked size": Case("song.mxl", "unpacks to 200.0 MB", _archive(200 * limits.MB)),
    "false size": Case("song.mxl", "cannot be unpacked", _archive(200 * limits.MB, claimed=99)),
    "UST notes": Case("song.ust", "20,000 notes", _text(lambda: ust(300_000))),
    "UST length": Case("song.ust", _LONG, _text(lambda: ust(1, 10**9))),
    "ustx size": Case("song.ustx", "limit is 20 MB", _sparse(3000 * limits.MB)),
    "ustx depth": Case("song.ustx", "50 levels", _text(lambda: "- " * 10**5)),
    "ustx aliases": Case("song.ustx", "2,000,000 values", _text(_aliases)),
    "ustx notes": Case("song.ustx", "20,000 notes", _text(_crowded)),
    "ustx length": Case("song.ustx", _LONG, _text(lambda: ustx(1, 10**9))),
    "MIDI size": Case("song.mid", "limit is 2 MB", _sparse(10 * limits.MB)),
    "MIDI tracks": Case("song.mid", "200 tracks", _binary(lambda: midi(1, tracks=9000))),
    "MIDI notes": Case("song.mid", "20,000 notes", _binary(lambda: midi(limits.NOTES + 1, b""))),
    "questions": Case("my.hed", "5,000 questions", _text(lambda: 'QS "a" {a}\n' * 10**6)),
    "wildcards": Case("my.hed", "2 inner wildcards", _text(lambda: r"CQS a {x*x*x*x*(\d+)}")),
    "table size": Case("my.table", "limit is 20 MB", _sparse(3000 * limits.MB)),
    "checkpoint size": Case("last.pt", "is damaged", _sparse(3000 * limits.MB)),
    "packed checkpoint": Case("last.pt", "more than its own size", _archive(200 * limits.MB)),
}


def set_up(case: Case, folder: Path) -> tuple[str, list[str]]:
    """Write a small corpus around the input. Return the command that reads it, and its keys."""
    path, speech = folder / case.file, case.file in ("metadata.csv", "clip.wav")
    usual = {"metadata.csv": "clip|Hello."} if speech else {"song.lab": "0 20000000 a"}
    if not (speech or path.suffix in (".mxl", ".ust", ".ustx", ".mid")):
        usual[_XML] = score([NOTE * 4])
    for name, text in usual.items():
        (folder / name).write_text(text, "utf-8")
    _silence(2, 16_000)(folder / ("clip.wav" if speech else "song.wav"))
    case.write(path)
    if path.suffix == ".pt":
        return "evaluate", [f"checkpoint={path}"]
    key = {".hed": "features.questions", ".table": "features.table"}.get(path.suffix)
    places = [f"data.root={folder}", f"data.cache={folder / '.cache'}", f"out={folder / '.out'}"]
    recipe = "recipe=tacotron2" if speech else "recipe=mdn_svs"
    return "check", [recipe, *places, *([f"{key}={path}"] if key else [])]
