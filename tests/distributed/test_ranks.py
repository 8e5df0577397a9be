"""Two ranks, over gloo on loopback."""

import os

import pytest
import torch

from ampkit import StepGuard
from ampkit.engine.faults.incidents import load_incident
from tests.distributed import worker
from tests.distributed.launch import torchrun
from tests.engine.toy import run
from tests.helpers import TINY, TINY_SPEECH, assert_same, last_checkpoint, logged, summary

pytestmark = pytest.mark.slow  # Each launch of two ranks takes over ten seconds.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = torchrun("tests.distributed.worker", folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in (0, 1)]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_fault_on_one_rank_is_one_verdict_and_the_rest_matches_accumulation(seen, precision):
    (outcomes, weights), (others, other_weights) = (x[precision] for x in seen)
    assert (
        [x[0] for x in outcomes] == [x[0] for x in others] == [True, *[False] * 3, None, True, True]
    )
    assert "mul gave NaN" in outcomes[1][1] == others[1][1]
    assert "Rank 1 raised RuntimeError: mat1 and mat2" in outcomes[4][1]
    assert_same(weights, other_weights)
    model = worker.network()
    guard = StepGuard(model, torch.optim.SGD(model.parameters(), 1.0), precision=precision)
    for step in (0, 5, 6):
        batches = [worker.data(step, rank) for rank in (0, 1)]
        result = guard.step([lambda x=x: worker.regression(model, x) for x in batches])
        assert result.loss == pytest.approx(outcomes[step][1], rel=1e-3)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_vits_shaped_loop_learns_through_faults_on_each_side(request, ranks):
    if ranks == 1:
        log, mean, weights = worker.vits_shaped(lambda module: module, rank=1)
    else:
        (log, mean, weights), (other_log, _, others) = (
            x["vits"] for x in request.getfixturevalue("seen")
        )
        assert log == other_log
        assert_same(weights, others)
    assert [log[step][side][0] for step, side in ((20, 0), (25, 0), (30, 1))] == [
        True,
        False,
        False,
    ]
    assert "cannot be run twice" in log[30][1][1]
    assert sum(not applied for step in log for applied, _ in step) < 8
    assert mean == pytest.approx(2, abs=0.5)
    assert all(weight.isfinite().all() for weight in weights)


def test_two_ranks_match_one_that_accumulates_and_it_can_resume_them(folder, seen, tmp_path):
    assert_same(seen[0]["plain"], seen[1]["plain"])
    assert summary(folder / "plain")["world_size"] == 2
    for steps in (6, 9):
        usual = [f"train.max_steps={steps}", "optimizer=sgd", "train.accumulate=2"]
        run(tmp_path, *usual)
        if steps > 6:
            run(folder / "plain", *usual)
        one, two = (last_checkpoint(path) for path in (tmp_path, folder / "plain"))
        torch.testing.assert_close(one["ema"], two["ema"])
        assert one["progress"]["frames"] == two["progress"]["frames"]
    assert logged(tmp_path, "train/loss") == pytest.approx(logged(folder / "plain", "train/loss"))


def test_the_trainer_heals_records_and_stops_for_what_one_rank_meets(folder, seen):
    assert_same(seen[0]["sided"], seen[1]["sided"])
    result = summary(folder / "sided")
    assert (result["status"], result["steps_applied"], result["steps_skipped"]) == (
        "interrupted",
        12,
        2,
    )
    assert result["quarantined"] == ["clip7"]
    reports = [load_incident(path)["report"] for path in (folder / "sided" / "incidents").iterdir()]
    assert any("rescued in fp32: on rank 1" in report and "net.0" in report for report in reports)


@pytest.mark.usefixtures("no_previews")
@pytest.mark.parametrize(
    ("recipe", "corpus", "tiny", "trainer"),
    [("mdn_svs", "songs", TINY, "train"), ("tacotron2", "sentences", TINY_SPEECH, "train_speech")],
)
def test_the_command_matches_one_process(request, tmp_path, cache, recipe, corpus, tiny, trainer):
    shared = ["train.max_steps=3", "optimizer=sgd", "train.ema_decay=0.5"]
    data = [f"data.root={request.getfixturevalue(corpus)}", f"data.cache={cache}"]
    pinned = [f"recipe={recipe}", "device=cpu", "precision=fp32", f"run={tmp_path / 'two'}"]
    result = torchrun("ampkit", *pinned, *data, *tiny, *shared)
    assert (result.returncode, result.stdout.count("Finished after")) == (0, 1), result.stderr
    request.getfixturevalue(trainer)(*shared, "train.accumulate=2")
    torch.testing.assert_close(*(last_checkpoint(tmp_path / x)["ema"] for x in ("run", "two")))
    assert summary(tmp_path / "two")["clips_valid"] == summary(tmp_path / "run")["clips_valid"]


def test_all_ranks_roll_back_together(folder, seen):
    assert_same(seen[0]["surged"], seen[1]["surged"])
    result = summary(folder / "surged")
    assert (result["status"], result["rollbacks"]) == ("finished", 1)
    assert result["valid"]["loss"] < 1


MORTAL = """
import os, signal
from ampkit.recipes.minimal import Minimal


class Mortal(Minimal):
    def set_step(self, applied):
        if applied == 7 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
def test_when_a_rank_is_killed_rank_0_saves_and_says_why(tmp_path):
    (tmp_path / "mortal.py").write_text(MORTAL)
    keys = [f"recipe={tmp_path / 'mortal.py'}:Mortal", "device=cpu", f"run={tmp_path / 'run'}"]
    result = torchrun("ampkit", *keys)
    assert "it was killed" in result.stderr
    assert "The checkpoint of step 7 is whole" in result.stderr
    assert last_checkpoint(tmp_path / "run")["progress"]["applied"] == 7
    assert summary(tmp_path / "run")["cause"] == "Another rank was lost"


def test_a_mistake_on_the_leading_rank_ends_both_with_its_message(tmp_path):
    result = torchrun(
        "ampkit", "recipe=tacotron2", "device=cpu", "data.root=nowhere", f"run={tmp_path}"
    )
    assert (result.returncode != 0, "nowhere: does not exist" in result.stderr) == (True, True)


def test_a_sweep_is_refused(train, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "does not work under torchrun" in train("seed=0,1", "--multirun")[1]
