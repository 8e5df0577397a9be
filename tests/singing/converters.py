"""Writing an aligned song in each format of labels."""

import itertools

from ampkit.singing.labels import TICKS_PER_SECOND, note_name


def seconds(ticks):
    return f"{ticks / TICKS_PER_SECOND:.7f}"


def pitch_name(note):
    return "rest" if note.pitch is None else note_name(note.pitch)


def labels_of(sung):
    return [label for syllable in sung.syllables for label in syllable]


def audacity(labels):
    sung = (x for x in labels if x.phoneme != "pau")
    return "".join(f"{seconds(x.start)}\t{seconds(x.end)}\t{x.phoneme}\n" for x in sung)


def textgrid(tiers, form="long_textgrid"):
    """Have praatio write tiers, each a name and a list of (start, end, text) or (time, text)."""
    from praatio.utilities.textgrid_io import getTextgridAsStr

    end = max(entry[-2] for _, entries in tiers for entry in entries)
    described = [
        {"class": "IntervalTier" if len(x[0]) == 3 else "TextTier", "name": name, "entries": x}
        | {"xmin": 0, "xmax": end}
        for name, x in tiers
    ]
    return getTextgridAsStr({"xmin": 0, "xmax": end, "tiers": described}, form, True)


def phones_tier(labels):
    spans = ((x.start / TICKS_PER_SECOND, x.end / TICKS_PER_SECOND, x.phoneme) for x in labels)
    return "phones", [span for span in spans if span[0] < span[1]]


def diffsinger(name, song, vowels):
    """`song` is a list of `SungNote`. A vowel that is divided among notes is written once."""
    phonemes, lengths, openers = [], [], []
    for sung in song:
        labels = labels_of(sung)
        if sung.slurred:
            lengths[-1] += labels.pop(0).length
        else:
            onset = next((k for k, x in enumerate(labels) if x.phoneme in vowels), 0)
            openers.append(len(phonemes) + onset if openers else 0)
        phonemes += [label.phoneme for label in labels]
        lengths += [label.length for label in labels]
    columns = {
        "name": [name],
        "ph_seq": phonemes,
        "ph_dur": map(seconds, lengths),
        "ph_num": [b - a for a, b in itertools.pairwise([*openers, len(phonemes)])],
        "note_seq": [pitch_name(sung.note) for sung in song],
        "note_dur": [sung.note.seconds for sung in song],
        "note_slur": [int(sung.slurred) for sung in song],
    }
    return f"{','.join(columns)}\n{','.join(' '.join(map(str, x)) for x in columns.values())}\n"


def opencpop(name, song):
    cells = [
        (x.phoneme, pitch_name(sung.note), sung.note.seconds, seconds(x.length), int(sung.slurred))
        for sung in song
        for x in labels_of(sung)
    ]
    return "|".join([name, "", *(" ".join(map(str, x)) for x in zip(*cells, strict=True))]) + "\n"
