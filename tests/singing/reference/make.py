"""Write this folder's scores, and what the real Sinsy and nnmnkwii make of them.

The scores below and questions.hed were written for these tests. To make the other files again, run
this script in an environment with pysinsy 0.0.5, nnmnkwii 0.1.3 and setuptools<80. It imports
nothing from ampkit.
"""

import itertools
from pathlib import Path

import numpy as np
import pysinsy
from nnmnkwii.frontend import merlin
from nnmnkwii.io import hts
from nnmnkwii.preprocessing.f0 import interp1d

HERE = Path(__file__).parent
FRAME = 50_000  # In units of 100 ns.
CONSONANT = 8 * FRAME

# Each song's key, quarters in a bar, and bars. A note is pitch:sixteenths:lyric, and a number is a
# tempo. A lyric that ends in ~ is tied to the next note.
SONGS = {
    "plain": (
        0, 4,
        "120 r:8 C4:4:あ D4:4:さ | E4:2:の G4:2:ひ A4:4:か G4:8:り | "
        "r:4 E4:4:き D4:4:ん C4:4:だ | r:16",
    ),
    "waltz": (
        3, 3,
        "96 r:8 C#4:4:きょ | F#4:6:う G#4:2:ー A4:4:は~ | A4:4: r:4 E4:2:しゅっ C#4:2:ぱ | "
        "132 B3:4:つ A3:8:ダ | r:12",
    ),
    "flats": (
        -2, 2,
        "150 r:8 | Bb3:1:ちゃ Eb4:1:ふぁ F4:2:にゅ Bb4:4:めん | r:2 D5:6:じょ | "
        "C5:3:ぐ Bb4:5:ぜ | r:8",
    ),
}  # fmt: skip


def note_xml(word, tied):
    if word.isdigit():
        sound = f'<sound tempo="{word}"/>'
        return f"<direction><direction-type><words/></direction-type>{sound}</direction>"
    pitch, length, *lyric = word.split(":")
    if pitch == "r":
        return f"<note><rest/><duration>{length}</duration></note>"
    alter = pitch.count("#") - pitch.count("b")
    xml = (
        f"<pitch><step>{pitch[0]}</step><alter>{alter}</alter><octave>{pitch[-1]}</octave></pitch>"
    )
    xml += f"<duration>{length}</duration>"
    if tied or word.endswith("~"):
        kind = "stop" if tied else "start"
        xml += f'<tie type="{kind}"/><notations><tied type="{kind}"/></notations>'
    if lyric[0]:
        xml += f"<lyric><syllabic>single</syllabic><text>{lyric[0].rstrip('~')}</text></lyric>"
    return f"<note>{xml}</note>"


def musicxml(fifths, beats, bars):
    lines = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        '<score-partwise version="3.1">',
        '<part-list><score-part id="P1"><part-name>Voice</part-name></score-part></part-list>',
        '<part id="P1">',
    ]
    tied = False
    for number, bar in enumerate(bars.split("|"), start=1):
        lines.append(f'<measure number="{number}">')
        if number == 1:
            lines.append(
                f"<attributes><divisions>4</divisions><key><fifths>{fifths}</fifths></key>"
                f"<time><beats>{beats}</beats><beat-type>4</beat-type></time></attributes>"
            )
        for word in bar.split():
            lines.append(note_xml(word, tied))
            tied = word.endswith("~")
        lines.append("</measure>")
    return "\n".join([*lines, "</part>", "</score-partwise>", ""])


def with_sung_times(lines):
    """Sinsy gives all of a note's phonemes the same times. Share them out, as a singer might."""
    for (start, end), group in itertools.groupby(map(str.split, lines), lambda row: row[:2]):
        contexts = [row[2] for row in group]
        edges = [int(start) + k * CONSONANT for k in range(len(contexts))] + [int(end)]
        for k, context in enumerate(contexts):
            yield f"{edges[k]} {edges[k + 1]} {context}"


def frame_features(path):
    """Return nnmnkwii's frame features, with pitches in interpolated ln(Hz) as nnsvs has them."""
    binary, numeric = hts.load_question_set(str(HERE / "questions.hed"))
    features = merlin.linguistic_features(
        hts.load(str(path)),
        binary,
        numeric,
        add_frame_features=True,
        subphone_features="coarse_coding",
    )
    for column in range(len(binary), len(binary) + 3):
        midi = features[:, column]
        log_hz = np.where(midi > 0, np.log(440 * 2 ** ((midi - 69) / 12)), 0)
        features[:, column] = interp1d(log_hz, kind="slinear")
    return features.astype(np.float32)


if __name__ == "__main__":
    features = {}
    for name, song in SONGS.items():
        (HERE / f"{name}.musicxml").write_text(musicxml(*song), "utf-8")
        lines = pysinsy.extract_fullcontext(str(HERE / f"{name}.musicxml"))
        (HERE / f"{name}.sinsy.lab").write_text("\n".join([*lines, ""]))
        (HERE / f"{name}.sung.lab").write_text("\n".join([*with_sung_times(lines), ""]))
        features[name] = frame_features(HERE / f"{name}.sung.lab")
    np.savez_compressed(HERE / "nnmnkwii.npz", **features)
