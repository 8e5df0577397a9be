"""Teacher-forced mels with their audio, laid out for fine-tuning HiFi-GAN or BigVGAN."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from ampkit import outputs
from ampkit.audio.io import encode_wav
from ampkit.audio.mel import encode_mel
from ampkit.data.dataset import Batch
from ampkit.recipes.tacotron2.voice import Voice
from ampkit.report.console import track
from ampkit.speech.corpus.clips import Analysis

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_MANIFEST = "mels.json"
_LISTS = {"train": "training.txt", "valid": "validation.txt"}


def export_mels(
    voice: Voice,
    analysis: Analysis,
    batches: Iterable[Batch],
    sides: Mapping[str, Sequence[str]],
    out: Path,
) -> None:
    stems, lines = _file_stems(name for names in sides.values() for name in names), {}
    pairs = (name for x in stems.values() for name in (f"mels/{x}.npy", f"wavs/{x}.wav"))
    outputs.claim_export(out, _MANIFEST, [_MANIFEST, *_LISTS.values(), *pairs])
    manifest = {"format_version": _FORMAT_VERSION, **asdict(voice.preset)}
    outputs.write(out / _MANIFEST, json.dumps(manifest, indent=2) + "\n")
    clips = (
        (utterance, mel[:frames])
        for batch in batches
        for utterance, mel, frames in zip(
            batch["utterance"],
            voice.teacher_force(batch).postnet.cpu(),
            batch["mel_lengths"],
            strict=True,
        )
    )
    for utterance, mel in track(clips, "Exporting", len(stems)):
        stem = stems[utterance.name]
        sound = encode_wav(analysis.samples(utterance), voice.preset.sample_rate)
        outputs.write(out / "mels" / f"{stem}.npy", encode_mel(mel.numpy()))
        outputs.write(out / "wavs" / f"{stem}.wav", sound)
        lines[utterance.name] = f"{stem}|{utterance.text.replace('|', ' ')}\n"
    for side, names in sides.items():
        outputs.write(out / _LISTS[side], "".join(lines[name] for name in names))
    log.info("Wrote the mels and audio of %d clips to %s.", len(stems), out)


def _file_stems(names: Iterable[str]) -> dict[str, str]:
    """Give each clip a file name that is legal everywhere, and its own even where case is lost."""
    stems, taken = {}, set()
    for name in dict.fromkeys(names):
        stem = re.sub(r'[\x00-\x1f/\\:*?"<>|.]', "_", name)
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        stems[name] = stem
    return stems
