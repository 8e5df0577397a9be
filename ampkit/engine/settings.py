"""The settings that a run works out for itself, and the lines that tell the user of them."""

import itertools
import logging
import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from ampkit.config.schema import is_within
from ampkit.config.sections import OwnConfig, RunConfig
from ampkit.data.dataset import SizedDataset
from ampkit.data.loader import training_plan
from ampkit.engine.state import TrainingState

log = logging.getLogger(__name__)

# The keys that were set, each with a number above 0. Where two keys say the same thing, as epochs
# and steps do, the one with the higher number counts.
Precedence = Mapping[str, int]

_BATCH_OF_LONG_ITEMS = 8
_COUNTED_ITEMS = 100_000  # The steps of further epochs are estimated from those of this many items.
# A user who sets any of these has a batch in mind, or a model whose memory is not known.
_OWN_BATCH = ("data.batch_frames", "data.batch_size", "train.accumulate", "model")
# Besides a batch, a GPU holds CUDA's context, and the weights with their gradients (twice, when
# those are static), Adam's two moments, the weight average and the guard's snapshot.
_CONTEXT_BYTES, _COPIES_OF_WEIGHTS = 10**9, 7


def with_stretched_schedule(config: RunConfig) -> RunConfig:
    """Stretch the learning-rate schedule to `train.max_steps`, if it is shorter.

    It is never shortened: a run that is stopped early and resumed must follow the same curve.
    """
    schedule, steps = config.scheduler, config.train.max_steps
    if steps <= schedule.steps:
        return config
    if schedule.name not in ("constant", "noam"):
        message = "The learning-rate schedule is stretched from %d steps to train.max_steps, %d."
        log.info(message, schedule.steps, steps)
    return replace(config, scheduler=replace(schedule, steps=steps))


def room_on_gpu(model: nn.Module) -> int | None:
    """Return the bytes that the model's GPU has for a batch, or None if it is not on a GPU."""
    weights = list(model.parameters())
    if not (weights and weights[0].is_cuda):
        return None
    total = torch.cuda.get_device_properties(weights[0].device).total_memory
    return total - _CONTEXT_BYTES - _COPIES_OF_WEIGHTS * sum(x.nbytes for x in weights)


def fitted_to_gpu(
    config: RunConfig, clips: SizedDataset, given: Precedence, ranks: int, room: int | None
) -> RunConfig:
    """Fit a new run's default batch to a GPU with `room` bytes for it.

    A batch that would not fit is split, and the step keeps its frames. A small one leaves a GPU
    idle, so it is doubled, but only on a corpus that is large enough to fill the same steps without
    more epochs than the defaults were tuned with. The learning rate stays as it is.
    """
    data, train = config.data, config.train
    is_chosen = data.batch_size or any(is_within(key, _OWN_BATCH) for key in given)
    if room is None or data.gpu_frame_kb is None or is_chosen:
        return config
    frames, accumulate = data.batch_frames, train.accumulate
    fitting = room / (1000 * data.gpu_frame_kb)
    # A batch holds at least one item, so splitting further would save nothing.
    while frames > fitting and frames // 2 >= max(clips.lengths):
        frames, accumulate = frames // 2, 2 * accumulate
    # With a number of epochs, a larger batch would mean fewer steps.
    if data.gpu_most_frames and data.gpu_most_epochs and train.max_epochs is None:
        batches = config.scheduler.steps * accumulate * ranks
        filling = data.gpu_most_epochs * sum(clips.lengths) / batches
        while 2 * frames <= min(fitting, filling, data.gpu_most_frames):
            frames *= 2
    if frames != data.batch_frames:
        message = "For this GPU: data.batch_frames=%d train.accumulate=%d, in place of %d and %d."
        log.info(message, frames, accumulate, data.batch_frames, train.accumulate)
    data, train = replace(data, batch_frames=frames), replace(train, accumulate=accumulate)
    return replace(config, data=data, train=train)


def fitted_to_corpus(
    config: RunConfig, clips: SizedDataset, given: Precedence, ranks: int, *, is_new: bool
) -> RunConfig:
    """Work out the settings that depend on the corpus: the batch's size, and epochs in steps."""
    config = _with_batch_size(config, clips, given, is_new=is_new)
    train = config.train
    by_epochs, by_steps = (given.get(f"train.max_{x}", 0) for x in ("epochs", "steps"))
    if by_steps > by_epochs:
        return replace(config, train=replace(train, max_epochs=None))
    if train.max_epochs is None or not (is_new or by_epochs):
        return config
    steps = math.ceil(_batches_in(train.max_epochs, config, clips) / (train.accumulate * ranks))
    steps = min(steps, train.max_steps) if by_steps == by_epochs > 0 else steps
    config = replace(config, train=replace(train, max_steps=steps))
    if is_new and given.get("scheduler.steps", 0) < max(by_epochs, 1):
        return replace(config, scheduler=replace(config.scheduler, steps=steps))
    return with_stretched_schedule(config)


def _with_batch_size(
    config: RunConfig, clips: SizedDataset, given: Precedence, *, is_new: bool
) -> RunConfig:
    data, size = config.data, config.data.batch_size
    by_frames, by_size = (given.get(f"data.batch_{x}", 0) for x in ("frames", "size"))
    if by_frames > by_size:
        size = None
    # The default budget is meant for frames. Of waveforms, it would make every batch one item.
    is_open = is_new and isinstance(config, OwnConfig) and not (size or by_frames)
    if is_open and statistics.median(clips.lengths) > data.batch_frames:
        size = _BATCH_OF_LONG_ITEMS
    return replace(config, data=replace(data, batch_size=size))


def print_settings(state: TrainingState, clips: SizedDataset, ranks: int) -> None:
    config, data, train = state.config, state.config.data, state.config.train
    batches = _batches_in(1, config, clips)
    limit = f"data.batch_frames={data.batch_frames}"
    limit = f"data.batch_size={data.batch_size}" if data.batch_size else limit
    batch = (
        f"{clips.epoch_size / batches:.3g} items of {statistics.fmean(clips.lengths):,.0f} frames"
    )
    batch += f" on average ({limit})"
    if train.accumulate * ranks > 1:
        batch += f", and {train.accumulate * ranks} batches in a step"
    epochs = train.max_steps * train.accumulate * ranks / batches
    length = f"{train.max_steps:,} steps, or about {epochs:,.{0 if epochs >= 10 else 1}f} epochs"
    if train.max_minutes:
        length += f", for at most {train.max_minutes:g} minutes"
    if train.patience:
        length += f", unless {train.patience} validations in a row bring no better {train.monitor}"
    lines = [("Batch", batch), ("Length", length)]
    for objective in state.optimizers:
        whose = f"{objective}: " if len(state.optimizers) > 1 else ""
        lines.append(("Optimizer", whose + state.optimizers.describe(objective, config.scheduler)))
    norm, decay = config.guard.max_grad_norm, train.ema_decay
    clipping = f"to a gradient norm of {norm:g}" if norm else "none"
    average = f"decay {decay:g}, used for validation and synthesis" if decay else "none"
    lines += [
        ("Clipping", f"{clipping} (guard.max_grad_norm)"),
        ("EMA", f"{average} (train.ema_decay)"),
    ]
    log.info("%s", "\n".join(f"  {label + ':':<11}{text}" for label, text in lines))


def _batches_in(epochs: int, config: RunConfig, clips: SizedDataset) -> int:
    """Count the batches that hold this many epochs' items."""
    counted = min(epochs, max(_COUNTED_ITEMS // clips.epoch_size, 1))
    plan = training_plan(clips, config.data.batch_frames, config.seed, 0, config.data.batch_size)
    drawn = itertools.accumulate(map(len, plan))
    count = next(n for n, items in enumerate(drawn, 1) if items >= counted * clips.epoch_size)
    return math.ceil(count * epochs / counted)
