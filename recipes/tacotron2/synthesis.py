"""What `ampkit-synth` does with a speech voice."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ampkit import outputs
from ampkit.audio.io import encode_wav
from ampkit.audio.mel import encode_mel, griffin_lim
from ampkit.config.sections import Synthesis
from ampkit.errors import BadFile, UsageError
from ampkit.io import ALL_CODE_PAGES, numbered_lines, read_text
from ampkit.recipes.tacotron2.voice import Voice
from ampkit.report.console import track

log = logging.getLogger(__name__)

_NUMBER = "{n}"
_PAUSE_SECONDS = 0.25


def synthesise(voice: Voice, request: Synthesis) -> None:
    singing = ("score", "part", "table", "transpose", "figure", "labels")
    request.refuse(singing, "recipe tacotron2, which speaks text=TEXT")
    out, speaker = _output_pattern(Path(request.out)), voice.choose_speaker(request.speaker)
    lines = read_lines(voice, _texts(request))
    groups = [[line] for line in lines.items()] if _NUMBER in out.name else [list(lines.items())]
    names = (out.name.replace(_NUMBER, f"{number + 1:04}") for number in range(len(groups)))
    paths = [out.with_name(name) for name in names]
    outputs.claim(paths)
    for path, group in zip(paths, track(groups, "Speaking", len(groups)), strict=True):
        mels = [
            _say(voice, piece, speaker, request.seed, place)
            for place, pieces in group
            for piece in pieces
        ]
        seconds = _write(voice, mels, path, request.seed)
        log.info("Wrote %s, %.1f s.", path, seconds)


def texts_in(path: Path, encoding: str | None) -> dict[str, str]:
    """Return the lines of a text file, by their place."""
    lines = numbered_lines(read_text(path, encoding, ALL_CODE_PAGES))
    if texts := {f"{path}:{number}": line for number, line in lines if line.strip()}:
        return texts
    raise BadFile(path, "is empty", "Write one sentence a line")


def read_lines(voice: Voice, texts: dict[str, str]) -> dict[str, list[list[str]]]:
    """Read every text before any is spoken, and refuse all the bad ones at once."""
    lines, errors = {}, []
    for place, text in texts.items():
        try:
            lines[place] = voice.read(text, place)
        except UsageError as error:
            errors.append(str(error))
    if errors:
        raise UsageError("\n".join(errors))
    return lines


def _texts(request: Synthesis) -> dict[str, str]:
    if request.text_file and request.text is None:
        return texts_in(Path(request.text_file), request.encoding)
    if request.text is None or request.text_file:
        raise UsageError('Give either text="a sentence" or text_file=FILE.')
    if request.text.lower().endswith(".txt") and " " not in Path(request.text).name:
        raise UsageError(f"text is spoken as it is. To read a file, set text_file={request.text}.")
    return {"text": request.text}


def _output_pattern(out: Path) -> Path:
    if out.is_dir() or not out.suffix:
        return out / f"{_NUMBER}.wav"
    if out.suffix.lower() not in (".wav", ".npy"):
        raise UsageError(f"out={out} must end in .wav for sound or .npy for a mel, or be a folder.")
    return out


def _say(
    voice: Voice, symbols: list[str], speaker: str, seed: int, place: str
) -> NDArray[np.float32]:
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


def _write(voice: Voice, mels: Sequence[NDArray[np.float32]], path: Path, seed: int) -> float:
    """Join the mels with pauses, write them as `path`'s suffix asks, and return the seconds."""
    preset = voice.preset
    frames = round(_PAUSE_SECONDS * preset.frames_per_second)
    pause = np.full((frames, preset.mels), math.log(preset.floor), dtype=np.float32)
    parts = [part for mel in mels for part in (pause, mel)][1:]
    if path.suffix.lower() == ".npy":
        outputs.write(path, encode_mel(np.concatenate(parts)))
    else:
        silence = np.zeros(frames * preset.hop)
        waves = [silence if x is pause else griffin_lim(x, preset, seed) for x in parts]
        outputs.write(path, encode_wav(np.concatenate(waves), preset.sample_rate))
    return sum(map(len, parts)) / preset.frames_per_second
