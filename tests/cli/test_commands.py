import math
import re
import subprocess
import sys

import pytest

from ampkit.cli import evaluate, sweep
from ampkit.cli.hydra_app import compose
from ampkit.cli.overrides import GROUPS, for_hydra, key_types
from ampkit.config.schema import choices
from ampkit.engine.registry import typed
from tests.helpers import ROOT, last_checkpoint, logged, summary

pytestmark = pytest.mark.usefixtures("no_previews")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.max_step=5", "Did you mean train.max_steps?"),
        ("+trian.keep=5", "Did you mean train.keep?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("optimizer.momentum=0.5", "optimizer=adamw has no optimizer.momentum"),
        ("optimizer=adamx", "Did you mean adam"),
        ("optimizer.name=sgd", "Write optimizer=sgd"),
        ("recipe=mdn-svs", "Did you mean mdn_svs?"),
        ("precision=16", "Did you mean"),
        ("train.max_steps=ten", "must be a whole number, not 'ten'"),
        ("train.max_steps=(", "cannot be read"),
        ("train.max_steps=0", "must be at least 1"),
        ("train.ema_decay=1", "below 1"),
        ("optimizer.lr=nan", "must be a number"),
        ("optimizer.lr=1,2", "add --multirun"),
        ("optimizer.betas=0.9,0.9,0.9", "two numbers"),
        ("data.root=~nobody-at-all/x", "does not exist"),
        ("guard.retry=no", "true or false"),
        ("train.monitor=mcd", "Did you mean mcd_db?"),
        ("guard.islands=acoustic.block.0", "Did you mean acoustic.blocks.0?"),
        ("data.batch_frames=16", "frames, not clips"),
        ("data.encoding=klingon", "a text encoding"),
        ("data.exclude=[d]", "the corpus has no recording d"),
        ("data.exclude=[a,b,c]", "holds no song that can be used"),
        ("data.valid=[a,b,c]", "Every recording is held out"),
        ("data.root=nowhere", "nowhere: does not exist. Set data.root"),
        ("data.root=.", "holds no songs"),
        ("features.questions=none.hed", "none.hed: cannot be read"),
        ("features.sample_rate=8000", "no aperiodicity band"),
        ("device=tpu", "finds no such device"),
        ("--recipe=mdn_svs", "Write recipe=mdn_svs"),
        ("tacotron2", "Write recipe=tacotron2"),
        (".", "Write run=. or data.root=."),
        ("epochs=3", "Did you mean train.max_epochs?"),
        ("batch_size=16", "Did you mean data.batch_size?"),
        ("train.max_steps=10,000", "A number takes no commas"),
        ("my songs", "not of the form key=value"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(train, tmp_path, argument, message):
    status, output = train(argument)
    assert status == 2
    assert message in output
    assert len(output.splitlines()) < 8
    assert "++" not in output
    assert list(tmp_path.iterdir()) == []


def test_hydras_own_flags_and_keys_work(train, tmp_path):
    assert "monitor: mcd_db" in train("--cfg", "job", "--resolve")[1]
    assert train("hydra.output_subdir=kept", "train.max_steps=1")[0] == 0
    assert (tmp_path / "run" / "kept" / "overrides.yaml").is_file()


def test_with_no_arguments_it_asks_for_a_recipe(train):
    assert "recipe=mdn_svs" in train(bare=True)[1]


@pytest.mark.parametrize(
    "text", ["歌 (1), [a]=b", "it's", "~/x", "001", "1e3", "true", "a, b", "tag(1)x", "C:\\dir\\"]
)
def test_text_reaches_the_config_as_typed(text):
    for argument in (f"data.root={text}", f'data.root="{text}"'):
        assert compose([for_hydra(argument, sweep=False)])["data"]["root"] == text


def test_a_path_that_exists_is_no_interpolation_and_any_other_can_be_escaped(tmp_path):
    (tmp_path / "${x}").mkdir()
    for typed_as, text in ((tmp_path / "${x}", tmp_path / "${x}"), (r"a\${b}", "a${b}")):
        assert compose([for_hydra(f"data.root={typed_as}", sweep=False)])["data"]["root"] == str(
            text
        )


def test_lists_hold_text():
    override = for_hydra("data.exclude=[001, 'a,b', 歌 2]", sweep=False)
    assert compose([override])["data"]["exclude"] == ["001", "a,b", "歌 2"]


@pytest.mark.parametrize("group", GROUPS)
def test_every_choice_of_every_group_fits_the_schema(group):
    usual = {"recipe": "mdn_svs"}
    configs = [
        typed(compose([f"{key}={value}" for key, value in (usual | {group: name}).items()]))
        for name in choices(group)
    ]
    assert len({repr(config) for config in configs}) == len(choices(group))


def test_every_key_is_documented():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs" / "config.md").read_text("utf-8")))
    assert {key for key in key_types() if not key.endswith(".name")} - documented == set()


def test_a_real_corpus_gets_a_longer_schedule_than_the_demo():
    demo, real = (typed(compose(["recipe=mdn_svs", *extra])) for extra in ([], ["data.root=x"]))
    assert real.train.max_steps == real.scheduler.steps >= 10 * demo.train.max_steps


def test_a_resume_keeps_its_settings_and_logs_what_changes(train, tmp_path):
    first = ["optimizer=sgd", "scheduler=constant", "scheduler.warmup=0", "train.log_every=1"]
    train(*first, "optimizer.lr=0.01", "train.max_steps=1")
    train("optimizer=sgd", "train.max_steps=2")
    _, output = train(
        "run=run", "train.max_steps=3", "optimizer.lr=0.002", "precision=bf16", bare=True
    )
    assert "Changed optimizer.lr from 0.01 to 0.002" in output
    assert logged(tmp_path / "run", "train/learning_rate") == {1: 0.01, 2: 0.01, 3: 0.002}
    assert summary(tmp_path / "run")["precision"] == "bf16"
    assert "Raise it to train further" in train("run=run", bare=True)[1]


def test_a_resume_refuses_by_key_and_damages_nothing(train, tmp_path):
    train("train.max_steps=1")
    before = contents(tmp_path)
    fixed = ["model.width=8", "features.f0_floor=70.0", "optimizer=sgd", "seed=1", "size=base"]
    for argument in fixed:
        status, output = train("run=run", argument, bare=True)
        assert (status, f"{argument}: this run was started with" in output) == (2, True)
    assert "made with recipe=mdn_svs" in train("run=run", "recipe=tacotron2", bare=True)[1]
    assert "name the run's folder" in train("run=run/checkpoints/last.pt", bare=True)[1]
    assert evaluate.main(["run=run", "out=run/summary.json"]) == 2
    assert train("run=run", "data.root=nowhere", bare=True)[0] == 2
    assert contents(tmp_path) == before


def test_a_run_whose_checkpoints_are_damaged_or_gone_is_not_overwritten(train, tmp_path):
    train("train.max_steps=1")
    paths = list((tmp_path / "run" / "checkpoints").iterdir())
    for path in paths:
        path.write_bytes(path.read_bytes()[:500])
    before = contents(tmp_path)
    assert "last.pt: is damaged" in train()[1]
    assert contents(tmp_path) == before
    for path in paths:
        path.unlink()
    assert "no checkpoints/last.pt to resume from" in train()[1]


def test_without_run_each_command_gets_a_new_folder(train, tmp_path):
    for _ in range(2):
        train("run=null", "train.max_steps=1")
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert [summary(run)["steps_attempted"] for run in (tmp_path / "runs").iterdir()] == [1, 1]


@pytest.mark.slow
def test_divergence_exits_non_zero_and_its_remedy_can_be_pasted(train, tmp_path):
    status, output = train("optimizer.lr=1e6", "train.max_steps=40", "scheduler.warmup=0")
    assert (status, "Traceback" in output) == (3, False)
    remedy = output.split("ampkit-train ")[-1].split()
    assert train(*remedy, bare=True)[0] == 0


@pytest.mark.slow
def test_a_sweep_survives_a_diverged_job_and_returns_each_metric(train, tmp_path, monkeypatch):
    returned, job = [], sweep._Task.__call__
    monkeypatch.setattr(sweep._Task, "__call__", lambda *args: returned.append(job(*args)))
    status, output = train("optimizer.lr=1e6,0.001", "train.max_steps=30", "--multirun")
    bad, good = sorted(path for path in (tmp_path / "run").iterdir() if path.is_dir())
    assert (status, "diverged" in output) == (0, True)
    assert returned == [math.inf, summary(good)["valid"]["mcd_db"]]
    assert (summary(bad)["status"], good.name) == ("diverged", "1_optimizer.lr-0.001")
    assert last_checkpoint(good)["config"]["optimizer"]["lr"] == 0.001


def test_a_sweep_over_lists_goes_on_past_a_job_that_cannot_run(train, tmp_path):
    status, output = train("-m", "data.valid=[nope],[a]", "train.max_steps=1")
    assert (status, "has no recording nope" in output) == (2, True)
    assert summary(tmp_path / "run" / "1_data.valid-a")["clips_valid"] == 1


def test_validating_on_a_song_that_was_trained_on_is_pointed_out(train):
    assert "trained on" not in train("data.valid=a", "train.max_steps=1")[1]
    assert (
        "Songs in valid: 1, with 0.1 minutes of phrases: a."
        in train("data.valid=[]", "train.max_steps=1")[1]
    )
    assert "b was trained on" in train("data.valid=b", "train.max_steps=1")[1]


def test_a_sweep_is_checked_whole_before_its_first_job(train, tmp_path):
    status, output = train("-m", "optimizer=adam,sgd", "train.ema_decay=null,0.9,2")
    assert (status, "train.ema_decay must be" in output) == (2, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the run"),
        (["run=nowhere"], "holds no checkpoints"),
        (["run=x", "out=x/checkpoints/best.pt"], "ends in .json"),
        (["run=x", "chekpoint=last"], "Did you mean checkpoint?"),
    ],
)
def test_eval_explains_mistakes(capsys, arguments, message):
    assert evaluate.main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["train", "check", "evaluate", "synthesise", "export", "replay", "audit"]
)
def test_help_is_useful_and_loads_nothing_heavy(command):
    code = (
        f"import sys; from ampkit.cli.{command} import main; main(['--help']);"
        "assert not {'torch', 'librosa', 'matplotlib'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert (result.returncode, "  ampkit-" in result.stdout) == (0, True)
