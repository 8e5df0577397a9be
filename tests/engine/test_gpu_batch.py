"""How a new run fits its default batch to a GPU."""

from pathlib import Path

import pytest

from ampkit import UsageError
from ampkit.cli.hydra_app import compose
from ampkit.config.schema import plain_values
from ampkit.config.stored import check_same_job
from ampkit.data.dataset import SizedDataset
from ampkit.engine import run as running
from ampkit.engine.registry import typed
from ampkit.engine.settings import fitted_to_gpu
from tests.engine.toy import run
from tests.helpers import last_checkpoint

GB = 10**9


def fitted(overrides, hours, room, ranks=1):
    config = typed(compose(["recipe=tacotron2", "data.root=corpus", *overrides]))
    lengths = [500] * (620 * hours)
    clips = SizedDataset(lengths, [], lengths, {})
    given = {x.partition("=")[0]: 3 for x in overrides if not x.startswith("size")}
    return config, fitted_to_gpu(config, clips, given, ranks, room)


@pytest.mark.parametrize(
    ("overrides", "hours", "room", "ranks", "batch"),
    [
        ([], 24, None, 1, (3600, 1)),  # A CPU.
        ([], 24, 14 * GB, 1, (14400, 1)),
        ([], 24, GB, 1, (7200, 1)),
        ([], 1, 14 * GB, 1, (3600, 1)),
        ([], 4, 14 * GB, 2, (7200, 1)),
        (["train.max_steps=10"], 1, 14 * GB, 1, (3600, 1)),
        (["train.max_epochs=3"], 24, 14 * GB, 1, (3600, 1)),
        (["data.batch_frames=3600"], 24, 14 * GB, 1, (3600, 1)),
        (["model.decoder_width=2048"], 24, 14 * GB, 1, (3600, 1)),
        (["size=base"], 24, 78 * GB, 1, (24000, 1)),
        (["size=base"], 24, 4 * GB, 1, (6000, 4)),
        (["size=base"], 24, -GB, 1, (750, 32)),
        (["size=base", "train.accumulate=2"], 24, 4 * GB, 1, (24000, 2)),
    ],
)
def test_the_batch_follows_the_memory_and_the_corpus_unless_the_user_has_chosen(
    overrides, hours, room, ranks, batch
):
    before, after = fitted(overrides, hours, room, ranks)
    assert (after.data.batch_frames, after.train.accumulate) == batch
    assert (after.optimizer, after.scheduler) == (before.optimizer, before.scheduler)


def test_a_sweep_that_is_run_again_knows_a_job_whose_batch_was_fitted():
    job, stored = fitted(["size=base"], 24, 4 * GB)
    check_same_job(plain_values(stored), job, [], Path("run"))
    with pytest.raises(UsageError, match="batch_frames=6000 and not 24000"):
        check_same_job(plain_values(stored), job, ["data.batch_frames"], Path("run"))


def test_a_run_stores_its_fitted_batch_and_a_resume_does_not_fit_it_again(
    tmp_path, monkeypatch, device
):
    keys = [f"device={device}", "data.workers=0"]
    if device.type == "cpu":
        monkeypatch.setattr(running, "room_on_gpu", lambda _: GB)
    keys.append("data.gpu_frame_kb=1e9")  # Not one frame fits.
    run(tmp_path, *keys, "train.max_steps=1")
    config = last_checkpoint(tmp_path)["config"]
    assert (config["data"]["batch_frames"], config["train"]["accumulate"]) == (15, 2)
    run(tmp_path, *keys, "train.max_steps=2", "data.batch_frames=60")
    assert last_checkpoint(tmp_path)["config"]["data"]["batch_frames"] == 60
