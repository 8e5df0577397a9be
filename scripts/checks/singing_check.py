"""Sing a run's held-out scores, and judge the pitch, the phoneme boundaries and the speed.

    python scripts/checks/singing_check.py RUN

librosa's pyin measures each note's pitch over its written time. Boundaries are compared with the
labels, beside a baseline that puts each vowel on its beat and gives each consonant its mean length.
"""

import argparse
import difflib
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import librosa
import numpy as np
import soundfile

from ampkit.engine.validation import evaluating
from ampkit.inference import open_run
from ampkit.singing.config import SingingOptions
from ampkit.singing.corpus.discovery import find_songs
from ampkit.singing.dataset import FeatureSpec
from ampkit.singing.labels import TICKS_PER_SECOND, Label, by_note, read_labels
from ampkit.singing.labels.from_score import Repertoire, labels_from_score
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import spell_lyrics
from ampkit.singing.score.melody import Note

_SHORTEST, _IN_TUNE = 0.2, 70  # Seconds, and cents.
_RATE, _HOP = 16_000, 160
_TICKS_PER_MS = TICKS_PER_SECOND / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run")
    recipe = open_run({"run": parser.parse_args().run, "device": "cpu"})
    prepared, held_out = recipe.prepared, recipe.prepared["held_out"]
    voice = FeatureSpec(prepared).repertoire
    songs = find_songs(Path(recipe.config.data.root)).songs
    lengths = defaultdict(list)
    for label in (x for s in songs if held_out.get(s.name) is False for x in read_labels(s.labels)):
        lengths[label.phoneme].append(label.end - label.start)
    means = {phoneme: float(np.mean(x)) for phoneme, x in lengths.items()}
    cents: list[float] = []
    errors: dict[str, list[float]] = defaultdict(list)
    speeds = []
    for song in (song for song in songs if held_out.get(song.name)):
        assert song.score is not None
        notes, real = read_score(song.score, None)[0], read_labels(song.labels)
        notes, _ = spell_lyrics(notes, prepared["table"], voice.phonemes, voice.vowels, song.score)
        with tempfile.TemporaryDirectory() as scratch, evaluating(recipe):
            wave, times, start = Path(scratch, "x.wav"), Path(scratch, "x.lab"), time.perf_counter()
            recipe.synthesise(SingingOptions(str(wave), score=str(song.score), labels=str(times)))
            speeds.append(notes[-1].end / (time.perf_counter() - start))
            cents += pitch_errors(wave, notes)
            sung = [(label.phoneme, float(label.start)) for label in read_labels(times)]
        errors["ampkit"] += boundary_errors(sung, real)
        written = labels_from_score(notes, voice, 0, song.score)[0]
        errors["baseline"] += boundary_errors(list(baseline(written, means, voice)), real)
    share = np.mean(np.abs(cents) <= _IN_TUNE)
    print(f"{len(speeds)} songs, {np.median(speeds):.1f} times as fast as real time at the median.")
    print(f"Of {len(cents)} notes over {_SHORTEST} s, {share:.1%} are within {_IN_TUNE} cents.")
    for name, x in errors.items():
        print(
            f"{name}: {len(x)} boundaries, off by {np.mean(x):.1f} ms; median {np.median(x):.1f}."
        )


def pitch_errors(path: Path, notes: Sequence[Note]) -> Iterator[float]:
    """Yield each long note's median pitch error, in cents. An unvoiced note gives inf."""
    samples, rate = soundfile.read(path)
    samples = librosa.resample(samples, orig_sr=rate, target_sr=_RATE)
    f0 = librosa.pyin(samples, fmin=60, fmax=1100, sr=_RATE, frame_length=1024, hop_length=_HOP)[0]
    for note in notes:
        if note.pitch is not None and note.seconds > _SHORTEST:
            own = f0[round(note.start * _RATE / _HOP) : round(note.end * _RATE / _HOP)]
            own = own[np.isfinite(own)]
            yield 100 * (np.median(librosa.hz_to_midi(own)) - note.pitch) if len(own) else np.inf


def baseline(
    written: Sequence[Label], means: Mapping[str, float], voice: Repertoire
) -> Iterator[tuple[str, float]]:
    """Yield each phoneme's start time under the baseline.

    A note's first vowel starts on the beat. Phonemes after it end where the next note begins.
    """
    notes, starts = by_note(written), []
    held = {*voice.vowels, voice.rest}
    nuclei = [next((i for i, x in enumerate(note) if x.phoneme in held), 0) for note in notes]
    for note, nucleus in zip(notes, nuclei, strict=True):
        starts.append(note[0].start - sum(means[x.phoneme] for x in note[:nucleus]))
    for note, nucleus, end in zip(notes, nuclei, [*starts[1:], written[-1].end], strict=True):
        for i, label in enumerate(note):
            if i <= nucleus:
                yield label.phoneme, label.start - sum(means[x.phoneme] for x in note[i:nucleus])
            else:
                share = (end - label.start) / (len(note) - nucleus)
                yield label.phoneme, end - sum(min(means[x.phoneme], share) for x in note[i:])


def boundary_errors(sung: Sequence[tuple[str, float]], real: Sequence[Label]) -> list[float]:
    """Return the start-time error in ms of each matched phoneme, except the first and last."""
    names = ([name for name, _ in sung], [label.phoneme for label in real])
    return [
        abs(sung[a + k][1] - real[b + k].start) / _TICKS_PER_MS
        for a, b, size in difflib.SequenceMatcher(
            None, *names, autojunk=False
        ).get_matching_blocks()
        for k in range(size)
        if 0 < b + k < len(real) - 1
    ]


if __name__ == "__main__":
    main()
