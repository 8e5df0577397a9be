"""Carrying a trained voice's weights over to a new one.

Columns are matched by name. The two voices normalise them differently, and that difference goes
into the first layer and the head, so the new voice starts by giving just what the old one gave.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ampkit.errors import UsageError, some_of
from ampkit.recipes.mdn_svs.model import TIMING_LAYERS
from ampkit.singing.dataset import FeatureSpec, Scaler
from ampkit.singing.features.frames import POSITION_COLUMNS
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import Question

log = logging.getLogger(__name__)

State = dict[str, Tensor]


@dataclass(frozen=True)
class PretrainedVoice:
    """A voice to start from. One with no questions or scalers is taken to be of this corpus."""

    state: State  # With a recipe's keys.
    prepared: Mapping[str, Any]  # What `prepare` inherits.
    layout: Outputs | None
    questions: Sequence[Question] | None = None
    inputs: Mapping[str, Scaler] = field(default_factory=dict)
    outputs: Mapping[str, Scaler] = field(default_factory=dict)


class _Pairs(NamedTuple):
    """The columns that both voices have. old = new × scale + shift, once both are normalised."""

    old: list[int]
    new: list[int]
    scale: Tensor
    shift: Tensor


def transfer(pretrained: PretrainedVoice, state: State, spec: FeatureSpec) -> None:
    """Write what fits into `state`, and tell the user what did not."""
    old = {name: x.double() for name, x in pretrained.state.items()}
    was, now = _input_names(pretrained.questions or spec.questions), _input_names(spec.questions)
    old_outputs, new_outputs = (pretrained.layout or spec.layout).names, spec.layout.names
    _check_sizes(old, len(was), len(old_outputs))
    made = dict(old)
    for model in ["acoustic", *(x for x in spec.timing_models if x in pretrained.inputs)]:
        ours, main = (spec.inputs[model], spec.outputs[model]), model == "acoustic"
        cut = None if main else -POSITION_COLUMNS
        pairs = _pair(
            was[:cut], now[:cut], pretrained.inputs.get(model) or _min_max(ours[0]), ours[0]
        )
        made |= _first_layer(
            old, "acoustic.first" if main else f"{model}.model.0", pairs, len(now[:cut])
        )
        names = (old_outputs, new_outputs) if main else (["frames"], ["frames"])
        pairs = _pair(*names, pretrained.outputs.get(model), ours[1])
        head = "acoustic.head" if main else f"{model}.model.{3 * TIMING_LAYERS}"
        made |= _head(old, state, head, pairs, (len(names[0]), len(names[1])))
    loaded = {name for name, x in state.items() if name in made and made[name].shape == x.shape}
    for name in loaded:
        state[name].copy_(made[name])
    log.info("init_from: loaded %d of %d tensors.", len(loaded), len(state))
    notes = {
        "new questions": [name for name in now if name not in was],
        "questions that this voice lacks": [name for name in was if name not in now],
        "new outputs": _stems(name for name in new_outputs if name not in old_outputs),
        "outputs that this voice lacks": _stems(x for x in old_outputs if x not in new_outputs),
        "layers that are new or of another shape": _layers(state.keys() - loaded),
        "layers that this model lacks": _layers(old.keys() - state.keys()),
    }
    for kind, listed in notes.items():
        if listed:
            log.warning("Not loaded, %s: %s.", kind, some_of(listed))


def _check_sizes(old: State, inputs: int, outputs: int) -> None:
    if (taken := old["acoustic.first.weight_v"].shape[1]) != inputs:
        raise UsageError(
            f"The model in init_from takes {taken} inputs, but the questions give {inputs}. Set "
            "features.questions to the .hed file that it was trained with."
        )
    if len(old["acoustic.head.mu.bias"]) % outputs:
        raise UsageError(
            f"The model in init_from does not have this run's {outputs} outputs. Set "
            "features.sample_rate and features.deltas as it was trained."
        )


def _input_names(questions: Sequence[Question]) -> list[str]:
    """A name that is used again is numbered."""
    seen, names = Counter[str](), []
    for name in [*(q.key for q in questions), *["position"] * POSITION_COLUMNS]:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _min_max(scaler: Scaler) -> Scaler:
    """Return what nnsvs would have made of this corpus's inputs."""
    width = scaler.high - scaler.low
    return Scaler({"mean": scaler.low, "std": np.where(width > 0, width, 1.0)})


def _pair(was: Sequence[str], now: Sequence[str], theirs: Scaler | None, ours: Scaler) -> _Pairs:
    new = [index for index, name in enumerate(now) if name in was]
    old = [was.index(now[index]) for index in new]
    mean, std = (theirs.mean[old], theirs.std[old]) if theirs else (ours.mean[new], ours.std[new])
    scale, shift = ours.std[new] / std, (ours.mean[new] - mean) / std
    return _Pairs(old, new, torch.from_numpy(scale), torch.from_numpy(shift))


def _first_layer(old: State, layer: str, pairs: _Pairs, inputs: int) -> State:
    """New inputs start with no say."""
    if normed := f"{layer}.weight_v" in old:
        direction = old[f"{layer}.weight_v"]
        weight = direction * old[f"{layer}.weight_g"] / direction.norm(dim=(1, 2), keepdim=True)
    else:
        weight = old[f"{layer}.weight"][..., None]
    kept, new = weight[:, pairs.old], weight.new_zeros(len(weight), inputs, weight.shape[2])
    new[:, pairs.new] = kept * pairs.scale[:, None]
    made = {"weight_v": new, "weight_g": new.norm(dim=(1, 2), keepdim=True)}
    made = made if normed else {"weight": new[..., 0]}
    made["bias"] = old[f"{layer}.bias"] + kept.sum(2) @ pairs.shift
    return {f"{layer}.{name}": x for name, x in made.items()}


def _head(old: State, state: State, head: str, pairs: _Pairs, sizes: tuple[int, int]) -> State:
    """New outputs keep their initial weights."""
    made, scale = {}, pairs.scale
    for name in (key for key in state if key.startswith(f"{head}.")):
        if len(old[name]) % sizes[0] or len(state[name]) % sizes[1]:
            continue  # The weights of a mixture over whole frames have no columns.
        source = old[name].unflatten(0, (-1, sizes[0]))[:, pairs.old]
        target = state[name].cpu().double().unflatten(0, (-1, sizes[1]))
        if name.endswith("mu.weight"):
            source = source / scale[:, None]
        elif name.endswith("mu.bias"):
            source = (source - pairs.shift) / scale
        elif name.endswith("log_sigma.bias"):
            source = source - scale.log()
        if fits := source.shape == target[:, pairs.new].shape:
            target[:, pairs.new] = source
        made[name] = target.flatten(0, 1) if fits else torch.empty(0)
    return made


def _stems(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(" ")[0] for name in names))


def _layers(tensors: Iterable[str]) -> list[str]:
    found = (re.match(r"acoustic\.\w+(\.\d+)?|\w+", name) for name in tensors)
    return sorted({match[0] for match in found if match})
