"""Measure a voice's word error rate (WER) and predicted MOS, beside those of its recordings.

    pip install transformers jiwer
    pip install --no-deps distillmos xls-r-sqa
    python scripts/checks/voice_quality.py runs/my-voice --vocoder runs/my-vocoder

The rows are the held-out recordings, their features turned back into sound, and the voice itself.
A speech voice says their sentences once for each seed. Whisper gives the WER, for English only,
and Distill-MOS the score from 1 to 5. Both are models' judgements, and not listeners'.
"""

import argparse
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import pyworld
import torch
from numpy.typing import NDArray

import ampkit
from ampkit.audio import world
from ampkit.audio.mel import MelPreset, griffin_lim
from ampkit.audio.world import FRAMES_PER_SECOND, Array, Streams
from ampkit.engine.validation import batches_of, evaluating
from ampkit.inference import attach_vocoder, open_run
from ampkit.speech.text.sentences import read_text_file
from ampkit.vocoding import Example

_RATE = 16_000  # What both judges listen at.
_BATCH = 8
_MOST_TOKENS = 128
_IN_TUNE_CENTS = 20


def mos_judge() -> Callable[[Sequence[Array]], list[float]]:
    # Distill-MOS imports torchaudio only for its command line.
    sys.modules.setdefault("torchaudio", types.ModuleType("torchaudio"))
    import distillmos

    model = distillmos.ConvTransformerSQAModel().eval()
    if not hasattr(sys.modules["torchaudio"], "load"):
        del sys.modules["torchaudio"]
    return lambda sounds: [model(torch.tensor(x).float()[None]).item() for x in sounds]


def word_judge(name: str) -> Callable[[Sequence[Array], Sequence[str]], float]:
    import jiwer
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name).eval()

    def transcribe(sounds: Sequence[Array]) -> list[str]:
        inputs = processor(
            list(sounds), sampling_rate=_RATE, return_tensors="pt", return_attention_mask=True
        )
        tokens = model.generate(**inputs, language="en", max_length=_MOST_TOKENS)
        return processor.batch_decode(tokens, skip_special_tokens=True)

    def error_rate(sounds: Sequence[Array], texts: Sequence[str]) -> float:
        heard = [x for i in range(0, len(sounds), _BATCH) for x in transcribe(sounds[i:][:_BATCH])]
        # Whisper's own normaliser, so that "22" and "twenty-two" are the same words.
        said, heard = ([processor.tokenizer.normalize(x) for x in each] for each in (texts, heard))
        for one, other in zip(said, heard, strict=True):
            if one != other:
                print(f"    {one} -> {other}", file=sys.stderr)
        return jiwer.wer(said, heard)

    return error_rate


def tuning(sounds: Sequence[Array], examples: Sequence[Example], rate: int) -> str:
    """Say in how many voiced frames Harvest finds the pitch that was given.

    The given pitch is the analysis's, which also finds one in some consonants. So the share is also
    taken over the clearly voiced frames, in which DIO finds that pitch in the recording too.
    """

    def agrees(track: Callable[..., Any], sound: Array, given: Array) -> NDArray[np.bool_]:
        samples = librosa.resample(sound, orig_sr=rate, target_sr=_RATE)
        f0, times = track(samples, _RATE, 60.0, 1100.0, frame_period=1000 / FRAMES_PER_SECOND)
        f0 = pyworld.stonemask(samples, f0, times, _RATE) if track is pyworld.dio else f0
        found = np.resize(f0, len(given)).clip(min=1.0)[given > 0]
        return np.abs(1200 * np.log2(found / given[given > 0])) <= _IN_TUNE_CENTS

    kept, clear = [], []
    for sound, example in zip(sounds, examples, strict=True):
        given = Streams.unpack(example.frames).f0
        kept += agrees(pyworld.harvest, sound, given).tolist()
        clear += agrees(pyworld.dio, example.samples, given).tolist()
    share = np.average(kept, weights=clear)
    return (
        f"in tune {np.mean(kept):.1%}, and {share:.1%} of the {np.mean(clear):.0%} that are clear"
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run")
    parser.add_argument("--checkpoint", default="best")
    parser.add_argument("--vocoder", help="a vocoder's run, or a HiFi-GAN generator")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--sentences", help="a file of other sentences to say, to tune settings on")
    parser.add_argument("--speaker", help="score only this speaker of a speech voice")
    parser.add_argument("--model", default="openai/whisper-base", help="a hub name or a folder")
    parser.add_argument("--no-words", action="store_true", help="leave the WER out")
    parser.add_argument("--no-recordings", action="store_true", help="score only the voice")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    options = parse_options()
    recipe: Any = open_run({"run": options.run, "checkpoint": options.checkpoint})
    features, clips = recipe.vocoder_features(), recipe.dataset("valid")
    speaks, rate = isinstance(features, MelPreset), features.sample_rate
    if options.speaker:
        held_out = [clips[index]["utterance"].speaker for index in range(len(clips)) if speaks]
        if options.speaker not in held_out:
            sys.exit(f"--speaker {options.speaker} has no held-out speech. Name one who has.")
        clips = clips.select([index for index, x in enumerate(held_out) if x == options.speaker])
    with evaluating(recipe):
        batches = list(batches_of(recipe, clips, recipe.config.data.batch_frames))
        examples = [x for batch in batches for x in recipe.vocoder_examples(batch)]
    utterances = [x for batch in batches for x in batch.get("utterance", [])]
    texts, mos = [x.text for x in utterances], mos_judge()
    words = word_judge(options.model) if speaks and not options.no_words else None

    def report(name: str, sounds: Sequence[Array], *, at_given_pitch: bool = False) -> None:
        heard = [librosa.resample(x, orig_sr=rate, target_sr=_RATE) for x in sounds]
        scores = mos(heard)
        line = f"{name:<44}MOS {np.mean(scores):.2f} ± {np.std(scores) / len(scores) ** 0.5:.2f}"
        if words:
            line += f"   WER {words(heard, texts):.1%}"
        if at_given_pitch:
            line += f"   {tuning(sounds, examples, rate)}"
        print(line, flush=True)

    def built_in(frames: Any, seed: int) -> Array:
        if speaks:
            return griffin_lim(frames, features, seed)
        return world.synthesise(Streams.unpack(frames), rate)

    vocoders: dict[str, Callable[[Any, int], Array]] = {
        "Griffin-Lim" if speaks else "WORLD": built_in
    }
    if options.vocoder:
        vocoders["the vocoder"] = attach_vocoder(recipe, options.vocoder).vocode
    print(f"{len(examples)} held-out recordings, {sum(len(x.split()) for x in texts)} words")
    if not options.no_recordings:
        report("Recordings", [x.samples for x in examples])
        for name, vocode in vocoders.items():
            sounds = [vocode(x.frames, 0) for x in examples]
            report(f"Recordings through {name}", sounds, at_given_pitch=not speaks)
    if not speaks:
        for name, vocode in vocoders.items():
            sounds = [vocode(x.predicted, 0) for x in examples]
            report(f"Voice at their pitch, through {name}", sounds)
        return
    voice = ampkit.load(options.run, options.checkpoint, vocoder=options.vocoder)
    speakers = [x.speaker if len(voice.speakers) > 1 else None for x in utterances]
    if options.sentences:
        texts = list(read_text_file(Path(options.sentences), None).values())
        speakers = [speakers[number % len(speakers)] for number in range(len(texts))]
    for seed in options.seeds:
        sounds = [voice.speak(*x, seed).astype(float) for x in zip(texts, speakers, strict=True)]
        report(f"Voice through {list(vocoders)[-1]}, seed {seed}", sounds)


if __name__ == "__main__":
    main()
