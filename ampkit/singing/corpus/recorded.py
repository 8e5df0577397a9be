"""A corpus of recordings, as training and `ampkit-check` see it."""

import base64
import functools
import hashlib
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from ampkit.audio.analysis import WorldSettings
from ampkit.audio.levels import Levels
from ampkit.audio.world import bands_at
from ampkit.data import index
from ampkit.data.identity import Recording
from ampkit.singing.corpus.acoustics import Acoustics
from ampkit.singing.corpus.checks import divide
from ampkit.singing.corpus.classify import Classification, GivenClasses
from ampkit.singing.corpus.deferred import Deferred, DeferredLabels, DeferredTiming
from ampkit.singing.corpus.discovery import song_of
from ampkit.singing.corpus.singers import Singers, sort_by_singer
from ampkit.singing.corpus.songs import Corpus, CorpusSettings, Song, read_corpus
from ampkit.singing.dataset import LabelledSong, Phrase, song_phrases
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import Question
from ampkit.singing.labels import Label, by_note, note_name
from ampkit.singing.labels.contexts import with_styles
from ampkit.singing.phonemes import UNDEFINED, PhonemeClasses
from ampkit.singing.styles import count_styles
from ampkit.singing.transcripts import HTS

# Segments are held out by whole songs, unless one song has more than this share of them.
_LARGEST_SONG = 0.15
_SONGS_SHOWN, _NOTES_SHOWN = 3, 8


class RecordedSongs:
    """A corpus of recordings, with the same attributes and methods as an nnsvs `Dump`.

    It is made of what `store_corpus` returns. `valid` names the songs that the corpus itself holds
    out, and `layout` describes its features.
    """

    def __init__(self, stored: Mapping[str, Any], cache: Path) -> None:
        self.stored, self._songs = stored, stored["songs"]
        self.names, self.singers = list(self._songs), Singers(**stored["singers"])
        self._speakers = {x: k for k, own in enumerate(self.singers.songs.values()) for x in own}
        folder, world = cache / stored["folder"], WorldSettings(**stored["world"])
        self._acoustics = {}
        for name, song in self._songs.items():
            entry, audio, *measures, levels, tuning = song["acoustics"]
            measures += Levels(*levels), tuning
            self._acoustics[name] = Acoustics(folder / entry, Path(audio), world, *measures)
        self.recordings = {
            name: Recording(x.digest, x.traits, self._annotation(name))
            for name, x in self._acoustics.items()
        }
        self.valid: list[str] = stored["valid"]
        self.excluded = {name: index.load_problem(x) for name, x in stored["excluded"].items()}
        self.warnings = list(map(index.load_problem, stored["warnings"]))
        self.sample_rate, self.layout = world.sample_rate, Outputs(bands_at(world.sample_rate))
        self.phoneme_counts: Mapping[str, int] = stored["phoneme_counts"]
        self.classification = Classification.load(stored["classification"])
        self.reading: list[str] = stored["reading"]
        self._questions: Sequence[Question] = ()
        self._phrases: dict[tuple[str, int], list[Phrase]] = {}

    def ticket(self, name: str) -> str:
        """Return what is hashed to choose a recording's side of the split."""
        return self.stored["tickets"].get(name, name)

    def has_scores(self) -> bool:
        """Tell whether any song's notes have a tempo, a metre and a key."""
        return self.stored["has_scores"]

    def phonemes(self, name: str) -> Collection[str]:
        """Return the phonemes in the usable phrases of a song."""
        return self._songs[name]["phonemes"]

    def styles(self, name: str) -> Mapping[str, int]:
        """Return how many ticks of a song are sung in each style."""
        return self._songs[name]["styles"]

    def phrases(self, name: str, questions: Sequence[Question], most_frames: int) -> list[Phrase]:
        """Cut a song into phrases. They are cached, since statistics and dataset both ask."""
        if questions is not self._questions:
            if [x.pattern for x in questions] != [x.pattern for x in self._questions]:
                self._phrases.clear()
            self._questions = questions
        if (name, most_frames) not in self._phrases:
            self._phrases[name, most_frames] = self._cut(name, questions, most_frames)
        return self._phrases[name, most_frames]

    def _annotation(self, name: str) -> str:
        labels = hashlib.sha256(self._songs[name]["labels"].encode()).hexdigest()
        return f"{self._speakers[name]}: {labels}"

    def _cut(self, name: str, questions: Sequence[Question], most_frames: int) -> list[Phrase]:
        song, acoustics, speaker = self._songs[name], self._acoustics[name], self._speakers[name]
        wholes = [range(*x) for x in song["phrases"]]
        packed = name, song["labels"], self.classification.classes, acoustics, wholes
        made = Deferred(functools.partial(_unpack, *packed, questions, most_frames, speaker))
        phrases = []
        for k, part in enumerate(x for whole in wholes for x in divide(whole, most_frames)):
            labels, timing = DeferredLabels(made, k), DeferredTiming(made, k)
            phrases.append(Phrase(name, acoustics.audio, labels, acoustics, part, timing, speaker))
        return phrases


def open_recordings(
    settings: CorpusSettings, speakers: str, voice: Mapping[str, Any], alone: str
) -> RecordedSongs:
    """Read a corpus, or recall it if it has not changed. The arguments are `sort_by_singer`'s."""
    cache, root, styled = settings.cache, settings.root, not voice or "styles" in voice

    def key(chosen: CorpusSettings, *of_voice: Any) -> list[Any]:
        return ["songs", asdict(replace(chosen, workers=1)), speakers, alone, *of_voice]

    def read() -> dict[str, Any]:
        corpus = read_corpus(settings)
        singers = sort_by_singer(corpus, root, speakers, voice, alone)
        return store_corpus(corpus, singers, styled=styled)

    if not voice:
        return RecordedSongs(index.remembered(cache, root, key(settings), read), cache)
    trained = [(name, x["songs"]) for name, x in voice.get("speakers", {}).items()]

    def is_as_trained(stored: Mapping[str, Any]) -> bool:
        return (
            list(stored["singers"]["songs"].items()) == trained
            and stored["world"]["sample_rate"] == settings.sample_rate
            and Classification.load(stored["classification"]).agrees_with(settings.classes.voice)
        )

    # A new run's reading serves its resume too, if it arrived at all that the voice would dictate.
    if styled and settings.notes_from_pitch:
        for rate in (None, settings.sample_rate):
            new = replace(settings, sample_rate=rate, classes=GivenClasses(settings.classes.listed))
            found = index.recalled(cache, root, key(new), is_as_trained)
            if found:
                return RecordedSongs(found, cache)
    return RecordedSongs(index.remembered(cache, root, key(settings, trained, styled), read), cache)


def store_corpus(corpus: Corpus, singers: Singers, *, styled: bool = True) -> dict[str, Any]:
    """Return, as JSON, all that training needs of a corpus.

    `styled` is false for a run from before flags were read, whose inputs must stay as they were.
    """
    first = next(iter(corpus.songs.values())).acoustics
    return {
        "songs": {name: _store_song(song, styled) for name, song in corpus.songs.items()},
        "singers": asdict(singers),
        "folder": first.entry.parent.name,
        "world": asdict(first.settings),
        "valid": [name for name in corpus.valid if name in corpus.songs],
        "excluded": {name: index.store_problem(x) for name, x in corpus.excluded.items()},
        "warnings": list(map(index.store_problem, corpus.warnings)),
        "phoneme_counts": corpus.phonemes,
        "classification": corpus.classification.stored(),
        "reading": _reading(corpus),
        "tickets": _tickets(corpus),
        "has_scores": not all(song.transcript.notes for song in corpus.songs.values()),
    }


def _store_song(song: Song, styled: bool) -> dict[str, Any]:
    song = song if styled else _without_flags(song)
    usable, (entry, audio, _, *measures) = _usable_labels(song), astuple(song.acoustics)
    rows = [(x.start, x.end, x.text, x.line, x.written) for x in song.labels]
    return {
        # The labels are most of a corpus, so they stay packed until the song is used.
        "labels": base64.b64encode(zlib.compress(json.dumps(rows).encode())).decode(),
        "acoustics": [entry.name, str(audio), *measures],
        "phrases": [(x.start, x.stop) for x in song.phrases],
        "phonemes": sorted({label.phoneme for label in usable} - {UNDEFINED}),
        "styles": count_styles(usable) if styled else {},
    }


def _unpack(
    name: str,
    packed: str,
    classes: PhonemeClasses,
    acoustics: Acoustics,
    wholes: Sequence[range],
    questions: Sequence[Question],
    most_frames: int,
    speaker: int,
) -> list[Phrase]:
    labels = [Label(*row) for row in json.loads(zlib.decompress(base64.b64decode(packed)))]
    song = LabelledSong(name, labels, classes, acoustics, wholes)
    return song_phrases(song, questions, most_frames, speaker)


def _usable_labels(song: Song) -> list[Label]:
    return [
        label
        for label in song.labels
        if any(label.start_frame < x.stop and x.start <= label.end_frame for x in song.phrases)
    ]


def _without_flags(song: Song) -> Song:
    """Drop the flags that came from a score. Those in a file of full contexts were always read."""
    if song.transcript.labels[0].is_full_context:
        return song
    return replace(song, labels=with_styles(song.labels, [""] * len(song.labels)))


def _tickets(corpus: Corpus) -> dict[str, str]:
    """Give the segments of one song one ticket, since its choruses are nearly copies."""
    # A .lab file is always split by its own name, so that older runs can be compared with new ones.
    tickets = {name: song_of(name) for name, x in corpus.songs.items() if x.files.format != HTS}
    largest = max(Counter(tickets.values()).values(), default=0)
    return tickets if largest <= _LARGEST_SONG * len(corpus.songs) else {}


def _reading(corpus: Corpus) -> list[str]:
    """Say where the labels and the notes came from, and show how the first songs begin."""
    sources = defaultdict(list)
    for song in corpus.songs.values():
        files = song.files
        labels = f"{files.format.name} {files.labels}" if files.row else files.format.name
        from_score = files.score and not song.transcript.labels[0].is_full_context
        origin = "a score" if from_score else "the same file"
        sources[labels, "the recorded pitch" if song.transcribed else origin].append(song)
    lines = [
        f"{len(x):,} from {labels}, with notes from {notes}"
        for (labels, notes), x in sources.items()
    ]
    remarks = Counter(x for song in corpus.songs.values() for x in song.transcript.remarks)
    lines += [*corpus.remarks, *(f"In {count:,}: {remark}" for remark, count in remarks.items())]
    for transcribed in (False, True):
        alike = [song for song in corpus.songs.values() if song.transcribed == transcribed]
        lines += map(_opening, alike[:_SONGS_SHOWN])
    return lines


def _opening(song: Song) -> str:
    notes = [
        " ".join(label.phoneme for label in note)
        + (f" ({note_name(note[0].pitch)})" if note[0].pitch else "")
        for note in by_note(song.labels)[:_NOTES_SHOWN]
    ]
    origin = ", by its pitch," if song.transcribed else ""
    return f"{song.files.name}{origin} begins: {' | '.join(notes)}"
