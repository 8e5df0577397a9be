"""What a release promises. A failure here is a break for users: migrate, and keep the old files.

The files in stored/ were written by the first release, from the corpora of conftest.py. They are
never made again.
"""

import inspect
import json
import shutil
import tomllib
from dataclasses import fields

import pytest
import soundfile

import ampkit
from ampkit import numerics
from ampkit.cli import audit, evaluate, export, replay, synthesise, train
from ampkit.cli.overrides import GROUPS, choices, key_types
from ampkit.engine.config import Synthesis
from ampkit.guard.step import StepResult
from ampkit.numerics._mdn import Mixture
from tests.helpers import ROOT, last_checkpoint, summary

STORED = ROOT / "tests" / "stored"
INCIDENT = f"incident={STORED / 'incident-1.pt'}"


@pytest.fixture
def opened(tmp_path, songs, sentences, cache, no_previews):
    def put_in_a_run(recipe):
        (checkpoints := tmp_path / "run" / "checkpoints").mkdir(parents=True)
        for name in ("last.pt", "best.pt"):
            shutil.copy(STORED / f"{recipe}-1.pt", checkpoints / name)
        root = {"mdn_svs": [f"data.root={songs}"], "tacotron2": [f"data.root={sentences}"]}
        return ["run=run", f"data.cache={cache}", *root.get(recipe, [])]

    return put_in_a_run


@pytest.mark.parametrize("recipe", ["mdn_svs", "tacotron2", "minimal"])
def test_a_format_1_checkpoint_scores_as_it_did_and_resumes(call, opened, tmp_path, recipe):
    keys, run = opened(recipe), tmp_path / "run"
    before = last_checkpoint(run)
    assert call(train, *keys)[0] == 0  # It is at its last step, so this only validates.
    scores = json.loads((STORED / "scores-1.json").read_text())[recipe]
    # A pitch or a stop near its threshold may fall either way on another CPU.
    steady = {
        k: x for k, x in scores.items() if k in ("loss", "nll", "mcd_db", "mel_l1", "duration")
    }
    assert {k: summary(run)["valid"][k] for k in steady} == pytest.approx(steady, rel=2e-3)

    steps = before["steps_attempted"] + 2
    assert call(train, *keys, f"train.max_steps={steps}")[0] == 0
    after = last_checkpoint(run)
    assert after["progress"]["applied"] == before["progress"]["applied"] + 2
    assert after["optimizers"]["main"]["state"][0]["step"] == after["progress"]["applied"]
    for command in (evaluate, audit):
        assert call(command, *keys)[0] == 0
    assert call(train, *keys[1:], "init_from=run", "run=child", "train.max_steps=1")[0] == 0


@pytest.mark.parametrize(("recipe", "format"), [("mdn_svs", "nnsvs"), ("tacotron2", "mels")])
def test_a_format_1_voice_is_heard_and_exported(call, opened, songs, tmp_path, recipe, format):
    keys = opened(recipe)
    what = f"score={songs / 'a.musicxml'}" if recipe == "mdn_svs" else "text=The sun."
    assert call(synthesise, "run=run", what, "out=x.wav")[0] == 0
    assert soundfile.read(tmp_path / "x.wav")[0].std() > 1e-3
    assert call(export, *keys, f"format={format}", "out=exported")[0] == 0


def test_a_format_1_incident_fails_again_and_its_remedy_works(call):
    layer = "tacotron.encoder.convolutions.convs.1"
    status, output = call(replay, INCIDENT, "device=cpu")
    assert (status, f"Where:    {layer}" in output.partition("Now, in fp16")[2]) == (0, True)
    assert "The step is sound" in call(replay, INCIDENT, "precision=fp32")[1]


def signature(function):
    whole = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in whole.parameters.values() if x.name != "self"]
    return str(inspect.Signature(bare))


def library():
    for module in (ampkit, numerics):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            # An inherited constructor is Python's or torch's to keep.
            inherited = inspect.isclass(value) and "__init__" not in vars(value)
            yield path + ("" if inherited else signature(value))
            yield from members(path, value) if inspect.isclass(value) else ()
    yield from members("Mixture", Mixture)
    yield from (f"StepResult.{field.name}" for field in fields(StepResult))


def members(path, kind):
    for name in vars(kind):
        if not name.startswith("_"):
            value = getattr(kind, name)
            yield f"{path}.{name}{signature(value) if inspect.isroutine(value) else ''}"


def commands():
    yield from tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    yield from (f"ampkit-train {key}" for key in key_types() if not key.endswith(".name"))
    yield from (f"ampkit-train {group}={name}" for group in GROUPS for name in choices(group))
    yield from (f"ampkit-synth {x.name}" for x in fields(Synthesis) if x.name != "encoding")


def test_the_public_names_signatures_and_keys_are_as_pinned():
    """A new name or option is added to the file. No line is removed, or changed in meaning."""
    assert sorted([*library(), *commands()]) == (STORED / "public.txt").read_text().splitlines()
