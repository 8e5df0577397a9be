"""What `ampkit-synth` does with a singing voice."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ampkit import outputs
from ampkit.audio import world
from ampkit.audio.io import encode_wav
from ampkit.config.sections import Synthesis
from ampkit.errors import UsageError
from ampkit.recipes.mdn_svs.voice import Voice
from ampkit.report.figures import encode_figure
from ampkit.singing.features.outputs import Array
from ampkit.singing.labels import TICKS_PER_SECOND, Label, by_note, label_text
from ampkit.singing.labels.from_score import labels_from_file, labels_from_score
from ampkit.singing.phonemes import SILENCES
from ampkit.singing.score import read_score
from ampkit.singing.score.lyrics import read_table
from ampkit.singing.synthesis import pitch_figure

log = logging.getLogger(__name__)

_SUFFIXES = {"out": (".wav",), "figure": (".png", ".svg", ".pdf"), "labels": (".lab",)}
_FADE_SECONDS = 0.005  # Where the score starts or ends on a note.


def synthesise(voice: Voice, request: Synthesis) -> None:
    path = _check(voice, request)
    outputs.claim(request.files())
    notes, seconds, timed = written_notes(voice, path, request)
    written = [label for note in notes for label in note]
    span = range(round(seconds * world.FRAMES_PER_SECOND))
    labels = written if timed else voice.time(notes, span)
    streams, rate = voice.sing(labels), voice.prepared["sample_rate"]
    # A last note that is too short for its phonemes may end a few frames late.
    last = max(x.end for x in labels if x.phoneme not in SILENCES) / TICKS_PER_SECOND
    start, seconds = labels[0].start_frame / world.FRAMES_PER_SECOND, max(seconds, last)
    samples = _cut(world.synthesise(streams, rate), start, seconds, rate)
    outputs.write(Path(request.out), encode_wav(samples, rate))
    log.info("Wrote %s, %.1f s.", request.out, seconds)
    if request.labels:
        outputs.write(Path(request.labels), label_text(labels, round(seconds * TICKS_PER_SECOND)))
    if request.figure:
        figure, target = pitch_figure(written, labels, streams.f0, seconds), Path(request.figure)
        outputs.write(target, encode_figure(figure, target.suffix[1:].lower()))


def written_notes(
    voice: Voice, path: Path, request: Synthesis
) -> tuple[Sequence[Sequence[Label]], float, bool]:
    """Return labels by note, the score's seconds, and whether its times are already sung ones."""
    if path.suffix.lower() == ".lab":
        request.refuse(("part", "table"), "a file of labels")
        notes, problems = labels_from_file(
            path, request.encoding, voice.repertoire, request.transpose
        )
        seconds, timed = notes[-1][-1].end / TICKS_PER_SECOND, max(map(len, notes)) == 1
    else:
        table = voice.prepared["table"]
        if request.table:
            table = table | read_table(Path(request.table), request.encoding)
        score, odd = read_score(path, request.encoding, table, request.part)
        labels, problems = labels_from_score(score, voice.repertoire, request.transpose, path)
        notes, seconds, timed, problems = by_note(labels), score[-1].end, False, odd + problems
    for problem in problems:
        log.warning("%s", problem)
    return notes, seconds, timed


def _check(voice: Voice, request: Synthesis) -> Path:
    request.refuse(("text", "text_file", "speaker"), "recipe mdn_svs, which sings score=FILE")
    if request.score is None:
        raise UsageError("Name what to sing, as in score=song.musicxml.")
    if voice.spec.layout.codec != "world":
        raise UsageError(
            "This voice was trained with features.codec=sptk, and ampkit-synth cannot decode "
            "SPTK's mel-cepstrum. Export it with format=nnsvs, and sing it there."
        )
    for key, suffixes in _SUFFIXES.items():
        if (name := getattr(request, key)) and Path(name).suffix.lower() not in suffixes:
            raise UsageError(f"{key}={name} must end in {' or '.join(suffixes)}.")
    if request.labels == request.score:
        raise UsageError(f"labels={request.labels} would overwrite the score. Name another file.")
    return Path(request.score)


def _cut(samples: Array, start: float, seconds: float, rate: int) -> Array:
    """Return the score's own span of `samples`, which begin at `start` seconds."""
    result, offset = np.zeros(round(seconds * rate)), round(start * rate)
    heard = result[max(offset, 0) :]
    samples = samples[max(-offset, 0) :][: len(heard)]
    heard[: len(samples)] = samples
    fade = np.linspace(0, 1, min(round(_FADE_SECONDS * rate), len(result)))
    result[: len(fade)] *= fade
    result[len(result) - len(fade) :] *= fade[::-1]
    return result
