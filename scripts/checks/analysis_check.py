"""Compare the quick analysis of songs with Harvest's, in speed, pitch, voicing and copy synthesis.

    python scripts/checks/analysis_check.py FOLDER [--every 4] [--shift -12 19] [--mos]

It analyses every audio file under the folder both ways, and times each in CPU seconds. A gross
difference is one of more than 20%, in a frame that both call voiced. Copy synthesis is WORLD's
synthesis from the features, compared with the recording in its frames within 45 dB of the loudest.
--shift also synthesises each song so many semitones away, which gives audio whose true pitch is
known, and scores both analyses against that. --mos needs what voice_quality.py needs.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import get_args

import librosa
import numpy as np
from scipy.fft import dct

from ampkit.audio.analysis import Method, WorldSettings, analyse
from ampkit.audio.io import READABLE, probe, read_audio
from ampkit.audio.world import FRAMES_PER_SECOND, Array, Streams, synthesise

_METHODS: tuple[Method, ...] = get_args(Method)
_FLOOR, _CEIL = 60.0, 1100.0
_GROSS = 0.2
_LOUD_DB = 45
_MELS, _CEPSTRA = 80, 24
_MOS_RATE = 16_000

# For each line of the report, each measure's values. A measure is the mean of its values.
Results = dict[str, dict[str, list[float]]]


def log_mel(samples: Array, rate: int) -> Array:
    """Return (frames, mels) in dB, at WORLD's frames, with a window of 40 ms."""
    spectra = librosa.stft(samples, n_fft=rate // 25, hop_length=rate // FRAMES_PER_SECOND)
    filters = librosa.filters.mel(sr=rate, n_fft=rate // 25, n_mels=_MELS)
    return 20 * np.log10(filters @ np.abs(spectra) + 1e-5).T


def pitch_differences(f0: Array, reference: Array) -> dict[str, Array]:
    both = (f0 > 0) & (reference > 0)
    ratio = f0[both] / reference[both]
    gross = np.abs(ratio - 1) > _GROSS
    return {
        "gross %": 100.0 * gross,
        "otherwise cents": 1200 * np.abs(np.log2(ratio[~gross])),
        "voicing dropped, % of frames": 100.0 * ((f0 == 0) & (reference > 0)),
        "added": 100.0 * ((f0 > 0) & (reference == 0)),
    }


def copy_distances(copy: Array, recording: Array, rate: int) -> dict[str, Array]:
    real = log_mel(recording, rate)
    loud = real.max(axis=1) > real.max() - _LOUD_DB
    errors = (log_mel(copy[: len(recording)], rate) - real)[loud]
    cepstra = dct(errors, axis=1)[:, 1 : _CEPSTRA + 1] / (2 * _MELS)
    return {
        "log-mel distance dB": np.abs(errors).mean(axis=1),
        "MCD dB": np.sqrt(2 * np.sum(cepstra**2, axis=1)),
    }


def shifted(streams: Streams, other_f0: Array, semitones: float) -> Streams:
    """Transpose the frames on whose pitch two analyses agree, to leave out the errors of each."""
    f0 = streams.f0 * 2 ** (semitones / 12)
    agreed = np.abs(streams.f0 - other_f0) < _GROSS * streams.f0
    return replace(streams, f0=np.where(agreed & (f0 > _FLOOR) & (f0 < _CEIL), f0, 0.0))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth file")
    parser.add_argument("--first", type=int, default=0, help="the index of the first file taken")
    parser.add_argument("--shift", type=float, nargs="*", default=[], metavar="SEMITONES")
    parser.add_argument("--mos", action="store_true", help="add Distill-MOS's scores")
    options = parser.parse_args()
    files = sorted(x for x in options.folder.rglob("*") if x.suffix.lower() in READABLE)
    options.files = files[options.first :: options.every]
    if not options.files:
        parser.error(f"{options.folder} has no audio files to take")
    return options


def mos_scores(sounds: dict[str, list[Array]]) -> dict[str, list[float]]:
    import torch
    from voice_quality import mos_judge

    judge = mos_judge()
    with torch.no_grad():
        return {name: judge(own) for name, own in sounds.items()}


def main() -> None:
    options = parse_options()
    results: Results = defaultdict(lambda: defaultdict(list))
    seconds: dict[str, float] = defaultdict(float)
    sounds = defaultdict(list)

    def record(line: str, measures: dict[str, Array]) -> None:
        for name, values in measures.items():
            results[line][name] += values.tolist()

    for file in options.files:
        rate = probe(file).sample_rate
        samples = read_audio(file, rate)
        seconds["audio"] += len(samples) / rate
        settings = {x: WorldSettings(rate, _FLOOR, _CEIL, x) for x in _METHODS}
        found, heard = {}, {"recording": samples}
        for method in _METHODS:
            start = time.process_time()
            found[method] = analyse(samples, settings[method]).streams
            seconds[method] += time.process_time() - start
            heard[method] = synthesise(found[method], rate)
            record(f"Copy synthesis, {method}", copy_distances(heard[method], samples, rate))
        record("quick against harvest", pitch_differences(found["quick"].f0, found["harvest"].f0))
        for name, sound in heard.items() if options.mos else ():
            sounds[name].append(librosa.resample(sound, orig_sr=rate, target_sr=_MOS_RATE))
        for semitones in options.shift:
            truth = shifted(found["harvest"], found["quick"].f0, semitones)
            sound = synthesise(truth, rate)[: len(samples)]
            for method in _METHODS:
                errors = pitch_differences(analyse(sound, settings[method]).streams.f0, truth.f0)
                record(f"Known pitch at {semitones:+g} semitones, {method}", errors)

    print(f"{len(options.files)} files, {seconds['audio']:.0f} s of audio")
    times = ", ".join(f"{x} {seconds[x]:.1f} s" for x in _METHODS)
    print(f"CPU time: {times}; {seconds['harvest'] / seconds['quick']:.1f} times as fast")
    for line, measures in sorted(results.items()):
        print(f"{line}: " + "; ".join(f"{name} {np.mean(x):.2f}" for name, x in measures.items()))
    if options.mos:
        scores = mos_scores(sounds)
        print("MOS: " + "; ".join(f"{name} {np.mean(x):.2f}" for name, x in scores.items()))
        gains = np.subtract(scores["quick"], scores["harvest"])
        error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else np.nan
        print(f"quick minus harvest: {gains.mean():+.2f}, with a standard error of {error:.2f}")


if __name__ == "__main__":
    main()
