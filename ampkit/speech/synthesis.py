"""A trained voice's output: speech from text, and teacher-forced mels for a vocoder."""

import functools
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ampkit import outputs
from ampkit.audio.io import encode_wav
from ampkit.audio.mel import MelPreset, encode_mel, griffin_lim
from ampkit.data.dataset import Batch
from ampkit.errors import UsageError
from ampkit.report.console import track
from ampkit.speech.config import SpeechOptions
from ampkit.speech.dataset import SpeechData
from ampkit.speech.text.sentences import read_text_file
from ampkit.speech.vocabulary import Vocabulary
from ampkit.synthesiser import SpeakRequest, Synthesiser, choose_speaker
from ampkit.vocoding import Example, Vocoder

log = logging.getLogger(__name__)

Mel = NDArray[np.float32]  # (frames, mels), in natural logs.
Line = tuple[str, list[list[str]]]  # Where a text is from, and the symbols of its sentences.

_NUMBER = "{n}"  # In `out`, this asks for one numbered file for each line of text.
_PAUSE_SECONDS = 0.25
_EXPORT_VERSION = 1
_EXPORT_MANIFEST = "mels.json"
_EXPORT_LISTS = {"train": "training.txt", "valid": "validation.txt"}


class SpeechVoice(Protocol):
    """What this module needs from a text-to-mel model."""

    preset: MelPreset
    vocabulary: Vocabulary
    vocoder: Vocoder | None  # Without one, Griffin-Lim makes the sound.

    def infer(self, symbols: list[str], speaker: str | None, seed: int) -> tuple[Mel, bool]:
        """Return one sentence's mel, and whether the model stopped before its length limit."""

    def aligned_mels(self, batch: Batch) -> Tensor:
        """Predict (B, T, mels) log-mels that match the batch's recordings frame for frame."""


def make_synthesiser(voice: SpeechVoice) -> Synthesiser:
    """Offer a text-to-mel model to `ampkit.load`."""
    return Synthesiser(
        sample_rate=voice.preset.sample_rate,
        speakers=list(voice.vocabulary.speakers),
        speak=functools.partial(_speak, voice),
        normalize=voice.vocabulary.normalize,
    )


def synthesise(voice: SpeechVoice, options: SpeechOptions) -> None:
    """Speak a text or a text file. All the text is checked before anything is written."""
    out, preset = _output_pattern(Path(options.out)), voice.preset
    if voice.vocoder and out.suffix.lower() == ".npy":
        raise UsageError(f"out={out.name} is a mel, which needs no vocoder. Name a .wav file.")
    speaker = choose_speaker(list(voice.vocabulary.speakers), options.speaker)
    lines = voice.vocabulary.tokenize(_texts(options))
    groups = [[line] for line in lines.items()] if _NUMBER in out.name else [list(lines.items())]
    names = (out.name.replace(_NUMBER, f"{number + 1:04}") for number in range(len(groups)))
    paths = [out.with_name(name) for name in names]
    outputs.claim(paths)
    for path, group in zip(paths, track(groups, "Speaking", len(groups)), strict=True):
        mels = list(_mels(voice, group, speaker, options.seed))
        if path.suffix.lower() == ".npy":
            outputs.write(path, encode_mel(_joined(mels, preset)))
        else:
            outputs.write(path, encode_wav(_vocode(voice, mels, options.seed), preset.sample_rate))
        frames = sum(map(len, mels)) + (len(mels) - 1) * _pause_frames(preset)
        log.info("Wrote %s, %.1f s.", path, frames / preset.frames_per_second)


def vocoder_examples(voice: SpeechVoice, data: SpeechData, batch: Batch) -> list[Example]:
    """Return each clip's sound and mel, and the voice's mel for it under teacher forcing."""
    clips = [data.corpus.clips[name] for name in batch["id"]]
    predictions = voice.aligned_mels(batch).cpu().numpy()
    return [
        Example(name, clip.analysis.samples(clip.utterance), clip.mel(), mel[: clip.frames])
        for name, clip, mel in zip(batch["id"], clips, predictions, strict=True)
    ]


def export_mels(voice: SpeechVoice, data: SpeechData, batches: Iterable[Batch], out: Path) -> None:
    """Write each clip's predicted mel and its audio, laid out to fine-tune HiFi-GAN or BigVGAN."""
    stems = _file_stems(name for names in data.splits.values() for name in names)
    files = (name for x in stems.values() for name in (f"mels/{x}.npy", f"wavs/{x}.wav"))
    outputs.claim_export(out, _EXPORT_MANIFEST, [_EXPORT_MANIFEST, *_EXPORT_LISTS.values(), *files])
    manifest = {"format_version": _EXPORT_VERSION, **asdict(voice.preset)}
    outputs.write(out / _EXPORT_MANIFEST, json.dumps(manifest, indent=2) + "\n")
    examples = (example for batch in batches for example in vocoder_examples(voice, data, batch))
    lines = {}
    for example in track(examples, "Exporting", len(stems)):
        stem, utterance = stems[example.id], data.corpus.clips[example.id].utterance
        sound = encode_wav(example.samples, voice.preset.sample_rate)
        outputs.write(out / "mels" / f"{stem}.npy", encode_mel(example.predicted))
        outputs.write(out / "wavs" / f"{stem}.wav", sound)
        lines[utterance.name] = f"{stem}|{utterance.text.replace('|', ' ')}\n"
    for split, names in data.splits.items():
        outputs.write(out / _EXPORT_LISTS[split], "".join(lines[name] for name in names))
    log.info("Wrote the mels and audio of %d clips to %s.", len(stems), out)


def _texts(options: SpeechOptions) -> dict[str, str]:
    if options.text_file and options.text is None:
        return read_text_file(Path(options.text_file), options.encoding)
    if options.text is None or options.text_file:
        raise UsageError('Give either text="a sentence" or text_file=FILE.')
    if options.text.lower().endswith(".txt") and " " not in Path(options.text).name:
        raise UsageError(f"text is spoken as it is. To read a file, set text_file={options.text}.")
    return {"text": options.text}


def _output_pattern(out: Path) -> Path:
    if out.is_dir() or not out.suffix:
        return out / f"{_NUMBER}.wav"
    if out.suffix.lower() not in (".wav", ".npy"):
        raise UsageError(f"out={out} must end in .wav for sound or .npy for a mel, or be a folder.")
    return out


def _speak(voice: SpeechVoice, request: SpeakRequest) -> NDArray[np.float64]:
    lines = voice.vocabulary.tokenize({"text": request.text})
    mels = _mels(voice, lines.items(), request.speaker, request.seed)
    return _vocode(voice, mels, request.seed)


def _mels(
    voice: SpeechVoice, lines: Iterable[Line], speaker: str | None, seed: int
) -> Iterator[Mel]:
    """Yield one sentence's mel at a time, so that the model's memory does not grow with a text."""
    for place, sentences in lines:
        for symbols in sentences:
            yield _infer(voice, symbols, speaker, seed, place)


def _infer(
    voice: SpeechVoice, symbols: list[str], speaker: str | None, seed: int, place: str
) -> Mel:
    mel, stopped = voice.infer(symbols, speaker, seed)
    if not np.isfinite(mel).all():
        raise UsageError(f"{place}: this voice gives NaN for it. Try another checkpoint.")
    if not stopped:
        log.warning(
            "%s: the voice did not stop, and was cut off after %.1f s, the cap for %d symbols. "
            "Try another seed, or train for longer.",
            *(place, len(mel) / voice.preset.frames_per_second, len(symbols) - 1),
        )
    return mel


def _vocode(voice: SpeechVoice, mels: Iterable[Mel], seed: int) -> NDArray[np.float64]:
    """Turn each sentence's mel into sound, and join them with pauses."""
    preset, vocoder = voice.preset, voice.vocoder
    silence = np.zeros(_pause_frames(preset) * preset.hop)
    sounds = (vocoder.vocode(x, seed) if vocoder else griffin_lim(x, preset, seed) for x in mels)
    return np.concatenate([x for sound in sounds for x in (silence, sound)][1:])


def _joined(mels: Iterable[Mel], preset: MelPreset) -> Mel:
    pause = np.full((_pause_frames(preset), preset.mels), math.log(preset.floor), dtype=np.float32)
    return np.concatenate([x for mel in mels for x in (pause, mel)][1:])


def _pause_frames(preset: MelPreset) -> int:
    return round(_PAUSE_SECONDS * preset.frames_per_second)


def _file_stems(names: Iterable[str]) -> dict[str, str]:
    """Give each clip a file name that is valid on every system, and unique ignoring case."""
    stems, taken = {}, set()
    for name in dict.fromkeys(names):
        stem = re.sub(r'[\x00-\x1f/\\:*?"<>|.]', "_", name)
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        stems[name] = stem
    return stems
