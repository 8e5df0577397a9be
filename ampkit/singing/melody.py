"""A melody as it is written, whatever file it came from."""

from dataclasses import dataclass

DEFAULT_TEMPO = 120.0
TOO_LONG = "Check its tempo, or split it into songs"
TEMPI = (1, 1000)  # The slowest and the fastest.


@dataclass(frozen=True)
class Bar:
    number: int  # As printed.
    start: float  # In quarter notes from the start of the piece, with repeats played out.
    quarters: float
    metre: str
    fifths: int  # Sharps in the key signature; negative for flats.


@dataclass(frozen=True)
class Note:
    """A note with its ties joined, or a rest if `pitch` is None."""

    pitch: int | None
    lyric: str
    start: float  # Seconds.
    seconds: float
    beat: float  # Quarter notes, counted as `Bar.start` is.
    quarters: float
    tempo: float
    bar: Bar
    chord: bool = False  # Then `pitch` is its top note.
    line: int | None = None  # In a format whose users read it as text.

    @property
    def end(self) -> float:
        return self.start + self.seconds
