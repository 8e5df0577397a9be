"""Reading the features that stage 1 of an nnsvs recipe dumps, to train without recordings."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ampkit.audio.world import Array, Streams, bands_at
from ampkit.data import index
from ampkit.data.cache import file_digest
from ampkit.data.identity import Recording, voice_traits
from ampkit.data.split import check_names
from ampkit.errors import BadFile, NothingUsable, Problem
from ampkit.io import is_litter
from ampkit.singing.corpus.checks import divide
from ampkit.singing.corpus.classify import Classification, GivenClasses, classify
from ampkit.singing.corpus.deferred import Deferred, DeferredTiming
from ampkit.singing.corpus.discovery import HELD_OUT
from ampkit.singing.corpus.evidence import from_syllables
from ampkit.singing.corpus.singers import Singers
from ampkit.singing.corpus.songs import listed_in_exclude
from ampkit.singing.dataset import TIMING_MODELS, Phrase
from ampkit.singing.features.frames import POSITION_COLUMNS
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import Question, check_for_nnsvs
from ampkit.singing.labels import TICKS_PER_FRAME, Label
from ampkit.singing.labels.timing import MOST_LAG
from ampkit.singing.phonemes import UNDEFINED

_SUFFIX = "-feats.npy"
_PLACE_IN_SYLLABLE = r"-(\d+)!"  # The pattern of field p12.
_DUMP_AGAIN = "Run nnsvs's stage 1 again"
_LEAST_LOG_HZ, _MOST_LOG_HZ = 3.0, 9.0  # The range of a plausible absolute log F0.


def find_dump(root: Path) -> Path | None:
    """Return a dump's org/ folder. `root` may be it, norm/, or up to two levels above them."""
    found, level = set[Path](), _subfolders([str(root)])
    for _ in range(3):
        level = _subfolders(level)
        found |= {Path(x).parents[1] for x in level if x.endswith(f"{os.sep}out_acoustic")}
    found = {x.with_name("org") if x.name == "norm" else x for x in found}
    if len(found) > 1:
        raise BadFile(root, f"holds {len(found)} dumps", f"Name one, such as {min(found)}")
    if found and not min(found).is_dir():
        cause = "holds only normalised features, from which no sound can be made"
        raise BadFile(root, cause, "Put the dump's org folder beside norm")
    return min(found, default=None)


@dataclass(frozen=True)
class _Utterance:
    """One utterance's input and output arrays, read from their files on demand."""

    folder: Path
    name: str
    questions: Sequence[Question]
    layout: Outputs

    def path(self, side: str) -> Path:
        return _path(self.folder, side, self.name)

    def inputs(self, frames: range) -> NDArray[np.float32]:
        return _load(self.path("in_acoustic"))[frames.start : frames.stop].astype(np.float32)

    def written_log_f0(self, frames: range) -> Array:
        column = [question.is_own_pitch for question in self.questions].index(True)
        return self.inputs(frames)[:, column].astype(np.float64)

    def phonemes(self, frames: range) -> NDArray[np.str_]:
        named = {i: q.phonemes[0] for i, q in enumerate(self.questions) if len(q.phonemes) == 1}
        flags = np.pad(self.inputs(frames)[:, list(named)], ((0, 0), (1, 0)))
        return np.array([UNDEFINED, *named.values()])[flags.argmax(1)]

    def in_note(self, frames: range) -> NDArray[np.bool_]:
        return ~self.in_rest(self.inputs(frames))

    def in_rest(self, inputs: NDArray[np.floating]) -> NDArray[np.bool_]:
        return inputs[:, [i for i, q in enumerate(self.questions) if q.is_rest]].sum(axis=1) > 0

    def read(self, start: int, end: int) -> Streams:
        values = _load(self.path("out_acoustic"))[start:end].astype(np.float64)
        return self.layout.decode(values, self.written_log_f0(range(start, end)))

    def as_recorded(self, start: int, end: int) -> Streams:
        return self.read(start, end)  # A dump is never retuned.

    def syllables(self) -> list[tuple[list[Label], bool]]:
        """Return the labels of each syllable or rest, and whether it is a rest.

        If no question gives a phoneme's position in its syllable, each new pitch starts one.
        """
        frames = _whole(self)
        inputs = self.inputs(frames)
        places = [i for i, x in enumerate(self.questions) if x.patterns == (_PLACE_IN_SYLLABLE,)]
        marks = inputs[:, places[0]] if places else self.written_log_f0(frames)
        rows = zip(self.phonemes(frames).tolist(), self.in_rest(inputs), marks, strict=True)
        syllables: list[tuple[list[Label], bool]] = []
        start, last_mark = 0, None
        for (name, in_rest, mark), run in itertools.groupby(rows):
            end = start + TICKS_PER_FRAME * len(list(run))
            opens = mark == 1 if places else mark != last_mark
            if opens or not syllables or syllables[-1][1] != in_rest:
                syllables.append(([], bool(in_rest)))
            syllables[-1][0].append(Label(start, end, name, 0))
            start, last_mark = end, mark
        return syllables

    def traits(self) -> list[float]:
        return voice_traits(self.read(0, len(_whole(self))).f0)

    def timing(self, model: str) -> NDArray[np.float32]:
        """Return a timing model's rows. There are none if nnsvs left the utterance out."""
        paths = (self.path(f"in_{model}"), self.path(f"out_{model}"))
        for path in paths:
            index.watch_file(path)
        if not all(path.is_file() for path in paths):
            return np.empty((0, len(self.questions) + 1), np.float32)
        rows = np.hstack(_read_pair(*paths, len(self.questions), ["its length"]), dtype=np.float32)
        usual = np.abs(rows[:, -1]) <= MOST_LAG if model == "timelag" else ~self.in_rest(rows)
        return rows[usual]


class Dump:
    """A corpus of dumped features, with the same attributes and methods as `RecordedSongs`.

    The files do not record their questions, sample rate or singer, so the caller must give them.
    """

    def __init__(
        self,
        folder: Path,
        questions: Sequence[Question],
        rate: int,
        exclude: Sequence[str],
        classes: GivenClasses,
        singer: str,
        cache: Path,
    ) -> None:
        check_for_nnsvs(questions)
        read = functools.partial(_read_dump, folder, questions, rate, exclude, classes)

        def key(given: GivenClasses) -> list[Any]:
            return ["dump", list(map(str, questions)), rate, exclude, asdict(given)]

        def is_as_trained(stored: Mapping[str, Any]) -> bool:
            return Classification.load(stored["classification"]).agrees_with(classes.voice)

        # A new run's reading serves its resume too, if it arrived at the voice's classes.
        stored = index.recalled(cache, folder, key(GivenClasses(classes.listed)), is_as_trained)
        self.stored = stored = stored or index.remembered(cache, folder, key(classes), read)
        self._found = found = stored["utterances"]
        self.names, self.sample_rate, self.layout = list(found), rate, Outputs(**stored["layout"])
        self.excluded = {name: index.load_problem(x) for name, x in stored["excluded"].items()}
        self.warnings: list[Problem] = []
        inside = functools.cache(folder.joinpath)
        self._utterances = {
            name: _Utterance(inside(x["set"]), name, questions, self.layout)
            for name, x in found.items()
        }
        self.recordings = {
            name: Recording(found[name]["digest"], x.traits) for name, x in self._utterances.items()
        }
        self.valid = [name for name, x in found.items() if x["set"] in HELD_OUT]
        self.classification = Classification.load(stored["classification"])
        self.reading = [f"{len(self.names):,} from nnsvs's feature dump"]
        self.singers = Singers({singer: self.names}, "a dump is of one singer")

    def ticket(self, name: str) -> str:
        return name

    def has_scores(self) -> bool:
        return True

    @property
    def phoneme_counts(self) -> Mapping[str, int]:
        sung = (x.phonemes(_whole(x)).tolist() for x in self._utterances.values())
        return Counter(name for frames in sung for name, _ in itertools.groupby(frames))

    def phonemes(self, name: str) -> Collection[str]:
        return self._found[name]["phonemes"]

    def styles(self, name: str) -> Mapping[str, int]:
        """Return nothing, since a dump has the answers to its questions, and not its flags."""
        return {}

    def phrases(self, name: str, questions: Sequence[Question], most_frames: int) -> list[Phrase]:
        utterance = self._utterances[name]
        parts = divide(range(self._found[name]["frames"]), most_frames)
        made = Deferred(functools.partial(_with_timing, utterance, parts))
        return [
            Phrase(name, None, utterance, utterance, part, DeferredTiming(made, k))
            for k, part in enumerate(parts)
        ]


def _read_dump(
    folder: Path,
    questions: Sequence[Question],
    rate: int,
    exclude: Sequence[str],
    classes: GivenClasses,
) -> dict[str, Any]:
    """Check every utterance, and return as JSON what a `Dump` knows without reading one."""
    subsets = _subfolders([str(folder)])
    for listed in (str(folder), *subsets, *_subfolders(subsets)):
        index.watch_folder(listed)
    paths = list(folder.glob(f"*/*_acoustic/*{_SUFFIX}"))
    # Sort the held-out sets last, so that a name that is in two sets is held out.
    paths.sort(key=lambda x: x.parts[-3] in HELD_OUT)
    sets = {x.name.removesuffix(_SUFFIX): x.parents[1] for x in paths if not is_litter(x.name)}
    unwanted, names = check_names("data.exclude", exclude, sets), sorted(sets)
    layout = _find_layout(folder, [_path(sets[x], "out_acoustic", x) for x in names], rate)
    usable, excluded = {}, {}
    for name in names:
        utterance = _Utterance(sets[name], name, questions, layout)
        try:
            if name in unwanted:
                raise listed_in_exclude(utterance.path("out_acoustic"))
            usable[name] = _checked(utterance)
        except BadFile as error:
            excluded[name] = error.problem
    if not usable:
        raise NothingUsable(f"{next(iter(excluded.values()))} No other is usable.", excluded)
    sung = [utterance.syllables() for utterance in usable.values()]
    phonemes = [{label.phoneme for labels, _ in each for label in labels} for each in sung]
    evidence = list(map(from_syllables, sung))
    return {
        "utterances": {
            name: {
                "set": x.folder.name,
                "digest": file_digest(x.path("out_acoustic")),
                "frames": len(_whole(x)),
                "phonemes": sorted(own - {UNDEFINED}),
            }
            for (name, x), own in zip(usable.items(), phonemes, strict=True)
        },
        "layout": asdict(layout),
        "excluded": {name: index.store_problem(x) for name, x in excluded.items()},
        "classification": classify(itertools.chain(*phonemes), evidence, {}, classes).stored(),
    }


def _with_timing(utterance: _Utterance, parts: Sequence[range]) -> list[Phrase]:
    rows = {x: np.array_split(utterance.timing(x), len(parts)) for x in TIMING_MODELS}
    return [
        Phrase(utterance.name, None, utterance, utterance, part, {x: rows[x][k] for x in rows})
        for k, part in enumerate(parts)
    ]


def _subfolders(folders: Sequence[str]) -> list[str]:
    """List the folders in each of `folders`. Over a large corpus, `Path.glob` is far slower."""
    found = []
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            found += [entry.path for entry in entries if entry.is_dir()]
    return found


def _path(folder: Path, side: str, name: str) -> Path:
    return folder / side / f"{name}{_SUFFIX}"


def _whole(utterance: _Utterance) -> range:
    return range(len(_load(utterance.path("in_acoustic"))))


def _load(path: Path) -> NDArray[np.floating]:
    index.watch_file(path)
    try:
        table = np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        cause = "is not an array of numbers" if path.exists() else "is missing"
        if isinstance(error, OSError) and path.is_file():
            cause = f"cannot be read ({error.strerror})"
        raise BadFile(path, cause, _DUMP_AGAIN) from error
    if table.ndim != 2 or table.dtype.kind != "f":
        raise BadFile(path, "is not a table of frames", _DUMP_AGAIN)
    return table


def _find_layout(folder: Path, paths: Sequence[Path], rate: int) -> Outputs:
    """Infer deltas from the most common width, and relative F0 from the size of its values."""
    tables = []
    for path in paths[:25]:
        with suppress(BadFile):  # An unreadable file is reported later, when it is excluded.
            tables.append(np.array(_load(path)[::50]))
    if not tables:
        raise BadFile(folder, f"has no readable *{_SUFFIX} files", _DUMP_AGAIN)
    width = Counter(table.shape[1] for table in tables).most_common(1)[0][0]
    layouts = {sum(x.sizes): x for x in (Outputs(bands_at(rate), n) for n in (1, 2, 3))}
    if width not in layouts:
        cause = f"has {width} outputs, where WORLD at {rate} Hz gives one of {list(layouts)}"
        remedy = "Check features.sample_rate. Mel and vibrato streams cannot be used"
        raise BadFile(folder, cause, remedy)
    lf0 = np.concatenate([x[:, layouts[width].lf0] for x in tables if x.shape[1] == width])
    return replace(layouts[width], relative_f0=bool(np.nanmedian(lf0) < _LEAST_LOG_HZ))


def _checked(utterance: _Utterance) -> _Utterance:
    paths = (utterance.path("in_acoustic"), utterance.path("out_acoustic"))
    columns = len(utterance.questions) + POSITION_COLUMNS
    _read_pair(*paths, columns, [name.replace("world ", "") for name in utterance.layout.names])
    frames = _whole(utterance)
    if not utterance.in_note(frames).any():
        raise BadFile(paths[0], "has nothing but rests", "Check features.questions")
    if not _LEAST_LOG_HZ < np.median(utterance.written_log_f0(frames)) < _MOST_LOG_HZ:
        remedy = "Check features.questions, and dump with log_f0_conditioning"
        raise BadFile(paths[0], "has no log F0 in the column of the note's pitch", remedy)
    for model in TIMING_MODELS:
        utterance.timing(model)
    return utterance


def _read_pair(
    first: Path, second: Path, columns: int, names: Sequence[str]
) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    inputs, outputs = _load(first), _load(second)
    if inputs.shape[1] != columns:
        cause = f"has {inputs.shape[1]} columns, but the questions give {columns}"
        remedy = "Set features.questions to the file that the dump was made with"
        raise BadFile(first, cause, remedy)
    if outputs.shape != (len(inputs), len(names)):
        cause = f"has the shape {outputs.shape}, but its inputs need {(len(inputs), len(names))}"
        raise BadFile(second, cause, _DUMP_AGAIN)
    for path, table in ((first, inputs), (second, outputs)):
        bad = np.argwhere(~np.isfinite(table))
        if len(bad):
            frame, column = bad[0]
            stream = names[column] if table is outputs else f"column {column}"
            cause = f"has {table[frame, column]} at frame {frame}, in {stream}"
            raise BadFile(path, cause, "Check its recording, and dump it again")
    return inputs, outputs
