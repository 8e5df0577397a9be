"""The folders that nnsvs's first two stages write."""

import shutil

import numpy as np

from ampkit.inference import open_run
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.labels import TICKS_PER_FRAME
from tests.singing.songs import read


def write_prepared(songs, cache, data):
    for name, song in read(songs, cache).songs.items():
        sung = "".join(f"{x.start} {x.end} {x.text}\n" for x in song.labels)
        written = "".join(
            f"{x.written} {x.written + TICKS_PER_FRAME} {x.text}\n" for x in song.labels
        )
        files = {
            f"{model}/label_phone_align": sung for model in ("acoustic", "duration", "timelag")
        }
        for folder, text in (files | {"acoustic/label_phone_score": written}).items():
            (data / folder).mkdir(parents=True, exist_ok=True)
            (data / folder / f"{name}.lab").write_text(text)
    shutil.copytree(
        songs, data / "acoustic" / "wav", ignore=shutil.ignore_patterns("*.lab", "*xml")
    )


def write_dump(run, folder, **layout):
    """Dump a run's corpus as nnsvs would, and return the settings that read it."""
    recipe = open_run({"run": str(run), "device": "cpu"})
    source, spec = recipe.source(), recipe.voice.spec
    for name in source.names:
        (phrase,) = source.phrases(name, spec.questions, 9999)
        outputs = phrase.outputs(phrase.streams(), Outputs(spec.layout.bands, **layout))
        tables = {"acoustic": (phrase.labels.inputs(phrase.frames), outputs)}
        tables |= {model: (rows[:, :-1], rows[:, -1:]) for model, rows in phrase.timing.items()}
        part = (
            folder
            / "spk"
            / "org"
            / ("dev" if recipe.prepared["held_out"][name] else "train_no_dev")
        )
        for model, pair in tables.items():
            for side, table in zip(("in", "out"), pair, strict=True):
                (part / f"{side}_{model}").mkdir(parents=True, exist_ok=True)
                np.save(part / f"{side}_{model}" / f"{name}-feats.npy", table.astype(np.float32))
        np.save(part / "out_acoustic" / f"{name}-wave.npy", np.zeros(9))
    (folder / "q.hed").write_text(recipe.prepared["questions"])
    rate = f"features.sample_rate={recipe.prepared['sample_rate']}"
    return [
        f"data.root={folder}",
        f"features.questions={folder / 'q.hed'}",
        rate,
        "train.max_steps=2",
    ]
