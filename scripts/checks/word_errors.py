"""Measure a speech voice's intelligibility, as Whisper's word error rate (WER).

    pip install transformers jiwer
    python scripts/checks/word_errors.py runs/my-voice

The voice says its held-out sentences through `ampkit-synth`, once for each seed. The real
recordings are scored beside it, after the same mel and Griffin-Lim. English only.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import jiwer
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from ampkit.audio.io import read_audio, write_wav
from ampkit.audio.mel import PRESETS, griffin_lim
from ampkit.cli import synthesise
from ampkit.inference import open_run
from ampkit.io import write_text

_WHISPER_RATE = 16_000
_BATCH = 8
_MOST_TOKENS = 128


def listener(name: str) -> Callable[[Sequence[Path], Sequence[str]], float]:
    """Return a function that gives the word error rate of some audio files against their texts."""
    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name).eval()

    @torch.no_grad()
    def transcribe(paths: Sequence[Path]) -> list[str]:
        waves = [read_audio(path, _WHISPER_RATE) for path in paths]
        inputs = processor(
            waves, sampling_rate=_WHISPER_RATE, return_tensors="pt", return_attention_mask=True
        )
        tokens = model.generate(**inputs, language="en", max_length=_MOST_TOKENS)
        return processor.batch_decode(tokens, skip_special_tokens=True)

    def error_rate(paths: Sequence[Path], texts: Sequence[str]) -> float:
        heard = [x for i in range(0, len(paths), _BATCH) for x in transcribe(paths[i : i + _BATCH])]
        # Whisper's own normaliser, so that "22" and "twenty-two" are the same words.
        plain = processor.tokenizer.normalize
        return jiwer.wer(list(map(plain, texts)), list(map(plain, heard)))

    return error_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run")
    parser.add_argument("--checkpoint", default="best")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--model", default="openai/whisper-base", help="a hub name or a folder")
    parser.add_argument("--no-recordings", action="store_true", help="score only the voice")
    options = parser.parse_args()
    which = {"run": options.run, "checkpoint": options.checkpoint}
    recipe = open_run(which)
    clips, preset = recipe.dataset("valid"), PRESETS[recipe.config.features.mel]
    items = [clips[index] for index in range(len(clips))]
    texts = [item["utterance"].text for item in items]
    error_rate = listener(options.model)
    print(f"{len(texts)} held-out sentences, {sum(len(text.split()) for text in texts)} words")

    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, f"{index}.wav") for index in range(len(items))]
        if not options.no_recordings:
            for path, item in zip(paths, items, strict=True):
                write_wav(path, griffin_lim(item["mel"].numpy(), preset, 0), preset.sample_rate)
            print(f"Recordings through Griffin-Lim: {error_rate(paths, texts):.1%}", flush=True)
        rates, speakers = [], recipe.prepared["speakers"]
        for seed in options.seeds:
            for number, speaker in enumerate(speakers):
                own = [i for i, item in enumerate(items) if item["speaker"] == number]
                keys = which | {"speaker": speaker, "seed": str(seed)}
                say([texts[i] for i in own], [paths[i] for i in own], keys)
            rates.append(error_rate(paths, texts))
            print(f"Voice, seed {seed}: {rates[-1]:.1%}", flush=True)
    print(f"Voice, mean: {sum(rates) / len(rates):.1%}")


def say(texts: Sequence[str], paths: Sequence[Path], keys: dict[str, str]) -> None:
    if not texts:
        return
    folder = paths[0].parent / "spoken"
    write_text(folder / "lines.txt", "\n".join(texts))
    keys = keys | {"text_file": str(folder / "lines.txt"), "out": str(folder)}
    with contextlib.redirect_stdout(io.StringIO()):
        status = synthesise.main([f"{key}={value}" for key, value in keys.items()])
    if status:
        raise SystemExit(status)
    for wave, path in zip(sorted(folder.glob("*.wav")), paths, strict=True):
        wave.replace(path)


if __name__ == "__main__":
    main()
