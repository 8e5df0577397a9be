"""Finding the one line to sing in a sequencer's file: which part, and which of its notes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ampkit.errors import BadFile, Problem, some_of
from ampkit.singing.score.omissions import Omission, Omissions
from ampkit.singing.score.timeline import Span, Timeline

_TOGETHER_SECONDS = 0.03  # A player's fingers land this close together in a chord.
_LEGATO_SECONDS = 0.1  # A player may hold a key this long into the next note, however short.


@dataclass(frozen=True)
class Part:
    """A track, as the user names it in `part`."""

    number: int  # Counted from 1.
    name: str
    channel: int | None = None  # Given where one MIDI track holds several parts.

    def __str__(self) -> str:
        details = [self.name[:40]] if self.name else []
        if self.channel:
            details.append(f"channel {self.channel}")
        return f"{self.number} ({', '.join(details)})" if details else str(self.number)


def find_part(parts: Sequence[Part], wanted: str, path: Path) -> Part:
    """Find a part by its number, or else the first with that name."""
    found = [part for part in parts if str(part.number) == wanted]
    found += [part for part in parts if part.name.casefold() == wanted.casefold()]
    if not found:
        raise BadFile(path, f"has no part {wanted} with notes", f"Choose from {listed(parts)}")
    return found[0]


def first_part(sung: Sequence[Part], path: Path) -> tuple[Part, list[Problem]]:
    """Return the first of the sung parts, and a warning if there are others."""
    if len(sung) == 1:
        return sung[0], []
    return sung[0], [Problem(path, f"has lyrics in parts {listed(sung)}", "The first is used")]


def listed(parts: Sequence[Part]) -> str:
    return some_of([str(part) for part in sorted(parts, key=lambda part: part.number)])


def single_line(spans: Iterable[Span], timeline: Timeline, omissions: Omissions) -> list[Span]:
    """Sort a part's notes and remove their overlaps.

    Notes that start together are a chord, which keeps its top note. Any other note ends when the
    next one starts. That is reported unless the overlap is only that of legato playing.
    """
    line: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, span.pitch)):
        if not line or span.start >= line[-1].end:
            line.append(span)
            continue
        last = line.pop()
        if timeline.seconds_between(last.start, span.start) <= _TOGETHER_SECONDS:
            # A note that is only doubled, as a careless paste leaves it, is not a chord.
            chord = last.chord or span.pitch != last.pitch
            top = max(last, span, key=lambda note: (note.pitch, note.end))
            line.append(replace(top, start=last.start, chord=chord))
            if chord:
                omissions.add(Omission.CHORD, last.start, last.line)
        else:
            line += [replace(last, end=span.start), span]
            if not _is_legato(last, span, timeline):
                omissions.add(Omission.OVERLAP, span.start, span.line)
    return line


def _is_legato(first: Span, second: Span, timeline: Timeline) -> bool:
    shorter = min(first.end - first.start, second.end - second.start)
    if first.end - second.start < shorter / 2:
        return True
    return timeline.seconds_between(second.start, first.end) <= _LEGATO_SECONDS
