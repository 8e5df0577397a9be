"""Hydra's flags, config files, interpolation and sweeps, on a recipe that trains in no time."""

import functools
import logging
import os
import pickle
import sys
from pathlib import Path

import pytest
import yaml
from joblib.externals.loky import get_reusable_executor

from ampkit.cli import check, evaluate
from ampkit.cli import train as command
from ampkit.cli.hydra_app import compose, read_command
from ampkit.config.schema import build, choices, flatten, plain_values
from ampkit.engine.registry import typed
from tests.helpers import ROOT, last_checkpoint, summary

MODEL = """
import os
import torch
from ampkit import Loss, Recipe


def layers(channels, dilations):
    return torch.nn.Linear(1, channels + len(dilations))


class Quick(Recipe):
    defaults = {
        "model": {"generator": {"channels": 2, "dilations": ((1, 3), (1, 5))}},
        "data": {"segment_size": 4, "audio": {"rate": 8}},
        "loss.fate": "fine",
        "train": {"max_steps": 1, "keep": 5},
    }

    def __init__(self, config, prepared):
        super().__init__()
        self.net = layers(**config.model.generator)

    @classmethod
    def prepare(cls, config):
        return {"cwd": os.getcwd()}

    def dataset(self, split):
        fate, size = self.config.loss.fate, self.config.data.segment_size
        assert self.config.data.audio.rate == 8
        assert fate != "bug", "a bug in the recipe"
        if fate == "killed":
            os._exit(9)
        numbers = [] if fate == "empty" else [1, 2] if split == "train" else [3]
        return [{"id": n, "x": torch.full((size, 1), float(n))} for n in numbers]

    def loss(self, batch):
        return Loss({"mse": self.net(batch["x"]).square().mean()}, batch["x_lengths"].sum())
"""
RECIPE = "recipe=quick_model.py:Quick"
GLOBAL = "# @package _global_\n"


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    root = logging.getLogger()  # Hydra's logging options change it for good.
    monkeypatch.setattr(root, "handlers", [])
    level = root.level
    write("quick_model.py", MODEL)
    yield
    root.setLevel(level)
    sys.modules.pop("quick_model", None)


@pytest.fixture
def train(call):
    return functools.partial(call, command, usual=[RECIPE, "device=cpu", "precision=fp32"])


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8")


def composed(line):
    """Return the checked settings of a command line by dotted key, without training."""
    words = line.split() if isinstance(line, str) else line
    return dict(flatten(plain_values(typed(read_command(words).compose().values()))))


def stored(run):
    return dict(flatten(last_checkpoint(Path(run))["config"]))


def runs(folder):
    found = Path(folder).rglob("summary.json")
    return sorted(path.parent.relative_to(folder).as_posix() for path in found)


def table(output):
    rows = output.partition("of each job in")[2].partition("Error")[0].splitlines()[1:]
    return {row.split()[1]: row.split()[0] for row in rows if row.startswith("  ")}


@pytest.mark.parametrize(
    "line",
    [
        "--config-dir conf +experiment=mine",
        "experiment=mine -cd conf",
        "seed=0 --config-dir=conf device=auto +experiment=mine",
        "--config-path conf -cn mine",
        "-cp=conf --config-name=mine.yaml",
        "--config-name conf/mine.yaml",
        "-cd conf -cn including",
        "-cd conf -cn listing",
        "-cd other",
        "-cd conf -cn needing experiment=mine",
        "-cp copied recipe=mdn_svs size=base optimizer.lr=0.25",
        "hydra.searchpath=[file://conf] +experiment=mine",
    ],
)
def test_every_way_to_name_a_file_gives_its_settings(line):
    body = "optimizer: {lr: 0.25}\n"
    choice = "  - override /recipe: mdn_svs\n  - override /size: base\n"
    write("conf/experiment/mine.yaml", f"{GLOBAL}defaults:\n{choice}{body}")
    write("conf/mine.yaml", f"recipe: mdn_svs\nsize: base\n{body}")
    write("conf/including.yaml", f"defaults:\n  - config\n  - _self_\n{choice}{body}")
    write("conf/listing.yaml", f"defaults: [recipe: mdn_svs, size: base]\n{body}")
    write("conf/needing.yaml", "defaults:\n  - config\n  - experiment: ???")
    write("copied/config.yaml", (ROOT / "conf/config.yaml").read_text("utf-8") + "# Mine.")
    write("other/config.yaml", f"defaults:\n  - config\n{choice}{body}")
    assert composed(line) == composed("recipe=mdn_svs size=base optimizer.lr=0.25")


@pytest.mark.parametrize("name", choices("experiment"))
def test_a_shipped_experiment_is_valid(name):
    assert composed(f"+experiment={name}")["recipe"] in ("mdn_svs", "tacotron2")


def test_a_file_beats_the_class_and_the_command_line_beats_the_file():
    body = "recipe: quick_model.py:Quick\nprecision: bf16\ntrain: {keep: 2, log_every: 3}\n"
    body += "debug: {plain_path: false}\noptimizer: {name: adam, eps: 0.1}"
    write("conf/experiment/quick_check.yaml", GLOBAL + body)
    line = "-cd conf +experiment=quick_check"
    keys = ("train.max_steps", "train.keep", "train.log_every", "precision", "optimizer.name")
    assert [composed(line)[key] for key in keys] == [1, 2, 3, "bf16", "adam"]
    values = composed(f"{line} train.log_every=4 precision=fp16 optimizer=sgd debug=plain")
    assert [values[key] for key in (*keys, "debug.plain_path")] == [1, 2, 4, "fp16", "sgd", True]


def test_a_users_options_and_groups_are_laid_over_ampkits():
    write("conf/optimizer/mine.yaml", "name: sgd\nlr: 0.5")
    write("conf/size/tiny.yaml", GLOBAL + "size: tiny\nmodel: {width: 8}")
    write("conf/recipe/deep.yaml", GLOBAL + "defaults: [mdn_svs]\nmodel: {blocks: 9}")
    write("conf/loss/flat.yaml", "voicing: 0.0")
    assert composed("-cd conf recipe=deep size=tiny optimizer=mine +loss=flat") == composed(
        "recipe=mdn_svs optimizer=sgd optimizer.lr=0.5 model.width=8 model.blocks=9 loss.voicing=0"
    )
    write("conf/experiment/x.yaml", GLOBAL + "defaults: [override /recipe: 'quick_model.py:Quick']")
    assert composed("-cd conf +experiment=x")["recipe"] == "own:Quick"


def test_helpers_interpolation_and_removal(monkeypatch):
    monkeypatch.setenv("CORPUS", "私の songs")
    body = "paths: {root: '${oc.env:CORPUS}'}\nrate: 0.5\noptimizer: {lr: '${rate}'}\n"
    write("mine.yaml", body + "data: {root: '${paths.root}/a', valid: [a]}\nrecipe: ${which}")
    words = ["-cn", "mine", "+which=mdn_svs", "rate=0.25", "+note=Hello, (new) world"]
    values = composed([*words, "~guard.spike_factor", "~data.valid", "data.cache=${note}"])
    assert (values["optimizer.lr"], values["guard.spike_factor"]) == (0.25, None)
    assert (values["data.root"], values["data.valid"]) == (str(Path("私の songs/a").resolve()), [])
    assert Path(values["data.cache"]).name == "Hello, (new) world"
    assert composed([*words, "optimizer.lr=0.1"])["optimizer.lr"] == 0.1


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("train: {max_step: 1}", "", "x.yaml: train.max_step is not a setting. Did you mean"),
        ("colour: red", "", "x.yaml: colour is not a setting"),
        ("model: {generator: {chanels: 1}}", "", "Did you mean model.generator.channels?"),
        ("data: {root: '???'}", "", "x.yaml: data.root has no value"),
        ("size: huge", "", "size=huge is not a choice"),
        ("a: 1\n b: 2", "", "x.yaml:3: is not YAML"),
        ("", "+experiment=bare", "# @package _global_"),
        ("", "+experiment=quick_chek", "Did you mean quick_check?"),
        ("", "-cn nothing", "There is no nothing.yaml"),
        ("", "-cd nowhere", "nowhere: is not a folder"),
        ("", "--config-dri=conf", "is not a flag"),
        ("", "+sed=1", "Did you mean seed?"),
        ("", "+model.depth=1", "model.depth is not a setting"),
        ("", "~train.ema_decy", "Did you mean train.ema_decay?"),
        ("", "~optimizer.lr", "optimizer.lr must be a number"),
        ("", "run=runs/${optimiser.lr}", "'optimiser.lr' not found"),
        ("", "data.root=${oc.env:NOT_SET_HERE}", "NOT_SET_HERE"),
        ("", "data.root=a${b", "data.root: has a broken interpolation"),
        ("", "run=a hydra.run.dir=b", "Give only one"),
        ("", "seed=choice(1,2)", "add --multirun"),
        ("", "-m optimizer.lr=interval(0.1,1)", "hydra/sweeper=optuna"),
        ("", "-m seed=0,1 hydra.sweep.subdir=same", "would share"),
        ("", "-m hydra/sweeper=optuna hydra.sweeper.direction=maximize", "must be minimize"),
        ("hydra: {sweeper: {params: {sed: '0,1'}}}", "-m", "Did you mean seed?"),
        ("", "optimizer.lr_=1", "Did you mean optimizer.lr?"),
        ("", "optimizer.critic.lrr=1", "Did you mean optimizer.critic.lr?"),
        ("", "optimizer.critic.lr=-1", "optimizer.critic.lr must be above 0"),
        ("", "optimizer.critic.momentum=0.5", "adamw has no optimizer.critic.momentum"),
        ("", "data.segment_sise=1", "Did you mean data.segment_size?"),
        ("", "data.segment_size=long", "must be a whole number"),
        ("", "model.generator=3", "model.generator is not a setting"),
        ("", "model.generator.dilations=[1,3]", "must be a list"),
        ("", "model.generator.dilations=[[1,a]]", "must be a whole number"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(train, text, line, message):
    write("conf/experiment/x.yaml", GLOBAL + text)
    write("conf/experiment/bare.yaml", "seed: 1")
    status, output = train(*(f"-cd conf {'+experiment=x' if text else ''} {line}").split())
    assert (status, message in output, len(output.splitlines())) == (2, True, 1), output
    assert {path.name for path in Path().iterdir()} <= {"conf", "quick_model.py", "__pycache__"}


def test_hydras_flags_print_and_write_nothing(train, call, tmp_path):
    assert "hydra/launcher: basic" in train("--hydra-help")[1]
    output = train("-c", "job", "optimizer.critic.lr=${optimizer.lr}", "--resolve", "-p=optimizer")
    assert yaml.safe_load(output[1])["critic"] == {"lr": 0.001}
    output = call(check, "+experiment=plain_mdn", "--cfg=job")[1]
    assert yaml.safe_load(output)["loss"]["mean_error"] == 0
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("recipe=", "recipe=mdn_svs recipe=minimal recipe=tacotron2 recipe=vocoder"),
        ("run=歌 train.max_s", "train.max_steps="),
        ("--config-dir conf +experiment=m", "+experiment=mine"),
        (f"{RECIPE} model.generator.c", "model.generator.channels="),
        ("recipe=nothing model.", ""),
    ],
)
def test_tab_completion(call, monkeypatch, line, words):
    write("conf/experiment/mine.yaml", GLOBAL)
    monkeypatch.setenv("COMP_LINE", f"ampkit-train {line}")
    status, output = call(command, "-sc", "query=bash")
    assert (status, output.strip()) == (0, words)


def test_an_interpolated_run_gives_each_rate_its_own_folder(train):
    for rate in ("0.1", "0.2"):
        assert train("run=runs/lr_${optimizer.lr}", f"optimizer.lr={rate}")[0] == 0
    assert [stored(f"runs/{x}")["optimizer.lr"] for x in runs("runs")] == [0.1, 0.2]
    assert runs("runs") == ["lr_0.1", "lr_0.2"]


def test_hydras_folder_is_the_runs_and_paths_survive_chdir(train, tmp_path):
    words = ["hydra.run.dir=私の (run)", "hydra.job.chdir=true", "hydra/job_logging=default"]
    _, output = train(*words, "data.root=songs", "data.cache=${hydra:runtime.output_dir}/c")
    run = tmp_path / "私の (run)"
    assert last_checkpoint(run)["prepared"]["cwd"] == str(run)
    assert stored(run)["data.root"] == str(tmp_path / "songs")
    assert stored(run)["data.cache"] == str(run / "c")
    assert f"run={run}" in output
    assert "validation loss" in (run / "train.log").read_text("utf-8")
    assert "Resuming from step 1" in train(*words[:2])[1]


def test_a_runs_config_starts_another_run_and_leaves_the_first_alone(train):
    odd = ["data.exclude=[1e3,no]", r"loss.fate=a \${b}", "optimizer.main.lr=0.5", "train.keep=2"]
    assert train("run=first", "model.generator.dilations=[[2],[4,6]]", *odd)[0] == 0
    before = {path: path.read_bytes() for path in Path("first").rglob("*") if path.is_file()}
    write("copy.yaml", Path("first/config.yaml").read_text("utf-8").partition("\n")[2])
    for words in (["--config-path", "first", "--config-name", "config"], ["-cn", "copy.yaml"]):
        assert train(*words)[0] == 0
    assert len(runs("runs")) == 2
    for run in runs("runs"):
        assert stored(f"runs/{run}") | {"run": None} == stored("first") | {"run": None}
    assert before == {path: path.read_bytes() for path in before}
    assert "Add recipe=path/to/file.py:Quick" in train("-cd", "first", bare=True)[1]
    assert "another size would change nothing" in train("-cd", "first", "size=base")[1]
    assert composed(f"-cd first {RECIPE} optimizer=sgd")["optimizer.lr"] == 0.05


def test_a_file_is_applied_on_a_resume_and_with_init_from(train):
    train("run=run", "model.generator.channels=3", "optimizer.lr=0.5", "train.log_every=7")
    body = "defaults: [override /scheduler: linear]\ntrain: {max_steps: 2, log_every: 10}\n"
    write("conf/experiment/x.yaml", GLOBAL + body + "optimizer: {main: {lr: '${optimizer.lr}'}}")
    assert train("-cd", "conf", "+experiment=x", "run=run", "data.segment_size=4")[0] == 0
    keys = ("train.log_every", "scheduler.name", "optimizer.main.lr", "model.generator.channels")
    assert [stored("run")[key] for key in keys] == [10, "linear", 0.5, 3]
    assert (
        "Changed optimizer.main.lr from 0.5 to 0.2" in train("run=run", "optimizer.main.lr=.2")[1]
    )
    assert "Changed optimizer.main.lr from 0.2 to 0.5" in train("run=run", "~optimizer.main")[1]
    assert "optimizer.main.lr" not in stored("run")
    assert evaluate.main([RECIPE, "run=run", "data.root=elsewhere"]) == 0

    child = "run=child_${model.generator.channels}"
    assert train("-cd", "conf", "+experiment=x", "init_from=run", child)[0] == 0
    assert [stored("child_3")[key] for key in keys] == [10, "linear", 0.001, 3]
    write("wider.yaml", "model: {generator: {channels: 2}}")
    assert "this run was started with 3" in train("-cn", "wider", "run=run")[1]
    assert "do not fit" in train("-cn", "wider", "init_from=run")[1]


def test_an_objectives_optimizer_is_the_shared_one_with_its_own_keys():
    words = [RECIPE, "optimizer.critic.lr=2e-4", "optimizer.critic.betas=0.8,0.99"]
    config = typed(read_command(words).compose().values())
    shared = typed(compose(["recipe=minimal"])).optimizer
    own = {"lr": 2e-4, "betas": [0.8, 0.99]}
    assert (config.optimizer.objectives, shared.objectives) == ({"critic": own}, {})
    assert plain_values(config.optimizer.of("critic")) == plain_values(shared) | own
    assert config.optimizer.of("main") == shared
    assert build(type(config), plain_values(config)) == pickle.loads(pickle.dumps(config)) == config


def test_the_sweep_grammar_and_hydras_sweep_folders(train):
    words = ["scheduler=glob(co*,exclude=cos*)", "seed=range(1)", "loss.fate=choice(001,歌)"]
    folders = ["hydra.sweep.dir=out/${now:%f}", "hydra.sweep.subdir=${scheduler.name}/${loss.fate}"]
    status, output = train(*words, "-m", *folders)
    assert status == 0, output
    (root,) = Path("out").iterdir()
    assert runs(root) == ["constant/001", "constant/歌"]
    assert train("hydra.mode=MULTIRUN", "optimizer.lr=0.1,0.2", "run=by/${optimizer.lr}")[0] == 0
    assert runs("by") == ["0.1", "0.2"]


def test_a_sweep_in_a_file_goes_on_past_a_bug_and_may_be_repeated(train):
    params = "hydra: {mode: MULTIRUN, sweeper: {params: {loss.fate: 'bug,fine'}}}"
    write("mine.yaml", f"run: out\n{params}")
    status, output = train("-cn", "mine")
    value = f"{summary(Path('out/1_loss.fate-fine'))['best']['value']:.4f}"
    assert table(output) == {"1_loss.fate-fine": value, "0_loss.fate-bug": "crashed"}
    assert (status, "Traceback" in output) == (1, True)
    assert train("-cn", "mine", "train.max_epochs=9", "train.patience=9")[1].count("Resuming") == 1
    assert "had optimizer.main.lr=0.001" in train("-cn", "mine", "optimizer.main.lr=0.5")[1]


def test_optuna_names_the_best_job_and_never_a_failed_one(train):
    words = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2"]
    status, output = train(*words, "optimizer.lr=tag(log,interval(0.001,0.1))", "run=good")
    result = yaml.safe_load(Path("good/optimization_results.yaml").read_text())
    best = Path("good", next(iter(table(output))))
    assert (status, result["best_value"]) == (0, summary(best)["best"]["value"])
    assert result["best_params"] == {"optimizer.lr": stored(best)["optimizer.lr"]}
    status, output = train(*words, "seed=range(9)", "loss.fate=empty", "run=bad")
    assert (status, list(table(output).values())) == (2, ["failed", "failed"])
    assert not Path("bad/optimization_results.yaml").exists()


@pytest.mark.slow
def test_joblib_goes_on_past_a_killed_job_and_passes_on_overwrite(capfd):
    write("out/1_loss.fate-fine/config.yaml", "mine")
    words = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "loss.fate=killed,fine", "-m"]
    try:
        status = command.main([RECIPE, "device=cpu", "run=out", "overwrite=true", *words])
    finally:
        get_reusable_executor(reuse=True).shutdown()
    output = capfd.readouterr().out
    value = f"{summary(Path('out/1_loss.fate-fine'))['best']['value']:.4f}"
    assert table(output) == {"1_loss.fate-fine": value, "0_loss.fate-killed": "killed"}
    assert (status, "validation loss" in output) == (1, True)


@pytest.mark.skipif(os.name == "nt", reason="submitit needs POSIX signals")
@pytest.mark.slow
def test_submitit_fails_when_every_job_does_and_gives_the_cause(train):
    status, output = train("-m", "hydra/launcher=submitit_local", "loss.fate=empty", "run=out")
    assert (status, table(output), "The train set is empty" in output) == (2, {"0": "failed"}, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp932"])
def test_a_config_file_is_read_as_windows_saves_it(call, tmp_path, encoding):
    path = tmp_path / "conf" / "experiment" / "mine.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(f"{GLOBAL}recipe: minimal\nrun: runs/歌\n", encoding, newline="\r\n")
    status, output = call(command, "--config-dir", "conf", "+experiment=mine", "--cfg", "job")
    if encoding == "cp932":
        assert (status, "mine.yaml: is not in UTF-8 or UTF-16" in output) == (2, True)
    else:
        assert (status, "run: runs/歌" in output) == (0, True)
