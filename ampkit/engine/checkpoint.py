"""Checkpoint files: plain data that loads with `weights_only=True`."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ampkit.errors import BadFile
from ampkit.files import atomic_write, read_bytes
from ampkit.numerics._nested import map_tensors

FORMAT_VERSION = 1

Checkpoint = dict[str, Any]


def save_checkpoint(checkpoint: Checkpoint, paths: Iterable[Path]) -> None:
    buffer = io.BytesIO()
    # On the CPU, so that the file opens on a machine with no GPU.
    torch.save({"format_version": FORMAT_VERSION, **map_tensors(Tensor.cpu, checkpoint)}, buffer)
    for path in paths:
        with atomic_write(path) as file:
            file.write(buffer.getbuffer())


def load_checkpoint(path: Path) -> Checkpoint:
    raw = read_bytes(path)
    try:
        checkpoint = torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
    except Exception as error:  # The zip reader and the unpickler each have their own.
        cause = f"is damaged, or is not a checkpoint ({type(error).__name__})"
        raise BadFile(path, cause, "Copy another .pt file of the run over it") from error
    if not isinstance(checkpoint, dict) or not {"format_version", "config"} <= checkpoint.keys():
        raise BadFile(path, "is not an ampkit checkpoint", "Name one that ampkit-train wrote")
    if checkpoint["format_version"] != FORMAT_VERSION:
        cause = f"has format {checkpoint['format_version']}, and this ampkit reads {FORMAT_VERSION}"
        raise BadFile(path, cause, "Upgrade ampkit")
    return checkpoint
