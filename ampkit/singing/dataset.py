"""Phrases, which are what singing models train on, as items and batches."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ampkit.audio.io import read_audio
from ampkit.audio.world import FRAMES_PER_SECOND, Array, Streams
from ampkit.data.dataset import Batch, Item, bucket
from ampkit.data.stats import Scaler
from ampkit.errors import UsageError
from ampkit.singing.corpus.acoustics import Acoustics
from ampkit.singing.corpus.checks import divide
from ampkit.singing.features.contour import encode_contour, pitch_steps
from ampkit.singing.features.filters import voiceless
from ampkit.singing.features.frames import LabelFrames, label_inputs
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import Question, parse_questions, speaker_mark, with_speakers
from ampkit.singing.labels import TICKS_PER_FRAME, Label, by_note
from ampkit.singing.labels.from_score import Repertoire
from ampkit.singing.labels.timing import note_lags
from ampkit.singing.phonemes import SILENCES, PhonemeClasses
from ampkit.singing.score.melody import log_hz_to_midi
from ampkit.synthesiser import choose_speaker

TIMING_MODELS = ("timelag", "duration")

_KEPT_BYTES = 2**27  # The size of the item cache: about 20 minutes of singing.
_FRAME_BITS = 6  # The significant bits in a batch's number of frames. About 1% are then filler.


class ScoreFrames(Protocol):
    """The per-frame features of a score, from `LabelFrames` or from an nnsvs dump."""

    def inputs(self, frames: range) -> NDArray[np.float32]: ...

    def written_log_f0(self, frames: range) -> Array: ...

    def phonemes(self, frames: range) -> NDArray[np.str_]: ...

    def in_note(self, frames: range) -> NDArray[np.bool_]: ...


class AcousticFrames(Protocol):
    """The WORLD features of a recording, from the cache or from an nnsvs dump."""

    def read(self, start: int, end: int) -> Streams: ...

    def as_recorded(self, start: int, end: int) -> Streams: ...


@dataclass(frozen=True)
class LabelledSong:
    """What phrases are cut from."""

    name: str
    labels: Sequence[Label]  # Full contexts, with sung times and the sung octave.
    classes: PhonemeClasses
    acoustics: Acoustics
    phrases: Sequence[range]  # The frames to train on.


@dataclass(frozen=True)
class Phrase:
    """One training example: a range of a song's frames. Its features are computed on demand."""

    song: str
    audio: Path | None
    labels: ScoreFrames
    acoustics: AcousticFrames
    frames: range
    # For each timing model, a row per note or phoneme: the inputs, then the target in frames.
    timing: Mapping[str, NDArray[np.float32]]
    speaker: int = 0  # An index into the voice's `speakers`.

    @property
    def name(self) -> str:
        return f"{self.song}@{self.frames.start / FRAMES_PER_SECOND:.1f}s"

    def streams(self) -> Streams:
        return self.acoustics.read(self.frames.start, self.frames.stop)

    def recorded_streams(self) -> Streams:
        """Return the features that go with `samples`: a song that is off A440 is not retuned."""
        return self.acoustics.as_recorded(self.frames.start, self.frames.stop)

    def samples(self, sample_rate: int) -> Array:
        if self.audio is None:
            raise UsageError(
                "This voice was trained on an nnsvs dump, which has no recordings for a vocoder "
                "to learn from. Start a run from it with init_from, on the recordings."
            )
        span = (self.frames.start / FRAMES_PER_SECOND, self.frames.stop / FRAMES_PER_SECOND)
        return read_audio(self.audio, sample_rate, span)

    def outputs(self, streams: Streams, layout: Outputs) -> Array:
        written, in_note = self.labels.written_log_f0(self.frames), self.labels.in_note(self.frames)
        return layout.encode(streams, written, in_note)


class FeatureSpec:
    """A voice's input and output columns and their scalers, from a run's prepared data.

    `inputs` and `outputs` have a scaler for "acoustic" and for each of `timing_models`.
    `speakers` names the singers, and is empty for a voice from before singers were named.
    """

    def __init__(self, prepared: Mapping[str, Any]) -> None:
        self.prepared, self.timing_models = prepared, list(prepared["timing"])
        models = {"acoustic": prepared, **prepared["timing"]}
        self.inputs = {name: Scaler(**x["inputs"]) for name, x in models.items()}
        self.outputs = {name: Scaler(**x["outputs"]) for name, x in models.items()}
        self.layout = Outputs(**prepared["layout"])
        self.speakers: list[str] = list(prepared.get("speakers", ()))
        self.speaker_count = max(len(self.speakers), 1)
        self.default_style: str = prepared.get("default_style", "")  # For a note with no flag.

    @functools.cached_property
    def questions(self) -> list[Question]:
        """A question for each input column, including any for the singers."""
        asked = parse_questions(self.prepared["questions"], Path("features.questions"))
        return with_speakers(asked, self.speakers)

    @functools.cached_property
    def repertoire(self) -> Repertoire:
        classes = PhonemeClasses.of_voice(self.prepared)
        return Repertoire(self.prepared["phonemes"], classes, *self.prepared["notes"])

    def repertoire_of(self, speaker: str | None) -> Repertoire:
        """Return the voice's repertoire with one singer's range, rests and breaths."""
        name, whole = choose_speaker(self.speakers, speaker), self.repertoire
        if name is None or len(self.speakers) == 1:
            return whole
        own = self.prepared["speakers"][name]
        others: set[str] = set()
        for names in (SILENCES, whole.classes.breaths):
            if not names.isdisjoint(own["phonemes"]):
                others |= names.difference(own["phonemes"])
        phonemes = [phoneme for phoneme in whole.phonemes if phoneme not in others]
        return Repertoire(phonemes, whole.classes, *own["notes"])

    def sung_by(self, labels: Sequence[Label], speaker: str | None) -> list[Label]:
        """Mark labels with their singer, as the models need them. Mark them only once."""
        index = self.speaker_index(speaker)
        return _marked(labels, index) if len(self.speakers) > 1 else list(labels)

    def speaker_index(self, speaker: str | None) -> int:
        name = choose_speaker(self.speakers, speaker)
        return 0 if name is None else self.speakers.index(name)


class PhraseItems:
    """A dataset of normalised phrases.

    Making an item takes about 5% of the time of a CPU step on it, so the first ones are cached.
    """

    def __init__(self, phrases: Sequence[Phrase], spec: FeatureSpec) -> None:
        self.phrases, self._spec = phrases, spec
        self._kept: dict[tuple[str, range], Item] = {}  # A phrase may be listed several times.
        self._room = _KEPT_BYTES

    def __len__(self) -> int:
        return len(self.phrases)

    def __getitem__(self, index: int) -> Item:
        phrase = self.phrases[index]
        key = phrase.song, phrase.frames
        if key in self._kept:
            return self._kept[key]
        item = self._make(phrase)
        size = item["inputs"].nbytes + item["targets"].nbytes
        if size <= self._room:
            self._kept[key], self._room = item, self._room - size
        return item

    def _make(self, phrase: Phrase) -> Item:
        spec = self._spec
        inputs = spec.inputs["acoustic"].normalise(phrase.labels.inputs(phrase.frames))
        streams = phrase.streams()
        targets = spec.outputs["acoustic"].normalise(phrase.outputs(streams, spec.layout))
        item = {"inputs": inputs, "targets": targets, **_frame_columns(phrase, streams, spec)}
        for name in spec.timing_models:
            rows = phrase.timing[name]
            item[f"{name}_inputs"] = spec.inputs[name].normalise(rows[:, :-1])
            item[f"{name}_targets"] = spec.outputs[name].normalise(rows[:, -1:])
        tensors = {key: torch.from_numpy(x) for key, x in item.items()}
        return {"id": phrase.name, **tensors, "phrase": phrase}


def _frame_columns(
    phrase: Phrase, streams: Streams, spec: FeatureSpec
) -> dict[str, NDArray[np.float32]]:
    """Return what a pitch model learns from, and who is `singing` in each frame: none in a rest."""
    labels, frames = phrase.labels, phrase.frames
    written, in_note = log_hz_to_midi(labels.written_log_f0(frames)), labels.in_note(frames)
    trusted = in_note & ~voiceless(labels.phonemes(frames), spec.repertoire.classes)
    columns = {
        "contour": encode_contour(streams.f0, written, trusted),
        "pitch_steps": pitch_steps(written),
        "singing": np.outer(in_note & ~streams.silent, np.eye(spec.speaker_count)[phrase.speaker]),
    }
    return {name: x.astype(np.float32) for name, x in columns.items()}


def timing_rows(notes: Sequence[Sequence[Label]]) -> dict[str, NDArray[np.int_]]:
    """Index the labels that each timing model reads: each note's first, or all of them."""
    edges = np.cumsum([0, *map(len, notes)])
    return {"timelag": edges[:-1], "duration": np.arange(edges[-1])}


def song_phrases(
    song: LabelledSong, questions: Sequence[Question], most_frames: int, speaker: int = 0
) -> list[Phrase]:
    """Cut a song into phrases of at most `most_frames`, each with its timing models' rows."""
    labels, notes = LabelFrames(_marked(song.labels, speaker), questions), by_note(song.labels)
    starts = np.array([label.start_frame for label in song.labels])
    # A rest has no duration target, since it only fills the gap between notes.
    lengths = [np.nan if x.phoneme in SILENCES else x.end - x.start for x in song.labels]
    targets = {
        "timelag": note_lags(notes, song.classes.vowels),
        "duration": np.array(lengths) / TICKS_PER_FRAME,
    }
    tables = {}
    for name, chosen in timing_rows(notes).items():
        known = np.isfinite(targets[name])
        rows = np.column_stack([label_inputs(labels.answers[chosen], questions), targets[name]])
        tables[name] = rows[known], starts[chosen][known]

    def phrase(part: range) -> Phrase:
        timing = {
            name: rows[(part.start <= times) & (times < part.stop)].astype(np.float32)
            for name, (rows, times) in tables.items()
        }
        return Phrase(
            song.name, song.acoustics.audio, labels, song.acoustics, part, timing, speaker
        )

    return [phrase(part) for whole in song.phrases for part in divide(whole, most_frames)]


def pack(items: Sequence[Item]) -> Batch:
    """Lay the items' rows end to end, and add a few rows of zeros, so that shapes recur.

    For each new shape, a CPU generates bf16 kernels and a GPU chooses its matmuls again.
    `real_rows` tells the filler apart.
    """
    lengths = [len(item["inputs"]) for item in items]
    batch = {
        "lengths": _filled([torch.tensor(lengths)], bucket(len(items), 1)),
        "longest": max(lengths),
        "clips": len(items),
        "phrases": [item["phrase"] for item in items],
    }
    for key in (key for key, x in items[0].items() if torch.is_tensor(x)):
        count = sum(len(item[key]) for item in items)
        # The timing models' rows cost next to nothing, so they are filled to a power of 2.
        size = bucket(count, 1 if key.startswith(TIMING_MODELS) else _FRAME_BITS)
        batch[key] = _filled([item[key] for item in items], size)
        if key.endswith("targets"):
            batch[f"real_{key}"] = _filled([torch.ones(count)], size)
    return batch


def real_rows(batch: Batch, targets: str) -> Tensor:
    """Return 1 for each real row of `batch[targets]`, and 0 for filler."""
    if f"real_{targets}" in batch:
        return batch[f"real_{targets}"]
    return batch[targets].new_ones(len(batch[targets]))  # A stored incident may have no filler.


def _filled(parts: list[Tensor], size: int) -> Tensor:
    filler = parts[0].new_zeros(size - sum(map(len, parts)), *parts[0].shape[1:])
    return torch.cat([*parts, filler])


def _marked(labels: Sequence[Label], speaker: int) -> list[Label]:
    return [replace(label, text=label.text + speaker_mark(speaker)) for label in labels]
