"""Deciding, once for a corpus, which of its phonemes are vowels, breaths and noises."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from ampkit.errors import UsageError, some_of
from ampkit.singing.corpus.evidence import LONG_BREATH, Contest, Evidence, syllable_contest
from ampkit.singing.corpus.vowels import vowel_chances
from ampkit.singing.phonemes import (
    DEVOICED,
    SILENCES,
    UNDEFINED,
    USUAL_BREATHS,
    USUAL_NOISES,
    PhonemeClasses,
)
from ampkit.singing.score.lyrics import Table, kana_table

log = logging.getLogger(__name__)

KINDS = ("vowels", "consonants", "breaths", "noises")

_ROUNDS = 30
_DOUBT = 0.2  # How many contests a phoneme's prior is worth.
_VOWEL_SHARE = 0.4  # A vowel carries the note in this share of its contests, or more.
_SUREST = 0.8  # How sure the table alone can make it that a phoneme is or is not a vowel.
_ALL_JAPANESE = 0.9  # Another language may have a vowel that kana have as a consonant, such as v.
_MOSTLY = 2 / 3


@dataclass(frozen=True)
class GivenClasses:
    """What is settled before the corpus is read."""

    listed: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Whole classes, by kind.
    voice: Mapping[str, str] = field(default_factory=dict)  # The kinds that a resumed voice has.


@dataclass(frozen=True)
class Classification:
    """A corpus's classes. `decisions` has each of its phonemes' kind, and the reason for it."""

    classes: PhonemeClasses
    decisions: Mapping[str, tuple[str, str]]

    @staticmethod
    def load(stored: Mapping[str, Any]) -> "Classification":
        classes = PhonemeClasses(*map(frozenset, stored["classes"]))
        return Classification(classes, {x: tuple(y) for x, y in stored["decisions"].items()})

    def stored(self) -> dict[str, Any]:
        """Return this as JSON, for `load`."""
        return {"classes": list(map(sorted, astuple(self.classes))), "decisions": self.decisions}

    def agrees_with(self, kinds: Mapping[str, str]) -> bool:
        """Tell whether every phoneme that `kinds` names has that kind here too."""
        return all(kinds.get(name, kind) == kind for name, (kind, _) in self.decisions.items())

    def by_kind(self) -> dict[str, list[str]]:
        names = sorted(self.decisions)
        return {kind: [x for x in names if self.decisions[x][0] == kind] for kind in KINDS}

    def explanation(self) -> list[str]:
        members = defaultdict(list)
        for name, decision in sorted(self.decisions.items()):
            members[decision].append(name)
        order = sorted(members, key=lambda decision: KINDS.index(decision[0]))
        lines = [f"{kind.title()}, {why}: {' '.join(members[kind, why])}" for kind, why in order]
        return [*lines, "To change a class, list all of it in features.vowels, breaths or noises."]


def classify(
    phonemes: Iterable[str], songs: Sequence[Evidence], table: Table, given: GivenClasses
) -> Classification:
    """Give each phoneme the class of the first rule that has one for it."""
    names = sorted(set(phonemes) - SILENCES - {UNDEFINED})
    decisions: dict[str, tuple[str, str]] = {}

    def decide(kind: str, members: Iterable[str], reason: str) -> None:
        # The user's list of a class is the whole of it.
        if kind not in given.listed:
            for name in set(members).intersection(names):
                decisions.setdefault(name, (kind, reason))

    _check_listed(given.listed, names)
    for kind, members in given.listed.items():
        decisions |= {x: (kind, f"by features.{kind}") for x in members if x in names}
    for kind in KINDS:
        decide(kind, (x for x in given.voice if given.voice[x] == kind), "as the voice has them")
    decide("breaths", USUAL_BREATHS, "by their usual names")
    decide("noises", USUAL_NOISES, "by their usual names")
    marks = {name: letter for song in songs for name, letter in song.marks.items()}
    decide("vowels", (x for x in marks if marks[x] == "v"), "as the full contexts mark them")
    if sum(song.has_kana for song in songs) > _ALL_JAPANESE * len(songs):
        morae = kana_table().values()
        decide("vowels", [*(mora[-1] for mora in morae), *DEVOICED], "by the lyrics' kana")
        decide("consonants", (x for mora in morae for x in mora[:-1]), "by the lyrics' kana")
    elif any(song.sounds for song in songs) and _are_kana(set(names) - decisions.keys()):
        # By its sound alone, the moraic nasal is like any language's final consonant.
        decide("vowels", ["N", *DEVOICED], "since the phonemes are those of kana")

    settled = {name: kind for name, (kind, _) in decisions.items()}
    contests = [contest for song in songs for contest in song.contests]
    priors = _table_priors(table, names, settled)
    shares = _vowel_shares(contests, names, settled, priors)
    # What a song's notes show of a phoneme is surer than what its sound suggests.
    on_notes = {name for contest in contests for name, _ in contest if name in shares}
    known = {name: shares[name] >= _VOWEL_SHARE for name in on_notes}
    heard = _by_sound(songs, settled, known, priors)
    shares |= heard
    # An entry of one phoneme is often a breath, so it shows nothing.
    entries = (entry for entry in table.values() if len(entry) > 1)
    written = set[str]().union(*entries, *(song.written or [] for song in songs))
    vowels = {name for name, share in shares.items() if share >= _VOWEL_SHARE}
    vowels |= {name for name, (kind, _) in decisions.items() if kind == "vowels"}
    decide("breaths", _breaths(songs, vowels) - written, "since they are heard in rests")
    decide("vowels", vowels - heard.keys(), "since they carry the notes")
    decide("vowels", vowels, "by their lengths, their voicing and their neighbours")
    decide("noises", (x for x in marks if marks[x] == "b"), "as the full contexts mark them")
    decide("noises", _at_edges(songs) - written, "since they border on silence and are in no lyric")
    decide("consonants", names, "being none of the others")
    return Classification(_classes(decisions, given), decisions)


def _are_kana(phonemes: set[str]) -> bool:
    of_kana = phonemes & DEVOICED.union(*kana_table().values())
    return len(of_kana) > _ALL_JAPANESE * len(phonemes)


def _check_listed(listed: Mapping[str, Sequence[str]], phonemes: Collection[str]) -> None:
    for kind, members in listed.items():
        absent = [name for name in members if name not in phonemes]
        if phonemes and kind == "vowels" and len(absent) == len(members):
            raise UsageError(
                "features.vowels has none of the corpus's phonemes, which are "
                f"{' '.join(phonemes)}. Correct it, or leave it out."
            )
        if phonemes and absent:
            log.warning("features.%s lists phonemes that no song has: %s.", kind, some_of(absent))


def _classes(decisions: Mapping[str, tuple[str, str]], given: GivenClasses) -> PhonemeClasses:
    """Collect the decisions. A score may also name a breath or a noise that the corpus lacks."""
    kinds = dict.fromkeys(USUAL_BREATHS, "breaths") | dict.fromkeys(USUAL_NOISES, "noises")
    kinds = {name: kind for name, kind in kinds.items() if kind not in given.listed}
    kinds |= {name: kind for kind, members in given.listed.items() for name in members}
    kinds |= {name: kind for name, (kind, _) in decisions.items()}
    return PhonemeClasses.of_kinds(kinds)


def _table_priors(table: Table, names: Sequence[str], kinds: Mapping[str, str]) -> dict[str, float]:
    """Estimate from the table's entries of two phonemes how likely each is to be a vowel.

    Longer entries are no guide, since an unstressed vowel is only in words that have another.
    """
    known = set(names)
    pairs = {tuple(entry) for entry in table.values() if len(entry) == 2}
    contests = [syllable_contest(x, [1.0, 1.0]) for x in sorted(pairs) if known.issuperset(x)]
    shares = _vowel_shares(contests, names, kinds, {})
    return {name: min(max(x, 1 - _SUREST), _SUREST) for name, x in shares.items()}


def _vowel_shares(
    contests: Sequence[Contest],
    names: Sequence[str],
    kinds: Mapping[str, str],
    priors: Mapping[str, float],
) -> dict[str, float]:
    """Estimate the share of its contests in which each phoneme is the vowel, if it is in any.

    This is expectation-maximisation. Each contest is shared out by its own odds, times each
    phoneme's odds of being a vowel so far. So a long `s` loses to a short `a` that wins elsewhere.
    """
    index = {name: k for k, name in enumerate(names) if kinds.get(name, "vowels") == "vowels"}
    # A note that is hummed on a known consonant says nothing of its other phonemes.
    contests = [x for x in contests if kinds.get(max(x, key=itemgetter(1))[0]) != "consonants"]
    entries = [
        (number, index[name], odds)
        for number, contest in enumerate(contests)
        for name, odds in contest
        if name in index and odds > 0
    ]
    if not entries:
        return dict(priors)
    contest_of, phoneme_of, own_odds = map(np.array, zip(*entries, strict=True))
    counts = np.bincount(phoneme_of, minlength=len(names))
    is_settled = np.array([kinds.get(name) == "vowels" for name in names])
    prior = np.array([priors.get(name, 0.5) for name in names])
    shares = prior.copy()
    for _ in range(_ROUNDS):
        shares[is_settled] = 0.999
        odds = own_odds * (shares / (1 - shares))[phoneme_of]
        won = np.bincount(phoneme_of, odds / np.bincount(contest_of, odds)[contest_of], len(names))
        shares = (won + _DOUBT * prior) / (counts + _DOUBT)
    return {**priors, **{name: float(shares[k]) for name, k in index.items() if counts[k]}}


def _by_sound(
    songs: Sequence[Evidence],
    kinds: Mapping[str, str],
    on_notes: Mapping[str, bool],
    priors: Mapping[str, float],
) -> dict[str, float]:
    """Estimate the chance of being a vowel for the phonemes that only songs with no notes have."""
    breaks = {name for name, kind in kinds.items() if kind in ("breaths", "noises")}
    breaks |= SILENCES | {UNDEFINED}
    stretches = [
        list(stretch)
        for song in songs
        for is_break, stretch in itertools.groupby(song.sounds, lambda x: x[0] in breaks)
        if not is_break
    ]
    known = {**on_notes, **{name: kind == "vowels" for name, kind in kinds.items()}}
    chances = vowel_chances(stretches, known, priors)
    return {name: chance for name, chance in chances.items() if name not in known}


def _breaths(songs: Sequence[Evidence], vowels: Collection[str]) -> set[str]:
    """Find the phonemes that are mostly in rests, and are not there as a phrase's first sounds."""
    votes, counts = Counter[str](), Counter[str]()
    for song in songs:
        for name, seconds, in_rest, _, after in song.places:
            is_long = seconds >= LONG_BREATH
            # A long sound between a rest and a vowel may be a breath or a fricative.
            if not (in_rest and is_long and after in vowels):
                counts[name] += 1
                votes[name] += in_rest and (is_long or not after)
    return {name for name, count in counts.items() if votes[name] >= _MOSTLY * count}


def _at_edges(songs: Sequence[Evidence]) -> set[str]:
    """Find the phonemes that are mostly next to silence, in songs whose lyrics can be read."""
    votes, counts = Counter[str](), Counter[str]()
    for song in songs:
        for name, _, _, before, after in song.places if song.written else ():
            counts[name] += 1
            votes[name] += not (before and after)
    return {name for name, count in counts.items() if votes[name] >= _MOSTLY * count}
