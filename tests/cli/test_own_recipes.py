import functools
import json
import shlex
import shutil
import subprocess
import sys

import pytest

from ampkit.cli import audit, evaluate, export, replay, synthesise
from ampkit.cli import train as command
from tests.engine.toy import training_state
from tests.helpers import PINNED, ROOT, assert_same, events, last_checkpoint, logged, summary

MODEL = """
import torch
from ampkit import Loss, Recipe
from my_data import Ramps


class Mine(Recipe):
    defaults = {"model.width": 4, "loss.gain": 1.0, "loss.bad": "", "data.batch_frames": 20,
                "train.max_steps": 4, "scheduler.warmup": 0}

    def __init__(self, config, prepared):
        super().__init__()
        width = config.model.width
        layers = torch.nn.Linear(1, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 1)
        self.net = torch.nn.Sequential(*layers)

    @classmethod
    def prepare(cls, config):
        return {"slope": 2.0}

    def dataset(self, split):
        return Ramps(self.config.loss["bad"] if split == "train" else "")

    def loss(self, batch):
        error = self.net(batch["x"]).float() - self.prepared["slope"] * batch["x"]
        mse = self.config.loss["gain"] * error.square().mean()
        return Loss({"mse": mse}, batch["x_lengths"].sum())
"""
DATA = """
import torch


class Ramps:
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 8

    def __getitem__(self, n):
        gain = float("nan") if f"ramp{n}" == self.bad else n
        return {"id": f"ramp{n}", "x": gain * torch.linspace(0, 0.1, 10)[:, None]}
"""
RECIPE = "recipe=私の model/my_model.py:Mine"


@pytest.fixture
def source(tmp_path, monkeypatch):
    (folder := tmp_path / "私の model").mkdir()
    (folder / "my_data.py").write_text(DATA)
    (folder / "my_model.py").write_text(MODEL)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield folder / "my_model.py"
    for name in ("my_model", "my_data", "later"):
        sys.modules.pop(name, None)


@pytest.fixture
def train(call, source):
    return functools.partial(call, command, usual=[RECIPE, *PINNED])


def printed(output, start):
    return shlex.split(next(x for x in output.splitlines() if start in x).partition(start)[2])


def test_the_minimal_recipe_is_short_and_learns(call, tmp_path, sentences):
    assert len((ROOT / "recipes" / "minimal.py").read_text("utf-8").splitlines()) <= 50
    quick = [*PINNED, "train.validate_every=10", "optimizer.lr=0.01", "scheduler.warmup=0"]
    assert call(command, "recipe=minimal", *quick, "train.max_steps=10")[0] == 0
    assert call(command, "run=run", "train.max_steps=20")[0] == 0
    losses = logged(tmp_path / "run", "valid/loss")
    assert losses[20] < losses[10]
    assert len(events(tmp_path / "run" / "tensorboard").Tags()["images"]) == 1
    assert "is not a setting" in call(command, "run=run", "loss.stop=1")[1]
    _, output = call(evaluate, "run=run", f"data.root={sentences}")
    assert json.loads(output)["clips"] == 5


def test_it_resumes_to_the_same_bits_by_the_command_that_it_prints(train, call, tmp_path, source):
    assert train("run=whole", "model.width=6", "precision=fp16")[0] == 0
    _, output = train("train.max_steps=2", "model.width=6", "precision=fp16")
    arguments = printed(output, "To resume this run: ampkit-train")
    assert call(command, *arguments, "train.max_steps=4")[0] == 0
    assert_same(training_state(tmp_path / "run"), training_state(tmp_path / "whole"))
    stored = last_checkpoint(tmp_path / "run")["config"]
    assert (stored["recipe"], stored["model"]) == ("own:Mine", {"width": 6})
    assert "my_model" not in repr(stored)
    assert "model.width=5: this run was started with 6" in train("model.width=5")[1]
    assert "Changed loss.gain from 1.0 to 2.0" in train("loss.gain=2", "precision=fp16")[1]

    for other in (command, evaluate, audit):
        status, output = call(other, "run=run")
        assert (status, "Add recipe=path/to/file.py:Mine" in output) == (2, True)
        assert call(other, "run=run", RECIPE)[0] == 0
    assert "no synthesise method" in call(synthesise, "run=run", RECIPE, "out=x.wav")[1]
    assert "It has none" in call(export, "run=run", RECIPE, "format=x", "out=x")[1]
    assert train("init_from=run", "run=child", "optimizer.lr=1e-9")[0] == 0
    parent, child = (summary(tmp_path / name)["valid"]["loss"] for name in ("run", "child"))
    assert child == pytest.approx(parent / 2, rel=1e-3)  # Its gain is 1 again.


def test_the_guard_names_its_clip_and_the_printed_commands_work(train, call, tmp_path):
    _, output = train("loss.bad=ramp3", "train.max_steps=4")
    assert summary(tmp_path / "run")["steps_skipped"] == 1
    status, replayed = call(replay, *printed(output, "ampkit-replay"))
    assert (status, replayed.count("was skipped")) == (0, 2)
    remedy = printed(output, "Remedy:   ampkit-train")
    assert "data.exclude=ramp3" in remedy
    assert call(command, *remedy, "train.max_steps=12")[0] == 0
    result = summary(tmp_path / "run")
    assert (result["steps_skipped"], result["clips_excluded"]) == (1, 1)


def test_it_sweeps_and_a_run_may_have_its_own_name(train, tmp_path):
    assert train("model.width=2,3", "--multirun")[0] == 0
    runs = sorted(path for path in (tmp_path / "run").iterdir() if path.is_dir())
    assert [last_checkpoint(run)["config"]["model"]["width"] for run in runs] == [2, 3]
    assert train("run=null")[0] == 0
    assert next((tmp_path / "runs").iterdir()).name.startswith("Mine-")


@pytest.mark.slow
def test_two_ranks_with_loader_workers_match_one_process(train, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    own = [RECIPE, *PINNED[:2], "optimizer=sgd", "data.workers=1"]
    own.append("hydra.run.dir=two/${now:%f}")  # Each rank's clock gives another name.
    done = subprocess.run([*launch, *place, "-m", "ampkit", *own], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    train("optimizer=sgd", "train.accumulate=2")
    one, two = map(summary, [tmp_path / "run", *(tmp_path / "two").iterdir()])
    assert two["world_size"] == 2
    assert two["valid"]["loss"] == pytest.approx(one["valid"]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch", "import torch(", "my_model.py:2: raises SyntaxError"),
        ("import torch", "import tourch", "my_model.py:2: raises ModuleNotFoundError"),
        ("class Mine(", "class Myne(", "Did you mean Myne?"),
        ("Mine(Recipe)", "Mine(torch.nn.Module)", "Derive its class from ampkit.Recipe"),
        ("def loss(", "def forward(", "has no loss method"),
        ('"train.max_steps"', '"train.max_step"', "Did you mean train.max_steps?"),
        ('"loss.bad": ""', '"loss.bad": print', "must be a number, text or a list"),
        ("2.0}", "torch.ones(1).numpy()}", "need .tolist()"),
        ("(self, config, prepared)", "(self)", "Write def __init__(self, config, prepared)"),
        ("    @classmethod\n", "", "Write a @classmethod"),
        ("Linear(1, width)", "LazyLinear(width)", "has lazy layers"),
        ('{"mse": mse}', "mse", "at least one term, by name"),
        ('{"mse": mse}', '{"mse": mse.item()}', "not a tensor"),
        ("    defaults", "    collate = staticmethod(tuple)\n    defaults", "Return a dict"),
        ("    defaults", "    metric_names = ('mae',)\n    defaults", "every name in metric_names"),
        ('"model.width": 4', '"width": 4', "keys with a section"),
        ('"data.batch_frames"', '"data.batch_frame"', "Did you mean data.batch_frames?"),
        ('"loss.bad"', '"optimizer.critic.lrr"', "cannot set optimizer.critic.lrr"),
        ('"loss.bad"', '"loss.gain.low"', "a value and a section"),
        ("self.net = ", "net = ", "has no parameters"),
        ("return Ramps(", "return [{}] or (", "has no id"),
        ("return Ramps(", "return iter(", "Return a list or a Dataset"),
        ('Loss({"mse": mse}, batch["x_lengths"].sum())', "mse", "Return ampkit.Loss"),
    ],
)
def test_a_mistake_in_the_recipe_gets_a_remedy(train, source, old, new, message):
    source.write_text(MODEL.replace(old, new))
    status, output = train()
    assert (status, message in output) == (2, True), output


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("recipe=nowhere.py:Mine", "nowhere.py: cannot be read"),
        ("recipe=私の model/my_model.py", "must name a file and a class"),
        ("recipe=私の model/json.py:Mine", "Rename the file"),
        ("model.widht=3", "Did you mean model.width?"),
        ("model.width=wide", "must be a whole number"),
    ],
)
def test_a_mistake_in_the_command_gets_a_remedy(train, source, argument, message):
    shutil.copy(source, source.with_name("json.py"))
    status, output = train(argument)
    assert (status, message in output) == (2, True), output


def test_a_run_that_a_bug_ended_before_it_saved_starts_afresh(train, source, tmp_path):
    source.write_text(MODEL.replace("error.square()", "error.sqare()"))
    with pytest.raises(AttributeError, match="sqare"):
        train()
    (tmp_path / "later.py").write_text(MODEL.replace('"model.width": 4', '"model.width": 5'))
    assert train("recipe=later.py:Mine")[0] == 0
    assert last_checkpoint(tmp_path / "run")["config"]["model"] == {"width": 5}


def test_items_may_be_arrays_and_metrics_may_read_their_batches_twice(train, source, tmp_path):
    source.with_name("my_data.py").write_text(DATA.replace("None]}", "None].numpy()}"))
    metrics = "{'a': sum(1 for _ in x), 'b': sum(1 for _ in x), 'c': len(x)}"
    source.write_text(f"{MODEL}\n    def metrics(self, x):\n        return {metrics}")
    assert train()[0] == 0
    assert [summary(tmp_path / "run")["valid"][name] for name in "abc"] == [4, 4, 4]


def test_a_dataset_of_random_numbers_is_the_same_in_every_command(train, call, source, tmp_path):
    items = 'return [{"id": n, "x": torch.randn(9, 1)} for n in range(4)] or ('
    source.write_text(MODEL.replace("return Ramps(", items))
    train()
    scores = json.loads(call(evaluate, "run=run", RECIPE)[1])
    assert scores["loss"] == summary(tmp_path / "run")["valid"]["loss"]


def test_a_recipe_may_gain_settings_of_any_name_and_still_resume(train, call, tmp_path):
    train()
    more = '"loss.name": "a", "loss.path": None, "loss.new": 0.5, "loss.gain"'
    later = MODEL.replace('"loss.gain"', more).replace('loss["gain"]', 'loss["new"]')
    (tmp_path / "later.py").write_text(later)
    assert call(evaluate, "run=run", "recipe=later.py:Mine")[0] == 0
    assert train("recipe=later.py:Mine", "loss.name=b", "loss.path=my (新) file")[0] == 0
    stored = last_checkpoint(tmp_path / "run")["config"]["loss"]
    assert (stored["new"], stored["name"], stored["path"]) == (0.5, "b", "my (新) file")


def test_a_model_that_has_changed_since_is_explained(train, source, tmp_path):
    train()
    (tmp_path / "later.py").write_text(MODEL.replace("self.net", "self.layers"))
    status, output = train("recipe=later.py:Mine")
    assert (status, "The stored weights do not fit Mine" in output) == (2, True)
