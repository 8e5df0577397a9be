"""Splitting a MIDI file into parts, and finding the one to which each track of lyrics belongs."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ampkit import limits
from ampkit.errors import BadFile, Problem
from ampkit.singing.score.midi.events import Meta, Track
from ampkit.singing.score.midi.words import (
    Events,
    Syllable,
    closeness,
    decode_texts,
    sung_events,
    syllables,
)
from ampkit.singing.score.parts import Part, find_part, first_part, listed
from ampkit.singing.score.timeline import Span

_DRUMS = 10  # General MIDI's channel for percussion.
_SUNG_NAME = re.compile("vocal|voice|vox|melod|sing|歌|唱|ボーカル|メロ|旋律", re.IGNORECASE)
# A track with under this share of the fullest track's lyrics, and no notes, holds only a title.
_TITLE_SHARE = 0.1


@dataclass(eq=False)
class Voice:
    """The notes of one channel in one track."""

    track: Track
    channel: int
    spans: list[Span] = field(default_factory=list)
    stuck: list[float] = field(default_factory=list)  # The starts of notes that have no note-off.
    lyrics: list[Syllable] = field(default_factory=list)
    # Whether the lyrics came from a track of their own, or from one that several parts share.
    is_guessed: bool = False

    @cached_property
    def onsets(self) -> list[float]:
        return sorted({span.start for span in self.spans})

    def fit(self, lyrics: Sequence[Syllable]) -> float:
        """Score from 0 to 1 how nearly the notes and the syllables pair off."""
        return 2 * closeness(lyrics, self.onsets) / (len(lyrics) + len(self.spans))


def choose_voice(
    tracks: Sequence[Track], wanted: str | None, path: Path, encoding: str | None
) -> tuple[Voice | None, list[Problem]]:
    """Return the part that is `wanted`, or else the first that is sung, with its lyrics."""
    every = [_voice(track, channel) for track in tracks for channel in sorted(track.channels)]
    voices = [voice for voice in every if voice.spans and voice.channel != _DRUMS]
    if not voices:
        if any(voice.spans for voice in every):
            cause = f"has notes only on channel {_DRUMS}, which is for drums"
            raise BadFile(path, cause, "Move the sung notes to another channel")
        return None, []
    limits.check_count(path, len(voices), limits.PARTS, "parts")
    loose = _share_out(_lyrics(tracks, voices, path, encoding), voices)
    if len(voices) == 1 and wanted is None:
        return voices[0], []

    parts = dict(zip(_parts(voices, path, encoding), voices, strict=True))
    sung = [part for part, voice in parts.items() if voice.lyrics]
    if wanted is not None:
        # Of a track's channels, which share its name, prefer the one that is sung.
        ordered = sorted(parts, key=lambda part: part not in sung)
        voice = parts[find_part(ordered, wanted, path)]
        if loose and not voice.lyrics:
            voice.lyrics, voice.is_guessed = max(loose, key=voice.fit), True
        return voice, []
    if not sung:
        chosen = next((part for part in parts if _SUNG_NAME.search(part.name)), next(iter(parts)))
        cause = f"has no lyrics to tell which is sung of parts {listed(list(parts))}"
        return parts[chosen], [Problem(path, cause, f"Part {chosen} is used")]
    chosen, problems = first_part(sung, path)
    if parts[chosen].is_guessed:
        cause = f"does not say which of its {len(parts)} parts has the lyrics"
        problems.append(Problem(path, cause, f"Part {chosen} is used, since it fits them best"))
    return parts[chosen], problems


def _voice(track: Track, channel: int) -> Voice:
    """Pair a channel's note-ons with their note-offs."""
    voice = Voice(track, channel)
    # If a key is struck again before it is released, the first release ends the first note.
    sounding: dict[int, deque[float]] = defaultdict(deque)
    for beat, message in track.channels[channel]:
        if message.type == "note_on" and message.velocity > 0:
            sounding[message.note].append(beat)
        elif message.type in ("note_on", "note_off") and sounding[message.note]:
            voice.spans.append(Span(sounding[message.note].popleft(), beat, message.note))
    for pitch, starts in sounding.items():
        voice.stuck += starts
        voice.spans += [Span(start, track.end, pitch) for start in starts]
    voice.spans = [span for span in voice.spans if span.end > span.start]
    return voice


def _parts(voices: Sequence[Voice], path: Path, encoding: str | None) -> list[Part]:
    raw = [b"".join(name for _, name in x.track.meta[Meta.TRACK_NAME][:1]) for x in voices]
    try:
        names = decode_texts(raw, path, encoding)
    except BadFile:
        # A garbled name does not change the sound, and the part still has its number.
        names = [name.decode() if name.isascii() else "" for name in raw]
    parts = []
    for number, (voice, name) in enumerate(zip(voices, names, strict=True), start=1):
        shared = any(other.track is voice.track and other is not voice for other in voices)
        parts.append(Part(number, name.strip(), voice.channel if shared else None))
    return parts


def _lyrics(
    tracks: Sequence[Track], voices: Sequence[Voice], path: Path, encoding: str | None
) -> list[tuple[Track, list[Syllable]]]:
    """Return the syllables of each track that has any."""
    sources = _lyric_events(tracks, voices, path)
    texts = iter(decode_texts([x for _, events in sources for _, x in events], path, encoding))
    found = []
    for track, events in sources:
        lyrics = syllables([(beat, next(texts)) for beat, _ in events])
        if lyrics:
            found.append((track, lyrics))
    return found


def _lyric_events(
    tracks: Sequence[Track], voices: Sequence[Voice], path: Path
) -> list[tuple[Track, Events]]:
    """Find the lyric events, or else the text events that stand in for them."""
    lyrics = [(track, sung_events(track.meta[Meta.LYRIC])) for track in tracks]
    texts = [(track, sung_events(track.meta[Meta.TEXT])) for track in tracks]
    for sources in (lyrics, texts):
        count = sum(len(events) for _, events in sources)
        limits.check_count(path, count, limits.NOTES, "lyrics or texts")
    words = max(texts, key=lambda source: len(source[1]))
    # A karaoke file often has its words as both kinds of event, or only credits as lyric events.
    if len(words[1]) <= 2 * sum(len(events) for _, events in lyrics):
        return lyrics
    headers = (text for track in tracks for _, text in track.meta[Meta.TEXT])
    if path.suffix.lower() == ".kar" or any(text.startswith(b"@K") for text in headers):
        return [words]
    # Elsewhere text is mostly comments, so it is sung only if it goes with most notes of a part.
    sung = []
    for track, events in texts:
        beats = {beat for beat, _ in events}
        marks = [Syllable(beat, "", continues_word=False) for beat in sorted(beats)]
        candidates = [voice for voice in voices if voice.track is track] or voices
        if len(beats) > 1 and any(voice.fit(marks) > 2 / 3 for voice in candidates):
            sung.append((track, events))
    return sung or lyrics


def _share_out(
    lyrics: Sequence[tuple[Track, list[Syllable]]], voices: Sequence[Voice]
) -> list[list[Syllable]]:
    """Give each track's lyrics to a part. Return those whose part had to be found by its fit."""
    fullest = max((len(found) for _, found in lyrics), default=0)
    loose = []
    for track, found in lyrics:
        own = [voice for voice in voices if voice.track is track]
        if len(own) == 1:
            own[0].lyrics = found
        elif own or len(found) >= _TITLE_SHARE * fullest:
            loose.append((found, own or voices))
    for found, candidates in sorted(loose, key=lambda pair: -len(pair[0])):
        best = max(candidates, key=lambda voice: voice.fit(found))
        if not best.lyrics:
            best.lyrics, best.is_guessed = found, True
    return [found for found, _ in loose]
