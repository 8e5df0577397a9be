"""Shared by tests in several folders."""

import copy
import json
import re
from contextlib import contextmanager
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ampkit.speech.corpus.demo import write_sentence

ROOT = Path(__file__).resolve().parents[1]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
PRECISIONS = ["fp32", "bf16", "fp16"]
TINY = ["model.width=16", "model.blocks=2", "data.batch_frames=400", "data.prepare_workers=1"]
TINY_SPEECH = [
    *(f"model.{part}_width=8" for part in ("encoder", "prenet", "attention", "postnet", "coarse")),
    *("model.decoder_width=12", "model.attention_kernel=5", "data.batch_frames=200"),
]
TINY_VOCODER = [
    *("model.width=8", "model.blocks=1", "model.pitch_width=8", "model.pitch_blocks=1"),
    *("model.critic_width=2", "data.crop_frames=16", "data.batch_frames=32"),
]
PINNED = ["device=cpu", "precision=fp32", "run=run"]  # So that tests do not depend on the hardware.
SENTENCES = {"a": "The sun.", "b": "She ran, no?", "c": "A rose.", "d": "Not one, she.", "e": "Us?"}


def write_speech(folder, texts, **voice):
    for name, text in texts.items():
        write_sentence(folder / "wavs" / f"{name}.wav", text, **voice)
    lines = (f"{name}|{text}\n" for name, text in texts.items())
    (folder / "metadata.csv").write_text("".join(lines), "utf-8")
    return folder


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.M)


def autocast(device, dtype):
    half = dtype in (torch.float16, torch.bfloat16)
    return torch.autocast(torch.device(device).type, dtype if half else None, enabled=half)


def relative_error(got, want):
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    return float((got - want).norm() / want.norm().clamp_min(1e-300))


def state_of(*things):
    return copy.deepcopy([thing.state_dict() for thing in things])


def assert_same(left, right):
    """Bit for bit, through any nest of containers."""
    if isinstance(left, torch.Tensor):
        assert torch.equal(left, right)
    elif isinstance(left, dict):
        assert left.keys() == right.keys()
        assert_same(list(left.values()), [right[key] for key in left])
    elif isinstance(left, list | tuple):
        for one, other in zip(left, right, strict=True):
            assert_same(one, other)
    else:
        assert left == right


def events(folder):
    return EventAccumulator(str(folder), {"images": 0, "audio": 0, "histograms": 0}).Reload()


def last_checkpoint(run):
    return torch.load(run / "checkpoints" / "last.pt", weights_only=True)


def summary(run):
    return json.loads((run / "summary.json").read_text())


def logged(run, tag):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[tag] for row in rows if tag in row}


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
