"""Deciding who sings each song of a corpus, from its folders and from how they sound."""

import functools
import itertools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ampkit.data.cache import audio_info
from ampkit.errors import BadFile, NothingUsable, Problem, some_of
from ampkit.singing.corpus import checks
from ampkit.singing.corpus.discovery import song_of
from ampkit.singing.corpus.folders import first_word, singer_folders
from ampkit.singing.corpus.songs import Corpus
from ampkit.singing.corpus.timbre import Timbre
from ampkit.singing.labels.contexts import label_style

log = logging.getLogger(__name__)

# One singer's timbres stay within _SINGERS_APART dB of each other, plus the chance variation of a
# song, which averages out over many. docs/singers.md has the measurements.
_SINGERS_APART, _SONG_VARIATION = 3.0, 3.75
# Semitones between two singers' median notes: over several songs, and if either has only one.
_RANGES_APART, _SONGS_APART = 10, 16
# If two folders hold the same songs, this many dB or semitones tell singers from takes.
_TAKES_APART, _KEYS_APART = 2.0, 5
_MOST_PAIRS = 0.6  # Some singers sound alike, so only this share of the pairs must differ.
_SET_ONE = "If they are one singer, set features.speakers=one"
_SET_FOLDERS = "If each folder is a singer, set features.speakers=folders"

Groups = dict[str, list[str]]  # The names of songs, by folder or by singer.


@dataclass(frozen=True)
class Singers:
    """Each singer's songs, with the singers in the voice's order, and why they are so divided.

    A singer of a trained voice may have no songs in this corpus.
    """

    songs: Groups
    reason: str

    def describe(self) -> str:
        if len(self.songs) == 1:
            return f"One singer, {next(iter(self.songs))}, since {self.reason}"
        counts = [
            f"{name} ({len(x)} song{'s' if len(x) != 1 else ''})" for name, x in self.songs.items()
        ]
        return f"{len(counts)} singers, {some_of(counts)}, since {self.reason}"


def sort_by_singer(
    corpus: Corpus, root: Path, setting: str, voice: Mapping[str, Any], alone: str
) -> Singers:
    """Find a corpus's singers, and exclude from it the songs that do not fit theirs.

    Args:
        corpus: It gains the warnings, and loses the songs that are excluded.
        root: The corpus's folder.
        setting: `features.speakers`.
        voice: The prepared data of a run that has started, which keeps its singers, or else empty.
        alone: The name of an only singer, and of the singer of songs that are in no folder.
    """
    judge = _Judge(corpus, root, alone)
    if len(voice.get("speakers", ())) > 1:
        singers = _as_trained(corpus, alone, judge.folders, voice["speakers"])
    else:
        singers = judge.singers(setting)
        if voice and len(singers.songs) > 1:
            log.warning(
                "The corpus has %s. This run was started with one singer, so it blends them. To "
                "tell them apart, start a new run from it with init_from.",
                singers.describe(),
            )
            singers = Singers({alone: list(corpus.songs)}, "the run was started with one")
    for songs in singers.songs.values():
        _exclude_upsampled(corpus, songs)
    kept = {name: [x for x in songs if x in corpus.songs] for name, songs in singers.songs.items()}
    if setting == "auto" and not voice:
        corpus.warnings += itertools.chain.from_iterable(map(judge.odd_folders, kept.values()))
    return Singers(kept, singers.reason)


class _Sound(NamedTuple):
    """How a group of songs sounds."""

    timbre: Timbre
    note: int  # The median MIDI note.
    songs: int  # How many different songs that is an average of.

    def differs_from(self, other: "_Sound", *, same_songs: bool = False) -> bool:
        """Tell whether the two are further apart than one singer's songs would be."""
        decibels, semitones = self.timbre.distance(other.timbre), abs(self.note - other.note)
        if same_songs:
            return decibels > _TAKES_APART or semitones >= _KEYS_APART
        chance = _SONG_VARIATION * math.sqrt(1 / self.songs + 1 / other.songs)
        interval = _SONGS_APART if 1 in (self.songs, other.songs) else _RANGES_APART
        return decibels > math.hypot(_SINGERS_APART, chance) or semitones >= interval


class _Judge:
    """Tells which folders are singers. It reads no features if the songs share one folder."""

    def __init__(self, corpus: Corpus, root: Path, alone: str) -> None:
        self._songs, self._alone = corpus.songs, alone
        self.folders = {name: singer_folders(x.files, root) for name, x in corpus.songs.items()}
        self._timbre = functools.cache(lambda name: Timbre.of_song(self._songs[name]))

    def singers(self, setting: str) -> Singers:
        names = list(self._songs)
        if setting == "one":
            return Singers({self._alone: names}, "features.speakers=one")
        if setting == "folders":
            levels = (self._at(names, depth) for depth in self._depths(names, 0))
            groups = next((x for x in levels if len(x) > 1), {self._alone: names})
            return Singers(groups, "features.speakers=folders")
        groups, reason = self._divide(names, 0)
        return Singers(groups or {self._alone: names}, reason)

    def odd_folders(self, names: Sequence[str]) -> Iterator[Problem]:
        """Warn if some of one singer's folders sound unlike the others."""
        folders = _grouped(names, lambda name: str(self._songs[name].files.audio.parent))
        if len(folders) == 1:
            return
        # A folder with most of the songs is the reference. Among small ones, all of them are.
        largest = max(folders.values(), key=len)
        usual = self._sound(largest if 2 * len(largest) >= len(names) else names)
        odd = [x for x, songs in folders.items() if self._sound(songs).differs_from(usual)]
        if odd:
            also = f", as do {len(odd) - 1} more folders" if len(odd) > 1 else ""
            cause = f"sounds unlike the other songs of its singer{also}"
            remedy = (
                "It is trained on as the same voice. If it is not, give each singer one folder, "
                "and set features.speakers=folders"
            )
            yield Problem(Path(odd[0]), cause, remedy)

    def _divide(self, names: list[str], outermost: int) -> tuple[Groups, str]:
        """Return the singers among `names`, or none if there is only one, and the reason."""
        reason = "no folder names another"
        for depth in self._depths(names, outermost):
            folders = self._at(names, depth)
            # Folders of single songs may share their singer's name, as anna_moon and anna_sun do.
            families = self._at(names, depth, first_word)
            for groups in [folders, families] if 2 * len(families) <= len(folders) else [folders]:
                if len(groups) > 1:
                    are_singers, reason = self._weigh(groups)
                    if are_singers:
                        return self._divided_further(groups, depth + 1), reason
        return {}, reason

    def _divided_further(self, groups: Groups, depth: int) -> Groups:
        """Look for singers within each group, which may be a choir's section or a whole dataset."""
        singers: Groups = {}
        for name, songs in groups.items():
            inner = self._divide(songs, depth)[0]
            singers |= {f"{name}/{x}": inner[x] for x in inner} or {name: songs}
        return singers

    def _weigh(self, groups: Groups) -> tuple[bool, str]:
        """Tell whether groups of songs are different singers', and why."""
        if self._are_styles(groups):
            return False, "its folders have different flags, which are learned as styles"
        same_songs = self._repeat_songs(groups)
        pairs = list(itertools.combinations(map(self._sound, groups.values()), 2))
        differ = [one.differs_from(other, same_songs=same_songs) for one, other in pairs]
        decibels = statistics.median(one.timbre.distance(other.timbre) for one, other in pairs)
        semitones = statistics.median_low(abs(one.note - other.note) for one, other in pairs)
        measured = f"{decibels:.1f} dB apart in timbre and {semitones} semitones in range"
        sizes = [len(songs) for songs in groups.values()]
        # Folders of one song each are songs, unless no two of them sound alike.
        needed = 1 if 2 * sizes.count(1) > sum(sizes) else _MOST_PAIRS
        # Count pairs of songs too, so that a few small folders do not outvote two large ones.
        weights = [one * other for one, other in itertools.combinations(sizes, 2)]
        if max(statistics.fmean(differ), statistics.fmean(differ, weights)) >= needed:
            held = "hold the same songs, and " if same_songs else ""
            return True, f"their folders {held}are {measured}. {_SET_ONE}"
        return False, f"its {len(groups)} folders are typically only {measured}. {_SET_FOLDERS}"

    def _are_styles(self, groups: Groups) -> bool:
        """Tell whether the groups' notes have flags, and no flag is in two groups."""
        styles = [
            {label_style(x) for name in songs for x in self._songs[name].labels if x.pitch}
            for songs in groups.values()
        ]
        return all(map(any, styles)) and sum(map(len, styles)) == len(set().union(*styles))

    def _repeat_songs(self, groups: Groups) -> bool:
        """Tell whether most songs are recorded again in another group, by name and phonemes."""
        takes = defaultdict(list)
        for group, names in groups.items():
            for song in map(self._songs.__getitem__, names):
                sung = (x.phoneme for x in song.labels if song.classes.is_sung(x.phoneme))
                takes[song.files.stem, *sung].append((group, song.acoustics.digest))
        # A copy of a recording is no other singer's take.
        repeated = [x for x in takes.values() if all(len(set(y)) > 1 for y in zip(*x, strict=True))]
        return len(repeated) > 1 and 2 * sum(map(len, repeated)) > sum(map(len, groups.values()))

    def _depths(self, names: Iterable[str], outermost: int) -> range:
        return range(outermost, max(len(self.folders[name]) for name in names))

    def _at(self, names: Iterable[str], depth: int, shorten: Callable[[str], str] = str) -> Groups:
        """Group songs by their folder at a depth. One that is less deep takes its innermost."""

        def folder(name: str) -> str:
            folders = self.folders[name]
            return shorten(folders[: depth + 1][-1]) if folders else self._alone

        return _grouped(names, folder)

    def _sound(self, names: Sequence[str]) -> _Sound:
        songs = [self._songs[name] for name in names]
        pitches = [label.pitch for song in songs for label in song.labels if label.pitch]
        # Numbered files may be the segments of one song, so they count as only two.
        titles = {(x.files.audio.parent, song_of(f"_{x.files.stem}")) for x in songs}
        count = max(len(titles), min(len(songs), 2))
        timbre = Timbre.pooled(map(self._timbre, names))
        return _Sound(timbre, statistics.median_low(pitches or [0]), count)


def _as_trained(
    corpus: Corpus, root: str, folders: Mapping[str, Sequence[str]], trained: Mapping[str, Any]
) -> Singers:
    """Give each song to the voice's singer who had it, or whom its folders name."""
    had = {song: singer for singer, stored in trained.items() for song in stored["songs"]}
    deepest = sorted(trained, key=lambda singer: -singer.count("/"))
    singers: Groups = {singer: [] for singer in trained}
    for name, song in list(corpus.songs.items()):
        # data.root may now be one singer's own folder, so its name is the last resort.
        inside = folders[name]
        choices = (inside, list(map(first_word, inside)), [root, *inside])
        named = [x for path in choices for x in deepest if set(x.split("/")).issubset(path)]
        singer = had[name] if had.get(name) in named else next(iter(named), had.get(name))
        if singer:
            singers[singer].append(name)
        else:
            cause = f"is in no folder of this voice's singers, {some_of(list(trained))}"
            remedy = "Move it to its singer's folder, or learn a new singer with init_from"
            _exclude(corpus, name, Problem(song.files.audio, cause, remedy))
            unplaced = corpus.excluded[name]
    if not corpus.songs:
        raise NothingUsable(f"{unplaced} No other song is in one.", corpus.excluded)
    return Singers(singers, "the voice was trained with them")


def _exclude_upsampled(corpus: Corpus, names: Sequence[str]) -> None:
    """Exclude the songs whose bandwidth is far below that of their own singer's others."""
    songs = {name: corpus.songs[name] for name in names}
    usual = statistics.median_high([x.acoustics.bandwidth for x in songs.values()] or [0.0])
    for name, song in songs.items():
        if song.acoustics.bandwidth < checks.NARROW * usual:
            files, rate = song.files, corpus.sample_rate
            try:
                checks.check_recording(files, audio_info(files.audio), song.acoustics, rate, usual)
            except BadFile as error:
                _exclude(corpus, name, error.problem)


def _exclude(corpus: Corpus, name: str, problem: Problem) -> None:
    files = corpus.songs.pop(name).files
    corpus.excluded[name] = problem
    corpus.warnings = [x for x in corpus.warnings if x.file != files.audio]


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> Groups:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return dict(sorted(groups.items()))
