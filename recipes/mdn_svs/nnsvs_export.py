"""A packed voice, as nnsvs, ENUNU and OpenUtau load it."""

import io
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from ampkit import outputs
from ampkit.audio.world import FRAMES_PER_SECOND
from ampkit.errors import some_of
from ampkit.io import encode_array
from ampkit.recipes.mdn_svs.config import ModelConfig
from ampkit.recipes.mdn_svs.model import (
    TIMING_COMPONENTS,
    TIMING_DROPOUT,
    TIMING_LAYERS,
    TIMING_WIDTH,
    nnsvs_keys,
)
from ampkit.recipes.mdn_svs.voice import Voice
from ampkit.singing.features.questions import check_for_nnsvs, unanswered_in_enunu
from ampkit.singing.labels.timing import MOST_LAG
from ampkit.singing.phonemes import SILENCES
from ampkit.singing.score.lyrics import kana_table

log = logging.getLogger(__name__)

Files = dict[str, bytes | str]  # Contents, by name.

_FORMAT_VERSION = 1
_MANIFEST, _TABLE, _QUESTIONS = "ampkit.yaml", "kana2phonemes.table", "qst.hed"
_SHORTEST_PHRASE = FRAMES_PER_SECOND  # That an editor may well send.
# Our inputs are not scaled to [0, 1], so clipping them to that would ruin them.
_UNCLIPPED = {"force_clip_input_features": False}


def export_nnsvs(voice: Voice, model: ModelConfig, out: Path) -> None:
    voice.require_timing()
    check_for_nnsvs(voice.spec.questions)
    files = _packed_voice(voice, model, out.name)
    outputs.claim_export(out, _MANIFEST, files)
    _warn(voice, model)
    for name, content in files.items():
        outputs.write(out / name, content)
    log.info("Wrote a packed voice to %s.", out)


def _packed_voice(voice: Voice, model: ModelConfig, singer: str) -> Files:
    spec, layout = voice.spec, voice.spec.layout
    lags = [-MOST_LAG, MOST_LAG]
    settings = {
        "sample_rate": voice.spec.prepared["sample_rate"],
        "frame_period": 1000 // FRAMES_PER_SECOND,
        "log_f0_conditioning": True,
        "use_world_codec": layout.codec == "world",
        "feature_type": "world",
        "table_path": _TABLE,
        "question_path": _QUESTIONS,
        "timelag": {"allowed_range": lags, "allowed_range_rest": list(lags), **_UNCLIPPED},
        "duration": dict(_UNCLIPPED),
        "acoustic": {
            "subphone_features": "coarse_coding",
            "relative_f0": layout.relative_f0,
            **_UNCLIPPED,
        },
    }
    files: Files = {
        _MANIFEST: _yaml({"format_version": _FORMAT_VERSION}),
        "config.yaml": _yaml(settings),
        _QUESTIONS: "".join(f"{question}\n" for question in spec.questions),
        _TABLE: "".join(f"{x} {' '.join(y)}\n" for x, y in _table(voice).items()),
        **_acoustic_files(voice, model),
    }
    for name, network in voice.timing.items():
        described = {
            "_target_": "nnsvs.model.MDNv2",
            "hidden_dim": TIMING_WIDTH,
            "num_layers": TIMING_LAYERS,
            "dropout": TIMING_DROPOUT,
            "num_gaussians": TIMING_COMPONENTS,
        }
        streams = {"stream_sizes": [1], "has_dynamic_features": [False], "num_windows": 1}
        files |= _model_files(voice, name, streams, described, network.state_dict())
    # OpenUtau reads this in the encoding that character.yaml names, and UTAU always as cp932.
    files["character.txt"] = f"name={singer}\r\n".encode("cp932", "replace")
    character = {"name": singer, "singer_type": "enunu", "text_file_encoding": "shift_jis"}
    return files | {"character.yaml": _yaml(character)}


def _warn(voice: Voice, model: ModelConfig) -> None:
    if names := unanswered_in_enunu(voice.spec.questions):
        log.warning(
            "ENUNU's labels lack the fields for %s, so the voice will sing worse there. Train "
            "without those questions, or with the default ones.",
            some_of(names),
        )
    if (dilation := 2 ** (model.blocks - 1)) > _SHORTEST_PHRASE:
        message = "With model.blocks=%d, nnsvs fails on a phrase of under %.1f s."
        log.warning(message, model.blocks, dilation / FRAMES_PER_SECOND)


def _table(voice: Voice) -> dict[str, list[str]]:
    """ENUNU sings a lyric that its table lacks as if it were a phoneme."""
    known, rest = set(voice.spec.repertoire.phonemes), voice.spec.repertoire.rest
    kana = {lyric: names for lyric, names in kana_table().items() if known.issuperset(names)}
    rests = {name: [rest] for name in sorted({*SILENCES, "R", "息"} - known)}
    return kana | rests | voice.spec.prepared["table"] | {"R": [rest]}


def _acoustic_files(voice: Voice, model: ModelConfig) -> Files:
    layout, state = voice.spec.layout, voice.acoustic.state_dict()
    kind = {"_target_": "nnsvs.model.Conv1dResnet", "use_mdn": True}
    described = {
        **({"_target_": "nnsvs.model.Conv1dResnetMDN"} if model.relu else kind),
        "hidden_dim": model.width,
        "num_layers": model.blocks,
        "num_gaussians": model.components,
        "dim_wise": model.dim_wise,
    }
    deltas = layout.windows > 1
    streams = {
        "stream_sizes": layout.sizes,
        "has_dynamic_features": [deltas, deltas, False, deltas],
        "num_windows": layout.windows,
        **_UNCLIPPED,  # nnsvs looks here, and not in config.yaml.
    }
    keys = nnsvs_keys(model.blocks, relu=model.relu)
    return _model_files(voice, "acoustic", streams, described, {keys[x]: state[x] for x in keys})


def _model_files(
    voice: Voice,
    name: str,
    streams: dict[str, Any],
    network: dict[str, Any],
    state: dict[str, torch.Tensor],
) -> Files:
    inputs, targets = voice.spec.inputs[name], voice.spec.outputs[name]
    sizes = {"in_dim": len(inputs.mean), "out_dim": len(targets.mean)}
    weights = io.BytesIO()
    torch.save({"state_dict": {key: x.cpu() for key, x in state.items()}}, weights)
    files: Files = {
        f"{name}_model.yaml": _yaml(streams | {"netG": network | sizes}),
        f"{name}_model.pth": weights.getvalue(),
    }
    vectors = {
        "in": {"min": -inputs.mean / inputs.std, "scale": 1 / inputs.std},
        "out": {"mean": targets.mean, "var": targets.std**2, "scale": targets.std},
    }
    dtype = np.float32 if name == "timelag" else np.float64  # nnsvs crashes on a float64 time lag.
    for side, parts in vectors.items():
        for part, vector in parts.items():
            files[f"{side}_{name}_scaler_{part}.npy"] = encode_array(vector.astype(dtype))
    return files


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False)
