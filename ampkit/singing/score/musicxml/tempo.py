"""The tempo at each beat, from the marks of every part, since editors write them in only one."""

import itertools
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path

from ampkit.errors import BadFile, Problem, some_of
from ampkit.singing.score.melody import DEFAULT_TEMPO, TEMPI
from ampkit.singing.score.musicxml.directions import Direction, equation, metronome_rate
from ampkit.singing.score.musicxml.parts import PlayedBar, in_playing_order
from ampkit.singing.score.musicxml.unfollowed import Kind, Tally

# Quarter notes a minute, from within the range that metronomes print for each Italian term.
_TERMS = {
    "larghissimo": 30,
    "grave": 40,
    "largo|sehr langsam|très lent|very slow(?:ly)?": 50,
    "lento|lent|lentement|langsam|slow(?:ly)?(?! down)": 56,
    "larghetto": 63,
    "adagio": 70,
    "adagietto": 74,
    "andante moderato": 100,
    "andante|gehend": 84,
    "andantino|maestoso": 92,
    "allegro moderato": 120,
    "moderato|modéré|mässig|mäßig|moderate(?:ly)?": 108,
    "allegretto": 116,
    "allegro|schnell|lebhaft|rasch|geschwind|vif|vite|quick(?:ly)?|lively": 132,
    "fast(?! (?!and|swing|rock|waltz)[a-z])": 132,  # Before other words it is German for "almost".
    "vivace|vivo": 160,
    "presto": 180,
    "prestissimo": 200,
}
_QUALIFIER = r"(?:(?:molto|poco|un poco|assai|quasi|sehr|ziemlich|etwas|assez|très|very|rather) )?"
_TERM = re.compile(rf"^[\W\d]{{0,5}}{_QUALIFIER}({'|'.join(_TERMS)})\b", re.MULTILINE)
_FIRST_TEMPO = re.compile(
    r"\btempo (?:i|1|primo)(?: ?(?:o|mo))?\b|\b(?:primo|1 ?[o°]) tempo|come prima"
    r"|\b(?:1 ?er|premier) mouv|erstes (?:zeitma|tempo)"
)
# What follows a term is its rate if it ends the line, as in "Andante (c. 60)".
_BEFORE_RATE = re.compile(
    r" = |(?<=[a-z])(?<!bar)(?<!bars),? \(?"
    r"(?=(?:ca?\. ?)?(?:[3-9]\d|[12]\d\d)(?:[-–]\d{2,3})?\)?$)",
    re.MULTILINE,
)
_IN_TEMPO = re.compile(r"\b(?:a|in|im) tempo\b|^tempo\W{0,3}$|\bau mouv|stesso tempo", re.MULTILINE)
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")
_DOUBLE = re.compile(r"doppio movimento")
# Words that leave the tempo in force, until "a tempo", without saying by how much.
_DEPARTURE = re.compile(
    r"\b(?:rit|rall|accel|string|allarg|slarg|smorz|rubato|calando|morendo|ad lib)\b"
    r"|\b(?:ritard|riten|rallent|acceler|stringendo|allarga|slarga|smorza|affrett|incalz|ad libitum"
    r"|a piacere|colla (?:voce|parte)|col canto|suivez|cédez|ralenti|reten|pressez|animez|animando"
    r"|(?:più|piu|meno|plus|moins) (?:moss|moto|lent|all|anda|adag|anim|vi[tvf]|prest|larg|tranq)"
    r"|langsamer|schneller|bewegter|zurück(?:ge)?halt|slower|faster|slowing|slow down|freely"
    r"|(?:half|double)[- ]time)"
)

_UNMEASURED = Kind("a change of tempo with no number", "The tempo stays. Add metronome marks")
_UNREADABLE = Kind("a metronome mark that cannot be read", "The tempo stays. Write it like ♩ = 60")


class TempoMap:
    """Converts beats to seconds."""

    def __init__(self, tempi: Mapping[float, float]) -> None:
        """`tempi` has quarter notes a minute by the beat where they start, from 0."""
        self._beats = sorted(tempi)
        self._tempi = [tempi[beat] for beat in self._beats]
        self._starts = [0.0]
        for beat, following, tempo in zip(self._beats, self._beats[1:], self._tempi, strict=False):
            self._starts.append(self._starts[-1] + (following - beat) * 60 / tempo)

    def tempo(self, beat: float) -> float:
        return self._tempi[bisect_right(self._beats, beat) - 1]

    def seconds(self, beat: float) -> float:
        index = bisect_right(self._beats, beat) - 1
        return self._starts[index] + (beat - self._beats[index]) * 60 / self._tempi[index]


def is_about_tempo(text: str) -> bool:
    """Tell whether `read_tempo` either follows `text` or warns of it."""
    patterns = (_TERM, _FIRST_TEMPO, _IN_TEMPO, _DOUBLE, _DEPARTURE)
    is_mark = _has_note_and_sign(text) or bool(metronome_rate(text))
    return is_mark or any(x.search(text) for x in patterns)


def _has_note_and_sign(text: str) -> bool:
    return "{" in text and "=" in text


def read_tempo(
    directions: Sequence[Direction], played: Sequence[PlayedBar], tally: Tally, path: Path
) -> tuple[TempoMap, list[Problem]]:
    """Follow `directions`, which are in written order. Count in `tally` those that cannot be."""
    conductor = _Conductor(directions, played[0].is_short, tally, path)
    changes: dict[tuple[int, float], float] = {}
    for place, group in itertools.groupby(directions, lambda x: (x.index, x.beat)):
        tempo = conductor.follow(list(group))
        if tempo:
            changes[place] = tempo
    tempi = in_playing_order(changes, conductor.opening or DEFAULT_TEMPO, played)
    return TempoMap(tempi), conductor.problems()


class _Conductor:
    """Reads the marks in written order, and remembers the tempi that later ones refer to."""

    def __init__(
        self, directions: Sequence[Direction], has_upbeat: bool, tally: Tally, path: Path
    ) -> None:
        self.opening: float | None = None  # The tempo at the start, once a mark has settled it.
        self._has_upbeat, self._tally, self._path = has_upbeat, tally, path
        # By bar, the last beat that has a number for its tempo. Words near one only describe it.
        self._last_number = {x.index: x.beat for x in directions if _sounding(x) or _rate(x.text)}
        self._tempo = DEFAULT_TEMPO
        self._missing: str | None = "has no tempo"
        self._resumed: float | None = None  # What "a tempo" goes back to.
        self._terms: dict[str, float] = {}  # What each term has meant in this score.
        self._guesses: list[str] = []

    def follow(self, marks: Sequence[Direction]) -> float | None:
        """Return the tempo that the parts' marks at one beat set, if they set one."""
        text = "\n".join(mark.text for mark in marks)
        term, departs = _TERM.search(text), _DEPARTURE.search(text)
        sounding = [tempo for tempo in map(_sounding, marks) if tempo]
        tempo = sounding[-1] if sounding else self._printed(text, marks[0])
        if tempo and term:
            self._terms[term[1]] = tempo
        tempo = tempo or self._relative(text)
        is_alone = marks[0].index not in self._last_number and not _IN_TEMPO.search(text)
        if term and is_alone and not tempo:
            tempo = self._usual(term[1], marks[0])
        if not tempo and _has_note_and_sign(text) and not equation(text):
            self._tally.add(_UNREADABLE, marks[0].measure, marks[0].quote)
        if departs and not self._is_measured(marks[0]):
            quote = next(x.quote for x in marks if _DEPARTURE.search(x.text))
            self._tally.add(_UNMEASURED, marks[0].measure, quote)
        if departs and self.opening:
            self._resumed = self._resumed or self._tempo
        elif tempo and text:
            self._resumed = None
        if tempo:
            self._set(tempo, text, marks[0])
        return tempo

    def problems(self) -> list[Problem]:
        problems = []
        remedy = "Add a metronome mark to set another"
        if self._missing:
            assumed = f"♩ = {DEFAULT_TEMPO:g} is assumed. {remedy}"
            problems.append(Problem(self._path, self._missing, assumed))
        if self._guesses:
            cause = f"does not give its tempo exactly, so {some_of(self._guesses, 4)}"
            problems.append(Problem(self._path, cause, remedy))
        return problems

    def _is_measured(self, change: Direction) -> bool:
        """Tell whether a number in the same bar says what a change in words comes to."""
        beat = self._last_number.get(change.index, -1)
        return beat > change.beat or (beat == change.beat and self.opening is not None)

    def _set(self, tempo: float, text: str, mark: Direction) -> None:
        if not TEMPI[0] <= tempo <= TEMPI[1]:
            cause = f"bar {mark.measure.number} has the tempo {tempo:g}"
            raise BadFile(self._path, cause, f"Give it one from {TEMPI[0]} to {TEMPI[1]}")
        self._tempo = tempo
        if self.opening:
            return
        # The first mark is often printed a little late, or after an upbeat.
        at_start = mark.beat < 1 and mark.index <= int(self._has_upbeat)
        if at_start or _FIRST_TEMPO.search(text) or _IN_TEMPO.search(text):
            self.opening, self._missing = tempo, None
        else:
            self.opening = DEFAULT_TEMPO
            self._missing = f"has no tempo before its mark in bar {mark.measure.number}"

    def _printed(self, text: str, mark: Direction) -> float | None:
        rate = _rate(text)
        if rate is None:
            return None
        note, per_minute = rate
        if note is None:
            note = mark.measure.metre.beat
            if note != 1:
                rate_in_words = f"{per_minute:g} beats of {mark.measure.metre}"
                self._guess(rate_in_words, note * per_minute, mark)
        return note * per_minute

    def _relative(self, text: str) -> float | None:
        sides = equation(text)
        if sides and len(sides[0]) == len(sides[1]) == 1:
            # The note on the right is to last as long as the one on the left has.
            return self._tempo * sides[1][0] / sides[0][0]
        if _FIRST_TEMPO.search(text):
            return self.opening
        if _IN_TEMPO.search(text):
            return self._resumed
        return 2 * self._tempo if _DOUBLE.search(text) else None

    def _usual(self, term: str, mark: Direction) -> float:
        if term in self._terms:
            return self._terms[term]
        tempo = next(float(x) for names, x in _TERMS.items() if re.fullmatch(names, term))
        self._guess(term.capitalize(), tempo, mark)
        self._terms[term] = tempo
        return tempo

    def _guess(self, what: str, tempo: float, mark: Direction) -> None:
        self._guesses.append(f"{what} in bar {mark.measure.number} is taken as ♩ = {tempo:g}")


def _rate(text: str) -> tuple[float | None, float] | None:
    """Find a metronome mark. After a term, as in "Adagio = 60" or "Adagio 60", it needs no note."""
    rate = metronome_rate(text)
    if rate is None and _TERM.search(text):
        return metronome_rate(_BEFORE_RATE.sub("\n= ", text))
    return rate


def _sounding(direction: Direction) -> float | None:
    """Return the tempo that the editor played. It writes 0 if it has none."""
    # A converter may copy the printed "c. 60" into the attribute.
    numbers = (_NUMBER.search(sound.get("tempo", "")) for sound in direction.sounds)
    tempi = [float(number[0].replace(",", ".")) for number in numbers if number]
    return next(filter(None, reversed(tempi)), None)
