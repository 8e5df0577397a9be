"""Writing small .ustx and MIDI files."""

import io

import mido
import yaml

from ampkit.singing.score import read_score

BEAT = 480


def ustx_note(beat, quarters, tone=60, lyric="ら", **more):
    place = {"position": round(beat * BEAT), "duration": round(quarters * BEAT)}
    return place | {"tone": tone, "lyric": lyric} | more


def clip(*notes, track=0, **more):
    return {"track_no": track, "position": 0, "notes": list(notes)} | more


def ustx(*clips, **project):
    project = {"ustx_version": "0.7", "resolution": BEAT} | project | {"voice_parts": list(clips)}
    return yaml.safe_dump(project, allow_unicode=True, sort_keys=False)


def meta(tick, kind, **values):
    return [(tick, mido.MetaMessage(kind, **values))]


def message(tick, kind, **values):
    return [(tick, mido.Message(kind, **values))]


def text(tick, words, kind="lyrics", encoding="utf-8"):
    return meta(tick, kind, text=words.encode(encoding).decode("latin-1"))


def played(start, end, pitch=60, lyric=None, channel=0, velocity=64):
    """A note from one tick to another."""
    events = [] if lyric is None else text(start, lyric)
    events += message(start, "note_on", note=pitch, channel=channel, velocity=velocity)
    return events + message(end, "note_off", note=pitch, channel=channel)


def tune(*lyrics, pitch=60, channel=0):
    """A quarter note for each lyric."""
    notes = (played(n * BEAT, (n + 1) * BEAT, pitch, x, channel) for n, x in enumerate(lyrics))
    return [event for note in notes for event in note]


def midi(*tracks, **header):
    """Each track is a list of (tick, message)."""
    file, saved = mido.MidiFile(**header), io.BytesIO()
    for events in tracks:
        track, done = file.add_track(), 0
        for tick, event in sorted(events, key=lambda event: event[0]):
            track.append(event.copy(time=tick - done))
            done = tick
    file.save(file=saved)
    return saved.getvalue()


def _changes(notes):
    """Return the tempi by tick, and the bars at which the metre or the key changes."""
    tempi, bars = {}, []
    for note in notes:
        if not tempi or note.tempo != list(tempi.values())[-1]:
            tempi[round(note.beat * BEAT)] = note.tempo
        if not bars or (note.bar.metre, note.bar.fifths) != (bars[-1].metre, bars[-1].fifths):
            bars.append(note.bar)
    return tempi, [(bar, *map(int, bar.metre.split("/"))) for bar in bars]


def as_ustx(notes):
    tempi, bars = _changes(notes)
    sung = [ustx_note(x.beat, x.quarters, x.pitch, x.lyric or "+") for x in notes if x.pitch]
    return ustx(
        clip(*sung, duration=round((notes[-1].beat + notes[-1].quarters) * BEAT)),
        key=7 * notes[0].bar.fifths % 12,
        tempos=[{"position": tick, "bpm": tempo} for tick, tempo in tempi.items()],
        time_signatures=[
            {"bar_position": bar.number - 1, "beat_per_bar": beats, "beat_unit": unit}
            for bar, beats, unit in bars
        ],
    ).encode()


def as_midi(notes):
    keys = "C G D A E B F# C# Cb Gb Db Ab Eb Bb F"
    tempi, bars = _changes(notes)
    conductor, sung = [], []
    for tick, tempo in tempi.items():
        conductor += meta(tick, "set_tempo", tempo=mido.bpm2tempo(tempo))
    for bar, beats, unit in bars:
        tick = round(bar.start * BEAT)
        conductor += meta(tick, "time_signature", numerator=beats, denominator=unit)
        conductor += meta(tick, "key_signature", key=keys.split()[bar.fifths])
    for note in notes:
        start, end = round(note.beat * BEAT), round((note.beat + note.quarters) * BEAT)
        if note.pitch:
            sung += played(start, end, note.pitch, note.lyric or None)
    return midi(conductor, sung + meta(end, "end_of_track"))


def opener(path):
    """Return a function that saves a file's content and reads it, with its warnings as text."""

    def read(content, part=None, encoding=None):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        notes, problems = read_score(path, encoding, part)
        return notes, [f"{problem.cause}. {problem.remedy}" for problem in problems]

    return read


def timed(notes):
    return [(x.pitch, x.lyric, round(x.start, 6), round(x.seconds, 6)) for x in notes]


def lyrics_of(notes):
    return [x.lyric for x in notes if x.pitch]
