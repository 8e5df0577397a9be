"""Cached sound, frames and pitch for each piece of a corpus, and the crops that are trained on."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ampkit.data import index
from ampkit.data.cache import (
    cache_root,
    entry_path,
    gone_from_cache,
    load_array_entry,
    run_jobs,
    store_array_entry,
    usable_cores,
)
from ampkit.data.dataset import Item, SizedDataset
from ampkit.data.stats import RunningMoments
from ampkit.recipes.vocoder.config import VocoderDataConfig
from ampkit.recipes.vocoder.inputs import Inputs, continuous_log_f0
from ampkit.recipes.vocoder.pitch import FULL_SCALE, store_pitch
from ampkit.recipes.vocoder.sources import Piece, Source
from ampkit.report.console import track
from ampkit.vocoding import Example, store_features

_PREDICTED_SHARE = 0.33
_KIND = "vocoder-2"  # Names the cache's entries. Raise the number when their contents change.
_PIECES_FOR_A_WORKER = 200
_CROPS_IN_AN_ITEM = 4  # A piece is listed once for each stretch of this many crops.
_VALID_FRAMES = 128  # Validation takes this much from the middle of each piece.
_LEAST_STD = 0.01


@dataclass(frozen=True)
class Track:
    """A piece of a recording, as three arrays in the cache."""

    piece: Piece
    folder: Path
    entries: Sequence[str]  # The names in `folder` of the sound, the pitch and the rows.
    frames: int = 0  # It is known once the arrays are stored.

    @classmethod
    def locate(cls, cache: Path, source: Source, name: str, piece: Piece) -> "Track":
        key = {**store_features(source.features), "id": name, "made_of": piece.made_of}
        # Only the rows depend on the voice, so a voice that has trained further keeps the rest.
        extras = ({"array": "sound"}, {"array": "pitch"}, {"predictor": source.predictor})
        names = [entry_path(cache, _KIND, key | extra, []).name for extra in extras]
        return cls(piece, cache / _KIND, names)

    @property
    def sound(self) -> Path:
        """The entry of the 16-bit samples, (T, hop)."""
        return self.folder / self.entries[0]

    @property
    def pitch(self) -> Path:
        """The entry of the pitch in Hz, (T, 2), which is 0 where unvoiced."""
        return self.folder / self.entries[1]

    @property
    def rows(self) -> Path:
        """The entry of the analysed rows and the predicted ones, (T, 2, columns)."""
        return self.folder / self.entries[2]

    def store(self, example: Example, inputs: Inputs) -> None:
        """Write all but a pitch that has yet to be tracked."""
        rows = np.stack([inputs.rows(example.frames), inputs.rows(example.predicted)], axis=1)
        count = min(len(rows), max(len(example.samples) // inputs.hop, 1))
        sound = np.resize(example.samples, (count, inputs.hop)).clip(-1, 1) * FULL_SCALE
        store_array_entry(self.sound, sound.round().astype(np.int16), {})
        pitch = inputs.pitch(example.frames)
        if pitch is not None:
            store_array_entry(self.pitch, pitch[:count], {})
        store_array_entry(self.rows, rows[:count], {})

    def __len__(self) -> int:
        return self.frames

    def checked_frames(self) -> int:
        """Return the number of frames, after checking that all three arrays are whole."""
        for entry in (self.sound, self.pitch, self.rows):
            if not load_array_entry(entry):
                raise gone_from_cache(entry)
        pitch = self.pitch.with_suffix(".npy")
        return index.fact(pitch, "frames", lambda: len(self.read(self.pitch)))

    def read(self, entry: Path) -> NDArray[Any]:
        try:
            return np.load(entry.with_suffix(".npy"), mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise gone_from_cache(entry) from error

    def crop(self, start: int, frames: int) -> dict[str, torch.Tensor]:
        """Return some frames. A piece that is too short for them is repeated."""
        pitch = self.read(self.pitch)
        chosen = np.arange(start, start + frames) % len(pitch)
        rows = self.read(self.rows)[chosen]
        arrays = {
            "samples": self.read(self.sound)[chosen].ravel().astype(np.float32) / FULL_SCALE,
            "rows": rows[:, 0],
            "predicted": rows[:, 1],
            "log_f0": continuous_log_f0(pitch)[chosen],
            "voiced": pitch[chosen] > 0,
        }
        return {key: torch.from_numpy(np.ascontiguousarray(x)) for key, x in arrays.items()}


@dataclass(frozen=True)
class Crops:
    """A dataset of crops of one length. Training crops are random, and some are predicted."""

    ids: Sequence[str]
    tracks: Sequence[Track]
    frames: int
    predicted_share: float | None  # None for validation, which takes the middle of each piece.

    def __len__(self) -> int:
        return len(self.tracks)

    def __getitem__(self, number: int) -> Item:
        track = self.tracks[number]
        spare = max(len(track) - self.frames, 0)
        if self.predicted_share is None:
            return {"id": self.ids[number], "track": track, **track.crop(spare // 2, self.frames)}
        item = track.crop(int(torch.randint(spare + 1, ())), self.frames)
        predicted = item.pop("predicted")
        item["is_predicted"] = torch.rand(()) < self.predicted_share
        if item["is_predicted"]:
            item["rows"] = predicted
        return {"id": self.ids[number], **item}


def load_tracks(source: Source, split: str, inputs: Inputs, data: VocoderDataConfig) -> list[Track]:
    """Return a split's pieces, and compute what the cache lacks of them."""
    cache, excluded = cache_root(data.cache), set(data.exclude)
    pieces = {name: x for name, x in source.pieces(split).items() if x.recording not in excluded}

    def compute() -> list[tuple[Sequence[str], int]]:
        tracks = {name: Track.locate(cache, source, name, x) for name, x in pieces.items()}
        _fill(tracks, source, split, inputs, data)
        return [(x.entries, x.checked_frames()) for x in tracks.values()]

    made_of = {name: piece.made_of for name, piece in pieces.items()}
    key = ["tracks", store_features(source.features), source.predictor, made_of]
    found, folder = index.remembered(cache, source.corpus, key, compute), cache / _KIND
    return [Track(piece, folder, *row) for piece, row in zip(pieces.values(), found, strict=True)]


def _fill(
    tracks: Mapping[str, Track], source: Source, split: str, inputs: Inputs, data: VocoderDataConfig
) -> None:
    no_pitch = [name for name, x in tracks.items() if not load_array_entry(x.pitch)]
    missing = dict.fromkeys(no_pitch if inputs.has_pitch else [])
    for name, each in tracks.items():
        if not (load_array_entry(each.sound) and load_array_entry(each.rows)):
            missing[name] = None
    for example in track(source.examples(split, missing), "Reading", len(missing)):
        tracks[example.id].store(example, inputs)
    jobs = {
        name: functools.partial(
            store_pitch, tracks[name].sound, tracks[name].pitch, inputs.sample_rate
        )
        for name in ([] if inputs.has_pitch else no_pitch)
    }
    workers = min(data.prepare_workers or usable_cores(), len(jobs) // _PIECES_FOR_A_WORKER)
    for _ in track(run_jobs(jobs, workers), "Tracking pitch", len(jobs), warm_up=workers):
        pass


def make_dataset(
    tracks: Sequence[Track],
    data: VocoderDataConfig,
    excluded: int,
    *,
    training: bool,
    singing: bool,
) -> SizedDataset:
    """List each piece once for validation, and in proportion to its length for training."""
    frames = data.crop_frames if training else _VALID_FRAMES
    if training:
        stretch = _CROPS_IN_AN_ITEM * frames
        tracks = [x for x in tracks for _ in range(max(round(len(x) / stretch), 1))]
    # Items are numbered within each recording, so that their ids outlast changes to the corpus.
    numbers = defaultdict[str, Iterator[int]](itertools.count)
    ids = [f"{x.piece.recording}#{next(numbers[x.piece.recording])}" for x in tracks]
    share = data.predicted_share
    if share is None:
        # Only the critic can judge a singing voice's frames, and with nothing else to hold it the
        # generator drifts there. Validation does not see that.
        share = 0.0 if singing else _PREDICTED_SHARE
    items = Crops(ids, tracks, frames, share if training else None)
    # A recording is known by its first piece.
    recordings = {x.piece.recording: x.piece.identity for x in reversed(tracks)}
    return SizedDataset(items, ids, [frames] * len(ids), recordings, excluded, padded=False)


def statistics(tracks: Sequence[Track]) -> Mapping[str, Any]:
    """Return each column's mean and standard deviation, and the range of the log pitch."""
    key = ["statistics", [x.entries for x in tracks]]
    return index.remembered(tracks[0].folder.parent, "", key, lambda: _statistics(tracks))


def _statistics(tracks: Sequence[Track]) -> Mapping[str, Any]:
    moments, pitches = RunningMoments(), []
    for each in tracks:
        moments.add(each.read(each.rows)[:, 0])
        pitches.append(continuous_log_f0(each.read(each.pitch))[::8, 0])
    found = moments.statistics()
    low, high = np.percentile(np.concatenate(pitches), [0.5, 99.5])
    std = [max(x, _LEAST_STD) for x in found["std"]]
    return {"mean": found["mean"], "std": std, "log_f0_range": [float(low), float(high)]}
