"""Faults of the machine: kills, disks, memory and moves."""

import multiprocessing
import os
import runpy
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ampkit.engine import loader
from ampkit.engine.run_dir import RunDir
from ampkit.errors import UsageError
from tests.engine.toy import Toy, configure, run, training_state
from tests.helpers import ROOT, assert_same, last_checkpoint, summary


def cut_short(path):
    path.write_bytes(path.read_bytes()[:1000])


def flip_a_bit(path):
    raw, weights = bytearray(path.read_bytes()), torch.load(path)["model"]["net.0.weight"]
    raw[raw.index(weights.numpy().tobytes())] ^= 1
    path.write_bytes(raw)


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, os.unlink])
def test_the_newest_whole_checkpoint_is_used_and_the_user_is_told(tmp_path, caplog, damage):
    run(tmp_path / "calm", "train.max_steps=9")
    folder = RunDir(tmp_path / "hurt")
    run(folder.path, "train.max_steps=6", "train.checkpoint_every=4")
    for path in (folder.last, folder.numbered(6), folder.best):
        damage(path)
    run(folder.path, "train.max_steps=9")
    assert "takes its place: step-00000004.pt, of step 4." in caplog.text
    assert folder.last.with_name("last.pt.damaged").exists() == (damage is not os.unlink)
    assert_same(training_state(tmp_path / "calm"), training_state(folder.path))


def test_a_run_with_no_whole_checkpoint_is_left_as_it_is(tmp_path):
    run(tmp_path, "train.max_steps=2")
    paths = RunDir(tmp_path).checkpoints()
    for path in paths:
        cut_short(path)
    with pytest.raises(UsageError, match="has no whole checkpoint"):
        run(tmp_path)
    assert [path.stat().st_size for path in paths] == [1000] * 3


def test_a_disk_that_is_full_for_a_while_does_not_end_the_run(tmp_path, monkeypatch, caplog):
    fsync = os.fsync

    def full(_):
        raise OSError(28, "No space left on device")

    class FillsTheDisk(Toy):
        def tamper(self, x):
            monkeypatch.setattr("os.fsync", full if 2 <= self.applied < 6 else fsync)
            return x

    limits = ["train.max_steps=8", "train.checkpoint_every=2", "train.validate_every=2"]
    assert run(tmp_path, *limits, kind=FillsTheDisk)["status"] == "finished"
    assert "Training goes on; the last checkpoint is that of step 2." in caplog.text
    assert last_checkpoint(tmp_path)["steps_attempted"] == 8


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot catch a SIGTERM from another process")
def test_sigterm_saves_and_stops_though_it_comes_twice_and_to_the_loaders_too(tmp_path):
    others = set(multiprocessing.active_children())

    class Preempted(Toy):
        def tamper(self, x):
            if self.applied == 3:
                (worker,) = set(multiprocessing.active_children()) - others
                for process in (worker.pid, os.getpid()) * 2:
                    os.kill(process, signal.SIGTERM)
                    time.sleep(0.1)
            return x

    assert run(tmp_path, "data.workers=1", kind=Preempted)["status"] == "interrupted"
    assert last_checkpoint(tmp_path)["steps_attempted"] == 4


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_bits(tmp_path, sentences, cache):
    check = runpy.run_path(str(ROOT / "scripts" / "checks" / "kill_check.py"))["check"]
    overrides = [f"data.root={sentences}", f"data.cache={cache}", "data.batch_frames=200"]
    reached, same = check(tmp_path, 1, [*overrides, "train.max_steps=40"])
    assert (0 < reached[0] < 40, same) == (True, True)


class Plain(Toy):
    """With no randomness and no batch statistics, so that a split batch gives the same step."""

    most_clips = {"half": 99, "fp32": 99}  # noqa: RUF012

    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.net = nn.Linear(3, 1)

    def loss(self, batch):
        half = torch.is_autocast_enabled("cpu")
        if self.training and len(batch["id"]) > self.most_clips["half" if half else "fp32"]:
            raise torch.OutOfMemoryError
        x = torch.cat([x[:n] for x, n in zip(batch["x"], batch["x_lengths"], strict=True)])
        return super().loss({"x": x[None] * 1e6 / 1e6 if not half else x[None].half() * 1e6})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_or_its_retry_that_runs_out_of_memory_is_split(tmp_path, caplog, precision):
    class Cramped(Plain):
        most_clips = {"half": 99, "fp32": 1}  # noqa: RUF012

    usual = [f"precision={precision}", "train.max_steps=5", "optimizer=sgd"]
    run(tmp_path / "roomy", *usual, kind=Plain)
    assert run(tmp_path / "cramped", *usual, kind=Cramped)["steps_applied"] == 5
    assert "its batch is split" in caplog.text
    torch.testing.assert_close(
        *(last_checkpoint(tmp_path / x)["model"] for x in ("roomy", "cramped"))
    )


def test_running_out_of_memory_in_the_update_repeats_nothing(tmp_path, monkeypatch):
    calls = []

    def step(*_):
        calls.append(1)
        raise torch.OutOfMemoryError

    monkeypatch.setattr("ampkit.guard.optimizers.Optimizers.step", step)
    with pytest.raises(torch.OutOfMemoryError):
        run(tmp_path)
    assert len(calls) == 1


def test_one_clip_that_does_not_fit_ends_the_run(tmp_path):
    class Full(Plain):
        most_clips = {"half": 0, "fp32": 0}  # noqa: RUF012

    with pytest.raises(torch.OutOfMemoryError):
        run(tmp_path, kind=Full)


@pytest.mark.usefixtures("no_previews")
def test_a_run_resumes_on_another_machine(train_speech, speech, tmp_path):
    """Its folder and corpus have moved together, its cache is lost, and its GPU is gone."""
    old, new = tmp_path / "old", tmp_path / "drive" / "new"
    shutil.copytree(speech, old / "anna")
    train_speech("run=calm", "train.max_steps=4")
    train_speech("run=old/run", "data.root=old/anna", "data.cache=old/cache", "train.max_steps=2")
    checkpoint = last_checkpoint(old / "run")
    checkpoint["config"]["device"] = "cuda:99"
    torch.save(checkpoint, RunDir(old / "run").last)
    shutil.rmtree(old / "cache")
    shutil.move(old, new)
    status, output = train_speech(f"run={new / 'run'}", "train.max_steps=4", bare=True)
    assert (status, summary(new / "run")["steps_applied"]) == (0, 4)
    assert "Changed device from cuda:99 to auto" in output
    assert f"Changed data.root from {old / 'anna'} to {new / 'anna'}" in output
    models = (last_checkpoint(x)["model"] for x in (tmp_path / "calm", new / "run"))
    torch.testing.assert_close(*models, rtol=0, atol=1e-3 * torch.cuda.is_available())


@pytest.mark.parametrize(("megabytes", "ranks", "workers"), [(64, 1, 2), (64, 4, 0), (4096, 2, 4)])
def test_a_gpus_loader_has_no_more_workers_than_shared_memory_holds(
    monkeypatch, tmp_path, megabytes, ranks, workers
):
    monkeypatch.setattr(loader, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(loader, "usable_cores", lambda: 16)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=megabytes * 2**20))
    made = loader.TrainLoader(
        None, None, torch.device("cuda"), configure(), SimpleNamespace(size=ranks)
    )
    assert made._workers() == workers
