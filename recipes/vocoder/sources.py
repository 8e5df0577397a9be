"""Where a vocoder's recordings come from: a trained voice's corpus, or a folder of audio."""

import functools
import hashlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ampkit.audio.io import READABLE, SUFFIXES, Span, read_audio
from ampkit.audio.levels import Levels, measure_levels
from ampkit.audio.mel import PRESETS, MelPreset, at_training_level, log_mel
from ampkit.data import index
from ampkit.data.cache import (
    audio_info,
    cache_root,
    entry_path,
    file_digest,
    load_entry,
    store_entry,
)
from ampkit.data.dataset import SizedDataset
from ampkit.data.files import files_under
from ampkit.data.identity import Recording
from ampkit.data.split import HashSplit, check_names
from ampkit.engine.recipe import Recipe, load_split
from ampkit.engine.validation import batches_of, evaluating
from ampkit.errors import BadFile, Problem, UsageError
from ampkit.inference import open_voice
from ampkit.io import plain_name
from ampkit.recipes.vocoder.config import VocoderConfig
from ampkit.speech.corpus.demo import demo_corpus
from ampkit.vocoding import Example, Features, load_features

_LEVELS_KIND = "levels-1"  # Names the cache's entries. Raise the number when their contents change.
_SPLIT = HashSplit(0.04)
_LONGEST_PIECE = 20.0  # A longer file is cut into equal pieces, in seconds.
_SHORTEST_SECONDS = 0.1
_SILENT = 1e-3  # A piece whose loudest RMS is lower holds nothing to learn.


class Piece(NamedTuple):
    """A stretch of a recording, which may be all of it."""

    recording: str  # Its name in `data.exclude`.
    identity: Recording
    frames: int = 0  # Its length in the voice's frames, if a voice has cut it.

    @property
    def made_of(self) -> tuple[str, str, int]:
        """What its arrays depend on, besides its id and the voice."""
        return self.identity.digest, self.identity.annotation, self.frames


class Source(Protocol):
    """Recordings with their features."""

    # What the predicted frames depend on, besides the recording. It is empty if there are none.
    predictor: str
    corpus: str  # Its name in the cache's index.

    @property
    def features(self) -> Features: ...

    def pieces(self, split: str) -> dict[str, Piece]:
        """List the pieces of "train", "valid" or "all" by their ids, without reading them."""

    def examples(self, split: str, ids: Collection[str]) -> Iterator[Example]:
        """Read some of a split's pieces."""


class VoiceSource:
    """A voice's corpus and split, with the voice's own prediction of each piece."""

    def __init__(self, voice: Recipe) -> None:
        features = voice.vocoder_features()
        if features is None:
            raise UsageError(
                f"{voice.config.run}: is a run of {voice.config.recipe}, which takes no vocoder. "
                "Name a speech or a singing voice."
            )
        self.features, self._voice = features, voice
        self.corpus = f"{voice.config.data.root} for a vocoder"
        weights = hashlib.sha256()
        for tensor in voice.state_dict().values():
            weights.update(tensor.cpu().numpy().tobytes())
        self.predictor = weights.hexdigest()
        self._splits: dict[str, SizedDataset] = {}

    def pieces(self, split: str) -> dict[str, Piece]:
        clips = self._split(split)
        names = map(self._voice.recording_of, clips.ids)
        return {
            piece: Piece(name, clips.recordings[name], frames)
            for piece, name, frames in zip(clips.ids, names, clips.lengths, strict=True)
        }

    def examples(self, split: str, ids: Collection[str]) -> Iterator[Example]:
        voice, clips = self._voice, self._split(split)
        wanted = clips.select([k for k, piece in enumerate(clips.ids) if piece in ids])
        for batch in batches_of(voice, wanted, voice.config.data.batch_frames):
            with evaluating(voice):
                examples = voice.vocoder_examples(batch)
            yield from examples

    def _split(self, split: str) -> SizedDataset:
        if split not in self._splits:
            self._splits[split] = load_split(self._voice, split)
        return self._splits[split]


class FolderSource:
    """Every audio file under a folder. Long files are cut up, and their silences left out."""

    predictor = ""

    def __init__(self, config: VocoderConfig, preset: MelPreset, held_out: Mapping[str, bool]):
        self.features = preset
        self._data, self._held_out = config.data, held_out
        root, cache = config.data.root, cache_root(config.data.cache)
        folder, exclude = Path(root) if root else demo_corpus(cache), config.data.exclude
        self.corpus = str(folder)
        found = index.remembered(
            cache, folder, ["audio", exclude], lambda: _read_folder(folder, exclude, cache)
        )
        self.excluded = {name: index.load_problem(x) for name, x in found["excluded"].items()}
        self.warnings = list(map(index.load_problem, found["warnings"]))
        self._pieces = {
            x: Piece(name, Recording(digest)) for x, name, digest, *_ in found["pieces"]
        }
        self._spans = {x: (path, start, end) for x, _, _, path, start, end in found["pieces"]}

    @functools.cached_property
    def splits(self) -> dict[str, list[str]]:
        """The ids of "train" and "valid". A corpus of a few long files is split by its pieces."""
        identities = {piece: x.identity for piece, x in self._pieces.items()}
        names = {x.recording for x in self._pieces.values()}
        chosen = check_names("data.valid", self._data.valid, names)
        listed = [piece for piece, x in self._pieces.items() if x.recording in chosen]
        return _SPLIT.divide(
            identities, {}, listed, self._held_out, name_copies=bool(self._data.root)
        )

    def pieces(self, split: str) -> dict[str, Piece]:
        return self._pieces if split == "all" else {x: self._pieces[x] for x in self.splits[split]}

    def examples(self, split: str, ids: Collection[str]) -> Iterator[Example]:
        preset = self.features
        for piece in ids:
            path, start, end = self._spans[piece]
            samples = read_audio(Path(path), preset.sample_rate, (start, end))
            samples = at_training_level(samples, preset)
            mel = log_mel(samples, preset)
            yield Example(piece, samples, mel, mel)

    def seconds(self) -> dict[str, float]:
        """Return how much of each recording is used."""
        seconds = dict.fromkeys((x.recording for x in self._pieces.values()), 0.0)
        for piece, (_, start, end) in self._spans.items():
            seconds[self._pieces[piece].recording] += end - start
        return seconds


def open_source(config: VocoderConfig, prepared: Mapping[str, Any]) -> Source:
    """Open `voice`, or else `data.root`. `prepared` is empty for a new run."""
    mel, data = config.features.mel, config.data
    if not config.voice:
        preset = load_features(prepared["features"]) if prepared else PRESETS[mel or "hifigan"]
        if not isinstance(preset, MelPreset):
            raise UsageError("A vocoder for singing needs its voice. Set voice.")
        return FolderSource(config, preset, prepared.get("held_out", {}))
    if data.valid:
        raise UsageError(
            "A vocoder holds out the recordings that its voice does. Unset data.valid."
        )
    source = VoiceSource(open_voice(config.voice, config.device, data.root, data.cache))
    if mel and PRESETS[mel] != source.features:
        raise UsageError(f"features.mel={mel}: the voice has other features. Leave it out.")
    return source


def _read_folder(root: Path, exclude: Sequence[str], cache: Path) -> dict[str, Any]:
    """Return, as JSON, each piece's id, recording, digest, file, start and end, and the flaws."""
    files, pieces, warnings, excluded = _audio_files(root), [], [], {}
    for name in check_names("data.exclude", exclude, files):
        excluded[name] = Problem(files[name], "is in data.exclude", "Left out as asked")
    for name in sorted(files.keys() - excluded.keys()):
        path = files[name]
        try:
            levels = _levels(path, cache)
        except BadFile as error:
            excluded[name] = error.problem
            continue
        loud = [span for span, level in levels.items() if level.loudest >= _SILENT]
        if not loud:
            excluded[name] = Problem(path, "is silent", "Record it again, or remove it")
        flaws = [levels[span].flaws(path) for span in loud]
        warnings += next(filter(None, flaws), list[Problem]())
        for span in loud:
            piece = name if len(levels) == 1 else f"{name}@{span[0]:.1f}s"
            identity = hashlib.sha256(f"{file_digest(path)} {span}".encode()).hexdigest()
            pieces.append((piece, name, identity, str(path), *span))
    return {
        "pieces": pieces,
        "excluded": {name: index.store_problem(x) for name, x in excluded.items()},
        "warnings": list(map(index.store_problem, warnings)),
    }


def _levels(path: Path, cache: Path) -> dict[Span, Levels]:
    """Cut a file into spans with their levels, which are cached, since measuring decodes it."""
    seconds = audio_info(path).seconds
    if seconds < _SHORTEST_SECONDS:
        raise BadFile(path, f"lasts only {seconds:.2f} s", "Record it again, or remove it")
    edges = np.linspace(0, seconds, math.ceil(seconds / _LONGEST_PIECE) + 1).tolist()
    spans: list[Span] = list(itertools.pairwise(edges))

    def measure() -> list[dict[str, Any]]:
        entry = entry_path(cache, _LEVELS_KIND, {"audio": file_digest(path), "spans": spans}, [])
        records = load_entry(entry)
        if records is None:
            records = [asdict(measure_levels(path, span)) for span in spans]
            store_entry(entry, records)
        return records

    records = index.fact(path, "levels", measure)
    return {span: Levels(**record) for span, record in zip(spans, records, strict=True)}


def _audio_files(root: Path) -> dict[str, Path]:
    """Name each file by its path from `root`. Of one name's formats, the best is taken."""
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise BadFile(root, cause, "Set data.root to a folder of audio")
    found = [path for path in files_under(root) if path.suffix.lower() in SUFFIXES]
    if not found:
        raise BadFile(root, "holds no audio", f"Add files such as {', '.join(READABLE[:2])}")
    found.sort(key=lambda path: SUFFIXES.index(path.suffix.lower()), reverse=True)
    return {plain_name(x.relative_to(root).with_suffix("").as_posix()): x for x in found}
