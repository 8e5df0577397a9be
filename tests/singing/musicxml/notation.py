"""Writing MusicXML's marks and lyrics, and reading the result."""

from ampkit.singing.score import read_score
from tests.singing.songs import musicxml, note

REPEAT = '<barline location="right"><repeat direction="backward"/></barline>'
WHOLE = note("C4", 4, "あ")


def direction(inside, after=""):
    return f"<direction><direction-type>{inside}</direction-type>{after}</direction>"


def words(*texts):
    return direction("".join(f"<words>{text}</words>" for text in texts))


def metre(beats, unit):
    time = f"<time><beats>{beats}</beats><beat-type>{unit}</beat-type></time>"
    return f"<attributes>{time}</attributes>"


def flagged(flag, written):
    """Make a note a "cue", a "grace" note or part of a "chord"."""
    return written.replace("<pitch>", f"<{flag}/><pitch>")


def backup(quarters):
    return f"<backup><duration>{4 * quarters}</duration></backup>"


def read(folder, *parts, marked=True, part=None):
    """Return the notes, and the cause of each warning."""
    (folder / "x.musicxml").write_text(musicxml(*parts, marked=marked), "utf-8")
    notes, problems = read_score(folder / "x.musicxml", None, part)
    return notes, [problem.cause for problem in problems]
