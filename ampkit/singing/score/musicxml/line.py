"""Picking the one line that is sung out of a staff's voices, chords and cues."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element

from ampkit.errors import Problem, some_of
from ampkit.singing.score.musicxml.measures import Chord, Head, applies
from ampkit.singing.score.musicxml.parts import PlayedBar
from ampkit.singing.score.musicxml.syllables import Syllable
from ampkit.singing.score.musicxml.verses import Underlay

# Beats that are closer than this are the same. It allows for tuplets whose lengths were rounded.
TOLERANCE = 0.01


@dataclass(frozen=True)
class Tone:
    """A written note as it is sung on one pass. Times are quarter notes from the song's start."""

    played: PlayedBar
    chord: Chord
    head: Head  # The top note.
    is_chord: bool
    syllable: Syllable | None
    beat: float
    quarters: float

    @property
    def end(self) -> float:
        return self.beat + self.quarters

    def has_tie(self, kind: str) -> bool:
        """Tell whether a tie has its "start" or its "stop" here."""
        ties = [*self.head.element.iter("tie"), *self.head.element.iter("tied")]
        return any(tie.get("type") in (kind, "continue") for tie in ties)


def is_optional(note: Element) -> bool:
    """Tell whether a note is small or hidden, as cues, alternatives and playback aids are."""
    small = any(x.get("size") == "cue" for x in note.iterfind("type"))
    return small or note.get("print-object") == "no"


def sung_line(
    played: Sequence[PlayedBar], underlays: Mapping[int, Underlay], path: Path
) -> tuple[list[Tone], list[Problem]]:
    """Return the notes that are sung, in order and never overlapping, and any warning."""
    singer = _Singer()
    offered: list[Tone] = []
    chosen: set[Chord] = set()
    for bar in played:
        underlay = underlays[bar.turn]
        tones = _tones(bar, underlay)
        offered += tones
        for tone in _one_at_a_time(tones, bar, singer.tones[-1] if singer.tones else None):
            chosen.add(tone.chord)
            for_other_verses = tone.chord in underlay and underlay[tone.chord] is None
            singer.offer(tone, for_other_verses=for_other_verses)
    crowded = {tone.played.bar.number for tone in singer.tones if tone.is_chord}
    crowded.update(
        tone.played.bar.number
        for tone in offered
        if tone.chord not in chosen and not is_optional(tone.head.element)
    )
    if not crowded:
        return singer.tones, []
    cause = f"bar {some_of([str(x) for x in sorted(crowded)])} has more than one note at a time"
    return singer.tones, [Problem(path, cause, "Only the first voice's top note is used")]


def _tones(played: PlayedBar, underlay: Underlay) -> list[Tone]:
    """List everything in a bar that sounds on this pass."""
    tones = []
    for chord in played.measure.chords:
        heads = [
            head
            for head in chord.heads
            if head.pitch and head.element.find("cue") is None
            if applies(head.element, played.turn)
        ]
        heads = [head for head in heads if not is_optional(head.element)] or heads
        if heads:
            top = max(heads, key=lambda head: head.pitch or 0)
            is_chord = any(head.pitch != top.pitch for head in heads)
            syllable = underlay.get(chord)
            if syllable and not syllable.text:
                syllable = None
            beat = played.bar.start + chord.beat
            tones.append(Tone(played, chord, top, is_chord, syllable, beat, chord.quarters))
    return tones


def _one_at_a_time(tones: Sequence[Tone], played: PlayedBar, last: Tone | None) -> list[Tone]:
    """Follow the words through a bar's voices.

    The first voice with words leads. Another is sung where its words do not clash with those, as
    when one verse has a rhythm of its own. In a bar with no words, the last voice goes on.
    """
    voices: dict[str, list[Tone]] = defaultdict(list)
    for tone in tones:
        voices[tone.chord.voice].append(tone)
    present = [chord.voice for chord in played.measure.chords]
    current = last.chord.voice if last and last.chord.voice in present else next(iter(voices), "")
    line = _Line()
    singing: list[list[Tone]] = []
    for name, voice in voices.items():
        worded = [tone for tone in voice if tone.syllable]
        if name == current and not voice[0].syllable and voice[0].has_tie("stop"):
            worded.insert(0, voice[0])
        if worded and all(map(line.has_room, worded)):
            line.add(worded)
            start = worded[0].beat if singing and name != current else played.bar.start
            singing.append([tone for tone in voice if tone.beat >= start])
    for voice in singing or [voices[current]]:
        line.add(voice)
    return line.tones


class _Line:
    """Notes in time order, of which no two overlap."""

    def __init__(self) -> None:
        self.tones: list[Tone] = []

    def has_room(self, tone: Tone) -> bool:
        place = self._place(tone)
        neighbours = self.tones[max(place - 1, 0) : place + 1]
        return all(
            min(x.end, tone.end) - max(x.beat, tone.beat) <= TOLERANCE and x.beat != tone.beat
            for x in neighbours
        )

    def add(self, tones: Sequence[Tone]) -> None:
        """Add those of `tones` that there is room for."""
        for tone in tones:
            if self.has_room(tone):
                self.tones.insert(self._place(tone), tone)

    def _place(self, tone: Tone) -> int:
        return bisect_left(self.tones, tone.beat, key=lambda other: other.beat)


class _Singer:
    """Takes notes in turn, links their syllables into words, and skips those it has no word for."""

    def __init__(self) -> None:
        self.tones: list[Tone] = []
        self._word = Syllable("", unfinished=False)  # The last syllable that had letters.
        self._slurred = False
        self._skipped: Tone | None = None  # The last note that only another verse sings.

    def offer(self, tone: Tone, *, for_other_verses: bool) -> None:
        if tone.syllable is None and not self._holds(tone, for_other_verses):
            if for_other_verses or self._in_skipped_melisma(tone):
                self._skipped = tone
            return
        if tone.syllable and tone.syllable.is_word:
            self._word = tone.syllable.after(self._word)
            tone = replace(tone, syllable=self._word)
        slurs = [slur.get("type") for slur in tone.head.element.iter("slur")]
        if slurs:
            self._slurred = slurs != ["stop"]
        self.tones.append(tone)

    def _holds(self, tone: Tone, for_other_verses: bool) -> bool:
        """Tell whether a note with no syllable is sung on the vowel before."""
        follows = bool(self.tones) and tone.beat - self.tones[-1].end <= TOLERANCE
        if is_optional(tone.head.element):
            melisma = self._slurred or self._word.unfinished or self._word.extended
            return follows and (melisma or for_other_verses or tone.has_tie("stop"))
        return follows or not (for_other_verses or self._in_skipped_melisma(tone))

    def _in_skipped_melisma(self, tone: Tone) -> bool:
        return self._skipped is not None and tone.beat - self._skipped.end <= TOLERANCE
