"""The data/ folder that stage 0 of an nnsvs recipe writes."""

from dataclasses import replace
from pathlib import Path

from ampkit.errors import Problem
from ampkit.files import content_lines, plain_name, read_text, unquote
from ampkit.singing.pairing import Pairing, find_songs

TRAIN, HELD_OUT = "train_no_dev", ("dev", "eval")
_ALIGNED, _WRITTEN = "label_phone_align", "label_phone_score"


def find_prepared(root: Path, encoding: str | None) -> Pairing | None:
    """Pair the files under acoustic/, from which timelag/ and duration/ are made, by the lists."""
    candidates = (root / "data" / "acoustic", root / "acoustic", root)
    folder = next((x for x in candidates if (x / _ALIGNED).is_dir() and (x / "wav").is_dir()), None)
    if folder is None:
        return None
    pairing, lists = find_songs(folder, _WRITTEN), folder.parent / "list"
    listed = {
        name: {plain_name(unquote(line)) for _, line in content_lines(read_text(path, encoding))}
        for name in (TRAIN, *HELD_OUT)
        if (path := lists / f"{name}.list").is_file()
    }
    songs, pairing.songs = pairing.songs, []
    for song in songs:
        written = folder / _WRITTEN / song.labels.name
        if TRAIN in listed and not any(song.name in names for names in listed.values()):
            remedy = f"Add it to {TRAIN}.list to train on it"
            pairing.incomplete[song.name] = Problem(
                song.labels, f"is in no list in {lists}", remedy
            )
            continue
        pairing.songs.append(replace(song, written=written if written.is_file() else None))
        if any(song.name in listed.get(name, ()) for name in HELD_OUT):
            pairing.valid.append(song.name)
    return pairing
