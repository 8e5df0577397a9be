"""What a release promises. A failure here is a break for users: migrate, and keep the old files.

Each file in stored/ was written in the format whose number it bears, from the corpora of
conftest.py, and is never made again.
"""

import inspect
import json
import re
import shutil
import tomllib
from dataclasses import fields

import pytest
import soundfile
import torch

import ampkit
from ampkit import numerics
from ampkit.audio.analysis import WorldSettings
from ampkit.cli import audit, check, evaluate, export, replay, synthesise, train
from ampkit.cli.overrides import GROUPS, key_types
from ampkit.config.schema import choices
from ampkit.config.sections import Synthesis
from ampkit.formats import Format, UnknownVersion
from ampkit.guard.verdict import StepResult
from ampkit.inference import open_voice
from ampkit.numerics.mdn import Mixture
from ampkit.singing import prepare
from ampkit.singing.corpus.acoustics import cache_entry
from tests.guard.rig import Rig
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


def test_a_stored_voice_keeps_harvest_and_only_a_new_run_is_analysed_quickly(
    call, opened, songs, cache, monkeypatch
):
    keys, methods, read = opened("mdn_svs"), [], prepare.open_recordings
    monkeypatch.setattr(
        prepare, "open_recordings", lambda *x: methods.append(x[0].analysis) or read(*x)
    )
    status, output = call(train, *keys, "features.analysis=quick")
    assert (status, "this run was started with harvest" in output) == (2, True)
    assert call(evaluate, *keys)[0] == 0
    assert open_voice("run", "cpu", str(songs), str(cache)).source()  # As a vocoder does.
    assert call(check, "recipe=mdn_svs", *keys[1:])[0] == 0
    assert methods == ["harvest", "harvest", "quick"]


def test_harvests_features_keep_their_place_in_the_cache(tmp_path):
    audio = tmp_path / "a.wav"
    audio.write_bytes(b"any content")
    stored, quick = (
        cache_entry(tmp_path, audio, WorldSettings(48_000, 60.0, 1100.0, method))
        for method in ("harvest", "quick")
    )
    assert stored == tmp_path / "world-4" / "525cfe027eafeeb93e5671f5e1bb34ce.json"
    assert quick.parent != stored.parent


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


def test_a_format_1_guard_state_loads_and_is_left_as_it_was():
    state, guard = torch.load(STORED / "mdn_svs-1.pt")["guard"], Rig("fp16").guard
    guard.load_state_dict(state)
    assert (guard.scale, state["format_version"], "spikes" in state) == (16384, 1, False)
    now = guard.state_dict()
    assert {key: now[key] for key in state} == state | {"format_version": 2}


def test_a_format_2_checkpoint_keeps_its_rollback_and_its_incident_its_spike(call, tmp_path):
    (checkpoints := tmp_path / "run" / "checkpoints").mkdir(parents=True)
    shutil.copy(STORED / "minimal-2.pt", checkpoints / "last.pt")
    status, output = call(train, "run=run", "train.max_steps=102")
    result = summary(tmp_path / "run")
    assert (status, result["steps_attempted"], result["rollbacks"]) == (0, 102, 1)
    assert "A rollback has lowered the rate to 0.0005" in output
    output = call(replay, f"incident={STORED / 'incident-2.pt'}", "device=cpu")[1]
    assert "times its recent peak" in output.partition("Now, in fp32")[2]


def test_migrations_run_in_order_from_the_stored_version():
    steps = [lambda x, n=n: x | {"path": [*x["path"], n]} for n in (2, 3, 4)]
    migrate = Format("thing", steps).migrate
    paths = [migrate({"format_version": n, "path": []}) for n in (1, 3, 4)]
    assert paths == [{"format_version": 4, "path": x} for x in ([2, 3, 4], [4], [])]
    for version in (0, 5, None, "1", True):
        with pytest.raises(UnknownVersion, match="reads thing formats 1 to 4"):
            migrate({"format_version": version})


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


def parameters(line):
    return re.findall(
        r"(?:[^,(]|\(.*?\))+", line.partition("(")[2].removesuffix(")").replace(", ", ",")
    )


def still_accepts(released, current):
    """A signature may gain parameters that have defaults, if no argument's position moves."""
    old, new = parameters(released), parameters(current)
    positional = old[: [*old, "*"].index("*")]
    kept = set(old) <= set(new) and new[: len(positional)] == positional
    return kept and all("=" in x or x == "*" for x in set(new) - set(old))


def test_what_released_docs_show_is_still_there():
    """A line leaves public.txt only where users gain, and with an upgrade step in CHANGELOG.md."""
    current = {line.partition("(")[0]: line for line in [*library(), *commands()]}
    released = {x.partition("(")[0]: x for x in (STORED / "public.txt").read_text().splitlines()}
    assert released.keys() - current.keys() == set()
    assert [x for name, x in released.items() if not still_accepts(x, current[name])] == []


@pytest.mark.parametrize(
    ("current", "accepted"),
    [
        ("f(a, b=(0, 2), *, d=None, c=1)", True),
        ("f(a, b=(0, 2), d=3, *, c=1)", True),
        ("f(a, d=3, b=(0, 2), *, c=1)", False),
        ("f(a, b=(0, 2), *, c=2)", False),
        ("f(a, b=(0, 2), *, c=1, d)", False),
        ("f(a, *, b=(0, 2), c=1)", False),
    ],
)
def test_a_signature_that_would_break_a_caller_is_noticed(current, accepted):
    assert still_accepts("f(a, b=(0, 2), *, c=1)", current) == accepted


def test_the_docs_show_every_public_name():
    words = {
        x
        for page in (ROOT / "docs").glob("*.md")
        for x in re.findall(r"\w+", page.read_text("utf-8"))
    }
    names = (re.findall(r"\w+", line.partition("(")[0])[-1] for line in [*library(), *commands()])
    assert set(names) - words == set()
