"""However a run ends, its last applied step is saved first, and the true cause is given."""

import errno
import io
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from ampkit.cli import train as command
from ampkit.engine import trainer as engine
from tests.engine.toy import Toy, run, training_state
from tests.helpers import PINNED, ROOT, assert_same, events, last_checkpoint, logged, summary

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and limits")


def at_step(applied, act):
    """Return a recipe that calls `act` once, in the step after `applied` steps."""
    pending = [act]

    class Struck(Toy):
        def tamper(self, x):
            if self.applied == applied and pending:
                pending.pop()()
            return x

    return Struck


def assert_resumes_exactly(folder):
    for name in ("cut", "whole"):
        run(folder / name, "train.max_steps=8")
    assert_same(training_state(folder / "cut"), training_state(folder / "whole"))


@pytest.fixture
def handler():
    """Set a signal's handler for one test, whatever the shell that runs the tests has set."""
    usual = {}
    yield lambda number, new: usual.setdefault(number, signal.signal(number, new))
    for number, old in usual.items():
        signal.signal(number, old)


@posix
@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGXCPU"])
def test_a_signal_that_would_end_the_process_saves_first(tmp_path, handler, name):
    handler(number := signal.Signals[name], signal.SIG_DFL)
    result = run(tmp_path / "cut", kind=at_step(3, lambda: signal.raise_signal(number)))
    assert (result["status"], result["cause"]) == ("interrupted", name)
    assert last_checkpoint(tmp_path / "cut")["steps_attempted"] == 4
    assert signal.getsignal(number) is signal.SIG_DFL


@posix
def test_under_nohup_a_hangup_ends_nothing(tmp_path, handler):
    handler(signal.SIGHUP, signal.SIG_IGN)
    kind = at_step(3, lambda: signal.raise_signal(signal.SIGHUP))
    assert run(tmp_path, "train.max_steps=6", kind=kind)["status"] == "finished"


@pytest.mark.parametrize("place", ["loss", "collate", "set_step", "metrics"])
@pytest.mark.parametrize("kind", [ZeroDivisionError, SystemExit, KeyboardInterrupt])
def test_a_bug_anywhere_in_a_recipe_saves_the_last_applied_step(tmp_path, place, kind):
    reached = []

    def bug(where):
        if where == place and 5 in reached:
            raise kind("the true cause")

    class Buggy(Toy):
        @staticmethod
        def collate(items):
            bug("collate")
            return Toy.collate(items)

        def set_step(self, applied):
            super().set_step(applied)
            reached.append(applied)
            bug("set_step")

        def tamper(self, x):
            bug("loss")
            return x

        def metrics(self, batches):
            bug("metrics")

    validation = "train.validate_every=5" if place == "metrics" else "train.validate_every=50"
    with pytest.raises(kind, match=r"(?s)true cause.*checkpoint of step 5 is whole.*To resume"):
        run(tmp_path / "cut", validation, kind=Buggy)
    result = summary(tmp_path / "cut")
    assert (result["steps_attempted"], result["steps_applied"]) == (5, 5)
    assert result["status"] == ("interrupted" if kind is KeyboardInterrupt else "failed")
    assert result["cause"] == f"{kind.__name__}: the true cause"
    assert_resumes_exactly(tmp_path)


def test_weights_that_are_half_updated_are_not_saved(tmp_path):
    updates = []

    def fail_in_the_sixth(*_):
        updates.append(1)
        if len(updates) == 6:
            raise MemoryError

    with register_optimizer_step_post_hook(fail_in_the_sixth), pytest.raises(MemoryError):
        run(tmp_path / "cut", "train.checkpoint_every=4")
    assert last_checkpoint(tmp_path / "cut")["steps_attempted"] == 4
    assert_resumes_exactly(tmp_path)


def test_the_step_is_on_disk_before_its_validation_starts(tmp_path):
    saved = []

    class Looking(Toy):
        def loss(self, batch):
            if not self.training:
                saved.append(last_checkpoint(tmp_path)["steps_attempted"])
            return super().loss(batch)

    run(tmp_path, "train.max_steps=7", "train.validate_every=3", kind=Looking)
    assert sorted(set(saved)) == [3, 6, 7]


@posix
def test_a_loader_worker_that_is_killed_is_replaced_and_no_batch_is_lost(tmp_path, caplog):
    others = set(multiprocessing.active_children())

    def kill():
        (worker,) = set(multiprocessing.active_children()) - others
        worker.kill()
        time.sleep(0.3)  # Its SIGCHLD comes amid the step.

    result = run(tmp_path / "cut", "train.max_steps=5", "data.workers=1", kind=at_step(3, kill))
    assert (result["status"], result["steps_skipped"]) == ("finished", 0)
    assert "was ended by SIGKILL" in caplog.text
    assert set(multiprocessing.active_children()) == others
    assert_resumes_exactly(tmp_path)


@pytest.fixture
def before_step_2(monkeypatch):
    def arrange(act):
        step = engine.train_step

        def acting(state, *arguments):
            if state.counters.attempted == 1:
                act()
            return step(state, *arguments)

        monkeypatch.setattr(engine, "train_step", acting)

    return arrange


@pytest.mark.usefixtures("no_previews")
@pytest.mark.parametrize("trainer", ["train", "train_speech"])
def test_a_cache_that_is_cleared_mid_run_is_filled_again(request, tmp_path, before_step_2, trainer):
    train = request.getfixturevalue(trainer)
    train("run=calm", "train.max_steps=3")
    shutil.copytree(request.getfixturevalue("cache"), tmp_path / "own")
    before_step_2(lambda: shutil.rmtree(tmp_path / "own"))
    status, output = train("data.cache=own", "train.max_steps=3")
    assert (status, "are computed again" in output) == (0, True)
    assert_same(training_state(tmp_path / "calm"), training_state(tmp_path / "run"))
    assert summary(tmp_path / "run")["valid"] == summary(tmp_path / "calm")["valid"]


def test_losing_the_cache_and_the_corpus_saves_and_says_so(
    train_speech, speech, tmp_path, before_step_2
):
    before_step_2(lambda: [shutil.rmtree(path) for path in (tmp_path / "own", speech)])
    status, output = train_speech("data.cache=own", f"data.root={speech}", "train.max_steps=9")
    assert (status, ".wav: is missing or has changed" in output) == (2, True)
    assert "The checkpoint of step 2 is whole" in output
    assert last_checkpoint(tmp_path / "run")["steps_attempted"] == 2


@posix
@pytest.mark.slow
def test_training_goes_on_when_its_output_is_piped_to_head(tmp_path):
    arguments = ["recipe=minimal", "device=cpu", "train.max_steps=30", "train.validate_every=10"]
    program = [sys.executable, "-m", "ampkit", *arguments, f"run={tmp_path}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": ROOT}
    with subprocess.Popen(program, **options) as process:
        process.stdout.readline()
        process.stdout.close()
    assert (process.returncode, summary(tmp_path)["steps_applied"]) == (0, 30)


def test_training_goes_on_when_its_log_is_full_though_the_recipe_prints(
    tmp_path, monkeypatch, before_step_2
):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", Full())
    before_step_2(lambda: print("the recipe's own line"))
    assert command.main(["recipe=minimal", *PINNED, "train.max_steps=3"]) == 0
    assert summary(tmp_path / "run")["steps_applied"] == 3


@posix
def test_the_curves_have_no_gap_after_a_disk_that_was_full_for_a_moment(tmp_path, caplog):
    import resource

    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Filling(Toy):
        def tamper(self, x):
            # There is room for a few more bytes of metrics, so a line is cut in the middle.
            room = (tmp_path / "metrics.jsonl").stat().st_size + 5
            limit = (room, usual[1]) if self.applied == 3 else usual
            if self.applied in (3, 6):
                resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            return x

    try:
        run(tmp_path, "train.max_steps=9", "train.log_every=1", kind=Filling)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "will catch up when it can" in caplog.text
    steps = [event.step for event in events(tmp_path / "tensorboard").Scalars("train/loss")]
    assert steps == list(logged(tmp_path, "train/loss")) == list(range(1, 10))


def test_tensorboard_goes_on_after_its_folder_is_deleted(tmp_path):
    kind = at_step(3, lambda: shutil.rmtree(tmp_path / "tensorboard"))
    run(tmp_path, "train.max_steps=6", "train.log_every=1", kind=kind)
    assert [x.step for x in events(tmp_path / "tensorboard").Scalars("train/loss")] == [4, 5, 6]


def test_a_tensorboard_folder_that_cannot_be_made_ends_nothing(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("A file of the user's.")
    assert run(tmp_path, "train.max_steps=2")["status"] == "finished"
    assert "tensorboard: cannot be written" in caplog.text
