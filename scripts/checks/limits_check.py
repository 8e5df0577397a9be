"""Check that oversized inputs are refused quickly in 2 GB, and that the readers scale linearly.

    python scripts/checks/limits_check.py [READER ...]

With readers' names, such as TextGrid, only their growth is measured.
The memory cap needs Linux. Run it on an idle machine.
"""

import gc
import re
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

from oversized import CASES, NOTE, OPEN, close, midi, score, set_up, ust, ustx

from ampkit.audio.levels import measure_levels
from ampkit.io import read_text
from ampkit.singing.align import match_labels
from ampkit.singing.corpus.demo import write_song
from ampkit.singing.features.questions import parse_questions
from ampkit.singing.labels import read_labels
from ampkit.singing.labels.contexts import full_context_labels
from ampkit.singing.phonemes import PhonemeClasses
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import read_table
from ampkit.singing.transcripts import audacity, diffsinger, opencpop, textgrid
from ampkit.speech.corpus.layouts import read_manifest
from ampkit.speech.corpus.manifest import Source

_CAP, _SECONDS = 2 * 10**9, 5
_DIFFSINGER_HEADER = "name,ph_seq,ph_dur,ph_num,note_seq,note_dur\n"
_DIFFSINGER_ROW = "s,SP k a,0.4 0.1 0.5,2 1,rest C4,0.5 0.5\n"
_OPENCPOP_ROW = "s|ka|SP k a|rest C4 C4|0.4 0.6 0.6|0.4 0.1 0.5|0 0 0\n"
Reader = Callable[[], object]


def refusals() -> bool:
    """Run a command on each oversized input, and return whether all were refused in time."""
    good = True
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            command, keys = set_up(case, Path(folder))
            code = f"import sys; from ampkit.cli.{command} import main; sys.exit(main())"
            start = time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-c", code, *keys],
                capture_output=True,
                text=True,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (_CAP, _CAP)),
            )
        seconds, output = time.perf_counter() - start, done.stdout + done.stderr
        right = done.returncode == 2 and case.refusal in output and seconds < _SECONDS
        print(f"{name:<20}{seconds:5.1f} s  {'refused' if right else f'FAILED: {output[-300:]}'}")
        good &= right
    return good


def readers(folder: Path, times: int) -> dict[str, Reader]:
    """Write inputs of `times` the typical size, and return a reader for each.

    A typical song has 800 notes in five minutes, a typical transcript list 13,000 clips, and a
    list of sung segments 800.
    """

    def written(name: str, text: str) -> Path:
        (folder / name).write_text(text, "utf-8")
        return folder / name

    notes, passage = 800 * times, [OPEN + NOTE * 8, *[NOTE * 8] * 8, NOTE * 8 + close(2)]
    beat = 2_500_000  # An eighth note.
    rows = (f"{n * beat} {(n + 1) * beat} a\n" for n in range(notes))
    labels = written("a.lab", "".join(rows))
    xml = written("a.musicxml", score([NOTE * 8] * (notes // 8), divisions=2))
    repeated = written("b.musicxml", score(passage * (notes // 160), divisions=2))
    hed = written("a.hed", "".join(f'QS "q{n}" {{*-p{n}+*}}\n' for n in range(400 * times)))
    table = written("a.table", "".join(f"w{n} k a\n" for n in range(13_000 * times)))
    clips = written("a.csv", "".join(f"c{n}|Line {n} of many.\n" for n in range(13_000 * times)))
    spans = [f"{n / 4:f}\t{(n + 1) / 4:f}\t" for n in range(notes)]
    regions = written("a.txt", "".join(f"{span}a\n" for span in spans))
    tier = f'"IntervalTier" "phones" 0 {notes / 4} {notes}\n' + "".join(f'{x}"a"\n' for x in spans)
    grid = written("a.TextGrid", f'"ooTextFile" "TextGrid" 0 {notes / 4} <exists> 1\n{tier}')
    segments = written("b.csv", _DIFFSINGER_HEADER + _DIFFSINGER_ROW * notes)
    bars = written("b.txt", _OPENCPOP_ROW * notes)
    (folder / "a.mid").write_bytes(midi(notes))
    write_song(folder / "song", seed=0, phrases=8 * times)
    sung, melody = read_labels(labels), read_score(xml, None)[0]
    kinds = PhonemeClasses(frozenset("a"))
    return {
        "labels": partial(read_labels, labels),
        "Audacity": partial(audacity.read, regions, None),
        "TextGrid": partial(textgrid.read, grid, None),
        "DiffSinger": lambda: [row.read() for row in diffsinger.read_rows(segments, None)],
        "Opencpop": lambda: [row.read() for row in opencpop.read_rows(bars, None)],
        "MusicXML": partial(read_score, xml, None),
        "with repeats": partial(read_score, repeated, None),
        "UST": partial(read_score, written("a.ust", ust(notes, 240)), None),
        "ustx": partial(read_score, written("a.ustx", ustx(notes)), None),
        "MIDI": partial(read_score, folder / "a.mid", None),
        "matching": lambda: full_context_labels(match_labels(sung, melody, kinds).notes, kinds),
        "questions": lambda: parse_questions(read_text(hed), hed),
        "table": partial(read_table, table, None),
        "list": lambda: read_manifest(Source(clips)),
        "audio levels": partial(measure_levels, folder / "song.wav"),
    }


def seconds_of(read: Reader, times: int) -> float:
    """Return the CPU time per read. Results are kept, so ten small reads allocate like one big."""
    gc.collect()
    results, start = [], time.process_time()
    for _ in range(times):
        re.purge()  # Otherwise a small question file's patterns would stay in re's cache.
        results.append(read())
    return (time.process_time() - start) / times


def peak_of(read: Reader) -> int:
    re.purge()
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(names: list[str]) -> None:
    """Print how these readers' time and memory, or all readers', grow with ten times the input."""
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as ten:
        usual, large = readers(Path(one), 1), readers(Path(ten), 10)
        print("\nAt ten times the size:")
        for name in names or usual:
            pairs = [(seconds_of(usual[name], 10), seconds_of(large[name], 1)) for _ in range(5)]
            short, long = sorted(pairs, key=lambda pair: pair[1] / pair[0])[2]
            small, big = peak_of(usual[name]), peak_of(large[name])
            print(
                f"{name:<14}time x{long / short:5.1f} ({long:.2f} s)  "
                f"memory x{big / small:5.1f} ({big / 1e6:.0f} MB)"
            )


if __name__ == "__main__":
    wanted = sys.argv[1:]
    passed = bool(wanted) or refusals()
    growth(wanted)
    sys.exit(not passed)
