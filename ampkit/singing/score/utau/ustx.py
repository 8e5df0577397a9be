"""Reading OpenUtau's projects.

What ampkit calls a part is a track there. A track holds voice parts, which are clips of notes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.singing.score.melody import DEFAULT_TEMPO, TEMPI, Note
from ampkit.singing.score.omissions import Omission, Omissions
from ampkit.singing.score.parts import Part, find_part, first_part, single_line
from ampkit.singing.score.timeline import Metre, Span, Timeline
from ampkit.singing.score.utau.conventions import (
    MOST_TICKS,
    PITCHES,
    TICKS_PER_QUARTER,
    changes_level,
    is_drawn,
    rest_lyrics,
)
from ampkit.singing.score.utau.document import RESAVE, Entry, read_document

_TICKS = (0, MOST_TICKS)
_SHORTEST_NOTE = 10  # In ticks. OpenUtau lengthens a shorter one.
# The expressions that are more than a setting for one of OpenUtau's renderers.
_EXPRESSIONS = {
    "pitd": Omission.BEND,
    "dyn": Omission.INTENSITY,
    "vol": Omission.INTENSITY,
    "atk": Omission.INTENSITY,
    "dec": Omission.INTENSITY,
    "vel": Omission.TIMING,
}
# The value of an expression that the project does not describe, where that is not 0.
_DEFAULT_VALUES = {"vel": 100, "vol": 100, "atk": 100, "voic": 100, "norm": 86}


def read_ustx(
    path: Path, encoding: str | None = None, part: str | None = None
) -> tuple[list[Note], list[Problem]]:
    """Return the notes of `part`, or else of the first track that is heard, and any warnings."""
    project = read_document(path, encoding)
    if not project.values.keys() & {"ustx_version", "voice_parts"}:
        raise BadFile(path, "has neither ustx_version nor voice_parts", RESAVE)
    clips: dict[int, list[Entry]] = defaultdict(list)
    for clip in project.entries("voice_parts"):
        if clip.entries("notes"):
            clips[round(clip.number("track_no", (0, limits.PARTS - 1), 0))].append(clip)
    if not clips:
        return [], []
    tracks = dict(enumerate(project.entries("tracks")))
    # A project that a script wrote may not describe its tracks.
    tracks = {index: Entry(path, project.line) for index in clips} | tracks
    chosen, problems = _choose(tracks, sorted(clips), part, path)
    index = chosen.number - 1
    notes, omitted = _TrackReader(project).read(tracks[index], clips[index])
    return notes, problems + omitted


def _choose(
    tracks: dict[int, Entry], sung: Sequence[int], wanted: str | None, path: Path
) -> tuple[Part, list[Problem]]:
    parts = [Part(index + 1, tracks[index].text("track_name").strip()) for index in sung]
    if wanted is not None:
        return find_part(parts, wanted, path), []
    heard = {index for index, track in tracks.items() if track.is_on("solo")}
    heard = heard or {index for index, track in tracks.items() if not track.is_on("mute")}
    audible = [part for part in parts if part.number - 1 in heard]
    if audible:
        return first_part(audible, path)
    return parts[0], [Problem(path, "has all its sung tracks muted", f"Part {parts[0]} is used")]


class _TrackReader:
    """Reads one track's notes on a project's timeline, and collects what is not followed."""

    def __init__(self, project: Entry) -> None:
        self._project = project
        digits = re.findall(r"\d{1,9}", project.text("ustx_version", "1"))
        self._version = tuple(map(int, digits))
        self._resolution = project.number("resolution", (1, MOST_TICKS), TICKS_PER_QUARTER)
        # `key` is the tonic of a major scale, in semitones above C.
        fifths = (7 * round(project.number("key", default=0)) + 5) % 12 - 5
        self._timeline = Timeline(self._tempi(), self._metres(), {0: fifths})
        self._omissions = Omissions(project.path, self._timeline)

    def read(self, track: Entry, clips: Sequence[Entry]) -> tuple[list[Note], list[Problem]]:
        count = sum(len(clip.entries("notes")) for clip in clips)
        limits.check_count(self._project.path, count, limits.NOTES, "notes")
        lyrics = [(self._lyric(note), note.line) for x in clips for note in x.entries("notes")]
        rests = rest_lyrics(lyrics, self._project.path)
        for expression in track.entries("track_expressions"):
            self._omissions.add(Omission.FLAG, 0, expression.line)
        spans: list[Span] = []
        last = 0.0
        for clip in clips:
            position = clip.number("position", default=0)
            # A clip's duration only adds a closing rest. OpenUtau sings the notes beyond it.
            last = max(last, (position + clip.number("duration", default=0)) / self._resolution)
            for span in self._spans(clip, position, rests):
                last = max(last, span.end)
                if span.lyric not in rests:
                    spans.append(span)
            for curve in clip.entries("curves"):
                self._check_curve(curve, position)
        line = single_line(spans, self._timeline, self._omissions)
        return self._timeline.melody(line, last), self._omissions.problems()

    def _changes(self, key: str, old_key: str) -> list[Entry]:
        """List the tempi or the metres. Before version 0.6, the project itself held the only one.

        Later versions still write the old keys, with values that mean nothing.
        """
        if self._version < (0, 6) and old_key in self._project.values:
            return [self._project]
        return self._project.entries(key) or [self._project]

    def _tempi(self) -> dict[float, float]:
        tempi = {}
        for change in self._changes("tempos", "bpm"):
            beat = change.number("position", _TICKS, 0) / self._resolution
            default = DEFAULT_TEMPO if change is self._project else None
            tempi[beat] = change.number("bpm", TEMPI, default)
        return tempi

    def _metres(self) -> dict[float, Metre]:
        by_bar = {}
        for change in self._changes("time_signatures", "beat_per_bar"):
            beats = change.number("beat_per_bar", (1, limits.BEATS), 4)
            unit = change.number("beat_unit", (1, limits.BEAT_UNIT), 4)
            by_bar[change.number("bar_position", _TICKS, 0)] = Metre(round(beats), round(unit))
        metres = {}
        beat, last_bar, metre = 0.0, 0.0, Metre()
        for bar in sorted(by_bar):
            beat += (bar - last_bar) * metre.quarters
            last_bar, metre = bar, by_bar[bar]
            metres[beat] = metre
        return metres

    def _lyric(self, note: Entry) -> str:
        lyric = note.text("lyric", "a").strip()
        if self._version < (0, 5) and lyric.startswith("..."):
            return lyric.replace("...", "+")
        return lyric

    def _spans(self, clip: Entry, position: float, rests: set[str]) -> Iterator[Span]:
        """Yield a clip's notes and rests, without those that OpenUtau marks as overlapping."""
        notes = [(self._span(note, position), note) for note in clip.entries("notes")]
        previous = None
        for span, note in sorted(notes, key=lambda pair: pair[0].start):
            hidden = previous is not None and previous.end > span.start
            if not hidden:
                yield span
            if span.lyric not in rests:
                kinds = [Omission.HIDDEN_NOTE] if hidden else self._tuning(note, span, previous)
                for kind in kinds:
                    self._omissions.add(kind, span.start, span.line)
            previous = span

    def _span(self, note: Entry, clip_position: float) -> Span:
        start = clip_position + note.number("position")
        if start < 0:
            cause = "this note starts before the first bar"
            raise BadFile(note.path, cause, "Move it, or its part, to the right", note.line)
        end = start + max(note.number("duration", _TICKS), _SHORTEST_NOTE)
        pitch, lyric = round(note.number("tone", PITCHES)), self._lyric(note)
        return Span(start / self._resolution, end / self._resolution, pitch, lyric, note.line)

    def _tuning(self, note: Entry, span: Span, previous: Span | None) -> Iterator[Omission]:
        """Yield each way in which a note differs from one that OpenUtau has just created."""
        pitch = note.entry("pitch")
        points = [
            (point.number("x", default=0), point.number("y", default=0))
            for point in pitch.entries("data")
        ]
        if points and pitch.is_on("snap_first", default=True):
            # OpenUtau moves the first point to the last note's pitch, whatever the file says.
            points[0] = (points[0][0], 0)
        if is_drawn(points, span, previous) or note.number("tuning", default=0):
            yield Omission.BEND
        if note.entry("vibrato").number("length", default=0) > 0:
            yield Omission.VIBRATO
        for expression in note.entries("phoneme_expressions") + note.entries("note_expressions"):
            name, value = expression.text("abbr"), expression.number("value", default=0)
            changed = changes_level(value) if name == "vol" else value != self._default(name)
            if changed:
                yield _EXPRESSIONS.get(name, Omission.FLAG)
        for override in note.entries("phoneme_overrides"):
            if override.text("phoneme").strip():
                yield Omission.PHONEME
            # The other keys are the offset and changes to the preutterance and the overlap.
            keys = override.values.keys() - {"index", "phoneme"}
            if any(override.number(key, default=0) for key in keys):
                yield Omission.TIMING

    def _check_curve(self, curve: Entry, clip_position: float) -> None:
        name = curve.text("abbr")
        default = self._default(name)
        for tick, value in zip(curve.numbers("xs"), curve.numbers("ys"), strict=False):
            if value != default:
                beat = min(max(0, clip_position + tick), MOST_TICKS) / self._resolution
                self._omissions.add(_EXPRESSIONS.get(name, Omission.CURVE), beat, curve.line)
                return

    def _default(self, expression: str) -> float:
        described = self._project.entry("expressions").entry(expression)
        return described.number("default_value", default=_DEFAULT_VALUES.get(expression, 0))
