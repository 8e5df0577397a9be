"""Writing small scores and labels, and reading corpora."""

from ampkit.singing.corpus.annotation import Annotator
from ampkit.singing.corpus.classify import GivenClasses, classify
from ampkit.singing.corpus.discovery import SongFiles
from ampkit.singing.corpus.songs import CorpusSettings, read_corpus
from ampkit.singing.labels.contexts import full_context_labels
from ampkit.singing.labels.from_score import arrange_score, written_rest
from ampkit.singing.phonemes import PhonemeClasses
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import spell_lyrics

JAPANESE = PhonemeClasses(frozenset("aiueoN"))


def note(pitch, quarters=1, lyric="", extra=""):
    """`pitch` is like "C4", or None for a rest."""
    head = (
        f"<pitch><step>{pitch[0]}</step><octave>{pitch[1]}</octave></pitch>" if pitch else "<rest/>"
    )
    text = f"<lyric><text>{lyric}</text></lyric>" if lyric else ""
    return f"<note>{head}<duration>{round(4 * quarters)}</duration>{extra}{text}</note>"


def tempo(per_minute):
    sound = f'<sound tempo="{per_minute}"/>'
    return f"<direction><direction-type><words/></direction-type>{sound}</direction>"


def musicxml(*parts, marked=True):
    """Each part is a list of bars in 4/4. If `marked`, the first opens with a tempo of 120."""
    opening = (
        "<attributes><divisions>4</divisions>"
        "<time><beats>4</beats><beat-type>4</beat-type></time></attributes>"
    )
    if marked:
        parts = ([tempo(120) + parts[0][0], *parts[0][1:]], *parts[1:])
    names = "".join(f'<score-part id="P{i}"><part-name/></score-part>' for i in range(len(parts)))
    bodies = (
        f'<part id="P{i}">'
        + "".join(
            f'<measure number="{n + 1}">{opening * (n == 0)}{bar}</measure>\n'
            for n, bar in enumerate(bars)
        )
        + "</part>"
        for i, bars in enumerate(parts)
    )
    return f"<score-partwise><part-list>{names}</part-list>\n{''.join(bodies)}</score-partwise>"


def label_text(timeline):
    """From "0 pau 0.4 k 0.5 a 1.0", in seconds, to a label file."""
    words = timeline.split()
    ticks = [round(float(time) * 1e7) for time in words[::2]]
    return "".join(f"{a} {b} {p}\n" for a, b, p in zip(ticks, ticks[1:], words[1::2], strict=False))


def annotate(files, seconds, cache, encoding, table):
    """Read one song as a corpus of its own. Return its classes, its labels and its problems."""
    annotator = Annotator(cache, encoding, table)
    draft = annotator.read(files, seconds)
    phonemes = [label.phoneme for label in draft.transcript.labels]
    found = classify(phonemes, [draft.evidence], table, GivenClasses())
    return found, *annotator.annotate(draft, found.classes)[1:]


def match(folder, bars, timeline):
    """Return full-context labels and problems for a score and its sung phonemes."""
    files = SongFiles("x", folder / "x.wav", folder / "x.lab", folder / "x.musicxml")
    files.labels.write_text(label_text(timeline), encoding="utf-8")
    files.score.write_text(musicxml(bars), encoding="utf-8")
    return annotate(files, float(timeline.split()[-1]), folder / "cache", None, {})[1:]


def read(root, cache, **changes):
    settings = {"encoding": None, "exclude": (), "sample_rate": None, "workers": 1}
    settings |= {"f0_floor": 60.0, "f0_ceil": 1100.0, "analysis": "quick"}
    return read_corpus(CorpusSettings(root, cache, **settings | changes))


def spelled(path):
    """Read a score, with its lyrics as a voice that knows only kana gets them."""
    notes, problems = read_score(path, None)
    notes, unspelled = spell_lyrics(notes, {}, (), (), path)
    return notes, problems + unspelled


def ust(notes, tempo=120):
    """Each note is (lyric, pitch, quarters), and then any further lines."""
    lines = ["[#VERSION]", "UST Version1.2", "[#SETTING]", f"Tempo={tempo}"]
    for n, (lyric, pitch, quarters, *more) in enumerate(notes):
        lines += [f"[#{n:04}]", f"Length={round(480 * quarters)}", f"Lyric={lyric}"]
        lines += [f"NoteNum={pitch}", *more]
    return "\r\n".join([*lines, "[#TRACKEND]", ""])


def as_ust(notes):
    rows = [
        ((x.lyric or "+") if x.pitch else "R", x.pitch or 60, x.quarters, f"Tempo={x.tempo}")
        for x in notes
    ]
    return ust(rows)


def song_labels(notes, voice, semitones, path):
    """Return a whole score's labels, with a rest at each end, and the warnings."""
    song, problems = arrange_score(notes, voice, semitones, path)
    first, last = song[0].note, song[-1].note
    before = written_rest(first, min(0, first.start - 0.5), first.start, [voice.rest])
    after = written_rest(last, last.end, max(notes[-1].end, last.end + 0.5), [voice.rest])
    return full_context_labels([before, *song, after], voice.classes), problems
